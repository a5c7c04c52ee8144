"""From the command line to a command, and from any ending to an exit status."""

import atexit
import gc
import importlib
import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from llamakiln.cli.opening import has_terminal, open_app

if TYPE_CHECKING:
    import typer

_COMPLETING = "_LLAMAKILN_COMPLETE"

# In the order of --help.
_MODULES = {
    "root": ("detect",),
    "build": ("plan", "build"),
    "toolchain": ("toolchain",),
    "builds": ("builds",),
    "inspect": ("inspect", "verify"),
    "hub": ("hub",),
    "models": ("models", "fit"),
    "profile": ("profile",),
    "group": ("group",),
    "servers": ("run", "restart", "connect", "ps", "stop", "logs"),
    "autostart": ("autostart",),
    "monitor": ("monitor", "runs"),
    "explain": ("explain", "report"),
    "experiments": ("upgrade", "bisect", "compare", "tune"),
}


def application(arguments: Sequence[str] = ()) -> "typer.Typer":
    """The commands that these arguments could need."""
    from llamakiln.cli import root

    app = root.new_application()
    if not arguments and _COMPLETING not in os.environ:
        return app
    first = arguments[0] if arguments else None
    named = [module for module, commands in _MODULES.items() if first in commands]
    for module in named or _MODULES:
        app.add_typer(importlib.import_module(f"llamakiln.cli.{module}").commands)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if sys.platform != "linux":
        sys.stderr.write("llamakiln runs on Linux only. On Windows, run it inside WSL2.\n")
        sys.exit(2)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:  # nohup's choice stands
            signal.signal(ending, signal.default_int_handler)
    _prepare_streams()
    _hide_passwords(arguments)
    try:
        _run(arguments)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except Exception as failure:
        from llamakiln.cli.output import report

        sys.exit(report(failure, arguments))
    finally:
        _drop_what_cannot_be_written()


def _run(arguments: list[str]) -> None:
    if not arguments and has_terminal() and _COMPLETING not in os.environ:
        open_app()  # even with nothing to parse, Typer would load pydantic before the first frame
        return
    _spare_the_collector()
    try:
        application(arguments)(arguments, prog_name="llamakiln")
    except SystemExit as leaving:
        # Typer and Rich leave from inside their handlers, so the reason is still attached.
        reason = leaving.__context__
        if isinstance(reason, BrokenPipeError):
            raise reason from None
        if leaving.code == 2 and reason and hasattr(reason, "format_message"):
            from llamakiln.cli.output import report_usage

            report_usage(reason.format_message(), arguments)
        sys.stdout.flush()
        raise


def _hide_passwords(arguments: Sequence[str]) -> None:
    for login in re.findall(r"(?i)https?://([^/\s]+@)", " ".join(arguments)):
        from llamakiln.toolbox.processes import hide_from_ps

        hide_from_ps(login)


def _spare_the_collector() -> None:
    """A short command makes many lasting objects and little garbage, and then exits."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _prepare_streams() -> None:
    """A closed stream reads as empty, and no character can make a write fail."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        is_utf8 = sys.stdout.encoding.lower() == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if is_utf8 else "replace")


def _drop_what_cannot_be_written() -> None:
    """Or Python would try again as it exits, complain, and change the status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
