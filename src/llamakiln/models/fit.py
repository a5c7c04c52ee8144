"""The trade between context, speed and accuracy, for the settings that were left open."""

import bisect
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from llamakiln.models.memory import Load
from llamakiln.models.placement import Hardware, weights_of
from llamakiln.models.search import NO_GAIN, Choice, Placed, Search
from llamakiln.models.shape import Shape
from llamakiln.toolbox.text import GIB, MIB, counted, size

Preference = Literal["speed", "balanced", "context"]

SMALLEST_CONTEXT = 4096
_WORKING_CONTEXT = 8192
AGENT_CONTEXT = 32_768
_AGENT_CONTEXTS = (AGENT_CONTEXT, 49_152, 65_536)
"""For each slot. A coding agent needs the first, and the others are taken when they come cheap."""
_CONTEXT_STEP, _LONG_STEP = 1024, 8192
_DEEPEST_PRICED = 16_384
_UBATCHES = (512, 1024, 2048, 4096)
_CUSHION = 384 * MIB
"""Context that nobody asked for leaves this free, since a desktop's needs come and go."""
_HOST_CUSHION = GIB
_LEAST_FOR_A_SLOT = 1024

# Ratios of the time for a turn.
_CHEAP, _WORTH_4_BITS, _LONGEST_COSTS = 1.05, 1.1, 2


class Concession(NamedTuple):
    brief: str
    sentence: str


@dataclass(frozen=True)
class Fitted:
    placed: Placed
    """The nearest attempt, when nothing fits."""
    gave_up: tuple[Concession, ...]


def context_presets(shape: Shape) -> list[int]:
    """From 4k to the model's limit, doubling."""
    doubled = (SMALLEST_CONTEXT << power for power in range(20))
    return [*(size for size in doubled if size < shape.trained_context), shape.trained_context]


