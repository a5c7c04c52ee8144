"""Driving the real app with Textual's Pilot."""

import asyncio
import contextlib
import subprocess
import time

from llamakiln.tui.app import KilnApp
from llamakiln.tui.tab_bar import TABS
from llamakiln.tui.widgets.line import Line


@contextlib.asynccontextmanager
async def opened(tab="machine", machine=None, size=(80, 24)):
    """The app on a tab, or where it chooses, ready for keys. By default this machine is read."""
    app = KilnApp(machine, tab and TABS.index(tab) + 1)
    try:
        async with app.run_test(size=size, notifications=True) as pilot:
            await until(pilot, lambda: app.active in app.tabs and app.tabs[app.active].display)
            await app.tabs[app.active].loaded()
            await pilot.pause()
            yield pilot
    finally:
        app.cancel_jobs_and_wait()


def screen_text(app):
    """What the user sees, line by line."""
    return "\n".join(strip.text.rstrip() for strip in app.screen._compositor.render_strips())


def shows(app, text):
    """Whether the text is on the screen, however its spaces are laid out."""
    return " ".join(text.split()) in " ".join(screen_text(app).split())


async def until(pilot, condition, seconds=120):
    """Wait for a condition, or for a text to be on the screen."""
    met = (lambda: shows(pilot.app, condition)) if isinstance(condition, str) else condition
    deadline = time.monotonic() + seconds
    while not met():
        assert time.monotonic() < deadline, f"never came: {condition}\n{screen_text(pilot.app)}"
        await asyncio.sleep(0.05)
    await pilot.pause()


async def type_in(pilot, text):
    """Replace the text of the focused input, and press Enter."""
    pilot.app.focused.value = str(text)
    await pilot.press("enter")


async def answer(pilot, question, text):
    await until(pilot, question)
    await type_in(pilot, text)


def fill(pilot, placeholder, text):
    (field,) = (one for one in pilot.app.screen.query(Line) if placeholder in one.placeholder)
    field.value = str(text)


async def click_on(pilot, text):
    """Wait for a text, and click its first sign where it stands lowest on the screen."""
    await until(pilot, lambda: text in screen_text(pilot.app))
    rows = screen_text(pilot.app).splitlines()
    y = max(y for y, row in enumerate(rows) if text in row)
    await pilot.click(offset=(rows[y].index(text), y))


async def from_the_palette(pilot, title):
    await pilot.press("ctrl+p")
    pilot.app.focused.value = title
    await until(pilot, lambda: screen_text(pilot.app).count(title) == 2)
    await pilot.press("enter")


async def go_to_row(pilot, key):
    """Of the recipe, or of the profile in view."""
    if pilot.app.active == "compile":
        rows = pilot.app.query_one("RecipeList")
        rows.highlighted = rows.get_option_index(key)
    else:
        rows = pilot.app.tabs["launch"].form
        await until(pilot, lambda: key in [row.key for row in rows.rows])
        rows.highlighted = [row.key for row in rows.rows].index(key)
    rows.focus()
    await pilot.pause()


def picture(app, png):
    """Save the screen as a picture, to look at."""
    svg = app.export_screenshot().replace("Fira Code", "DejaVu Sans Mono")
    svg = svg.replace("<svg ", '<svg xml:space="preserve" ', 1)
    subprocess.run(["rsvg-convert", "-o", png], input=svg.encode(), check=True)
