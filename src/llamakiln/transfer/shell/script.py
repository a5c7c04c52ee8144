"""What each simple command of a script amounts to, and which of them start a server."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from llamakiln.findings import Fix, warning
from llamakiln.transfer.command import (
    Command,
    base_name,
    looks_like_serving,
    read_beside,
    server_arguments,
    unsupported,
)
from llamakiln.transfer.shell import containers
from llamakiln.transfer.shell.flow import Flow, Leave, Maybe, Truth, Unreadable, decide
from llamakiln.transfer.shell.pasted import tidied
from llamakiln.transfer.shell.scope import Elements, Scope, unknown, why_unknown
from llamakiln.transfer.shell.syntax import Statement, parse, raw_words
from llamakiln.transfer.shell.words import Expander
from llamakiln.transfer.shell.wrappers import Unwrapped, moved, unwrap

ASSIGNMENT = re.compile(
    r"(?P<name>[A-Za-z_]\w*)(?:\[(?P<key>[^=]*)\])?(?P<adds>\+?)=(?P<value>.*)",
    re.DOTALL | re.ASCII,
)
_KEYED = re.compile(r"\[([^=]*)\]=(.*)", re.DOTALL)

_SHELLS = ("sh", "bash", "zsh", "dash", "ksh")
_ALWAYS = {"true": True, ":": True, "echo": True, "sleep": True, "false": False}
_ONLY_SETTINGS = ("variable_assignment", "variable_assignments", "declaration_command")
DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")


def assign(word: str, scope: Scope, expander: Expander, *, integer: bool = False) -> str:
    """Carry out NAME=…, NAME+=…, NAME[KEY]=… or NAME=( … ). Returns the name."""
    parts = ASSIGNMENT.fullmatch(word)
    assert parts is not None
    name, value = parts["name"], parts["value"]
    before = scope.elements(name) or {}
    if value.startswith("(") and value.endswith(")"):
        elements = dict(before) if parts["adds"] else {}
        scope.set_elements(name, _filled(elements, name, raw_words(value[1:-1]), expander))
        return name
    key = expander.subscript(name, parts["key"]) if parts["key"] else "0"
    text = expander.number(value) if integer else expander.text(value, assigned=True)
    if why_unknown(key):
        scope.set_elements(name, {"0": key})
    else:
        scope.set(name, (before.get(key, "") if parts["adds"] else "") + text, key)
    return name


def _filled(elements: Elements, name: str, raw: list[str], expander: Expander) -> Elements:
    following = max((int(key) + 1 for key in elements if key.isdecimal()), default=0)
    for word in raw:
        if keyed := _KEYED.fullmatch(word):
            elements[expander.subscript(name, keyed[1])] = expander.text(keyed[2])
            continue
        for field in expander.fields(word):
            elements[str(following)] = field
            following += 1
    return elements


def declared_name(word: str) -> str:
    return re.split(r"[+=\[]", word.strip("\"'"))[0]


def declare(raw: Sequence[str], scope: Scope, expander: Expander) -> None:
    """export, declare, local and readonly."""
    options = "".join(word[1:] for word in raw[1:] if word.startswith("-"))
    for word in (word for word in raw[1:] if not word.startswith("-")):
        if "A" in options:
            scope.associative |= {declared_name(word)}
        if ASSIGNMENT.fullmatch(word):
            names = [assign(word, scope, expander, integer="i" in options)]
        else:
            names = [_declare_text(field, scope) for field in expander.fields(word)]
        if raw[0] == "export" and "n" in options:
            scope.exported -= set(names)
        elif raw[0] == "export" or "x" in options:
            scope.exported |= set(names)


def _declare_text(field: str, scope: Scope) -> str:
    name, equals, value = field.partition("=")
    if why_unknown(name):  # export $(cat .env)
        name, equals, value = "a variable", "=", name
    if equals:
        scope.set(name, value)
    return name


def obey(words: Sequence[str], scope: Scope, line: int) -> bool:
    """Carry out a builtin that changes the scope. False for any other command."""
    operands = [word for word in words[1:] if not word.startswith("-")]
    match words:
        case ["cd" | "pushd", *rest]:
            scope.variables["OLDPWD"], before = {"0": scope.cwd or "."}, scope.get("OLDPWD")
            home = [scope.get("HOME") or "~"]
            scope.cwd = before if rest == ["-"] else moved(scope.cwd, (operands or home)[0])
        case ["popd", *_]:
            scope.cwd = scope.get("OLDPWD")
        case ["unset", *_]:
            scope.variables |= dict.fromkeys(operands)
            scope.exported -= set(operands)
        case ["shift", *count]:
            scope.arguments = scope.arguments[int(count[0]) if "".join(count).isdecimal() else 1 :]
        case ["set", *rest]:
            _set(list(rest), scope)
        case ["read" | "mapfile" | "readarray" as name, *_] | ["printf" as name, "-v", *_]:
            for variable in filter(str.isidentifier, operands or ["REPLY"]):
                scope.set_elements(variable, {"0": unknown(f"the {name} on line {line}")})
        case _:
            return False
    return True


def _set(words: list[str], scope: Scope) -> None:
    if "--" in words:
        scope.arguments = words[words.index("--") + 1 :]
        return
    for option, following in zip(words, [*words[1:], ""], strict=False):
        if re.fullmatch(r"[-+]\w*a\w*", option) or following == "allexport":
            scope.exports_all = option[0] == "-"


class Script(Flow):
    def __init__(self, scope: Scope, *, pasted: bool = False) -> None:
        super().__init__(scope)
        self._pasted = pasted
        self._unset: list[str] = []
        self._unread: list[str] = []
        self._locals: list[dict[str, dict[str, str] | None]] = []
        self._after_server = False
        self.last_server_line = 0
        self.near_miss = ""
        """Why no server was found, should none be."""

    def simple(self, raw: list[str], statement: Statement) -> Truth:
        line, unset = statement.line, list[str]()
        after_server, self._after_server = self._after_server, False
        expander = Expander(self.scope, line, unset)
        if raw and (raw[0] in ("[", "[[", "test", "let") or raw[0].startswith("((")):
            return self._test(raw, expander)
        if raw and raw[0] in DECLARATIONS:
            self._declare(raw, Expander(self.scope, line, self._unset))
            return True
        count = next((at for at, w in enumerate(raw) if not ASSIGNMENT.fullmatch(w)), None)
        words = [field for word in raw[count:] for field in expander.fields(word)]
        if count is None or not words:
            for word in raw[:count]:
                assign(word, self.scope, Expander(self.scope, line, self._unset))
            return Maybe() if re.search(r"\$\((?!\()|`", statement.text) else True
        if after_server and re.match(r"--?[A-Za-z]", words[0]) and self.commands:
            return self._stranded(words, statement)
        if (truth := self._builtin(words, line)) is not None:
            return truth
        inner = self.scope.copy()
        for word in raw[:count]:
            inner.exported |= {assign(word, inner, Expander(inner, line, unset))}
        if words[0] in self.functions:
            self.scope = inner
            return self._call(words, [declared_name(word) for word in raw[:count]])
        self.start(words, inner.environment(), line, unset)
        if self._after_server:
            self._mind_the_end(statement)
        if words[0] == "exec" and words[1:] and statement.ends_cleanly():
            raise Leave("exit", line)
        return _ALWAYS.get(words[0], Maybe())

    def _mind_the_end(self, statement: Statement) -> None:
        """An unquoted value such as blk.(1|2) or top_k;temp ends a server's command early."""
        self.last_server_line = line = statement.line + statement.text.count("\n")
        if statement.next_signs.startswith(b"("):
            raise Unreadable(line)
        if re.match(rb";\w", statement.next_signs):
            message = f"The command ends at the unquoted ; on line {line}."
            self.findings.append(
                warning("import-cut-off", message, "Quote it, if it is a value's.")
            )

    def _test(self, raw: list[str], expander: Expander) -> Truth:
        if raw[0] == "let" or raw[0].startswith("(("):
            sums = [expander.text(word) for word in raw[1:]] or [raw[0][2:-2]]
            results = [expander.number(each) for each in sums]
            return Maybe() if why_unknown(*results) else results[-1] != "0"
        inside = raw[1:] if raw[0] == "test" else raw[1:-1]
        return decide(inside, expander, self.scope, patterns=raw[0] == "[[")

    def _declare(self, raw: list[str], expander: Expander) -> None:
        if self._locals and raw[0] in ("local", "declare", "typeset") and "-g" not in raw:
            for name in map(declared_name, raw[1:]):
                self._locals[-1].setdefault(name, self.scope.elements(name))
        declare(raw, self.scope, expander)

    def _builtin(self, words: list[str], line: int) -> Truth | None:
        match words:
            case ["exit" | "return" | "break" | "continue" as how, *_]:
                raise Leave(how, line)
            case ["eval", *rest]:
                return self.run(parse(" ".join(rest), line))
            case ["source" | ".", path, *_]:
                return self._source(path, line)
            case ["getopts", *_] if not any(word.startswith("-") for word in self.scope.arguments):
                return False
            case ["getopts", _, name, *_]:
                for variable in (name, "OPTARG"):
                    self.scope.set(variable, unknown(f"the getopts on line {line}"))
                return Maybe()
        return True if obey(words, self.scope, line) else None

    def _source(self, path: str, line: int) -> Truth:
        """Only a file of plain settings is followed. Others set up tools that we do not need."""
        text = read_beside(path, self.scope.cwd, self.scope.get("0"))
        statements = parse(text or "", line).parts
        if text is not None and all(statement.kind in _ONLY_SETTINGS for statement in statements):
            return self.run_all(statements)
        if why_unknown(path):
            message = f"The source on line {line} reads what only running the script would tell."
        else:
            why = "could not be read" if text is None else "does more than set variables"
            message = f"{path}, sourced on line {line}, {why}, so it was left out."
        self._unread.append(message)
        self.findings.append(
            warning("import-dropped", message, "Add any variables that the server needs to [env].")
        )
        return Maybe()

    def _call(self, words: list[str], temporary: list[str]) -> Truth:
        self._locals.append({"@": self.scope.elements("@"), **dict.fromkeys(temporary)})
        self.scope.arguments = words[1:]
        try:
            with self.catching("return"):
                self.run(self.functions[words[0]])
        finally:
            self.scope.variables |= self._locals.pop()
        return Maybe()

    def _stranded(self, words: list[str], statement: Statement) -> Truth:
        """Flags on a line of their own, cut off from the server's command."""
        command, self._after_server = self.commands[-1], True
        cut_off = any(finding.cause == "import-cut-off" for finding in command.findings)
        if self._pasted and not cut_off and not statement.follows_comment():
            self.commands[-1] = _checked(replace(command, argv=(*command.argv, *words)))
            return Maybe()
        finding = warning(
            "import-cut-off",
            f"The command ends before line {statement.line}, so a shell never passes it "
            f"{words[0]} or what follows. Neither does the profile.",
            "A comment or a missing backslash ends a command. Add those flags if you want them.",
        )
        self.commands[-1] = replace(command, findings=(*command.findings, finding))
        return Maybe()

    def start(
        self, words: Sequence[str], env: dict[str, str], line: int, unset: Sequence[str] = ()
    ) -> None:
        """Take note of a program that would be started."""
        inner = unwrap(words, env, self.scope.cwd)
        program, rest = (inner.words or [""])[0], inner.words[1:]
        name, argv = base_name(program), server_arguments(inner.words)
        if argv is None and why_unknown(name) and looks_like_serving(rest):
            argv = tuple(rest)
        if name in containers.ENGINES:
            command = containers.from_run(rest, {**self.scope.inherited, **inner.env})
        else:
            command = None if argv is None else Command(program, argv, inner.env, inner.cwd)
        if command:
            command = replace(
                command,
                label=str(line),
                findings=(*command.findings, *inner.findings),
                unset=(*self._unset, *unset),
                unread=tuple(self._unread),
            )
            self.commands.append(_checked(command))
            self._after_server = True
        elif name in _SHELLS or name.endswith(".sh"):
            self._shell(inner, line)
        elif why_unknown(name):
            self.near_miss = f"The program on line {line} depends on {why_unknown(name)}."
        elif re.search(r"llama[-_]|\.gguf", " ".join(inner.words)) and name not in _ALWAYS:
            self.near_miss = self.near_miss or f"Line {line} runs {name}, not llama-server."

    def _shell(self, inner: Unwrapped, line: int) -> None:
        words = inner.words[1:] if base_name(inner.words[0]) in _SHELLS else inner.words
        cut = next((at for at, word in enumerate(words) if not word.startswith("-")), None)
        if cut is None:
            return
        inline = any(re.fullmatch(r"-[a-z]*c[a-z]*", option) for option in words[:cut])
        text = words[cut] if inline else read_beside(words[cut], inner.cwd, self.scope.get("0"))
        if text is None or not (inline or "llama" in text):
            self.near_miss = f"Line {line} runs another script, which could not be followed."
            return
        scope = new_scope(self.scope.inherited, inner.env, inner.cwd, words[cut + inline :])
        self.findings += inner.findings
        with self.subshell(scope):
            self.run(parse(text, line) if inline else parse(tidied(text)))

    def found(self) -> list[Command]:
        """The servers that were started, each with the findings about the whole script."""
        if not self.commands:
            told = "There is no llama-server command here."
            if self._unread:
                told = " ".join(["No llama-server command could be reached.", *self._unread])
            raise unsupported(
                f"{told} {self.near_miss}".strip(),
                Fix.by(
                    "import-running",
                    "Give the script its own arguments, paste the command alone, "
                    "or import a server that is running.",
                ),
            )
        return [replace(c, findings=(*c.findings, *self.findings)) for c in self.commands]


