"""From a word as written to its arguments: quotes, variables, arithmetic, splitting and globs."""

import glob
import itertools
import operator
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from llamakiln.transfer.command import unsupported
from llamakiln.transfer.shell.scope import Scope, check_length, unknown, why_unknown
from llamakiln.transfer.shell.syntax import end_of, raw_words, unescaped

_TOKEN = re.compile(r"[\w#]+|\*\*|<<|>>|[<>=!]=|&&|\|\||\S")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)(.*)", re.DOTALL)
_STEP = re.compile(r"\s*(?:([A-Za-z_]\w*)(\+\+|--)|(\+\+|--)([A-Za-z_]\w*))\s*")

LONGEST_EDITED = 1000
"""Matching tries every substring, so only values as long as a path are edited."""

_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]", re.ASCII)
_PARAMETER = re.compile(
    r"(?P<prefix>[#!](?=[\w@*]))?(?P<name>[A-Za-z_]\w*|[0-9]+|[@*#?$!-])(?:\[(?P<key>[^\]]*\]?\}?)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|$)(?P<operand>.*)",
    re.DOTALL | re.ASCII,
)
_TILDE = re.compile(r"~[\w.-]*(?=[/:]|$)")
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_RANGE = re.compile(r"\{([0-9]{1,3})\.\.([0-9]{1,3})\}")
_MOST_MATCHES = 200


def _divided(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, by: left << (by & 63), ">>": lambda left, by: left >> (by & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divided, "%": lambda left, by: left - by * _divided(left, by)},
    {"**": lambda base, power: pow(base, power, 1 << 64)},
)
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "!": operator.not_,
}


class _NotKnown(Exception):
    pass


def calculate(expression: str, scope: Scope) -> str:
    """The result as text, which is unknown if an operand is."""
    if step := _STEP.fullmatch(expression):
        name, before = step[1] or step[4], calculate(step[1] or step[4], scope)
        after = calculate(f"{name} {(step[2] or step[3])[0]}= 1", scope)
        return before if step[1] else after
    if assignment := _ASSIGNMENT.fullmatch(expression):
        name, sign, rest = assignment.groups()
        result = calculate(f"{name} {sign} ({rest})" if sign else rest, scope)
        scope.set(name, result)
        return result
    try:
        return str(_Parser(expression, scope).whole())
    except _NotKnown as failure:
        return unknown(str(failure))
    except (ValueError, IndexError, ZeroDivisionError, RecursionError):
        return unknown(f"the arithmetic {expression.strip()[:40]!r}, which has no whole result")


class _Parser:
    def __init__(self, expression: str, scope: Scope) -> None:
        if reason := why_unknown(expression):
            raise _NotKnown(reason)
        self._tokens = _TOKEN.findall(expression)[::-1] or ["0"]
        self._scope = scope

    def whole(self) -> int:
        value = self._choice()
        if self._tokens:
            raise ValueError(self._tokens[-1])
        return value

    def _expect(self, token: str) -> None:
        if self._tokens.pop() != token:
            raise ValueError(token)

    def _choice(self) -> int:
        value = self._binary(0)
        if self._tokens[-1:] != ["?"]:
            return value
        self._expect("?")
        first = self._choice()
        self._expect(":")
        second = self._choice()
        return first if value else second

    def _binary(self, level: int) -> int:
        if level == len(_LEVELS):
            return self._operand()
        value = self._binary(level + 1)
        while self._tokens and (sign := self._tokens[-1]) in _LEVELS[level]:
            self._tokens.pop()
            right = self._binary(level if sign == "**" else level + 1)
            value = (_LEVELS[level][sign](value, right) + (1 << 63)) % (1 << 64) - (1 << 63)
        return value

    def _operand(self) -> int:
        token: str = self._tokens.pop()
        if token in _UNARY:
            return int(_UNARY[token](self._operand()))
        if token == "(":
            value = self._choice()
            self._expect(")")
            return value
        if token.isidentifier():
            return _Parser(self._scope.get(token) or "0", self._scope).whole()
        base, _, digits = token.rpartition("#")
        octal = not base and digits.isdigit() and digits.startswith("0")
        if base:
            return int(digits, int(base))
        return int(digits, 8 if octal else 0)


