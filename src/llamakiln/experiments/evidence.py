"""What an experiment's trials show about their builds, when they are read side by side."""

from collections import defaultdict

from llamakiln.machine.model import Machine
from llamakiln.store.builds import Work
from llamakiln.store.manifest import Build
from llamakiln.store.results import Pass, new_result, record_run
from llamakiln.verify.requests import TrialPlan
from llamakiln.verify.trial import Trial


class Evidence:
    def __init__(self, work: Work, machine: Machine) -> None:
        self._work, self._machine = work, new_result(machine, "planned")
        self._passed: defaultdict[str, set[str]] = defaultdict(set)
        """By profile, the builds. Likewise those that failed, with their latest failure."""
        self._failed: defaultdict[str, dict[str, tuple[Build, Trial]]] = defaultdict(dict)

    def add(self, build: Build, trial: Trial, plan: TrialPlan) -> None:
        """A pass beside a failure clears nothing, since faults come and go."""
        passed, failed = self._passed[trial.profile], self._failed[trial.profile]
        if trial.is_bad:
            failed[build.name] = build, trial
            self._keep(build, trial, plan)
        elif trial.passed and build.name not in failed:
            self._keep(build, trial, plan)
            if build.name not in passed:
                passed.add(build.name)
                for other, failure in failed.values():  # so it was not the profile's fault
                    self._keep(other, failure, plan)

    def add_variant(self, build: Build, trial: Trial) -> None:
        """Settings that are not the user's neither count against a build nor clear it."""
        if trial.passed:
            record_run(build, self._machine, Pass(None, self._work, watched_for=()))

    def _keep(self, build: Build, trial: Trial, plan: TrialPlan) -> None:
        elsewhere = bool(self._passed[trial.profile] - {build.name})
        if evidence := trial.evidence(self._work, plan, works_elsewhere=elsewhere):
            record_run(build, self._machine, evidence)
