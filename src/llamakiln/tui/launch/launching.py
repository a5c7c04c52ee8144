"""One launch under way: save, start, show its progress, and go to the Monitor."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from llamakiln.findings import KilnError
from llamakiln.launch.run import Started, launch
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import save_profile
from llamakiln.server.servers import stop

if TYPE_CHECKING:
    from llamakiln.tui.launch.tab import LaunchTab


class Launching:
    def __init__(self, tab: "LaunchTab", name: str, profile: Profile, *, force: bool) -> None:
        self._tab, self._app, self._name, self._force = tab, tab.kiln, name, force
        self._unsaved = profile if name in tab.drafts.unsaved else None
        self._restart = name in tab.running
        self._job = tab.long_work(f"launching {name}", self._run, self._ready, self._failed)
        self._show(f"Launching {name}")

    def cancel(self) -> None:
        self._job.cancel.set()

    def _run(self, cancel: threading.Event) -> Started:
        if self._unsaved:
            saved = save_profile(self._name, self._unsaved)
            self._in_app(lambda: self._tab.saved(self._name, saved))
        if self._restart:
            stop(self._name)
        return launch(
            self._name,
            force=self._force,
            on_progress=lambda line: self._in_app(lambda: self._show(line)),
            cancel=cancel,
        )

    def _in_app(self, call: Callable[[], object]) -> None:
        """Without waiting: an app that is closing would never answer."""
        self._tab.call_later(call)

    def _show(self, line: str) -> None:
        self._app.set_status("launch", f"{self._name} · launching")
        self._tab.progress = ("note", f"{line}… x cancels.")
        self._tab.show_checks()

    def _end(self) -> None:
        self._tab.launching = self._tab.progress = None
        self._app.set_status("launch", "")
        self._tab.show_checks()
        self._tab.reload()
        self._app.servers.look()

    def _failed(self, failure: KilnError) -> None:
        self._end()
        self._tab.report(failure)

    def _ready(self, started: Started) -> None:
        self._end()
        for finding in started.findings:
            if finding.severity != "note":
                self._app.tell(finding.message, "warning")
        if self._tab.display:
            self._app.run_worker(self._app.show_tab("monitor"))
        else:
            self._app.tell(f"{self._name} is ready. Press 5 to watch it.")
