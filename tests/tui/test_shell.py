import os
import shlex
import signal
import subprocess
import sys

import pexpect
import pytest

from llamakiln.diagnose.reader import excerpt
from llamakiln.toolbox.preferences import load_preferences
from llamakiln.tui.app import KilnApp
from llamakiln.tui.dialogs import Dialog
from llamakiln.tui.log import KEPT_LINES, LogView
from llamakiln.tui.tab_bar import TABS
from support.builds import stored
from support.machines import described_machine, machine_file
from support.serving import miniature_launch, running
from support.tui import from_the_palette, opened, screen_text, shows, type_in, until

LEAVE_ALTERNATE_SCREEN = "\x1b[?1049l"
F2 = "\x1bOQ"


class LogDialog(Dialog):
    DEFAULT_CLASSES = "large"

    def body(self):
        yield LogView().add_class("pane")


async def test_digits_and_clicks_reach_every_tab():
    async with opened(machine=described_machine("two-cards")) as pilot:
        for number, name in reversed(list(enumerate(TABS, 1))):
            await pilot.press(str(number))
            await until(
                pilot, lambda name=name: name in pilot.app.tabs and pilot.app.tabs[name].display
            )
            assert [tab.display for tab in pilot.app.tabs.values()].count(True) == 1
            assert pilot.app.tabs[name] in pilot.app.focused.ancestors_with_self
        await pilot.click("TabBar", offset=(14, 0))
        await until(pilot, "[2 Compile]")


async def test_help_follows_the_focus():
    async with opened("compile", described_machine("two-cards")) as pilot:
        await pilot.press("f1")
        await until(pilot, "Reset this row")
        await pilot.press("escape", "tab", "question_mark")
        await until(pilot, "Show and copy the CMake command")
        assert not shows(pilot.app, "Reset this row")


async def test_the_palette_runs_an_action_of_another_tab():
    async with opened(machine=described_machine("two-cards")) as pilot:
        await from_the_palette(pilot, "Compile: Show and copy the CMake command")
        await until(pilot, "s Save to a file")


async def test_the_palette_has_a_panes_own_keys_and_waits_for_a_tab_to_load():
    stored("mine")
    async with opened("compile", described_machine("two-cards")) as pilot:
        await pilot.press("down", "down")
        await from_the_palette(pilot, "Compile: Step this row down")
        await until(pilot, "CUDA 12.0 cannot target sm_120a")
        await from_the_palette(pilot, "Builds: Remove it")
        await until(pilot, "Remove mine")


async def test_the_key_bar_fits_and_offers_more_where_there_is_room():
    stored("mine")
    async with opened("builds", described_machine("two-cards")) as pilot:
        await until(pilot, "u Use")
        assert screen_text(pilot.app).endswith("space Actions  ? Help  q Quit")
        assert not shows(pilot.app, "P Prune")
        await pilot.resize_terminal(240, 24)
        await until(pilot, "P Prune")


async def test_tab_completes_a_path_typed_after_the_folder_on_offer(tmp_path):
    (tmp_path / "server.log").touch()
    async with opened(machine=described_machine("no-gpu")) as pilot:
        await pilot.press("f2")
        await until(pilot, "Explain a log file")
        pilot.app.focused.insert_text_at_cursor(f"{tmp_path}/se")
        await until(pilot, "tab Complete")
        await pilot.press("tab")
        assert pilot.app.focused.value == f"{tmp_path}/server.log"


async def test_a_server_is_seen_from_every_tab_and_so_is_its_crash(tmp_path, monkeypatch):
    monkeypatch.setattr("llamakiln.tui.server_status._LOOK_AGAIN_SECONDS", 0.2)
    with running(miniature_launch(tmp_path)) as server:
        async with opened() as pilot:
            await until(pilot, "● glimmer")
            os.kill(server.pid, signal.SIGKILL)
            await until(pilot, "glimmer has failed")
            assert not shows(pilot.app, "● glimmer")


def test_a_bug_ends_in_an_apology_that_shows_no_variables():
    code = (
        "from llamakiln.cli import main; from llamakiln.tui.app import KilnApp\n"
        "KilnApp._greet = lambda app, key='hunter' + '2': 1 / 0\n"
        f"main(['--machine', {str(machine_file('no-gpu'))!r}])"
    )
    app = pexpect.spawn(sys.executable, ["-c", code], encoding="utf-8", timeout=120)
    app.expect_exact(LEAVE_ALTERNATE_SCREEN)
    printed = app.read()
    assert "ZeroDivisionError" in printed
    assert not any(word in printed for word in ("hunter2", "Traceback"))
    assert app.wait() != 0


