"""One launch, said in the words of any build from August 2025 on, or of ik_llama.cpp.

Every rule asks the build what it accepts. None looks at a version number or a name.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from llamakiln.findings import Finding, note, warning
from llamakiln.llamacpp import drafting, options
from llamakiln.llamacpp.drafting import ORDINARY_DRAFT
from llamakiln.llamacpp.files import downloaded_files_of
from llamakiln.llamacpp.help import Flags
from llamakiln.llamacpp.settings import Argument, Settings, as_written, shell_line
from llamakiln.llamacpp.splitting import with_the_same_places
from llamakiln.llamacpp.values import NO, YES, switch
from llamakiln.models.tensor_types import IK_CACHE_TYPES, UNQUANTISED_CACHE_TYPES

EVERY_LAYER = "999"
_IKS_CACHE_TYPES = {name.lower(): name for name in IK_CACHE_TYPES}
_NEAREST_CACHE_TYPE = "q8_0"
_CACHE_TYPES = (
    *(options.CACHE_TYPE_K, options.CACHE_TYPE_V),
    *(options.DRAFT_CACHE_TYPE_K, options.DRAFT_CACHE_TYPE_V),
)
_SWITCHES = (options.FLASH_ATTENTION, options.LOG_COLOURS, options.CONTEXT_SHIFT)
_ABOUT_DOWNLOADS = (options.REPOSITORY_FILE, options.OFFLINE, options.PROJECTOR_AUTO)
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
    gone, stages = drafting.as_stages(settings) if drafting.takes_stages(flags) else ([], [])
    for argument in (one for one in settings.arguments if one not in gone):
        result = [argument]
        for rule in _RULES:
            result = [new for old in result for new in _applied(rule, old, settings, flags)]
        translated += [Argument(new.flag, new.values) for new in result]
        if [new.words for new in result] != [argument.words]:
            notes.append(_note(argument, result))
    if gone:
        notes.append(_became(gone, stages))
    if _needs_flash_attention(settings, flags) and options.FLASH_ATTENTION not in settings:
        translated.append(added := Argument.of(options.FLASH_ATTENTION))
        notes.append(note("flag-translated", f"Added {added}, which a quantised V cache needs."))
    if drafting.has_kinds_of_draft(flags):
        stages = _kind_of_ordinary_draft(settings)
    if stages and not gone:
        notes.append(note("flag-translated", f"Added {stages[0]}, or the draft would go unused."))
    return [*translated, *stages], notes


def for_the_newest(settings: Settings) -> list[Argument]:
    """With no build to ask: the arguments as written, and what the newest builds need besides."""
    return [*settings.arguments, *_kind_of_ordinary_draft(settings)]


def with_variables_as_flags(flags: Flags, settings: Settings) -> Settings:
    """Where a variable would be misread or ignored, so that it is translated like any flag."""
    moved = [one for one in settings.variables() if flags.by_hand or _cache(one, settings, flags)]
    own = {name for one in moved if one.option for name in one.option.variables}
    own |= {name.replace(options.VARIABLE_PREFIX, f"{options.VARIABLE_PREFIX}NO_") for name in own}
    env = {name: value for name, value in settings.env.items() if name not in own}
    arguments = (new for one in moved for new in _bare(one))
    return Settings((*arguments, *settings.arguments), env, settings.cwd)


def _bare(variable: Argument) -> list[Argument]:
    """A switch's variable has a value, and its flag has none."""
    option = variable.option
    if not option or option.read is not switch or not variable.values:
        return [variable]
    names = option.on_flags if switch(variable.value) else option.off_flags
    return [Argument(name) for name in names[:1]]


def with_cache_types_of(flags: Flags, settings: Settings) -> Settings:
    """What a launch's memory is worked out for."""
    settings = with_variables_as_flags(flags, settings)
    typed = (new for old in settings.arguments for new in _applied(_cache, old, settings, flags))
    return replace(settings, arguments=tuple(typed))


