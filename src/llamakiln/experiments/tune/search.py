"""The settings worth trying, one kind at a time, and a change only for a clear gain."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, TypeVar

from llamakiln.experiments.results import OBVIOUS, SMALLEST_DIFFERENCE, difference, in_turn
from llamakiln.fitting.spills import spills_in
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Argument, arguments_in, as_written
from llamakiln.llamacpp.values import spelled
from llamakiln.models.tensor_types import UNQUANTISED_CACHE_TYPES
from llamakiln.profiles.profile import DEFAULTS, Profile

Knob = Literal["placement", "threads", "flash_attention", "experts", "ubatch", "split", "cache"]

SPEED_KEYS = (
    "gpu_layers",
    "tensor_split",
    "cpu_moe_layers",
    "flash_attention",
    "ubatch",
    "batch",
    "threads",
)
LOSSY_KEYS = ("cache_type_k", "cache_type_v")

Variant = TypeVar("Variant", bound=Hashable)
Tried = TypeVar("Tried", bound=Hashable, contravariant=True)

_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_PASSES = 3, 5, 3
_UUID_SHOWN = len("GPU-12345678")


@dataclass(frozen=True)
class Limits:
    """What the machine and the model allow."""

    cores: int
    physical_cores: int
    layers: int
    has_experts: bool = False
    room: tuple[int, ...] = ()
    """The free bytes of each device, in the split's order."""
    lossy: bool = False


def in_keys(profile: Profile, layers: int) -> Profile:
    """The same launch, with the settings that are tuned in their keys, where they can be."""
    if profile.settings[options.CPU_MOE] and layers:
        count = Argument.of(options.CPU_MOE_LAYERS, layers)
        arguments = [
            count if one.option is options.CPU_MOE else one for one in arguments_in(profile.args)
        ]
        env = dict(profile.env)
        if env.pop(options.CPU_MOE.variables[0], None):
            arguments.insert(0, count)
        profile = profile.replace(args=as_written(arguments), env=env)
    return profile.with_keys(options.BY_KEY)


def with_defaults(profile: Profile) -> Profile:
    """What llama.cpp does by itself for the same model, context and caches."""
    return profile.without(spills_in(profile)).changed(**{k: DEFAULTS[k] for k in SPEED_KEYS})


def knobs(limits: Limits) -> list[Knob]:
    """Those that usually matter most come first, since the time may run out."""
    on_devices: list[Knob] = ["placement", "experts", "split"] if limits.room else []
    usual: list[Knob] = ["flash_attention", "ubatch"]
    mostly_on_cpu = not limits.room or limits.has_experts
    rest: list[Knob] = ["threads", *usual] if mostly_on_cpu else [*usual, "threads"]
    lossy: list[Knob] = ["cache"] if limits.lossy else []
    return on_devices + rest + lossy


