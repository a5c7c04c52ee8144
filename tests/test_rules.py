"""The rules of docs/architecture.md that a program can check."""

import ast
import re
import shlex
from pathlib import Path
from typing import get_args

import pytest
import typer

import llamakiln
from llamakiln.cli.entry import application
from llamakiln.cli.fixes import COMMANDS
from llamakiln.findings.catalogue import causes
from llamakiln.findings.fix import Action
from llamakiln.launch.preview import Outlook
from llamakiln.llamacpp import options
from llamakiln.profiles.profile import KEYS, Profile
from llamakiln.tui.fixes import BY_DETAIL, PLACES
from llamakiln.tui.launch.rows import HEADING, about, rows_for
from support.machines import described_machine
from support.tui import opened

SOURCE = Path(llamakiln.__file__).parent


# Our own options, and nvcc's.
SPELLED_ALIKE = {
    "cli/root.py": {"--help", "--version"},
    "cli/inspect.py": {"--model"},
    "cli/hub.py": {"--draft"},
    "cli/models.py": {"--fit"},
    "cli/group.py": {"--fit"},
    "cli/profile.py": {"--fit"},
    "machine/toolkits.py": {"--help", "--version"},
}


def literals_in(file):
    nodes = ast.walk(ast.parse(file.read_text()))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


def test_only_the_table_spells_llama_cpps_flags():
    rows = [row for row in vars(options).values() if isinstance(row, options.Option)]
    flags = {flag for row in rows for flag in (*row.on_flags, *row.off_flags) if len(flag) > 2}
    found = {
        str(file.relative_to(SOURCE)): held
        for file in SOURCE.rglob("*.py")
        if (held := literals_in(file) & flags)
    }
    assert found.pop("llamacpp/options.py")
    assert found == SPELLED_ALIKE


def test_the_manual_lists_every_profile_key():
    page = (Path(__file__).parents[1] / "docs/profiles.md").read_text()
    cells = "".join(line.split("|")[1] for line in page.splitlines() if line.startswith("| `"))
    assert set(KEYS) - set(re.findall(r"\w+", cells)) == {"format"}


@pytest.mark.parametrize("action", sorted(set(get_args(Action)) - {"retry"}))
def test_every_fix_is_a_command_that_exists(action):
    words = shlex.split(COMMANDS[action])
    command = typer.main.get_command(application(["--help"]))
    for word in words[words.index("llamakiln") + 1 :]:
        if hasattr(command, "commands"):
            command = command.commands[word]
        elif word.startswith("--"):
            assert any(word in parameter.opts for parameter in command.params)
    assert not hasattr(command, "commands")


async def test_every_fix_is_a_key_that_is_bound():
    assert PLACES.keys() == set(get_args(Action)) - {"retry"}
    async with opened(machine=described_machine("two-cards")) as pilot:
        for tab, key in (*PLACES.values(), *BY_DETAIL.values()):
            owner = await pilot.app.tab(tab) if tab else pilot.app
            assert not key or key in owner._bindings.key_to_bindings


def fix_sentences():
    for cause in causes().values():
        yield from (choice.text for choice in cause.fix.choices)
    for file in SOURCE.rglob("*.py"):
        calls = (
            node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)
        )
        makers = ("Fix", "by", "after", "error", "warning", "note", "Refused", "BadInput")
        for call in calls if "cli" not in file.parts else ():
            if getattr(call.func, "id", getattr(call.func, "attr", "")) in makers:
                texts = (node.value for node in ast.walk(call) if isinstance(node, ast.Constant))
                yield from (text for text in texts if isinstance(text, str))


def commands_and_flags(command, words="llamakiln"):
    yield from (flag for one in command.params for flag in one.opts if flag.startswith("--"))
    for name, inner in getattr(command, "commands", {}).items():
        yield f"{words} {name}"
        yield from commands_and_flags(inner, f"{words} {name}")


def test_no_fix_sends_a_user_of_the_app_to_the_command_line():
    rows = [row for row in vars(options).values() if isinstance(row, options.Option)]
    of_llama_cpp = {flag for row in rows for flag in row.on_flags}
    ours = set(commands_and_flags(typer.main.get_command(application(["--help"])))) - of_llama_cpp
    words = [*map(re.escape, ours), *(f"[Ss]et {key} =" for key in KEYS)]
    pattern = re.compile(rf"(?<![\w-])({'|'.join(words)})(?![\w-])")
    sentences = list(fix_sentences())
    assert len(sentences) > 500
    assert pattern.search("Run llamakiln build --arch 86.")
    assert [text for text in sentences if pattern.search(text)] == []


def test_every_row_of_a_profile_is_explained():
    rows = rows_for(Profile(model="a.gguf"), Outlook(), described_machine("two-cards"))
    assert {"temperature", "ubatch", "mmproj"} < {row.key for row in rows}
    assert min(len(about(row)[1]) for row in rows if row.key != HEADING) > 40
