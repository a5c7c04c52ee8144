"""A llama-server's command line and variables, and what llama.cpp makes of them."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

from llamakiln.cuda import VISIBLE_DEVICES
from llamakiln.llamacpp import options
from llamakiln.llamacpp.options import Option
from llamakiln.llamacpp.values import (
    kinds_of_draft,
    on_off_or_auto,
    spelled,
    switch,
    switch_or_name,
)
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import REMOVED, is_secret_name, without_credentials

T = TypeVar("T")
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(?:=.*)?", re.DOTALL)
_SWITCHES = (switch, switch_or_name, on_off_or_auto)


@dataclass(frozen=True)
class Argument:
    """One use of an option."""

    flag: str
    """As llama.cpp looks it up: --ctx_size is --ctx-size. Empty for words before any flag."""
    values: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    """The very words that it was read from, if any."""

    @classmethod
    def of(cls, option: Option[Any], value: object = None) -> Self:
        """Without a value, a switch that is turned on."""
        return cls(option.flag, () if value is None else (spelled(value),))

    @property
    def option(self) -> Option[Any] | None:
        return options.BY_FLAG.get(self.flag)

    @property
    def spellings(self) -> tuple[str, ...]:
        """Its own, and those that a translation may choose."""
        others = (*self.option.on_flags, *self.option.off_flags) if self.option else ()
        return (self.flag, *others) if self.flag else ()

    @property
    def text(self) -> str:
        """Its value, where a bare flag says "on" or "off"."""
        option = self.option
        if self.values or not option or option.read not in _SWITCHES:
            return self.value
        return "off" if self.flag in option.off_flags else "on"

    @property
    def value(self) -> str:
        return self.values[0] if self.values else ""

    @property
    def words(self) -> tuple[str, ...]:
        return (self.flag, *self.values) if self.flag else self.values

    @property
    def is_named_secret(self) -> bool:
        """A flag that we do not know, such as some fork's --password."""
        name = self.flag.lstrip("-").replace("-", "_").upper()
        return not self.option and is_secret_name(name)

    @property
    def without_secret(self) -> "Argument":
        """To show or pass on: less such a flag's value, or a password in an address."""
        if self.values and self.is_named_secret:
            return Argument(self.flag, (REMOVED,))
        values = tuple(map(without_credentials, self.values))
        return self if values == self.values else Argument(self.flag, values)

    def __str__(self) -> str:
        return " ".join(self.words)


def arguments_in(words: Sequence[str]) -> list[Argument]:
    """Whatever follows a flag and does not look like one is its value."""
    groups: list[list[str]] = []
    for word in words:
        is_text = bool(groups) and _awaits_text(groups[-1]) and not word.startswith("--")
        if (_FLAG.fullmatch(word) and not is_text) or not groups:
            groups.append([])
        groups[-1].append(word)
    return [_argument(group) for group in groups]


def _awaits_text(group: list[str]) -> bool:
    option = options.BY_FLAG.get(group[0])
    return len(group) == 1 and option is not None and option.is_free_text


def _argument(group: list[str]) -> Argument:
    if not _FLAG.fullmatch(group[0]):
        return Argument("", tuple(group), tuple(group))
    flag, equals, attached = group[0].partition("=")
    flag = flag.replace("_", "-") if flag.startswith("--") else flag
    return Argument(flag, (attached, *group[1:]) if equals else tuple(group[1:]), tuple(group))


def as_written(arguments: Iterable[Argument]) -> tuple[str, ...]:
    return tuple(word for argument in arguments for word in argument.written or argument.words)


def shell_line(program: object, argv: Sequence[str], env: Mapping[str, str]) -> str:
    """A command that can be pasted into a shell."""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    return " ".join([*assignments, shlex.join([str(program), *argv])])


