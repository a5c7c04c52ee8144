"""Our running servers in the tab bar, so that none is forgotten and no crash goes unseen."""

from functools import partial
from typing import TYPE_CHECKING

from textual.timer import Timer

from llamakiln.server.servers import list_servers
from llamakiln.server.supervisor.records import Server
from llamakiln.toolbox.text import counted
from llamakiln.tui.background import in_background

if TYPE_CHECKING:
    from llamakiln.tui.app import KilnApp

_LOOK_AGAIN_SECONDS = 5


class ServerStatus:
    """It reads their records, and goes on doing so only while one of them runs."""

    def __init__(self, app: "KilnApp") -> None:
        self._app = app
        self._running: set[str] = set()
        self._timer: Timer | None = None

    def look(self) -> None:
        if not self._app.machine.from_file:
            every = partial(list_servers, ended=True)
            in_background(self._app, every, self._show, lambda _: None, latest="servers")

    def _show(self, servers: list[Server]) -> None:
        app, running = self._app, [server for server in servers if server.alive]
        for server in servers:
            is_news = server.state == "failed" and server.profile in self._running
            if is_news and app.active != "monitor":
                app.tell(f"{server.profile} has failed. Press 5.", "error")
        self._running = {server.profile for server in running}
        app.set_status("servers", _summary(running))
        if self._timer:
            self._timer.stop()
        if running:
            self._timer = app.set_timer(_LOOK_AGAIN_SECONDS, self.look)


def _summary(running: list[Server]) -> str:
    if len(running) != 1:
        return f"● {counted(len(running), 'server')}" if running else ""
    server = running[0]
    return f"● {server.profile}" + ("" if server.state == "ready" else f" · {server.state}")