def variants(knob: Knob, profile: Profile, limits: Limits) -> Iterator[dict[str, Any]]:
    """Changes to the profile, likeliest first. Whether they fit is for the caller to check."""
    match knob:
        case "placement" if profile.gpu_layers != "all":
            yield {"gpu_layers": "all"}
        case "threads":
            counts = (limits.physical_cores, limits.physical_cores // 2, limits.cores)
            spare = (limits.physical_cores - 1,) if limits.physical_cores > 4 else ()
            yield from ({"threads": count} for count in (*counts, *spare) if count)
        case "flash_attention":
            yield {"flash_attention": "on"}
            if profile.cache_type_v in (None, *UNQUANTISED_CACHE_TYPES):
                yield {"flash_attention": "off"}
        case "ubatch":
            now, most = map(profile.settings.or_default, (options.UBATCH, options.BATCH))
            yield from ({"ubatch": size} for size in (512, 1024, 2048, 256) if now != size <= most)
        case "experts" if limits.has_experts:
            fewer = range(profile.value("cpu_moe_layers") or limits.layers + 1)
            yield from ({"gpu_layers": "all", "cpu_moe_layers": count or None} for count in fewer)
        case "split" if len(limits.room) > 1:
            yield from (
                {"tensor_split": split} for split in _splits(limits.room, limits.layers + 1)
            )
        case "cache":
            for kind in ("q8_0", "q4_0"):
                yield {"cache_type_k": kind, "cache_type_v": kind, "flash_attention": "on"}


def _splits(room: Sequence[int], layers: int) -> Iterator[tuple[int, ...]]:
    """By room, and then leaning on each device in turn, from all the way to a little."""
    fair = [one / sum(room) for one in room] if sum(room) else [1 / len(room)] * len(room)
    yield _in_layers(fair, layers)
    for lean in (1, 0.5, 0.25, 0.1):
        for favoured in range(len(room)):
            shares = [one * (1 - lean) + lean * (n == favoured) for n, one in enumerate(fair)]
            yield _in_layers(shares, layers)


def _in_layers(shares: Sequence[float], layers: int) -> tuple[int, ...]:
    edges = [round(sum(shares[:count]) * layers) for count in range(len(shares) + 1)]
    return tuple(edges[n + 1] - edges[n] for n in range(len(shares)))


def changes(before: Profile, after: Profile) -> dict[str, tuple[str, str]]:
    """By key, the value before and after, in words."""
    old, new = _in_words(before), _in_words(after)
    return {key: (old[key], new[key]) for key in old if old[key] != new[key]}


def _in_words(profile: Profile) -> dict[str, str]:
    values = {key: profile.value(key) for key in ("context", *SPEED_KEYS, *LOSSY_KEYS)}
    values["gpus"] = tuple(uuid[:_UUID_SHOWN] for uuid in profile.gpus)
    values["overrides"] = tuple(argument.value for argument in spills_in(profile))
    return {key: "default" if one in (None, ()) else spelled(one) for key, one in values.items()}


class Track(Protocol[Tried]):
    def score(self, settings: Tried) -> float | None:
        """One more trial. Higher is better, and None means that these settings do not work."""

    def has_time(self, *settings: Tried) -> bool:
        """For a trial of each, with enough left over for the final."""


class Search(Generic[Variant]):
    def __init__(self, track: Track[Variant], start: Variant) -> None:
        self._track, self.best = track, start
        self._scores: dict[Variant, list[float | None]] = {}
        self.finished = True
        """False where the time ran out with settings still to try."""

    def run(self, kinds: Sequence[Callable[[Variant], Iterable[Variant]]]) -> Variant:
        """Settings affect each other, so a pass that changed something is followed by another."""
        self._score(self.best)
        for _ in range(_MOST_PASSES):
            before = self.best
            for variants_of in kinds:
                self._improve(variants_of(self.best))
            if self.best == before:
                break
        return self.best

    def _score(self, settings: Variant) -> float | None:
        self._scores.setdefault(settings, []).append(self._track.score(settings))
        return self._scores[settings][-1]

    def _usual(self, settings: Variant) -> float:
        """Settings that have failed even once are worth nothing."""
        scores = self._scores[settings]
        return sum(filter(None, scores)) / len(scores) if all(scores) else 0

    def _improve(self, variants: Iterable[Variant]) -> None:
        """Each gets one trial. Only the most promising is worth the repeats that prove a gain."""
        tried = []
        for settings in variants:
            if settings in self._scores:
                continue
            if not self._track.has_time(settings):
                self.finished = False
                break
            self._score(settings)
            tried.append(settings)
        challenger = max(tried, key=self._usual, default=self.best)
        new, old = self._usual(challenger), self._usual(self.best)
        if new > old * OBVIOUS or (
            new > old * (1 + SMALLEST_DIFFERENCE) and self._beats(challenger)
        ):
            self.best = challenger

    def _beats(self, challenger: Variant) -> bool:
        # Afresh, for the trial that made it the most promising may just have been its luckiest.
        scores: dict[Variant, list[float]] = {self.best: [], challenger: []}
        for number in range(_MOST_ROUNDS):
            if not self._usual(self.best) or not self._usual(challenger):
                return bool(self._usual(challenger))
            if not self._track.has_time(*scores):
                # The final will say whether it is really faster.
                self.finished = False
                return self._usual(challenger) > self._usual(self.best)
            for settings in in_turn(list(scores), number):
                scores[settings] += filter(None, [self._score(settings)])
            found = difference(scores[self.best], scores[challenger])
            if found and found.verdict != "tie" and self._usual(challenger):
                return found.verdict == "faster"
            if found and number + 1 >= _FEWEST_ROUNDS and found.change < SMALLEST_DIFFERENCE:
                break
        return False
