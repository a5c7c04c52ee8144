"""The fastest placement that fits: the cards and their order, the split, and what is spilled."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from llamakiln.models.division import Card, Division, Table, turn_seconds
from llamakiln.models.estimate import Estimate
from llamakiln.models.memory import Load, estimate
from llamakiln.models.placement import Device, Hardware, offloaded_range, place
from llamakiln.models.speed import Prices, Seconds, seconds_for, specs_at
from llamakiln.models.spill import Portion, with_spill

Choice = Literal[
    "context",
    "gpu_layers",
    "tensor_split",
    "cache_type",
    "cpu_moe_layers",
    "cpu_ffn",
    "gpus",
    "no_gpus",
    "ubatch",
]

NO_GAIN = 1.008
"""Plainer placements are tried first, and a later one has to be this many times as fast."""
_ATTEMPTS = 8
_FEW_CARDS = 3
"""Up to this many are tried in every order."""
_FEW_KINDS = 4
"""Of more kinds, only the two fastest and the one with the widest link are tried in front."""
_HOST_BYTE_COST = 1e-6
"""Outweighs any time, but not a card's overflow."""


@dataclass(frozen=True)
class Placed:
    load: Load
    hardware: Hardware
    """With the cards in the order that was chosen, and none that is to be hidden."""

    @functools.cached_property
    def estimate(self) -> Estimate:
        return estimate(self.load, self.hardware)

    def for_a_token(self, depth: int) -> Seconds:
        return seconds_for(self.load.shape, self.load.setup, self.hardware, depth)

    def seconds(self, depth: int) -> float:
        """For a usual turn."""
        return turn_seconds(self.for_a_token(depth))

    @property
    def fits_its_devices(self) -> bool:
        return not any(use.shortfall for use in self.estimate.devices)

    @property
    def cards(self) -> int:
        return sum(bool(use.layers) for use in self.estimate.devices)


class _Lineup(NamedTuple):
    devices: tuple[Device, ...]
    first: int
    """Layers go on the devices from here to `last`."""
    last: int

    @property
    def used(self) -> tuple[Device, ...]:
        return self.devices[self.first : self.last + 1]


class _Kind(NamedTuple):
    """Placements of one kind need the same compute buffers."""

    on_host: range
    """How many whole layers the host may hold."""
    spills: bool


class _Draft(NamedTuple):
    cost: float
    cuts: Sequence[int]
    spilled: dict[int, Portion]


class _Found(NamedTuple):
    cost: float
    placed: Placed


