"""Which of our servers stand in a launch's way."""

from dataclasses import dataclass

from llamakiln.findings import Finding, warning
from llamakiln.fitting.holders import bytes_held, without
from llamakiln.fitting.together import Together, estimate_together
from llamakiln.machine.model import Machine
from llamakiln.profiles.groups import Servable
from llamakiln.server import servers
from llamakiln.server.launch import Launch
from llamakiln.server.supervisor.records import Server
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import listed, size


@dataclass(frozen=True)
class InTheWay:
    """Other than its own server, which a launch always replaces."""

    servers: tuple[Server, ...] = ()
    findings: tuple[Finding, ...] = ()
    """What would go wrong if they stayed. Each offers the swap."""

    @property
    def names(self) -> list[str]:
        return [server.profile for server in self.servers]


def in_the_way(launch: Launch, servable: Servable, build: Build, machine: Machine) -> InTheWay:
    """Those at its address, and no more of the rest than it needs the memory of."""
    name = launch.profile
    others = [] if machine.from_file else servers.list_servers()
    others = [server for server in others if server.profile != name]
    if not others:
        return InTheWay()

    def with_stopped(stopped: list[Server]) -> Together:
        return estimate_together(name, servable, without(stopped, machine), build)

    at_its_address = {one.profile for one in servers.at_address(launch.host, launch.port)}
    alone, holding = _outcome(with_stopped(others)), others
    for server in sorted(others, key=lambda one: _order_of_sparing(one, at_its_address, machine)):
        fewer = [one for one in holding if one is not server]
        if _outcome(with_stopped(fewer)) == alone:
            holding = fewer
    leaving = [one for one in others if one in holding or one.profile in at_its_address]
    fix = servers.swap_fix(name, leaving)
    findings = [_lack_of_memory(with_stopped([]), holding, machine)] if holding else []
    findings += (one for one in servers.obstacles_to(launch) if servers.is_swap(one.fix))
    return InTheWay(tuple(leaving), tuple(one.replace(fix=fix) for one in findings))


def _order_of_sparing(server: Server, doomed: set[str], machine: Machine) -> tuple[bool, int]:
    """The small ones first. One that has to go for its port may as well give the memory too."""
    return server.profile in doomed, sum(bytes_held(server, machine).values())


def _outcome(together: Together) -> object:
    """What is missing, and what llama.cpp would give up where the settings leave that to it."""
    kept = [(one.context, one.gpu_layers, one.moved_to_host) for one in together.members.values()]
    return together.shortfall, kept


def _lack_of_memory(as_it_is: Together, holding: list[Server], machine: Machine) -> Finding:
    labels = {gpu.uuid: f"GPU {gpu.index}" for gpu in machine.gpus}
    holders = []
    for server in holding:
        held = bytes_held(server, machine).items()
        places = [f"{size(count)} on {labels.get(uuid, uuid)}" for uuid, count in held]
        on_host = f"{size(server.run.peak_host_bytes or 0)} of system memory"
        holders.append(f"{server.profile} holds {listed(places) or on_host}")
    message = f"It needs memory that is in use: {'; '.join(holders)}."
    if shortages := as_it_is.shortages:
        worst = min(shortages, key=lambda one: one.severity != "error")
        return worst.replace(message=message, evidence="")
    return warning("memory-held", f"{message} llama.cpp would shrink it to fit what is left.")
