"""llamakiln profile: making, reading and changing launch profiles."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamakiln.cli.options import (
    Beside,
    Json,
    ProfileName,
    ServableName,
    Yes,
    build_option,
    examples,
    option,
    switch,
)

if TYPE_CHECKING:
    from llamakiln.transfer.importing import Imported, ImportedGroup

profile = typer.Typer(
    help="Make, change, import and export launch profiles.",
    no_args_is_help=True,
    epilog=examples(
        "llamakiln profile new chat --model ~/models/model.gguf --context 32k",
        "llamakiln profile import start.sh --name chat",
    ),
)
commands = typer.Typer()
commands.add_typer(profile, name="profile")

_NewName = Annotated[str, typer.Argument(metavar="NAME", help="A name for the new profile.")]
_Text = str | None


@profile.command(
    epilog=examples(
        "llamakiln profile new chat --model ~/models/model.gguf --fit",
        "llamakiln profile new chat --model ~/models/model.gguf --context 32k -- --temp 0.7",
        "llamakiln profile new big --model big.gguf --gpus 1,0 --tensor-split 3,2",
        "llamakiln profile new shared --starter team --hf ggml-org/gemma-3-4b-it-GGUF",
    )
)
def new(
    name: _NewName,
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS…]", help="More for llama-server.")
    ] = None,
    model: Annotated[_Text, option("PATH", "A GGUF file.")] = None,
    hf: Annotated[_Text, option("REPO", "Or a repository to download.")] = None,
    mmproj: Annotated[_Text, option("PATH", "Its projector.")] = None,
    build: Annotated[_Text, build_option("Keep to this build.")] = None,
    context: Annotated[_Text, option("N", "Tokens, as in 32k.")] = None,
    parallel: Annotated[_Text, option("N", "Slots.")] = None,
    gpu_layers: Annotated[_Text, option("N|all", "Layers to offload.")] = None,
    gpus: Annotated[_Text, option("LIST", "Cards, by nvidia-smi's numbers or by UUID.")] = None,
    tensor_split: Annotated[_Text, option("3,2", "Each one's share.")] = None,
    rpc: Annotated[_Text, option("HOST:PORT,…", "RPC workers.")] = None,
    host: Annotated[_Text, option("ADDRESS", "[default: 127.0.0.1]")] = None,
    port: Annotated[_Text, option("N", "[default: 8080]")] = None,
    env: Annotated[list[str] | None, option("NAME=VALUE", "A variable. Repeatable.")] = None,
    starter: Annotated[_Text, option("NAME", "Begin from a starter.")] = None,
    fit: Annotated[
        bool, switch("Add its projector and a free port, and fit it, as the app does.", "--fit")
    ] = False,
    beside: Beside = False,
    as_json: Json = False,
) -> None:
    """Make a profile."""
    from llamakiln.cli.profile_view import show_saved
    from llamakiln.findings import Finding
    from llamakiln.launch import editing
    from llamakiln.profiles import saved as profiles
    from llamakiln.profiles.profile import Profile

    typed = {"model": model, "hf": hf, "mmproj": mmproj, "build": build, "context": context}
    typed |= {"parallel": parallel, "gpu_layers": gpu_layers, "gpus": gpus, "rpc": rpc}
    typed |= {"tensor_split": tensor_split, "host": host, "port": port}
    typed |= {f"env.{key}": value for key, value in editing.assignments_in(env or ()).items()}
    like = profiles.get_starter(starter) if starter else None
    blank = editing.PROPOSED if fit or beside else Profile()
    start = like.profile if like else blank
    edits = editing.edits_from({key: value for key, value in typed.items() if value})
    made = editing.with_arguments(start, args or ()).changed(**edits)
    gave_up: list[Finding] = []
    if fit or beside:
        from llamakiln.launch.making import propose

        profiles.check_new_name(name)
        made, gave_up = propose(made, given={*edits, *start.edits_to(made)}, beside=beside)
    saved = profiles.create_profile(name, made, like.text if like else "")
    show_saved("Made", name, saved, as_json, gave_up)


@profile.command("list", epilog=examples("llamakiln profile list --json"))
def list_(as_json: Json = False) -> None:
    """List the profiles. A broken one is shown with its fault."""
    from llamakiln.cli.profile_view import show_list
    from llamakiln.profiles.saved import list_profiles

    show_list(*list_profiles(), as_json)


@profile.command(epilog=examples("llamakiln profile new NAME --starter long-context --model PATH"))
def starters(as_json: Json = False) -> None:
    """List the starter profiles."""
    from llamakiln.cli import output
    from llamakiln.profiles import saved as profiles

    found = profiles.starters()
    if as_json:
        return output.print_json([one.model_dump(exclude={"text"}) for one in found])
    return output.show_table(("", ""), ((one.name, one.summary) for one in found))


@profile.command(epilog=examples("llamakiln profile show chat --json"))
def show(name: ProfileName, as_json: Json = False) -> None:
    """Show a profile as written. For the command on its build: run --dry-run."""
    from llamakiln.cli.profile_view import show_profile
    from llamakiln.profiles.saved import load_profile

    show_profile(name, load_profile(name), as_json)


@profile.command(
    "set",
    epilog=examples(
        "llamakiln profile set chat context=64k gpus=1,0 tensor_split=3,2",
        "llamakiln profile set chat args='--jinja --temp 0.7' env.GGML_CUDA_PDL=0",
        "llamakiln profile set chat mmproj=",
    ),
)
def set_(
    name: ProfileName,
    settings: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE…", help="An empty value removes the key.")
    ],
    as_json: Json = False,
) -> None:
    """Change a profile's settings, keeping its comments."""
    from llamakiln.cli.profile_view import show_saved
    from llamakiln.launch.editing import assignments_in, edits_from
    from llamakiln.profiles.saved import edit_profile

    edits = edits_from(assignments_in(settings))
    show_saved("Saved", name, edit_profile(name, edits), as_json)


