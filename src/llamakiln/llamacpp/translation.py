"""One set of options, said in the words of any build from August 2025 on.

Every rule asks the build's own help what it accepts. None looks at a version number.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llamakiln.findings import Finding, KilnError, note
from llamakiln.llamacpp.settings import Argument, last
from llamakiln.llamacpp.values import NO, YES
from llamakiln.models.model import whole_header
from llamakiln.models.tensor_types import UNQUANTISED_CACHE_TYPES
from llamakiln.profiles.profile import Profile, value_of
from llamakiln.store.abilities import Flags

EVERY_LAYER = "999"

_FLASH_ATTENTION = ("-fa", "--flash-attn")
_LAYERS = ("-ngl", "-ngld")
_SYNONYMS = tuple(
    tuple(names.split())
    for names in (
        "--spec-draft-n-max --draft-max --draft --draft-n",
        "--spec-draft-n-min --draft-min --draft-n-min",
        "--draft-p-min --spec-draft-p-min",
        "--model-draft --spec-draft-model",
        "-ngld --spec-draft-ngl",
        "--device-draft --spec-draft-device",
        "--hf-repo-draft --spec-draft-hf",
        "--threads-draft --spec-draft-threads",
        "--threads-batch-draft --spec-draft-threads-batch",
        "--cache-type-k-draft --spec-draft-type-k",
        "--cache-type-v-draft --spec-draft-type-v",
        "--override-tensor-draft --spec-draft-override-tensor",
        "--cpu-moe-draft --spec-draft-cpu-moe",
        "--n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe",
        "--swa-checkpoints --ctx-checkpoints -ctxcp",
        "--mmproj -mm",
        "--mmproj-url -mmu",
        "--no-mmproj --no-mmproj-auto",
        "--no-webui --no-ui",
        "--webui --ui",
        "--webui-config --ui-config",
        "--webui-config-file --ui-config-file",
        "--webui-mcp-proxy --ui-mcp-proxy",
        "--temp --temperature",
        "--typical --typical-p",
    )
)
# What a build without the flag does anyway.
_NEEDLESS = re.compile(
    r"--(warmup|context-shift|webui|ui|perf|kv-offload|repack|op-offload|cache-prompt|mmap)"
    r"|--(mmproj-offload|mmproj-auto|prefill-assistant)|-(kvo|no-kvu|ndio)"
    r"|--no-(jinja|kv-unified|direct-io|log-prefix|log-timestamps)"
    r"|--?fit off|(--cache-ram|-cram) 0|--spec-type none|--reasoning auto"
)
_LOAD_MODES = {
    "auto": (),
    "mmap": (),
    "none": ("--no-mmap",),
    "mlock": ("--no-mmap", "--mlock"),
    "mmap+mlock": ("--mlock",),
    "dio": ("--direct-io",),
}
_MAPPING, _DIRECT = ("--mmap", "--no-mmap"), ("-dio", "--direct-io", "-ndio", "--no-direct-io")

_DRAFT_HEADS = ("dflash", "eagle", "assistant")


@dataclass(frozen=True)
class _Context:
    flags: Flags
    options: Sequence[Argument]

    def value(self, *names: str) -> str:
        option = last(self.options, *names)
        return option.value if option else ""


_Rule = Callable[[Argument, _Context], list[Argument] | None]


def translate(options: Sequence[Argument], flags: Flags) -> tuple[list[Argument], list[Finding]]:
    """The options in this build's words, and a note for each that had to change."""
    if not flags.flags:
        return list(options), []
    context = _Context(flags, options)
    translated, notes = [], []
    for option in options:
        result = [option]
        for rule in _RULES:
            result = [new for old in result for new in _applied(rule, old, context)]
        translated += [Argument(new.flag, new.values) for new in result]
        if [new.words for new in result] != [option.words]:
            notes.append(_note(option, result))
    if _needs_flash_attention(context) and not last(options, *_FLASH_ATTENTION):
        translated.append(Argument("-fa"))
        notes.append(note("flag-translated", "Added -fa, which a quantised V cache needs."))
    return translated, notes


def _applied(rule: _Rule, option: Argument, context: _Context) -> list[Argument]:
    result = rule(option, context)
    return [option] if result is None else result


def _note(option: Argument, result: list[Argument]) -> Finding:
    if not result:
        return note("flag-translated", f"Left out {option}, which this build does not need.")
    return note("flag-translated", f"For this build, {option} became {' '.join(map(str, result))}.")


def _renamed(option: Argument, context: _Context) -> list[Argument] | None:
    if context.flags.accepts(option.flag):
        return None
    names = next((names for names in _SYNONYMS if option.flag in names), ())
    kind = context.value("--spec-type")
    if kind == "ngram-mod" and names and names[0].startswith("--spec-draft-n-"):
        names = (names[0].replace("draft", "ngram-mod"), *names)
    elif option.flag.startswith("--spec-ngram-") and kind.startswith("ngram-"):
        # Each kind of n-gram drafting came to have flags of its own.
        own = option.flag.replace("ngram", kind).replace("mod-size-n", "mod-n-match")
        shared = option.flag.replace(kind, "ngram").replace("n-match", "size-n")
        names = (own, shared, shared.replace("--spec-ngram-n-", "--draft-"))
    name = next(filter(context.flags.accepts, names), None)
    return [Argument(name, option.values)] if name else None