@dataclass(frozen=True)
class Search:
    """For one context, cache and micro-batch. What is not in `choose` stays as the load has it."""

    load: Load
    hardware: Hardware
    choose: frozenset[Choice]
    depth: int
    spares_host: bool = False
    """As little as can be goes to system memory, whatever that costs."""

    def whole(self) -> Placed | None:
        """With nothing more sent to the host."""
        return self._fastest(self._kinds()[:1])

    def fastest(self) -> Placed | None:
        return self._fastest(self._kinds())

    def fastest_first(self) -> Self:
        """With the cards in the order that CUDA would give them, where that may be chosen."""
        if "gpus" not in self.choose:
            return self
        hardware = replace(self.hardware, devices=_renamed(_ranked(self.hardware.devices)))
        return replace(self, hardware=hardware, choose=self.choose - {"gpus"})

    def nearest(self) -> Placed:
        """What comes closest where nothing fits."""
        thrifty = replace(self, spares_host=True)
        return thrifty._fastest(self._kinds(), host_counts=False) or self._unplaced()

    def _fastest(self, kinds: Sequence[_Kind], *, host_counts: bool = True) -> Placed | None:
        best: _Found | None = None
        host_is_short, worth = False, 1 if self.spares_host else NO_GAIN
        for kind, lineup in itertools.product(kinds, self._lineups()):
            found = self._best_with(kind, lineup, below=best.cost / worth if best else math.inf)
            if found and host_counts and found.placed.estimate.host.shortfall:
                host_is_short = True
            elif found:
                best = found
        if host_is_short and not best and not self.spares_host:
            return replace(self, spares_host=True)._fastest(kinds)
        return best.placed if best else self._without_cards(kinds, host_counts)

    def _without_cards(self, kinds: Sequence[_Kind], host_counts: bool) -> Placed | None:
        layers = self.load.shape.offloadable
        if self.hardware.devices and not any(layers in kind.on_host for kind in kinds):
            return None
        load = self.load.having(gpu_layers=0) if self.hardware.devices else self.load
        placed = Placed(load, self.hardware)
        if "no_gpus" in self.choose and not placed.estimate.fits:  # too full even to read prompts
            placed = Placed(load, replace(self.hardware, devices=()))
        return placed if placed.estimate.fits or not host_counts else None

    def _unplaced(self) -> Placed:
        placed = Placed(self.load, self.hardware)
        if "tensor_split" not in self.choose:
            return placed
        by_free_memory = tuple(use.layers for use in placed.estimate.devices)
        return Placed(self.load.having(tensor_split=by_free_memory), self.hardware)

    def _kinds(self) -> list[_Kind]:
        shape, setup = self.load.shape, self.load.setup
        given = shape.offloadable - len(offloaded_range(len(shape.layers), setup))
        kinds = [_Kind(range(given, given + 1), spills=False)]
        if all(device.shares_host for device in self.hardware.devices):
            return kinds
        spills = ("cpu_moe_layers" if shape.experts else "cpu_ffn") in self.choose
        if spills:
            kinds.append(kinds[0]._replace(spills=True))
        if "gpu_layers" in self.choose:
            kinds.append(_Kind(range(1, shape.offloadable + 1), spills))
        return kinds

    def _lineups(self) -> Iterator[_Lineup]:
        devices = self.hardware.devices
        last = len(devices) - 1
        if "gpus" in self.choose:
            for order in _orders([device for device in devices if device.free]):
                yield _Lineup(_renamed(order), 0, len(order) - 1)
        elif "tensor_split" in self.choose:
            spans = itertools.combinations_with_replacement(range(last + 1), 2)
            for first, end in sorted(spans, key=lambda span: span[1] - span[0]):
                if (first in (0, end) or end == last) and devices[first].free and devices[end].free:
                    yield _Lineup(devices, first, end)
        elif devices:
            yield _Lineup(devices, 0, last)

    @functools.cached_property
    def _tables(self) -> dict[object, Table]:
        return {}

    def _table(self, lineup: _Lineup) -> Table:
        """Prices depend on the order only through the first card."""
        first = lineup.devices[0].specs
        if first not in self._tables:
            hardware = replace(self.hardware, devices=lineup.devices)
            prices = Prices(self.load.shape, self.load.setup, hardware, self.depth)
            byte_cost = _HOST_BYTE_COST * self.spares_host
            self._tables[first] = Table(self.load, prices, host_byte_cost=byte_cost)
        return self._tables[first]

    def _best_with(self, kind: _Kind, lineup: _Lineup, below: float) -> _Found | None:
        table, count = self._table(lineup), len(lineup.used)
        splits = "tensor_split" in self.choose
        most_on_host = self.load.shape.offloadable - (min(count, 2) if splits else 1)
        on_host = range(kind.on_host.start, min(kind.on_host.stop, most_on_host + 1))
        if not on_host or (kind.spills and not on_host[0] and not table.spillable[-1]):
            return None
        kind, rooms = _Kind(on_host, kind.spills), [self._room(one) for one in lineup.used]
        found, left = self._settled(kind, lineup, rooms, below)
        if splits and count > 1 and left[-1] < rooms[-1]:
            # With only the output layer, the last card needs hardly any compute buffer.
            rooms[-1] = min(rooms[-1], table.sizes[-1] - table.sizes[-2])
            found = self._settled(kind, lineup, rooms, found.cost if found else below)[0] or found
        return found

    def _settled(
        self, kind: _Kind, lineup: _Lineup, rooms: list[float], below: float
    ) -> tuple[_Found | None, list[float]]:
        """Divide the layers, then ask the real estimate what else each device has to hold.

        Compute, a projector, a draft and overrides all depend on the division. A device that turns
        out too full is offered that much less next time, so every answer has passed the estimate.
        """
        table, best = self._table(lineup), None
        least_held = table.must_stay(kind.on_host[-1], spills=kind.spills)
        for _ in range(_ATTEMPTS + len(rooms)):
            if least_held > sum(max(room, 0) for room in rooms):
                break
            cards = [Card(specs_at(d), room) for d, room in zip(lineup.used, rooms, strict=True)]
            draft = self._drafted(table, cards, kind)
            is_whole = draft and not (draft.spilled or draft.cuts[0])
            if draft and draft.cost < below and kind.spills and is_whole:
                drafts = self._barely_spilled(table, cards, kind)
                draft = min(drafts, key=lambda one: one.cost, default=None)
            if not draft or draft.cost >= below:
                break
            placed = self._placed(lineup, draft)
            if placed.fits_its_devices:
                best, below = _Found(draft.cost, placed), draft.cost
            for other in _with_other_portions(draft, table, cards[0]):
                if other.cost < below and (tried := self._placed(lineup, other)).fits_its_devices:
                    best, below = _Found(other.cost, tried), other.cost
            if placed.fits_its_devices:
                break
            rooms = _tightened(rooms, table, lineup, draft, placed)
        return best, rooms

    def _room(self, device: Device) -> float:
        if device.free is None:  # it is trusted with a share that the user gave it, and no other
            return 0 if "tensor_split" in self.choose else math.inf
        return device.free - self.load.reserve(device)

    def _drafted(self, table: Table, cards: Sequence[Card], kind: _Kind) -> _Draft | None:
        division = Division(table, cards, spills=kind.spills)
        if "tensor_split" in self.choose:
            cuts = division.cheapest(kind.on_host)
        else:
            cuts = min((self._given_cuts(count) for count in kind.on_host), key=division.cost)
        spilled = division.spilled(cuts)
        return None if spilled is None else _Draft(division.cost(cuts), cuts, spilled)

    def _barely_spilled(self, table: Table, cards: Sequence[Card], kind: _Kind) -> Iterator[_Draft]:
        """Any override ends the queueing of inputs between cards, and so frees its buffers.

        So the smallest is worth its cost, on whichever card gains most by the room that it makes.
        """
        smallest = min(own[0].matrices.stored for own in table.portions if own)
        for at, card in enumerate(cards):
            roomier = [*cards[:at], card._replace(room=card.room + smallest), *cards[at + 1 :]]
            if draft := self._drafted(table, roomier, kind._replace(spills=False)):
                costs = table.on_card(card.specs, True).portions
                own = [layer for layer in range(*draft.cuts[at : at + 2]) if costs[layer]]
                for layer in own[:1]:
                    spilled = {layer: table.portions[layer][0]}
                    yield _Draft(draft.cost + costs[layer][0], draft.cuts, spilled)

    def _given_cuts(self, on_host: int) -> list[int]:
        shape, devices = self.load.shape, self.hardware.devices
        setup = replace(self.load.setup, gpu_layers=shape.offloadable - on_host)
        places = place(len(shape.layers), setup, devices)
        counts = (places.count(at) for at in range(len(devices)))
        return list(itertools.accumulate(counts, initial=on_host))

    def _placed(self, lineup: _Lineup, draft: _Draft) -> Placed:
        shape, setup, devices = self.load.shape, self.load.setup, lineup.devices
        counts = [stop - start for start, stop in itertools.pairwise(draft.cuts)]
        if "gpus" in self.choose:
            devices = _renamed(list(itertools.compress(devices, counts)))
            setup = replace(setup, tensor_split=tuple(filter(None, counts)))
        elif "tensor_split" in self.choose:
            before, after = [0] * lineup.first, [0] * (len(devices) - lineup.last - 1)
            setup = replace(setup, tensor_split=(*before, *counts, *after))
        if "gpu_layers" in self.choose and draft.cuts[0]:
            setup = replace(setup, gpu_layers=sum(counts))
        if draft.spilled:
            setup = with_spill(shape, setup, draft.spilled)
        return Placed(replace(self.load, setup=setup), replace(self.hardware, devices=devices))


