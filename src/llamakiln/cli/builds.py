"""`builds`: the store of finished builds."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from llamakiln.cli import inspect
from llamakiln.cli.inspect import WithModel, WithProfile
from llamakiln.cli.options import (
    BuildName,
    Fetch,
    Jobs,
    Json,
    MachineFile,
    Verbose,
    Yes,
    build_option,
    complete_build,
    complete_profile,
    examples,
    option,
    switch,
)

if TYPE_CHECKING:
    from llamakiln.store.manifest import Build

commands = typer.Typer()
builds = typer.Typer(
    help="List, choose, compare, remove, adopt and move finished builds.",
    no_args_is_help=True,
    epilog=examples("llamakiln builds list", "llamakiln builds use b8679"),
)
commands.add_typer(builds, name="builds")

NewName = Annotated[str | None, option("N", "The name to give it.", "--name")]


def _record(build: "Build") -> dict[str, Any]:
    from llamakiln.store.builds import current_name
    from llamakiln.store.results import results_of
    from llamakiln.toolbox.files import folder_size

    return build.manifest.model_dump(mode="json") | {
        "name": build.name,
        "path": build.path,
        "server": build.server,
        "current": build.name == current_name(),
        "size_bytes": folder_size(build.path),
        "machines": results_of(build),
    }


def _done(build: "Build", message: str, as_json: bool) -> None:
    from llamakiln.cli import output

    if as_json:
        output.print_json(_record(build))
    else:
        output.show(output.marked("ok", message))


@builds.command("add-kernels", epilog=examples("llamakiln builds add-kernels coder"))
def add_kernels(
    profile: Annotated[
        str,
        typer.Argument(
            metavar="PROFILE|MODEL", help="What is to run on it.", autocompletion=complete_profile
        ),
    ],
    build: Annotated[str | None, build_option("Default: the one that it uses.")] = None,
    name: NewName = None,
    jobs: Jobs = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Compile the kernels that a profile needs and its tailored build lacks.

    The rest comes from the compiler cache. The new build takes the old one's place.
    """
    from llamakiln.cli import output
    from llamakiln.cli.progress_view import building
    from llamakiln.launch.tailoring import addition_for, build_in_place_of
    from llamakiln.machine.detect import detect
    from llamakiln.views.builds import kernels_added, nothing_to_add

    old, choices = addition_for(profile, build)
    if choices is None:
        _done(old, nothing_to_add(old, profile), as_json)
        return
    with building(verbose=verbose) as view:
        new = build_in_place_of(old, detect(), choices, name=name, jobs=jobs, listener=view)
    _done(new, kernels_added(old, new), as_json)
    if not as_json and not new.manifest.has_source_of(old.manifest):
        output.show(f"  Make the new one current with: llamakiln builds use {new.name}")


@builds.command("list", epilog=examples("llamakiln builds list --machine laptop.json"))
def list_builds(machine: MachineFile = None, as_json: Json = False) -> None:
    """List the builds, newest first, and how each stands with this machine."""
    from llamakiln.cli import output
    from llamakiln.machine.detect import machine_from
    from llamakiln.store.adopt import installed_servers
    from llamakiln.views.builds import overview

    entries = overview(machine_from(machine, gpus_only=True))
    if as_json:
        output.print_json(entries)
    elif not entries:
        found = shlex.quote(str(next(iter(installed_servers()), "PATH")))
        output.show(f"No builds yet. Run llamakiln build, or llamakiln builds adopt {found}")
    else:
        rows = []
        for one in entries:
            name = f"{'●' if one.current else ' '} {one.name}"
            here = output.marked(one.severity, one.standing)
            rows.append((name, one.revision, one.code, one.size, one.made, here))
        output.show_table(("  Build", "Source", "Code", "Size", "Made", "Here"), rows)


@builds.command(epilog=examples("llamakiln builds show current --json"))
def show(name: BuildName = "current", as_json: Json = False) -> None:
    """Show a build's manifest, and its status on each machine."""
    from llamakiln.cli import output
    from llamakiln.store.builds import get_build
    from llamakiln.toolbox.text import size
    from llamakiln.views.builds import all_facts

    build = get_build(name)
    record = _record(build)
    if as_json:
        output.print_json(record)
        return
    output.show(build.name + (" (current)" if record["current"] else ""), "bold")
    facts = all_facts(build) | {"Size": size(record["size_bytes"])}
    output.show_table(("", ""), ((output.text(k, "dim"), v) for k, v in facts.items()), indent=2)
    for result in record["machines"]:
        output.show(output.marked(result.mark, result.summary))
        for failure in reversed(result.failures[:-1]):  # the summary has the latest
            output.show(f"  It also {failure.told}. {failure.message}")
    if not record["machines"]:
        output.show(f"Not tried anywhere yet. Run: llamakiln verify {build.name}")


