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
from llamakiln.findings.fix import Action
from llamakiln.llamacpp import options
from llamakiln.profiles.profile import KEYS
from llamakiln.tui.fixes import PLACES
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
        for tab, key in PLACES.values():
            owner = await pilot.app.tab(tab) if tab else pilot.app
            assert not key or key in owner._bindings.key_to_bindings