def trimmed(value: str, operator: str, pattern: str) -> str:
    """# and ## take the shortest and longest match from the front; % and %% from the back."""
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        cut = length if operator[0] == "#" else len(value) - length
        front, back = value[:cut], value[cut:]
        if fnmatchcase(front if operator[0] == "#" else back, pattern):
            return back if operator[0] == "#" else front
    return value


def replaced(value: str, operator: str, pattern: str, replacement: str) -> str:
    """/ replaces the first match, // every one, /# one at the front and /% one at the back."""
    if operator in ("/#", "/%"):
        rest = trimmed(value, operator[1] * 2, pattern)
        if rest == value and pattern:
            return value
        return replacement + rest if operator == "/#" else rest + replacement
    done, start = "", 0
    longest = len(value) if "*" in pattern else len(pattern)
    while start < len(value):
        ends = range(min(len(value), start + longest), start, -1)
        end = next((end for end in ends if fnmatchcase(value[start:end], pattern)), None)
        if end and operator == "/":
            return done + replacement + value[end:]
        done, start = done + (replacement if end else value[start]), end or start + 1
    return done


def recased(value: str, operator: str) -> str:
    change = str.upper if operator[0] == "^" else str.lower
    return change(value) if len(operator) == 2 else change(value[:1]) + value[1:]


def sliced(size: int, offset: int, length: int | None) -> slice:
    start = offset if offset >= 0 else size + offset
    if start < 0:
        start = size
    if length is not None and length >= 0:
        return slice(start, start + length)
    return slice(start, length)


def path_idiom(words: Sequence[str], scope: Scope) -> str | None:
    """What the command would print, or None if it is any other command."""
    if why_unknown(scope.cwd or ""):
        return None
    match [word for word in words if word not in ("--", "-P")]:
        case []:
            return ""
        case ["pwd"]:
            return scope.absolute(".")
        case ["cd", folder, "&&", "pwd"]:
            return scope.absolute(folder)
        case ["dirname", path]:
            return os.path.dirname(path.rstrip("/")) or ("/" if path[:1] == "/" else ".")  # noqa: PTH120
        case ["basename", path, *suffix] if len(suffix) < 2 and not path.startswith("-"):
            return path.rstrip("/").rpartition("/")[2].removesuffix("".join(suffix))
        case ["realpath", path] | ["readlink", "-f", path]:
            return os.path.realpath(scope.absolute(path))
    return None


@dataclass(frozen=True)
class _Piece:
    text: str
    quoted: bool = True
    splits: bool = False


_BREAK = _Piece(" ")
"""Stands between the elements of "${array[@]}"."""


