"""The whole road, and the smaller things, with no key pressed."""

from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile
from llamakiln.server import servers
from llamakiln.server.launch import spare_port
from llamakiln.toolbox.preferences import save_preferences
from support import miniature
from support.machines import described_machine
from support.models import sample_model, without_usual_folders, write_model
from support.tui import click_on, opened, shows, until


async def test_from_detection_to_tokens_and_back(tmp_path, monkeypatch):
    save_preferences(source=str(miniature.source_tree(tmp_path / "source")))
    write_model(tmp_path / "models/small.gguf")
    without_usual_folders(monkeypatch, tmp_path)
    monkeypatch.setattr("llamakiln.tui.launch.new_profile.PROPOSED", Profile(port=spare_port()))
    async with opened() as pilot:
        for word in ("Enter: compile", "b Build"):
            await click_on(pilot, word)
        await until(pilot, "Built ")
        for word in ("4 Launch", "Make one for a model", "small ", "proposed", "Accept"):
            await click_on(pilot, word)
        await click_on(pilot, "l Launch")
        await click_on(pilot, "t Test")
        await until(pilot, "24 tokens at")
        for word in ("space Actions", "Stop the server", "Stop it"):
            await click_on(pilot, word)
        await until(pilot, "l launches it again")
    assert servers.list_servers() == []


async def test_arrows_step_a_value_and_a_click_outside_closes_a_dialog(tmp_path):
    create_profile("chat", Profile(model=str(sample_model(tmp_path, "llama")), context=8192))
    async with opened("launch", described_machine("two-cards")) as pilot:
        await click_on(pilot, "◂ 8,192")
        await until(pilot, "◂ 4,096 ▸")
        await click_on(pilot, "Slots")
        await until(pilot, "Empty resets it")
        await pilot.click(offset=(40, 1))
        await until(pilot, lambda: not shows(pilot.app, "Empty resets it"))