def _with_other_portions(draft: _Draft, table: Table, first: Card) -> Iterator[_Draft]:
    """The first card fetches what is spilled, so two small matrices may suit it better than one."""
    if len(draft.spilled) == 1:
        ((layer, portion),) = draft.spilled.items()
        portions, costs = table.portions[layer], table.on_card(first.specs, True).portions[layer]
        without = draft.cost - costs[portions.index(portion)]
        for other, cost in zip(portions, costs, strict=True):
            if other != portion:
                yield _Draft(without + cost, draft.cuts, {layer: other})


def _tightened(
    rooms: list[float], table: Table, lineup: _Lineup, draft: _Draft, placed: Placed
) -> list[float]:
    uses = {use.uuid or use.name: use for use in placed.estimate.devices}
    spans, tighter = itertools.pairwise(draft.cuts), []
    for room, device, (start, stop) in zip(rooms, lineup.used, spans, strict=True):
        use = uses.get(device.uuid or device.name)
        if use and use.free is not None and stop > start:
            own = (one for layer, one in draft.spilled.items() if start <= layer < stop)
            held = table.sizes[stop] - table.sizes[start] - sum(one.matrices.stored for one in own)
            room = min(room, held + use.free - use.total)
        tighter.append(room)
    return tighter


def _orders(devices: list[Device]) -> list[list[Device]]:
    """Only the ends matter: the first card reads prompts, and the last holds the output layer.

    The cards between them may go unused. Those that are alike keep the order that they came in.
    """
    ranked = _ranked(devices)
    if len(ranked) > _FEW_CARDS:
        firsts = _best_of_each_kind(ranked)
    else:
        firsts = list({(one.specs, one.free): one for one in ranked[::-1]}.values())[::-1]
    orders = [[first] for first in firsts]
    if len(firsts) > _FEW_KINDS:
        widest_link = max(firsts, key=lambda one: specs_at(one).pcie_gbs)
        firsts = [one for at, one in enumerate(firsts) if at < 2 or one is widest_link]
    for first in firsts:
        rest = [one for one in ranked if one is not first]
        for last in reversed(_best_of_each_kind(rest) if len(ranked) > _FEW_CARDS else rest):
            orders.append([first, *(one for one in rest if one is not last), last])
    return orders


def _ranked(devices: Sequence[Device]) -> list[Device]:
    return sorted(devices, key=lambda one: (specs_at(one), one.free), reverse=True)


def _best_of_each_kind(ranked: list[Device]) -> list[Device]:
    return [next(alike) for _, alike in itertools.groupby(ranked, specs_at)]


def _renamed(devices: Sequence[Device]) -> tuple[Device, ...]:
    return tuple(replace(device, name=f"CUDA{at}") for at, device in enumerate(devices))
