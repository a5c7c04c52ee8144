"""The flags that a build's --help lists, and finding those that it would reject."""

import difflib
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from llamakiln.findings import Finding, Fix, error, warning
from llamakiln.llamacpp import options
from llamakiln.llamacpp.options import Option
from llamakiln.llamacpp.settings import Argument
from llamakiln.llamacpp.values import NO, YES
from llamakiln.models.forks import Fork, building
from llamakiln.toolbox.text import MIB, counted, listed, plain, suggestion
from llamakiln.values import Value

_LONGEST_HELP = 1 * MIB
_LONGEST_LINE = 2000
_HEAD = re.compile(r"(--?[A-Za-z][\w.-]*(?:, +--?[A-Za-z][\w.-]*)*)( .*)?")
_NAME = r"--?[A-Za-z][\w.-]*(?:\(s\))?"
_INDENTED_HEAD = re.compile(rf" {{2,12}}((?:{_NAME}(?: [A-Z]+)?, +)*{_NAME})( .*)?")
_BRACKETED = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\{[^{}]*\}")
_CHOICE_HINT = re.compile(r"\{([\w,-]+)\}|[(\[]([\w-]+(?:\|[\w-]+)+)[)\]]")
_ALLOWED = re.compile(r"allowed values: (\w+(?:, \w+)*)")

_PROBES = ("--llamakiln-0", "--llamakiln-1", "--llamakiln-2")
_UNKNOWN = re.compile(r"unknown argument: (\S+)")
_DISABLED = re.compile(r"is disabled; (.*)")

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|0x[0-9a-f]+|-?inf", re.IGNORECASE)


class Flag(Value):
    names: tuple[str, ...]
    hint: str = ""
    """What follows it, as in N or FNAME SCALE."""
    description: str = ""

    @property
    def arity(self) -> int:
        """How many values it takes. Brackets, as in [on|off|auto], do not make one optional."""
        return len(_BRACKETED.sub("x", self.hint).split())

    @property
    def removed(self) -> bool:
        """Still listed, but fatal to use."""
        return "has been removed" in self.description

    @property
    def choices(self) -> tuple[str, ...]:
        if self.hint.startswith("none,"):
            return tuple(self.hint.split(","))
        listing = _CHOICE_HINT.fullmatch(self.hint) or _ALLOWED.search(self.description)
        return tuple(re.findall(r"[\w-]+", listing[listing.lastindex or 1])) if listing else ()


class Flags(Value):
    format: int = 1
    flags: tuple[Flag, ...] = ()
    """Empty where the help is in a layout that we cannot read."""
    by_hand: bool = False
    """Written apart from the parser, as in forks from 2024. It leaves out flags and values."""
    probed: tuple[str, ...] = ()
    """The flags that the program itself has been asked about since."""

    @cached_property
    def by_name(self) -> dict[str, Flag]:
        return {name: flag for flag in self.flags for name in flag.names}

    def get(self, name: str) -> Flag | None:
        return self.by_name.get(name)

    def accepts(self, name: str) -> bool:
        flag = self.get(name)
        return flag is not None and not flag.removed

    def of(self, option: Option[Any]) -> Flag | None:
        """The option under whichever spelling this build accepts."""
        return next((self.by_name[name] for name in option.on_flags if self.accepts(name)), None)

    def is_in_doubt(self, name: str) -> bool:
        flag = self.get(name)
        return self.by_hand and name not in self.probed and not (flag and flag.hint)

    def after_probe(self, name: str, said: str) -> "Flags":
        """With what the program printed when it was given `probe_for(name)`."""
        listed, unknown = self.get(name) or Flag(names=(name,)), _UNKNOWN.search(said)
        found = [listed.replace(names=(name,), hint="VALUE")]  # it balked at the first as a value
        if disabled := _DISABLED.search(said):
            advice = disabled[1].replace(_PROBES[0], "N")
            found = [Flag(names=(name,), description=f"It has been removed. {advice}")]
        elif unknown and unknown[1] in _PROBES:
            found = [found[0].replace(hint=" ".join(["VALUE"] * _PROBES.index(unknown[1])))]
        elif unknown:
            found = []
        return self.replace(flags=(*self.flags, *found), probed=(*self.probed, name))


def probe_for(name: str) -> tuple[str, ...]:
    """Arguments that cannot start a server. The first that it calls unknown tells the arity."""
    return name, *_PROBES, options.VERSION.flag


def parse_help(text: str) -> Flags:
    lines = [line[:_LONGEST_LINE].rstrip() for line in plain(text[:_LONGEST_HELP]).splitlines()]
    if flags := _flags_in(lines, _HEAD):
        return Flags(flags=flags)
    # Other programs' options follow the server's, and may repeat a name.
    flags = _flags_in(lines, _INDENTED_HEAD)[::-1]
    return Flags(flags=flags, by_hand=bool(flags))


