"""The form's rows: how each setting reads, and what the left and right keys do to it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from textual.content import Content

from llamakiln.findings.finding import MARKS
from llamakiln.fitting.memory import Preset
from llamakiln.launch.preview import Outlook
from llamakiln.llamacpp import options
from llamakiln.llamacpp.options import Option
from llamakiln.llamacpp.values import spelled
from llamakiln.machine.model import Machine
from llamakiln.models.estimate import Use
from llamakiln.models.header_files import is_header_file
from llamakiln.profiles.profile import Profile
from llamakiln.store.builds import CURRENT, build_names
from llamakiln.toolbox.text import MIB, counted, size
from llamakiln.tui.text import MUTED, STYLES, literal, shortened
from llamakiln.tui.widgets.lists import between_arrows
from llamakiln.views.memory import tokens

LABEL_WIDTH = 14
AUTO = "auto"
HEADING = "heading"
_NARROWEST_VALUE = 16

_IN_OTHER_ROWS = {
    "hf",
    "draft_hf",
    "tensor_split",
    "cpu_moe_layers",
    "cache_type_k",
    "cache_type_v",
}
_MARGINS = (0, 512, 1024, 2048, 4096, 8192)
_REMARKS = {"parallel": "requests served at once"}
_SAME_AS = {"cache": "cache_type_k", "share": "tensor_split"}
_ABOUT = {
    "build": "The llama-server that runs it. current follows each upgrade; a name keeps to that "
    "build, as for a fork.",
    "gpus": "Which cards it uses, and in what order. Cards that you pick are kept when it is "
    "fitted again.",
    "margin_mib": "Memory that Fit leaves free on each card, for the desktop or another program.",
    "restart": "Whether the server is started again when it crashes. A crash loop stops by itself.",
    "args": "Any llama-server flag that has no row here, written as on its command line.",
    "env": "Variables for the server, such as GGML_CUDA_DISABLE_GRAPHS=1.",
    "cwd": "The server's working folder, where relative paths start.",
    "members": "The profiles that answer at this address. A request's model names one of them.",
    "member": "A member, with the memory and speed that it has here. Enter opens its profile.",
    "on_demand": "Whether all members stay loaded, or each is loaded by its first request and may "
    "take another's place.",
}

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    key: str
    """A profile's key, "cache" for both cache types, "share" for one device, or HEADING."""
    label: str
    value: str
    remark: str = ""
    steps: bool = False
    below: Content | None = None
    device: int = 0

    def content(self, width: int) -> Content:
        if self.key == HEADING:
            return literal(f"{self.label} ", "bold $text-primary") + literal(
                "─" * (width - len(self.label) - 1), "$foreground 20%"
            )
        room = max(width - LABEL_WIDTH - 4 * self.steps, _NARROWEST_VALUE)
        value = literal(shortened(self.value.replace("\n", " "), room), "bold" * self.steps)
        line = Content.assemble(
            literal(self.label).truncate(LABEL_WIDTH - 1, ellipsis=True, pad=True),
            " ",
            between_arrows(value) if self.steps else value,
            literal(f"  {self.remark}" if self.value else self.remark, MUTED),
        )
        return Content.assemble(line, "\n", " " * LABEL_WIDTH, self.below) if self.below else line


def rows_for(profile: Profile, outlook: Outlook, machine: Machine) -> list[Row]:
    """In groups. Any other option with a key gets a plain row in the last."""
    plain = partial(_plain, profile)
    rows = [
        _model(profile, outlook),
        plain("mmproj"),
        _build(profile, outlook),
        Row(HEADING, "Memory", ""),
        _context(profile, outlook),
        plain("parallel"),
        _gpus(profile, machine),
        *_split(profile, outlook),
        *_placement(profile, outlook),
        _margin(profile),
        Row(HEADING, "Speed", ""),
        *map(plain, ("flash_attention", "ubatch", "batch", "threads", "draft_model")),
        Row(HEADING, "Serving", ""),
        *map(plain, ("port", "host")),
        _or_none("api_key_file", "API key", "set" if profile.value("api_key_file") else ""),
        plain("alias"),
        restart_row(profile.restart),
        Row(HEADING, "Sampling", ""),
        *(plain(option.key) for option in options.SAMPLING),
        Row(HEADING, "More", ""),
        _or_none("args", "Arguments", shlex.join(profile.args)),
        _environment(profile),
        _or_none("cwd", "Folder", profile.cwd or ""),
    ]
    shown = {row.key for row in rows} | _IN_OTHER_ROWS
    return rows + [plain(key) for key in options.BY_KEY if key not in shown]


