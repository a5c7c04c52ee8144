"""Writing a systemd user unit."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from llamakiln.findings import Refused


def unit_text(
    comment: str,
    about: Sequence[str],
    command: Sequence[Sequence[str]],
    env: Mapping[str, str],
    cwd: Path | None,
    service: Sequence[str],
) -> str:
    """`command` is in lines of words. `about` and `service` are further lines of the sections."""
    folder = str(cwd or "")
    if re.search(r"[\x00-\x1f]|[\\ ]$", folder):
        message = "A systemd unit cannot hold that working folder."
        raise Refused("export-unsupported", message, "Change that setting, or export a script.")
    (program, *first), *rest = command
    # systemd allows no quote or backslash in the program's own path, but env has no such limit.
    awkward = re.search(r"""["'\\$\x00-\x1f]""", program)
    head = f"/usr/bin/env {_arguments([program])}" if awkward else _quoted(program)
    start = [f"ExecStart={head} {_arguments(first)}".rstrip(), *map(_arguments, rest)]
    lines = [
        *(comment, "[Unit]", *about, "", "[Service]"),
        *([f"WorkingDirectory={folder.replace('%', '%%')}"] if folder else []),
        *(f"Environment={_quoted(f'{name}={value}')}" for name, value in env.items()),
        " \\\n    ".join(start),
        *(*service, "", "[Install]", "WantedBy=default.target"),
    ]
    return "\n".join(lines) + "\n"


def _arguments(words: Sequence[str]) -> str:
    return " ".join(_quoted(word.replace("$", "$$")) for word in words)


def _quoted(word: str) -> str:
    """One word by systemd's rules, in which % starts a specifier and backslashes are C's."""
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w@%+=:,./-]+", word, re.ASCII):
        return word
    escaped = re.sub(r'(["\\])', r"\\\1", word)
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda sign: f"\\x{ord(sign[0]):02x}", escaped) + '"'