@profile.command(epilog=examples("EDITOR=nano llamakiln profile edit chat"))
def edit(name: ProfileName, as_json: Json = False) -> None:
    """Open a profile in your editor, and check it afterwards."""
    import os
    import shlex
    import subprocess

    from llamakiln.cli.profile_view import show_saved
    from llamakiln.findings import BadInput
    from llamakiln.profiles import saved as profiles

    path = profiles.existing_path(name)
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR")
    if not (editor or sys.stdin.isatty()):
        fix = f"Edit {path} yourself, or use: llamakiln profile set"
        raise BadInput("no-terminal", "There is no terminal for an editor.", fix)
    # As git does: the variable is a piece of shell, and the path is only an argument.
    line = (
        f"{editor or '$(command -v editor || command -v nano || echo vi)'} {shlex.quote(str(path))}"
    )
    if subprocess.run(["sh", "-c", line], stdout=sys.stderr if as_json else None).returncode:
        raise BadInput("editor-failed", "The editor failed.", f"Check EDITOR, or edit {path}.")
    saved = profiles.save_text(name, profiles.profile_text(name))
    show_saved("Saved", name, saved, as_json)


@profile.command(epilog=examples("llamakiln profile duplicate chat chat-long"))
def duplicate(name: ProfileName, new_name: _NewName, as_json: Json = False) -> None:
    """Copy a profile, with its comments and its key."""
    from llamakiln.cli.profile_view import show_saved
    from llamakiln.profiles.saved import duplicate_profile

    show_saved("Made", new_name, duplicate_profile(name, new_name), as_json)


@profile.command(epilog=examples("llamakiln profile rename chat coder"))
def rename(name: ProfileName, new_name: _NewName, as_json: Json = False) -> None:
    """Rename a profile, with its key, its runs, its place in groups and its start at boot."""
    from llamakiln.cli.profile_view import show_saved
    from llamakiln.housekeeping import profiles
    from llamakiln.profiles.saved import existing_path, load_profile

    existing_path(name)
    findings = profiles.rename(name, new_name)
    show_saved(f"Renamed {name} to", new_name, load_profile(new_name), as_json, findings)


