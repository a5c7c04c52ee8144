"""Finding the options that a build would reject, before it is started."""

import difflib
import re
from collections.abc import Sequence

from llamakiln.findings import Finding, error
from llamakiln.llamacpp.settings import Argument
from llamakiln.llamacpp.values import NO, YES
from llamakiln.store.abilities import Flag, Flags
from llamakiln.toolbox.text import counted, listed, suggestion

_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|0x[0-9a-f]+|-?inf", re.IGNORECASE)
_DO_NOT_SERVE = ("--help", "--version", "--list-devices", "--cache-list", "--completion-bash")


def check_flags(options: Sequence[Argument], flags: Flags, build: str) -> list[Finding]:
    if not flags.flags:
        return []
    return [problem for option in options if (problem := _problem(option, flags, build))]


def _problem(option: Argument, flags: Flags, build: str) -> Finding | None:
    flag = flags.get(option.flag)
    if not option.flag:
        fix = "Put a flag before it, or remove it from args."
        return error("flag-invalid", f"The argument {option.value!r} follows no flag.", fix)
    if flag is None:
        return error(
            "flag-invalid", f"Build {build} has no flag {option.flag}.", _nearest(option, flags)
        )
    if flag.removed:
        advice = flag.description.partition("removed.")[2].partition("(env:")[0].strip()
        fix = f"{advice[:1].upper()}{advice[1:]}." if advice else "Remove it from args."
        return error("flag-invalid", f"Build {build} no longer accepts {option.flag}.", fix)
    if set(flag.names) & set(_DO_NOT_SERVE):
        message = f"With {option.flag}, llama-server prints its answer and exits."
        return error("flag-invalid", message, "Remove it from args.")
    if len(option.values) != flag.arity:
        return error(
            "flag-invalid",
            f"{option.flag} takes {counted(flag.arity, 'value') if flag.arity else 'no value'} "
            f"on build {build}, and has {len(option.values) or 'none'}.",
            f"Write it as: {option.flag} {flag.hint}".rstrip(),
            evidence=str(option),
        )
    return _wrong_value(option, flag, build)


def _nearest(option: Argument, flags: Flags) -> str:
    if option.flag == "--rpc":
        return "Make a build with RPC: llamakiln build -D GGML_RPC=ON"
    names = {name.lstrip("-"): name for name in flags.by_name if flags.accepts(name)}
    near = difflib.get_close_matches(option.flag.lstrip("-").lower(), names, n=1, cutoff=0.7)
    otherwise = "remove it from args, or choose a build that has it."
    return f"Did you mean {names[near[0]]}? If not, {otherwise}" if near else otherwise.capitalize()


def _wrong_value(option: Argument, flag: Flag, build: str) -> Finding | None:
    accepted = (*flag.choices, *YES, *NO, "-1") if "on" in flag.choices else flag.choices
    if accepted and option.value not in accepted:
        return error(
            "kv-type-unsupported" if "cache-type" in " ".join(flag.names) else "flag-invalid",
            f"Build {build} does not accept {option}.",
            suggestion(option.value, flag.choices) or f"Use {listed(flag.choices, 'or')}.",
        )
    word = f"'{option.value}'" in flag.description  # as in: an exact number, 'auto', or 'all'
    if flag.hint == "N" and not word and not _NUMBER.fullmatch(option.value):
        message = f"{option.flag} needs a number, not {option.value!r}."
        return error("flag-invalid", message, "Write it in digits alone.")
    return None
