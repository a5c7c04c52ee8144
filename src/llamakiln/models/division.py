"""Dividing a model's layers between the host and some cards in a given order, at least cost."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llamakiln.machine.specs import Specs
from llamakiln.models.cache import context_by_layer
from llamakiln.models.memory import Load
from llamakiln.models.placement import Moves, weights_of
from llamakiln.models.shape import Layer
from llamakiln.models.speed import NEXT_CARD_SECONDS, Prices, Seconds
from llamakiln.models.spill import Portion, portions_by_layer
from llamakiln.models.work import WITH_ITS_LAYER, Matrices, Parts, parts_by_layer, total, without

READ, WRITTEN = 1000, 250
"""The tokens of prompt and of answer in a usual turn, by which a placement is priced."""

_OVERFLOW = 1.0
"""For each byte that has no room. It leads the search towards a division that fits."""
_EVENNESS = 0.003
_SCATTER = 0.0005
"""These only settle ties: equal cards are filled alike, and spill from the first layers."""
_REACH = 3


def turn_seconds(seconds: Seconds) -> float:
    return READ * seconds.prompt + WRITTEN * seconds.generation


NEXT_CARD = turn_seconds(Seconds(NEXT_CARD_SECONDS))


def _running(values: Iterable[float]) -> list[float]:
    return [0, *itertools.accumulate(values)]


class _OnCard(NamedTuple):
    whole: list[float]
    """The cost of the layers before each index, and what spilling all of them would add."""
    spilled: list[float]
    portions: list[list[float]]


class Table:
    """Each layer's size, and its cost in each place. Sums run from the first layer."""

    def __init__(self, load: Load, prices: Prices, *, host_byte_cost: float = 0) -> None:
        shape, setup = load.shape, load.setup
        weights, moves = weights_of(shape, setup), Moves.of(setup)
        scale = load.corrections.context * setup.kv_offload
        beside = [*(round(n * scale) for n in context_by_layer(shape, setup)), weights.tied]
        self.sizes = _running(map(sum, zip(weights.by_layer, beside, strict=True)))
        self.portions = portions_by_layer(shape, moves)
        self.spillable = _running(own[-1].matrices.stored if own else 0 for own in self.portions)
        self._prices, self._host_byte_cost = prices, host_byte_cost
        self._kinds: dict[tuple[Layer | None, Parts, tuple[Portion, ...]], int] = {}
        layers = zip(
            (*shape.layers, None), parts_by_layer(shape, moves), self.portions, strict=True
        )
        self._kind_of = [self._kinds.setdefault(one, len(self._kinds)) for one in layers]
        self.on_card = functools.cache(self._on_card)

    def must_stay(self, on_host: int, *, spills: bool) -> float:
        """The bytes that are left for the cards, at the least."""
        spillable = self.spillable[-1] - self.spillable[on_host] if spills else 0
        return self.sizes[-1] - self.sizes[on_host] - spillable

    def _price(self, layer: Layer | None, card: Specs | None, parts: Parts) -> float:
        return turn_seconds(self._prices.layer(layer, card, parts)) if parts else 0

    @functools.cached_property
    def on_host(self) -> list[float]:
        prices = [self._price(layer, None, parts) for layer, parts, _ in self._kinds]
        sums = _running(prices[kind] for kind in self._kind_of)
        return [
            cost + size * self._host_byte_cost for cost, size in zip(sums, self.sizes, strict=True)
        ]

    def _on_card(self, card: Specs, spills: bool) -> _OnCard:
        whole = [self._price(layer, card, parts) for layer, parts, _ in self._kinds]
        extra = [
            [
                self._price(layer, card, _spilled(parts, portion.matrices))
                + portion.matrices.stored * self._host_byte_cost
                - unspilled
                for portion in (portions if spills else ())
            ]
            for (layer, parts, portions), unspilled in zip(self._kinds, whole, strict=True)
        ]
        return _OnCard(
            _running(whole[kind] for kind in self._kind_of),
            _running(extra[kind][-1] if extra[kind] else 0 for kind in self._kind_of),
            [extra[kind] for kind in self._kind_of],
        )


def _spilled(parts: Parts, portion: Matrices) -> Parts:
    by_place = dict(parts)
    by_place[WITH_ITS_LAYER] = without(by_place[WITH_ITS_LAYER], portion)
    by_place[None] = total(by_place.get(None, Matrices()), portion)
    return tuple(by_place.items())


class Card(NamedTuple):
    specs: Specs
    room: float
    """For its layers' weights and context."""


