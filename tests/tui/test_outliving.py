"""A build or a download goes on without the app, and the next start finds it."""

import os
import signal
import sys
from pathlib import Path

import pexpect
import pytest

from llamakiln import paths
from llamakiln.builder.choices import Choices
from llamakiln.builder.remembering import WrittenChoices, last_choices, remember_choices
from llamakiln.builder.source import source_from
from llamakiln.detached.orders import BuildOrder
from llamakiln.detached.tasks import start, tasks
from llamakiln.profiles.saved import profile_names
from llamakiln.store.builds import build_names
from llamakiln.toolbox.preferences import save_preferences
from support import miniature
from support.building import is_in_its_long_step, processes_in
from support.machines import described_machine
from support.models import without_usual_folders
from support.serving import eventually
from support.tui import opened, shows, until

FORMATS = Path(__file__).parents[1] / "data" / "formats"


@pytest.fixture
def tree(tmp_path):
    folder = miniature.source_tree(tmp_path / "tree")
    save_preferences(source=str(folder))
    return folder


async def test_a_build_goes_on_after_a_lost_connection(tree):
    with pexpect.spawn(sys.executable, ["-m", "llamakiln", "--tab", "2"], timeout=120) as app:
        app.expect_exact("Press b to build")
        app.send("b")
        eventually(tasks)
        app.kill(signal.SIGHUP)
        app.expect(pexpect.EOF)
    (name,) = eventually(build_names)
    async with opened(None) as pilot:
        await until(pilot, f"Built {name} in")
        assert pilot.app.active == "compile"
    assert tasks() == []


async def test_quitting_leaves_a_build_going_or_stops_it_as_asked(tree, home):
    miniature.plant(tree, "slow-compile")
    async with opened("compile") as pilot:
        await pilot.press("b")
        await until(pilot, lambda: is_in_its_long_step(home))
        await pilot.press("q")
        await until(pilot, "Still running: the build.")
        await pilot.press("q")
        await until(pilot, lambda: pilot.app.return_code == 0)
    assert is_in_its_long_step(home)
    async with opened("builds") as pilot:
        await until(pilot, "build: ")
        await pilot.press("2", "slash", *"compiler identification", "enter")
        await until(pilot, "The C compiler identification")
        await pilot.press("q")
        await until(pilot, "Still running: the build.")
        await pilot.press("x")
        await until(pilot, lambda: pilot.app.return_code == 0)
    eventually(lambda: not processes_in(home))
    assert (build_names(), tasks()) == ([], [])


async def test_a_build_that_was_killed_is_said_to_be_once(tree):
    task = start(BuildOrder(recipe=WrittenChoices.of(Choices())))
    os.kill(task.process.pid, signal.SIGKILL)
    task.journal.write_bytes(b'["FromALaterRelease", {}]\n["Output", ["half a li')
    async with opened(None) as pilot:
        await until(pilot, "The build was cut off")
    async with opened(None) as pilot:
        assert pilot.app.active == "machine"


async def test_a_download_goes_on_and_ends_in_a_profile(hub, tmp_path, monkeypatch):
    without_usual_folders(monkeypatch, tmp_path)
    monkeypatch.setenv("HF_HOME", str(hub.cache.parent))
    hub.add("org/tiny-100M", facts={"downloads": 1}).add_quants("tiny", ["Q8_0"], stem="tiny")
    async with opened("launch") as pilot:
        await pilot.press("g")
        await until(pilot, "org/tiny-100M")
        await pilot.press("enter")
        await until(pilot, "Enter downloads")
        hub.faulty, hub.faults = "Q8_0", [("stall", 0)]
        await pilot.press("enter")
        await until(pilot, tasks)
    hub.released.set()
    async with opened(None) as pilot:
        await until(pilot, "is here")
        await pilot.press("enter")
        await until(pilot, profile_names)
        assert not shows(pilot.app, "download")


def test_a_password_in_the_sources_address_is_written_nowhere(home):
    choices = Choices(source=source_from("http://me:hunter2@127.0.0.1:9/llama.cpp"))
    remember_choices(choices)
    task = start(BuildOrder(recipe=WrittenChoices.of(choices)))
    eventually(lambda: not task.process.alive)
    files = [path for path in paths.state_dir().rglob("*") if path.is_file()]
    assert task.journal in files
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


def test_a_recipe_for_another_machine_comes_back_whole():
    choices = Choices(machines=[described_machine("rtx5090")], patches=["disable-pdl"])
    remember_choices(choices)
    assert last_choices() == choices


def test_format_1_of_a_recipe_and_of_a_task_opens():
    (paths.tasks_dir() / "1").mkdir(parents=True)
    (paths.state_dir() / "recipe.json").write_bytes((FORMATS / "recipe-1.json").read_bytes())
    (paths.tasks_dir() / "1/task.json").write_bytes((FORMATS / "task-1.json").read_bytes())
    (task,) = tasks()
    assert (task.order.name, task.order.recipe.whole) == ("mine", last_choices())
    assert (last_choices().source.ref, last_choices().patches) == ("b7", ("disable-pdl",))