@dataclass(frozen=True)
class Settings:
    """One launch, in order. Everything that asks what a server will do asks this."""

    arguments: tuple[Argument, ...]
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: Path | None = None

    @classmethod
    def of(cls, argv: Sequence[str], env: Mapping[str, str] = {}, cwd: Path | None = None) -> Self:
        return cls(tuple(arguments_in(argv)), env, cwd)

    @property
    def argv(self) -> tuple[str, ...]:
        return as_written(self.arguments)

    @cached_property
    def in_order(self) -> tuple[Argument, ...]:
        """As llama.cpp reads them: every variable first, and then the command line."""
        return (*self.variables(), *self.arguments)

    def variables(self) -> Iterator[Argument]:
        """Those of `env` that stand for a flag, each as that flag."""
        prefix = options.VARIABLE_PREFIX
        for option in options.OPTIONS if self.env else ():
            for name in option.variables:
                negated = self.env.get(name.replace(prefix, f"{prefix}NO_"))
                if option.off_flags and negated and switch(negated):
                    yield Argument(option.off_flags[0])
                elif self.env.get(name):
                    yield Argument.of(option, self.env[name])

    def texts(self, option: Option[Any]) -> list[str]:
        """The value of each use, as written."""
        return [argument.text for argument in self.in_order if argument.option is option]

    def __contains__(self, option: Option[Any]) -> bool:
        return bool(self.texts(option))

    def __getitem__(self, option: Option[T]) -> T | None:
        """The last use's value. None where there is none, or a build would reject it."""
        for given in self.texts(option)[-1:]:
            with contextlib.suppress(ValueError):
                return option.read(given)
        return None

    def or_default(self, option: Option[T]) -> T:
        given = self[option]
        value = option.default if given is None else given
        assert value is not None, f"{option.flag} has no default"
        return value

    def path(self, written: str) -> Path:
        """Where a path in these settings leads, once `~` and the working folder are applied."""
        return user_path((self.cwd or Path()) / os.path.expanduser(written))  # noqa: PTH111

    def file(self, option: Option[str]) -> Path | None:
        written = self[option]
        return self.path(written) if written else None

    @property
    def host(self) -> str:
        return self[options.HOST] or DEFAULT_HOST

    @property
    def port(self) -> int:
        return self[options.PORT] or DEFAULT_PORT

    @property
    def workers(self) -> tuple[str, ...]:
        with contextlib.suppress(ValueError):
            return options.RPC.read(",".join(self.texts(options.RPC))) or ()
        return ()

    @property
    def gpus(self) -> tuple[str, ...]:
        """The cards, where they are named by UUID."""
        entries = tuple(entry.strip() for entry in self.env.get(VISIBLE_DEVICES, "").split(","))
        return entries if all(entry.startswith(("GPU-", "MIG-")) for entry in entries) else ()

    @property
    def devices(self) -> list[str] | None:
        named = self[options.DEVICES]
        return named.split(",") if named else None

    @property
    def split_mode(self) -> str:
        return self[options.SPLIT_MODE] or "layer"

    @property
    def speculation(self) -> str:
        """Every kind that is asked for, with commas between."""
        given = self.texts(options.SPECULATION)
        return ",".join(kind for text in given for kind in kinds_of_draft(text))

    @property
    def sleeps(self) -> bool:
        return self[options.SLEEP_SECONDS] not in (None, -1)

    @property
    def names_a_model(self) -> bool:
        sources = (options.MODEL, options.REPOSITORY, options.MODEL_URL, options.DOCKER_REPOSITORY)
        routed = (options.MODELS_FOLDER, options.MODELS_PRESET)
        if any(self[option] for option in (*sources, *routed)):
            return True
        return any(options.is_bundle(argument.flag) for argument in self.arguments)

    @property
    def keeps_to_cpu(self) -> bool:
        """Whether it asks for no card at all."""
        hidden = self.env.get(VISIBLE_DEVICES) in ("", "-1")
        return self[options.GPU_LAYERS] == 0 or self.devices == ["none"] or hidden

    @property
    def asks_for_gpu(self) -> bool:
        """Whether it says so itself, as opposed to leaving the choice to llama.cpp."""
        if self.keeps_to_cpu:
            return False
        if self.gpus or any("CUDA" in name for name in self.devices or ()):
            return True
        offloads = self[options.GPU_LAYERS] not in (None, "auto") or bool(
            self[options.TENSOR_SPLIT]
        )
        return offloads and not self.workers
