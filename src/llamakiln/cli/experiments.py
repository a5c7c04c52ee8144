"""`upgrade`, `bisect`, `compare` and `tune`."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from llamakiln.cli.options import (
    TOOLS,
    TRIAL,
    Jobs,
    Json,
    Verbose,
    choices_given,
    complete_build,
    complete_profile,
    examples,
    option,
    profile_argument,
    switch,
    taking,
)

if TYPE_CHECKING:
    from llamakiln.experiments.records import Orders
    from llamakiln.experiments.upgrade import Upgrade
    from llamakiln.verify.requests import TrialPlan

AnyOrders = TypeVar("AnyOrders", bound="Orders")

Profiles = Annotated[
    list[str] | None,
    option(
        "PROFILE", "Try this one. Default: all.", "--profile", "-p", autocompletion=complete_profile
    ),
]
Resume = Annotated[bool, switch("Go on with the one that was interrupted.", "--resume")]

Last = Annotated[bool, switch("Show the last outcome again. Nothing is run.", "--last")]

commands = typer.Typer()

_End = Annotated[
    str | None, option("REF|BUILD", "A tag, a commit or a build.", autocompletion=complete_build)
]


def _plan_from(given: dict[str, Any]) -> "TrialPlan":
    from llamakiln.verify.requests import plan_from

    plan = plan_from(given["request"], given["judge"])
    return plan.replace(rounds=given.get("rounds", 1), silence_seconds=given["hang_after"])


def _with_common_options(orders: AnyOrders, given: dict[str, Any]) -> AnyOrders:
    """With the options that also apply to orders which are being resumed."""
    from llamakiln.experiments.experiment import discard

    if given["fresh"]:
        discard(orders.kind)
    return orders.replace(stop_running=given["stop_running"] or orders.stop_running)


@commands.command(
    epilog=examples(
        "llamakiln upgrade --check",
        "llamakiln upgrade --stop-running",
        "llamakiln upgrade --ref master --profile chat --request long-chat.json",
        "llamakiln upgrade --check --model ~/models/new.gguf",
    )
)
@taking(*TRIAL, "rounds", *TOOLS)
def upgrade(
    context: typer.Context,
    check: Annotated[bool, switch("Only show what is new.", "--check", "--dry-run")] = False,
    model: Annotated[list[Path] | None, option("FILE", "Say which tag knows this model.")] = None,
    profile: Profiles = None,
    build: Annotated[
        str, option("NAME", "Upgrade this one, such as a fork, for the profiles that name it.")
    ] = "current",
    source: Annotated[str | None, option("URL|DIR", "Default: that build's.")] = None,
    ref: Annotated[
        str | None,
        option(
            "REF",
            "A tag, branch or commit, or the line to follow from now on: stable or nightly. "
            "Default: the newest on your line, or on the branch being followed.",
        ),
    ] = None,
    repeats: Annotated[
        int, typer.Option(metavar="N", min=2, max=100, help="Launches of each build.")
    ] = 3,
    tolerance: Annotated[
        float, typer.Option(metavar="PERCENT", min=0, max=100, help="Accept this much slowdown.")
    ] = 5,
    jobs: Jobs = None,
    resume: Resume = False,
    last: Last = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Move to a newer llama.cpp, if your profiles pass on it.

    It is built with the current recipe. Each profile is then launched on the old build and the
    new, and sent real requests.
    """
    from llamakiln.cli.experiment_view import show_page, watching
    from llamakiln.experiments import records
    from llamakiln.experiments import upgrade as procedure
    from llamakiln.experiments.upgrade import Upgrade, UpgradeOrders
    from llamakiln.machine.detect import detect
    from llamakiln.toolbox.files import user_path
    from llamakiln.views.experiments import upgrade_page

    if last:
        _finish_upgrade(records.last_outcome("upgrade", Upgrade), as_json)
    if resume:
        orders = records.orders_to_resume(UpgradeOrders)
    else:
        orders = UpgradeOrders(
            choices=choices_given(
                {**context.params, "ref": None}, procedure.upgrade_choices(build)
            ),
            build=build,
            ref=ref,
            jobs=jobs,
            profiles=tuple(profile or ()),
            models=tuple(map(user_path, model or ())),
            plan=_plan_from(context.params),
            repeats=repeats,
            tolerance=tolerance / 100,
        )
    given = context.params | ({"fresh": False} if check else {})
    orders, machine = _with_common_options(orders, given), detect()
    with watching(verbose=verbose) as watcher:
        outcome = procedure.check_for_upgrade(orders, machine, watcher, only_look=check)
    if not check:
        if outcome.verdict == "available" and not as_json:
            show_page(upgrade_page(outcome))
        with watching(verbose=verbose) as watcher:
            outcome = procedure.upgrade(orders, machine, watcher, outcome)
    _finish_upgrade(outcome, as_json, context.params["request"])


def _upgrade_document(outcome: "Upgrade") -> dict[str, Any]:
    from llamakiln.cli.fixes import command_for

    fix = outcome.bisect_fix
    return outcome.model_dump(mode="json") | {"bisect_command": command_for(fix) if fix else None}


