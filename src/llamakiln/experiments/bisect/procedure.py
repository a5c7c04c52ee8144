"""From two ends to the first bad commit."""

from datetime import UTC, datetime
from functools import cache

from llamakiln.builder import history
from llamakiln.builder.history import Commit
from llamakiln.builder.source import open_repository, source_from
from llamakiln.experiments import records
from llamakiln.experiments.bisect.commits import CommitBuilds, Ends, find_ends, named_build
from llamakiln.experiments.bisect.judging import Bisection, BisectOrders, Judge, Step
from llamakiln.experiments.bisect.search import Range
from llamakiln.experiments.experiment import Commits, Experiment, Status, Watcher, open_experiment
from llamakiln.experiments.news import newest_ref
from llamakiln.experiments.results import Summary
from llamakiln.experiments.subjects import backends, builds_behind, choices_like, triable
from llamakiln.experiments.upgrade import Upgrade, UpgradeOrders, fork_to_upgrade, upgrade
from llamakiln.findings import BadInput, Refused
from llamakiln.launch.tailoring import tailored
from llamakiln.machine.model import Machine
from llamakiln.profiles.groups import Servable, load_servable
from llamakiln.store import builds
from llamakiln.toolbox.text import counted

_MARKS = {"good": "ok", "bad": "error", "skip": "warning"}


def bisect(orders: BisectOrders, machine: Machine, watcher: Watcher) -> Bisection:
    profile = triable(orders.profile)
    watcher.tell(Status("Reading the history"))
    ends = find_ends(orders.good, orders.bad, orders.choices.source, watcher.cancel)
    compiled = backends(orders.choices, machine)
    commits = history.commits_between(ends.repository, ends.good, ends.bad, compiled)
    choices = tailored(orders.choices, [orders.profile] if orders.choices.tailoring else [])
    orders = orders.replace(choices=choices.replace(source=ends.source))
    title = f"Bisect {orders.good} to {orders.bad}"
    depends_on = (ends.good, ends.bad, profile, orders.recorded()["choices"])
    uses = builds_behind(orders.choices, named_build(orders.good), named_build(orders.bad))
    with open_experiment(orders, title, depends_on, machine, watcher, uses) as running:
        # A branch may have moved by the time this is resumed.
        running.note_down(orders=orders.replace(good=ends.good, bad=ends.bad).recorded())
        touching = sum(bool(commit.areas) for commit in commits)
        running.say("note", f"{counted(len(commits), 'commit')}, {touching} in the server's code.")
        try:
            outcome = _Hunt(running, orders, profile, ends, Range(commits)).run()
        except Refused as failure:
            if failure.finding.cause == "bisect-ends":  # an answer, with nothing left to resume
                running.note_down(readings={})
            raise
        records.keep_outcome(orders.kind, outcome)
        return outcome


