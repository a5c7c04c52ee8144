"""A newer llama.cpp, made current only once it has passed on the saved profiles."""

import shlex
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import Field, computed_field

from llamakiln.builder.choices import Choices
from llamakiln.builder.source import open_repository
from llamakiln.experiments import records
from llamakiln.experiments.compare import Rivals
from llamakiln.experiments.experiment import Experiment, Status, Watcher, open_experiment
from llamakiln.experiments.news import News, gather_news
from llamakiln.experiments.records import BuildingOrders
from llamakiln.experiments.results import Difference, Rate, Summary
from llamakiln.experiments.subjects import (
    at_commit,
    backends,
    choices_like,
    chosen_profiles,
    model_of,
    stored_build,
)
from llamakiln.findings import Finding, Refused
from llamakiln.machine.model import Machine
from llamakiln.models.model import read_model
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import load_profile
from llamakiln.server.launch import Launch, prepare_launch
from llamakiln.store import builds
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import listed
from llamakiln.values import Value
from llamakiln.verify.requests import TrialPlan
from llamakiln.views.experiments import Page, Table, differences, reason, result_columns

Verdict = Literal["upgraded", "up-to-date", "available", "failed", "slower", "not-tested"]

_AREAS = {"cuda": "CUDA", "server": "server"}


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


def decide(hearings: Sequence[ProfileResult]) -> Verdict:
    if any(hearing.new.is_bad for hearing in hearings):
        return "failed"
    if any(hearing.is_slower for hearing in hearings):
        return "slower"
    asked = [hearing for hearing in hearings if not hearing.takes_no_chats]
    passed = asked and all(hearing.new.passed for hearing in asked)
    return "upgraded" if passed else "not-tested"


class Upgrade(Value):
    format: int = 1
    when: datetime
    verdict: Verdict
    old: str | None
    new: str | None = None
    news: News
    absorbed: tuple[str, ...] = ()
    """Patches that the newer source has already."""
    hearings: tuple[ProfileResult, ...] = ()
    can_bisect: bool = False
    stopped_servers: bool = False
    plan: TrialPlan = TrialPlan()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        return self.verdict in ("upgraded", "up-to-date", "available")

    @property
    def profile_to_bisect(self) -> str | None:
        regressed = [one for one in self.hearings if one.is_regression and self.can_bisect]
        return min(regressed, key=lambda one: one.is_slower).profile if regressed else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def bisect_command(self) -> str | None:
        if not (self.profile_to_bisect and self.old and self.new):
            return None
        ends = ("--good", self.old, "--bad", self.new, "--profile", self.profile_to_bisect)
        plan, usual = self.plan, TrialPlan()
        same_trial = {
            "--judge": shlex.join(plan.judge),
            "--rounds": plan.rounds != usual.rounds and str(plan.rounds),
            "--hang-after": plan.silence_seconds != usual.silence_seconds
            and f"{plan.silence_seconds:g}",
        }
        more = [word for flag, value in same_trial.items() if value for word in (flag, value)]
        stop = ["--stop-running"] if self.stopped_servers else []
        return shlex.join(["llamakiln", "bisect", *ends, *map(str, more), *stop])

    @property
    def headline(self) -> tuple[str, str]:
        stays = f" {self.old} stays current." if self.old else ""
        failed = listed(one.profile for one in self.hearings if one.new.is_bad)
        slower = listed(one.profile for one in self.hearings if one.is_slower)
        return {
            "upgraded": ("ok", f"{self.new} passed, and is now the current build."),
            "up-to-date": ("ok", f"{self.old} is up to date. {self.news.summary}"),
            "available": ("note", self.news.summary),
            "failed": ("error", f"{self.new} is refused: it fails with {failed}.{stays}"),
            "slower": ("error", f"{self.new} is refused: it is slower with {slower}.{stays}"),
            "not-tested": ("warning", f"{self.new} is built, but was not tested.{stays}"),
        }[self.verdict]

    def page(self, *, most_commits: int | None = 30) -> Page:
        page: Page = [self.headline]
        if self.verdict == "available":
            return [*page, *self.news.lines, *_commit_list(self.news, most_commits)]
        if self.hearings:
            page += [self._table(), *self._reasons()]
        page += [("note", f"Upstream has absorbed the patch {one}.") for one in self.absorbed]
        return page + self.news.lines

    def _table(self) -> Table:
        rows = [
            (one.profile, name or "", result, differences(changes))
            for one in self.hearings
            for name, result, changes in ((self.old, one.old, {}), (self.new, one.new, one.changes))
            if result
        ]
        columns = {"Profile": [row[0] for row in rows], "Build": [row[1] for row in rows]}
        columns |= result_columns([row[2] for row in rows])
        changes = [row[3] for row in rows]
        return Table.of(columns | ({"Change": changes} if any(changes) else {}))

    def _reasons(self) -> list[Finding | tuple[str, str]]:
        lines: list[Finding | tuple[str, str]] = []
        for one in self.hearings:
            if not one.new.passed:
                lines.append(reason(f"{one.profile} on {self.new}", one.new))
            if one.new.is_bad and one.old and one.old.is_bad:
                lines.append(
                    ("note", f"{one.profile} fails on {self.old} too, so this is not new.")
                )
        if not self.ok and any(one.new.passed and not one.is_slower for one in self.hearings):
            lines.append(("note", "To go by some profiles only, name them with --profile."))
        return lines