def working_depth(load: Load) -> int:
    """How full a slot usually is."""
    return min(load.setup.slot_context(load.shape.trained_context) // 2, _DEEPEST_PRICED)


class Fitter:
    """The best values for the settings in `choose`; the others are kept as `load` has them."""

    def __init__(
        self,
        load: Load,
        hardware: Hardware,
        choose: frozenset[Choice],
        depth: int | None = None,
        largest_ubatch: int | None = None,
    ) -> None:
        self._ubatches = [size for size in _UBATCHES if size <= (largest_ubatch or size)]
        if not self._ubatches or not hardware.devices:
            choose -= {"ubatch"}
        ideals: dict[Choice, dict[str, object]] = {
            "gpu_layers": {"gpu_layers": None},
            "tensor_split": {"tensor_split": ()},
            "cache_type": {"cache_type_k": "f16", "cache_type_v": "f16"},
            "cpu_moe_layers": {"cpu_moe_layers": 0},
            "ubatch": {"ubatch": _UBATCHES[0]},
        }
        self._ideal = load.having(
            **{k: v for one in choose for k, v in ideals.get(one, {}).items()}
        )
        self._hardware, self._choose, self._depth = hardware, choose, depth
        self._cushioned = max(hardware.host_free - _HOST_CUSHION, 0)
        self._limit = load.shape.trained_context * load.setup.streams
        self._at = functools.cache(self._best_at)

    def fit(self, preference: Preference | None = None) -> Fitted:
        """Without a preference: the most context that the cards hold whole, the fastest first."""
        if "context" not in self._choose:
            found = self._at(self._ideal.setup.context)
        elif preference is None:
            found = self._largest_whole(in_any_order=False) or self._longest
        elif preference == "context":
            found = self._longest
        else:
            found = self._fastest if preference == "speed" else self._balanced
        if found:
            return Fitted(found, tuple(_concessions(self._ideal, found)))
        least = self._ideal
        if "context" in self._choose:
            least = least.having(context=self._in_all(SMALLEST_CONTEXT))
        return Fitted(self._search(least).nearest(), ())

    def runners_up(self) -> list[Placed]:
        """For the load's own context and cache, the best with each micro-batch, fastest first."""
        found = filter(None, (self._search(one).fastest() for one in self._batches(self._ideal)))
        return sorted(found, key=self._turn)

    def _for_each_slot(self, context: int) -> int:
        return min(context * self._ideal.setup.streams, self._limit)

    def _in_all(self, context: int) -> int:
        return min(max(context, _LEAST_FOR_A_SLOT * self._ideal.setup.streams), self._limit)

    def _search(self, load: Load) -> Search:
        hardware = self._hardware
        if "context" in self._choose and load.setup.context > self._in_all(_WORKING_CONTEXT):
            hardware = replace(hardware, host_free=self._cushioned)
        return Search(load, hardware, self._choose, self._priced_at(load))

    def _priced_at(self, load: Load) -> int:
        return working_depth(load) if self._depth is None else min(self._depth, load.setup.cells)

    def _turn(self, placed: Placed) -> float:
        return placed.seconds(self._priced_at(placed.load))

    def _costs(self, placed: Placed, base: Placed) -> float:
        """As deep as `base` is priced, and with its cache: only the placement differs."""
        return _cached_like(placed, base).seconds(self._priced_at(base.load)) / self._turn(base)

    def _is_bearable(self, placed: Placed, fastest: Placed) -> bool:
        """Neither generating nor reading has become much slower."""
        depth = self._priced_at(fastest.load)
        times = (one.for_a_token(depth) for one in (_cached_like(placed, fastest), fastest))
        return all(now <= _LONGEST_COSTS * best for now, best in zip(*times, strict=True))

    def _batches(self, load: Load) -> list[Load]:
        if "ubatch" not in self._choose:
            return [load]
        sizes = [size for size in self._ubatches if size <= load.setup.cells] or _UBATCHES[:1]
        return [load.having(ubatch=size) for size in sizes]

    def _batched(self, load: Load, place: Callable[[Search], Placed | None]) -> Placed | None:
        """A larger micro-batch reads prompts faster, and takes memory from the weights."""
        found: list[tuple[float, Placed]] = []
        batches = self._batches(load)
        for batched in batches:
            if not (placed := place(self._search(batched))):
                break
            found.append((self._turn(placed), placed))
            for_free = replace(placed, load=placed.load.having(ubatch=batches[-1].setup.ubatch))
            if self._turn(for_free) * NO_GAIN > min(seconds for seconds, _ in found):
                break  # even if it took no memory, the largest would gain nothing
        least = min((seconds for seconds, _ in found), default=0)
        return next((placed for seconds, placed in found if seconds <= least * NO_GAIN), None)

    def _cached_as(self, load: Load, kind: str) -> Load | None:
        if "cache_type" not in self._choose or not _can_quantise_cache(load):
            return None
        return load.having(cache_type_k=kind, cache_type_v=kind)

    def _best_at(self, context: int) -> Placed | None:
        """A quantised cache costs accuracy, so it has to buy a clearly better placement."""
        load = self._ideal.having(context=context)
        best = self._batched(load, Search.fastest)
        if best and best.cards <= 1 and not any(_on_the_cpu(load, best)):
            return best
        if eight_bits := self._cached_as(load, "q8_0"):
            best = self._if_better(self._batched(eight_bits, Search.fastest), best, _CHEAP)
        if four_bits := self._cached_as(load, "q4_0"):
            if not best:
                return self._batched(four_bits, Search.fastest)
            if "context" not in self._choose and not load.shape.experts:
                return self._if_better(self._batched(four_bits, Search.whole), best, _WORTH_4_BITS)
        return best

    def _if_better(self, new: Placed | None, old: Placed | None, by: float) -> Placed | None:
        return new if new and (not old or self._costs(new, old) * by < 1) else old

    @functools.cached_property
    def _fastest(self) -> Placed | None:
        found = self._at(self._in_all(_WORKING_CONTEXT)) or self._at(self._in_all(SMALLEST_CONTEXT))
        return found and self._grown(found, self._for_each_slot(_AGENT_CONTEXTS[-1]), _CUSHION)

    @functools.cached_property
    def _balanced(self) -> Placed | None:
        fastest, for_an_agent = self._fastest, self._at(self._in_all(_AGENT_CONTEXTS[0]))
        if not fastest or not for_an_agent:
            return fastest and self._stretched(fastest, lambda _: True)
        base = self._at(self._for_each_slot(_AGENT_CONTEXTS[0]))
        if not base or (base is not for_an_agent and not self._is_bearable(base, fastest)):
            start = max(fastest, for_an_agent, key=_context)
            return self._stretched(start, lambda one: self._is_bearable(one, fastest))
        best = base
        for context in _AGENT_CONTEXTS[1:]:
            longer = self._at(self._for_each_slot(context))
            if not longer or self._costs(longer, base) > _CHEAP or _takes_more(longer, base):
                break
            best = longer
        best = self._grown(best, self._for_each_slot(_AGENT_CONTEXTS[-1]), _CUSHION)
        return max(fastest, best, key=_context)

    @functools.cached_property
    def _longest(self) -> Placed | None:
        fastest, balanced = self._fastest, self._balanced
        if not fastest or not balanced:
            return None
        longest = self._stretched(balanced, lambda one: self._is_bearable(one, fastest))
        return max(self._largest_whole(in_any_order=True) or longest, longest, key=_context)

    def _stretched(self, start: Placed, will_do: Callable[[Placed], bool]) -> Placed:
        """With the largest context whose best placement will do. Context never buys 4 bits."""

        def placed_at(context: int) -> Placed | None:
            found = self._at(context)
            is_coarser = found and found.load.setup.cache_type_k == "q4_0" != start_cache
            return found if found and not is_coarser and will_do(found) else None

        start_cache, context = start.load.setup.cache_type_k, start.load.setup.context
        found = _last(
            placed_at, context - context % _LONG_STEP + _LONG_STEP, self._limit, _LONG_STEP
        )
        return self._grown(found or start, self._limit)

    def _grown(self, placed: Placed, limit: int, spare: int = 0) -> Placed:
        """The same placement, with all the context that there is room for."""
        hardware = replace(placed.hardware, host_free=self._cushioned)

        def placed_at(context: int) -> Placed | None:
            longer = Placed(placed.load.having(context=context), hardware)
            cards = (use for use in longer.estimate.devices if use.total and use.free is not None)
            roomy = all(use.total + spare <= (use.free or 0) for use in cards)
            return longer if roomy and longer.estimate.fits else None

        if _context(placed) >= limit:
            return placed
        return _last(placed_at, _context(placed) + _CONTEXT_STEP, limit, _CONTEXT_STEP) or placed

    def _largest_whole(self, *, in_any_order: bool) -> Placed | None:
        for load in filter(None, (self._ideal, self._cached_as(self._ideal, "q8_0"))):

            def whole_at(context: int, load: Load = load) -> Placed | None:
                search = self._search(load.having(context=context))
                return (search if in_any_order else search.fastest_first()).whole()

            if found := _last(
                whole_at, SMALLEST_CONTEXT, load.shape.trained_context, _CONTEXT_STEP
            ):
                return self._batched(load.having(context=found.load.setup.context), Search.whole)
        return None


def _last(
    placed_at: Callable[[int], Placed | None], start: int, limit: int, step: int
) -> Placed | None:
    """At the largest context that has a placement. Halving finds it: memory only grows."""
    if found := placed_at(limit):
        return found
    contexts = range(start, limit, step)
    if not contexts or not placed_at(start):
        return None
    count = bisect.bisect_left(contexts, True, lo=1, key=lambda context: not placed_at(context))
    return placed_at(contexts[count - 1])


def _cached_like(placed: Placed, other: Placed) -> Placed:
    keys, values = other.load.setup.cache_type_k, other.load.setup.cache_type_v
    return replace(placed, load=placed.load.having(cache_type_k=keys, cache_type_v=values))


def _context(placed: Placed) -> int:
    return placed.load.setup.context


def _takes_more(placed: Placed, base: Placed) -> bool:
    return (
        placed.cards > base.cards or placed.load.setup.cache_type_k != base.load.setup.cache_type_k
    )


def _can_quantise_cache(load: Load) -> bool:
    """It takes flash attention, and heads that are a whole number of 32-value blocks."""
    cached = [layer for layer in load.shape.layers if layer.kv_heads]
    whole = all(layer.key_length % 32 == layer.value_length % 32 == 0 for layer in cached)
    return load.setup.flash_attention and bool(cached) and whole


def _concessions(ideal: Load, chosen: Placed) -> Iterator[Concession]:
    kind = chosen.load.setup.cache_type_k
    if kind != ideal.setup.cache_type_k:
        cost = "little" if kind == "q8_0" else "some"
        sentence = f"The cache is {kind} instead of f16, which costs {cost} accuracy."
        yield Concession(f"{kind} cache", sentence)
    yield from _on_the_cpu(ideal, chosen)


def _on_the_cpu(ideal: Load, chosen: Placed) -> Iterator[Concession]:
    before, after, shape = ideal.setup, chosen.load.setup, ideal.shape
    if after.gpu_layers != before.gpu_layers:
        where = "the cards" if len(chosen.hardware.devices) > 1 else "the card"
        yield Concession(
            f"{counted(shape.offloadable - (after.gpu_layers or 0), 'layer')} on CPU",
            f"Only {after.gpu_layers} of {shape.offloadable} layers are on {where}."
            if after.gpu_layers
            else "Every layer is on the CPU.",
        )
    if (after.cpu_moe_layers, after.overrides) != (before.cpu_moe_layers, before.overrides):
        then, now = (weights_of(shape, setup).by_layer for setup in (before, after))
        layers = sum(new < old for old, new in zip(then, now, strict=True))
        moved = size(sum(then) - sum(now))
        short, what = ("experts",) * 2 if shape.experts else ("FFN", "feed-forward weights")
        yield Concession(
            f"{moved} of {short} on CPU",
            f"{moved} of {what}, from {layers} of {shape.trunk} layers, stay on the CPU.",
        )