def _finish_upgrade(outcome: "Upgrade", as_json: bool, request: str | None = None) -> None:
    from llamakiln.cli import output
    from llamakiln.cli.experiment_view import show_page
    from llamakiln.cli.fixes import command_for
    from llamakiln.views.experiments import upgrade_page

    if as_json:
        output.print_json(_upgrade_document(outcome))
        raise typer.Exit(0 if outcome.ok else 1)
    show_page(upgrade_page(outcome, most_commits=None))
    if fix := outcome.bisect_fix:
        same_request = f" --request {shlex.quote(str(request))}" if request else ""
        output.show(f"  Find the commit with: {command_for(fix)}{same_request}")
    if not outcome.is_current and outcome.new:
        verb, build = ("Go back", outcome.old) if outcome.ok else ("Use it anyway", outcome.new)
        output.show(f"  {verb} with: llamakiln profile set NAME build={build}")
    elif outcome.verdict == "upgraded" and outcome.old:
        output.show("  Go back at any time with: llamakiln builds rollback")
    elif not outcome.ok:
        output.show(f"  Use it all the same with: llamakiln builds use {outcome.new}")
    raise typer.Exit(0 if outcome.ok else 1)


@commands.command(
    epilog=examples(
        "llamakiln bisect --good b8679 --bad b8685 --profile chat --stop-running",
        "llamakiln bisect --good current --bad master --profile chat --judge ./check.sh",
        "llamakiln bisect --resume",
        "llamakiln bisect --last --revert",
    )
)
@taking(*TRIAL, "rounds", "like", *TOOLS, "program", "gpu", "force")
def bisect(
    context: typer.Context,
    good: _End = None,
    bad: _End = None,
    profile: Annotated[
        str | None,
        option(
            "PROFILE",
            "The one that shows the fault.",
            "--profile",
            "-p",
            autocompletion=complete_profile,
        ),
    ] = None,
    source: Annotated[
        str | None, option("URL|DIR", "Default: that of the builds named, or of the current one.")
    ] = None,
    repeats: Annotated[
        int | None,
        option("N", "Launches of each commit. Default: as the fault needs.", min=1, max=100),
    ] = None,
    revert: Annotated[
        bool, switch("Then upgrade to the newest source without the culprit.", "--revert")
    ] = False,
    jobs: Jobs = None,
    resume: Resume = False,
    last: Last = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Find the commit that brought in a fault or a slowdown.

    Both ends are confirmed first. Its builds are temporary, and your checkout is never changed.
    """
    from llamakiln.cli import output
    from llamakiln.cli.experiment_view import show_page, watching
    from llamakiln.experiments import records
    from llamakiln.experiments.bisect import procedure
    from llamakiln.experiments.bisect.commits import bisect_choices
    from llamakiln.experiments.bisect.judging import Bisection, BisectOrders
    from llamakiln.experiments.bisect.procedure import revert_culprit
    from llamakiln.machine.detect import detect
    from llamakiln.views.experiments import bisect_page

    stop_running = context.params["stop_running"]
    if last:
        found = records.last_outcome("bisect", Bisection)
    else:
        if resume:
            orders = records.orders_to_resume(BisectOrders)
        elif good and bad and profile:
            orders = BisectOrders(
                good=good,
                bad=bad,
                profile=profile,
                choices=choices_given(context.params, bisect_choices(good, bad)),
                jobs=jobs,
                plan=_plan_from(context.params),
                repeats=repeats,
            )
        else:
            raise typer.BadParameter("give --good, --bad and --profile; or --resume, or --last")
        orders = _with_common_options(orders, context.params)
        stop_running = orders.stop_running
        with watching(verbose=verbose) as watcher:
            found = procedure.bisect(orders, detect(), watcher)
    if not as_json:
        show_page(bisect_page(found))
    reverted = None
    if revert and found.ok:
        with watching(verbose=verbose) as watcher:
            reverted = revert_culprit(found, detect(), watcher, stop_running=stop_running)
    if as_json:
        output.print_json(
            {**found.model_dump(mode="json"), "reverted": reverted and _upgrade_document(reverted)}
        )
    elif reverted:
        _finish_upgrade(reverted, as_json)
    elif found.ok:
        output.show("  Rebuild the newest source without it: llamakiln bisect --last --revert")
        output.show(f"  Write it up for the maintainers: llamakiln report {found.profile}")
    raise typer.Exit(0 if (reverted or found).ok else 1)


class _Goal(StrEnum):
    BALANCED = "balanced"
    GENERATION = "generation"
    PROMPT = "prompt"


@commands.command(
    epilog=examples(
        "llamakiln compare",
        "llamakiln compare current b8685-cuda12.8 --profile chat --profile coder",
        "llamakiln compare --matrix",
    )
)
@taking(*TRIAL, "rounds")
def compare(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[BUILD]...",
            help="The first is the yardstick. Default: the current build and the newest three.",
            autocompletion=complete_build,
            show_default=False,
        ),
    ] = None,
    build: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    profile: Profiles = None,
    repeats: Annotated[
        int, typer.Option(metavar="N", min=1, max=100, help="Launches of each build.")
    ] = 3,
    matrix: Annotated[
        bool, switch("Show every stored result. Nothing is run.", "--matrix")
    ] = False,
    resume: Resume = False,
    as_json: Json = False,
) -> None:
    """Set builds side by side, on your profiles.

    Shows the verdict, tok/s with their spread, and peak memory. Each result is stored with the
    driver's version, and goes into `report`.
    """
    from llamakiln.cli import output
    from llamakiln.cli.experiment_view import show_page, watching
    from llamakiln.experiments import compare as procedure
    from llamakiln.experiments import records
    from llamakiln.experiments.compare import stored_cells
    from llamakiln.machine.detect import detect_gpus
    from llamakiln.views.experiments import comparison_page, matrix_page

    named = [*(names or ()), *(build or ())]
    if matrix:
        cells = [cell for cell in stored_cells(profile or ()) if not named or cell.build in named]
        ok, page = True, matrix_page(cells)
    else:
        if resume:
            orders = records.orders_to_resume(procedure.CompareOrders)
        else:
            orders = procedure.CompareOrders(
                builds=tuple(named),
                profiles=tuple(profile or ()),
                plan=_plan_from(context.params),
                repeats=repeats,
            )
        orders = _with_common_options(orders, context.params)
        with watching() as watcher:
            outcome = procedure.compare(orders, detect_gpus(), watcher)
        cells, ok, page = list(outcome.cells), outcome.ok, comparison_page(outcome.cells)
    if as_json:
        output.print_json({"ok": ok, "cells": cells})
    else:
        show_page(page)
    raise typer.Exit(0 if ok else 1)


@commands.command(
    epilog=examples(
        "llamakiln tune chat",
        "llamakiln tune chat --budget 30m --goal generation --stop-running --save chat-fast",
        "llamakiln tune --last --save chat-fast",
    )
)
@taking(*TRIAL)
def tune(
    context: typer.Context,
    profile: Annotated[str | None, profile_argument("A profile's name.", "PROFILE")] = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="As in 90s, 10m or 1h.")] = "10m",
    goal: Annotated[_Goal, typer.Option(help="Which speed matters.")] = _Goal.BALANCED,
    lossy: Annotated[
        bool, switch("Also try quantised caches, which cost some quality.", "--lossy")
    ] = False,
    save: Annotated[str | None, option("NAME", "Save the winner as this new profile.")] = None,
    build: Annotated[
        str | None, option("BUILD", "Default: the profile's.", autocompletion=complete_build)
    ] = None,
    repeats: Annotated[
        int, typer.Option(metavar="N", min=2, max=100, help="Launches of each finalist.")
    ] = 3,
    resume: Resume = False,
    last: Last = False,
    as_json: Json = False,
) -> None:
    """Search for a profile's fastest settings, in a given time.

    Tries the split, micro-batch, flash attention, threads and experts on the CPU, where they fit.
    A gain within the noise is a tie. The profile is never changed.
    """
    from llamakiln.cli import output
    from llamakiln.cli.experiment_view import show_page, watching
    from llamakiln.experiments import records
    from llamakiln.experiments.tune import procedure
    from llamakiln.experiments.tune.procedure import TuneOrders, Tuning
    from llamakiln.machine.detect import detect_gpus
    from llamakiln.profiles.saved import check_new_name
    from llamakiln.verify.requests import seconds_from
    from llamakiln.views.experiments import tuning_page

    if save:
        check_new_name(save)
    if last:
        outcome = records.last_outcome("tune", Tuning)
        if profile not in (None, outcome.profile):
            raise typer.BadParameter(f"the last profile to be tuned was {outcome.profile}")
    else:
        if resume:
            orders = records.orders_to_resume(TuneOrders)
        elif profile:
            orders = TuneOrders(
                profile=profile,
                build=build,
                seconds=seconds_from(budget),
                goal=goal.value,
                lossy=lossy,
                plan=_plan_from(context.params),
                repeats=repeats,
            )
        else:
            raise typer.BadParameter("name a profile; or give --resume, or --last")
        orders = _with_common_options(orders, context.params)
        with watching() as watcher:
            outcome = procedure.tune(orders, detect_gpus(), watcher)
    saved = save if outcome.improved else None
    if saved:
        outcome.save_as(saved)
    if as_json:
        output.print_json({**outcome.model_dump(mode="json"), "saved": saved})
    else:
        show_page(tuning_page(outcome))
        if saved:
            output.show(output.marked("ok", f"Saved as {saved}. Start it: llamakiln run {saved}"))
        elif outcome.improved:
            output.show("  Keep them with: llamakiln tune --last --save NAME")
        elif save:
            output.show(f"  So {save} was not saved.")
    raise typer.Exit(0 if outcome.ok else 1)
