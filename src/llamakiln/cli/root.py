"""`llamakiln` with no command, which opens the app, and `detect`."""

from pathlib import Path
from typing import Annotated

import typer

from llamakiln import __version__
from llamakiln.cli.opening import has_terminal, open_app
from llamakiln.cli.options import Json, MachineFile, examples, option

commands = typer.Typer()


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"llamakiln {__version__}")
        raise typer.Exit


def _open(
    context: typer.Context,
    machine: MachineFile = None,
    tab: Annotated[
        int | None,
        typer.Option(min=1, max=5, metavar="N", help="Open the app on this tab, 1 to 5."),
    ] = None,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Build, verify, launch and watch llama.cpp on an NVIDIA workstation.

    With no command, opens the app.
    """
    if context.invoked_subcommand:
        if machine:
            command = context.invoked_subcommand
            raise typer.BadParameter(f"put it after the command: {command} --machine {machine}")
        return
    described = None
    if machine:
        from llamakiln.machine.model import read_machine

        described = read_machine(machine)
    if has_terminal():
        open_app(described, tab)
    else:
        from llamakiln.cli.summary import print_summary

        print_summary(described)


def new_application() -> typer.Typer:
    app = typer.Typer(
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(
        invoke_without_command=True,
        epilog=examples(
            "llamakiln build",
            "llamakiln hub get ggml-org/gemma-3-4b-it-GGUF --profile chat",
            "llamakiln run chat --detach && llamakiln monitor chat",
        ),
    )(_open)
    return app


@commands.command(
    epilog=examples(
        "llamakiln detect",
        "llamakiln detect --json > workstation.json",
        "llamakiln detect --add-folder /opt/toolkits",
    )
)
def detect(
    machine_file: MachineFile = None,
    add_folder: Annotated[
        Path | None, option("DIR", "From now on, look here too for toolkits and compilers.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the cards, driver, CUDA toolkits and compilers.

    With --json this writes a machine file, for --machine and --target elsewhere.
    """
    from llamakiln.machine.detect import machine_from, remember_folder

    if add_folder:
        remember_folder(add_folder)
    machine = machine_from(machine_file)
    if as_json:
        from llamakiln.cli.json_output import print_json

        print_json(machine)
    else:
        from llamakiln.cli.summary import show_machine

        show_machine(machine)
