"""`explain` and `report`: the cause of a failure, and what to tell the maintainers."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from llamakiln.cli.options import Json, complete_profile, examples, option, profile_argument, switch

if TYPE_CHECKING:
    from io import BufferedReader

    from llamakiln.findings import Finding

commands = typer.Typer()


@commands.command(
    epilog=examples(
        "llamakiln explain build.log",
        "docker logs llama 2>&1 | llamakiln explain -",
        "journalctl -k | llamakiln explain - --json",
        "llamakiln explain --profile chat",
    )
)
def explain(
    log: Annotated[
        Path | None,
        typer.Argument(metavar="FILE|-", help="A build, server or kernel log; - for a pipe."),
    ] = None,
    profile: Annotated[
        str | None,
        option(
            "NAME",
            "Explain why this profile fails, with fixes for this machine.",
            autocompletion=complete_profile,
        ),
    ] = None,
    apply: Annotated[
        str | None, option("FIX", "With --profile: make a fix that it offers.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the first cause of a failure in any log, and say what to do."""
    import sys

    from llamakiln.diagnose.explain import explain_log
    from llamakiln.diagnose.reader import open_log

    if log and profile:
        raise typer.BadParameter("name a log or a profile, not both")
    if profile:
        return _apply(profile, apply, as_json) if apply else _explain_profile(profile, as_json)
    if apply:
        raise typer.BadParameter("--apply needs --profile")
    if log and str(log) != "-":
        with open_log(log) as file:
            return _show(explain_log(file), as_json)
    if sys.stdin.isatty():
        if not log:
            raise typer.BadParameter("name a log, or - to paste one, or use --profile")
        typer.echo("Paste the log, then press Ctrl+D.", err=True)
    return _show(explain_log(cast("BufferedReader", sys.stdin.buffer)), as_json)


def _show(findings: "tuple[Finding, ...]", as_json: bool) -> None:
    from llamakiln.cli import output
    from llamakiln.findings.catalogue import cause_of

    if as_json:
        return output.print_json({"findings": findings})
    if not findings:
        output.show(output.marked("ok", "No failure is to be seen."))
    output.show_findings(findings[:1])
    if findings and (cause := cause_of(findings[0])):
        output.show(f"  Why ({cause.stage}): {cause.why}", "dim")
    return output.show_findings(findings[1:])


def _explain_profile(name: str, as_json: bool) -> None:
    from llamakiln.cli import output
    from llamakiln.cli.fixes import documents_of
    from llamakiln.launch.run import trouble_with

    failure = trouble_with(name)
    if as_json:
        findings, fixes = (failure.findings, documents_of(failure.fixes)) if failure else ((), [])
        output.print_json({"findings": findings, "fixes": fixes, "log": failure and failure.log})
    else:
        _show(failure.findings_beside_fixes if failure else (), as_json=False)
        output.show_fixes(failure.fixes if failure else ())


def _apply(name: str, wanted: str, as_json: bool) -> None:
    from llamakiln.advice.fixes import EditProfile, RollBack
    from llamakiln.cli import output
    from llamakiln.findings import BadInput
    from llamakiln.launch.run import fix_named

    fix = fix_named(name, wanted)
    if not isinstance(fix, EditProfile | RollBack):
        raise BadInput("fix-missing", "That fix is a new build.", fix)
    done = fix.apply()
    if as_json:
        return output.print_json({"ok": True, "changes": fix.changes})
    for line in filter(None, (*fix.changes, fix.caveat)):
        output.show(line, "dim")
    return output.show(output.marked("ok", f"{done} Launch it with: llamakiln run {name}"))


@commands.command(
    epilog=examples(
        "llamakiln report chat > report.md",
        "llamakiln report chat --reproduce",
        "llamakiln report --log build.log",
    )
)
def report(
    profile: Annotated[
        str | None, profile_argument("Default: the server or build that failed last.")
    ] = None,
    log: Annotated[Path | None, option("FILE", "Report on this log instead.")] = None,
    reproduce: Annotated[
        bool, switch("Launch it again, to find requests that reproduce it.", "--reproduce")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write the Markdown that a llama.cpp maintainer would ask for.

    Home paths, host names, keys and prompts are removed. Nothing is sent anywhere.
    """
    import sys

    from llamakiln.cli import output
    from llamakiln.machine.detect import detect
    from llamakiln.report.sections import write_report
    from llamakiln.report.subject import gather

    subject = gather(detect(), profile, log)
    markdown = write_report(subject.reproduced(output.say) if reproduce else subject)
    if as_json:
        output.print_json({"markdown": markdown})
    else:
        sys.stdout.write(markdown)
