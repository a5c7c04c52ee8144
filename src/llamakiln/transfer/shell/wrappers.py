"""Looking through programs that only start another: env, sudo, nohup, numactl and the like."""

import posixpath
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from llamakiln.findings import Finding, warning
from llamakiln.llamacpp import options
from llamakiln.transfer.command import base_name

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL | re.ASCII)


@dataclass(frozen=True)
class _Wrapper:
    valued: str = ""
    """Its options that take the next word."""
    operands: int = 0
    """How many words of its own stand before the command."""
    effect: str = ""
    """What the server loses without it."""


_WRAPPERS = {
    "env": _Wrapper("-u --unset -C --chdir -S --split-string"),
    "sudo": _Wrapper("-u --user -g --group -D --chdir -p -C -h", effect="its user and privileges"),
    "doas": _Wrapper("-u -C", effect="its user and privileges"),
    "exec": _Wrapper("-a"),
    "time": _Wrapper("-f -o"),
    "stdbuf": _Wrapper("-i -o -e"),
    "nice": _Wrapper("-n --adjustment", effect="its priority"),
    "ionice": _Wrapper("-c -n --class --classdata", effect="its disk priority"),
    "chrt": _Wrapper(operands=1, effect="its priority"),
    "timeout": _Wrapper("-s -k --signal --kill-after", operands=1, effect="its time limit"),
    "taskset": _Wrapper(operands=1, effect=f"its choice of cores (see {options.CPU_MASK.flag})"),
    "numactl": _Wrapper(
        "-N -m -C -i -p -P --cpunodebind --membind --physcpubind --interleave --preferred",
        effect="its NUMA placement (see --numa)",
    ),
    "screen": _Wrapper("-S -dmS -dmLS -DmS -t -Logfile -c"),
    "systemd-run": _Wrapper("-u --unit -p --property -E --setenv", effect="its limits"),
    "systemd-inhibit": _Wrapper("--what --why --who --mode"),
    "gdb": _Wrapper("-ex -x", effect="the debugger"),
    "flock": _Wrapper("-w -E", operands=1),
    **{name: _Wrapper() for name in ("nohup", "setsid", "command", "unbuffer", "prime-run")},
}


@dataclass
class Unwrapped:
    words: list[str]
    env: dict[str, str]
    cwd: str | None
    findings: list[Finding] = field(default_factory=list)


def moved(cwd: str | None, folder: str) -> str:
    return posixpath.normpath(posixpath.join(cwd or "", folder))


def unwrap(words: Sequence[str], env: dict[str, str], cwd: str | None) -> Unwrapped:
    inner = Unwrapped(list(words), dict(env), cwd)
    while inner.words and (name := base_name(inner.words[0])) in _WRAPPERS:
        if name == "command" and inner.words[1:2] in (["-v"], ["-V"]):
            break
        _strip(inner, name, _WRAPPERS[name])
    if inner.words and base_name(inner.words[0]) == "tmux":
        line = next((word for word in reversed(inner.words) if " " in word), None)
        starts = (at for at, word in enumerate(inner.words) if "/" in word and "server" in word)
        inner.words = ["sh", "-c", line] if line else inner.words[next(starts, 0) :]
    return inner


def _strip(inner: Unwrapped, name: str, wrapper: _Wrapper) -> None:
    words, operands = inner.words[:0:-1], wrapper.operands  # reversed, to pop from the front
    while words:
        word = words.pop()
        if word.startswith("-"):
            option, equals, value = word.partition("=")
            if not equals and option in wrapper.valued.split() and words:
                value = words.pop()
            words += reversed(_apply(inner, name, option, value))
        elif name in ("env", "sudo", "time") and _ASSIGNMENT.fullmatch(word):
            inner.env.update([word.partition("=")[::2]])
        elif operands:
            operands -= 1
        else:
            words.append(word)
            break
    inner.words = words[::-1]
    if wrapper.effect:
        message = f"The profile starts the server without {name}, and so without {wrapper.effect}."
        inner.findings.append(warning("import-dropped", message))


def _apply(inner: Unwrapped, name: str, option: str, value: str) -> list[str]:
    """Obey an option that changes the environment. Returns any words that it stands for."""
    if (name, option) in (("env", "-C"), ("sudo", "-D")) or option in (
        "--chdir",
        "--working-directory",
    ):
        inner.cwd = moved(inner.cwd, value)
    elif name == "systemd-run" and option in ("-E", "--setenv") and "=" in value:
        inner.env.update([value.partition("=")[::2]])
    elif name == "env" and option in ("-u", "--unset"):
        inner.env.pop(value, None)
    elif name == "env" and option in ("-", "-i", "--ignore-environment"):
        inner.env.clear()
    elif name == "env" and option in ("-S", "--split-string"):
        return shlex.split(value)
    return []