def _needs_flash_attention(context: _Context) -> bool:
    """Builds whose -fa takes a value turn it on by themselves."""
    flag = context.flags.get("-fa")
    quantised = context.value("-ctv", "--cache-type-v") not in ("", *UNQUANTISED_CACHE_TYPES)
    return quantised and flag is not None and flag.arity == 0


def _switch(option: Argument, context: _Context) -> list[Argument] | None:
    """Switches that came to need on, off or auto."""
    flag = context.flags.get(option.flag)
    if not flag or option.flag not in (*_FLASH_ATTENTION, "--log-colors"):
        return None
    if flag.arity:
        return None if option.values else [Argument(option.flag, ("on",))]
    if len(option.values) != 1 or option.value not in (*YES, *NO, "auto", "-1"):
        return None
    needed = option.flag in _FLASH_ATTENTION and _needs_flash_attention(context)
    wanted = option.value in YES or (option.value not in NO and needed)
    return [Argument(option.flag)] if wanted else []


def _layers(option: Argument, context: _Context) -> list[Argument] | None:
    """Before "all" and "auto" existed, -1 meant no layers at all."""
    flag = context.flags.get(option.flag)
    if not flag or not set(_LAYERS) & set(flag.names) or "'all'" in flag.description:
        return None
    everything = option.values in (("all",), ("auto",), ("-1",), ("-2",))
    return [Argument(option.flag, (EVERY_LAYER,))] if everything else None


def _loading(option: Argument, context: _Context) -> list[Argument] | None:
    """--load-mode replaced three switches, which together make one mode."""
    if context.flags.accepts(option.flag):
        return None
    if option.flag in ("-lm", "--load-mode") and option.value in _LOAD_MODES:
        return [Argument(switch) for switch in _LOAD_MODES[option.value]]
    switches = (*_MAPPING, *_DIRECT, "--mlock")
    if option.flag not in switches or option.values or not context.flags.accepts("--load-mode"):
        return None
    if option is not last(context.options, *switches) or context.value("-lm", "--load-mode"):
        return []
    mapping, direct = last(context.options, *_MAPPING), last(context.options, *_DIRECT)
    unmapped = mapping is not None and mapping.flag == "--no-mmap"
    if direct and direct.flag in ("-dio", "--direct-io"):
        mode = "dio"
    elif last(context.options, "--mlock"):
        mode = "mlock" if unmapped else "mmap+mlock"
    else:
        mode = "none" if unmapped else "mmap" if mapping else "auto"
    return [Argument("--load-mode", (mode,))]


def _scaled(option: Argument, context: _Context) -> list[Argument] | None:
    """FILE SCALE became FILE:SCALE,FILE:SCALE."""
    flag = context.flags.get(option.flag)
    if not flag or option.flag not in ("--lora-scaled", "--control-vector-scaled"):
        return None
    if flag.arity == 1 and len(option.values) == 2:
        return [Argument(option.flag, (":".join(option.values),))]
    if flag.arity == 2 and len(option.values) == 1 and ":" in option.value:
        return [
            Argument(option.flag, tuple(pair.rsplit(":", 1))) for pair in option.value.split(",")
        ]
    return None


def _needless(option: Argument, context: _Context) -> list[Argument] | None:
    flag = context.flags.get(option.flag)
    if option.words == ("--spec-type", "draft-simple"):  # once the only kind of draft
        return None if flag and "draft-simple" in flag.hint else []
    if flag:
        automatic_slots = "-np" in flag.names and option.values == ("-1",)
        return [] if automatic_slots and "auto" not in flag.description else None
    obsolete = option.flag in ("-dt", "--defrag-thold")
    return [] if obsolete or _NEEDLESS.fullmatch(str(option)) else None


_RULES: tuple[_Rule, ...] = (_renamed, _switch, _layers, _loading, _scaled, _needless)


def draft_kind(settled: Profile, flags: Flags) -> Argument | None:
    """The option that makes this build use the profile's draft model, where one is needed."""
    flag = flags.get("--spec-type")
    chosen = value_of(settled, "--spec-type", variable="LLAMA_ARG_SPEC_TYPE")
    if not settled.draft_model or chosen or not flag or "draft-simple" not in flag.hint:
        return None
    try:
        header = whole_header(settled.path(settled.draft_model))
    except KilnError:
        return None  # the checks before launch report it
    architecture = str(header.metadata.get("general.architecture"))
    is_head = any(word in architecture for word in _DRAFT_HEADS)
    if is_head or any(".nextn." in tensor.name for tensor in header.tensors):
        return None
    return Argument("--spec-type", ("draft-simple",))
