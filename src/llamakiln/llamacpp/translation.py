"""One launch, said in the words of any build from August 2025 on.

Every rule asks the build's own help what it accepts. None looks at a version number.
"""

from collections.abc import Callable

from llamakiln.findings import Finding, KilnError, note
from llamakiln.llamacpp import options
from llamakiln.llamacpp.help import Flags
from llamakiln.llamacpp.settings import Argument, Settings, as_written, shell_line
from llamakiln.llamacpp.values import NO, YES
from llamakiln.models.model import whole_header
from llamakiln.models.tensor_types import UNQUANTISED_CACHE_TYPES

EVERY_LAYER = "999"
_ORDINARY_DRAFT = "draft-simple"
_DRAFT_HEADS = ("dflash", "eagle", "assistant")
_NO_MMAP = options.MMAP.off_flags[0]
_LOAD_MODES = {
    "auto": (),
    "mmap": (),
    "none": (_NO_MMAP,),
    "mlock": (_NO_MMAP, options.MLOCK.flag),
    "mmap+mlock": (options.MLOCK.flag,),
    "dio": (options.DIRECT_IO.flag,),
}

_Rule = Callable[[Argument, Settings, Flags], list[Argument] | None]
"""What to say in an argument's place, or None to leave it."""


def translate(settings: Settings, flags: Flags) -> tuple[list[Argument], list[Finding]]:
    """The arguments in this build's words, and a note for each that had to change."""
    if not flags.flags:
        return list(settings.arguments), []
    translated, notes = [], []
    for argument in settings.arguments:
        result = [argument]
        for rule in _RULES:
            result = [new for old in result for new in _applied(rule, old, settings, flags)]
        translated += [Argument(new.flag, new.values) for new in result]
        if [new.words for new in result] != [argument.words]:
            notes.append(_note(argument, result))
    if _needs_flash_attention(settings, flags) and options.FLASH_ATTENTION not in settings:
        translated.append(added := Argument.of(options.FLASH_ATTENTION))
        notes.append(note("flag-translated", f"Added {added}, which a quantised V cache needs."))
    if _has_kinds_of_draft(flags) and _has_ordinary_draft(settings):
        translated.append(added := Argument.of(options.SPECULATION, _ORDINARY_DRAFT))
        notes.append(note("flag-translated", f"Added {added}, or the draft would go unused."))
    return translated, notes


def for_the_newest(settings: Settings) -> list[Argument]:
    """With no build to ask: the arguments as written, and what the newest builds need besides."""
    kind = Argument.of(options.SPECULATION, _ORDINARY_DRAFT)
    return [*settings.arguments, *([kind] if _has_ordinary_draft(settings) else [])]


def _applied(rule: _Rule, argument: Argument, settings: Settings, flags: Flags) -> list[Argument]:
    result = rule(argument, settings, flags)
    return [argument] if result is None else result


def _note(argument: Argument, result: list[Argument]) -> Finding:
    if not result:
        return note("flag-translated", f"Left out {argument}, which this build does not need.")
    became = " ".join(map(str, result))
    return note("flag-translated", f"For this build, {argument} became {became}.")


def _needs_flash_attention(settings: Settings, flags: Flags) -> bool:
    """Builds in which it takes a value turn it on by themselves."""
    flag = flags.of(options.FLASH_ATTENTION)
    quantised = settings.or_default(options.CACHE_TYPE_V) not in UNQUANTISED_CACHE_TYPES
    return quantised and flag is not None and flag.arity == 0


def _has_ordinary_draft(settings: Settings) -> bool:
    """Newer builds load an ordinary draft model and then never use it, unless told its kind."""
    draft = settings.file(options.DRAFT_MODEL)
    if not draft or options.SPECULATION in settings:
        return False
    try:
        header = whole_header(draft)
    except KilnError:
        return False  # the checks before launch report it
    architecture = str(header.metadata.get("general.architecture"))
    is_head = any(word in architecture for word in _DRAFT_HEADS)
    return not is_head and not any(".nextn." in tensor.name for tensor in header.tensors)


def _has_kinds_of_draft(flags: Flags) -> bool:
    flag = flags.of(options.SPECULATION)
    return flag is not None and _ORDINARY_DRAFT in flag.hint


