"""Getting a model in the app."""

import pytest

from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile, profile_names
from support.cli import ask, call
from support.hub import MIB, checksum, write_quant
from support.machines import described_machine, machine_file
from support.models import without_usual_folders, write_projector
from support.tui import opened, screen_text, shows, type_in, until

TWO_CARDS = described_machine("two-cards")


@pytest.fixture(autouse=True)
def repositories(hub, tmp_path, monkeypatch):
    without_usual_folders(monkeypatch, tmp_path)
    monkeypatch.setenv("HF_HOME", str(hub.cache.parent))
    facts = {"trendingScore": 2, "downloads": 1}
    hub.add("org/tiny-100M", facts=facts).add_quants("tiny", ["Q4_K_M", "Q8_0"], stem="tiny")
    facts = {"trendingScore": 1, "downloads": 2}
    hub.add("org/large-32B", facts=facts).add_quants("32B", ["Q2_K", "Q4_K_M", "BF16"])


def row_of(pilot, text):
    (row,) = (line for line in screen_text(pilot.app).splitlines() if text in line)
    return row.strip("│ ").split()


async def test_nothing_is_sent_until_it_is_asked_for(hub):
    create_profile("p", Profile(hf="org/large-32B"))
    async with opened(machine=TWO_CARDS) as pilot:
        await pilot.press("2", "3", "5", "4")
        await until(pilot, "has not been downloaded")
        await pilot.press("n")
        await until(pilot, "Get a model from Hugging Face")
        await pilot.press(*"large")
        await until(pilot, "Search Hugging Face for large")
        assert hub.requests == []
        await pilot.press("enter")
        await until(pilot, "org/large-32B 32B 2 on the cards")
        assert not shows(pilot.app, "org/tiny")
        await pilot.press("escape", "escape", "F")
        await until(pilot, "Fit for me")
        await pilot.press("escape")
        await until(pilot, "19.1 GiB fetched at launch")
        await until(pilot, "of 15.6 GiB")
    assert not hub.cache.exists()


async def test_rows_fill_in_as_they_arrive_and_agree_with_the_command(hub):
    hub.faulty, hub.faults = "BF16", [("stall", 0)]
    async with opened("launch", TWO_CARDS, (120, 30)) as pilot:
        await until(pilot, "No profiles yet")
        await pilot.press("g")
        await until(pilot, "Popular now")
        await type_in(pilot, f"{hub.url}/org/large-32B")
        await until(pilot, lambda: screen_text(pilot.app).count("llama") == 2)
        assert row_of(pilot, "BF16") == ["BF16", "60.6", "GiB", "…"]
        await pilot.press("enter")
        assert not pilot.app.jobs
        hub.released.set()
        await until(pilot, "cannot be reached")
        await pilot.press("f5")
        await until(pilot, "Q4_K_M is recommended")
        assert shows(pilot.app, "Enter downloads 19.1 GiB.")
        said = call("hub", "quants", "org/large-32B", "--machine", machine_file("two-cards")).stdout
        (printed,) = (line.split() for line in said.splitlines() if "★" in line)
        assert row_of(pilot, "★") == printed
        await pilot.press("ctrl+l")
        await until(pilot, "Start from")
        await pilot.press("enter")
        await until(pilot, "Name the profile")
        await pilot.press("enter")
        await until(pilot, lambda: profile_names())
    profile = load_profile(*profile_names())
    assert (profile.hf, profile.gpu_layers) == ("org/large-32B:Q4_K_M", "all")


async def test_a_download_is_cancelled_resumed_and_ends_in_a_profile(hub, nvml):
    nvml("two-cards")
    folder = hub.repositories["org/tiny-100M"].folder
    write_projector(folder / "mmproj-F16.gguf", width=256)
    write_quant(folder / "mtp-tiny-Q8_0.gguf", "Q8_0", "tiny")
    async with opened("launch") as pilot:
        await until(pilot, "No profiles yet")
        await pilot.press("g")
        await until(pilot, "Popular now")
        await pilot.press("enter")
        await until(pilot, "Q8_0 is recommended")
        await pilot.press("a")
        await until(pilot, "Enter downloads 8 MiB")
        hub.faults = [("stall", MIB)]
        await pilot.press("enter")
        await until(pilot, "1 MiB of 8 MiB")
        await pilot.press("X", "y")
        await until(pilot, "Cancelled. 1 MiB of")
        assert ask("models") == []

        hub.faults = [("stall", MIB)]
        await pilot.press("g", "escape", "g")
        await until(pilot, "Go on with org/tiny-100M:Q8_0")
        await pilot.press("enter", "1")
        await until(pilot, "download 26%")
        hub.released.set()
        await until(pilot, "Press 4 to use")
        assert not shows(pilot.app, "Name the profile")
        await pilot.press("4")
        await until(pilot, "Name the profile")
        await pilot.press("enter")
        await until(pilot, lambda: profile_names() == ["tiny-q8_0"])
    call("hub", "get", "org/tiny-100M", "--draft", "--profile", "cli")
    assert load_profile("tiny-q8_0") == load_profile("cli")
    assert load_profile("cli").draft_model


