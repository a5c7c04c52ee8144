"""Following a script's control flow. Where a condition cannot be known, both ways are taken."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial, reduce

from llamakiln.findings import Finding, note
from llamakiln.transfer.command import Command, unsupported
from llamakiln.transfer.shell.scope import Scope, why_unknown
from llamakiln.transfer.shell.syntax import Statement, Unclosed, raw_commands, raw_words
from llamakiln.transfer.shell.words import Expander

_MOST_STEPS = 10_000
_MOST_TURNS = 300
_SIMPLE = (
    "command",
    "declaration_command",
    "unset_command",
    "variable_assignment",
    "variable_assignments",
    "test_command",
)


@dataclass(frozen=True)
class Maybe:
    """An answer that may be different when the script is really run."""

    now: bool | None = None
    """For a question about files, today's answer."""


Truth = bool | Maybe

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_FILES: dict[str, Callable[[str], bool]] = {
    "-e": os.path.exists,
    "-f": os.path.isfile,
    "-s": lambda path: os.path.isfile(path) and os.path.getsize(path) > 0,  # noqa: PTH113, PTH202
    "-d": os.path.isdir,
    "-r": lambda path: os.access(path, os.R_OK),
    "-x": lambda path: os.access(path, os.X_OK),
}


def negated(truth: Truth) -> Truth:
    if isinstance(truth, bool):
        return not truth
    return Maybe(None if truth.now is None else not truth.now)


def both(left: Truth, right: Truth) -> Truth:
    if left is False or right is False:
        return False
    if isinstance(left, bool) or isinstance(right, bool):
        return right if left is True else left
    return Maybe(False if False in (left.now, right.now) else left.now and right.now)


def either(left: Truth, right: Truth) -> Truth:
    return negated(both(negated(left), negated(right)))


def matches(value: str, pattern: str) -> Truth:
    return Maybe() if why_unknown(value, pattern) else fnmatchcase(value, pattern)


def decide(raw: Sequence[str], expander: Expander, scope: Scope, *, patterns: bool) -> Truth:
    """`raw` is the words between the brackets. Within [[ ]], == takes a pattern."""
    for signs, combine in ((("||", "-o"), either), (("&&", "-a"), both)):
        cut = next((at for at in range(1, len(raw) - 1) if raw[at] in signs), None)
        if cut:
            left = decide(raw[:cut], expander, scope, patterns=patterns)
            return combine(left, decide(raw[cut + 1 :], expander, scope, patterns=patterns))
    if len(raw) > 1 and raw[0] == "!":
        return negated(decide(raw[1:], expander, scope, patterns=patterns))
    if len(raw) == 1 and raw[0].startswith("(") and raw[0].endswith(")"):
        return decide(raw_words(raw[0][1:-1]), expander, scope, patterns=patterns)
    if patterns and len(raw) == 3 and raw[1] in ("=", "==", "!="):
        same = matches(expander.text(raw[0]), expander.pattern(raw[2]))
        return negated(same) if raw[1] == "!=" else same
    if patterns:
        return _simple([expander.text(word) for word in raw], scope)
    return _simple([field for word in raw for field in expander.fields(word)], scope)


def _simple(words: list[str], scope: Scope) -> Truth:
    if why_unknown(*words):
        return Maybe()
    match words:
        case [] | [_]:
            return any(words)
        case ["-n" | "-z" as test, value]:
            return bool(value) == (test == "-n")
        case ["-v", name]:
            return scope.get(name) is not None
        case [test, path] if test in _FILES and not why_unknown(scope.cwd or ""):
            return Maybe(bool(path) and _FILES[test](scope.absolute(path)))
        case [left, "=" | "==" | "!=" as test, right]:
            return (left == right) == (test != "!=")
        case [left, test, right] if test in _NUMERIC:
            try:
                return _NUMERIC[test](int(left), int(right))
            except ValueError:
                return Maybe()
    return Maybe()


@dataclass
class Leave(Exception):
    """exit, return, break or continue."""

    how: str
    line: int


@dataclass
class Unreadable(Exception):
    line: int


@dataclass
class _Way:
    scope: Scope
    commands: list[Command]
    truth: Truth = field(default_factory=Maybe)
    left: Leave | None = None


