"""Opening the app, which needs nothing of the command line's."""

import gc
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llamakiln.machine.model import Machine


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def open_app(described: "Machine | None" = None, tab: int | None = None) -> None:
    gc.set_threshold(50_000)  # the usual 700 has it walk each import many times over
    from llamakiln.tui.app import run_app

    run_app(described, tab)
