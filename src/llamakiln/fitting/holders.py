"""Who holds the machine's memory, and the machine as it would be once our servers gave it back."""

from collections.abc import Collection, Iterable, Mapping

from llamakiln.findings import Finding, note
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.machine.telemetry import memory_by_process, read_gpus
from llamakiln.server.history import running_server
from llamakiln.server.servers import group_serving, list_servers
from llamakiln.server.supervisor.records import Server
from llamakiln.toolbox.processes import program_of
from llamakiln.toolbox.text import MIB, listed, size

_WORTH_NAMING = 128 * MIB
_MOST_NAMED = 4


def machine_now(described: Machine | None = None) -> Machine:
    """The machine in a machine file, or else this one, whose free memory changes by the minute."""
    return described if described and described.from_file else detect_gpus()


def machine_for(name: str | None, described: Machine | None = None) -> Machine:
    """As a launch would find it: what its own server holds is free, since it takes that place."""
    machine = machine_now(described)
    server = running_server(name) if name and not machine.from_file else None
    return without([server], machine) if server else machine


def machine_alone(described: Machine | None = None) -> tuple[Machine, tuple[str, ...]]:
    """As it would be with all our servers stopped, and their names."""
    machine = machine_now(described)
    running = [] if machine.from_file else list_servers()
    return without(running, machine), tuple(server.profile for server in running)


def machine_to_fit(
    name: str | None, described: Machine | None, *, beside: bool
) -> tuple[Machine, list[Finding]]:
    """Our servers' memory is ours to give, unless the profile is to run beside them."""
    if beside:
        return machine_for(name, described), []
    machine, running = machine_alone(described)
    own = group_serving(name) if name and running else None
    others = [one for one in running if one not in (name, own and own.profile)]
    if not others:
        return machine, []
    return machine, [note("memory-held", f"This is with {listed(others)} stopped.")]


def without(servers: Iterable[Server], machine: Machine) -> Machine:
    for server in servers:
        machine = released(machine, bytes_held(server, machine), server.run.peak_host_bytes or 0)
    return machine


def held_by(server: Server, machine: Machine) -> dict[str, int]:
    """Its bytes on each card at this moment, where the driver tells. A router's members count."""
    pids = server.process.family() if server.process and machine.gpus else ()
    readings = read_gpus(pids) if pids else ()
    return {
        gpu.uuid: gpu.memory_server
        for gpu in readings
        if gpu.uuid and gpu.memory_server is not None
    }


def bytes_held(server: Server, machine: Machine) -> dict[str, int]:
    """In WSL2 and in containers the driver does not tell, and the launch's estimate serves."""
    predicted: dict[str, int] = server.launch.get("predicted_bytes", {})
    held = predicted | server.run.peak_gpu_bytes | held_by(server, machine)
    return {uuid: count for uuid, count in held.items() if count}


def released(machine: Machine, held: Mapping[str, int], held_on_host: int = 0) -> Machine:
    def more(free_mib: int | None, count: int, memory_mib: int | None) -> int | None:
        return None if free_mib is None else min(free_mib + count // MIB, memory_mib or free_mib)

    system = machine.system
    system = system.replace(free_mib=more(system.free_mib, held_on_host, system.memory_mib))
    gpus = [
        gpu.replace(free_mib=more(gpu.free_mib, held.get(gpu.uuid, 0), gpu.memory_mib))
        for gpu in machine.gpus
    ]
    return machine.replace(system=system, gpus=gpus)


def other_programs(machine: Machine, uuids: Collection[str | None]) -> list[Finding]:
    """A note for each of these cards on which programs that are not ours hold memory."""
    if machine.from_file or not uuids:
        return []
    ours = {pid for one in list_servers() if one.process for pid in one.process.family()}
    by_card, found = memory_by_process(), []
    for gpu in (gpu for gpu in machine.gpus if gpu.uuid in uuids):
        users = sorted(by_card.get(gpu.uuid, {}).items(), key=lambda user: -user[1])
        named = [
            f"{program_of(pid)} holds {size(count)}"
            for pid, count in users
            if pid not in ours and count >= _WORTH_NAMING
        ]
        if named:
            message = f"On GPU {gpu.index} ({gpu.short_name}), {listed(named[:_MOST_NAMED])}."
            found.append(note("memory-held", message))
    return found
