import shutil
from pathlib import Path

from llamakiln.housekeeping.changes import builds_left_behind, seen_path
from llamakiln.store.builds import MANIFEST, get_build
from llamakiln.toolbox.documents import write_document
from llamakiln.views.builds import standing
from support.failing import build_for, miniature_build
from support.machines import described_machine
from support.tui import opened, until

TWO_CARDS = described_machine("two-cards")
BEFORE = TWO_CARDS.replace(gpus=TWO_CARDS.gpus[1:])


def test_a_new_card_is_mentioned_once_for_a_build_that_is_not_current(tmp_path):
    build_for(tmp_path, "both", TWO_CARDS, "120-real;86-real")
    build_for(tmp_path, "ampere", TWO_CARDS, "86-real")
    assert builds_left_behind(BEFORE) is None
    assert builds_left_behind(TWO_CARDS).message == (
        "Since last time, RTX 5060 Ti is new. "
        "Build ampere cannot run on GPU 0 (RTX 5060 Ti, capability 12.0)."
    )
    assert builds_left_behind(TWO_CARDS) is None


def test_an_older_driver_strands_the_current_build_until_it_is_replaced(tmp_path):
    build_for(tmp_path, "both", TWO_CARDS, "120-real;86-real")
    builds_left_behind(TWO_CARDS)
    older = TWO_CARDS.replace(driver={"version": "570.26", "cuda": "12.8"})
    assert "the driver is now 570.26" in builds_left_behind(older).message
    assert builds_left_behind(older).cause == "driver-too-old"


def test_a_build_is_marked_when_its_libraries_went_with_the_toolkit(tmp_path):
    build, toolkit = miniature_build(tmp_path, "mine"), tmp_path / "toolkit"
    toolkit.mkdir()
    for library in build.bin.glob("libggml*"):
        shutil.move(library, toolkit)
    write_document(build.path / MANIFEST, build.manifest.replace(library_dirs=[toolkit]))
    here = described_machine("no-gpu").replace(from_file=False)
    assert builds_left_behind(here) is None
    shutil.rmtree(toolkit)
    assert "can no longer find libggml" in builds_left_behind(here).message
    assert standing(get_build("mine"), here, None) == ("error", "toolkit gone")


def test_the_first_format_is_read_and_a_newer_one_left_alone(tmp_path):
    build_for(tmp_path, "ampere", TWO_CARDS, "86-real")
    seen_path().parent.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).parents[1] / "data/formats/world-1.json", seen_path())
    assert "CUDA 12.9 has gone" in builds_left_behind(TWO_CARDS).message
    seen_path().write_text('{"format": 2}')
    assert builds_left_behind(TWO_CARDS).message.startswith("The current build ampere")
    assert seen_path().read_text() == '{"format": 2}'


async def test_the_app_says_so_when_it_opens(tmp_path, nvml):
    build_for(tmp_path, "ampere", TWO_CARDS, "86-real")
    nvml("two-cards")
    async with opened() as pilot:
        await until(pilot, "The current build ampere")
