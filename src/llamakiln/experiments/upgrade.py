"""A newer llama.cpp, made current only once it has passed on the saved profiles."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field, computed_field

from llamakiln.builder import lines
from llamakiln.builder.choices import Choices
from llamakiln.builder.source import open_repository
from llamakiln.experiments import records, subjects
from llamakiln.experiments.compare import Rivals
from llamakiln.experiments.experiment import (
    Commits,
    CommitState,
    Experiment,
    Status,
    Watcher,
    open_experiment,
)
from llamakiln.experiments.news import News, gather_news, names_a_ref
from llamakiln.experiments.records import BuildingOrders
from llamakiln.experiments.results import Difference, Rate, Summary
from llamakiln.findings import Fix, Refused, warning
from llamakiln.launch.tailoring import tailored_anew
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Settings
from llamakiln.machine.model import Machine
from llamakiln.models.model import read_model
from llamakiln.profiles.groups import Servable, load_servable, profiles_in
from llamakiln.profiles.saved import edit_profile
from llamakiln.server.launch import Launch
from llamakiln.server.router import prepare
from llamakiln.store import builds
from llamakiln.store.manifest import Build
from llamakiln.store.model_support import fork_of
from llamakiln.values import Value
from llamakiln.verify.requests import TrialPlan

Verdict = Literal["upgraded", "up-to-date", "available", "failed", "slower", "not-tested"]


class UpgradeOrders(BuildingOrders):
    kind = "upgrade"

    build: str = builds.CURRENT
    """The one to upgrade. If it is not current, the profiles that name it are what moves."""
    ref: str | None = None
    """Of the source in `choices`, or else of that build's."""
    profiles: tuple[str, ...] = ()
    """None named: all that use that build."""
    all_profiles: bool = False
    """Those as well as the ones named."""
    may_be_first: bool = False
    """Go ahead with no current build."""
    models: tuple[Path, ...] = ()
    repeats: int = Field(default=3, ge=2, le=100)
    tolerance: float = Field(default=0.05, ge=0, le=1)
    """The slowdown that is accepted, however clear."""


class ProfileResult(Value):
    """One profile, on the new build and on the old."""

    profile: str
    new: Summary
    old: Summary | None = None
    changes: dict[Rate, Difference] = {}

    @property
    def is_slower(self) -> bool:
        return any(change.verdict == "slower" for change in self.changes.values())

    @property
    def takes_no_chats(self) -> bool:
        """An embedding server, say. It has loaded on both builds, and no more can be asked."""
        results = filter(None, (self.old, self.new))
        return all(
            one.verdict == "not-tested" and one.finding and one.finding.cause == "request-failed"
            for one in results
        )

    @property
    def is_regression(self) -> bool:
        return bool(self.old and self.old.passed) and (self.new.is_bad or self.is_slower)


def decide(results: Sequence[ProfileResult]) -> Verdict:
    if any(result.new.is_bad for result in results):
        return "failed"
    if any(result.is_slower for result in results):
        return "slower"
    asked = [result for result in results if not result.takes_no_chats]
    passed = asked and all(result.new.passed for result in asked)
    return "upgraded" if passed else "not-tested"


class Upgrade(Value):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = 1
    when: datetime
    verdict: Verdict
    old: str | None
    new: str | None = None
    is_current: bool = True
    """Whether the old build was. If not, the new one does not become so either."""
    news: News
    absorbed: tuple[str, ...] = ()
    """Patches that the newer source has already."""
    results: tuple[ProfileResult, ...] = Field(default=(), alias="hearings")
    can_bisect: bool = False
    stopped_servers: bool = False
    plan: TrialPlan = TrialPlan()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return self.verdict in ("upgraded", "up-to-date", "available")

    @property
    def profile_to_bisect(self) -> str | None:
        regressed = [one for one in self.results if one.is_regression and self.can_bisect]
        return min(regressed, key=lambda one: one.is_slower).profile if regressed else None

    @property
    def bisect_fix(self) -> Fix | None:
        """The bisect that would find the commit, with the same trial."""
        if not (self.profile_to_bisect and self.old and self.new):
            return None
        details = {"good": self.old, "bad": self.new, "profile": self.profile_to_bisect}
        plan, usual = self.plan, TrialPlan()
        if plan.judge:
            details["judge"] = shlex.join(plan.judge)
        if plan.rounds != usual.rounds:
            details["rounds"] = str(plan.rounds)
        if plan.silence_seconds != usual.silence_seconds:
            details["hang_after"] = f"{plan.silence_seconds:g}"
        if self.stopped_servers:
            details["stop_running"] = ""
        return Fix.by("bisect", "Find the commit.", **details)