class Flow:
    """Walks the statements. What a simple command does is for a subclass to say."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.commands: list[Command] = []
        self.findings: list[Finding] = []
        self.functions: dict[str, Statement] = {}
        self._escapes: list[tuple[Leave, Scope]] = []
        self._steps = 0

    def simple(self, raw: list[str], statement: Statement) -> Truth:
        raise NotImplementedError

    def expander(self, statement: Statement) -> Expander:
        return Expander(self.scope, statement.line, [])

    def run_all(self, statements: Sequence[Statement]) -> Truth:
        truth: Truth = True
        for statement in statements:
            truth = self.run(statement)
        return truth

    def run(self, statement: Statement, more: str = "") -> Truth:
        """`more` is words that belong to its last command but stand after a redirection."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise unsupported(f"The script takes over {_MOST_STEPS:,} steps to follow.")
        try:
            if statement.kind in _SIMPLE or statement.text.startswith("(("):
                commands = raw_commands(f"{statement.without_redirects()} {more}")
                return [self.simple(raw, statement) for raw in commands][-1]
            if statement.kind in ("list", "pipeline", "redirected_statement"):
                return self._joined(statement, more)
            return self._compound(statement)
        except Unclosed:
            raise Unreadable(statement.line) from None

    def _joined(self, statement: Statement, more: str) -> Truth:
        if statement.kind == "redirected_statement":
            words = " ".join(part.words_after_redirect() for part in statement.field("redirect"))
            body = statement.field("body")
            return self.run(body[0], f"{words} {more}") if body else True
        *earlier, final = statement.parts
        if statement.kind == "pipeline":
            for part in statement.parts:
                with self.subshell():
                    self.run(part, more if part == final else "")
            return Maybe()
        left, right = self.run_all(earlier), partial(self.run, final, more)
        if any(child.kind == "&&" for child in statement.children):
            return self.choose(left, right, lambda: False, statement.line)
        return self.choose(left, lambda: True, right, statement.line)

    def _compound(self, statement: Statement) -> Truth:
        match statement.kind:
            case "program" | "compound_statement" | "do_group" | "else_clause":
                return self.run_all(statement.parts)
            case "subshell":
                with self.subshell():
                    self.run_all(statement.parts)
                return Maybe()
            case "negated_command":
                return negated(self.run_all(statement.parts))
            case "function_definition" if statement.field("body"):
                self.functions[statement.parts[0].text] = statement.field("body")[0]
                return True
            case "if_statement":
                clauses = [part for part in statement.parts if part.kind.endswith("_clause")]
                return self._if([statement, *clauses])
            case "case_statement" if statement.field("value"):
                subject = self.expander(statement).text(statement.field("value")[0].text)
                return self._case(subject, [p for p in statement.parts if p.kind == "case_item"])
            case "for_statement" | "while_statement" | "c_style_for_statement":
                with self.catching("break"):
                    self._loop(statement)
                return Maybe()
        raise Unreadable(statement.line)

    def _if(self, clauses: Sequence[Statement]) -> Truth:
        if not clauses or clauses[0].kind == "else_clause":
            return self.run_all(clauses[:1])
        test: list[Statement] = []
        body: list[Statement] = []
        filling = test
        for child in clauses[0].children:
            if child.kind == "then":
                filling = body
            elif child.node.is_named and not child.kind.endswith("_clause"):
                filling.append(child)
        then, otherwise = partial(self.run_all, body), partial(self._if, clauses[1:])
        return self.choose(self.run_all(test), then, otherwise, clauses[0].line)

    def _case(self, subject: str, items: Sequence[Statement]) -> Truth:
        if not items:
            return True
        patterns = items[0].field("value")
        texts = [self.expander(pattern).pattern(pattern.text) for pattern in patterns]
        truths = [False, *(text == "*" or matches(subject, text) for text in texts)]
        then = partial(self.run_all, [part for part in items[0].parts if part not in patterns])
        matched = reduce(either, truths)
        return self.choose(matched, then, partial(self._case, subject, items[1:]), items[0].line)

    def _loop(self, loop: Statement) -> None:
        def turn() -> Truth:
            with self.catching("continue"):
                self.run_all(loop.field("body"))
            return True

        for going_on in self._turns(loop):
            before, started = dict(self.scope.variables), len(self.commands)
            if not isinstance(going_on, bool):
                going_on = Maybe()
            self.choose(going_on, turn, lambda: True, loop.line)
            restarts = loop.kind == "while_statement" and len(self.commands) > started
            waits = loop.kind == "while_statement" and self.scope.variables == before
            if going_on is not True or restarts or waits:
                return

    def _turns(self, loop: Statement) -> Iterator[Truth]:
        """Whether the loop goes round again, asked before each turn."""

        def clause(name: str) -> list[str]:
            return [self.expander(loop).number(part.text) for part in loop.field(name)]

        if loop.kind == "for_statement":
            listed = any(child.kind == "in" for child in loop.children)
            raw = raw_words(" ".join(v.text for v in loop.field("value")) if listed else '"$@"')
            for value in [each for word in raw for each in self.expander(loop).fields(word)]:
                self.scope.set(loop.parts[0].text, value)
                yield Maybe() if why_unknown(value) else True
            return
        clause("initializer")
        for _ in range(_MOST_TURNS):
            if loop.kind == "while_statement":
                truth = self.run_all(loop.field("condition"))
                yield negated(truth) if loop.text.startswith("until") else truth
            else:
                answer = clause("condition")
                yield Maybe() if why_unknown(*answer) else answer != ["0"]
                clause("update")
        yield Maybe()

    def choose(
        self, truth: Truth, then: Callable[[], Truth], otherwise: Callable[[], Truth], line: int
    ) -> Truth:
        if isinstance(truth, bool):
            return then() if truth else otherwise()
        ways = [self._try(then), self._try(otherwise)]
        if truth.now is not None:
            ways = self._by_todays_files(ways[:: 1 if truth.now else -1], line)
        self.commands += [command for way in ways for command in way.commands]
        # A way that exits is a guard. The import is of the run that gets past it.
        onward = [way for way in ways if not way.left]
        self._escapes += [(w.left, w.scope) for w in ways if w.left and w.left.how != "exit"]
        if not onward:
            way = max(ways, key=lambda way: way.left is not None and way.left.how != "exit")
            self.scope = way.scope
            raise way.left or Leave("exit", line)
        self.scope = onward[0].scope.merged(onward[-1].scope, _depends_on(line))
        if truth.now is not None and isinstance(ways[0].truth, bool):
            return Maybe(ways[0].truth)
        return ways[0].truth if truth.now is not None else Maybe()

    def _by_todays_files(self, ways: list[_Way], line: int) -> list[_Way]:
        """Today's way alone, unless it gives up: the files may only be missing for now."""
        taken, other = ways
        if not taken.commands and (other.commands or (taken.left and taken.left.how == "exit")):
            return ways
        if other.commands or (not other.left and other.scope != taken.scope):
            message = f"The test on line {line} was decided by the files that exist now."
            self.findings.append(note("import-assumed", message))
        return [taken]

    def _try(self, body: Callable[[], Truth]) -> _Way:
        scope, commands = self.scope, self.commands
        self.scope, self.commands = scope.copy(), []
        try:
            truth = body()
            return _Way(self.scope, self.commands, truth)
        except Leave as leave:
            return _Way(self.scope, self.commands, left=leave)
        finally:
            self.scope, self.commands = scope, commands

    @contextlib.contextmanager
    def catching(self, how: str) -> Iterator[None]:
        """The end of a function or a loop, where the ways that left it early join again."""
        earlier = len(self._escapes)
        try:
            yield
        except Leave as leave:
            if leave.how != how:
                raise
        escapes, self._escapes = self._escapes[earlier:], self._escapes[:earlier]
        for left, scope in escapes:
            if left.how == how:
                self.scope = self.scope.merged(scope, _depends_on(left.line))
            else:
                self._escapes.append((left, scope))

    @contextlib.contextmanager
    def subshell(self, scope: Scope | None = None) -> Iterator[None]:
        outer, self.scope = self.scope, scope or self.scope.copy()
        try:
            with contextlib.suppress(Leave):
                yield
        finally:
            self.scope = outer


def _depends_on(line: int) -> str:
    return f"the condition on line {line}"