class Division:
    """Cuts are where each card's layers begin, and last the end of them all.

    The layers before the first cut are the host's. A card whose layers overfill it spills from the
    first of them, if it may.
    """

    def __init__(self, table: Table, cards: Sequence[Card], *, spills: bool) -> None:
        self._table, self._cards, self._spills = table, cards, spills
        self._costs = [table.on_card(card.specs, spills) for card in cards]
        self._held = functools.cache(self._cost_of)
        self._layers = len(table.sizes) - 1

    def cost(self, cuts: Sequence[int]) -> float:
        held = (self._held(at, *span) for at, span in enumerate(itertools.pairwise(cuts)))
        return self._on_host(cuts[0]) + sum(held) - NEXT_CARD

    def spilled(self, cuts: Sequence[int]) -> dict[int, Portion] | None:
        """By layer. None where a card overflows all the same."""
        portions = self._table.portions
        spilled: dict[int, Portion] = {}
        for at, (start, stop) in enumerate(itertools.pairwise(cuts)):
            over = self._excess(at, start, stop)
            if over > self._spillable(start, stop):
                return None
            if over:
                last, choice = self._last_spilled(start, over)
                spilled |= {i: portions[i][-1] for i in range(start, last) if portions[i]}
                spilled[last] = portions[last][choice]
        return spilled

    def cheapest(self, on_host: range) -> list[int]:
        """With a layer or more on the first card and on the last, and `on_host` on the host.

        The cost is close to convex in the cuts, so they are moved in long strides and then in ever
        shorter ones. At each stride every combination of moves is weighed at once.
        """
        cuts, stride = self._filled(on_host), max(self._layers // (2 * _REACH), 1)
        while stride:
            moved = self._best_near(cuts, stride, on_host)
            if self.cost(moved) < self.cost(cuts):
                cuts = moved
            else:
                stride //= 2
        return cuts

    def _filled(self, on_host: range) -> list[int]:
        """A start on as few cards as will do: the ends first, and then the others in order."""
        count, layers = len(self._cards), self._layers - on_host[0]
        each = (self._table.sizes[-1] - self._table.sizes[on_host[0]]) / layers or 1
        counts = [int(at in (0, count - 1)) for at in range(count)]
        for at in (0, count - 1, *range(1, count - 1)):
            fitting = max(int(self._cards[at].room / each) - counts[at], 0)
            counts[at] += min(fitting, layers - sum(counts))
        counts[0] += layers - sum(counts)
        return list(itertools.accumulate(counts, initial=on_host[0]))

    def _best_near(self, cuts: list[int], stride: int, on_host: range) -> list[int]:
        def near(cut: int) -> range:
            return range(cut - _REACH * stride, cut + _REACH * stride + 1, stride)

        best = {cut: (self._on_host(cut), [cut]) for cut in near(cuts[0]) if cut in on_host}
        last, held = len(self._cards) - 1, self._held
        for at in range(last + 1):
            fewest, starts, best = at in (0, last), best, {}
            for stop in [self._layers] if at == last else near(cuts[at + 1]):
                ways = [
                    (cost + held(at, start, stop), before)
                    for start, (cost, before) in starts.items()
                    if start + fewest <= stop <= self._layers
                ]
                if ways:
                    cost, before = min(ways)
                    best[stop] = cost, [*before, stop]
        return best[self._layers][1]

    def _on_host(self, layers: int) -> float:
        return self._table.on_host[layers] if layers else 0

    def _excess(self, at: int, start: int, stop: int) -> float:
        held = self._table.sizes[stop] - self._table.sizes[start]
        return max(held - self._cards[at].room, 0) if stop > start else 0

    def _spillable(self, start: int, stop: int) -> float:
        return self._table.spillable[stop] - self._table.spillable[start] if self._spills else 0

    def _last_spilled(self, start: int, over: float) -> tuple[int, int]:
        """The layer that makes up the rest, and which of its portions does."""
        spillable = self._table.spillable
        last = bisect.bisect_left(spillable, spillable[start] + over) - 1
        rest = spillable[start] + over - spillable[last]
        portions = self._table.portions[last]
        return last, bisect.bisect_left(portions, rest, key=lambda one: one.matrices.stored)

    def _cost_of(self, at: int, start: int, stop: int) -> float:
        if stop == start:
            return 0
        sizes, costs = self._table.sizes, self._costs[at]
        fill = min((sizes[stop] - sizes[start]) / max(self._cards[at].room, 1), 1)
        cost = NEXT_CARD + (costs.whole[stop] - costs.whole[start]) * (1 + _EVENNESS * fill)
        over = self._excess(at, start, stop)
        if not over:
            return cost
        if (overflow := over - self._spillable(start, stop)) > 0:
            return cost + costs.spilled[stop] - costs.spilled[start] + overflow * _OVERFLOW
        last, choice = self._last_spilled(start, over)
        extra = costs.spilled[last] - costs.spilled[start] + costs.portions[last][choice]
        return cost + extra * (1 + _SCATTER * at)
