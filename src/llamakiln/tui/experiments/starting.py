"""From a key on a tab to an experiment, and from its outcome to the next step."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from llamakiln.experiments import compare as comparing
from llamakiln.experiments import records
from llamakiln.experiments import upgrade as upgrading
from llamakiln.experiments.bisect import procedure as bisecting
from llamakiln.experiments.bisect.commits import bisect_choices
from llamakiln.experiments.bisect.judging import Bisection, BisectOrders
from llamakiln.experiments.bisect.procedure import revert_culprit
from llamakiln.experiments.compare import stored_cells
from llamakiln.experiments.experiment import Watcher, discard
from llamakiln.experiments.records import Kind, Orders
from llamakiln.experiments.tune import procedure as tuning
from llamakiln.experiments.tune.procedure import TuneOrders, Tuning
from llamakiln.experiments.upgrade import Upgrade, UpgradeOrders
from llamakiln.findings import KilnError
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import free_name
from llamakiln.server.servers import list_servers
from llamakiln.server.supervisor.records import Server
from llamakiln.toolbox.text import listed
from llamakiln.tui.experiments import forms, screen
from llamakiln.tui.experiments.forms import Choosable, Form
from llamakiln.tui.experiments.screen import NextStep, Run, RunScreen, Shown
from llamakiln.tui.tab import KilnTab
from llamakiln.views import experiments

T = TypeVar("T")
AnyOrders = TypeVar("AnyOrders", bound=Orders)

_COMMITS_SHOWN = 500


def upgrade(tab: KilnTab, typed: dict[str, str]) -> None:
    _open(
        tab, UpgradeOrders, partial(forms.upgrade_form, typed=typed), partial(_look_for_news, tab)
    )


def bisect(tab: KilnTab, chosen: str | None) -> None:
    _open(tab, BisectOrders, partial(forms.bisect_form, chosen=chosen), partial(_bisect, tab))


def compare(tab: KilnTab, chosen: str | None) -> None:
    def start(orders: comparing.CompareOrders) -> None:
        _start(tab, orders, comparing.compare, _compared)

    _open(tab, comparing.CompareOrders, partial(forms.compare_form, chosen=chosen), start)


def tune(tab: KilnTab, name: str, edited: Profile | None) -> None:
    def start(orders: TuneOrders) -> None:
        _start(tab, orders, tuning.tune, partial(_tuned, tab))

    _open(tab, TuneOrders, lambda _: forms.tune_form(name, edited), start)


def results(tab: KilnTab) -> None:
    """What is under way, or else a choice of what has been kept."""

    def kept() -> list[Run]:
        matrix = Shown(experiments.matrix_page(stored_cells()))
        found = [Run("Every comparison so far", "compare", shown=matrix)]
        last: dict[Kind, Callable[[], Shown]] = {
            "upgrade": lambda: _upgraded(tab, records.last_outcome("upgrade", Upgrade)),
            "bisect": lambda: _bisected(tab, records.last_outcome("bisect", Bisection)),
            "tune": lambda: _tuned(tab, records.last_outcome("tune", Tuning)),
        }
        for kind, read in last.items():
            with contextlib.suppress(KilnError):
                found.append(Run(f"The last {kind}", kind, shown=read()))
        return found

    def offer(runs: list[Run]) -> None:
        tab.choose("Results", [(run.title, run) for run in runs], partial(_show, tab))

    if run := screen.pending(tab):
        _show(tab, run)
    else:
        tab.work(kept, offer, latest="experiment")


def _show(tab: KilnTab, run: Run) -> None:
    tab.app.push_screen(RunScreen(tab, run))


def _open(
    tab: KilnTab,
    model: type[AnyOrders],
    form: Callable[[Choosable], Form[AnyOrders]],
    start: Callable[[AnyOrders], None],
) -> None:
    def ask(choosable: Choosable) -> None:
        if model.kind != "upgrade" and not choosable.profiles:
            tab.tell("There is no profile to try. Press 4, then n, to make one.", "warning")
        else:
            tab.open(form(choosable), start)

    def resume() -> None:
        tab.work(lambda: records.orders_to_resume(model), start)

    def look() -> tuple[Choosable, str | None]:
        return Choosable.read(), records.unfinished().get(model.kind)

    def proceed(found: tuple[Choosable, str | None]) -> None:
        choosable, unfinished = found
        afresh = partial(tab.work, partial(discard, model.kind), lambda _: ask(choosable))
        ways: list[tuple[str, Callable[[], None]]] = [
            ("Go on with it", resume),
            ("Drop what it has measured, and start afresh", afresh),
        ]
        if unfinished:
            tab.choose(f"Unfinished: {unfinished}", ways, lambda way: way())
        else:
            ask(choosable)

    if tab.machine.from_file:
        tab.tell("This is a machine file, so nothing can be tried on it.", "warning")
    elif run := screen.pending(tab):
        _show(tab, run)
    else:
        tab.work(look, proceed, latest="experiment")


def _run(
    tab: KilnTab, kind: Kind, work: Callable[[Watcher], T], show: Callable[[T], Shown]
) -> None:
    _show(tab, screen.begin(tab, kind, work, show))


def _asking_to_stop(tab: KilnTab, then: Callable[[bool], None]) -> None:
    def ask(running: list[Server]) -> None:
        names, them = listed(one.profile for one in running), "it" if len(running) == 1 else "them"
        ways = [
            (f"Stop {them} for the trials, and bring {them} back after", True),
            (f"Leave {them} running, at the risk of too little memory", False),
        ]
        if running:
            tab.choose(f"Running now: {names}", ways, then)
        else:
            then(False)

    tab.work(list_servers, ask)


def _start(
    tab: KilnTab, orders: Orders, procedure: Callable[..., T], show: Callable[[T], Shown]
) -> None:
    def go(stop: bool) -> None:
        work = partial(procedure, orders.replace(stop_running=stop), tab.machine)
        _run(tab, orders.kind, work, show)

    _asking_to_stop(tab, go)


def _look_for_news(tab: KilnTab, orders: UpgradeOrders) -> None:
    def show(checked: Upgrade) -> Shown:
        procedure = partial(upgrading.upgrade, checked=checked)
        label = f"Build {checked.news.label}, try it, and switch if it passes"
        step = NextStep(label, lambda: _start(tab, orders, procedure, partial(_upgraded, tab)))
        page = experiments.upgrade_page(checked, most_commits=_COMMITS_SHOWN)
        if tag := checked.news.nightly:
            instead = partial(_look_for_news, tab, orders.replace(ref=tag))
            return Shown(page, NextStep(f"Go on with {tag}, which knows the model", instead))
        return Shown(page, step if checked.verdict == "available" else None)

    _run(tab, "upgrade", partial(upgrading.check_for_upgrade, orders, tab.machine), show)


def _upgraded(tab: KilnTab, outcome: Upgrade) -> Shown:
    good, bad, profile = outcome.old, outcome.new, outcome.profile_to_bisect
    failure = screen.first_failure(tried.new for tried in outcome.results)
    if not (good and bad and profile):
        return Shown(experiments.upgrade_page(outcome), failure=failure)

    def orders() -> BisectOrders:
        choices = bisect_choices(good, bad)
        return BisectOrders(good=good, bad=bad, profile=profile, choices=choices, plan=outcome.plan)

    step = NextStep("Bisect, to find the commit", lambda: tab.work(orders, partial(_bisect, tab)))
    return Shown(experiments.upgrade_page(outcome), step, failure)


def _bisect(tab: KilnTab, orders: BisectOrders) -> None:
    _start(tab, orders, bisecting.bisect, partial(_bisected, tab))


def _bisected(tab: KilnTab, found: Bisection) -> Shown:
    def revert(stop: bool) -> None:
        work = partial(revert_culprit, found, tab.machine, stop_running=stop)
        _run(tab, "upgrade", work, partial(_upgraded, tab))

    label = "Upgrade to the newest source with that commit reverted"
    step = NextStep(label, lambda: _asking_to_stop(tab, revert))
    failure = screen.first_failure([found.evidence.result])
    return Shown(experiments.bisect_page(found), step if found.ok else None, failure)


def _compared(done: comparing.Comparison) -> Shown:
    failure = screen.first_failure(cell.result for cell in done.cells)
    return Shown(experiments.comparison_page(done.cells), failure=failure)


def _tuned(tab: KilnTab, outcome: Tuning) -> Shown:
    def saved(name: str) -> None:
        tab.tell(f"Saved {name}.")
        if tab.display:
            tab.shown()

    def ask() -> None:
        name = free_name(f"{outcome.profile}-tuned")
        tab.ask("Save as a new profile", saved, value=name, check=outcome.save_as)

    return Shown(
        experiments.tuning_page(outcome),
        NextStep("Save them as a new profile", ask) if outcome.improved else None,
    )
