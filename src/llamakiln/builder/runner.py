"""One clean build, from the user's choices to a proven build in the store."""

import re
import shlex
import shutil
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from llamakiln.builder import lines, web_ui
from llamakiln.builder.choices import Choices, with_named_tools, would_ignore
from llamakiln.builder.cmake import configure_command, tool
from llamakiln.builder.cost import job_count
from llamakiln.builder.equipping import Outfitter
from llamakiln.builder.fetching import Consent
from llamakiln.builder.harvest import harvest
from llamakiln.builder.linking import check_symbols, links_across, shortcomings
from llamakiln.builder.logs import BuildLog, build_log
from llamakiln.builder.planner import plan
from llamakiln.builder.preparation import PreparedBuild, cannot_start, prepare_build
from llamakiln.builder.progress import (
    Listener,
    Output,
    Phase,
    Planned,
    ProgressMeter,
    ignore,
    longest_first,
)
from llamakiln.builder.source import Checkout, source_from
from llamakiln.builder.toolkit_view import ToolkitView
from llamakiln.builder.tree import CUDA_SOURCES, Tree
from llamakiln.builder.workspace import (
    blame_full_disk,
    build_environment,
    check_usable,
    stream,
    workspace,
)
from llamakiln.findings import BadInput, Fix, Refused
from llamakiln.machine.model import Machine
from llamakiln.store import builds
from llamakiln.store.evidence import with_evidence
from llamakiln.store.manifest import (
    SERVER,
    TAILORING_PATCH,
    AppliedPatch,
    Architectures,
    Build,
    Manifest,
    Recipe,
    Revision,
)
from llamakiln.store.model_support import fork_of
from llamakiln.store.results import mark
from llamakiln.toolbox.documents import write_document
from llamakiln.toolbox.processes import raise_if_cancelled, run
from llamakiln.toolbox.staging import check_room, staging
from llamakiln.toolbox.text import MIB

_ROOM_FOR_SOURCE = 300 * MIB
_ROOM_FOR_A_KERNEL_FILE = 2 * MIB  # for each architecture: its object, and its share of the library
_UNUSED_VARIABLES = re.compile(r"variables were not used by the project:\n\n((?: +\S+\n)+)")
_FAILED_STEP = re.compile(r"^FAILED: (?:\[.*?\] )?(\S+)", re.MULTILINE)
_MACHINES_FAULT = ("build-out-of-memory", "disk-full")


def run_build(
    machine: Machine,
    choices: Choices,
    *,
    name: str | None = None,
    jobs: int | None = None,
    listener: Listener = ignore,
    cancel: threading.Event | None = None,
    into: Path | None = None,
    consent: Consent | None = None,
) -> Build:
    """Raises Refused with the first cause and the log, or Cancelled, and then changes nothing.

    A build made `into` a new folder on the store's disk stays out of the store.
    Without `consent`, no toolchain is fetched.
    """
    if machine.from_file:
        fix = Fix.by("build", "Build here for that machine instead.", target="FILE")
        raise BadInput("machine-on-paper", "Nothing can be built on a machine file.", fix)
    if name is not None:
        builds.check_new_name(name)
    machine, choices = with_named_tools(
        machine, choices.replace(source=choices.source or source_from())
    )
    outfitter = Outfitter(choices, consent, listener, cancel)
    while cannot_start(machine, choices):
        refused = plan(machine, choices)
        if not (equipped := outfitter.equipped(machine, refused)):
            raise Refused.of(refused.findings)
        machine = equipped
    with workspace() as folder, build_log(listener) as log:
        started = time.monotonic()
        check_room(folder, _ROOM_FOR_SOURCE, "Building")
        prepared = prepare_build(machine, choices, folder, log, cancel, outfitter=outfitter)
        recipe, checkout = prepared.plan.recipe, prepared.checkout
        if not prepared.plan.ok or recipe is None or checkout is None:
            raise Refused.of(prepared.plan.findings, log.path if prepared.failed_pairs else None)
        check_usable(folder, recipe.backend)
        if checkout.repository and (line := checkout.repository.line_named(recipe.source.ref)):
            lines.remember(line)
        jobs = jobs or job_count(machine.system, recipe.backend)
        log(Planned(prepared.plan.timed(prepared.tree, jobs)))
        arguments = (
            *prepared.plan.cmake_args,
            *_identity(checkout.revision, prepared.tree, recipe),
        )
        work = _Work(recipe, arguments, checkout, folder, log, cancel)
        check_room(folder, _room_to_compile(recipe, checkout), "Building")
        work.configure()
        with web_ui.kept_for(checkout.revision, recipe, work.build_dir):
            prepared = work.compile_what_it_can(prepared, jobs)
        log(Phase("verify"))
        planned = _manifest(name, recipe, prepared, checkout, arguments, time.monotonic() - started)
        build = work.publish(planned, prepared, into, keep_name=name is not None)
    for finding in shortcomings(build, len(prepared.plan.cards)):
        listener(finding)
    for target in choices.machines:
        mark(build, target, "planned")
    return build