def restart_row(restarts: bool) -> Row:
    return Row("restart", "After a crash", "restart" if restarts else "stay down", steps=True)


def about(row: Row) -> tuple[str, str]:
    """A title, and what the setting is for."""
    key = _SAME_AS.get(row.key, row.key)
    if option := options.BY_KEY.get(key):
        return f"{option.label} ({option.on_flags[0]})", option.about or option.help
    return row.label or row.value, _ABOUT[key]


def cache_types(profile: Profile) -> str:
    kinds = map(profile.settings.or_default, (options.CACHE_TYPE_K, options.CACHE_TYPE_V))
    return " ".join(dict.fromkeys(kinds))


def _or_none(key: str, label: str, value: str) -> Row:
    return Row(key, label, value, "" if value else "none")


def _plain(profile: Profile, key: str) -> Row:
    option, value = options.BY_KEY[key], profile.value(key)
    if not option.steps:
        words = spelled(value) if value else ""
        if key == "draft_model" and not value:
            return _or_none(key, option.label, profile.value("draft_hf") or "")
        return _or_none(key, option.label, Path(words).name if option.is_path else words)
    if isinstance(value, int | float):
        value = f"{value:,}" if value >= 0 else None
    return Row(key, option.label, value or AUTO, _REMARKS.get(key, ""), steps=True)


def _environment(profile: Profile) -> Row:
    line = environment_line(profile)
    if profile.secret_env_file:
        return Row("env", "Environment", line, "with secret variables")
    return _or_none("env", "Environment", line)


def environment_line(profile: Profile) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in profile.env.items())


def preset_kind(preset: Preset) -> str:
    if preset.fits:
        return "ok"
    return "warning" if preset.fits_resplit else "error"


def _model(profile: Profile, outlook: Outlook) -> Row:
    path, repository, model = profile.value("model"), profile.value("hf") or "", outlook.model
    if not model and path:
        return Row("model", "Model", Path(path).name)
    if not model:
        return Row("model", "Model", repository, "fetched at launch")
    facts = [size(model.size_bytes), model.architecture]
    if model.quantisation.casefold() not in model.stem.casefold():
        facts.insert(0, model.quantisation)
    if is_header_file(model.path):
        facts.insert(1, "fetched at launch")
    return Row("model", "Model", model.stem if path else repository, "  ".join(facts))


def _placement(profile: Profile, outlook: Outlook) -> Iterator[Row]:
    model = outlook.model
    layers, experts = profile.value("gpu_layers"), profile.value("cpu_moe_layers")
    of = f"of {model.layers + 1}" if model and model.layers else ""
    shown = AUTO if layers is None else str(layers)
    yield Row("gpu_layers", options.GPU_LAYERS.label, shown, of, steps=True)
    if experts or not model or model.experts:
        label, remark = options.CPU_MOE_LAYERS.label, "layers keep theirs in RAM"
        yield Row("cpu_moe_layers", label, str(experts or 0), remark, steps=True)
    label = options.CACHE_TYPE_K.label
    yield Row("cache", label, cache_types(profile), "keys and values", steps=True)


def _build(profile: Profile, outlook: Outlook) -> Row:
    remark = "" if profile.build != CURRENT else "nothing has been built yet"
    if outlook.build and profile.build == CURRENT:
        remark = outlook.build.name
    return Row("build", "Build", profile.build, remark, steps=True)


def _context(profile: Profile, outlook: Outlook) -> Row:
    value = AUTO if profile.value("context") is None else f"{profile.value('context'):,}"
    if not outlook.estimate:
        return Row("context", "Context", value, steps=True)
    marks = []
    for preset in outlook.presets:
        kind, name = preset_kind(preset), tokens(preset.context)
        chosen = "bold underline" if preset.context == profile.value("context") else ""
        marks.append(Content.assemble((MARKS[kind], STYLES[kind]), (name, chosen)))
    return Row("context", "Context", value, outlook.estimate.slots, True, Content(" ").join(marks))


