"""The launch that is under way, whichever profile or tab is in view."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from textual.message import Message
from textual.widget import Widget

from llamakiln.findings import KilnError, errors_in
from llamakiln.launch.preview import Preview
from llamakiln.launch.run import Started, launch
from llamakiln.profiles.profile import Edits, Profile
from llamakiln.profiles.saved import edit_profile
from llamakiln.toolbox.text import listed
from llamakiln.tui.background import Job
from llamakiln.tui.dialogs import Asking
from llamakiln.tui.messages import GoTo, ServersChanged, SetStatus


class Launcher(Widget, Asking):
    @dataclass
    class Saved(Message):
        name: str
        profile: Profile

    class Progressed(Message):
        pass

    class Ended(Message):
        pass

    def __init__(self) -> None:
        super().__init__()
        self.display = False
        self.job: Job | None = None
        self.progress = ""

    def start(self, name: str, edits: Mapping[str, Edits], **how: bool) -> None:
        """`edits` are by profile, and are saved first. `how` is as for `launch`."""

        # From the thread, nothing waits for the app: one that is closing would never answer.
        def run(cancel: threading.Event) -> Started:
            for profile, own in edits.items():
                self.post_message(self.Saved(profile, edit_profile(profile, own)))
            tell = partial(self.call_later, self._show)
            return launch(name, on_progress=tell, cancel=cancel, **how)  # type: ignore[arg-type]

        if not self.job:
            self.job = self.long_work(f"launching {name}", run, self._launched, self._failed)
            self.tell_app(SetStatus("launch", f"{name} · launching"))
            self._show(f"Launching {name}")

    def start_among_others(
        self, name: str, edits: Mapping[str, Edits], previewed: Preview, *, force: bool
    ) -> None:
        """Nothing is stopped unasked, and nothing is squeezed in unasked."""
        if not previewed.in_the_way.servers:
            self.start(name, edits, force=force)
            return
        others, findings = listed(previewed.in_the_way.names), previewed.in_the_way.findings
        choices = [(f"Swap: stop {others}, and start {name}", True)]
        if force or not errors_in(findings):
            choices.append((f"Launch it beside {others} all the same", False))
        self.choose(
            f"Launch {name}",
            choices,
            lambda swap: self.start(name, edits, force=force, swap=swap),
            " ".join(finding.message for finding in findings),
        )

    def _show(self, line: str) -> None:
        if self.job:
            self.progress = f"{line}… x stops it."
            self.post_message(self.Progressed())

    def _end(self) -> None:
        self.job, self.progress = None, ""
        self.tell_app(SetStatus("launch"))
        self.tell_app(ServersChanged())
        self.post_message(self.Ended())

    def _failed(self, failure: KilnError) -> None:
        self._end()
        self.report(failure)

    def _launched(self, started: Started) -> None:
        self._end()
        self.warn_of(started.findings)
        if self.parent and self.parent.display:
            self.tell_app(GoTo("monitor"))
        else:
            self.tell(f"{started.server.profile} is ready. Press 5 to watch it.")
