"""A key means one thing, and no keys in any order do harm."""

import asyncio
import importlib
import os
import pkgutil
import random
import re
import string
from collections import defaultdict

import pytest
from textual import events
from textual.dom import DOMNode

import llamakiln.tui
from llamakiln import paths
from llamakiln.launch.run import launch
from llamakiln.profiles.saved import edit_profile, list_profiles, profile_names
from llamakiln.server.launch import spare_port
from llamakiln.store.builds import list_builds
from llamakiln.toolbox.preferences import save_preferences
from llamakiln.tui.app import KilnApp
from llamakiln.tui.dialogs import Confirm, Dialog
from llamakiln.tui.keys import named_bindings
from llamakiln.tui.tab_bar import TABS
from support import miniature
from support.builds import stored
from support.failing import saved_profile
from support.machines import described_machine
from support.scenes import SCENES, staged
from support.tui import go_to_row, opened, until

ANSWERS = {"y", "n", "enter", "escape", "space", "tab", "left", "right"}
"""These answer a question or work a list, so their words follow what is asked."""


def our_bindings():
    for module in pkgutil.walk_packages(llamakiln.tui.__path__, "llamakiln.tui."):
        for kind in vars(importlib.import_module(module.name)).values():
            if isinstance(kind, type) and issubclass(kind, DOMNode):
                yield from named_bindings(kind)


def test_a_key_has_one_verb_wherever_it_is_bound():
    verbs = defaultdict(set)
    for binding in our_bindings():
        if binding.key not in ANSWERS and (binding.key, binding.description) != ("n", "No"):
            verbs[binding.key].add(re.split("[ ,]", binding.description)[0])
    assert len(verbs) > 40
    assert {key: words for key, words in verbs.items() if len(words) > 1} == {}
    assert not verbs.keys() & {"j", "k"}


async def test_j_and_k_move_except_where_they_are_typed():
    async with opened("compile", described_machine("two-cards")) as pilot:
        await pilot.press("j", "j", "j", "k")
        assert pilot.app.focused.highlighted == 2
        await go_to_row(pilot, "name")
        await pilot.press("enter", "j", "k", "enter")
        await until(pilot, "Name • jk")


NAMED = ["enter"] * 8 + ["escape"] * 8 + ["down", "up", "left", "right"] * 3
NAMED += ["tab", "shift+tab", "space", "backspace", "delete", "end", "home", "pagedown"]
NAMED += ["f1", "f3", "f4", "f5", "ctrl+p", "ctrl+z", "ctrl+s", "question_mark", "slash", "minus"]
LETTERS = string.ascii_letters + "12345"
SEED = os.environ.get("KEYS_SEED", "")
WITH_A_MADE_UP_SERVER = {"monitor-busy", "monitor-idle", "monitor-stopped"}
SIGNS = {"space": " ", "question_mark": "?", "minus": "-"}


async def press_in_bursts(pilot, seed, bursts):
    """As a terminal delivers them: all at once, with no wait for what each one starts."""
    chance, app = random.Random(seed), pilot.app
    for _ in range(bursts):
        for _ in range(chance.randint(1, 9)):
            key = chance.choice(NAMED if chance.random() < 0.5 else LETTERS)
            app.post_message(events.Key(key, key if len(key) == 1 else SIGNS.get(key)))
        if chance.random() < 0.05:
            await pilot.resize_terminal(chance.randint(20, 180), chance.randint(6, 50))
        await asyncio.sleep(chance.choice([0, 0.02, 0.2]))
        assert app.is_running, app.bug
    await pilot.pause()
    assert not app.bug


def saved_files():
    """A file may be edited, or gain a neighbour, but each must still be there and readable."""
    (profiles, unreadable), (builds, broken) = list_profiles(), list_builds()
    assert (unreadable, broken) == ({}, {})
    return {*profiles, *(build.name for build in builds)}


@pytest.fixture
def fenced(tmp_path, monkeypatch, channel):
    """Chance reaches no other host, server, unit or folder, and agrees to no removal."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setattr(Confirm, "dismiss", lambda dialog, _=None: Dialog.dismiss(dialog, False))
    monkeypatch.setattr(KilnApp, "exit", lambda _: None)
    for action in ("monitor.tab.MonitorTab.action_attach", "launch.tab.LaunchTab.action_autostart"):
        monkeypatch.setattr(f"llamakiln.tui.{action}", lambda _: None)
    monkeypatch.setattr("llamakiln.tui.launch.tab.LaunchTab.action_rename", lambda _: None)
    for module in ("session", "tab"):
        monkeypatch.setattr(f"llamakiln.tui.monitor.{module}.other_endpoints", list)


@pytest.mark.parametrize("tab", TABS)
async def test_random_keys_beside_a_running_server(tab, tmp_path, fenced):
    miniature.history(tmp_path / "llama.cpp", ["none"] * 2)
    save_preferences(source=str(tmp_path / "llama.cpp"))
    stored("one"), stored("two"), saved_profile(tmp_path), saved_profile(tmp_path, "code")
    launch("chat")
    before = saved_files()
    async with opened(tab) as pilot:
        await press_in_bursts(pilot, tab + SEED, 80)
    assert saved_files() >= before


@pytest.mark.parametrize("name", sorted(SCENES.keys() - WITH_A_MADE_UP_SERVER))
async def test_random_keys_on_every_screen(name, tmp_path, fenced):
    settings = (paths.config_dir() / "settings.toml").read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        async with staged(name, tmp_path, patch, (80, 24)) as pilot:
            paths.config_dir().mkdir(parents=True, exist_ok=True)
            (paths.config_dir() / "settings.toml").write_bytes(settings)
            for profile in profile_names():
                edit_profile(profile, {"port": spare_port()})
            before = saved_files()
            await press_in_bursts(pilot, name + SEED, 15)
        assert saved_files() >= before


async def test_editing_keys_keep_their_place_among_letters_that_arrive_together():
    async with opened("compile", described_machine("two-cards")) as pilot:
        await go_to_row(pilot, "name")
        await pilot.press("enter")
        for key in ("x", "ctrl+u", "a", "b", "backspace", "d", "left", "c", "enter"):
            pilot.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await until(pilot, "Name • acd")