def _flags_in(lines: Sequence[str], opening: re.Pattern[str]) -> tuple[Flag, ...]:
    """Each option opens a line, and its description goes on in the indented lines below."""
    entries: list[tuple[list[str], str, list[str]]] = []
    for line in lines:
        if head := opening.fullmatch(line):
            hint, _, description = (head[2] or "").partition("  ")
            names = re.findall(r"(?<!\S)-[\w.-]+", re.sub(r"(\S+)\(s\)", r"\1 \1s", head[1]))
            entries.append((names, hint.strip(), description.split()))
        elif entries and line.startswith(" "):
            entries[-1][2].extend(line.split())
    return tuple(
        Flag(names=tuple(names), hint=hint, description=" ".join(words))
        for names, hint, words in entries
    )


def check_flags(
    arguments: Sequence[Argument],
    flags: Flags,
    build: str,
    way_to: Callable[[Fork], Fix] = building,
) -> list[Finding]:
    if not flags.flags:
        message = f"The flags of build {build} could not be read, so none is checked or translated."
        fix = "If it does not start, compare the command with its own help."
        return [warning("flags-unread", message, fix)]
    problems = (_problem(argument, flags, build, way_to) for argument in arguments)
    return list(filter(None, problems))


def _problem(
    argument: Argument, flags: Flags, build: str, way_to: Callable[[Fork], Fix]
) -> Finding | None:
    flag = flags.get(argument.flag)
    if not argument.flag:
        fix = "Put a flag before it, or remove it from args."
        return error("flag-invalid", f"The argument {argument.value!r} follows no flag.", fix)
    if flag is None and argument.option and (fork := argument.option.fork):
        message = f"Build {build} has no flag {argument.flag}, which is one of {fork.name}."
        return error("flag-invalid", message, Fix(text="Or remove it.").after(way_to(fork)))
    if flag is None:
        return error(
            "flag-invalid", f"Build {build} has no flag {argument.flag}.", _nearest(argument, flags)
        )
    if flag.removed:
        advice = flag.description.partition("removed.")[2].partition("(env:")[0].strip()
        fix = f"{advice[:1].upper()}{advice[1:]}." if advice else "Remove it from args."
        return error("flag-invalid", f"Build {build} no longer accepts {argument.flag}.", fix)
    if any(options.BY_FLAG.get(name) in options.QUESTIONS for name in flag.names):
        message = f"With {argument.flag}, llama-server prints its answer and exits."
        return error("flag-invalid", message, "Remove it from args.")
    if len(argument.values) != flag.arity:
        return error(
            "flag-invalid",
            f"{argument.flag} takes {counted(flag.arity, 'value') if flag.arity else 'no value'} "
            f"on build {build}, and has {len(argument.values) or 'none'}.",
            f"Write it as: {argument.flag} {flag.hint}".rstrip(),
            evidence=str(argument),
        )
    return _wrong_value(argument, flag, build)


def _nearest(argument: Argument, flags: Flags) -> Fix | str:
    if argument.option is options.RPC:
        return Fix.by("build", "Make a build with RPC.", define="GGML_RPC=ON")
    names = {name.lstrip("-"): name for name in flags.by_name if flags.accepts(name)}
    # On a fork, a flag of upstream's is likelier than a slip.
    typed, cutoff = argument.flag.lstrip("-").lower(), 0.86 if flags.by_hand else 0.7
    near = [] if argument.option else difflib.get_close_matches(typed, names, n=1, cutoff=cutoff)
    otherwise = "remove it from args, or choose a build that has it."
    return f"Did you mean {names[near[0]]}? If not, {otherwise}" if near else otherwise.capitalize()


def _wrong_value(argument: Argument, flag: Flag, build: str) -> Finding | None:
    accepted = (*flag.choices, *YES, *NO, "-1") if "on" in flag.choices else flag.choices
    given = argument.value.split(",") if argument.option is options.SPECULATION else argument.values
    if accepted and not set(given) <= set(accepted):
        return error(
            "kv-type-unsupported" if "cache-type" in " ".join(flag.names) else "flag-invalid",
            f"Build {build} does not accept {argument}.",
            suggestion(argument.value, flag.choices) or f"Use {listed(flag.choices, 'or')}.",
        )
    word = f"'{argument.value}'" in flag.description  # as in: an exact number, 'auto', or 'all'
    numbers = argument.value.split(",") if "comma" in flag.description else [argument.value]
    if flag.hint == "N" and not word and not all(map(_NUMBER.fullmatch, numbers)):
        message = f"{argument.flag} needs a number, not {argument.value!r}."
        return error("flag-invalid", message, "Write it in digits alone.")
    return None
