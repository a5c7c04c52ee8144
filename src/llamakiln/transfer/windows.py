"""Straight-line batch files and PowerShell commands."""

import re
from collections.abc import Callable, Iterator

from llamakiln.findings import Fix, warning
from llamakiln.transfer.command import Command, server_arguments, unsupported

_WINDOWS_PATHS = warning(
    "import-windows",
    "This command was written for Windows, and its paths were kept as they are.",
    Fix.by("edit-profile", "Point the profile at this machine's files.", model="PATH"),
)
_BATCH_WORD = re.compile(r'(?:\\"|"(?:\\"|[^"])*"?|\^.|[^\s"])+')
_POWERSHELL_WORD = re.compile(r"""(?:"(?:`.|""|[^"`])*"|'(?:''|[^'])*'|`.|[^\s"'`;])+|;""")
_POWERSHELL_PART = re.compile(r""""((?:`.|""|[^"`])*)"|'((?:''|[^'])*)'|([^"']+)""")
_REDIRECTION = re.compile(r"[0-9*]?>|\||&")


def _lines(text: str, prompt: str, continuation: str) -> Iterator[tuple[int, str]]:
    """Whole commands with their line numbers, less prompts and what a prompted command printed."""
    prompted = re.search(f"(?m)^{prompt}", text) is not None
    pending, start = "", 0
    for number, line in enumerate(text.split("\n"), 1):
        if prompted and not pending and not re.match(prompt, line):
            continue
        line = re.sub(rf"^({prompt}|>>|More\?)", "", line).strip()
        start = start if pending else number
        pending += f" {line.removesuffix(continuation)}"
        if not line.endswith(continuation):
            yield start, pending.strip()
            pending = ""
    yield start, pending.strip()


def _refuse(form: str, number: int, what: str) -> Exception:
    message = f"Line {number} of this {form} uses {what}, which cannot be imported."
    return unsupported(message, "Paste the llama-server command alone, with its values written in.")


def _command(words: list[str], env: dict[str, str], number: int) -> list[Command]:
    argv = server_arguments(words)
    found = Command("", argv or (), dict(env), label=str(number), findings=(_WINDOWS_PATHS,))
    return [] if argv is None else [found]


def _before_redirection(raw: list[str]) -> list[str]:
    return raw[: next((at for at, word in enumerate(raw) if _REDIRECTION.match(word)), None)]


def _lookup(variables: dict[str, str], form: str, number: int) -> Callable[[str], str]:
    def value(name: str) -> str:
        known = {key.lower(): text for key, text in variables.items()}
        if name.lower() not in known:
            raise _refuse(form, number, f"the variable {name}, set elsewhere")
        return known[name.lower()]

    return value


def commands_in_batch(text: str) -> list[Command]:
    form, env, found = "Windows batch file", dict[str, str](), list[Command]()
    for number, line in _lines(text, r"[A-Za-z]:\\[^>\n]*>", "^"):
        line = line.removeprefix("@")
        first = re.split(r"[\s(]", line.lower())[0]
        if first in ("if", "for", "goto") or re.match(r"(?i)set\s+/[ap]", line):
            raise _refuse(form, number, "set with a switch" if first == "set" else first)
        if first in ("", "rem", "echo", "title", "pause", "cd") or line.startswith(":"):
            continue
        line = _percents(line, _lookup({"~dp0": "", "*": "", **env}, form, number))
        if setting := re.fullmatch(r'(?i)set\s+(?:"(\w+)=(.*)"|(\w+)=(.*))', line):
            env[setting[1] or setting[3]] = setting[2] or setting[4] or ""
            continue
        raw = _before_redirection(_BATCH_WORD.findall(line))
        words = [re.sub(r'\\(")|\^(.)|"', r"\1\2", word) for word in raw]
        while first in ("start", "call") and words and server_arguments(words) is None:
            words.pop(0)
        found += _command(words, env, number)
    return _at_least_one(found, form)


def _percents(line: str, value: Callable[[str], str]) -> str:
    return re.sub(
        r"%%|%(~dp0|[*0-9])|%(\w+)%|!(\w+)!",
        lambda found: value(found[found.lastindex]) if found.lastindex else "%",
        line[:8191],  # cmd's own limit
    )


def commands_in_powershell(text: str) -> list[Command]:
    form, variables, found = "PowerShell script", dict[str, str](), list[Command]()
    text = text.translate(str.maketrans("“”‘’–", "\"\"''-"))
    for number, line in _lines(text, r"(?:\(\w+\) )?PS(?: [^>\n]*)?>", "`"):
        value = _lookup(variables, form, number)
        for raw in _statements(line):
            bare = re.sub(r"'[^']*'", "", " ".join(raw))
            if odd := re.search(
                r"(?i)[@$]\(|^(if|for|foreach|while|function|param|start-process)\b", bare
            ):
                raise _refuse(form, number, odd[0])
            if setting := re.fullmatch(r"\$([\w:]+) ?= ?(.*)", " ".join(raw)):
                if len(_POWERSHELL_WORD.findall(setting[2])) != 1 or setting[2][0].isalpha():
                    raise _refuse(form, number, "an expression or a command's output")
                variables[setting[1]] = _powershell_word(setting[2], value)[:8191]
            elif not raw[0].lower().startswith("write-"):
                raw = _before_redirection(raw[1:] if raw[0] in ("&", ".") else raw)
                env = {k[4:]: v for k, v in variables.items() if k.lower().startswith("env:")}
                found += _command([_powershell_word(word, value) for word in raw], env, number)
    return _at_least_one(found, form)


def _statements(line: str) -> list[list[str]]:
    statements: list[list[str]] = [[]]
    for word in _POWERSHELL_WORD.findall(line):
        if word.startswith("#"):
            break
        if word == ";":
            statements.append([])
        else:
            statements[-1].append(word)
    return [statement for statement in statements if statement]


def _powershell_word(word: str, value: Callable[[str], str]) -> str:
    def meaning(found: re.Match[str]) -> str:
        return found[1] or found[2] or value(found[3] or found[4])

    text = "".join(
        single.replace("''", "'")
        or re.sub(r'`(.)|"(")|\$((?:env:)?\w+)|\$\{([\w:]+)\}', meaning, double or bare)
        for double, single, bare in _POWERSHELL_PART.findall(word)
    )
    return text.replace('\\"', '"')  # the program's own start-up code removes these


def _at_least_one(found: list[Command], form: str) -> list[Command]:
    if not found:
        raise unsupported(f"This {form} has no llama-server command.", "Paste that command alone.")
    return found
