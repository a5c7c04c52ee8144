"""Building, and which recipe would work where this one failed."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass

from llamakiln.advice.fixes import Rebuild, with_fixes
from llamakiln.builder.choices import Choices
from llamakiln.builder.cost import job_count
from llamakiln.builder.fetching import Consent
from llamakiln.builder.planner import plan
from llamakiln.builder.progress import Event, Listener, Planned, ignore
from llamakiln.builder.runner import run_build
from llamakiln.builder.tree import UNDEMANDING, Tree
from llamakiln.builder.web_ui import WITHOUT_WEB_UI
from llamakiln.cuda.architectures import cmake_list
from llamakiln.findings import BadInput, Finding, Fix, KilnError, Refused, errors_in
from llamakiln.machine.model import Machine
from llamakiln.store.manifest import GLIBC_PATCH, Build, Recipe
from llamakiln.toolbox.text import counted, listed

_BLAMES_THE_PAIR = (
    "host-compiler-too-new",
    "host-compiler-incompatible",
    "glibc-too-new",
    "compiler-not-found",
    "conda-toolchain",
)
_BLAMES_THE_TOOLKIT = (
    "toolkit-not-found",
    "toolkit-incomplete",
    "toolkit-mixed",
    "toolkit-too-old",
    "arch-unsupported-by-toolkit",
    "driver-stub-missing",
)


def advise_build(
    failure: KilnError,
    recipe: Recipe,
    machine: Machine,
    *,
    asked: Choices | None = None,
    jobs: int | None = None,
) -> KilnError:
    """`asked` is what the recipe was planned from, which may name other machines or few cards."""
    if not isinstance(failure, Refused):
        return failure
    root, *rest = failure.findings
    choices = Choices.like(recipe)
    if asked:
        choices = choices.replace(machines=asked.machines, gpus=asked.gpus)
    # The source has gone with its workspace. It needs no part that the failed toolkit lacked,
    # unless that is the very cause.
    frugal = recipe.toolkit and recipe.toolkit.missing and root.cause != "toolkit-incomplete"
    tree = UNDEMANDING if frugal else Tree()
    attempt = _Attempt(root, recipe, choices, _with_tools_of(recipe, machine), tree)
    jobs = jobs or job_count(machine.system, recipe.backend)
    fixes = [*attempt.other_tools(), *attempt.other_options(jobs)]
    if fixes:
        root = root.replace(fix="")
    elif root.cause in (*_BLAMES_THE_PAIR, *_BLAMES_THE_TOOLKIT):
        fix = attempt.way_out()
        root = root.replace(
            fix=fix.replace(text=f"Nothing else that is installed would work. {fix.text}")
        )
    return with_fixes(failure, (root, *rest), fixes)


def _with_tools_of(recipe: Recipe, machine: Machine) -> Machine:
    """Tools that were named by their path may be unknown to detection."""
    toolkits = {one.nvcc: one for one in (recipe.toolkit, *machine.toolkits) if one}
    compilers = {one.cxx: one for one in (recipe.host_compiler, *machine.compilers) if one}
    return machine.replace(toolkits=toolkits.values(), compilers=compilers.values())


@dataclass(frozen=True)
class _Attempt:
    root: Finding
    recipe: Recipe
    choices: Choices
    machine: Machine
    tree: Tree

    def other_tools(self) -> Iterator[Rebuild]:
        cause, choices = self.root.cause, self.choices
        any_compiler = choices.replace(host_compiler=None)
        any_tools = any_compiler.replace(toolkit=None)
        if cause == "glibc-too-new" and GLIBC_PATCH not in choices.patches:
            patched = self.recipe.replace(patches=(*choices.patches, GLIBC_PATCH))
            yield self._rebuild(f"Build with the patch {GLIBC_PATCH}", patched)
        if cause in (*_BLAMES_THE_PAIR, *_BLAMES_THE_TOOLKIT):
            other = self._planned(any_compiler) or self._planned(any_tools)
            if other:
                yield self._rebuild(f"Build with {self._new_tools(other)}", other)
        if cause.startswith("arch-"):
            ours = self._planned(any_tools.replace(architectures=None), blaming=False)
            if ours and ours.architectures != self.recipe.architectures:
                yield self._rebuild(f"Build for {cmake_list(ours.architectures)} only", ours)

    def other_options(self, jobs: int) -> Iterator[Rebuild]:
        root, options = self.root, self.recipe.options
        if root.cause == "build-out-of-memory" and jobs > 1:
            title = f"Build with {counted(jobs // 2, 'job')} instead of {jobs}"
            yield Rebuild.of(title, self.recipe, self.recipe, self.choices, jobs // 2)
        if root.cause == "dependency-missing" and root.subject == "CURL":
            without = self.recipe.replace(options=options | {"LLAMA_CURL": "OFF"})
            yield self._rebuild("Build without libcurl", without).replace(
                caveat="That build cannot download models from Hugging Face."
            )
        if root.cause == "web-ui-failed" and not WITHOUT_WEB_UI.items() <= options.items():
            without = self.recipe.replace(options=options | WITHOUT_WEB_UI)
            yield self._rebuild("Build without the web UI", without).replace(
                caveat="That build serves the API, but no chat page."
            )
        if root.cause == "flag-invalid":
            kept = {name: value for name, value in options.items() if name not in root.evidence}
            if dropped := options.keys() - kept.keys():
                title = f"Build without {listed(sorted(dropped))}"
                yield self._rebuild(title, self.recipe.replace(options=kept))

    def way_out(self) -> Fix:
        """What to install: the planner's word, where it foresees this failure too."""
        try:
            foreseen = errors_in(plan(self.machine, self.choices, self.tree).findings)
        except BadInput:
            foreseen = []
        return next((finding.fix for finding in foreseen if finding.fix), self.root.fix)

    def _planned(self, choices: Choices, *, blaming: bool = True) -> Recipe | None:
        toolkit, compiler = self.recipe.toolkit, self.recipe.host_compiler
        machine, failed = self.machine, {}
        if blaming and toolkit and compiler:
            suspects = machine.compilers if self.root.cause in _BLAMES_THE_TOOLKIT else [compiler]
            failed = {(toolkit.nvcc, one.cxx): self.root for one in suspects}
        elif blaming:
            machine = machine.replace(compilers=[c for c in machine.compilers if c != compiler])
        try:
            proposal = plan(machine, choices, self.tree, failed)
        except BadInput:
            return None
        return proposal.recipe if proposal.ok else None

    def _new_tools(self, other: Recipe) -> str:
        was = (self.recipe.toolkit, self.recipe.host_compiler)
        now = (other.toolkit, other.host_compiler)
        return listed(new.label for old, new in zip(was, now, strict=True) if new and new != old)

    def _rebuild(self, title: str, recipe: Recipe) -> Rebuild:
        return Rebuild.of(title, self.recipe, recipe, self.choices)


def build_and_advise(
    machine: Machine,
    choices: Choices,
    *,
    name: str | None = None,
    jobs: int | None = None,
    listener: Listener = ignore,
    cancel: threading.Event | None = None,
    consent: Consent | None = None,
) -> Build:
    started: list[Recipe] = []

    def watch(event: Event) -> None:
        if isinstance(event, Planned) and event.plan.recipe:
            started.append(event.plan.recipe)
        listener(event)

    try:
        return run_build(
            machine, choices, name=name, jobs=jobs, listener=watch, cancel=cancel, consent=consent
        )
    except Refused as failure:
        if not started:  # the planner's refusals are specific already
            raise
        raise advise_build(failure, started[0], machine, asked=choices, jobs=jobs) from None
