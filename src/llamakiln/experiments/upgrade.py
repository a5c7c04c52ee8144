"""A newer llama.cpp, made current only once it has passed on the saved profiles."""

import shlex
import threading
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field, computed_field, field_serializer

from llamakiln.builder import history
from llamakiln.builder.choices import Choices
from llamakiln.builder.git import LATEST, Repository, checked_ref
from llamakiln.builder.history import Commit
from llamakiln.builder.source import open_repository, source_from
from llamakiln.experiments import records, subjects
from llamakiln.experiments.compare import Rivals
from llamakiln.experiments.experiment import Experiment, Status, Watcher, open_experiment
from llamakiln.experiments.records import BuildingOrders
from llamakiln.experiments.results import Difference, Rate, Summary
from llamakiln.findings import Cancelled, Finding, Fix, KilnError, Refused, note, warning
from llamakiln.machine.model import Machine
from llamakiln.models.model import Model, read_model
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import load_profile
from llamakiln.server.launch import Launch
from llamakiln.server.preparing import prepare_launch
from llamakiln.store import builds
from llamakiln.store.abilities import ARCHITECTURE_FILES, architectures_in, knows_architecture
from llamakiln.store.manifest import Build, Source
from llamakiln.toolbox.text import counted
from llamakiln.values import Value
from llamakiln.verify.requests import TrialPlan

Verdict = Literal["upgraded", "up-to-date", "available", "failed", "slower", "not-tested"]


class ModelSupport(Value):
    model: str
    architecture: str
    now: bool | None
    after: bool | None
    """Whether the current build, and the newer source, know it. None: it cannot be told."""


class News(Value):
    source: Source
    """With the ref that will be built."""
    commit: str | None = None
    """None for an archive or a plain folder."""
    label: str
    is_newer: bool = True
    commits: tuple[Commit, ...] | None = None
    """Since the current build, oldest first. None where its commit is not in that history."""
    new_architectures: tuple[str, ...] = ()
    models: tuple[ModelSupport, ...] = ()
    findings: tuple[Finding, ...] = ()

    @field_serializer("source")
    def _without_credentials(self, source: Source) -> Source:
        return source.public


def newest_ref(repository: Repository, followed: str | None) -> str:
    """The branch that was followed, or else the latest release, or a checkout's own later work."""
    repository.refresh()
    if followed and repository.commit_of(f"refs/heads/{followed.removeprefix('origin/')}"):
        return followed
    release = repository.latest_release()
    if release is None or repository.url:
        return release or "HEAD"
    behind = history.is_ancestor(repository, repository.resolve("HEAD"), release)
    return release if behind else "HEAD"


def gather_news(
    old: Build | None,
    named: Source | None,
    ref: str | None,
    backends: Collection[str],
    models: Iterable[Model],
    cancel: threading.Event | None,
) -> News:
    """With no source named, it is the current build's, or what that checkout was cloned from."""
    since = old.manifest.revision.commit if old else None
    findings: list[Finding] = []
    source, repository = _target(old, named, ref, findings, cancel)
    if repository is None:
        return News(source=source, label=source.label, findings=tuple(findings))
    commit = repository.resolve(source.ref)
    known = _architectures(repository, commit)
    news = News(source=source, commit=commit, label=repository.revision(commit).label)
    if old and since and history.has_commit(repository, since):
        news = news.replace(
            is_newer=not history.is_ancestor(repository, commit, since),
            commits=history.commits_between(repository, since, commit, backends),
        )
        if news.is_newer and (own := history.commits_between(repository, commit, since, ())):
            message = f"{old.name} has {counted(len(own), 'commit')} that {news.label} lacks."
            findings.append(
                warning(
                    "work-left-behind",
                    message,
                    Fix.by("retry", "Carry one over as a patch.", patch="pick:COMMIT"),
                )
            )
    elif old:
        message = f"The commit of {old.name} is not in that history, so what is new is not known."
        findings.append(note("revision-unknown", message))
    if old and old.manifest.revision.local_changes:
        message = f"{old.name} was built with uncommitted edits, which are not carried over."
        fix = Fix.by(
            "retry", "Save them with git diff, and give that file as a patch.", patch="FILE"
        )
        findings.append(warning("work-left-behind", message, fix))
    before = old.manifest.model_architectures if old else None
    return news.replace(
        new_architectures=sorted(set(known) - set(before)) if known and before else (),
        models=[_support(model, old, known) for model in models],
        findings=findings,
    )


def _support(model: Model, old: Build | None, known: Collection[str] | None) -> ModelSupport:
    return ModelSupport(
        model=model.path.name,
        architecture=model.architecture,
        now=knows_architecture(old, model.architecture) if old else None,
        after=None if known is None else model.architecture in known,
    )


def _architectures(repository: Repository, commit: str) -> tuple[str, ...] | None:
    texts = (repository.file_at(commit, name) for name in ARCHITECTURE_FILES)
    return next(filter(None, map(architectures_in, texts)), None)


def _target(
    old: Build | None,
    named: Source | None,
    ref: str | None,
    findings: list[Finding],
    cancel: threading.Event | None,
) -> tuple[Source, Repository | None]:
    recipe = old.manifest.recipe if old else None
    followed = recipe.source.ref if recipe else None
    source = named or (recipe.source.replace(ref=None) if recipe else source_from())
    try:
        repository = open_repository(source, cancel)
    except KilnError as failure:
        if named or failure.finding.cause != "source-missing" or not recipe:
            raise
        repository = None
    if repository is None and not named and recipe:
        source = source_from()  # an archive never has anything newer
        repository = open_repository(source, cancel)
    source = source.replace(ref=ref and checked_ref(ref))
    if repository is None:
        return source, None
    if ref and ref != LATEST:
        origin = None if repository.url or repository.commit_of(ref) else repository.upstream()
        return (source.replace(location=origin.url), origin) if origin else (source, repository)
    followed = None if ref else followed
    here = source.replace(ref=newest_ref(repository, followed))
    if named or repository.url:
        return here, repository
    return _origin(repository, here, old, followed, findings) or (here, repository)


