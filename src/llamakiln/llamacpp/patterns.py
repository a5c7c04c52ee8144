"""The patterns of tensor overrides, which llama.cpp reads with C++'s regular expressions."""

import re

_TOKEN = re.compile(r"\\.|\[\^?(?:\[:\w*:\]|\\.|[^\]])*\]|\(\?.?|\{\d*\}?|[*+]{2,}")
_WITHIN_A_CLASS = re.compile(r"\\.|\[:\w*:\]|\[")
_MEANINGFUL_ESCAPES = "bBdDsSwWfnrtvcxu"
_NAMED_CLASSES = {
    "digit": "0-9",
    "alpha": "a-zA-Z",
    "alnum": "a-zA-Z0-9",
    "lower": "a-z",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
    "punct": r"!-/:-@\[-`{-~",
    "graph": "!-~",
    "print": " -~",
    "space": r"\s",
    "blank": r" \t",
}


def common_form(pattern: str) -> str:
    """The same pattern in a form that Python reads as C++ does. ValueError where C++ refuses."""
    spelled = _TOKEN.sub(lambda token: _respelled(token[0]), pattern)
    try:
        re.compile(spelled)
    except (re.error, OverflowError, RecursionError) as failure:
        raise ValueError(getattr(failure, "msg", "it is too large")) from None
    return spelled


def _respelled(token: str) -> str:
    if token.startswith("\\"):
        return _escape(token)
    if token in ("[]", "[^]"):
        return "(?!)" if token == "[]" else "."
    if token.startswith("["):
        return "[" + _WITHIN_A_CLASS.sub(lambda part: _in_a_class(part[0]), token[1:])
    if token.startswith("(") and token not in ("(?:", "(?!"):
        raise ValueError(f"C++ has no {token}")
    if token.startswith("{") and not re.fullmatch(r"\{\d+\}", token):
        raise ValueError("a { must hold one number, since a comma ends the pattern")
    if token[0] in "*+":
        return "*" if "*" in token else "+"
    return token


def _escape(token: str) -> str:
    letter = token[1]
    return letter if letter.isalpha() and letter not in _MEANINGFUL_ESCAPES else token


def _in_a_class(part: str) -> str:
    if part == "[":
        return r"\["
    if part.startswith("\\"):
        return _escape(part)
    if part[2:-2] not in _NAMED_CLASSES:
        raise ValueError(f"there is no class {part}")
    return _NAMED_CLASSES[part[2:-2]]
