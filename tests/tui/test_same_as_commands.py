"""An action gives the same result from the app as from the command line."""

import shutil

import pytest
from textual import events

from llamakiln.launch.run import launch
from llamakiln.machine.detect import detect_gpus
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile, profile_names
from llamakiln.profiles.secrets import key_path
from llamakiln.server import servers
from llamakiln.server.history import get_server
from llamakiln.server.launch import spare_port
from llamakiln.store import builds
from llamakiln.store.adopt import adopt
from llamakiln.store.results import results_of
from llamakiln.toolbox.preferences import save_preferences
from llamakiln.tui.failure import FailureScreen
from support import miniature
from support.building import build
from support.builds import WITH_BLACKWELL, stored, tiny_model
from support.cli import ask, call
from support.failing import saved_profile, serve_requests
from support.lab import model_file, ready_server
from support.machines import described_machine, machine_file
from support.models import sample_model, without_usual_folders, write_model, write_projector
from support.tui import answer, fill, opened, shows, type_in, until
from support.upstream import CUDA, quick_request, upstream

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


def move_to_a_second_home(home, monkeypatch):
    """It keeps the first one's settings, whose default source is on this machine."""
    (home / "second/config").mkdir(parents=True)
    shutil.copy(home / "config/settings.toml", home / "second/config")
    monkeypatch.setenv("LLAMAKILN_HOME", str(home / "second"))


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
        await walk(pilot, ("Memory (", "F"), ("Best for", "enter"))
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
        await walk(pilot, ("Memory (", "E enter"), ("#!/", "c escape D"), ("app-2", "enter"))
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


async def test_using_rolling_back_and_pruning_builds(home, monkeypatch):
    def state():
        return builds.build_names(), builds.current_name()

    for name in "abcd":
        stored(name)
    for words in ("use b", "rollback", "prune --yes"):
        call("builds", *words.split())
    by_command = state()
    move_to_a_second_home(home, monkeypatch)
    for name in "abcd":
        stored(name)
    assert state() != by_command
    async with opened("builds", detect_gpus()) as pilot:
        await walk(
            pilot,
            ("● a", "up u"),
            ("● b", "R"),
            ("Roll back from b to a?", "y"),
            ("● a", "P"),
            ("nothing uses?", "y"),
        )
        await until(pilot, f"{len(by_command[0])} builds")
    assert state() == by_command


async def test_a_failed_verification_names_the_same_cause(tmp_path):
    stored("b", "crash")
    create_profile("chat", Profile(model=str(tiny_model(tmp_path))))
    finding = ask("verify", "b", "--profile", "chat", status=1)["findings"][0]
    async with opened("builds", detect_gpus(), size=(200, 50)) as pilot:
        await walk(pilot, ("● b", "v"), ("The profile chat", "enter"))
        await until(pilot, finding["message"], 60)


async def test_a_key_is_stored_alike(twins):
    call("profile", "key", "cli", "--stdin", stdin=b"hush-1234\n")
    async with opened("launch", TWO_CARDS) as pilot:
        await walk(pilot, ("Memory (", "K"), ("Type a key", "down enter"))
        await until(pilot, lambda: not shows(pilot.app, "Type a key"))
        await type_in(pilot, "hush-1234")
        await until(pilot, lambda: load_profile("app").api_key_file)
    app, cli = (key_path(name) for name in ("app", "cli"))
    assert (app.read_text(), app.stat().st_mode) == (cli.read_text(), cli.stat().st_mode)
    assert load_profile("app") == load_profile("cli").replace(api_key_file=str(app))


async def test_launching_and_stopping(tmp_path):
    stored("b")
    saved_profile(tmp_path, args="--no-mmap")
    call("run", "chat", "--detach")
    call("stop", "chat")
    by_command = get_server("chat")
    async with opened("launch") as pilot:
        await walk(pilot, ("Press l to launch it", "l"))
        await until(pilot, lambda: pilot.app.active == "monitor")
        await pilot.press("4")
        await walk(pilot, ("Running at", "x"), ("Stop chat?", "y"))
        await until(pilot, "Press l to launch it")
    by_app = get_server("chat")
    assert by_app.run.started > by_command.run.started
    assert (by_app.launch, by_app.run.ending) == (by_command.launch, by_command.run.ending)


async def test_a_running_profile_is_fitted_into_its_own_memory(tmp_path, nvml):
    driver = nvml("two-cards")
    stored("b", backend=WITH_BLACKWELL)
    saved_profile(tmp_path, model=sample_model(tmp_path, "llama"), context=8192, parallel=1)
    refit = ("fit", "chat", "--refit", "--keep", "context")
    idle = ask(*refit)
    server = launch("chat", force=True).server
    for index, card in enumerate(driver.cards):
        driver.set(index, processes={server.pid: card.free_mib}, free_mib=0)
    assert ask(*refit)["argv"] == idle["argv"]
    async with opened("launch", size=(160, 50)) as pilot:
        await walk(pilot, ("Running at", "F"), ("Best for", "enter"), ("edited: s saves", "s"))
        await until(pilot, lambda: not pilot.app.tabs["launch"].profiles.unsaved)
    assert list(load_profile("chat").settings.argv) == idle["argv"]


