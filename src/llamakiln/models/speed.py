"""How long a token takes, to generate and to read, as the sum of what each layer costs."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from llamakiln.machine.specs import Specs
from llamakiln.models.placement import Device, Hardware, Moves, place
from llamakiln.models.setup import Setup
from llamakiln.models.shape import Layer, Shape
from llamakiln.models.tensor_types import CACHE_TYPES
from llamakiln.models.work import WITH_ITS_LAYER, Matrices, Parts, parts_by_layer


@dataclass(frozen=True)
class Constants:
    """Fitted to public measurements by scripts/refit-speed. A tick is one core for one cycle."""

    # Generating on a card.
    card_read: float = 0.839
    """The share of its bandwidth that it reaches."""
    byte_ticks: float = 15.2
    """To work through a byte of weights. Volta's cores, and the A100's, do more each."""
    volta_byte_ticks: float = 10.1
    pascal_byte_ticks: float = 19.7
    narrow_ticks: float = 5.2
    """More, for each weight of under four bits."""
    attention_ticks: float = 5.67
    """For one value that one head reads from a 16-bit cache, and from a quantised one."""
    quantised_attention_ticks: float = 10.2
    layer_us: float = 34.5
    routing_us: float = 31.1
    """More, for a layer with experts, and for one with a recurrent state."""
    recurrent_us: float = 35.6

    # Generating with the host.
    host_limit_gbs: float = 535
    """What llama.cpp approaches, but never reaches, as memory gets faster."""
    nominal_share: float = 0.837
    nominal_limit_gbs: float = 346
    """These two guess a read rate from a nominal one, of which many channels deliver less."""
    handover_us: float = 41.2
    """For a layer whose work is done in two places."""

    # Reading a prompt on a card.
    multiply_ticks: float = 0.394
    """For one weight and one token."""
    expert_cost: float = 2.42
    """What an expert's weight costs against another, and what a value in the cache does."""
    attention_cost: float = 1.48
    activation_bytes: float = 246
    """Moved in a layer, for each of the embedding's dimensions."""
    link_share: float = 0.661
    expert_spread: float = 10.8
    """With this many tokens for each expert, a micro-batch leaves a third of them unused."""


FITTED = Constants()

# Too few public measurements bear on the rest for them to be fitted.
_MULTIPLYING = {"a100": 0.5, "ampere": 1, "volta": 1, "pascal": 2, "plain": 4.5}
_WITHOUT_FLASH_ATTENTION = 2
_EXPERT_PADDING = 24
"""An expert's tokens are worked on in whole tiles, which wastes about this many places."""
NEXT_CARD_SECONDS = 150e-6
_SOFTNESS = 3
"""Reading and computing overlap, but not wholly: their times add up as cubes."""

# What one thread does in a second, by scripts/refit-speed --processor on an AMD EPYC. Generating's
# attention differed fourfold between its two models.
_THREAD_BYTES = 10.7e9
_THREAD_ATTENTION = 1.7e9
_THREAD_PROMPT_WEIGHTS = 36e9
_THREAD_PROMPT_ATTENTION = 13e9

_WORKER = Specs(bandwidth_gbs=200, cores=2000, boost_mhz=1500, pcie_gbs=1)
"""Only ranks an RPC worker between the cards and the CPU. No forecast is made with it."""


class Seconds(NamedTuple):
    """For one token."""

    generation: float = 0
    prompt: float = 0


def specs_at(device: Device) -> Specs:
    return device.specs or _WORKER


def _overlapping(reading: float, computing: float) -> float:
    return math.pow(reading**_SOFTNESS + computing**_SOFTNESS, 1 / _SOFTNESS)


def _ticking(ticks: float, card: Specs) -> float:
    return ticks / (card.cores * card.boost_mhz * 1e6)


