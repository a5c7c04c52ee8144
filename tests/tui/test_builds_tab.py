import pytest

from llamakiln.housekeeping.removing import running_users
from llamakiln.profiles.profile import Profile
from llamakiln.store import builds, results
from llamakiln.store.builds import use_build
from support import miniature
from support.builds import UNEVEN, WITH_BLACKWELL, WITHOUT_BLACKWELL, stored, tiny_model
from support.failing import saved_profile, serve_requests
from support.launches import save_profile
from support.machines import described_machine, machine_file
from support.tui import answer, opened, shows, until


@pytest.fixture
def here():
    from llamakiln.machine.detect import detect_gpus

    return detect_gpus()


async def test_from_empty_by_adopting_exporting_and_importing(tmp_path, here):
    server = miniature.ready_server(tmp_path / "[mine]")
    async with opened("builds", here) as pilot:
        await until(pilot, "No builds yet")
        await pilot.press("a")
        await answer(pilot, "Adopt a llama-server", tmp_path / "nothing")
        await answer(pilot, "There is nothing at", server)
        await answer(pilot, "Name this build", "mine")
        await until(pilot, "● mine")

        await pilot.press("E")
        await answer(pilot, "Export mine to", tmp_path)
        await until(pilot, "Wrote")
        await pilot.press("i")
        await answer(pilot, "Import a build", tmp_path / "mine.tar.gz")
        await until(pilot, "mine-2")
        await pilot.press("enter")
        await until(pilot, "· planned")
        assert shows(pilot.app, "✓ Checksums match")


async def test_use_roll_back_remove_and_prune(here):
    for name in "abcd":
        stored(name)
    save_profile("chat", Profile(model="m.gguf", build="b"))
    async with opened("builds", here) as pilot:
        await until(pilot, "● a")
        await pilot.press("up", "u")
        await until(pilot, "● b")
        await pilot.press("enter")
        await until(pilot, "Roll back to the build used before")
        await pilot.press("R")
        await until(pilot, "Roll back from")
        await pilot.press("y")
        await until(pilot, "● a")

        await pilot.press("up", "delete")
        await until(pilot, "It is used by the profile chat.")
        await pilot.press("n")
        await until(pilot, lambda: not shows(pilot.app, "Remove b"))
        await pilot.press("P")
        await until(pilot, "Remove 1 build that nothing uses?")
        await pilot.press("y")
        await until(pilot, "3 builds")
        await pilot.press("delete")
        await until(pilot, "Remove b")
        await pilot.press("y")
        await until(pilot, "2 builds")
    assert builds.build_names() == ["a", "d"]


async def test_a_build_is_found_by_a_part_of_its_name():
    for name in ("first", "second", "third"):
        stored(name)
    async with opened("builds", described_machine("no-gpu"), size=(110, 34)) as pilot:
        await until(pilot, "● first")
        await pilot.press("slash", "E", "c", "enter")
        await until(pilot, "─ second ─")


async def test_inspection_differences_log_and_status_from_a_file():
    old = stored("old", backend=WITHOUT_BLACKWELL)
    old.log.write_text("[/] Linking [Q4_K_M]\n")
    stored("new", backend=WITH_BLACKWELL)
    async with opened("builds", described_machine("two-cards")) as pilot:
        await until(pilot, "✗ fails on GPU 0")
        await pilot.press("I")
        await until(pilot, "libggml-cuda.so 1 sm_86 sm_89 compute_89")
        await pilot.press("escape", "W")
        await answer(pilot, "a wheel", UNEVEN)
        await until(pilot, "partial, 1 of 2 containers")
        await pilot.press("escape", "d", "enter")
        await until(pilot, "Emitted sm_86 sm_89 compute_89 sm_86 sm_120a")
        await pilot.press("escape", "o")
        await until(pilot, "[/] Linking [Q4_K_M]")

        await pilot.press("escape", "M")
        await answer(pilot, "which machine?", machine_file("gb10"))
        await until(pilot, "Excluded")
        await pilot.press("down", "enter")
        await answer(pilot, "Why?", "[/] aarch64")
        await until(pilot, lambda: results.results_of(old))
        await until(pilot, "gb10 (GB10): excluded")


@pytest.mark.parametrize(("fault", "outcome"), [("none", "✓ tested"), ("crash", "illegal memory")])
async def test_verify_with_a_profile(tmp_path, here, fault, outcome):
    stored("b", fault)
    save_profile("chat", Profile(model=str(tiny_model(tmp_path))))
    async with opened("builds", here) as pilot:
        await until(pilot, "Press v")
        await pilot.press("v")
        await until(pilot, "The profile chat")
        await pilot.press("enter")
        await until(pilot, outcome)


async def test_a_verification_can_be_cancelled(tmp_path, here):
    build = stored("b", "never-ready")
    save_profile("chat", Profile(model=str(tiny_model(tmp_path))))
    async with opened("builds", here) as pilot:
        await until(pilot, "Press v")
        await pilot.press("v")
        await until(pilot, "The profile chat")
        await pilot.press("enter")
        await until(pilot, "The model loads trying…")
        await pilot.press("x")
        await until(pilot, "Cancelled")
    assert (results.results_of(build), running_users()) == ((), {})


async def test_a_build_shows_what_its_profiles_did_on_it_and_on_others(tmp_path):
    stored("quick"), stored("slow", "slow"), saved_profile(tmp_path)
    for name in ("slow", "quick"):
        use_build(name)
        serve_requests("chat", 2)
    async with opened("builds", size=(160, 48)) as pilot:
        await until(pilot, "chat ▸ quick 200 ▆▆▆▆▆▆▆▆▆▆▆▆ 10,000 2 requests")
        assert shows(pilot.app, "chat slow 50.0 ▆▆▆ ")
        assert not shows(pilot.app, "Not verified")
