"""`inspect` and `verify`: what a binary holds, and whether a build really works here."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamakiln.cli.options import BuildName, Json, MachineFile, complete_profile, examples, option

if TYPE_CHECKING:
    from llamakiln.machine.model import Machine
    from llamakiln.profiles.profile import Profile
    from llamakiln.store.inspection import Inspection
    from llamakiln.store.manifest import Build
    from llamakiln.store.results import Step
    from llamakiln.verify.verification import Verification

commands = typer.Typer()

WithProfile = Annotated[
    str | None,
    option(
        "P",
        "Load this profile's model and send it requests.",
        "--profile",
        autocompletion=complete_profile,
    ),
]
WithModel = Annotated[
    Path | None, option("PATH", "Try this model, where there is no profile.", "--model")
]


@commands.command(
    epilog=examples(
        "llamakiln inspect ~/llama.cpp/build/bin/llama-server",
        "llamakiln inspect current",
        "llamakiln inspect torch-2.7.0+cu128-cp312-cp312-manylinux_2_28_x86_64.whl",
        "llamakiln inspect .venv --machine laptop.json",
    )
)
def inspect(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH",
            help="An executable, library, object, folder, wheel, Python environment or build.",
        ),
    ],
    machine: MachineFile = None,
    as_json: Json = False,
) -> None:
    """Say for each card whether a binary's CUDA code runs on it. Nothing is run."""
    from llamakiln.cli import output
    from llamakiln.machine.model import read_machine
    from llamakiln.store.inspection import inspect_named

    if machine:
        cards = read_machine(machine)
    else:
        from llamakiln.machine.detect import detect_gpus

        cards = detect_gpus()
    inspection = inspect_named(path, cards)
    if as_json:
        output.print_json(inspection)
    else:
        _show_inspection(inspection)
    damaged = any(finding.cause == "file-invalid" for finding in inspection.findings)
    if damaged:
        raise typer.Exit(2)
    raise typer.Exit(0 if inspection.ok else 1)


def _show_inspection(inspection: "Inspection") -> None:
    from llamakiln.cli import output

    output.show(inspection.path, "bold")
    if inspection.binaries:
        output.show_table(inspection.HEADERS, inspection.rows, indent=2)
    output.show()
    for gpu in inspection.gpus:
        output.show(output.marked(gpu.mark, f"{gpu.label}: {gpu.headline}"))
        for line, style in ((gpu.reason, "dim"), (gpu.fix, "")):
            if line and gpu.verdict != "native":
                output.show(f"  {line}", style)
    output.show_findings(inspection.findings)


@commands.command(
    epilog=examples(
        "llamakiln verify current --profile chat",
        "llamakiln verify b8685 --model ~/models/small.gguf",
    )
)
def verify(
    build: BuildName = "current",
    profile: WithProfile = None,
    model: WithModel = None,
    as_json: Json = False,
) -> None:
    """Check a build, from its checksums to real requests, and stop at the first failure."""
    from llamakiln.cli import output
    from llamakiln.machine.detect import detect_gpus
    from llamakiln.store.builds import get_build

    chosen = get_build(build)
    verification = verify_and_show(
        chosen, detect_gpus(), profile, profile_to_try(profile, model), as_json
    )
    if as_json:
        output.print_json(verification_document(verification))
    raise typer.Exit(0 if verification.ok else 1)


def profile_to_try(name: str | None, model: Path | None) -> "Profile | None":
    from llamakiln.profiles.saved import load_profile
    from llamakiln.toolbox.files import user_path
    from llamakiln.verify.verification import profile_for_model

    if name and model:
        raise typer.BadParameter("give either --profile or --model")
    if model:
        return profile_for_model(user_path(model))
    return load_profile(name) if name else None


def verify_and_show(
    build: "Build", machine: "Machine", name: str | None, profile: "Profile | None", quiet: bool
) -> "Verification":
    """Verify, showing each check as it is settled. Quiet leaves standard output for JSON."""
    from llamakiln.cli import output
    from llamakiln.verify import verification as verifying

    show = output.say if quiet else output.show
    width = max(len(title) for *_, title in verifying.CHECKS)

    def show_step(step: "Step") -> None:
        line = output.marked(step.mark, f"{step.title:{width}}  ")
        line.append_text(output.text(step.remark, "dim"))
        line.rstrip()
        show(line)

    verification = verifying.verify(build, machine, name, profile, on_step=show_step)
    show()
    show(output.marked(*verification.summary))
    console, failure = output.err if quiet else output.out, verification.failure
    output.show_findings(
        failure.findings_beside_fixes if failure else verification.findings, console
    )
    output.show_fixes(failure.fixes if failure else (), console)
    if not verification.ok and verification.log:
        show(f"The server's log is in {verification.log}")
    if verification.ok and not profile:
        show(
            f"  To try a model too: llamakiln verify {build.name} --profile NAME (or --model PATH)"
        )
    return verification


def verification_document(verification: "Verification") -> dict[str, Any]:
    from llamakiln.cli.fixes import documents_of

    fixes = verification.failure.fixes if verification.failure else ()
    return verification.model_dump(mode="json") | {"fixes": documents_of(fixes)}
