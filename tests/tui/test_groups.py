"""Groups, swaps and the rest of an ordinary day, in the app."""

from llamakiln.launch.autostart import autostarted
from llamakiln.launch.run import launch
from llamakiln.profiles.groups import Group, create_group, load_group, read_group
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, group_names, group_path, load_profile
from llamakiln.server.history import running_server
from llamakiln.tui.launch.memory import MemoryBars
from support.builds import stored
from support.cli import ask
from support.failing import saved_profile
from support.groups import real_build, real_group, real_profile, running_names
from support.machines import described_machine, machine_file
from support.models import sample_model
from support.tui import answer, opened, screen_text, until

TWO_CARDS = described_machine("two-cards")


async def on(pilot, name, sight):
    await pilot.press("4")
    await pilot.app.tabs["launch"].loaded()
    pilot.app.tabs["launch"].select(name)
    await until(pilot, sight)


async def test_a_group_is_made_fitted_as_by_the_command_and_shows_each_share(tmp_path):
    for name in ("coder", "embed"):
        create_profile(name, Profile(model=str(sample_model(tmp_path, "llama")), context=16384))
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "It fits.")
        await pilot.press("N")
        await until(pilot, "[x] coder")
        await pilot.press("down", "space", "enter")
        await answer(pilot, "Name the group", "desk")
        await until(pilot, "With the contexts that they have")
        expected = ask("fit", "desk", "--machine", machine_file("two-cards"))["members"]
        await pilot.press("enter")
        await until(pilot, lambda: load_profile("embed").gpus)
        await until(pilot, "▆ coder ▃ embed")
        bars = pilot.app.query_one(MemoryBars)

        def signs():
            return sorted("".join({*row} & {*"▆▃"}) for row in bars.render().plain.splitlines()[:2])

        await until(pilot, lambda: signs() == ["▃", "▆"])
    saved = [one.settings.env for one in load_group("desk").profiles.values()]
    assert saved == [one["env"] for one in expected]


async def test_a_groups_rows_save_at_once_and_lead_to_its_members(tmp_path):
    for name in ("coder", "embed"):
        saved_profile(tmp_path, name)
    create_group("desk", Group.of(members="coder,embed"))
    async with opened("launch") as pilot:
        await until(pilot, "all resident")
        await pilot.press("enter", "down", "down", "down", "right")
        await until(pilot, "room for all at once")
        await pilot.press("down", "enter")
        await answer(pilot, "Empty resets it", "eighty")
        await until(pilot, "not a valid setting")
        await answer(pilot, "Empty resets it", "8091")
        await until(pilot, "Port 8091")
        await pilot.press("K", "enter")
        await until(pilot, "API key set")
        await pilot.press("up", "up", "backspace")
        await until(pilot, "desk (1)")
        await pilot.press("up", "enter")
        await until(pilot, "GPU layers")
        assert pilot.app.focused is pilot.app.tabs["launch"].form
        group = read_group("desk")
        assert (group.members, group.port, group.on_demand) == (("coder",), 8091, True)
        assert (
            pilot.app.clipboard
            == group.router.settings.path(group.api_key_file).read_text().strip()
        )

        await on(pilot, "desk", "Members")
        await pilot.press("m")
        await answer(pilot, "Rename desk", "office")
        await until(pilot, "office (1)")
        await pilot.press("E", "enter")
        await until(pilot, "llama-swap --config FILE")
        await pilot.press("escape", "delete")
        await until(pilot, "Its profiles stay")
        await pilot.press("y")
        await until(pilot, lambda: not group_names())


async def test_a_broken_group_is_explained_and_can_be_mended(tmp_path):
    saved_profile(tmp_path, "zed")
    group_path("desk").parent.mkdir()
    group_path("desk").write_text('models = ["zed"]\n')
    async with opened("launch") as pilot:
        await until(pilot, "Did you mean members?")
        await pilot.press("o")
        await until(pilot, "ctrl+s saves it")
        pilot.app.focused.text = 'members = ["zed"]\n'
        await pilot.press("ctrl+s")
        await until(pilot, "desk (1)")


async def test_one_key_swaps_and_one_brings_a_members_edit_into_its_group():
    real_build()
    real_profile("large", port=real_group().port)
    launch("desk")
    async with opened("launch") as pilot:
        await on(pilot, "large", "is in use by desk")
        assert "with desk stopped" in screen_text(pilot.app)
        await pilot.press("l")
        await until(pilot, "Launch large")
        await pilot.press("escape")
        assert running_names() == {"desk": "ready"}
        await pilot.press("w")
        await until(pilot, "c shows how to use it")
        assert running_names() == {"large": "ready"}

        await on(pilot, "desk", "is in use by large")
        await pilot.press("w")
        await until(pilot, lambda: pilot.app.active == "monitor" and "desk" in running_names())
        await until(pilot, "c shows how to use it")
        await pilot.press("c")
        await until(pilot, "Anthropic-style clients")
        await pilot.press("down", "down", "enter")
        assert pilot.app.clipboard == "writer"
        await pilot.press("end", "enter", "escape")
        assert pilot.app.clipboard == ask("connect", "desk")["anthropic"]

        ask("profile", "set", "coder", "context=768")
        await on(pilot, "coder", "desk has been edited since it started")
        await pilot.press("r")
        await until(pilot, lambda: pilot.app.active == "monitor")
        assert "ctx-size = 768" in running_server("desk").launch["preset"]


async def test_a_server_started_from_a_shell_can_be_swapped_out(tmp_path):
    stored("good")
    saved_profile(tmp_path, "large", port=saved_profile(tmp_path).port)
    async with opened("launch") as pilot:
        await on(pilot, "chat", "Ready.")
        launch("chat")
        pilot.app.tabs["launch"].select("large")
        await until(pilot, "is in use by chat")
        await pilot.press("w")
        await until(pilot, lambda: running_names() == {"large": "ready"})


async def test_a_failed_swap_is_explained_with_the_old_server_back(tmp_path):
    stored("good")
    stored("bad", "out-of-memory")
    saved_profile(tmp_path, "large", build="bad", port=saved_profile(tmp_path, build="good").port)
    launch("chat")
    async with opened("launch", size=(120, 48)) as pilot:
        await on(pilot, "large", "is in use by chat")
        await pilot.press("l")
        await until(pilot, "Launch large")
        await pilot.press("enter")
        await until(pilot, "chat is running again")
    assert running_names() == {"chat": "ready"}


async def test_one_key_has_it_start_by_itself_or_no_longer(systemd, tmp_path):
    saved_profile(tmp_path)
    async with opened("launch") as pilot:
        await until(pilot, "GPU layers")
        await pilot.press("A")
        await until(pilot, "starts by itself")
        assert autostarted() == ["chat"]
        await pilot.press("A")
        await until(pilot, "no longer start")
        assert autostarted() == []
