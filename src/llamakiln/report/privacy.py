"""Taking out of a text whatever identifies a person or a machine, or opens a door."""

import contextlib
import getpass
import ipaddress
import os
import re
import socket
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import arguments_in, as_written
from llamakiln.toolbox.text import REMOVED, is_secret, without_credentials

_KEY_FLAGS = "|".join(
    flag
    for option in (options.API_KEY, options.TOKEN, options.CONNECT_CODE)
    for flag in option.on_flags
)
_LIKE_A_KEY_FLAG = r"(?<!\S)(?i:--?(?:[a-z]+[-_]?)?(?:keys?|token|password|secret))"
_PROMPT_FLAGS = "|".join((*options.PROMPT.on_flags, *options.SYSTEM_PROMPT.on_flags))
_VALUE = r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s"']+)"""
# Names so common in logs that removing them would only destroy the text.
_EVERYONES = re.compile(
    r"root|user|admin|ubuntu|debian|fedora|arch|linux|localhost|host|server|llama|ollama|main"
    r"|cuda|nvidia|gpu|build|models?|test|home|data|dev|.{0,2}",
    re.IGNORECASE,
)
_PUBLIC_HOSTS = (
    r"localhost|127\.0\.0\.1|0\.0\.0\.0|\[|github\.com|huggingface\.co|hf\.co|[\w.]*nvidia\.com"
)
_NOT_HOSTS = r"lib|GLIBC|CXXABI|G?OMP|github\.com"  # a symbol's version, or git's address
_SYSLOG_TIME = r"\w+\.? +\d+ [\d:.]{8,}|\d{4}-\d\d-\d\dT\S+"
_RULES = tuple(
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (rf"((?:{_KEY_FLAGS}|{_LIKE_A_KEY_FLAG})[= ]+){_VALUE}", rf"\1{REMOVED}"),
        (rf"""((?<!\S)(?:{_PROMPT_FLAGS})[= ]+)(?=["']){_VALUE}""", rf"\1{REMOVED}"),
        (r"(?i)(\bBearer |\bapi[_-]?keys?\"?: *\"?|[?&](?:token|key)=)[^\s\"']+", rf"\1{REMOVED}"),
        (r"\b(?:hf_|sk-|ghp_|github_pat_)[\w-]{16,}", REMOVED),
        (r"((?<![\w.~-])|(?<=-[IL]))/(?:(?:home|Users)/[^/\s\"':;]+|root\b(?![.-]))", "~"),
        (r"(/(?:home|Users)/)[^/\s\"':;]+", r"\1USER"),
        (r"(?i)\b[A-Z]:[\\/]+Users[\\/]+[^\\/\n\"']+", "~"),
        (r"(/(?:run/)?media/)[^/\s]+(?=/)", r"\1USER"),
        (rf"(?<![\w.+-])[A-Za-z][\w.+-]*@(?!{_NOT_HOSTS})[A-Za-z][\w.-]+", "USER@HOST"),
        (rf"(\b(?:https?|ssh|git)://)(?!{_PUBLIC_HOSTS})[\w.-]+", r"\1HOST"),
        (r"(\bhostname[:=] ?\"?)(?!localhost|\d)[\w.-]+", r"\1HOST"),
        (rf"^((?:{_SYSLOG_TIME}) )[\w.-]+( [\w.@-]+\[\d+\]:| kernel:)", r"\1HOST\2"),
        (r"(GPU Board Serial Number: )\S+", rf"\1{REMOVED}"),
    )
)
_ASSIGNMENT = re.compile(rf"(?<![\w])([A-Za-z_]\w*)=({_VALUE})")
_ADDRESS = re.compile(
    r"(?<![\w.:-])(?:[0-9a-fA-F]{0,4}:){3,7}[0-9a-fA-F]{0,4}(?![\w.:])"
    r"|(?<![\w.-])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)"
)
_UUID = re.compile(r"\b(GPU|MIG)-[0-9a-fA-F]{4,8}(?:-[0-9a-fA-F]{4,12})*")


class Scrubber:
    """The same card, wherever it appears, becomes the same stand-in."""

    def __init__(
        self, secrets: Iterable[str] = (), hosts: Iterable[str] = (), cards: Sequence[str] = ()
    ) -> None:
        inherited = [value for name, value in os.environ.items() if is_secret(name, value)]
        values = {part for value in (*secrets, *inherited) for part in (value, *value.split(","))}
        self._secrets = sorted((one for one in values if len(one) > 3), key=len, reverse=True)
        self._cards = list(cards)
        self._words = dict.fromkeys(_host_names(hosts), "HOST") | {_user_name(): "USER"}

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, REMOVED)
        text = _ASSIGNMENT.sub(_unless_secret, without_credentials(text))
        if len((home := Path.home()).parts) > 1:
            text = re.sub(rf"{re.escape(str(home))}(?![\w.-])", "~", text)
        for pattern, replacement in _RULES:
            text = pattern.sub(replacement, text)
        for word in sorted(self._words, key=len, reverse=True):
            if not _EVERYONES.fullmatch(word):
                whole = rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])"
                text = re.sub(whole, self._words[word], text)
        return _UUID.sub(self._card, _ADDRESS.sub(_unless_private, text))

    def _card(self, found: re.Match[str]) -> str:
        if not any(uuid.startswith(found[0]) for uuid in self._cards):
            self._cards.append(found[0])
        number = next(n for n, uuid in enumerate(self._cards) if uuid.startswith(found[0]))
        return f"{found[1]}-{number}"


def without_private_values(argv: Sequence[str]) -> list[str]:
    """A command line whose prompts and keys are gone, whatever they look like."""
    words: list[str] = []
    for argument in arguments_in(argv):
        meant = options.meant_by(argument.flag)
        if meant and meant.is_private:
            words += (argument.flag, REMOVED)
        else:
            words += as_written([argument.without_secret])
    return words


def _unless_secret(found: re.Match[str]) -> str:
    return f"{found[1]}={REMOVED}" if is_secret(found[1], found[2].strip("\"'")) else found[0]


def _unless_private(found: re.Match[str]) -> str:
    try:
        address = ipaddress.ip_address(found[0])
    except ValueError:  # a version, a time or a PCI address
        return found[0]
    return found[0] if address.is_loopback or address.is_unspecified else "ADDRESS"


def _user_name() -> str:
    with contextlib.suppress(KeyError, OSError):
        return getpass.getuser()
    return ""


def _host_names(others: Iterable[str]) -> Iterator[str]:
    for name in (socket.gethostname(), *others):
        if re.search("[A-Za-z]", name) and ":" not in name:
            yield from (name, name.partition(".")[0])
