import pytest

from llamakiln.builder.choices import Choices
from llamakiln.builder.remembering import last_choices, remember_choices
from llamakiln.detached.tasks import tasks
from llamakiln.findings import Cancelled
from llamakiln.store.adopt import adopt
from llamakiln.store.builds import build_names, get_build
from llamakiln.toolbox.preferences import save_preferences
from support import miniature
from support.building import is_in_its_long_step, processes_in
from support.lab import program
from support.machines import MACHINES, described_machine
from support.tui import go_to_row, opened, screen_text, type_in, until


@pytest.fixture
def tree(tmp_path):
    folder = miniature.source_tree(tmp_path / "[b]tree")
    save_preferences(source=str(folder))
    return folder


@pytest.mark.parametrize("name", sorted(path.stem for path in MACHINES.glob("*.json")))
async def test_every_machine_can_be_shown_and_every_row_opened(name):
    async with opened("machine", described_machine(name)) as pilot:
        await pilot.press("2")
        await until(pilot, "Will it run?")
        for row in ("toolkit", "compiler", "architectures"):
            await go_to_row(pilot, row)
            await pilot.press("enter")
            assert len(pilot.app.screen_stack) == 2
            await pilot.press("escape")


async def test_arrows_change_the_toolkit_and_the_verdict_follows():
    async with opened("compile", described_machine("two-cards"), size=(160, 50)) as pilot:
        await go_to_row(pilot, "toolkit")
        await pilot.press("left")
        await until(pilot, "CUDA 12.0 cannot target sm_120a")
        await pilot.press("backspace")
        await until(pilot, "-DCMAKE_CUDA_COMPILER=/usr/local/cuda-13.3/bin/nvcc")


async def test_ticking_an_architecture_changes_the_list():
    async with opened("compile", described_machine("two-cards")) as pilot:
        await go_to_row(pilot, "architectures")
        await pilot.press("enter", "down", "space")
        await until(pilot, "[ ] 120a RTX 5060 Ti")
        await pilot.press("enter")
        await until(pilot, "Archs • 86-real")


async def test_a_patch_shows_its_state_and_its_diff_before_anything_compiles(tree):
    async with opened("compile", size=(160, 50)) as pilot:
        await go_to_row(pilot, "patches")
        await pilot.press("enter", "space", "enter")
        await until(pilot, "disable-pdl: applies.")
        await pilot.press("d")
        await until(pilot, "+// # define GGML_CUDA_USE_PDL")


async def test_bad_input_stays_in_its_box_with_the_reason(tree):
    async with opened("compile") as pilot:
        await go_to_row(pilot, "options")
        await pilot.press("enter", "a")
        await type_in(pilot, "[/]")
        await until(pilot, "'[/]' is not a CMake option.")


async def test_one_key_builds_and_the_log_can_be_searched(tree):
    async with opened("compile") as pilot:
        await go_to_row(pilot, "name")
        await pilot.press("enter")
        await type_in(pilot, "mine")
        await pilot.press("b")
        await until(pilot, "Built mine")
        await pilot.press("slash")
        await type_in(pilot, "compiler identification")
        await until(pilot, "The C compiler identification")
    assert get_build().name == "mine"


async def test_an_adopted_builds_compiler_is_known_by_any_of_its_names(tree, tmp_path):
    link = tmp_path / "c++"
    link.symlink_to(program("g++"))
    adopt(miniature.build_by_hand(tree, tmp_path / "build", f"-DCMAKE_CXX_COMPILER={link}"), "old")
    async with opened("builds") as pilot:
        await until(pilot, "● old")
        await pilot.press("b")
        await until(pilot, "a branch or a commit")
        assert pilot.app.tabs["compile"].recipe.choices.host_compiler
        assert pilot.app.tabs["compile"].recipe.plan.ok


