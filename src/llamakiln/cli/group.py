"""llamakiln group: several profiles at one address."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from llamakiln.cli.options import GroupName, Json, Yes, complete_profile, examples, option, switch

if TYPE_CHECKING:
    from llamakiln.findings import Finding

group = typer.Typer(
    help="Serve several profiles at one address. run, stop, fit and monitor take a group's name.",
    no_args_is_help=True,
    epilog=examples("llamakiln group new desk coder embed --fit", "llamakiln run desk"),
)
commands = typer.Typer()
commands.add_typer(group, name="group")

_NewName = Annotated[str, typer.Argument(metavar="NAME", help="A name for the group.")]


@group.command(
    epilog=examples(
        "llamakiln group new desk coder embed --fit",
        "llamakiln group new shelf small big vision --on-demand --port 8090",
    )
)
def new(
    name: _NewName,
    members: Annotated[
        list[str],
        typer.Argument(
            metavar="PROFILE…",
            help="A request's model names one of these.",
            autocompletion=complete_profile,
        ),
    ],
    host: Annotated[str | None, option("ADDRESS", "[default: 127.0.0.1]")] = None,
    port: Annotated[str | None, option("N", "[default: 8080]")] = None,
    on_demand: Annotated[
        bool, switch("Load a member when it is asked for, not all at the start.", "--on-demand")
    ] = False,
    fit: Annotated[
        bool, switch("Share the cards among them, and save that in their profiles.", "--fit")
    ] = False,
    as_json: Json = False,
) -> None:
    """Make a group."""
    from llamakiln.cli import group_view, output
    from llamakiln.launch.groups import fit_group, save_group_fit
    from llamakiln.profiles.groups import Group, create_group, load_group

    create_group(
        name, Group.of(members=",".join(members), host=host, port=port, on_demand=on_demand)
    )
    findings: Sequence[Finding] = ()
    if fit:
        with output.err.status("Weighing the placements…"):
            fitted = fit_group(name, load_group(name))
        if fitted.together.fits:
            save_group_fit(fitted)
        if not as_json:
            group_view.show_fit(fitted)
        else:
            findings = [finding.as_warning() for finding in fitted.findings]
    group_view.show_saved("Made", name, as_json, findings)


@group.command("list", epilog=examples("llamakiln group list --json"))
def list_(as_json: Json = False) -> None:
    """List the groups. A broken one is shown with its fault."""
    from llamakiln.cli.group_view import show_list
    from llamakiln.profiles.groups import list_groups

    show_list(*list_groups(), as_json)


@group.command(epilog=examples("llamakiln group show desk --json"))
def show(name: GroupName, as_json: Json = False) -> None:
    """Show a group as written. For its command and its preset: run --dry-run."""
    from llamakiln.cli.group_view import show_group
    from llamakiln.profiles.groups import read_group

    show_group(name, read_group(name), as_json)


@group.command(
    "set", epilog=examples("llamakiln group set desk members=coder,vision,embed on_demand=true")
)
def set_(
    name: GroupName,
    settings: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE…", help="An empty value removes the key.")
    ],
    as_json: Json = False,
) -> None:
    """Change a group's settings, keeping its comments."""
    from llamakiln.cli.group_view import show_saved
    from llamakiln.launch.editing import assignments_in, group_edits_from
    from llamakiln.profiles.groups import edit_group

    edit_group(name, group_edits_from(assignments_in(settings)))
    show_saved("Saved", name, as_json)


@group.command(epilog=examples("llamakiln group key desk"))
def key(
    name: GroupName,
    stdin: Annotated[bool, switch("Read your own keys, one a line.", "--stdin")] = False,
    remove: Annotated[bool, switch("Go without a key of its own.", "--remove")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Give a group a new API key, in a file that only you can read."""
    from llamakiln.cli import output
    from llamakiln.cli.group_view import show_saved
    from llamakiln.cli.profile import keys_to_set
    from llamakiln.profiles.groups import read_group, set_group_keys

    if read_group(name).api_key_file:
        output.confirm(f"Give up the key that {name} has now?", yes=yes)
    saved = set_group_keys(name, None if remove else keys_to_set(stdin=stdin))
    show_saved("Saved", name, as_json)
    if saved.api_key_file:
        output.say(f"The key is in {saved.api_key_file}, and holds from the next start.")


@group.command(epilog=examples("llamakiln group rename desk office"))
def rename(name: GroupName, new_name: _NewName, as_json: Json = False) -> None:
    """Rename a group, with its key, its runs and its start at boot."""
    from llamakiln.cli.group_view import show_saved
    from llamakiln.housekeeping import profiles
    from llamakiln.profiles.groups import existing_group_path

    existing_group_path(name)
    findings = profiles.rename(name, new_name)
    show_saved(f"Renamed {name} to", new_name, as_json, findings)


@group.command(epilog=examples("llamakiln group remove desk --yes"))
def remove(name: GroupName, yes: Yes = False, as_json: Json = False) -> None:
    """Delete a group and its key. Its profiles stay. A running one must be stopped first."""
    from llamakiln.cli.profile import remove_saved
    from llamakiln.profiles.groups import existing_group_path

    existing_group_path(name)
    remove_saved("group", name, yes=yes, as_json=as_json)
