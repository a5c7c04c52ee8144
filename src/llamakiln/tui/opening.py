"""Where the app opens, and the work from an earlier start that it has to find again."""

from llamakiln import paths
from llamakiln.machine.model import Machine
from llamakiln.profiles.saved import profile_names
from llamakiln.server.servers import list_servers
from llamakiln.store.builds import current_name


def tabs_with_work(machine: Machine) -> list[str]:
    """Those that have a build or a download to follow, or its end to show."""
    if machine.from_file or not any(paths.tasks_dir().glob("*")):  # reading one is slow to import
        return []
    from llamakiln.detached.tasks import tasks

    return sorted({"launch" if one.order.kind == "download" else "compile" for one in tasks()})


def first_tab(machine: Machine) -> str:
    """With nothing done yet it is Machine, which lists the steps and takes the first."""
    if machine.from_file:
        return "machine"
    if working := tabs_with_work(machine):
        return working[0]
    if list_servers():
        return "monitor"
    if current_name():
        return "launch"
    return "compile" if profile_names() else "machine"
