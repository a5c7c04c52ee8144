from pathlib import Path

from llamakiln.experiments import records
from llamakiln.launch.run import launch
from llamakiln.profiles.saved import load_profile
from llamakiln.server import servers
from llamakiln.store import builds
from support.building import build
from support.builds import stored
from support.failing import saved_profile
from support.machines import described_machine
from support.tui import fill, opened, screen_text, shows, type_in, until
from support.upstream import CUDA, quick_request, upstream

FORMATS = Path(__file__).parents[1] / "data" / "formats"


async def test_a_refused_upgrade_leads_to_the_culprit(tmp_path):
    hashes = upstream(tmp_path / "llama.cpp", (CUDA, "crash"))
    build(tmp_path / "llama.cpp", "stable", ref="b1", cpu=True)
    saved_profile(tmp_path)
    launch("chat")
    async with opened("builds") as pilot:
        await until(pilot, "stable")
        await pilot.press("U")
        await until(pilot, "See what is new")
        fill(pilot, "a file with yours", quick_request(tmp_path))
        await pilot.press("enter")
        await until(pilot, "b2 CUDA Change [/]")
        await pilot.press("enter")
        await until(pilot, "Running now: chat")
        await pilot.press("enter")
        await until(pilot, "b2-cpu is refused")
        assert screen_text(pilot.app).count("A CUDA kernel crashed") == 1
        assert shows(pilot.app, "chat is running again, on stable")
        await pilot.press("enter")
        await until(pilot, "Running now: chat")
        await pilot.press("down", "enter")
        await until(pilot, f"The first bad commit is {hashes[1][:9]}")
        assert shows(pilot.app, "with that commit reverted")
        assert shows(pilot.app, "Commits b1 × b2")
    assert builds.current_name() == "stable"
    assert [one.build for one in servers.list_servers()] == ["stable"]


async def test_a_comparison_goes_on_while_hidden_and_can_be_cancelled_and_resumed(tmp_path):
    stored("never", "never-ready")
    saved_profile(tmp_path)
    async with opened("builds") as pilot:
        await until(pilot, "never")
        await pilot.press("C")
        await until(pilot, "[x] never")
        await pilot.press("space", "enter")
        await until(pilot, "No build is ticked")
        await pilot.press("space", "enter")
        await until(pilot, "Trying chat on never")
        await pilot.press("escape")
        assert [job.title for job in pilot.app.jobs] == ["Compare"]
        await pilot.press("h")
        await until(pilot, "Loading the model")
        await pilot.press("x", "y")
        await until(pilot, "Stopped.")
        builds.remove_build("never")
        stored("never")
        await pilot.press("escape", "C")
        await until(pilot, "Unfinished: Compare never")
        await pilot.press("enter")
        await until(pilot, "never ✓ passed 10000 ±0 200 ±0")
    assert records.unfinished() == {}


async def test_tuning_starts_from_the_launch_tab(tmp_path):
    stored("sound")
    saved_profile(tmp_path)
    async with opened("launch") as pilot:
        await until(pilot, "Fit")
        await pilot.press("T")
        await until(pilot, "Tune chat")
        await type_in(pilot, "soon")
        await until(pilot, "'soon' is not a time")
        await type_in(pilot, "0.1s")
        await until(pilot, "Nothing that was tried is clearly faster")


async def test_a_winner_is_saved_only_when_asked(home):
    (home / "data/outcomes").mkdir(parents=True)
    (home / "data/outcomes/tune.json").write_bytes((FORMATS / "tune-1.json").read_bytes())
    async with opened("builds") as pilot:
        await until(pilot, "No builds yet")
        await pilot.press("h")
        await until(pilot, "The last tune")
        await pilot.press("down", "enter")
        await until(pilot, "Save them as a new profile")
        await pilot.press("enter")
        await until(pilot, "chat-tuned")
        await pilot.press("enter")
        await until(pilot, "Saved chat-tuned")
    assert load_profile("chat-tuned").ubatch == 1024


async def test_nothing_is_tried_from_a_file():
    async with opened("builds", described_machine("rtx5090")) as pilot:
        await until(pilot, "No builds yet")
        await pilot.press("B")
        await until(pilot, "This is a machine file")