def _make_current(name: str | None, yes: bool, as_json: bool) -> None:
    from llamakiln.cli import output
    from llamakiln.store.choosing import make_current, objections_to
    from llamakiln.views.builds import now_current

    asked_about = objections_to(name) if output.can_ask() and not yes else []
    if asked_about:
        output.show_findings(asked_about, output.err)
        output.confirm("Make it current all the same?")
    build, findings = make_current(name)
    _done(build, now_current(build), as_json)
    output.show_findings([one for one in findings if one not in asked_about], output.err)


@builds.command(epilog=examples("llamakiln builds use b8679"))
def use(name: BuildName, yes: Yes = False, as_json: Json = False) -> None:
    """Make a build the current one. On a terminal it asks first, if the build fails here."""
    _make_current(name, yes, as_json)


@builds.command(epilog=examples("llamakiln builds rollback"))
def rollback(yes: Yes = False, as_json: Json = False) -> None:
    """Go back to the build that was current before. Repeat it to go further back."""
    _make_current(None, yes, as_json)


@builds.command(epilog=examples("llamakiln builds remove b8600 b8650"))
def remove(
    names: Annotated[list[str], typer.Argument(metavar="BUILD...", autocompletion=complete_build)],
    force: Annotated[
        bool, switch("Even if it is current, or a profile names it.", "--force")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete builds. One that a server or other work is using is never deleted."""
    from llamakiln.cli import output
    from llamakiln.housekeeping import removing
    from llamakiln.store.builds import current_name
    from llamakiln.toolbox.text import listed

    names = list(dict.fromkeys(removing.check_removable(name, force=force) for name in names))
    output.confirm(f"Delete {listed(names)}?", yes=yes)
    was_current = current_name() in names
    for name in names:
        removing.remove(name, force=force)
    if as_json:
        output.print_json({"removed": names, "current": current_name()})
        return
    current = f" The current build is now {current_name() or 'none'}." if was_current else ""
    output.show(output.marked("ok", f"Removed {listed(names)}.{current}"))


@builds.command(
    epilog=examples("llamakiln builds prune --dry-run", "llamakiln builds prune --keep 3")
)
def prune(
    keep: Annotated[int, typer.Option(min=0, metavar="N", help="Also keep the N newest.")] = 1,
    dry_run: Annotated[bool, switch("Only say what would go.", "--dry-run")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete the builds that no profile, server or rollback needs."""
    from llamakiln.cli import output
    from llamakiln.housekeeping import removing
    from llamakiln.toolbox.text import counted, listed, size

    outcome = removing.plan_pruning(keep)
    if outcome.removed and not dry_run:
        output.confirm(f"Delete {listed(outcome.removed)} ({size(outcome.freed)})?", yes=yes)
        outcome = removing.prune(outcome, keep)
    if as_json:
        output.print_json({**dict(outcome), "freed_bytes": outcome.freed, "dry_run": dry_run})
        return
    verb = "would remove" if dry_run else "removed"
    rows = [(verb, name, size(taken)) for name, taken in outcome.removed.items()]
    output.show_table(("", "", ""), rows + [("kept", *kept) for kept in outcome.kept.items()])
    total = f"{verb.capitalize()} {counted(len(outcome.removed), 'build')}, {size(outcome.freed)}."
    output.show(total if outcome.removed else "There is nothing to prune.")


@builds.command(epilog=examples("llamakiln builds diff b8679 b8685"))
def diff(first: BuildName, second: BuildName = "current", as_json: Json = False) -> None:
    """Show how two builds' recipes differ."""
    from llamakiln.cli import output
    from llamakiln.store.builds import get_build
    from llamakiln.views.builds import differences

    one, other = get_build(first), get_build(second)
    found = differences(one.manifest, other.manifest)
    if as_json:
        output.print_json({"first": one.name, "second": other.name, "differences": found})
    elif found:
        output.show_table(("", one.name, other.name), (difference.row for difference in found))
    else:
        output.show(f"Nothing recorded differs between {one.name} and {other.name}.")


@builds.command(epilog=examples("llamakiln builds log b8685 | less"))
def log(name: BuildName = "current", as_json: Json = False) -> None:
    """Print the log that a build was made with."""
    from llamakiln.cli import output
    from llamakiln.findings import Refused
    from llamakiln.store.builds import get_build
    from llamakiln.toolbox.text import plain

    build = get_build(name)
    if not build.log.is_file():
        raise Refused("log-missing", f"{build.name} has no log: llamakiln did not build it.")
    with build.log.open(errors="replace") as file:
        lines = (plain(line.rstrip("\n")) for line in file)
        if as_json:
            output.print_json({"name": build.name, "path": build.log, "lines": list(lines)})
            return
        for line in lines:
            print(line)


@builds.command(
    epilog=examples(
        "llamakiln builds adopt ~/llama.cpp/build --name mine",
        "llamakiln builds adopt ~/.llama-app/llama",
        "llamakiln builds adopt /usr/bin/llama-server --name packaged",
    )
)
def adopt(
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="[PATH]",
            help="A llama-server or llama, or its build folder. Default: the one installed.",
        ),
    ] = None,
    name: NewName = None,
    as_json: Json = False,
) -> None:
    """Take in an existing llama-server. Your own is copied; a package's stays in place."""
    from llamakiln.store import adopt as adoption

    build = adoption.adopt(path or adoption.only_installed(), name)
    _done(build, adoption.adoption_message(build), as_json)