class Expander:
    def __init__(self, scope: Scope, line: int, unset: list[str]) -> None:
        """The names of variables that are read without a value are added to `unset`."""
        self._scope, self._line, self._unset = scope, line, unset

    def text(self, word: str, *, assigned: bool = False) -> str:
        """One value, never split, as on the right of an assignment."""
        return "".join(piece.text for piece in self._pieces(word, assigned=assigned))

    def pattern(self, word: str) -> str:
        return _pattern(self._pieces(word))

    def fields(self, word: str) -> list[str]:
        if span := _RANGE.fullmatch(word):
            return [str(number) for number in range(int(span[1]), int(span[2]) + 1)]
        if word.startswith(("<(", ">(")):
            return [unknown(f"the process substitution on line {self._line}")]
        pieces = self._pieces(word)
        if _BRACES.search("".join("_" if p.quoted or p.splits else p.text for p in pieces)):
            return [unknown(f"the unquoted braces on line {self._line}")]
        separators = self._scope.get("IFS") if "IFS" in self._scope.variables else None
        gap = f"[{re.escape(separators)}]+" if separators else "(?!)" if separators == "" else None
        fields: list[list[_Piece]] = [[]]
        for piece in pieces:
            if piece is _BREAK:
                fields.append([])
            elif not piece.splits:
                fields[-1].append(piece)
            else:
                for number, part in enumerate(re.split(gap or "[ \t\n]+", piece.text)):
                    fields += [[]] if number else []
                    fields[-1] += [_Piece(part, quoted=False)] if part else []
        return [match for field in fields if field for match in self._matches(field)]

    def _matches(self, field: list[_Piece]) -> list[str]:
        text = "".join(piece.text for piece in field)
        wild = any(not piece.quoted and re.search(r"[*?]", piece.text) for piece in field)
        # Only a model's path is looked up: a tensor pattern such as blk.*=CPU matches no file.
        if wild and ".gguf" in text.lower() and not why_unknown(text, self._scope.cwd or ""):
            found = glob.iglob(_pattern(field), root_dir=self._scope.absolute("."))  # noqa: PTH207
            return sorted(itertools.islice(found, _MOST_MATCHES)) or [text]
        return [text]

    def _pieces(self, word: str, *, quoted: bool = False, assigned: bool = False) -> list[_Piece]:
        pieces: list[_Piece] = []
        position = length = 0
        while position < len(word):
            may_be_home = not position or (assigned and word[position - 1] == ":")
            if not quoted and may_be_home and (tilde := _TILDE.match(word, position)):
                end, more = tilde.end(), [_Piece(self._home(tilde[0]))]
            elif word[position] == "$" and (name := _NAME.match(word, position + 1)):
                end, more = name.end(), self._parameter(name[0], quoted)
            else:
                end = end_of(word, position, quoted=quoted)
                more = self._part(word[position:end], quoted)
            pieces += more
            check_length(length := length + sum(len(piece.text) for piece in more))
            position = end
        return pieces

    def _home(self, tilde: str) -> str:
        return (self._scope.get("HOME") if tilde == "~" else None) or os.path.expanduser(tilde)  # noqa: PTH111

    def _part(self, part: str, quoted: bool) -> list[_Piece]:
        if len(part) == 1:
            return [_Piece(part, quoted)]
        if part[0] == "\\":
            literal = quoted and part[1] not in '$`"\\'
            return [] if part[1] == "\n" else [_Piece(part if literal else part[1])]
        if part[0] == '"':
            return [_Piece("")] if part == '""' else self._pieces(part[1:-1], quoted=True)
        if part[0] == "'":
            return [_Piece(part[1:-1])]
        if part.startswith("$'"):
            return [_Piece(unescaped(part[2:-1]))]
        if part.startswith("${"):
            return self._parameter(part[2:-1], quoted)
        if part.startswith("$((") and part.endswith("))"):
            return [_Piece(self.number(part[3:-2]))]
        if part[0] == "(":
            return [_Piece(part, quoted=False)]
        inner = part[1:-1] if part[0] == "`" else part[2:-1]
        return [_Piece(self._substitution(inner), quoted, splits=not quoted)]

    def number(self, expression: str) -> str:
        expanded = "".join(piece.text for piece in self._pieces(expression, quoted=True))
        return calculate(expanded, self._scope)

    def _substitution(self, command: str) -> str:
        raw = raw_words(re.sub(r"[0-9&]?>\s?(/dev/null|&[12])", "", command).replace(";", " && "))
        words = [field for word in raw for field in self.fields(word)]
        known = None if why_unknown(*words) else path_idiom(words, self._scope)
        shown = (raw[0][:30] + (" …" if raw[1:] else "")) if raw else ""
        reason = f"the command substitution $({shown}) on line {self._line}"
        return unknown(reason) if known is None else known

    def _parameter(self, inside: str, quoted: bool) -> list[_Piece]:
        parts = _PARAMETER.fullmatch(inside)
        if not parts or (parts["operand"] and not parts["operator"]):
            return [_Piece(unknown(f"the expansion ${{{inside[:30]}}} on line {self._line}"))]
        name, key, operator, operand = parts.group("name", "key", "operator", "operand")
        spread = next((one for one in (key, name) if one in ("@", "*")), "")
        values = self._values(name, key, parts["prefix"])
        if why_unknown(*values) and (operator or parts["prefix"]):
            values = [unknown(why_unknown(*values) or "")]
        elif parts["prefix"] == "#":
            values, spread = [str(len(values) if spread else len("".join(values)))], ""
        elif operator[-1:] in ("-", "=", "+", "?"):
            present = any(values) if operator[0] == ":" else bool(values)
            if present == (operator[-1] == "+"):
                return self._instead(name, operator[-1], operand, quoted)
            values = values if present else []
        elif operator:
            values = self._edited(values, name, operator, operand, whole=bool(spread))
        elif not values and not spread:
            self._unset.append(name)
        if not spread or (spread == "*" and quoted):
            joiner = (self._scope.get("IFS") or " ")[0]
            return [_Piece(joiner.join(values), quoted, splits=not quoted)]
        pieces = [(_BREAK, _Piece(value, quoted, splits=not quoted)) for value in values]
        return [piece for pair in pieces for piece in pair][1:]

    def _values(self, name: str, key: str | None, prefix: str | None) -> list[str]:
        arguments, elements = self._scope.arguments, self._scope.elements(name) or {}
        if name in ("@", "*", "#"):
            return [str(len(arguments))] if name == "#" else arguments
        if name.isdigit() and name != "0":
            return arguments[int(name[:6]) - 1 :][:1]
        if key in ("@", "*"):
            return list(elements if prefix == "!" else elements.values())
        subscript = self.subscript(name, key) if key else "0"
        if why_unknown(subscript, elements.get("0", "")):
            return [subscript + elements.get("0", "")]
        values = [elements[subscript]] if subscript in elements else []
        if prefix == "!":
            return self._values(values[0], None, None) if any(values) else []
        return values

    def subscript(self, name: str, key: str) -> str:
        if name in self._scope.associative:
            return self.text(key)
        number = self.number(key)
        size = len(self._scope.elements(name) or ())
        return str(size + int(number)) if number.startswith("-") else number

    def _instead(self, name: str, operator: str, operand: str, quoted: bool) -> list[_Piece]:
        if operator == "?":
            raise unsupported(
                f"Line {self._line} needs ${name}, which is not set.",
                "Set it in the environment, or give the script's own arguments after --.",
            )
        if operator == "=":
            self._scope.set(name, self.text(operand))
            return self._parameter(name, quoted)
        pieces = self._pieces(operand.replace("\\}", "}"), quoted=quoted)
        loose = [p if p.quoted else _Piece(p.text, quoted=False, splits=True) for p in pieces]
        return loose or [_Piece("", quoted, splits=not quoted)]

    def _edited(
        self, values: list[str], name: str, operator: str, operand: str, *, whole: bool
    ) -> list[str]:
        if operator == ":":
            numbers = [self.number(part) for part in operand.split(":")[:2]]
            if why_unknown(*numbers):
                return ["".join(numbers)]
            offset, length = int(numbers[0]), int(numbers[1]) if numbers[1:] else None
            if whole:
                values = ["", *values] if name in ("@", "*") else values
                return values[sliced(len(values), offset, length)]
            return [value[sliced(len(value), offset, length)] for value in values]
        if operator[0] in "^,":
            return [recased(value, operator) for value in values]
        cut = 0
        while cut < len(operand) and (operator[0] != "/" or operand[cut] != "/"):
            cut = end_of(operand, cut)
        pattern, replacement = self.pattern(operand[:cut]), self.text(operand[cut + 1 :])
        if why_unknown(pattern) or len("".join(values)) > LONGEST_EDITED:
            return [unknown(f"the pattern in ${{{name}{operator}…}} on line {self._line}")]
        if operator[0] == "/":
            return [replaced(value, operator, pattern, replacement) for value in values]
        return [trimmed(value, operator, pattern) for value in values]


def _pattern(pieces: list[_Piece]) -> str:
    return "".join(glob.escape(piece.text) if piece.quoted else piece.text for piece in pieces)