def _checked(command: Command) -> Command:
    """Unknown values matter only where they reach the server's arguments or environment."""
    reached = {"the server's arguments": why_unknown(*command.argv)}
    reached |= {f"the value of {name}": why_unknown(value) for name, value in command.env.items()}
    for what, reason in reached.items():
        if reason:
            refusal = unsupported(
                f"{reason[0].upper()}{reason[1:]} decides {what}, and an import runs nothing.",
                Fix.by(
                    "import-running",
                    "Write the value in its place, or start the server and import that.",
                ),
            )
            return replace(command, refusal=refusal)
    if reason := why_unknown(command.cwd or ""):
        message = f"The working folder depends on {reason}, so it was left out."
        lost = warning("import-dropped", message, "Set cwd if the profile has relative paths.")
        command = replace(command, cwd=None, findings=(*command.findings, lost))
    return replace(command, program="") if why_unknown(command.program) else command


def new_scope(
    inherited: Mapping[str, str], env: Mapping[str, str], cwd: str | None, argv: Sequence[str]
) -> Scope:
    """A shell as it starts. `argv` begins with the script's own path, where it has one."""
    scope = Scope(inherited, {name: {"0": value} for name, value in env.items()}, frozenset(env))
    itself = argv[0] if argv else unknown("the script's own path")
    scope.variables |= {"0": {"0": itself}, "BASH_SOURCE": {"0": itself}}
    scope.cwd, scope.arguments = cwd, list(argv[1:])
    return scope