class _Work:
    def __init__(
        self,
        recipe: Recipe,
        arguments: Sequence[str],
        checkout: Checkout,
        folder: Path,
        log: BuildLog,
        cancel: threading.Event | None,
    ) -> None:
        self.recipe, self.arguments, self.source = recipe, arguments, checkout.root
        self.log, self.cancel = log, cancel
        self.build_dir = folder / "build"
        self.env = build_environment(recipe, folder)

    def configure(self) -> None:
        self.log(Phase("configure"))
        self._run(configure_command(self.arguments, self.source, self.build_dir), None)
        unused = _UNUSED_VARIABLES.findall(self.log.path.read_text(errors="replace"))
        for option in self.recipe.options.keys() & set(" ".join(unused).split()):
            self.log(would_ignore(option))

    def compile_what_it_can(self, prepared: PreparedBuild, jobs: int) -> PreparedBuild:
        """A part of the tailoring that does not compile must not fail a source that would."""
        while True:
            start = self.log.path.stat().st_size
            try:
                self._compile(jobs)
                return prepared
            except Refused as failure:
                tailoring = prepared.tailoring
                if not tailoring or failure.finding.cause in _MACHINES_FAULT:
                    raise
                said = self.log.path.read_bytes()[start:].decode(errors="replace")
                if not (given_up := tailoring.take_back(_FAILED_STEP.findall(said))):
                    raise
            self.log(given_up)
            others = (one for one in prepared.patches if one.id != TAILORING_PATCH)
            prepared = replace(prepared, patches=(*others, tailoring.apply()))
            self.configure()

    def _compile(self, jobs: int) -> None:
        self.log(Phase("compile"))
        ninja_file = self.build_dir / "build.ninja"
        ninja_file.write_bytes(
            longest_first(ninja_file.read_bytes().decode("latin-1")).encode("latin-1")
        )
        dry_run = [tool("ninja"), "-C", str(self.build_dir), "-n", *self.recipe.programs]
        steps = run(dry_run, timeout=60, env=self.env, cancel=self.cancel).stdout.splitlines()
        argv = [tool("cmake"), "--build", str(self.build_dir), "-j", str(jobs), "--target"]
        self._run([*argv, *self.recipe.programs], ProgressMeter(steps, time.monotonic()))

    def publish(
        self,
        planned: Manifest,
        prepared: PreparedBuild,
        into: Path | None,
        *,
        keep_name: bool,
    ) -> Build:
        with staging(builds.builds_dir()) as staged:
            harvest(self.build_dir, self.recipe, staged / "bin")
            if links_across(self.recipe):
                check_symbols(staged / "bin" / SERVER, self.log.path)
            shutil.copyfile(self.build_dir / "CMakeCache.txt", staged / "CMakeCache.txt")
            for report in prepared.patches:
                (staged / "patches").mkdir(exist_ok=True)
                (staged / f"patches/{report.sha256}.diff").write_bytes(report.diff.encode())
            manifest = with_evidence(planned, staged, self.source)
            shutil.copyfile(self.log.path, staged / "build.log")
            raise_if_cancelled(self.cancel)
            if into:
                write_document(staged / builds.MANIFEST, manifest)
                into.parent.mkdir(parents=True, exist_ok=True)
                return Build(path=staged.rename(into), manifest=manifest)
            fork = fork_of(Build(path=staged, manifest=manifest))
            usual = f"{fork.prefix}-{planned.name}" if fork else planned.name
            name = planned.name if keep_name else builds.free_name(usual)
            return builds.publish(staged, manifest.replace(name=name))

    def _run(self, argv: Sequence[str], meter: ProgressMeter | None) -> None:
        def on_lines(said: list[str]) -> None:
            self.log(Output(tuple(said)))
            readings = [meter.read(line, time.monotonic()) for line in said] if meter else []
            for progress in [one for one in readings if one][-1:]:
                self.log(progress)

        self.log(Output((f"$ {shlex.join(argv)}",)))
        first_line = self.log.line_count
        cwd = self.build_dir.parent
        if status := stream(argv, cwd=cwd, env=self.env, on_lines=on_lines, cancel=self.cancel):
            root, *rest = self.log.explained(first_line, status)
            raise Refused.of([blame_full_disk(cwd, root), *rest], self.log.path)


def _identity(revision: Revision, tree: Tree, recipe: Recipe) -> list[str]:
    """Our copy of the source has no .git, from which llama.cpp would learn its version."""
    is_release = (revision.tag or "").startswith("v") and not revision.local_changes
    values = {
        "LLAMA_BUILD_NUMBER": revision.number,
        "LLAMA_BUILD_COMMIT": (revision.commit or "")[:9],
        "LLAMA_BUILD_IS_DEV": "OFF" if is_release else "",
    }
    ours = (name for name in values if tree.mentions(name) and name not in recipe.options)
    return [f"-D{name}={values[name]}" for name in ours if values[name]]


def _room_to_compile(recipe: Recipe, checkout: Checkout) -> int:
    kernel_files = sum(1 for _ in (checkout.root / CUDA_SOURCES).rglob("*.cu"))
    return _ROOM_FOR_SOURCE + kernel_files * len(recipe.architectures) * _ROOM_FOR_A_KERNEL_FILE


def _manifest(
    name: str | None,
    recipe: Recipe,
    prepared: PreparedBuild,
    checkout: Checkout,
    arguments: Sequence[str],
    seconds: float,
) -> Manifest:
    revision = checkout.revision
    backend = f"cuda{recipe.toolkit.version.release}" if recipe.toolkit else "cpu"
    backend += "-tailored" if prepared.tailoring and prepared.tailoring.applies else ""
    patches = [
        AppliedPatch(id=one.id, sha256=one.sha256, state=one.state.replace("applies", "applied"))
        for one in prepared.patches
    ]
    return Manifest(
        name=name or f"{revision.tag or (revision.commit or 'local')[:9]}-{backend}",
        created=datetime.now(UTC),
        recipe=recipe.replace(source=recipe.source.public),
        revision=revision,
        patches=patches,
        cmake_args=arguments,
        architectures=Architectures(asked=recipe.architectures),
        library_dirs=ToolkitView(recipe.toolkit).runtime_dirs if recipe.toolkit else (),
        source_sha256=prepared.tailoring.source_sha256 if prepared.tailoring else None,
        seconds=round(seconds, 1),
    )