def _applied(rule: _Rule, argument: Argument, settings: Settings, flags: Flags) -> list[Argument]:
    result = rule(argument, settings, flags)
    return [argument] if result is None else result


def _note(argument: Argument, result: list[Argument]) -> Finding:
    if argument.option and argument.option.only_tunes and not result:
        return note("flag-translated", f"Left out {argument}, a tuning that this build lacks.")
    if argument.option is options.OWN_FIT and argument.text == "on" and not result:
        return note("flag-translated", f"Left out {argument}: other settings place the tensors.")
    if argument.option in _CACHE_TYPES and result[0].value.lower() != argument.value.lower():
        message = f"This build lacks {argument}, so it gets {result[0].value}, which is larger."
        return warning("flag-translated", message)
    return _became([argument], result)


def _became(old: Iterable[Argument], new: Iterable[Argument]) -> Finding:
    before, after = (" ".join(map(str, arguments)) for arguments in (old, new))
    if not after:
        return note("flag-translated", f"Left out {before}, which this build does not need.")
    return note("flag-translated", f"For this build, {before} became {after}.")


def _needs_flash_attention(settings: Settings, flags: Flags) -> bool:
    """Builds in which it takes a value turn it on by themselves."""
    flag = flags.of(options.FLASH_ATTENTION)
    quantised = settings.or_default(options.CACHE_TYPE_V) not in UNQUANTISED_CACHE_TYPES
    return quantised and flag is not None and flag.arity == 0


def _kind_of_ordinary_draft(settings: Settings) -> list[Argument]:
    """Newer builds load an ordinary draft model and then never use it, unless told its kind."""
    is_ordinary = drafting.kind_of_draft(settings) == ORDINARY_DRAFT
    return [Argument.of(options.SPECULATION, ORDINARY_DRAFT)] if is_ordinary else []


def _stage(argument: Argument, _settings: Settings, flags: Flags) -> list[Argument] | None:
    return None if drafting.takes_stages(flags) else drafting.stage_as_flags(argument)


def _repository(argument: Argument, settings: Settings, flags: Flags) -> list[Argument] | None:
    """Forks from 2024 cannot look in a repository, so they get the files that came from it."""
    if not flags.by_hand:
        return None
    if argument.option is options.DRAFT_REPOSITORY:
        alone = Settings((Argument.of(options.REPOSITORY, argument.value),), settings.env)
        draft = downloaded_files_of(alone)[0]
        return [Argument.of(options.DRAFT_MODEL, draft)] if draft else None
    if options.REPOSITORY not in settings:
        return None
    if argument.option is not options.REPOSITORY:
        return [] if argument.option in _ABOUT_DOWNLOADS else None
    whats = (options.MODEL, options.PROJECTOR, options.DRAFT_MODEL)
    files = zip(whats, downloaded_files_of(settings), strict=True)
    return [Argument.of(option, path) for option, path in files if path] or None


def _renamed(argument: Argument, settings: Settings, flags: Flags) -> list[Argument] | None:
    if flags.accepts(argument.flag):
        return None
    for name in options.spellings_of(argument.flag, settings.speculation.rpartition(",")[2]):
        if flags.accepts(name):
            return [Argument(name, argument.values)]
    return None


def _off_switch(argument: Argument, _settings: Settings, flags: Flags) -> list[Argument] | None:
    """One build's -no-fa is another's -fa off."""
    option = argument.option
    if not option or argument.flag not in option.off_flags or flags.accepts(argument.flag):
        return None
    flag = flags.of(option)
    if option is options.WEB_UI and flag and flag.arity:
        return [Argument.of(option, "none")]
    return [Argument.of(option, "off")] if option in _SWITCHES and flag else None