class _Hunt:
    def __init__(
        self,
        running: Experiment,
        orders: BisectOrders,
        profile: Servable,
        ends: Ends,
        range_: Range,
    ) -> None:
        self.running, self.orders, self.ends, self.range = running, orders, ends, range_
        self.commit = cache(lambda commit: history.commit_at(ends.repository, commit))
        self.commit_builds = CommitBuilds(running, ends, orders.choices, orders.jobs)
        self.judge = Judge(running, orders, profile, ends, self.commit_builds, self._label)

    def _label(self, commit: str) -> str:
        return self.commit(commit).tag or commit[:9]

    def run(self) -> Bisection:
        running, judge, ends = self.running, self.judge, self.ends
        builds = self.range.builds_left({ends.bad: "bad"}) + 2
        running.expect(builds=builds, trials=3 * builds)
        self._show_commits()
        judge.confirm_ends()
        running.say("ok", f"{self._label(ends.good)} is good.")
        running.say("error", f"{self._label(ends.bad)} is bad: it {judge.fault.told}.")
        if not judge.fault.rate and not all(one.is_bad for one in judge.readings[ends.bad]):
            running.say(
                "note", f"It comes and goes, so a good commit must pass {judge.tries} times."
            )
        if ends.fork and self._step(ends.fork) == "bad":
            message = f"The fault is already in {ends.fork[:9]}, where the two ends part."
            fix = f"The good end's branch has a fix. Bisect with an end older than {ends.fork[:9]}."
            raise Refused("bisect-ends", message, fix)
        while commit := self.range.next_to_try(judge.verdicts) or self._overturned():
            self._step(commit)
        return self._outcome()

    def _step(self, commit: str) -> str:
        verdicts = self.judge.verdicts
        builds = max(self.range.builds_left(verdicts), 1)
        self.running.expect(builds=builds, trials=builds * self.judge.tries)
        self._show_commits(commit)
        verdict, step = self.judge.judge(commit), self._record(commit)
        self._show_commits()
        self.running.say(_MARKS[verdict], f"{step.label}: {verdict} ({step.told})  {step.subject}")
        self.commit_builds.keep_only([self.ends.good, *self.range.last_good(verdicts)])
        return verdict

    def _show_commits(self, trying: str | None = None) -> None:
        ends = self._label(self.ends.good), self._label(self.ends.bad)
        self.running.tell(Commits(*ends, self.range.states(self.judge.verdicts, trying)))

    def _overturned(self) -> str | None:
        """A commit cleared early on may have been lucky. The answer must not rest on one."""
        judge = self.judge
        self.running.expect(trials=judge.tries)
        resting_on = [] if judge.fault.rate else self.range.last_good(judge.verdicts)
        return next((commit for commit in resting_on if judge.judge(commit) != "good"), None)

    def _record(self, commit: str) -> Step:
        readings, details = self.judge.readings[commit], self.commit(commit)
        return Step(
            commit=commit,
            tag=details.tag,
            subject=details.subject,
            verdict=self.judge.verdicts[commit],
            end=commit in (self.ends.good, self.ends.bad),
            built=commit in self.running.journal.build_seconds,
            build_seconds=self.running.journal.build_seconds.get(commit),
            trial_seconds=round(sum(reading.seconds for reading in readings), 1),
            result=Summary.of(readings) if readings else None,
            reason=self.judge.reasons.get(commit),
        )

    def _outcome(self) -> Bisection:
        suspects = self.range.suspects(self.judge.verdicts)
        first_bad, doubt = self._conclusion(suspects)
        return Bisection(
            when=datetime.now(UTC),
            profile=self.orders.profile,
            good=self.ends.good,
            bad=self.ends.bad,
            commits=len(self.range.commits),
            fault=self.judge.fault,
            suspects=suspects,
            first_bad=first_bad,
            doubt=doubt,
            steps=tuple(map(self._record, self.judge.verdicts)),
            driver=self.running.machine.driver_version,
            choices=self.orders.choices.replace(source=self.ends.source.public),
            plan=self.orders.plan,
        )

    def _conclusion(self, suspects: list[Commit]) -> tuple[str | None, str]:
        if len(suspects) > 1:
            why = "as all but the last had to be skipped"
            return None, f"The first bad commit is one of these {len(suspects)}, {why}."
        parents = {self.judge.verdicts.get(parent): parent for parent in suspects[0].parents}
        if older := parents.get("bad"):
            fix = f"Bisect again with {older[:9]} as the bad end, and an older good one."
            return None, f"The fault came in with a branch from a bad commit, {older[:9]}. {fix}"
        unproven = parents.get("skip")
        doubt = f"Its parent {unproven[:9]} could not be tried." if unproven else ""
        return suspects[0].hash, doubt


def revert_culprit(
    found: Bisection, machine: Machine, watcher: Watcher, *, stop_running: bool = False
) -> Upgrade:
    """An upgrade like any other, so it becomes current only if it passes the trial."""
    if found.first_bad is None:
        raise Refused("bisect-in-doubt", "No single commit is known to be bad.", found.doubt)
    source = found.choices.source or source_from()
    repository = open_repository(source, watcher.cancel, watcher.hear_of_source)
    if repository is None:
        raise BadInput("source-invalid", f"{source.label} no longer has a git history.")
    ref = newest_ref(repository, None)
    if not history.is_ancestor(repository, found.bad, repository.resolve(ref)):
        ref = newest_ref(repository, None, "nightly")
    if not history.is_ancestor(repository, found.bad, repository.resolve(ref)):
        ref = found.bad
    patches = dict.fromkeys((*found.choices.patches, f"revert:{found.first_bad}"))
    build = fork_to_upgrade(load_servable(found.profile).build)
    tailoring = choices_like(builds.build_if_any(build)).tailoring  # the bisect's was for speed
    orders = UpgradeOrders(
        choices=found.choices.replace(source=source, patches=list(patches), tailoring=tailoring),
        build=build,
        ref=ref,
        profiles=(found.profile,),
        all_profiles=True,
        may_be_first=True,
        plan=found.plan,
        stop_running=stop_running,
    )
    return upgrade(orders, machine, watcher)
