"""Our running servers in the tab bar, so that none is forgotten and no crash goes unseen."""

from functools import partial

from textual.timer import Timer
from textual.widget import Widget

from llamakiln.machine.model import Machine
from llamakiln.server.servers import list_servers
from llamakiln.server.supervisor.records import Server
from llamakiln.toolbox.text import counted
from llamakiln.tui.background import Working
from llamakiln.tui.messages import SetStatus

_LOOK_AGAIN_SECONDS = 5


class ServerStatus(Widget, Working):
    """It reads their records, and goes on doing so only while one of them runs."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.display = False
        self.watched = False
        """The Monitor is in view, and shows a crash itself."""
        self._is_here = not machine.from_file
        self._profiles: set[str] = set()
        self._timer: Timer | None = None

    def look(self) -> None:
        if self._is_here:
            self.work(
                partial(list_servers, ended=True), self._show, lambda _: None, latest="servers"
            )

    def _show(self, servers: list[Server]) -> None:
        running = [server for server in servers if server.alive]
        for server in servers:
            if server.state == "failed" and server.profile in self._profiles and not self.watched:
                self.tell(f"{server.profile} has failed. Press 5.", "error")
        self._profiles = {server.profile for server in running}
        self.tell_app(SetStatus("servers", _summary(running)))
        if self._timer:
            self._timer.stop()
        if running:
            self._timer = self.set_timer(_LOOK_AGAIN_SECONDS, self.look)


def _summary(running: list[Server]) -> str:
    if len(running) != 1:
        return f"● {counted(len(running), 'server')}" if running else ""
    server = running[0]
    return f"● {server.profile}" + ("" if server.state == "ready" else f" · {server.state}")
