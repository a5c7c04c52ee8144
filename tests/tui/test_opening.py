"""Where the app opens, and the steps from an empty home to tokens."""

import os

import pytest

from llamakiln.toolbox.preferences import save_preferences
from support import miniature
from support.builds import stored
from support.failing import saved_profile
from support.machines import described_machine
from support.models import write_model
from support.serving import miniature_launch, running
from support.tui import opened, shows, type_in, until


@pytest.mark.parametrize(
    ("has_build", "has_profile", "tab"),
    [
        (False, False, "machine"),
        (False, True, "compile"),
        (True, False, "launch"),
        (True, True, "launch"),
    ],
)
async def test_it_opens_on_what_is_missing(tmp_path, has_build, has_profile, tab):
    if has_build:
        stored("mine")
    if has_profile:
        saved_profile(tmp_path)
    async with opened(None) as pilot:
        assert pilot.app.active == tab


async def test_it_opens_on_a_running_server_but_not_for_a_machine_file(tmp_path):
    with running(miniature_launch(tmp_path)):
        async with opened(None) as pilot:
            await until(pilot, "glimmer idle")
        async with opened(None, described_machine("two-cards")) as pilot:
            assert pilot.app.active == "machine"


async def test_enter_takes_each_step_in_turn(tmp_path):
    save_preferences(source=str(miniature.source_tree(tmp_path / "tree")))
    model = write_model(tmp_path / "model.gguf")
    async with opened(None) as pilot:
        await until(pilot, "▶ Build")
        await pilot.press("enter")
        await until(pilot, "Press b to build")
        await pilot.press("b")
        await until(pilot, "Press 4 to launch a model.")
        await pilot.press("1")
        await until(pilot, "▶ Model")
        await pilot.press("enter")
        await until(pilot, "A model for the new profile")
        await type_in(pilot, model)
        await until(pilot, "Start from")
        await pilot.press("enter")
        await until(pilot, "Name the profile")
        await pilot.press("enter")
        await until(pilot, "Press l to launch it")
        await pilot.press("1")
        await until(pilot, "▶ Tokens")


async def test_the_cards_are_live_and_name_who_holds_them(nvml, tmp_path):
    cards = nvml("two-cards")
    with running(miniature_launch(tmp_path)) as server:
        async with opened("machine", size=(120, 30)) as pilot:
            await until(pilot, "capability 12.0")
            assert not shows(pilot.app, "PCIe")
            held = {server.pid: 4096, os.getpid(): 512}
            cards.set(0, processes=held, free_mib=11000, traffic_kib=(300 * 1024, 2048))
            await until(pilot, "▆ glimmer 4.0 GiB ▄ ")
            assert shows(pilot.app, "512 MiB capability 12.0 · PCIe 300 in, 2 out MiB/s")
