"""The whole-number arithmetic of $(( … ))."""

import operator
import re
from collections.abc import Callable

from llamakiln.transfer.shell.scope import Scope, unknown, why_unknown

_TOKEN = re.compile(r"[\w#]+|\*\*|<<|>>|[<>=!]=|&&|\|\||\S")
_ASSIGNMENT = re.compile(r"\s*([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)(.*)", re.DOTALL)
_STEP = re.compile(r"\s*(?:([A-Za-z_]\w*)(\+\+|--)|(\+\+|--)([A-Za-z_]\w*))\s*")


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
        return int(digits, int(base) if base else 8 if octal else 0)
