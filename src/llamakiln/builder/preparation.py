"""Everything before the long build: the source, the patches and the test compile."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llamakiln.builder.choices import Choices, with_named_tools
from llamakiln.builder.equipping import Outfitter
from llamakiln.builder.lines import LATEST
from llamakiln.builder.linking import make_views
from llamakiln.builder.pairs import FailedPairs, failure_of
from llamakiln.builder.patches import PatchReport, apply_patches, conflicts_in, ref_for_requests
from llamakiln.builder.planner import Plan, plan
from llamakiln.builder.progress import Listener, Output, Phase, ignore
from llamakiln.builder.proving import try_toolchain
from llamakiln.builder.source import Checkout, lay_out, open_repository
from llamakiln.builder.tailoring.patch import TailoringPatch
from llamakiln.builder.tree import UNDEMANDING, Tree, read_tree
from llamakiln.builder.workspace import workspace
from llamakiln.findings import Finding, warning, worst_first
from llamakiln.machine.model import Machine
from llamakiln.store.manifest import GLIBC_PATCH, Recipe, Source
from llamakiln.toolbox.downloading import Transfer


@dataclass(frozen=True)
class PreparedBuild:
    plan: Plan
    tree: Tree
    checkout: Checkout | None
    patches: tuple[PatchReport, ...]
    failed_pairs: FailedPairs
    test_compile_passed: bool
    tailoring: TailoringPatch | None = None


def cannot_start(machine: Machine, choices: Choices, *, remote_too: bool = True) -> bool:
    """Whether it would be refused whatever the source holds, where that takes work to find out."""
    is_remote = remote_too and choices.source and choices.source.is_remote
    return bool(is_remote or not machine.has_git) and not plan(machine, choices, UNDEMANDING).ok


def dry_run(
    machine: Machine,
    choices: Choices,
    *,
    test_compile: bool = True,
    listener: Listener = ignore,
    cancel: threading.Event | None = None,
) -> PreparedBuild:
    """A plan checked as far as can be without building. Only a named source is fetched."""
    machine, choices = with_named_tools(machine, choices)
    from_file = plan(machine, choices)
    test_compile = test_compile and not machine.from_file
    worth_a_test = test_compile and from_file.ok and from_file.backend == "cuda"
    if cannot_start(machine, choices, remote_too=False) or not (choices.source or worth_a_test):
        if from_file.recipe and not machine.from_file:
            make_views(from_file.recipe)
        return PreparedBuild(from_file, Tree(), None, (), {}, test_compile_passed=False)
    with workspace() as folder:
        return prepare_build(machine, choices, folder, listener, cancel, test_compile=test_compile)


def prepare_build(
    machine: Machine,
    choices: Choices,
    folder: Path,
    listener: Listener,
    cancel: threading.Event | None,
    *,
    test_compile: bool = True,
    outfitter: Outfitter | None = None,
) -> PreparedBuild:
    checkout, tree, patches = None, Tree(), list[PatchReport]()
    about_source: list[Finding] = []
    if choices.source:
        checkout, about_source = _fetch(choices.source, choices.patches, folder, listener, cancel)
        listener(Phase("patch"))
        of_source = [patch for patch in dict.fromkeys(choices.patches) if patch != GLIBC_PATCH]
        patches += apply_patches(of_source, checkout, None)
        listener(Output(tuple(report.summary for report in patches)))
        tree = read_tree(checkout.root)
    conflicts = conflicts_in(patches)
    failed: dict[tuple[Path, Path], Finding] = {}
    listener(Phase("test"))
    proposed, passed = plan(machine, choices, tree), False
    while not conflicts:
        if outfitter and (equipped := outfitter.equipped(machine, proposed)):
            machine = equipped
        elif test_compile and proposed.ok and (recipe := _untried(proposed.recipe, failed)):
            failures = _failures_of(recipe, tree, folder, listener, cancel)
            if passed := not failures:
                break
            failed |= failures
        else:
            break
        proposed = plan(machine, choices, tree, failed)
    if proposed.recipe and not machine.from_file:
        make_views(proposed.recipe)
    if checkout and proposed.recipe and GLIBC_PATCH in proposed.recipe.patches:
        patches += apply_patches([GLIBC_PATCH], checkout, proposed.recipe.toolkit)
    tailoring = None
    if checkout and proposed.recipe and proposed.recipe.tailoring and not conflicts:
        tailoring = TailoringPatch(
            checkout.root, proposed.recipe, proposed.recipe.tailoring.kernels
        )
        patches.append(tailoring.apply())
        about_source += tailoring.findings
        for finding in tailoring.findings:
            listener(finding)
    passed_over = [
        warning(one.cause, one.message, evidence=one.evidence) for one in failed.values()
    ]
    findings = worst_first(
        (*conflicts, *about_source, *proposed.findings, *(passed_over if passed else ()))
    )
    proposed = proposed.replace(findings=findings)
    return PreparedBuild(proposed, tree, checkout, tuple(patches), failed, passed, tailoring)


def _untried(recipe: Recipe | None, failed: FailedPairs) -> Recipe | None:
    """None for a CPU build, and for a pair that is forced in spite of its failure."""
    if not recipe or not recipe.toolkit or not recipe.host_compiler:
        return None
    return None if failure_of(recipe.toolkit, recipe.host_compiler, failed) else recipe


def _failures_of(
    recipe: Recipe,
    tree: Tree,
    folder: Path,
    listener: Listener,
    cancel: threading.Event | None,
) -> FailedPairs:
    toolkit, compiler = recipe.toolkit, recipe.host_compiler
    assert toolkit
    assert compiler
    listener(Output((f"Trying {toolkit.label} with {compiler.label}",)))
    failure, printed = try_toolchain(recipe, tree, folder, cancel)
    listener(Output(tuple(printed)))
    return {(toolkit.nvcc, compiler.cxx): failure} if failure else {}


def _fetch(
    source: Source,
    patches: Sequence[str],
    folder: Path,
    listener: Listener,
    cancel: threading.Event | None,
) -> tuple[Checkout, list[Finding]]:
    findings = []

    def hear(event: Transfer | Finding) -> None:
        listener(event)
        if isinstance(event, Finding):
            findings.append(event)

    listener(Phase("source"))
    listener(Output((f"{'Fetching' if source.is_remote else 'Copying'} {source.label}",)))
    if source.is_remote and source.ref in (None, LATEST):
        mirror = open_repository(source, cancel, hear)
        if mirror and (later := ref_for_requests(patches, mirror)):
            source = source.replace(ref=later[0])
            findings.append(later[1])
    checkout = lay_out(source, folder / "source", cancel, hear)
    listener(Output((f"Source: {checkout.revision.label}  {checkout.revision.subject}".strip(),)))
    return checkout, findings
