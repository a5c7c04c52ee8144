"""As much of C++ as tailoring has to read."""

import re
from pathlib import Path

_COMMENT_OR_LITERAL = re.compile(
    r'//[^\n]*|/\*.*?\*/|(R"(\w*)\(.*?\)\2"|"(?:\\.|[^"\\\n])*"|\'(?:\\.[^\'\n]*|[^\'\\\n])\')',
    re.DOTALL,
)
LOCAL_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)


def code_of(path: Path) -> str:
    """Without comments, and with continued lines joined. Empty where there is no such file."""
    text = path.read_text("latin-1").replace("\\\n", " ") if path.is_file() else ""
    return _COMMENT_OR_LITERAL.sub(lambda found: found[1] or " ", text)


def without_literals(code: str) -> str:
    return _COMMENT_OR_LITERAL.sub(" ", code)


def block_at(code: str, start: int) -> str:
    """What the first pair of braces after `start` holds."""
    depth, opened = 0, code.find("{", start)
    for brace in re.compile("[{}]").finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return code[opened + 1 : brace.start()]
    return ""