@profile.command(epilog=examples("llamakiln profile remove chat --yes"))
def remove(name: ProfileName, yes: Yes = False, as_json: Json = False) -> None:
    """Delete a profile and its key. The model stays. A running one must be stopped first."""
    from llamakiln.profiles.saved import existing_path

    existing_path(name)
    remove_saved("profile", name, yes=yes, as_json=as_json)


def remove_saved(kind: str, name: str, *, yes: bool, as_json: bool) -> None:
    from llamakiln.cli import output
    from llamakiln.housekeeping import profiles

    profiles.check_removable(name)
    output.confirm(f"Remove the {kind} {name}?", yes=yes)
    profiles.remove(name)
    if as_json:
        return output.print_json({"ok": True, "name": name})
    return output.show(output.marked("ok", f"Removed {name}."))


@profile.command(
    epilog=examples(
        "llamakiln profile key chat", "pass show llm | llamakiln profile key chat --stdin"
    )
)
def key(
    name: ProfileName,
    stdin: Annotated[bool, switch("Read your own keys, one a line.", "--stdin")] = False,
    remove: Annotated[bool, switch("Go without a key.", "--remove")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Give a profile a new API key, in a file that only you can read."""
    from llamakiln.cli import output
    from llamakiln.cli.profile_view import show_saved
    from llamakiln.profiles import saved as profiles

    if profiles.load_profile(name).value("api_key_file"):
        output.confirm(f"Give up the key that {name} has now?", yes=yes)
    if remove:
        return show_saved("Saved", name, profiles.set_keys(name, None), as_json)
    saved = profiles.set_keys(name, keys_to_set(stdin=stdin))
    show_saved("Saved", name, saved, as_json)
    return output.say(f"The key is in {saved.api_key_file}, and holds from the next start.")


def keys_to_set(*, stdin: bool) -> list[str]:
    import getpass

    from llamakiln.profiles.secrets import new_key
    from llamakiln.toolbox.files import decode

    if not stdin:
        return [new_key()]
    typed = getpass.getpass("API key: ") if sys.stdin.isatty() else decode(sys.stdin.buffer.read())
    return typed.split()


@profile.command(
    epilog=examples("llamakiln profile check chat", "llamakiln profile check chat --build b8679")
)
def check(
    name: ServableName,
    build: Annotated[_Text, build_option("On another build.")] = None,
    as_json: Json = False,
) -> None:
    """Run the checks before launch, and start nothing."""
    from llamakiln.cli import output
    from llamakiln.launch.checking import check_launch, is_doubtful
    from llamakiln.store.builds import get_build

    prepared = check_launch(name, build=get_build(build) if build else None, ask_hub=True)
    if as_json:
        found = {"ok": prepared.ok, "build": prepared.build.name, "findings": prepared.findings}
        output.print_json(found)
    else:
        output.show_findings(prepared.findings)
        if prepared.ok and is_doubtful(prepared.findings):
            output.show(output.marked("note", f"{name} can be launched all the same."))
        elif prepared.ok:
            output.show(output.marked("ok", f"{name} can start on build {prepared.build.name}."))
    if not prepared.ok:
        raise typer.Exit(prepared.refusal().exit_status)


@profile.command(
    "import",
    epilog=examples(
        "llamakiln profile import ~/start.sh --name glimmer --adopt",
        "llamakiln profile import - --name pasted",
        "llamakiln profile import run.sh --name big -- its own arguments",
        "llamakiln profile import --running --name live",
    ),
)
def import_(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="A script, a unit or a command. - is standard input."),
    ] = None,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS…]", help="The script's $1, $2…")
    ] = None,
    name: Annotated[str | None, option("NAME", "[default: the file's]")] = None,
    running: Annotated[bool, switch("The server that is running.", "--running")] = False,
    pid: Annotated[int | None, option("N", "This running server.")] = None,
    entry: Annotated[str | None, option("NAME|LINE", "One of several servers in the file.")] = None,
    from_container: Annotated[
        bool, switch("Translate a container's mounts and port.", "--from-container")
    ] = False,
    adopt: Annotated[
        bool | None, typer.Option(help="Adopt its binary as a build. [default: ask]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a profile from the way you start a server now. Nothing in it is run.

    A router preset or a llama-swap file with several models becomes a group of profiles.
    """
    from llamakiln.cli.profile_view import show_saved
    from llamakiln.findings import BadInput
    from llamakiln.launch.making import save_imported
    from llamakiln.profiles.saved import check_new_name, free_name
    from llamakiln.transfer import importing

    if (file is not None) == (running or pid is not None):
        fix = "For a pasted command, give - as the file."
        raise BadInput("import-unsupported", "Give either a file, or --running or --pid.", fix)
    if name is not None:
        check_new_name(name)
    imported: importing.Imported | importing.ImportedGroup
    if file is None:
        imported = importing.import_process(pid)
    else:
        if file == Path("-") and sys.stdin.isatty():
            typer.echo("Paste the command, then press Enter and Ctrl+D.", err=True)
        imported = importing.import_file(
            file, entry=entry, arguments=arguments or (), from_container=from_container
        )
    name = name or free_name(entry or (file.stem if file else "running"))
    if isinstance(imported, importing.ImportedGroup):
        return _save_group(name, imported, adopt, as_json)
    adopting = _wants_adoption(imported, adopt, as_json)
    saved, findings = save_imported(name, imported, adopt_binary=adopting)
    extra = {"form": imported.form, "program": imported.program or imported.adopted_program}
    return show_saved(f"Imported the {imported.form} as", name, saved, as_json, findings, extra)


def _save_group(name: str, imported: "ImportedGroup", adopt: bool | None, as_json: bool) -> None:
    from llamakiln.cli.group_view import show_saved
    from llamakiln.launch.making import save_imported_group

    adopting = _wants_adoption(next(iter(imported.models.values())), adopt, as_json)
    findings = save_imported_group(name, imported, adopt_binary=adopting)
    verb = f"Imported the {imported.form} as the group"
    show_saved(verb, name, as_json, findings, {"form": imported.form})


def _wants_adoption(imported: "Imported", adopt: bool | None, as_json: bool) -> bool:
    from llamakiln.toolbox.text import plain

    if adopt is not None:
        return adopt
    asking = imported.program and not as_json and sys.stdin.isatty() and sys.stderr.isatty()
    question = plain(f"It runs {imported.program}. Adopt that as a build for this profile?")
    return bool(asking) and typer.confirm(question, default=True, err=True)


@profile.command(
    epilog=examples(
        "llamakiln profile export chat > chat.sh",
        "llamakiln profile export chat -o ~/.config/systemd/user/chat.service",
        "llamakiln profile export chat --format llama-swap",
    )
)
def export(
    name: ServableName,
    form: Annotated[
        str | None,
        option(
            "KIND",
            "script, systemd, llama-swap or preset. [default: by FILE's ending, or script]",
            "--format",
            "--as",
        ),
    ] = None,
    file: Annotated[Path | None, option("FILE", "Write a new file.", "--output", "-o")] = None,
    force: Annotated[bool, switch("Replace that file.", "--force")] = False,
    build: Annotated[str | None, build_option("For another build.")] = None,
    as_json: Json = False,
) -> None:
    """Write a profile out for use without llamakiln. A group is a preset or a llama-swap file."""
    from llamakiln.cli import output
    from llamakiln.profiles.groups import is_group
    from llamakiln.toolbox.files import write_new
    from llamakiln.transfer.exporting import export_saved, form_for
    from llamakiln.transfer.groups import export_group

    if is_group(name):
        form = form or form_for(file, "preset")
        result = export_group(name, form, build)
    else:
        form = form or form_for(file)
        result = export_saved(name, form, {"build": build} if build else {})
    if file:
        write_new(file, result.text, executable=form == "script", replace=force)
        output.say(output.marked("ok", f"Wrote {file}."))
    if as_json:
        output.print_json({"ok": True, "format": form, "path": file, **dict(result)})
    else:
        sys.stdout.write("" if file else result.text)
        output.show_findings(result.findings, output.err)