def commands_in_script(
    text: str, path: Path | None, arguments: Sequence[str], inherited: Mapping[str, str]
) -> list[Command]:
    itself = str(path) if path else unknown("the script's own path")
    script = Script(
        new_scope(inherited, {}, None, [itself, *arguments]), pasted=not text.startswith("#!")
    )
    try:
        script.run(parse(tidied(text)))
    except Leave as leave:
        script.near_miss = f"The script ends on line {leave.line}, before starting one."
    except Unreadable as failure:
        # What follows a server's command is often its output, pasted along with it.
        if not script.commands or failure.line <= script.last_server_line:
            raise unsupported(
                f"Line {failure.line} is not shell syntax that can be read.",
                "Look for an open quote or bracket, or paste the server's command alone.",
            ) from None
        message = f"From line {failure.line} on, this is not shell syntax, so it was not read."
        script.findings.append(warning("import-dropped", message))
    return script.found()


def commands_in_words(
    words: Sequence[str], env: dict[str, str], cwd: str | None, inherited: Mapping[str, str]
) -> list[Command]:
    """For files that hold a command already split into words, which may still be sh -c."""
    script = Script(new_scope(inherited, {}, cwd, []))
    try:
        script.start(words, env, line=1)
    except Unreadable:
        raise unsupported("The shell command in it cannot be read.", "Check its quotes.") from None
    return script.found()
