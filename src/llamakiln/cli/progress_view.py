"""Plans and builds as they happen: a bar on a terminal, plain lines elsewhere."""

import contextlib
from collections.abc import Iterator

import typer
from rich.progress_bar import ProgressBar
from rich.table import Table

from llamakiln.builder.cmake import commands_by_hand
from llamakiln.builder.cost import job_count
from llamakiln.builder.fetching import Consent, Quote
from llamakiln.builder.preparation import PreparedBuild
from llamakiln.builder.progress import Event, Listener, Output, Phase, Planned, Progress
from llamakiln.cli import output
from llamakiln.cuda import kernels
from llamakiln.cuda.architectures import cmake_list
from llamakiln.findings import Finding
from llamakiln.machine.model import Machine
from llamakiln.store.builds import current_name
from llamakiln.store.features import lacks_in_words
from llamakiln.store.manifest import Build, Recipe
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.text import duration, listed


class BuildView:
    def __init__(self, *, verbose: bool = False) -> None:
        self._every_line = verbose or not output.err.is_terminal
        self._verbose = verbose
        self._phase = self._line = ""
        self._progress: Progress | Transfer | None = None
        self._said: set[str] = set()
        self.shown = contextlib.ExitStack()

    def show(self) -> None:
        if not self._verbose:
            self.shown.enter_context(output.live(self.status))

    def consent(self, *, given: bool, for_helpers_alone: bool = True) -> Consent | None:
        """None where it has not been given, and there is no terminal to ask on."""

        def ask(quote: Quote) -> bool:
            self.shown.close()
            try:
                output.say("\n".join([f"To fetch: {quote.download.label}.", *quote.terms]))
                return given or typer.confirm("Fetch it?", default=True, err=True)
            finally:
                self.show()

        return Consent(ask, for_helpers_alone) if given or output.can_ask() else None

    def __call__(self, event: Event) -> None:
        match event:
            case Phase(name):
                self._phase, self._progress = name, None
            case Progress():
                self._progress = event
            case Transfer(what, fraction):
                self._progress = event if fraction < 1 else None
                if self._every_line:
                    self._say_once(f"{what}: {int(fraction * 10) * 10}%")
            case Output(lines) if lines and self._every_line:
                output.say("\n".join(lines))
            case Output(lines) if lines:
                self._line = lines[-1]
            case Planned(plan):
                output.say(plan.headline, "bold")
                for card in plan.cards:
                    output.say(output.marked(card.mark, card.summary))
                for finding in plan.findings:
                    self(finding)
                if plan.outlook:
                    output.say(plan.outlook)
            case Finding() if event.message not in self._said:
                self._said.add(event.message)
                output.show_findings([event], output.err)

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            output.say(line)

    def status(self) -> Table:
        row = Table.grid(padding=(0, 1))
        if isinstance(progress := self._progress, Transfer):
            bar = ProgressBar(1, progress.fraction, width=30)
            row.add_row("fetch", bar, output.text(progress.summary))
        elif progress:
            bar = ProgressBar(progress.total, progress.done, width=30)
            row.add_row(self._phase, bar, progress.summary)
        elif self._phase:
            row.add_row(f"{self._phase}…")
        status = Table.grid()
        status.add_column(no_wrap=True)
        status.add_row(row)
        status.add_row(output.text(self._line, "dim"))
        return status


@contextlib.contextmanager
def building(*, verbose: bool) -> Iterator[BuildView]:
    view = BuildView(verbose=verbose)
    with view.shown:
        view.show()
        yield view


def show_finished(build: Build) -> None:
    found = build.manifest.architectures
    code = f", with {listed((*found.sass, *found.ptx))}" if build.has_cuda else ""
    took = duration(build.manifest.seconds or 0)
    output.show(output.marked("ok", f"Built {build.name} in {took}{code}{lacks_in_words(build)}."))
    if current_name() == build.name:
        output.show("  It is the current build. Next: llamakiln profile new NAME --model FILE")
        output.show("  To find a model: llamakiln hub search")
    else:
        output.show(f"  Make it current with: llamakiln builds use {build.name}")


@contextlib.contextmanager
def planning() -> Iterator[Listener]:
    """Says only what is slow, since the plan itself follows."""
    with building(verbose=False) as view:

        def listen(event: Event) -> None:
            match event:
                case Transfer():
                    view(event)
                case Output((line, *_)) if line.startswith(("Fetch", "Trying")):
                    output.say(f"{line}…", "dim")

        yield listen


def show_prepared(prepared: PreparedBuild, machine: Machine, *, diffs: bool) -> None:
    plan, recipe = prepared.plan, prepared.plan.recipe
    if recipe:
        source = recipe.source.label
        if prepared.checkout:
            source += f" ({prepared.checkout.revision.label})"
        output.show_table(("", ""), [("Source", source), *_rows(recipe)])
        output.show()
    for card in plan.cards:
        output.show(output.marked(card.mark, card.summary))
    for patch in prepared.patches:
        output.show(output.marked(patch.mark, patch.summary))
        if diffs and patch.diff:
            output.show(patch.diff)
    if prepared.test_compile_passed:
        output.show(output.marked("ok", "The test compile passed."))
    output.show_findings(plan.findings)
    if plan.passed_over:
        output.show("\nPassed over", "bold")
        for reason in plan.passed_over:
            output.show(f"  {reason}")
    if recipe and plan.ok:
        output.show(f"\n{plan.outlook}")
        output.show("\nCMake", "bold")
        jobs = job_count(machine.system, recipe.backend)
        output.show(commands_by_hand(recipe, plan.cmake_args, jobs), "dim")


def _rows(recipe: Recipe) -> list[tuple[str, str]]:
    toolkit, compiler = recipe.toolkit, recipe.host_compiler
    rows = [
        ("Toolkit", f"CUDA {toolkit.version}  {toolkit.nvcc}" if toolkit else "none: CPU only"),
        ("Compiler", f"{compiler.label}  {compiler.cxx}" if compiler else ""),
        ("Archs", cmake_list(recipe.architectures)),
        ("Patches", ", ".join(recipe.patches)),
        ("Kernels", kernels.in_words(recipe.tailoring.kernels) if recipe.tailoring else ""),
        ("Programs", ", ".join(recipe.programs)),
    ]
    return [row for row in rows if row[1]]