def _origin(
    checkout: Repository, here: Source, old: Build | None, followed: str | None, said: list[Finding]
) -> tuple[Source, Repository] | None:
    """We never fetch into the user's checkout, so what it has not pulled comes from a mirror."""
    try:
        mirror = checkout.upstream()
        if mirror is None or mirror.url is None:
            return None
        ref = newest_ref(mirror, followed)
        own, theirs = checkout.resolve(here.ref), mirror.resolve(ref)
    except Cancelled:
        raise
    except KilnError as failure:
        why = failure.finding
        said.append(warning(why.cause, f"{why.message} The checkout is used as it is."))
        return None
    built = old.manifest.revision.commit if old else None
    has_own_news = own != built and not history.is_ancestor(mirror, own, theirs)
    return None if has_own_news else (Source(location=mirror.url, ref=ref), mirror)


class UpgradeOrders(BuildingOrders):
    kind = "upgrade"

    ref: str | None = None
    """Of the source in `choices`, or else of the current build's."""
    profiles: tuple[str, ...] = ()
    """None named: all that follow the current build."""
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


def upgrade_choices() -> Choices:
    """The current recipe, with its source left for the upgrade to find."""
    return subjects.choices_like(builds.get_build()).replace(source=None)


def check_for_upgrade(
    orders: UpgradeOrders, machine: Machine, watcher: Watcher, *, only_look: bool = False
) -> Upgrade:
    """What an upgrade would bring. Nothing is built, and with nothing new none is unfinished."""
    old = _old(orders)
    asked = [read_model(path) for path in orders.models]
    used = filter(None, map(subjects.model_of, _profiles(orders, Watcher()).values()))
    models = {model.path: model for model in (*asked, *used)}
    watcher.tell(Status("Looking for a newer source"))
    compiled = subjects.backends(orders.choices, machine) | {"cuda"}
    news = gather_news(
        old, orders.choices.source, orders.ref, compiled, models.values(), watcher.cancel
    )
    wanted = {model.path.name for model in asked}
    worth_a_word = [m for m in news.models if m.model in wanted or False in (m.now, m.after)]
    news = news.replace(models=worth_a_word)
    settled = old and not news.is_newer and not orders.ref and _same_recipe(orders.choices, old)
    twin = news.commit and subjects.stored_build(orders.choices, news.commit)
    up_to_date = settled or (old and twin == old)
    if up_to_date and not only_look:
        records.forget_journal(orders.kind)
    return Upgrade(
        when=datetime.now(UTC),
        verdict="up-to-date" if up_to_date else "available",
        old=old.name if old else None,
        news=news,
        plan=orders.plan,
    )


def upgrade(
    orders: UpgradeOrders, machine: Machine, watcher: Watcher, checked: Upgrade | None = None
) -> Upgrade:
    outcome = checked or check_for_upgrade(orders, machine, watcher)
    if outcome.verdict == "up-to-date":
        return outcome
    old, news, profiles = _old(orders), outcome.news, _profiles(orders, watcher)
    if not profiles:
        untried = Fix.by(
            "build", "Or build it with no trial.", like="current", ref=news.source.ref or "latest"
        )
        fix = untried.after(Fix.by("retry", "Name one to try it on.", profile="NAME"))
        message = "No profile follows the current build, so there is nothing to try a new one on."
        raise Refused("profile-missing", message, fix)
    orders = orders.replace(choices=orders.choices.replace(source=news.source), ref=news.source.ref)
    depends_on = (outcome.old, news.commit, profiles, orders.recorded()["choices"])
    with open_experiment(
        orders, f"Upgrade to {news.label}", depends_on, machine, watcher
    ) as running:
        running.expect(builds=1, trials=2 * orders.repeats * len(profiles))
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
            builds.use_build(new.name)
            running.pause.end(lambda launch: _moved(launch, profiles, old, new))
        records.keep_outcome(orders.kind, outcome)
        return outcome


def _old(orders: UpgradeOrders) -> Build | None:
    return builds.build_if_any(builds.CURRENT) if orders.may_be_first else builds.get_build()


def _profiles(orders: UpgradeOrders, watcher: Watcher) -> dict[str, Profile]:
    others = subjects.chosen_profiles((), watcher.tell) if orders.all_profiles else {}
    return subjects.chosen_profiles(orders.profiles, watcher.tell) | others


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
    return new, sorted(names.get(one, one) for one in found)


def _absorbed_by(build: Build) -> set[str]:
    return {patch.id for patch in build.manifest.patches if patch.state == "already-applied"}


def _try_profile(
    running: Experiment,
    orders: UpgradeOrders,
    name: str,
    profile: Profile,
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


def _moved(launch: Launch, passed: Collection[str], old: Build | None, new: Build) -> Launch | None:
    """A stopped server's launch on the new build, if it was just a profile that has passed."""
    if old is None or launch.build != old.name or launch.profile not in passed:
        return None
    profile = load_profile(launch.profile)
    unedited = prepare_launch(launch.profile, profile, old).argv == launch.argv
    if not unedited or profile.build != builds.CURRENT:
        return None
    return prepare_launch(launch.profile, profile, new).replace(
        cwd=launch.cwd, restart=launch.restart
    )