def _renamed(argument: Argument, settings: Settings, flags: Flags) -> list[Argument] | None:
    if flags.accepts(argument.flag):
        return None
    for name in options.spellings_of(argument.flag, settings[options.SPECULATION] or ""):
        if flags.accepts(name):
            return [Argument(name, argument.values)]
    return None


def _switch(argument: Argument, settings: Settings, flags: Flags) -> list[Argument] | None:
    """Switches that came to need on, off or auto."""
    flag = flags.get(argument.flag)
    if not flag or argument.option not in (options.FLASH_ATTENTION, options.LOG_COLOURS):
        return None
    if flag.arity:
        return None if argument.values else [Argument(argument.flag, ("on",))]
    if len(argument.values) != 1 or argument.value not in (*YES, *NO, "auto", "-1"):
        return None
    needed = argument.option is options.FLASH_ATTENTION and _needs_flash_attention(settings, flags)
    wanted = argument.value in YES or (argument.value not in NO and needed)
    return [Argument(argument.flag)] if wanted else []


def _layers(argument: Argument, _settings: Settings, flags: Flags) -> list[Argument] | None:
    """Before "all" and "auto" existed, -1 meant no layers at all."""
    flag = flags.get(argument.flag)
    counts_layers = argument.option in (options.GPU_LAYERS, options.DRAFT_LAYERS)
    if not flag or not counts_layers or "'all'" in flag.description:
        return None
    everything = argument.values in (("all",), ("auto",), ("-1",), ("-2",))
    return [Argument(argument.flag, (EVERY_LAYER,))] if everything else None


def _loading(argument: Argument, settings: Settings, flags: Flags) -> list[Argument] | None:
    """One mode of loading replaced three switches."""
    if flags.accepts(argument.flag):
        return None
    if argument.option is options.LOAD_MODE and argument.value in _LOAD_MODES:
        return [Argument(flag) for flag in _LOAD_MODES[argument.value]]
    switches = (options.MMAP, options.DIRECT_IO, options.MLOCK)
    if argument.option not in switches or argument.values or not flags.of(options.LOAD_MODE):
        return None
    last = [one for one in settings.arguments if one.option in switches][-1]
    if argument is not last or options.LOAD_MODE in settings:
        return []
    return [Argument.of(options.LOAD_MODE, _load_mode(settings))]


def _load_mode(settings: Settings) -> str:
    mapped = settings[options.MMAP]
    if settings[options.DIRECT_IO]:
        return "dio"
    if settings[options.MLOCK]:
        return "mlock" if mapped is False else "mmap+mlock"
    return {True: "mmap", False: "none", None: "auto"}[mapped]


def _scaled(argument: Argument, _settings: Settings, flags: Flags) -> list[Argument] | None:
    """FILE SCALE became FILE:SCALE,FILE:SCALE."""
    flag = flags.get(argument.flag)
    if not flag or argument.option not in (options.LORA_SCALED, options.CONTROL_VECTOR_SCALED):
        return None
    if flag.arity == 1 and len(argument.values) == 2:
        return [Argument(argument.flag, (":".join(argument.values),))]
    if flag.arity == 2 and len(argument.values) == 1 and ":" in argument.value:
        pairs = argument.value.split(",")
        return [Argument(argument.flag, tuple(pair.rsplit(":", 1))) for pair in pairs]
    return None


def _needless(argument: Argument, _settings: Settings, flags: Flags) -> list[Argument] | None:
    option, flag = argument.option, flags.get(argument.flag)
    if option is options.SPECULATION and argument.values == (_ORDINARY_DRAFT,):
        needless = not _has_kinds_of_draft(flags)  # it was once the only kind
    elif flag:
        automatic_slots = option is options.PARALLEL and argument.values == ("-1",)
        needless = automatic_slots and "auto" not in flag.description
    else:
        does_so_anyway = option is not None and option.needless == argument.text != ""
        needless = does_so_anyway or option is options.DEFRAG_THRESHOLD
    return [] if needless else None


_RULES: tuple[_Rule, ...] = (_renamed, _switch, _layers, _loading, _scaled, _needless)


def command_for_no_build(settings: Settings) -> str:
    """To show."""
    arguments = (argument.without_secret for argument in for_the_newest(settings))
    return shell_line("llama-server", as_written(arguments), settings.env)
