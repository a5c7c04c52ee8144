"""`toolchain`: toolkits, compilers and helpers, fetched into llamakiln's own folder."""

from typing import Annotated

import typer

from llamakiln.cli.options import Json, Yes, build_option, examples, option, switch, taking

commands = typer.Typer()
toolchain = typer.Typer(no_args_is_help=True)
commands.add_typer(toolchain, name="toolchain", help="Fetch, list and remove CUDA and GCC.")


def _complete(incomplete: str) -> list[str]:
    from llamakiln import paths

    names = (path.name for path in paths.toolchains_dir().glob("[!.]*"))
    return sorted(name for name in names if name.startswith(incomplete))


@toolchain.command(
    epilog=examples(
        "llamakiln toolchain install",
        "llamakiln toolchain install --toolkit 12.9 --gcc 14",
        "llamakiln toolchain install --target laptop.json",
    )
)
@taking("target")
def install(
    context: typer.Context,
    toolkit: Annotated[str | None, option("VERSION", "A CUDA release, as in 12.9.")] = None,
    gcc: Annotated[int | None, option("N", "A major version of GCC.", min=8, max=99)] = None,
    runtime_for: Annotated[
        str | None, build_option("Only the CUDA libraries that this build lacks.")
    ] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Fetch what is named, or else what the plan offers, and prove it by a test compile.

    It needs no root. git, ccache and OpenSSL come along where they are missing.
    """
    from llamakiln.builder import on_request
    from llamakiln.builder.choices import choices_from
    from llamakiln.cli import output
    from llamakiln.cli.progress_view import building
    from llamakiln.findings import errors_in
    from llamakiln.machine.detect import detect
    from llamakiln.views import toolchains as describe

    if runtime_for and (toolkit or gcc or context.params["target"]):
        raise typer.BadParameter("--runtime-for takes no --toolkit, --gcc or --target")
    given = yes or not output.can_ask()  # in a script, this command is itself the consent
    if runtime_for:
        return _install_runtime(runtime_for, given=given, as_json=as_json)
    choices = choices_from({"target": context.params["target"]})
    with building(verbose=False) as view:
        consent = view.consent(given=given)
        assert consent
        done = on_request.install(detect(), choices, consent, view, toolkit=toolkit, gcc=gcc)
    findings = errors_in(done.prepared.plan.findings)
    if as_json:
        fetched = describe.document(done.toolchain) if done.toolchain else {"name": None}
        passed = done.prepared.test_compile_passed
        output.print_json({"ok": done.ok, **fetched, "trial_passed": passed, "findings": findings})
    else:
        for kind, line in describe.outcome(done):
            output.show(output.marked(kind, line))
        output.show_findings(findings)
    raise typer.Exit(0 if done.ok else 1)


def _install_runtime(name: str, *, given: bool, as_json: bool) -> None:
    from llamakiln.builder.runtimes import missing_runtime, supply_runtime
    from llamakiln.cli import output
    from llamakiln.cli.progress_view import building
    from llamakiln.findings import Cancelled
    from llamakiln.machine.detect import detect_gpus
    from llamakiln.store.builds import get_build

    with building(verbose=False) as view:
        build = supply_runtime(get_build(name), detect_gpus(), view.consent(given=given), view)
    if missing_runtime(build):
        raise Cancelled(message="Nothing was fetched.")
    if as_json:
        folders = build.manifest.library_dirs
        output.print_json({"ok": True, "build": build.name, "library_dirs": folders})
    else:
        output.show(output.marked("ok", f"{build.name} has the CUDA libraries that it needs."))


@toolchain.command("list", epilog=examples("llamakiln toolchain list --json"))
def list_toolchains(as_json: Json = False) -> None:
    """List what has been fetched."""
    from llamakiln.cli import output
    from llamakiln.machine.fetched import toolchains
    from llamakiln.views import toolchains as describe

    fetched = toolchains()
    if as_json:
        output.print_json([describe.document(one) for one in fetched])
    elif fetched:
        output.show_table(describe.HEADERS, map(describe.row, fetched))
    else:
        output.show(
            "Nothing has been fetched. To fetch what is missing: llamakiln toolchain install"
        )


@toolchain.command(epilog=examples("llamakiln toolchain remove cuda12.9-gcc14"))
def remove(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A toolchain's name.", autocompletion=_complete)
    ],
    force: Annotated[bool, switch("Although a rebuild would need it.", "--force")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Remove one. It stays if a build needs its libraries to run."""
    from llamakiln.cli import output
    from llamakiln.housekeeping import toolchains

    toolchains.check_removable(name, force=force)
    output.confirm(f"Remove {name}?", yes=yes)
    toolchains.remove(name, force=force)
    if as_json:
        output.print_json({"ok": True, "removed": name})
    else:
        output.show(f"Removed {name}.")
