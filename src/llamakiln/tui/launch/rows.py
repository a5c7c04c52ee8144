"""The form's rows: how each setting reads, and what the left and right keys do to it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from textual.content import Content

from llamakiln.findings.finding import MARKS
from llamakiln.fitting.fit import Preset
from llamakiln.launch.fit import Outlook
from llamakiln.machine.model import Machine
from llamakiln.models.estimate import Use
from llamakiln.models.setup import MAX_SLOTS
from llamakiln.profiles.profile import Profile
from llamakiln.store.builds import CURRENT, build_names
from llamakiln.toolbox.text import counted, size
from llamakiln.tui.text import MUTED, STYLES, literal
from llamakiln.tui.widgets.lists import between_arrows
from llamakiln.views.memory import tokens

LABEL_WIDTH = 12
AUTO = "auto"

T = TypeVar("T")

_CONTEXTS = [4096 << power for power in range(7)]
_MICRO_BATCHES = [64 << power for power in range(8)]
_CACHE_TYPES = ("q4_0", "q8_0", "f16")


@dataclass(frozen=True)
class Row:
    key: str
    """A profile's key, "cache" for both cache types, or "share" for one device of the split."""
    label: str
    value: str
    remark: str = ""
    steps: bool = False
    below: Content | None = None
    device: int = 0

    def content(self) -> Content:
        value = literal(self.value.replace("\n", " "), "bold" * self.steps)
        line = Content.assemble(
            literal(self.label).truncate(LABEL_WIDTH - 1, ellipsis=True, pad=True),
            " ",
            between_arrows(value) if self.steps else value,
            literal(f"  {self.remark}" if self.value else self.remark, MUTED),
        )
        return Content.assemble(line, "\n", " " * LABEL_WIDTH, self.below) if self.below else line


def rows_for(profile: Profile, outlook: Outlook, machine: Machine) -> list[Row]:
    return [
        _model(profile, outlook),
        _build(profile, outlook),
        _context(profile, outlook),
        _number("parallel", "Slots", profile.parallel, "requests served at once"),
        _cards(profile, machine),
        *_split(profile, outlook),
        *_placement(profile, outlook),
        _file("mmproj", "Projector", profile.mmproj),
        _file("draft_model", "Draft model", profile.draft_model),
        Row("port", "Port", str(profile.port)),
        Row("host", "Listen on", profile.host),
        _plain("api_key_file", "API key", "set" if profile.api_key_file else ""),
        _plain("args", "Arguments", shlex.join(profile.args)),
        _environment(profile),
        _plain("rpc", "RPC workers", ", ".join(profile.rpc)),
        Row("flash_attention", "Flash attn", profile.flash_attention or AUTO, steps=True),
        _number("ubatch", "Micro-batch", profile.ubatch),
        _number("threads", "Threads", profile.threads),
        Row("restart", "Restart", "after a crash" if profile.restart else "never", steps=True),
        _plain("cwd", "Folder", profile.cwd or ""),
    ]


def environment_line(profile: Profile) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in profile.env.items())


def preset_kind(preset: Preset) -> str:
    return "ok" if preset.fits else "warning" if preset.fits_resplit else "error"


def _plain(key: str, label: str, value: str) -> Row:
    return Row(key, label, value, "" if value else "none")


def _file(key: str, label: str, path: str | None) -> Row:
    return _plain(key, label, Path(path).name if path else "")


def _number(key: str, label: str, value: int | None, remark: str = "") -> Row:
    return Row(key, label, AUTO if value is None or value < 0 else f"{value:,}", remark, steps=True)


def _environment(profile: Profile) -> Row:
    line = environment_line(profile)
    if profile.secret_env_file:
        return Row("env", "Environment", line, "with secret variables")
    return _plain("env", "Environment", line)


def _model(profile: Profile, outlook: Outlook) -> Row:
    if not (model := outlook.model):
        name = Path(profile.model).name if profile.model else profile.hf or ""
        return Row("model", "Model", name, "" if profile.model else "fetched at launch")
    named = model.quantisation.casefold() in model.stem.casefold()
    facts = f"{'' if named else model.quantisation}  {size(model.size_bytes)}  {model.architecture}"
    return Row("model", "Model", model.stem if profile.model else profile.hf or "", facts.strip())


def _build(profile: Profile, outlook: Outlook) -> Row:
    remark = "" if profile.build != CURRENT else "none yet: 2 makes one"
    if outlook.build and profile.build == CURRENT:
        remark = outlook.build.name
    return Row("build", "Build", profile.build, remark, steps=True)


def _context(profile: Profile, outlook: Outlook) -> Row:
    value = AUTO if profile.context is None else f"{profile.context:,}"
    if not outlook.estimate:
        return Row("context", "Context", value, steps=True)
    marks = []
    for preset in outlook.presets:
        kind, name = preset_kind(preset), tokens(preset.context)
        chosen = "bold underline" if preset.context == profile.context else ""
        marks.append(Content.assemble((MARKS[kind], STYLES[kind]), (name, chosen)))
    return Row("context", "Context", value, outlook.estimate.slots, True, Content(" ").join(marks))


