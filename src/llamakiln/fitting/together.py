"""The memory of several profiles that share a machine."""

from collections.abc import Iterable, Mapping, Sequence

from llamakiln.findings import Finding, Fix, KilnError, note
from llamakiln.fitting.memory import estimate_profile
from llamakiln.fitting.workload import hardware_of
from llamakiln.llamacpp.settings import Settings
from llamakiln.machine.model import Machine
from llamakiln.models.estimate import Estimate, Use, shortages
from llamakiln.profiles.groups import LoadedGroup, Servable, profiles_in
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import MIB
from llamakiln.values import Value

_PARTS = ("layers", "weights", "context", "compute", "overhead")


class Place(Value):
    """A card, a worker or the host."""

    use: Use
    """By all that can be loaded there at once."""
    shares: dict[str, int]
    """Each member's bytes."""


class Together(Value):
    members: dict[str, Estimate]
    at_once: int
    """So many may be loaded together, whichever they are."""
    devices: tuple[Place, ...]
    host: Place
    unknown: dict[str, Finding] = {}
    """Why a member is not counted."""

    @property
    def places(self) -> tuple[Place, ...]:
        return (*self.devices, self.host)

    @property
    def shortfall(self) -> int:
        return sum(place.use.shortfall for place in self.places)

    @property
    def fits(self) -> bool:
        return not self.shortfall

    @property
    def shortages(self) -> list[Finding]:
        estimates = self.members.values()
        return shortages(
            [place.use for place in self.devices],
            self.host.use,
            exact=all(one.exact for one in estimates),
            may_spill=any(one.may_spill for one in estimates),
        )

    def findings(self, group: str) -> list[Finding]:
        fix = Fix.by("fit", "Have its members fitted together.", group, save="")
        found = [one.replace(fix=fix) for one in self.shortages]
        found += said_of_members(
            {name: [one.about(name) for one in own.remarks] for name, own in self.members.items()}
        )
        for name, why in self.unknown.items():
            message = f"The memory of {name} could not be worked out, so it is not counted."
            found.append(note("fit-unknown", message, evidence=why.message))
        return found


def said_of(member: str, finding: Finding) -> Finding:
    return finding.replace(message=f"{member}: {finding.message}")


def said_of_members(by_member: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    """What holds for every one is said once."""
    found = []
    for member, own in by_member.items():
        for finding in own:
            is_everyones = all(finding in others for others in by_member.values())
            found.append(finding if is_everyones else said_of(member, finding))
    return list(dict.fromkeys(found))


def estimate_together(
    name: str, servable: Servable, machine: Machine, build: Build | None, *, probe: bool = False
) -> Together:
    """A profile counts as a group of one."""
    on_demand = isinstance(servable, LoadedGroup) and servable.group.on_demand
    estimates, unknown, left = {}, {}, machine
    for member, profile in profiles_in(name, servable).items():
        try:
            estimates[member] = estimate_profile(profile, left, build, probe=probe)
        except KilnError as failure:
            unknown[member] = failure.finding
            continue
        left = machine if on_demand else left_by([estimates[member]], left)
    return summed(estimates, machine, on_demand=on_demand, unknown=unknown)


def summed(
    estimates: Mapping[str, Estimate],
    machine: Machine,
    *,
    on_demand: bool,
    unknown: Mapping[str, Finding] = {},
) -> Together:
    def with_room_for(count: int) -> Together:
        host = _place({name: one.host for name, one in estimates.items()}, no_one, count)
        devices = [_place(uses, room, count) for room, uses in on_devices.values()]
        for at, place in enumerate(devices):
            if place.use.uuid in unified:
                free = max(hardware.host_free - host.use.total, 0)
                devices[at] = place.replace(use=place.use.replace(free=free))
        return Together(
            members=estimates, at_once=count, devices=devices, host=host, unknown=unknown
        )

    hardware = hardware_of(Settings(()), machine, None)[0]
    no_one = Use(
        name="Host", label="system memory", memory=hardware.host_memory, free=hardware.host_free
    )
    unified = {device.uuid for device in hardware.devices if device.shares_host}
    on_devices = _by_device(estimates, machine)
    everyone = len(estimates) + len(unknown)
    if not on_demand:
        return with_room_for(everyone)
    counts = range(1 if unknown else everyone, 1, -1)
    return next((one for one in map(with_room_for, counts) if one.fits), with_room_for(1))


def _by_device(
    estimates: Mapping[str, Estimate], machine: Machine
) -> dict[str, tuple[Use, dict[str, Use]]]:
    """Each device as it is before any of them has loaded, and what each would take of it."""
    found: dict[str, tuple[Use, dict[str, Use]]] = {}
    for gpu in machine.gpus:
        free_mib = gpu.memory_mib if gpu.free_mib is None else gpu.free_mib
        for name, estimate in estimates.items():
            for use in (use for use in estimate.devices if use.uuid == gpu.uuid):
                room = use.replace(free=free_mib and free_mib * MIB)
                found.setdefault(gpu.uuid, (room, {}))[1][name] = use
    for name, estimate in estimates.items():
        for use in (use for use in estimate.devices if not use.uuid):
            found.setdefault(f"{use.label} {use.name}", (use, {}))[1][name] = use
    return found


def _place(uses: Mapping[str, Use], room: Use, at_once: int) -> Place:
    largest = sorted(uses.values(), key=lambda use: -use.total)[:at_once]
    parts = {part: sum(getattr(use, part) for use in largest) for part in _PARTS}
    shares = {name: use.total for name, use in uses.items() if use.total}
    return Place(use=room.replace(**parts), shares=shares)


def left_by(estimates: Iterable[Estimate], machine: Machine) -> Machine:
    """The machine once these have loaded."""
    taken: dict[str | None, int] = {}
    host_free = hardware_of(Settings(()), machine, None)[0].host_free
    for estimate in estimates:
        host_free -= estimate.host.total
        for use in estimate.devices:
            taken[use.uuid] = taken.get(use.uuid, 0) + use.total
    gpus = []
    for gpu in machine.gpus:
        if gpu.memory_mib is None:
            host_free -= taken.get(gpu.uuid, 0)
        else:
            free = (gpu.memory_mib if gpu.free_mib is None else gpu.free_mib) * MIB
            gpu = gpu.replace(free_mib=max(free - taken.get(gpu.uuid, 0), 0) // MIB)
        gpus.append(gpu)
    system = machine.system.replace(free_mib=max(host_free, 0) // MIB)
    return machine.replace(gpus=gpus, system=system)
