"""An action gives the same result from the app as from the command line."""

import pytest
from textual import events

from llamakiln.machine.detect import detect_gpus
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile, profile_names
from llamakiln.profiles.secrets import key_path
from llamakiln.server import servers
from llamakiln.server.launch import spare_port
from llamakiln.store import builds
from llamakiln.store.adopt import adopt
from support.builds import stored, tiny_model
from support.cli import ask, call
from support.lab import model_file, ready_server
from support.machines import described_machine, machine_file
from support.models import sample_model, without_usual_folders, write_model, write_projector
from support.tui import opened, type_in, until

TWO_CARDS = described_machine("two-cards")


@pytest.fixture
def twins(tmp_path):
    """The app opens on the first, and the commands take the second."""
    model = str(sample_model(tmp_path, "llama"))
    profile = Profile(
        model=model, context=65536, parallel=1, cache_type_k="q8_0", cache_type_v="q8_0"
    )
    for name in ("app", "cli"):
        create_profile(name, profile)
    return profile


async def save_context(pilot, text):
    form = pilot.app.tabs["launch"].form
    await until(pilot, lambda: any(row.key == "context" for row in form.rows))
    form.focus()
    form.highlighted = [row.key for row in form.rows].index("context")
    await pilot.pause()
    await pilot.press("enter")
    await until(pilot, "Type a number")
    await pilot.press("home", "enter")
    await until(pilot, "Empty resets it")
    await type_in(pilot, text)
    await until(pilot, lambda: pilot.app.tabs["launch"].profiles.unsaved)
    await pilot.press("s")
    await until(pilot, lambda: load_profile("app").context == int(text))


async def test_a_save_keeps_what_a_command_changed_while_the_app_was_open(twins):
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "Memory (")
        call("profile", "key", "app")
        call("profile", "set", "app", "threads=3")
        key = key_path("app").read_text()
        await save_context(pilot, "4096")
    saved = load_profile("app")
    assert (saved.threads, saved.settings.path(saved.api_key_file).read_text()) == (3, key)


async def test_setting_a_value(twins):
    call("profile", "set", "cli", "context=4096")
    async with opened("launch", TWO_CARDS) as pilot:
        await save_context(pilot, "4096")
    assert load_profile("app") == load_profile("cli")


async def test_fitting(twins):
    keep = ("--keep", "context", "--keep", "cache_type")
    call("fit", "cli", "--refit", *keep, "--save", "--machine", machine_file("two-cards"))
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "Memory (")
        await pilot.press("f", "enter")
        await until(pilot, lambda: pilot.app.tabs["launch"].profiles.unsaved)
        await pilot.press("s")
        await until(pilot, lambda: load_profile("app") != twins)
    assert load_profile("app") == load_profile("cli")
    assert load_profile("app").cache_type_k == "q8_0"


async def test_a_new_profile_takes_its_projector(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    model = tmp_path / "models/seeing.gguf"
    write_model(model)
    write_projector(tmp_path / "models/mmproj-seeing.gguf")
    without_usual_folders(monkeypatch, tmp_path)
    async with opened("launch") as pilot:
        for sight, key in (
            ("n Make one for a model", "n"),
            ("seeing", "enter"),
            ("Fitted to this machine", "enter"),
            ("Name the profile", "enter"),
        ):
            await until(pilot, sight)
            await pilot.press(key)
        await until(pilot, profile_names)
    made = load_profile(profile_names()[0])
    call("profile", "new", "cli", "--model", model, "--fit")
    assert made.replace(port=8080) == load_profile("cli").replace(port=8080)
    assert made.mmproj.endswith("mmproj-seeing.gguf")


async def test_a_running_profile_is_not_removed():
    adopt(ready_server())
    create_profile("app", Profile(model=str(model_file()), context=512, port=spare_port()))
    call("run", "app", "--detach")
    refusal = ask("profile", "remove", "app", status=1)["findings"][0]
    assert refusal["cause"] == "profile-running"
    async with opened("launch", size=(160, 50)) as pilot:
        await until(pilot, "Running at")
        await pilot.press("delete")
        await until(pilot, refusal["message"])
    assert profile_names() == ["app"]
    servers.stop_named("app")


async def test_two_keys_that_arrive_together_close_one_dialog(twins):
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "Memory (")
        await pilot.press("space")
        await until(pilot, lambda: len(pilot.app.screen_stack) == 2)
        menu = pilot.app.screen
        for _ in range(2):
            menu.post_message(events.Key("c", "c"))
        await until(pilot, lambda: menu not in pilot.app.screen_stack)
        await pilot.pause()
        assert pilot.app.is_running


async def walk(pilot, *steps):
    for sight, keys in steps:
        await until(pilot, sight)
        await pilot.press(*keys.split())


async def test_duplicating_exporting_and_removing(twins):
    call("profile", "duplicate", "app", "copy")
    script = call("profile", "export", "app").stdout
    async with opened("launch", TWO_CARDS) as pilot:
        await walk(pilot, ("Memory (", "e enter"), ("#!/", "c escape d"), ("app-2", "enter"))
        await until(pilot, "─ app-2 ─")
        assert pilot.app.clipboard.strip() == script.strip()
        assert load_profile("app-2") == load_profile("copy")
        await walk(pilot, ("─ app-2 ─", "delete"), ("Remove the profile app-2", "y"))
        await until(pilot, lambda: "app-2" not in profile_names())
    call("profile", "remove", "copy")
    assert profile_names() == ["app", "cli"]


async def test_importing(tmp_path):
    script = tmp_path / "start.sh"
    script.write_text("llama-server -m /a.gguf -ot x=CUDA0 --n-cpu-moe 9 -c 4096 --port 8091\n")
    async with opened("launch", TWO_CARDS) as pilot:
        await walk(pilot, ("No profiles yet", "i down enter"))
        await type_in(pilot, script)
        await until(pilot, "Name the profile")
        await type_in(pilot, "app")
        await until(pilot, "─ app ─")
    call("profile", "import", script, "--name", "cli")
    assert load_profile("app") == load_profile("cli")


async def test_using_rolling_back_and_pruning_builds(tmp_path, monkeypatch):
    def state():
        return builds.build_names(), builds.current_name()

    for name in "abcd":
        stored(name)
    for words in ("use b", "rollback", "prune --yes"):
        call("builds", *words.split())
    by_command = state()
    monkeypatch.setenv("LLAMAKILN_HOME", str(tmp_path))
    for name in "abcd":
        stored(name)
    assert state() != by_command
    async with opened("builds", detect_gpus()) as pilot:
        await walk(pilot, ("● a", "up u"), ("● b", "b"), ("● a", "p"), ("nothing uses?", "y"))
        await until(pilot, f"{len(by_command[0])} builds")
    assert state() == by_command


async def test_a_failed_verification_names_the_same_cause(tmp_path):
    stored("b", "crash")
    create_profile("chat", Profile(model=str(tiny_model(tmp_path))))
    finding = ask("verify", "b", "--profile", "chat", status=1)["findings"][0]
    async with opened("builds", detect_gpus(), size=(200, 50)) as pilot:
        await walk(pilot, ("● b", "v"), ("The profile chat", "enter"))
        await until(pilot, finding["message"], 60)