def _commit_list(news: News, most: int | None) -> Page:
    """Newest first. Of a long list, the marked commits have first claim on the room."""
    commits = list(reversed(news.commits or ()))
    marks = {one.hash: ", ".join(_AREAS[a] for a in one.areas if a in _AREAS) for one in commits}
    by_claim = sorted(commits, key=lambda one: not marks[one.hash])
    kept = {one.hash for one in by_claim[:most]}
    shown = [one for one in commits if one.hash in kept]
    rows = tuple((one.tag or one.hash[:9], marks[one.hash], one.subject) for one in shown)
    page: Page = [Table(("Commit", "Touches", "Subject"), rows)] if rows else []
    if left_out := len(commits) - len(shown):
        page.append(("note", f"And {left_out:,} more, listed by: llamakiln upgrade --check"))
    return page


def upgrade_choices() -> Choices:
    """The current recipe, with its source left for the upgrade to find."""
    return choices_like(builds.get_build()).replace(source=None)


def check_for_upgrade(orders: UpgradeOrders, machine: Machine, watcher: Watcher) -> Upgrade:
    """What an upgrade would bring. Nothing is built."""
    old = _old(orders)
    asked = [read_model(path) for path in orders.models]
    used = filter(None, map(model_of, _profiles(orders, Watcher()).values()))
    models = {model.path: model for model in (*asked, *used)}
    watcher.tell(Status("Looking for a newer source"))
    compiled = backends(orders.choices, machine) | {"cuda"}
    news = gather_news(
        old, orders.choices.source, orders.ref, compiled, models.values(), watcher.cancel
    )
    wanted = {model.path.name for model in asked}
    worth_a_word = [m for m in news.models if m.model in wanted or False in (m.now, m.after)]
    news = news.replace(models=worth_a_word)
    settled = old and not news.is_newer and not orders.ref and _same_recipe(orders.choices, old)
    twin = news.commit and stored_build(orders.choices, news.commit)
    return Upgrade(
        when=datetime.now(UTC),
        verdict="up-to-date" if settled or (old and twin == old) else "available",
        old=old.name if old else None,
        news=news,
        plan=orders.plan,
    )


def upgrade(
    orders: UpgradeOrders, machine: Machine, watcher: Watcher, checked: Upgrade | None = None
) -> Upgrade:
    outcome = checked or check_for_upgrade(orders, machine, watcher)
    if outcome.verdict == "up-to-date":
        records.forget_journal(orders.kind)
        return outcome
    old, news, profiles = _old(orders), outcome.news, _profiles(orders, watcher)
    if not profiles:
        fix = "Name one with --profile. To build with no trial: llamakiln build --like current"
        message = "No profile follows the current build, so there is nothing to try a new one on."
        raise Refused("profile-missing", message, f"{fix} --ref {news.source.ref or 'latest'}")
    orders = orders.replace(choices=orders.choices.replace(source=news.source), ref=news.source.ref)
    depends_on = (outcome.old, news.commit, profiles, orders.recorded()["choices"])
    with open_experiment(
        orders, f"Upgrade to {news.label}", depends_on, machine, watcher
    ) as running:
        running.expect(builds=1, trials=2 * orders.repeats * len(profiles))
        new, absorbed = _new_build(running, orders, news, old)
        hearings = []
        for done, (name, profile) in enumerate(profiles.items()):
            running.expect(trials=2 * orders.repeats * (len(profiles) - done))
            hearings.append(_try_profile(running, orders, name, profile, old, new))
        outcome = outcome.replace(
            verdict=decide(hearings),
            new=new.name,
            absorbed=absorbed,
            hearings=hearings,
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
    others = chosen_profiles((), watcher.tell) if orders.all_profiles else {}
    return chosen_profiles(orders.profiles, watcher.tell) | others


def _same_recipe(choices: Choices, build: Build) -> bool:
    return choices.replace(source=None) == choices_like(build).replace(source=None)


def _new_build(
    running: Experiment, orders: UpgradeOrders, news: News, old: Build | None
) -> tuple[Build, list[str]]:
    """The new build, and the patches that it no longer needs."""
    asked = orders.choices
    # A recipe follows a build's own copy of a diff, but the user knows it by its first name.
    recipe = old.manifest.recipe if old else None
    names = dict(zip(choices_like(old).patches, recipe.patches if recipe else (), strict=True))
    spent = _absorbed_by(old) if old else set()
    choices = asked.replace(patches=[one for one in asked.patches if names.get(one) not in spent])
    carried, repository = choices.patches, open_repository(news.source, running.cancel)
    if repository and news.commit:
        choices = at_commit(choices, repository, news.commit)
    new = stored_build(choices, news.commit) if news.commit else None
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