def _gpus(profile: Profile, machine: Machine) -> Row:
    if not profile.gpus:
        count = len(machine.visible_gpus)
        if not count:
            return Row("gpus", "Cards", "", "none here")
        return Row("gpus", "Cards", "all", counted(count, "card"))
    names = [
        next((gpu.short_name for gpu in machine.gpus if gpu.uuid.startswith(uuid)), "absent card")
        for uuid in profile.gpus
    ]
    return Row("gpus", "Cards", ", ".join(names), "pinned" if profile.pin_gpus else "as fitted")


def _margin(profile: Profile) -> Row:
    kept = size(profile.margin_mib * MIB) if profile.margin_mib else "nothing"
    return Row("margin_mib", "Keep free", kept, "on each card, when fitting", steps=True)


def _split(profile: Profile, outlook: Outlook) -> Iterator[Row]:
    devices = outlook.estimate.devices if outlook.estimate else ()
    remark = "layers" if profile.value("tensor_split") else "layers, by free memory"
    if len(devices) > 1:
        counts = " : ".join(str(use.layers) for use in devices)
        yield Row("tensor_split", "Split", counts, remark, steps=len(devices) == 2)
    elif profile.value("tensor_split"):
        yield Row(
            "tensor_split", "Split", ", ".join(f"{s:g}" for s in profile.value("tensor_split"))
        )
    if len(devices) > 2:
        for index, use in enumerate(devices):
            yield Row("share", f"  {use.name}", str(use.layers), use.label, True, device=index)


def stepped(row: Row, by: int, profile: Profile, outlook: Outlook) -> dict[str, Any]:
    """The edits of one step. `by` is 1 or -1."""
    if row.key in ("tensor_split", "share"):
        devices = outlook.estimate.devices if outlook.estimate else ()
        return {"tensor_split": _moved_layer(profile, devices, row.device, by)} if devices else {}
    if row.key == "cache":
        kind = _next_step(options.CACHE_TYPE_K, profile.value("cache_type_k"), by)
        return {"cache_type_k": kind, "cache_type_v": kind}
    return {row.key: _next_value(row.key, by, profile, outlook)}


def _next_value(key: str, by: int, profile: Profile, outlook: Outlook) -> object:
    now = profile.value(key)
    blocks = (outlook.model and outlook.model.layers) or 999
    match key:
        case "build":
            return _along([CURRENT, *build_names()], now, by)
        case "margin_mib":
            return _past(_MARGINS, now or 0, by) or None
        case "restart":
            return not now
        case "context" if outlook.estimate:
            return _past(
                [preset.context for preset in outlook.presets], now or outlook.estimate.context, by
            )
        case "gpu_layers":
            now = min(now, blocks + 1) if isinstance(now, int) and now >= 0 else blocks + 1
            return "all" if now + by > blocks else max(now + by, 0)
        case "cpu_moe_layers":
            return min(max(min(now or 0, blocks) + by, 0), blocks) or None
    return _next_step(options.BY_KEY[key], now, by)


def _next_step(option: Option[Any], now: Any, by: int) -> Any:
    if None not in option.steps:
        sizes = [size for size in option.steps if size is not None]
        return _past(sizes, (option.default or 0) if now is None else now, by)
    is_left_to_llama_cpp = now not in option.steps and now in (option.default, 0, -1, "auto")
    return _along(option.steps, None if is_left_to_llama_cpp else now, by)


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
    if len(profile.value("tensor_split")) == len(counts) and sum(
        profile.value("tensor_split")
    ) == sum(counts):
        counts = [
            round(share) for share in profile.value("tensor_split")
        ]  # keys may outrun the estimate
    others = [i for i in range(len(counts)) if i != index and counts[i] - by >= 0]
    if others and counts[index] + by >= 0:
        counts[min(others, key=lambda i: by * ((devices[i].free or 0) - devices[i].total))] -= by
        counts[index] += by
    return counts
