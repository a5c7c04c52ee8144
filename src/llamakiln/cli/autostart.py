"""llamakiln autostart: coming back after a reboot."""

import typer

from llamakiln.cli.options import Json, ServableName, examples

autostart = typer.Typer(
    help="Have systemd start a profile or a group after a reboot.",
    no_args_is_help=True,
    epilog=examples("llamakiln autostart enable desk"),
)
commands = typer.Typer()
commands.add_typer(autostart, name="autostart")


@autostart.command(epilog=examples("llamakiln autostart enable desk"))
def enable(name: ServableName, as_json: Json = False) -> None:
    """Install a user unit that runs it through llamakiln, and so follows edits and upgrades."""
    from llamakiln.cli import output
    from llamakiln.launch import autostart as units

    made = units.enable(name)
    if as_json:
        return output.print_json({"ok": True, **dict(made)})
    output.show(output.marked("ok", f"{made.summary} Its unit is {made.path}"))
    return output.show_findings(made.findings, output.err)


@autostart.command(epilog=examples("llamakiln autostart disable desk"))
def disable(name: ServableName, as_json: Json = False) -> None:
    """Remove that unit. A running server stays."""
    from llamakiln.cli import output
    from llamakiln.launch import autostart as units

    removed = units.disable(name)
    if as_json:
        return output.print_json({"ok": True, "name": name, "removed": removed})
    if removed:
        return output.show(output.marked("ok", f"{name} will no longer start by itself."))
    return output.show(f"{name} was not set to start by itself.")


@autostart.command("list", epilog=examples("llamakiln autostart list --json"))
def list_(as_json: Json = False) -> None:
    """List what starts by itself."""
    from llamakiln.cli import output
    from llamakiln.launch.autostart import autostarted, unit_name

    rows = [{"name": name, "unit": unit_name(name)} for name in autostarted()]
    if as_json:
        output.print_json(rows)
    elif rows:
        output.show_table(("Name", "Unit"), (list(row.values()) for row in rows))
    else:
        output.show("Nothing starts by itself. To change that: llamakiln autostart enable NAME")