async def test_reading_the_source_is_dropped_without_a_question(tree, monkeypatch):
    readings = []

    def read_until_cancelled(*_, cancel, **__):
        readings.append(cancel)
        cancel.wait()
        raise Cancelled

    monkeypatch.setattr("llamakiln.tui.compile.tab.dry_run", read_until_cancelled)
    async with opened("compile", described_machine("two-cards")) as pilot:
        for count, ref in enumerate(("b1", "b2"), 1):
            await go_to_row(pilot, "ref")
            await pilot.press("enter")
            await type_in(pilot, ref)
            await until(pilot, lambda count=count: len(readings) == count)
        assert [cancel.is_set() for cancel in readings] == [True, False]
        await pilot.press("q")
        await until(pilot, lambda: pilot.app.return_code == 0)
    assert readings[1].is_set()


async def test_a_failure_opens_on_its_finding_which_stays_whole_on_the_tab(tree):
    miniature.plant(tree, "no-compile")
    async with opened("compile") as pilot:
        await pilot.press("b")
        await until(pilot, "What went wrong")
        error = pilot.app.screen.failure.finding.evidence.splitlines()[0]
        assert "ggml.c" in error
        await pilot.press("escape")
        await until(pilot, "e Explain")
        assert "".join(error.split()) in "".join(screen_text(pilot.app).split())


async def test_stopping_a_build_leaves_nothing_running(tree, home):
    miniature.plant(tree, "slow-compile")
    async with opened("compile") as pilot:
        await pilot.press("b")
        await until(pilot, lambda: is_in_its_long_step(home))
        await pilot.press("x", "y")
        await until(pilot, "Cancelled")
    assert (build_names(), processes_in(home), tasks()) == ([], [], [])


async def test_the_recipe_is_there_again_after_a_restart(tree):
    async with opened("compile") as pilot:
        await go_to_row(pilot, "patches")
        await pilot.press("enter", "space", "enter")
        await until(pilot, "Patches • disable-pdl")
        await pilot.press("q")
        await until(pilot, lambda: pilot.app.return_code == 0)
    async with opened("compile") as pilot:
        await until(pilot, "Patches • disable-pdl")
        await pilot.press("ctrl+z", "y")
        await until(pilot, "Patches none")
    assert last_choices() == Choices()


async def test_a_machine_file_leaves_the_remembered_recipe_alone():
    remember_choices(Choices(architectures="75"))
    async with opened("compile", described_machine("two-cards")) as pilot:
        await go_to_row(pilot, "toolkit")
        await pilot.press("left")
        await until(pilot, "cannot target")
    assert last_choices() == Choices(architectures="75")


async def test_a_remembered_compiler_that_has_gone_is_named(tree):
    remember_choices(Choices(host_compiler="/gone/g++"))
    async with opened("machine") as pilot:
        await pilot.press("2")
        await until(pilot, "There is no GCC or Clang at /gone/g++.")


async def test_a_ref_is_picked_from_the_sources_tags(tmp_path):
    miniature.history(tmp_path / "llama.cpp", ["none"] * 3)
    save_preferences(source=str(tmp_path / "llama.cpp"))
    async with opened("compile") as pilot:
        await go_to_row(pilot, "ref")
        await pilot.press("enter")
        await until(pilot, "Change 3")
        await pilot.press(*"change", "down", "down", "enter")
        await until(pilot, "Ref • b2")


async def test_programs_and_options_are_ticked():
    async with opened("compile", described_machine("two-cards")) as pilot:
        await go_to_row(pilot, "programs")
        await pilot.press("enter", "j", "space", "enter", "j", "enter", "j", "j", "space", "enter")
        await until(pilot, "GGML_RPC=ON")
        choices = pilot.app.tabs["compile"].recipe.choices
    assert (choices.programs, choices.options) == (("llama-bench",), {"GGML_RPC": "ON"})


async def test_a_refused_recipe_is_mended_by_its_key():
    async with opened("compile", described_machine("two-cards")) as pilot:
        await go_to_row(pilot, "toolkit")
        await pilot.press("left")
        await until(pilot, "f CUDA 13.3 and GCC 13.3")
        await pilot.press("f")
        await until(pilot, lambda: pilot.app.tabs["compile"].recipe.plan.ok)
        await go_to_row(pilot, "architectures")
        await pilot.press("enter", "down", "space", "enter")
        await until(pilot, "would not run")
        await pilot.press("f")
        await until(pilot, "[x] 120a")
        await pilot.press("enter")
        await until(pilot, lambda: pilot.app.tabs["compile"].recipe.plan.ok)
