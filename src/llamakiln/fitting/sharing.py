"""Fitting a group as a whole: which member goes on which cards.

The members are fitted one after another, each into what the earlier ones leave, and the best few
arrangements so far are carried on.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llamakiln.findings import Finding
from llamakiln.fitting.choosing import Fit, Fitting, Kept, given_settings
from llamakiln.fitting.together import Together, left_by, summed
from llamakiln.fitting.workload import workload_of
from llamakiln.llamacpp import options
from llamakiln.machine.model import Machine
from llamakiln.models.division import turn_seconds
from llamakiln.models.fit import SMALLEST_CONTEXT, Preference, working_depth
from llamakiln.models.speed import seconds_for
from llamakiln.profiles.profile import Profile
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import MIB
from llamakiln.values import Value

_CARRIED_ON = 3
_EACH_NEIGHBOUR = 0.25
"""What a member is taken to lose for each other one on its cards: they queue when both are busy."""
_WORTH_HALF_THE_CONTEXT = 1.15
_WORTH_NO_RELOADING = 1.5
"""So much slower may the members be, for a shorter context or for all staying loaded."""
_LONGEST_EMBEDDED = 8192
"""Texts are embedded in pieces, so more context would only take another member's room."""
_SHORTEST_CHOSEN = 2 * SMALLEST_CONTEXT
"""A context that is ours to choose goes below this only where nothing else fits."""


class GroupFit(Value):
    members: dict[str, Fit]
    together: Together
    edits: dict[str, dict[str, Any]] = {}
    """What it would change, by member."""
    findings: tuple[Finding, ...] = ()


class _Seat(NamedTuple):
    fit: Fit
    seconds: float
    """For a usual turn."""

    @property
    def cards(self) -> set[str | None]:
        return {use.uuid for use in self.fit.estimate.devices if use.total}


@dataclass(frozen=True)
class _Arrangement:
    seats: Mapping[str, _Seat]
    left: Machine

    @functools.cached_property
    def missing(self) -> int:
        estimates = (seat.fit.estimate for seat in self.seats.values())
        return sum(use.shortfall for one in estimates for use in (*one.devices, one.host))

    @functools.cached_property
    def seconds(self) -> float:
        """For one turn of each."""
        total = 0.0
        for name, seat in self.seats.items():
            others = (one for other, one in self.seats.items() if other != name)
            neighbours = sum(bool(seat.cards & one.cards) for one in others)
            total += seat.seconds * (1 + _EACH_NEIGHBOUR * neighbours)
        return total

    @property
    def rank(self) -> tuple[int, float]:
        return self.missing, self.seconds


def kept_in_a_group(profile: Profile, *, afresh: bool, prefers: bool) -> set[Kept]:
    """A placement that a fit chose is open again. One that the user wrote stays, unless told."""
    given = given_settings(profile)
    if afresh:
        return set()
    if prefers:
        kept = given & {"cache_type", "threads"}
        return kept | (given & {"context"}) if profile.settings[options.EMBEDDINGS] else kept
    return given if profile.pin_gpus else given & {"context", "cache_type"}