def _switch(argument: Argument, settings: Settings, flags: Flags) -> list[Argument] | None:
    """Switches that need on, off or auto in some builds."""
    flag, option = flags.get(argument.flag), argument.option
    if not flag or not option or option not in _SWITCHES or argument.flag in option.off_flags:
        return None
    if not argument.values:
        return [Argument(argument.flag, ("on",))] if flag.arity else None
    if len(argument.values) != 1 or argument.value not in (*YES, *NO, "auto", "-1"):
        return None
    word = "on" if argument.value in YES else "off" if argument.value in NO else "auto"
    if flag.arity:
        is_strict = flags.by_hand and argument.value not in flag.choices
        return [Argument(argument.flag, (word,))] if is_strict else None
    needed = option is options.FLASH_ATTENTION and _needs_flash_attention(settings, flags)
    if word == "on" or (word == "auto" and needed):
        return [Argument(argument.flag)]
    return [Argument(off) for off in option.off_flags if word == "off" and flags.accepts(off)][:1]


def _web_ui(argument: Argument, _settings: Settings, flags: Flags) -> list[Argument] | None:
    """ik_llama.cpp has several, and takes the name of one."""
    takes_a_name = bool((flag := flags.of(options.WEB_UI)) and flag.arity)
    if argument.flag not in options.WEB_UI.on_flags or bool(argument.values) == takes_a_name:
        return None
    return [Argument(options.WEB_UI.off_flags[0])] if argument.value == "none" else []


def _own_fit(argument: Argument, settings: Settings, flags: Flags) -> list[Argument] | None:
    """Where it is a bare switch it places every tensor, and is fatal beside any other placement."""
    flag = flags.get(argument.flag)
    if not flag or argument.option is not options.OWN_FIT or bool(argument.values) == flag.arity:
        return None
    if flag.arity:
        return [Argument(argument.flag, ("on",))]
    placed = any(one.option and one.option.places_tensors for one in settings.in_order)
    is_open = settings[options.GPU_LAYERS] in (None, "auto", -1) and not placed
    return [Argument(argument.flag)] if argument.value not in NO and is_open else []


def _split_mode(argument: Argument, _settings: Settings, flags: Flags) -> list[Argument] | None:
    """Each side has its own name for cards that work on the same layer at once."""
    flag = flags.get(argument.flag)
    if not flag or argument.option is not options.SPLIT_MODE:
        return None
    if argument.values == ("graph",) and "tensor" in flag.choices and "graph" not in flag.choices:
        return [Argument(argument.flag, ("tensor",))]
    is_ik = argument.values == ("tensor",) and flags.by_hand
    return [Argument(argument.flag, ("graph",))] if is_ik else None


def _cache(argument: Argument, _settings: Settings, flags: Flags) -> list[Argument] | None:
    kind = _IKS_CACHE_TYPES.get(argument.value.lower()) if argument.option in _CACHE_TYPES else None
    if not kind or not (flag := flags.of(options.CACHE_TYPE_K)):
        return None
    is_lacking = flag.choices and kind not in flag.choices
    return [Argument(argument.flag, (_NEAREST_CACHE_TYPE if is_lacking else kind,))]


def _placement(argument: Argument, settings: Settings, flags: Flags) -> list[Argument] | None:
    return with_the_same_places(argument, settings) if flags.by_hand else None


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
    if option is options.SPECULATION and argument.values == (ORDINARY_DRAFT,):
        needless = not drafting.has_kinds_of_draft(flags)  # it was once the only kind
    elif flag:
        automatic_slots = option is options.PARALLEL and argument.values == ("-1",)
        needless = automatic_slots and "auto" not in flag.description
    else:
        does_so_anyway = option is not None and option.needless == argument.text != ""
        only_tunes = option is not None and option.only_tunes
        needless = does_so_anyway or only_tunes or option is options.DEFRAG_THRESHOLD
    return [] if needless else None


_RULES: tuple[_Rule, ...] = (
    *(_repository, _stage, _web_ui, _renamed, _off_switch, _switch, _own_fit, _layers),
    *(_split_mode, _cache, _placement, _loading, _scaled, _needless),
)


def command_for_no_build(settings: Settings) -> str:
    """To show."""
    arguments = (argument.without_secret for argument in for_the_newest(settings))
    return shell_line("llama-server", as_written(arguments), settings.env)
