from llamakiln.store import builds
from support.machines import described_machine
from support.tailoring import built, model_in, profile_in, tailorable
from support.tui import opened, shows, until


async def test_the_row_gives_both_times_and_its_dialog_tailors(tmp_path):
    profile_in(tmp_path, "chat", "Q4_K")
    async with opened("compile", described_machine("two-cards")) as pilot:
        await until(pilot, "min (tailored ")
        recipe = pilot.app.query_one("RecipeList")
        recipe.highlighted = recipe.get_option_index("kernels")
        await pilot.press("enter")
        await until(pilot, "[ ] chat")
        assert shows(pilot.app, "not yet been run on a card")
        await pilot.press("space", "enter")
        await until(pilot, "min (all ")
        assert "Q4_K matrices" in recipe.recipe.plan.recipe.tailoring.kernels
        await pilot.press("backspace")
        await until(pilot, "min (tailored ")


async def test_one_key_adds_what_a_launch_lacks(tmp_path, nvml):
    nvml("two-3090")
    profile_in(tmp_path, "coder", "Q6_K")
    built(tailorable(tmp_path / "llama.cpp"), "--for", model_in(tmp_path, "Q4_K"), "--name", "old")
    async with opened("launch", size=(160, 48)) as pilot:
        await until(pilot, "f Fix")
        await pilot.press("f")
        await until(pilot, "adding Q6_K matrices. It takes the place of old.")
        await pilot.press("4")
        await until(pilot, "Ready. Press l")
    assert builds.get_build().manifest.kernels == ("Q4_K matrices", "Q6_K matrices")
