from llamakiln.advice.builds import advise_build
from llamakiln.advice.servers import advise_server
from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.findings import BadInput, Fix, Refused
from llamakiln.findings.catalogue import causes
from llamakiln.launch.run import launch
from llamakiln.machine.detect import detect
from llamakiln.profiles.saved import load_profile
from llamakiln.store.builds import build_names, get_build
from llamakiln.store.manifest import Source
from llamakiln.tui.failure import FailureScreen
from llamakiln.tui.log import LogView
from support import miniature
from support.builds import stored
from support.failing import build_for, logged_failure, saved_profile
from support.machines import described_machine
from support.tui import opened, shows, type_in, until

TWO_CARDS = described_machine("two-cards")
FILLER = "load_tensors: [/] loading\n"


def advised(folder, cause):
    log = FILLER * 30_000 + causes()[cause].sample + "\n" + FILLER * 20_000 + "Aborted"
    return advise_server("chat", TWO_CARDS, logged_failure(folder, log))


async def test_it_opens_on_the_finding_and_one_key_shows_the_fix(tmp_path):
    before = saved_profile(tmp_path).port
    async with opened(machine=TWO_CARDS) as pilot:
        pilot.app.report(advised(tmp_path, "port-in-use"))
        await until(pilot, "The server cannot listen on port 8080.")
        log = pilot.app.screen.query_one(LogView)
        await until(pilot, lambda: log.marked == 30_001)
        assert "couldn't bind" in log.lines[log.marked - log.first_number]
        await pilot.press("right_square_bracket", "right_square_bracket")
        await until(pilot, lambda: log.marked == 50_002)
        await pilot.press("f")
        await until(pilot, f"port: {before} →")
        await pilot.press("n")
        assert load_profile("chat").port == before
        await pilot.press("f", "y")
        await until(pilot, "Saved chat.")
        assert load_profile("chat").port > before
        assert not isinstance(pilot.app.screen, FailureScreen)


async def test_several_fixes_are_shown_with_their_changes(tmp_path):
    build_for(tmp_path, "ada", TWO_CARDS, "86;89")
    saved_profile(tmp_path)
    async with opened(machine=TWO_CARDS) as pilot:
        pilot.app.report(advised(tmp_path, "ptx-too-new"))
        await until(pilot, "f Rebuild for 86-real;120a-real")
        await pilot.press("f")
        await until(pilot, "architectures: 86;89 → 86-real;120a-real")
        await pilot.press("down", "enter")
        await until(pilot, "Saved chat.")
    assert load_profile("chat").env == {"GGML_CUDA_PDL": "0"}


async def test_another_recipe_is_built_with_the_same_key(tmp_path):
    machine, source = detect(), Source(location=str(miniature.source_tree(tmp_path / "source")))
    recipe = plan(machine, Choices(cpu=True, source=source)).recipe
    killed = logged_failure(tmp_path, causes()["build-out-of-memory"].sample)
    async with opened() as pilot:
        pilot.app.report(advise_build(killed, recipe, machine, jobs=2))
        await until(pilot, "f Build with 1 job instead of 2")
        await pilot.press("f", "y")
        await until(pilot, build_names)
    assert " -j 1 " in get_build().log.read_text()


async def test_any_log_can_be_explained_and_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    log = tmp_path / "their [b]log.txt"
    log.write_text(causes()["gpu-lost"].sample, encoding="utf-16")
    async with opened(machine=TWO_CARDS) as pilot:
        await pilot.press("f2")
        await until(pilot, "Explain a log file")
        await type_in(pilot, log)
        await until(pilot, "A card has dropped off the bus.")
        await pilot.press("f3")
        await until(pilot, "### What happened")
        assert "GPU has fallen off the bus" in pilot.app.screen.text


async def test_a_report_can_be_written_from_any_tab(tmp_path):
    saved_profile(tmp_path)
    async with opened(machine=TWO_CARDS) as pilot:
        await pilot.press("f3")
        await until(pilot, "Whatever failed last")
        await pilot.press("down", "enter")
        await until(pilot, "No failure was recorded.")


async def test_a_plain_refusal_offers_no_keys_that_do_nothing():
    async with opened(machine=TWO_CARDS) as pilot:
        pilot.app.report(BadInput("name-invalid", "[/] is no name.", "Choose another."))
        await until(pilot, "[/] is no name.")
        assert not any(shows(pilot.app, key) for key in ("f Fix", "j Jump", "r Report"))


async def test_a_fix_fills_in_the_form_that_it_opens(tmp_path):
    for name in ("a", "chat"):
        saved_profile(tmp_path, name)
    async with opened(machine=TWO_CARDS) as pilot:
        for fix, sight in (
            (Fix.by("build", "Name them.", arch="86-real", target="FILE"), "Archs • 86-real"),
            (Fix.by("edit-profile", "Offload.", "chat", gpu_layers=7), "edited: s saves"),
        ):
            pilot.app.report(BadInput("option-invalid", "It went wrong.", fix))
            await until(pilot, "It went wrong.")
            await pilot.press("f")
            await until(pilot, sight)
        assert pilot.app.tabs["launch"].profiles.edits("chat") == {"gpu_layers": 7}
    assert load_profile("chat").gpu_layers is None


async def test_a_rebuild_asks_before_it_drops_an_edited_recipe(tmp_path):
    machine, source = detect(), Source(location=str(miniature.source_tree(tmp_path / "source")))
    recipe = plan(machine, Choices(cpu=True, source=source)).recipe
    killed = logged_failure(tmp_path, causes()["build-out-of-memory"].sample)
    async with opened("compile") as pilot:
        tab = pilot.app.tabs["compile"]
        tab.show_recipe(tab.recipe.changed(options={"MINE": "ON"}))
        pilot.app.report(advise_build(killed, recipe, machine, jobs=2))
        await until(pilot, "f Build with 1 job instead of 2")
        await pilot.press("f", "y")
        await until(pilot, "Drop your edits to the recipe")
        await pilot.press("n")
        await until(pilot, "MINE=ON")
    assert build_names() == []


async def test_a_fix_opens_the_monitor_on_its_own_server(tmp_path):
    stored("b")
    for name in ("older", "newer"):
        saved_profile(tmp_path, name)
        launch(name)
    async with opened(size=(160, 48)) as pilot:
        fix = Fix.by("read-log", "Read its log.", "older")
        pilot.app.report(BadInput("server-failed", "It went wrong.", fix))
        await until(pilot, "It went wrong.")
        await pilot.press("f")
        await until(pilot, "─ Log ─")
        assert pilot.app.tabs["monitor"].session.endpoint.profile == "older"


async def test_a_command_that_only_the_user_can_run_is_copied_whole():
    command = "sudo apt install " + " ".join(f"package-{number}" for number in range(20))
    failure = Refused(
        "dependency-missing", "It is missing.", Fix(text="Install it.", command=command)
    )
    async with opened(machine=described_machine("no-gpu")) as pilot:
        pilot.app.report(failure)
        await until(pilot, "(f copies it)")
        await pilot.press("f")
        await until(pilot, lambda: pilot.app.clipboard == command)