def upgrade_choices(build: str = builds.CURRENT) -> Choices:
    """Its recipe, with the source left for the upgrade to find."""
    return subjects.choices_like(builds.get_build(build)).replace(source=None)


def fork_to_upgrade(name: str) -> str:
    """That build, if upgrading the current one would never bring its code. Else the current one."""
    build, current = builds.readable_build(name), builds.readable_build(builds.CURRENT)
    return name if build and current and fork_of(build) is not fork_of(current) else builds.CURRENT


def check_for_upgrade(
    orders: UpgradeOrders, machine: Machine, watcher: Watcher, *, only_look: bool = False
) -> Upgrade:
    """What an upgrade would bring. Nothing is built, and with nothing new none is unfinished."""
    old = _old(orders)
    asked = [read_model(path) for path in orders.models]
    tried = _profiles(orders, Watcher()).items()
    used = [model for name, servable in tried for model in subjects.models_of(name, servable)]
    models = {model.path: model for model in (*asked, *used)}
    watcher.tell(Status("Looking for a newer source"))
    compiled = subjects.backends(orders.choices, machine) | {"cuda"}
    news = gather_news(
        old,
        orders.choices.source,
        orders.ref,
        compiled,
        models.values(),
        watcher.cancel,
        watcher.hear_of_source,
    )
    wanted = {model.path.name for model in asked}
    worth_a_word = [m for m in news.models if m.model in wanted or False in (m.now, m.after)]
    news = news.replace(models=worth_a_word)
    stays = old and not news.is_newer and not names_a_ref(orders.ref)
    settled = old and stays and _same_recipe(orders.choices, old)
    if old and stays and not settled and news.commit is None:
        message = f"The source lacks the commit of {old.name}, and its newest is older."
        raise Refused("revision-unknown", message, Fix.by("retry", "Name a ref.", ref="REF"))
    if old and news.is_older and not stays:
        message = f"{news.label} is older than {old.name}, so this goes back."
        news = news.saying(warning("work-left-behind", message))
    twin = news.commit and subjects.stored_build(orders.choices, news.commit)
    up_to_date = settled or (old and twin == old)
    stale = next((one for one in news.findings if one.cause == "source-stale"), None)
    if up_to_date and stale:
        message = f"Cannot fetch {news.source.replace(ref=None).label}, to see what is new."
        raise Refused("source-unreachable", message, "Check the network.", stale.evidence)
    if up_to_date and not only_look:
        records.forget_journal(orders.kind)
    return Upgrade(
        when=datetime.now(UTC),
        verdict="up-to-date" if up_to_date else "available",
        old=old.name if old else None,
        is_current=_followed(orders) == builds.CURRENT,
        news=news,
        plan=orders.plan,
    )


def upgrade(
    orders: UpgradeOrders, machine: Machine, watcher: Watcher, checked: Upgrade | None = None
) -> Upgrade:
    outcome = checked or check_for_upgrade(orders, machine, watcher)
    if outcome.news.line:
        lines.remember(outcome.news.line)
    if outcome.verdict == "up-to-date":
        return outcome
    old, news, profiles = _old(orders), outcome.news, _profiles(orders, watcher)
    if not profiles:
        ref = news.source.ref or "latest"
        untried = Fix.by("build", "Or build it with no trial.", like=orders.build, ref=ref)
        fix = untried.after(Fix.by("retry", "Name one to try it on.", profile="NAME"))
        how = "follows the current build" if outcome.is_current else f"names {outcome.old}"
        message = f"No profile {how}, so there is nothing to try a new one on."
        raise Refused("profile-missing", message, fix)
    choices = tailored_anew(orders.choices, profiles).replace(source=news.source)
    orders = orders.replace(choices=choices, ref=news.source.ref)
    depends_on = (outcome.old, news.commit, profiles, orders.recorded()["choices"])
    title, uses = f"Upgrade to {news.label}", subjects.builds_behind(orders.choices, old)
    with open_experiment(orders, title, depends_on, machine, watcher, uses) as running:
        running.expect(builds=1, trials=2 * orders.repeats * len(profiles))
        if news.commits:
            states: list[CommitState] = ["suspect"] * (len(news.commits) - 1)
            running.tell(Commits(outcome.old or "", news.label, (*states, "trying")))
        new, absorbed = _new_build(running, orders, news, old)
        results = []
        for done, (name, profile) in enumerate(profiles.items()):
            running.expect(trials=2 * orders.repeats * (len(profiles) - done))
            results.append(_try_profile(running, orders, name, profile, old, new))
        outcome = outcome.replace(
            verdict=decide(results),
            new=new.name,
            absorbed=absorbed,
            results=results,
            stopped_servers=orders.stop_running,
            can_bisect=bool(news.commits),
        )
        running.unsettled = outcome.verdict == "not-tested"
        if outcome.verdict == "upgraded":
            followed = _move_to(new, _followed(orders), profiles)
            running.pause.end(lambda launch: _moved(launch, profiles, old, new, followed))
        records.keep_outcome(orders.kind, outcome)
        return outcome


