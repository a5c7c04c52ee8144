"""Draw each scene of tests/support/scenes.py again, for the snapshot tests and the manual.

The app is the real one. The workstation and its figures are stand-ins, the same on every run.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest

from devtools import lab
from llamakiln.tui.app import KilnApp
from support.scenes import PICTURE_SIZE, PICTURED, SCENES, SIZES, as_svg, as_text, staged
from support.tui import picture

_ROOT = Path(__file__).parents[2]


async def _play(
    name: str, size: tuple[int, int], take: Callable[[KilnApp], object], theme: str
) -> None:
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        for variable in [
            one for one in os.environ if one.startswith(("XDG_", "NO_COLOR", "CUDA_V"))
        ]:
            patch.delenv(variable)
        async with staged(name, scratch, patch, size) as pilot:
            take(pilot.app)
            if theme:
                pilot.app.theme = theme
                await pilot.pause(0.3)
                take(pilot.app)


def _write(name: str) -> None:
    screens: list[str] = []
    for size in SIZES:
        asyncio.run(_play(name, size, lambda app: screens.append(as_text(app)), ""))
    (_ROOT / f"tests/data/screens/{name}.txt").write_text("\n\n".join(screens) + "\n")
    for file in (file for file, scene in PICTURED.items() if scene == name):
        path = _ROOT / f"docs/images/{file}.svg"
        asyncio.run(
            _play(name, PICTURE_SIZE, lambda app, path=path: path.write_text(as_svg(app)), "")
        )


def _photograph(name: str, folder: Path) -> None:
    def take(app: KilnApp) -> None:
        picture(app, folder / f"{name}-{app.size.width}-{app.theme}.png")

    for size in SIZES:
        asyncio.run(_play(name, size, take, "kiln-light"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/screenshots", description=__doc__)
    parser.add_argument("scenes", nargs="*", help=f"by default all of: {', '.join(SCENES)}")
    to_look = "write only PNGs there, at both sizes and in both themes; needs rsvg-convert"
    parser.add_argument("--look", type=Path, metavar="FOLDER", help=to_look)
    given = parser.parse_args()
    if unknown := set(given.scenes) - set(SCENES):
        parser.error(f"there is no scene named {min(unknown)}")
    os.environ["LLAMAKILN_LAB"] = str(lab.lab_folder())
    for name in given.scenes or SCENES:
        print(name)
        if given.look:
            given.look.mkdir(parents=True, exist_ok=True)
            _photograph(name, given.look)
        else:
            _write(name)


if __name__ == "__main__":
    main()