async def test_markup_in_a_cards_name_is_text():
    machine = described_machine("rtx5090")
    machine = machine.replace(name="[/]", gpus=[machine.gpus[0].replace(name="[/][Q4_K]\x1b[2J")])
    async with opened(machine=machine) as pilot:
        assert shows(pilot.app, "0 [/][Q4_K] ")
        await pilot.press("2")
        await until(pilot, "✓ [/][Q4_K] 12.0")


async def test_the_theme_is_remembered():
    async with opened(machine=described_machine("no-gpu")) as pilot:
        pilot.app.theme = "kiln-light"
        await until(pilot, lambda: load_preferences().theme)
    assert KilnApp().theme == "kiln-light"


async def test_a_log_keeps_a_window_pauses_when_scrolled_and_follows_again():
    async with opened(machine=described_machine("no-gpu")) as pilot:
        await pilot.app.push_screen(LogDialog())
        log = pilot.app.screen.query_one(LogView)
        log.feed(f"[/] line {number}." for number in range(1, 50_001))
        await until(pilot, "[/] line 50000.")
        assert (len(log.lines), log.first_number) == (KEPT_LINES, 50_001 - KEPT_LINES)
        await pilot.press("slash")
        await type_in(pilot, "LINE 45000.")
        log.feed(["the last"] * 500)
        await until(pilot, "500 new lines")
        assert shows(pilot.app, "line 45000.")
        await pilot.press("end")
        await until(pilot, "the last")


def test_a_window_is_read_around_a_line(tmp_path):
    (tmp_path / "log").write_text("".join(f"{number}\r\n" for number in range(1, 40_001)))
    first, lines = excerpt(tmp_path / "log", 20_000, KEPT_LINES // 2, KEPT_LINES // 2 - 1)
    assert (lines[20_000 - first], len(lines)) == ("20000", KEPT_LINES)


@pytest.mark.parametrize("ending", ["q", signal.SIGTERM, signal.SIGHUP])
def test_the_terminal_is_restored_however_the_app_ends(ending):
    arguments = ["-m", "llamakiln", "--machine", str(machine_file("two-cards"))]
    app = pexpect.spawn(
        sys.executable,
        arguments,
        env={**os.environ, "TERM": "xterm"},
        encoding="utf-8",
        timeout=120,
    )
    app.expect_exact("RTX 5060 Ti")
    app.send(ending) if ending == "q" else app.kill(ending)
    app.expect_exact(LEAVE_ALTERNATE_SCREEN)
    app.expect(pexpect.EOF)
    assert app.wait() == 0


def test_enter_waits_for_what_was_typed_before_it():
    arguments = ["-m", "llamakiln", "--machine", str(machine_file("two-cards"))]
    with pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=120) as app:
        app.expect_exact("RTX 5060 Ti")
        app.send(F2)
        app.expect_exact("Explain a log file")
        app.send("/no/such/file.log\r")
        app.expect_exact("There is no log at /no/such/file.log.")


def imported_by(code):
    report = "import sys; print(*sys.modules, file=sys.stderr)"
    result = subprocess.run(
        [sys.executable, "-c", f"{code}\n{report}"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return set(result.stderr.split())


def test_help_loads_neither_textual_nor_pydantic():
    code = "from llamakiln.cli import main\ntry: main(['--help'])\nexcept SystemExit: pass"
    assert {"typer"} == imported_by(code) & {"typer", "textual", "pydantic"}


def test_the_first_frame_does_not_wait_for_the_core():
    code = (
        "import os, sys; from llamakiln.cli import main; from llamakiln.tui.app import KilnApp\n"
        "KilnApp._after_first_frame = lambda app: (print(*sys.modules, file=sys.__stdout__), "
        "sys.__stdout__.flush(), os._exit(0))\n"
        "main([])"
    )
    loaded = set(pexpect.run(f"{sys.executable} -c {shlex.quote(code)}", 120).decode().split())
    assert loaded & {"textual", "typer", "pydantic", "pynvml", "httpx"} == {"textual"}


def test_without_a_terminal_it_prints_a_summary(kiln):
    printed = kiln("--machine", machine_file("two-cards")).stdout
    assert "RTX 5060 Ti" in printed
    assert "CUDA 13.3 with GCC 13.3, for RTX 5060 Ti and RTX 3060" in printed