def _old(orders: UpgradeOrders) -> Build | None:
    return (builds.build_if_any if orders.may_be_first else builds.get_build)(orders.build)


def _followed(orders: UpgradeOrders) -> str:
    """What the profiles that move have as their build."""
    old = _old(orders)
    return old.name if old and old.name != builds.current_name() else builds.CURRENT


def _profiles(orders: UpgradeOrders, watcher: Watcher) -> dict[str, Servable]:
    on = _followed(orders)
    others = subjects.chosen_profiles((), watcher.tell, on) if orders.all_profiles else {}
    return subjects.chosen_profiles(orders.profiles, watcher.tell, on) | others


def _move_to(new: Build, followed: str, passed: Mapping[str, Servable]) -> str:
    """Returns what those profiles have as their build from now on."""
    if followed == builds.CURRENT:
        builds.use_build(new.name)
        return followed
    for name, servable in passed.items():
        for member, profile in profiles_in(name, servable).items():
            if profile.build == followed:
                edit_profile(member, {"build": new.name})
    return new.name


def _same_recipe(choices: Choices, build: Build) -> bool:
    return choices.replace(source=None) == subjects.choices_like(build).replace(source=None)


def _new_build(
    running: Experiment, orders: UpgradeOrders, news: News, old: Build | None
) -> tuple[Build, list[str]]:
    """The new build, and the patches that it no longer needs."""
    asked = orders.choices
    # A recipe follows a build's own copy of a diff, but the user knows it by its first name.
    recipe = old.manifest.recipe if old else None
    names = dict(
        zip(subjects.choices_like(old).patches, recipe.patches if recipe else (), strict=True)
    )
    spent = _absorbed_by(old) if old else set()
    choices = asked.replace(patches=[one for one in asked.patches if names.get(one) not in spent])
    carried, repository = choices.patches, open_repository(news.source, running.cancel)
    if repository and news.commit:
        choices = subjects.at_commit(choices, repository, news.commit)
    new = subjects.stored_build(choices, news.commit) if news.commit else None
    if news.commit and (made := running.journal.candidate) in builds.build_names():
        new = builds.get_build(made)
    if new is None:
        new = running.build(news.label, choices, orders.jobs)
        running.note_down(candidate=new.name)
        running.say("ok", f"Built {new.name}.")
    found = {*carried} - {*choices.patches} | _absorbed_by(new)
    return running.claim(new), sorted(names.get(one, one) for one in found)


def _absorbed_by(build: Build) -> set[str]:
    return {patch.id for patch in build.manifest.patches if patch.state == "already-applied"}


def _try_profile(
    running: Experiment,
    orders: UpgradeOrders,
    name: str,
    profile: Servable,
    old: Build | None,
    new: Build,
) -> ProfileResult:
    rivals = Rivals(running, name, profile, [old, new] if old else [new])

    def so_far() -> ProfileResult:
        *before, after = rivals.results
        changes = after.against(before[0], orders.tolerance) if before else {}
        return ProfileResult(profile=name, new=after, old=next(iter(before), None), changes=changes)

    for _ in range(orders.repeats):
        rivals.run(1)
        if not so_far().new.passed:
            break
    # Looks slower, but not yet beyond the noise: more samples settle it.
    changes = so_far().changes.values()
    if any(one.verdict == "tie" and one.change < -orders.tolerance for one in changes):
        rivals.run(orders.repeats)
    rivals.cells()
    return so_far()


def _moved(
    launch: Launch, passed: Collection[str], old: Build | None, new: Build, followed: str
) -> Launch | None:
    """A stopped server's launch on the new build, if it was just a profile that has passed."""
    if old is None or launch.build != old.name or launch.profile not in passed:
        return None
    servable = load_servable(launch.profile)
    at_once = Settings.of(launch.argv)[options.MODELS_AT_ONCE] or 1
    before, after = (prepare(launch.profile, servable, one, at_once) for one in (old, new))
    is_edited = (before.argv, before.preset) != (launch.argv, launch.preset)
    if is_edited or servable.build != followed:
        return None
    return after.replace(cwd=launch.cwd, restart=launch.restart)
