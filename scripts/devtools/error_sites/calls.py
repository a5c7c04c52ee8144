"""The calls in a C++ file that report an error, each with the text that it would give."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Kind = Literal["logged", "thrown", "answered", "aborted"]

_KINDS: dict[Kind, str] = {
    "logged": r"(?:LOG|SRV|SLT|COM|SPC|QUE|RES)_ERR|(?:LLAMA|GGML)_LOG_ERROR",
    "thrown": r"throw [\w:]+",
    "answered": r"send_error",
    "aborted": r"GGML_ABORT",
}
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKEN = re.compile(rf"{_STRING}|'(?:[^'\\\n]|\\.)'|//.*|/\*[\s\S]*?\*/|[\s\S]")
_CALL = re.compile(
    rf"{_STRING}|'\"'|//.*|/\*[\s\S]*?\*/|#\s*define.*|"
    + "|".join(rf"\b(?P<{kind}>{pattern})\s*\(" for kind, pattern in _KINDS.items())
)
_FUNCTION = re.compile(
    r"(?m)^(?: {4})?(?!(?:if|for|while|switch|else|return|try|catch|throw)\b)"
    r"[A-Za-z][\w:<>,&* ]*?[ :&*](\w+)\([^;{}]*\)[\w ]*\{"
)
_FORMATTER = re.compile(r"(?:\w+::)?(?:string_format|format|std::string)\s*\(")
_CONVERSION = re.compile(r"%(?:%|[-+ #0]*[\d*]*(?:\.[\d*]+)?[hlzjt]*[a-zA-Z])")
_PREFIXES = {"SRV": "srv", "SLT": "slot", "COM": "cmn", "SPC": "spec", "QUE": "que", "RES": "res"}
_ANY_TEXT, _ANY_NUMBER = "x", "7"


@dataclass(frozen=True)
class Call:
    kind: Kind
    line: int
    function: str
    text: str


def calls_in(source: str) -> Iterator[Call]:
    """Those that only pass on another's message are left out."""
    functions = [(found.start(), found[1]) for found in _FUNCTION.finditer(source)]
    for found in _CALL.finditer(source):
        kind = next((kind for kind in _KINDS if found[kind]), None)
        if not kind:
            continue
        function = next((name for at, name in reversed(functions) if at < found.start()), "main")
        arguments = _split(source, found.end(), ",")
        text = _formatted(arguments, function).strip()
        if not re.search(r"[A-Za-z]{3}", text.replace(function, "")):
            continue
        if prefix := _PREFIXES.get(found[kind][:3]):
            text = f"{prefix} {function[:12]:>13}: {text}"
        yield Call(kind, source.count("\n", 0, found.start()) + 1, function, text)


def _split(source: str, start: int, separator: str) -> list[str]:
    """The parts from `start` to the bracket that closes there."""
    parts, depth = [""], 0
    for found in _TOKEN.finditer(source, start):
        token = found[0]
        depth += (token in "([{") - (token in ")]}")
        if depth < 0:
            break
        if token == separator and not depth:
            parts.append("")
        elif not token.startswith(("//", "/*")):
            parts[-1] += token
    return [part.strip() for part in parts]


def _formatted(arguments: list[str], function: str) -> str:
    """As printf would, from the first argument that holds text."""
    while arguments and '"' not in arguments[0]:
        arguments = arguments[1:]
    if not arguments:
        return ""
    values = iter(arguments[1:])

    def filled(conversion: re.Match[str]) -> str:
        if conversion[0] == "%%":
            return "%"
        if "*" in conversion[0]:
            next(values, "")
        value = next(values, "")
        return _text_of(value, function) if conversion[0].endswith("s") else _ANY_NUMBER

    return _CONVERSION.sub(filled, _text_of(arguments[0], function))


def _text_of(expression: str, function: str) -> str:
    return "".join(_term(term, function) for term in _split(expression, 0, "+"))


def _term(term: str, function: str) -> str:
    if term == "__func__":
        return function
    if formatter := _FORMATTER.match(term):
        return _formatted(_split(term, formatter.end(), ","), function) or _ANY_TEXT
    if term.startswith('"'):
        pieces = re.findall(rf"{_STRING}|PRI[a-z]\d+", term)
        text = "".join(piece[1:-1] if piece[0] == '"' else "d" for piece in pieces)
        return text.replace("\\n", "\n").replace("\\t", " ").replace('\\"', '"')
    return _ANY_NUMBER if "to_string" in term else _ANY_TEXT