class Sharing:
    def __init__(
        self,
        profiles: Mapping[str, Profile],
        kept: Mapping[str, Collection[Kept]],
        machine: Machine,
        build: Build | None,
        depth: int | None = None,
    ) -> None:
        self._profiles, self._kept = profiles, kept
        self._machine, self._build, self._depth = machine, build, depth
        self._seats: dict[object, _Seat] = {}

    def fit(self, prefer: Preference, *, on_demand: bool) -> GroupFit:
        """On demand each may have the whole machine, unless sharing it costs little."""
        alone = {name: self._alone(name, prefer) for name in self._profiles}
        contexts = {name: seat.fit.estimate.context for name, seat in alone.items()}
        best = self._arranged(contexts, alone)
        if on_demand:
            seconds = sum(seat.seconds for seat in best.seats.values())
            apart = sum(seat.seconds for seat in alone.values())
            is_free = not best.missing and seconds <= apart * _WORTH_NO_RELOADING
            return self._result(best.seats if is_free else alone, on_demand=True)
        while shorter := self._halved(contexts, must=bool(best.missing)):
            if not best.missing and (prefer == "context" or self._loses_nothing(best, alone)):
                break
            contexts, trial = shorter, self._arranged(shorter, alone)
            if best.missing or trial.seconds * _WORTH_HALF_THE_CONTEXT < best.seconds:
                best = trial
        return self._result(best.seats, on_demand=False)

    def _alone(self, name: str, prefer: Preference) -> _Seat:
        seat = self._seat(name, None, self._machine, prefer)
        embeds = self._profiles[name].settings[options.EMBEDDINGS]
        if embeds and seat.fit.estimate.context > _LONGEST_EMBEDDED:
            return self._seat(name, _LONGEST_EMBEDDED, self._machine, prefer)
        return seat

    @staticmethod
    def _loses_nothing(best: _Arrangement, alone: Mapping[str, _Seat]) -> bool:
        """No member has more on the CPU than it would have alone."""

        def on_cpu(seat: _Seat) -> int:
            return seat.fit.estimate.host.weights

        return all(on_cpu(seat) <= on_cpu(alone[name]) for name, seat in best.seats.items())

    def _halved(self, contexts: Mapping[str, int], *, must: bool) -> dict[str, int] | None:
        least = SMALLEST_CONTEXT if must else _SHORTEST_CHOSEN
        shorter = dict(contexts)
        for name, context in contexts.items():
            if "context" not in self._kept[name]:
                shorter[name] = min(context, max(context // 2048 * 1024, least))
        return shorter if shorter != contexts else None

    def _arranged(self, contexts: Mapping[str, int], alone: Mapping[str, _Seat]) -> _Arrangement:
        """A large member may take all that it finds, so the small ones also get a turn first."""

        def size_of(name: str) -> int:
            return sum(use.total for use in alone[name].fit.estimate.devices)

        tied = [name for name in self._profiles if not self._can_move(name)]
        free = sorted((name for name in self._profiles if name not in tied), key=size_of)
        orders = dict.fromkeys([(*tied, *reversed(free)), (*tied, *free), (*free, *tied)])
        return min((self._in_order(one, contexts) for one in orders), key=lambda one: one.rank)

    def _can_move(self, name: str) -> bool:
        profile = self._profiles[name]
        is_pinned = profile.gpus and profile.pin_gpus
        return not (is_pinned or {"gpus", "tensor_split"} & set(self._kept[name]))

    def _in_order(self, names: Sequence[str], contexts: Mapping[str, int]) -> _Arrangement:
        carried = [_Arrangement({}, self._machine)]
        for name in names:
            found = {}
            for so_far in carried:
                for room in self._rooms(name, so_far):
                    seat = self._seat(name, contexts[name], room)
                    left = left_by([seat.fit.estimate], so_far.left)
                    if _stays_in(seat, room) or room is so_far.left:
                        seats = {**so_far.seats, name: seat}
                        found[repr(left.gpus), so_far.rank] = _Arrangement(seats, left)
            carried = sorted(found.values(), key=lambda one: one.rank)[:_CARRIED_ON]
        return carried[0]

    def _rooms(self, name: str, so_far: _Arrangement) -> Iterator[Machine]:
        """All that is left, then only the cards that nobody uses, then each kind of card alone."""
        left = so_far.left
        yield left
        if not self._can_move(name) or len(left.visible_gpus) < 2:
            return
        used = {uuid for seat in so_far.seats.values() for uuid in seat.cards}
        unused = {gpu.uuid for gpu in left.visible_gpus} - used
        kinds = {(gpu.name, gpu.free_mib): {gpu.uuid} for gpu in reversed(left.visible_gpus)}
        for uuids in itertools.chain([unused] if used and unused else [], reversed(kinds.values())):
            gpus = [gpu if gpu.uuid in uuids else gpu.replace(free_mib=0) for gpu in left.gpus]
            yield left.replace(gpus=gpus)

    def _seat(
        self, name: str, context: int | None, room: Machine, prefer: Preference | None = None
    ) -> _Seat:
        key = name, context, repr(room.gpus), room.system.free_mib, prefer
        if key not in self._seats:
            profile, kept = self._profiles[name], {*self._kept[name]}
            if context and "context" not in kept:
                profile, kept = profile.changed(context=context), kept | {"context"}
            fit = Fitting(profile, room, self._build, kept, self._depth, probe=False).fit(prefer)
            self._seats[key] = _Seat(fit, self._seconds(fit.profile))
        return self._seats[key]

    def _seconds(self, profile: Profile) -> float:
        workload = workload_of(profile.settings, self._machine, self._build)
        load = workload.load
        # Priced at one depth whatever its context, or a shorter one would seem faster.
        depth = min(working_depth(load), SMALLEST_CONTEXT)
        seconds = seconds_for(load.shape, load.setup, workload.hardware, depth)
        embeds = load.shape.encoder or profile.settings[options.EMBEDDINGS]
        return turn_seconds(seconds._replace(generation=0) if embeds else seconds)

    def _result(self, seats: Mapping[str, _Seat], *, on_demand: bool) -> GroupFit:
        estimates = {name: seats[name].fit.estimate for name in self._profiles}
        together = summed(estimates, self._machine, on_demand=on_demand)
        members = {}
        for name, estimate in estimates.items():
            # What is free for one member is what all the others leave.
            others = [one for other, one in estimates.items() if other != name and not on_demand]
            left = {gpu.uuid: gpu.free_mib for gpu in left_by(others, self._machine).gpus}
            devices = [
                use.replace(free=free * MIB) if (free := left.get(use.uuid or "")) else use
                for use in estimate.devices
            ]
            members[name] = seats[name].fit.replace(estimate=estimate.replace(devices=devices))
        return GroupFit(members=members, together=together)


def _stays_in(seat: _Seat, room: Machine) -> bool:
    return not seat.cards & {gpu.uuid for gpu in room.gpus if gpu.free_mib == 0}
