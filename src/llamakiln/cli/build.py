"""`plan` and `build`, which take the same choices."""

from typing import Annotated

import typer

from llamakiln.cli.options import (
    RECIPE,
    Fetch,
    Jobs,
    Json,
    MachineFile,
    Verbose,
    choices_given,
    examples,
    option,
    switch,
    taking,
)

commands = typer.Typer()


@commands.command(
    epilog=examples(
        "llamakiln plan",
        'llamakiln plan --toolkit 12.9 --arch "120;86"',
        "llamakiln plan --source ~/llama.cpp --patch pr:12345 --diff",
        "llamakiln plan --machine workstation.json --json",
    )
)
@taking(*RECIPE)
def plan(
    context: typer.Context,
    machine_file: MachineFile = None,
    test_compile: Annotated[
        bool,
        switch(
            "Prove the toolchain with a short compile.",
            "--test-compile/--no-test-compile",
            "--trial/--no-trial",
        ),
    ] = True,
    diff: Annotated[bool, switch("Show each patch's diff.", "--diff")] = False,
    as_json: Json = False,
) -> None:
    """Propose a recipe, and say whether it will run on each card.

    The source is fetched, and patches are tried on it, only when --source or --ref is given.
    """
    from llamakiln.builder.preparation import dry_run
    from llamakiln.cli import output
    from llamakiln.cli.progress_view import planning, show_prepared
    from llamakiln.machine.detect import machine_from

    choices = choices_given(context.params)
    machine = machine_from(machine_file)
    with planning() as listener:
        prepared = dry_run(machine, choices, test_compile=test_compile, listener=listener)
    if as_json:
        checks = {"patch_checks": prepared.patches, "trial_passed": prepared.test_compile_passed}
        output.print_json(prepared.plan.as_json() | checks)
    else:
        show_prepared(prepared, machine, diffs=diff)
    raise typer.Exit(0 if prepared.plan.ok else 1)


@commands.command(
    epilog=examples(
        "llamakiln build",
        "llamakiln build --fetch --ref nightly",
        "llamakiln build --source ~/llama.cpp --name mine",
        "llamakiln build --for chat --for ~/models/coder.gguf",
        "llamakiln build --source ik_llama.cpp",
        "llamakiln build --like current --ref master",
        "llamakiln build --target laptop.json --target server.json",
    )
)
@taking(*RECIPE)
def build(
    context: typer.Context,
    name: Annotated[str | None, option("NAME", "Default: the ref and the toolkit.")] = None,
    fetch: Fetch = False,
    jobs: Jobs = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Make a clean build, prove its code against the recipe, and keep it.

    Only the first build becomes current unasked. Your own checkout is never changed.
    On a terminal it offers to fetch a toolkit or a compiler that is missing.
    """
    from llamakiln.advice.builds import build_and_advise
    from llamakiln.cli import output
    from llamakiln.cli.progress_view import building, show_finished
    from llamakiln.machine.detect import detect

    choices = choices_given(context.params)
    with building(verbose=verbose) as view:
        consent = view.consent(given=fetch, for_helpers_alone=fetch)
        built = build_and_advise(
            detect(), choices, name=name, jobs=jobs, listener=view, consent=consent
        )
    if as_json:
        output.print_json(
            {"ok": True, **built.manifest.model_dump(mode="json"), "path": built.path}
        )
    else:
        show_finished(built)
