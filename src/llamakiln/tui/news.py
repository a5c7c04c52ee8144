"""What is worth a word when the app opens."""

from llamakiln.experiments.records import unfinished
from llamakiln.findings import Finding, note
from llamakiln.housekeeping.changes import builds_left_behind
from llamakiln.machine.model import Machine
from llamakiln.server.servers import list_servers
from llamakiln.toolbox.text import listed
from llamakiln.tui.experiments import KEYS


def since_last_time(machine: Machine) -> list[Finding]:
    if machine.from_file:
        return []
    names = [server.profile for server in list_servers()]
    news = [note("server-running", f"Still running: {listed(names)}. Press 5.")] if names else []
    if behind := builds_left_behind(machine):
        news.append(behind.replace(message=f"{behind.message} Press 3."))
    for kind, title in unfinished().items():
        news.append(note("unfinished", f"Unfinished: {title}. {KEYS[kind]} goes on with it."))
    return news