@builds.command(epilog=examples("llamakiln builds export b8679 /mnt/usb"))
def export(
    name: BuildName = "current",
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="By default NAME.tar.gz, here.")
    ] = None,
    output_file: Annotated[
        Path | None, option("FILE", "The same as FILE.", "--output", "-o")
    ] = None,
    force: Annotated[bool, switch("Replace an existing file.", "--force")] = False,
    as_json: Json = False,
) -> None:
    """Write a build, with its manifest and its log, to one archive."""
    from llamakiln.cli import output
    from llamakiln.store.archive import export_build
    from llamakiln.store.builds import get_build
    from llamakiln.toolbox.files import sha256, user_path
    from llamakiln.toolbox.text import size

    build = get_build(name)
    archive = export_build(build, user_path(output_file or file or "."), replace=force)
    taken = archive.stat().st_size
    if as_json:
        facts = {"name": build.name, "path": archive, "size_bytes": taken}
        output.print_json(facts | {"sha256": sha256(archive)})
        return
    output.show(output.marked("ok", f"Wrote {archive} ({size(taken)})."))
    output.show(f"  On the other machine: llamakiln builds import {archive.name}")


@builds.command("import", epilog=examples("llamakiln builds import b8679.tar.gz --profile chat"))
def import_archive(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An archive from builds export.")],
    name: NewName = None,
    profile: WithProfile = None,
    model: WithModel = None,
    fetch: Fetch = False,
    as_json: Json = False,
) -> None:
    """Check an exported build, take it in and verify it here. This runs its programs.

    On a terminal it offers to fetch the CUDA runtime, if this machine lacks it.
    """
    from llamakiln.builder.runtimes import supply_runtime
    from llamakiln.cli import output
    from llamakiln.cli.progress_view import building
    from llamakiln.machine.detect import detect
    from llamakiln.store.archive import import_build
    from llamakiln.toolbox.files import user_path

    to_try, machine = inspect.profile_to_try(profile, model), detect()
    build = import_build(user_path(file), name, machine)
    (output.say if as_json else output.show)(f"Imported {build.name}.")
    with building(verbose=False) as view:
        build = supply_runtime(build, machine, view.consent(given=fetch), view)
    verification = inspect.verify_and_show(build, machine, profile, to_try, as_json)
    if as_json:
        output.print_json(_record(build) | inspect.verification_document(verification))
    raise typer.Exit(0 if verification.ok else 1)


@builds.command(
    epilog=examples(
        "llamakiln builds mark b8679 planned --machine laptop.json",
        'llamakiln builds mark b8685 excluded --note "Xid 43 on the second request"',
    )
)
def mark(
    name: BuildName,
    status: Annotated[Literal["planned", "excluded"], typer.Argument(metavar="planned|excluded")],
    machine: Annotated[Path | None, option("FILE", "The machine meant, if not this one.")] = None,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why.")] = "",
    as_json: Json = False,
) -> None:
    """Record that a build is, or is not, meant for a machine. Only real answers make it tested."""
    from llamakiln.machine.detect import machine_from
    from llamakiln.store import results
    from llamakiln.store.builds import get_build

    build = get_build(name)
    result = results.mark(build, machine_from(machine, gpus_only=True), status, note)
    _done(build, result.summary, as_json)