async def test_building(tmp_path):
    save_preferences(source=str(miniature.source_tree(tmp_path / "tree")))
    call("build", "--name", "cli")
    async with opened("compile") as pilot:
        await walk(pilot, ("Will it run?", "b"))
        await until(pilot, lambda: len(builds.build_names()) == 2)
    app, cli = (build.manifest for build in builds.list_builds()[0])
    assert (app.recipe, app.cmake_values) == (cli.recipe, cli.cmake_values)


async def test_adopting_marking_moving_and_removing_a_build(tmp_path, home, monkeypatch):
    def state():
        found = ask("builds", "show", "copy")
        marks = [(one.name, one.status, one.note) for one in results_of(builds.get_build("copy"))]
        return builds.build_names(), found["files"], sorted(marks)

    server, other = miniature.ready_server(tmp_path / "mine"), machine_file("gb10")
    call("builds", "adopt", server, "--name", "mine")
    call("builds", "export", "mine", tmp_path / "cli.tar.gz")
    call("builds", "remove", "mine", "--force", "--yes")
    call("builds", "import", tmp_path / "cli.tar.gz", "--name", "copy")
    call("builds", "mark", "copy", "excluded", "--machine", other, "--note", "aarch64")
    by_command = state()
    move_to_a_second_home(home, monkeypatch)
    async with opened("builds", detect_gpus()) as pilot:
        await walk(pilot, ("No builds yet", "a"))
        await answer(pilot, "Yours is copied", server)
        await answer(pilot, "Name this build", "mine")
        await walk(pilot, ("● mine", "E"))
        await answer(pilot, "Export mine to", tmp_path / "app.tar.gz")
        await walk(pilot, ("Wrote", "delete"), ("Remove mine", "y"), ("No builds yet", "i"))
        await answer(pilot, "An archive", tmp_path / "app.tar.gz")
        await answer(pilot, "Name this build", "copy")
        await walk(pilot, ("· planned", "M"))
        await answer(pilot, "which machine?", other)
        await walk(pilot, ("Excluded", "down enter"))
        await answer(pilot, "Why?", "aarch64")
        await until(pilot, "gb10 (GB10): excluded")
    assert state() == by_command


async def test_the_fixes_after_a_failed_verification(tmp_path):
    stored("sound")
    saved_profile(tmp_path)
    serve_requests("chat", 2)
    stored("broken", "crash")
    call("builds", "use", "broken")
    fixes = ask("verify", "broken", "--profile", "chat", status=1)["fixes"]
    async with opened("builds", detect_gpus(), size=(200, 50)) as pilot:
        await walk(pilot, ("● broken", "v"), ("The profile chat", "enter"))
        await until(pilot, lambda: isinstance(pilot.app.screen, FailureScreen))
        offered = pilot.app.screen.failure.fixes
    assert [fix.text for fix in offered] == [fix["title"] for fix in fixes] != []


async def test_upgrading_and_bisecting(tmp_path, home, monkeypatch):
    def prepare():
        build(tmp_path / "llama.cpp", "stable", ref="b1", cpu=True)
        saved_profile(tmp_path)

    def outcomes():
        upgrade = ask("upgrade", "--last", status=1)
        tried = [(one["old"]["verdict"], one["new"]["verdict"]) for one in upgrade["hearings"]]
        steps = [(one["commit"], one["verdict"]) for one in ask("bisect", "--last")["steps"]]
        return upgrade["verdict"], upgrade["new"], tried, steps, builds.current_name()

    upstream(tmp_path / "llama.cpp", (CUDA, "crash"))
    request = quick_request(tmp_path)
    prepare()
    call("upgrade", "--request", request, status=1)
    call("bisect", "--good", "stable", "--bad", "b2-cpu", "-p", "chat", "--request", request)
    by_command = outcomes()
    move_to_a_second_home(home, monkeypatch)
    prepare()
    async with opened("builds") as pilot:
        await walk(pilot, ("stable", "U"), ("See what is new", ""))
        fill(pilot, "a file with yours", request)
        await pilot.press("enter")
        await walk(pilot, ("b2 CUDA Change", "enter"), ("b2-cpu is refused", "enter"))
        await until(pilot, "The first bad commit is")
    assert outcomes() == by_command


async def test_comparing_and_tuning(tmp_path, home, monkeypatch):
    def prepare():
        stored("sound")
        stored("broken", "crash")
        saved_profile(tmp_path, port=port)

    def outcomes():
        cells = ask("compare", "--matrix")["cells"]
        tried = {one["build"]: (one["result"]["verdict"], one["result"]["trials"]) for one in cells}
        tuning = ask("tune", "--last")
        return tried, tuning["goal"], [one["name"] for one in tuning["finalists"]]

    request, port = quick_request(tmp_path), spare_port()
    prepare()
    call("compare", "sound", "broken", "--request", request)
    call("tune", "chat", "--budget", "0.1s")
    by_command = outcomes()
    move_to_a_second_home(home, monkeypatch)
    prepare()
    async with opened("builds") as pilot:
        await walk(pilot, ("● sound", "C"), ("[x] broken", ""))
        fill(pilot, "a file with yours", request)
        await pilot.press("enter")
        await until(pilot, lambda: not pilot.app.jobs and shows(pilot.app, "✓ passed"))
        await pilot.press("escape", "4")
        await walk(pilot, ("Memory (", "T"))
        await answer(pilot, "Tune chat", "0.1s")
        await until(pilot, "Nothing that was tried is clearly faster")
    assert outcomes() == by_command