async def test_a_failed_download_offers_to_go_on(hub):
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "No profiles yet")
        await pilot.press("n")
        await until(pilot, "None found")
        await type_in(pilot, "org/tiny-100M:Q4_K_M")
        await until(pilot, "Q8_0 is recommended")
        hub.faults = ["damage"]
        await pilot.press("enter")
        await until(pilot, "tiny-Q4_K_M.gguf did not match its checksum")
        await pilot.press("f")
        await until(pilot, "Go on with org/tiny-100M:Q4_K_M")
        await pilot.press("enter")
        await until(pilot, "org/tiny-100M:Q4_K_M is here")


@pytest.mark.parametrize("keys", [("g", "enter"), ("enter", "enter")])
async def test_a_profiles_own_model_is_downloaded_into_it(hub, keys):
    create_profile("p", Profile(hf="org/tiny-100M:Q4_K_M"))
    draft = write_quant(hub.repositories["org/tiny-100M"].folder / "mtp-t.gguf", "Q8_0", "tiny")
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "fetched at launch")
        await pilot.press(*keys)
        if keys[0] != "g":
            await until(pilot, "None found")
            await type_in(pilot, "org/tiny-100M:Q4_K_M")
        await until(pilot, "Q8_0 is recommended")
        await pilot.press("a", "enter")
        await until(pilot, "p now has org/tiny-100M:Q4_K_M")
        await pilot.press("s")
        await until(pilot, lambda: load_profile("p").model)
    profile = load_profile("p")
    assert {profile.model, profile.draft_model} == {one["path"] for one in ask("models")}
    assert (profile.draft_model.endswith(draft.name), "draft-mtp" in profile.args) == (True, True)


async def test_a_download_from_an_earlier_day_is_offered_beside_the_search(hub):
    model = hub.repositories["org/tiny-100M"].folder / "tiny-Q4_K_M.gguf"
    part = hub.cache / f"models--org--tiny-100M/blobs/{checksum(model)}.downloadInProgress"
    part.parent.mkdir(parents=True)
    part.write_bytes(model.read_bytes()[:MIB])
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "No profiles yet")
        await pilot.press("g")
        await until(pilot, "Search Hugging Face")
        await pilot.press("enter")
        await until(pilot, "Q8_0 is recommended")
        assert shows(pilot.app, "% here")
        await pilot.press("enter")
        await until(pilot, "org/tiny-100M:Q4_K_M is here")


async def test_the_hubs_words_stay_text_and_its_refusals_are_shown(hub):
    hub.add("org/gated", gated=True).add_quants("tiny", ["Q8_0"])
    write_quant(hub.add("org/odd").folder / "[b]x[@click=app.quit].gguf", "Q8_0", "tiny", "[i]a")
    hub.add("org/[red]named", facts={"downloads": 9})
    async with opened("launch", TWO_CARDS, (120, 30)) as pilot:
        await until(pilot, "No profiles yet")
        await pilot.press("g")
        await until(pilot, "org/[red]named")
        for name, words in (
            ("org/odd", "[b]x[@click=app.quit].gguf is recommended"),
            ("org/gated", "org/gated is gated"),
            ("org/large-32", "Did you mean org/large-32B?"),
        ):
            await type_in(pilot, name)
            await until(pilot, words)
            await pilot.press("escape")
        hub.answer = (429, {}, b"")
        await pilot.press("ctrl+u", "x")
        await until(pilot, "too many requests")


async def test_the_local_picker_has_headings_and_each_models_fit_and_speed(hub, tmp_path):
    model = write_quant(tmp_path / "models/large.gguf", "Q4_K_M", "32B")
    write_quant(tmp_path / "models/vast.gguf", "BF16", "70B")
    fit = ask("fit", model, "--prefer", "balanced", "--machine", machine_file("two-cards"))
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "No profiles yet")
        await pilot.press("n")
        await until(pilot, "Model Quant Size Context tok/s Architecture")
        await until(pilot, "no fit")
        figures = [f"{fit['context'] >> 10}k", f"~{fit['speed']['generation_tps']:.0f}"]
        assert row_of(pilot, "19.1 GiB")[4:6] == figures
        assert shows(pilot.app, fit["gave_up"][0])
    assert hub.requests == []


async def test_the_recommended_row_is_in_view_in_a_long_table(hub):
    folder = hub.add("org/long").add_quants("8B").folder
    write_projector(folder / "mmproj-F16.gguf", width=4096)
    write_quant(folder / "mtp-model-Q8_0.gguf", "Q8_0", "tiny")
    async with opened("launch", TWO_CARDS) as pilot:
        await until(pilot, "No profiles yet")
        await pilot.press("g")
        await until(pilot, "Popular now")
        await type_in(pilot, "org/long")
        await until(pilot, "★ Q5_K_M")
