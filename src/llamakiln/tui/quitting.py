"""The questions before the app ends."""

from typing import TYPE_CHECKING

from llamakiln.server.servers import list_servers
from llamakiln.toolbox.text import listed
from llamakiln.tui.background import in_thread
from llamakiln.tui.dialogs import Confirm
from llamakiln.tui.tab_bar import TABS

if TYPE_CHECKING:
    from llamakiln.tui.app import KilnApp


async def may_quit(app: "KilnApp") -> bool:
    if running := [job.title for job in app.jobs.running if job.asks_before_quit]:
        question = f"Still under way: {listed(running)}. Quitting cancels it."
        if not await app.push_screen_wait(Confirm(question, "Cancel it and quit")):
            return False
    if await in_thread(list_servers):
        await app.tab("monitor")  # which asks whether to leave them running
    for name in TABS:
        if name in app.tabs and not await app.tabs[name].before_quit():
            return False
    return True
