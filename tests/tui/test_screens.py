"""Each screen looks as it did. After a change that is meant, run scripts/screenshots."""

import time
from pathlib import Path

import pytest

from support.scenes import PICTURE_SIZE, PICTURED, SCENES, SIZES, as_svg, as_text, staged
from support.tui import screen_text

ROOT = Path(__file__).parents[2]


@pytest.fixture
def stage(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        yield lambda name, size: staged(name, tmp_path, patch, size)
    time.tzset()


@pytest.mark.parametrize("size", SIZES, ids="{0[0]}x{0[1]}".format)
@pytest.mark.parametrize("name", SCENES)
async def test_a_screen_is_as_its_snapshot(stage, name, size):
    lines = (ROOT / f"tests/data/screens/{name}.txt").read_text().splitlines()
    start = sum(height + 1 for _, height in SIZES[: SIZES.index(size)])
    async with stage(name, size) as pilot:
        assert as_text(pilot.app).split("\n") == lines[start : start + size[1]]


@pytest.mark.parametrize("file", PICTURED)
async def test_a_picture_in_the_manual_shows_the_app_as_it_is(stage, file):
    async with stage(PICTURED[file], PICTURE_SIZE) as pilot:
        is_same = as_svg(pilot.app) == (ROOT / f"docs/images/{file}.svg").read_text()
        assert is_same, screen_text(pilot.app)


def test_nothing_is_left_of_a_scene_that_has_gone():
    assert {path.stem for path in (ROOT / "tests/data/screens").iterdir()} == set(SCENES)
    assert {path.stem for path in (ROOT / "docs/images").iterdir()} == set(PICTURED)