class Prices:
    """What a layer costs in any place. Where a place is None, it is the host."""

    def __init__(
        self, shape: Shape, setup: Setup, hardware: Hardware, depth: int, k: Constants = FITTED
    ) -> None:
        self._shape, self._setup, self._depth, self._k = shape, setup, depth, k
        self._batch = max(min(setup.ubatch, setup.context), 1)
        self._share_used = min(shape.experts_used / max(shape.experts, 1), 1)
        self._cpu, devices = hardware.cpu, hardware.devices
        self._threads = self._cpu.useful_threads
        self._named = {name: specs_at(one) for one in devices for name in one.names}
        self._borrower = specs_at(devices[0]) if devices and setup.op_offload else None
        """The first card, which fetches what is on the host to read a prompt."""

    def layer(self, layer: Layer | None, home: Specs | None, parts: Parts) -> Seconds:
        """`layer` is None for the output, which only a prompt's last token passes through."""
        places = [
            home if name == WITH_ITS_LAYER else self._named.get(name or "") for name, _ in parts
        ]
        costs = [self._weights(own, where) for where, (_, own) in zip(places, parts, strict=True)]
        if layer is None:
            return Seconds(sum(cost.generation for cost in costs))
        cache = home if self._setup.kv_offload else None
        handovers = sum(where is not home for where in (*places, cache))
        routed = any(own.expert_bytes for _, own in parts)
        costs += [self._attention(layer, cache), self._overhead(layer, home, routed, handovers)]
        return Seconds(*map(sum, zip(*costs, strict=True)))

    def _weights(self, matrices: Matrices, card: Specs | None) -> Seconds:
        if card:
            ticks = matrices.read * self._byte_ticks(card) + matrices.narrow * self._k.narrow_ticks
            generation = _overlapping(self._reading(matrices.read, card), _ticking(ticks, card))
            return Seconds(generation, self._for_a_prompt(matrices, card))
        if borrower := self._borrower:
            prompt = self._fetching(self._touched(matrices), borrower)
            prompt += self._for_a_prompt(matrices, borrower)
        else:
            prompt = matrices.weights / (_THREAD_PROMPT_WEIGHTS * self._threads)
        return Seconds(matrices.read * self._host_seconds_per_byte, prompt)

    def _attention(self, layer: Layer, card: Specs | None) -> Seconds:
        if not layer.kv_heads:
            return Seconds()
        k, setup = self._k, self._setup
        keys, values = CACHE_TYPES[setup.cache_type_k], CACHE_TYPES[setup.cache_type_v]
        reach = self._shape.window if layer.sliding else math.inf
        cells = min(self._depth, reach)
        own_values = 0 if self._shape.latent else values.size(layer.value_width)
        cached = cells * (keys.size(layer.key_width) + own_values)
        for_a_cell = layer.heads * (layer.key_length + layer.value_length)
        in_a_prompt = min(self._depth + self._batch / 2, reach) * for_a_cell
        on_a_card = in_a_prompt * k.attention_cost
        if not setup.flash_attention:
            on_a_card *= _WITHOUT_FLASH_ATTENTION
        if card:
            quantised = keys.quantised or values.quantised
            ticks = k.quantised_attention_ticks if quantised else k.attention_ticks
            computing = _ticking(cells * for_a_cell * ticks, card)
            generation = _overlapping(self._reading(cached, card), computing)
            return Seconds(generation, self._multiplying(on_a_card, card))
        if borrower := self._borrower:
            prompt = self._fetching(cached, borrower) + self._multiplying(on_a_card, borrower)
        else:
            prompt = in_a_prompt / (_THREAD_PROMPT_ATTENTION * self._threads)
        computing = cells * for_a_cell / (_THREAD_ATTENTION * self._threads)
        return Seconds(_overlapping(cached * self._host_seconds_per_byte, computing), prompt)

    def _overhead(self, layer: Layer, home: Specs | None, routed: bool, handovers: int) -> Seconds:
        k = self._k
        microseconds = k.layer_us + routed * k.routing_us + bool(layer.state_bytes) * k.recurrent_us
        card, moved = home or self._borrower, self._shape.embedding * k.activation_bytes
        return Seconds(
            (microseconds + handovers * k.handover_us) / 1e6,
            self._reading(moved, card) if card else 0,
        )

    def _byte_ticks(self, card: Specs) -> float:
        if card.arithmetic in ("volta", "a100"):
            return self._k.volta_byte_ticks
        return self._k.pascal_byte_ticks if card.arithmetic == "pascal" else self._k.byte_ticks

    def _reading(self, count: float, card: Specs) -> float:
        return count / (self._k.card_read * card.bandwidth_gbs * 1e9)

    @functools.cached_property
    def _host_seconds_per_byte(self) -> float:
        k, cpu = self._k, self._cpu
        if measured := cpu.read_gbs():
            per_gigabyte = 1 / measured
        else:
            per_gigabyte = 1 / (k.nominal_share * cpu.nominal_gbs) + 1 / k.nominal_limit_gbs
        memory = (per_gigabyte + 1 / k.host_limit_gbs) / 1e9
        return _overlapping(memory, 1 / (_THREAD_BYTES * self._threads))

    def _touched(self, matrices: Matrices) -> float:
        """The bytes that a micro-batch uses: tokens crowd into some experts, and miss others."""
        share = 1 - math.exp(-self._batch * self._share_used / self._k.expert_spread)
        return max(matrices.dense_bytes + matrices.expert_bytes * share, matrices.read)

    def _fetching(self, count: float, card: Specs) -> float:
        return count / (self._k.link_share * card.pcie_gbs * 1e9) / self._batch

    def _for_a_prompt(self, matrices: Matrices, card: Specs) -> float:
        routed = matrices.expert_weights * (self._share_used + _EXPERT_PADDING / self._batch)
        computing = self._multiplying(matrices.dense_weights + routed * self._k.expert_cost, card)
        return computing + self._reading(self._touched(matrices), card) / self._batch

    def _multiplying(self, count: float, card: Specs) -> float:
        return _ticking(count * self._k.multiply_ticks * _MULTIPLYING[card.arithmetic], card)


def seconds_for(
    shape: Shape, setup: Setup, hardware: Hardware, depth: int, constants: Constants = FITTED
) -> Seconds:
    """For one request at a time, with `depth` tokens already in its cache."""
    prices, devices = Prices(shape, setup, hardware, depth, constants), hardware.devices
    places = tuple(place(len(shape.layers), setup, devices))
    generation, prompt = NEXT_CARD_SECONDS * max(len(set(places) - {None}) - 1, 0), 0.0
    for (layer, where, parts), count in _alike(shape, Moves.of(setup), places):
        cost = prices.layer(layer, None if where is None else specs_at(devices[where]), parts)
        generation += count * cost.generation
        prompt += count * cost.prompt
    return Seconds(generation, prompt)


def works_on_host(shape: Shape, setup: Setup, hardware: Hardware) -> bool:
    """Whether the CPU has a part in each token, beyond looking up its embedding."""
    places = tuple(place(len(shape.layers), setup, hardware.devices))
    for (_, where, parts), _ in _alike(shape, Moves.of(setup), places):
        if where is None or any(name is None for name, _ in parts):
            return True
    return not setup.kv_offload


@functools.lru_cache(maxsize=256)
def _alike(
    shape: Shape, moves: Moves, places: tuple[int | None, ...]
) -> list[tuple[tuple[Layer | None, int | None, Parts], int]]:
    every = zip((*shape.layers, None), places, parts_by_layer(shape, moves), strict=True)
    return Counter((layer, where, parts) for layer, where, parts in every if parts).most_common()