def _cards(profile: Profile, machine: Machine) -> Row:
    if not profile.gpus:
        count = len(machine.visible_gpus)
        return Row(
            "gpus",
            "Cards",
            "all" if count else "",
            counted(count, "card") if count else "none here",
        )
    names = [
        next((gpu.short_name for gpu in machine.gpus if gpu.uuid.startswith(uuid)), "absent card")
        for uuid in profile.gpus
    ]
    return Row("gpus", "Cards", ", ".join(names))


def _split(profile: Profile, outlook: Outlook) -> Iterator[Row]:
    devices = outlook.estimate.devices if outlook.estimate else ()
    remark = "layers" if profile.tensor_split else "layers, by free memory"
    if len(devices) > 1:
        counts = " : ".join(str(use.layers) for use in devices)
        yield Row("tensor_split", "Split", counts, remark, steps=len(devices) == 2)
    elif profile.tensor_split:
        yield Row("tensor_split", "Split", ", ".join(f"{s:g}" for s in profile.tensor_split))
    if len(devices) > 2:
        for index, use in enumerate(devices):
            yield Row("share", f"  {use.name}", str(use.layers), use.label, True, device=index)


def _placement(profile: Profile, outlook: Outlook) -> Iterator[Row]:
    model = outlook.model
    layers = AUTO if profile.gpu_layers is None else str(profile.gpu_layers)
    of = f"of {model.layers + 1}" if model and model.layers else ""
    yield Row("gpu_layers", "GPU layers", layers, of, steps=True)
    if profile.cpu_moe_layers or not model or model.experts:
        count = str(profile.cpu_moe_layers or 0)
        yield Row("cpu_moe_layers", "CPU experts", count, "layers keep theirs in RAM", steps=True)
    kinds = dict.fromkeys((profile.cache_type_k or "f16", profile.cache_type_v or "f16"))
    yield Row("cache", "Cache", " ".join(kinds), "keys and values", steps=True)


def stepped(row: Row, by: int, profile: Profile, outlook: Outlook) -> dict[str, Any]:
    """The keys that one step changes. `by` is 1 or -1."""
    if row.key in ("tensor_split", "share"):
        devices = outlook.estimate.devices if outlook.estimate else ()
        return {"tensor_split": _moved_layer(profile, devices, row.device, by)} if devices else {}
    if row.key == "cache":
        kind = _along(_CACHE_TYPES, profile.cache_type_k or "f16", by)
        return dict.fromkeys(("cache_type_k", "cache_type_v"), None if kind == "f16" else kind)
    return {row.key: _next_value(row.key, by, profile, outlook)}


def _next_value(key: str, by: int, profile: Profile, outlook: Outlook) -> object:
    blocks = (outlook.model.layers if outlook.model else None) or 999
    match key:
        case "build":
            return _along([CURRENT, *build_names()], profile.build, by)
        case "context":
            presets = [preset.context for preset in outlook.presets] or _CONTEXTS
            now = profile.context or (outlook.estimate.context if outlook.estimate else 0)
            return _past(presets, now, by)
        case "parallel" | "threads":
            return min(max(max(getattr(profile, key) or 0, 0) + by, 0), MAX_SLOTS) or None
        case "gpu_layers":
            layers = profile.gpu_layers
            now = min(layers, blocks + 1) if isinstance(layers, int) and layers >= 0 else blocks + 1
            return "all" if now + by > blocks else max(now + by, 0)
        case "cpu_moe_layers":
            return min(max(min(profile.cpu_moe_layers or 0, blocks) + by, 0), blocks) or None
        case "ubatch":
            return _past(_MICRO_BATCHES, profile.ubatch or 512, by)
        case "flash_attention":
            return _along(("off", None, "on"), profile.flash_attention, by)
        case _:
            return not getattr(profile, key)


def _along(choices: Sequence[T], now: T, by: int) -> T:
    index = choices.index(now) if now in choices else len(choices) // 2 - by
    return choices[min(max(index + by, 0), len(choices) - 1)]


def _past(sizes: Sequence[int], now: int, by: int) -> int:
    """The nearest size above or below this one, which need not be among them."""
    beyond = [size for size in sizes if (size - now) * by > 0]
    return min(beyond, key=lambda size: abs(size - now), default=now)


def _moved_layer(profile: Profile, devices: Sequence[Use], index: int, by: int) -> list[int]:
    """One layer to a device from the fullest other, or from it to the emptiest."""
    counts = [use.layers for use in devices]
    if len(profile.tensor_split) == len(counts) and sum(profile.tensor_split) == sum(counts):
        counts = [round(share) for share in profile.tensor_split]  # keys may outrun the estimate
    others = [i for i in range(len(counts)) if i != index and counts[i] - by >= 0]
    if others and counts[index] + by >= 0:
        counts[min(others, key=lambda i: by * ((devices[i].free or 0) - devices[i].total))] -= by
        counts[index] += by
    return counts
