"""A bisect's two ends, and a build for each commit, kept no longer than it is of use."""

import contextlib
import threading
from collections.abc import Collection
from dataclasses import dataclass

from llamakiln.builder import history
from llamakiln.builder.choices import Choices
from llamakiln.builder.git import UNSHALLOW, Repository
from llamakiln.builder.source import open_repository, source_from
from llamakiln.experiments.experiment import Experiment
from llamakiln.experiments.subjects import at_commit, choices_like, stored_build
from llamakiln.findings import BadInput, Cancelled, Finding, Fix, KilnError
from llamakiln.store import builds
from llamakiln.store.builds import MANIFEST
from llamakiln.store.manifest import Build, Manifest, Source
from llamakiln.toolbox.documents import read_document
from llamakiln.toolbox.files import remove_tree

# Every other commit would fail alike.
_NOT_THE_COMMITS_FAULT = (
    "build-out-of-memory",
    "disk-full",
    "permission-denied",
    "source-unreachable",
    "file-missing",
)


@dataclass(frozen=True)
class Ends:
    source: Source
    repository: Repository
    good: str
    bad: str
    fork: str | None
    """Where the two part, if the good end is on a branch of its own."""


def named_build(typed: str) -> Build | None:
    return builds.get_build(typed) if typed in (builds.CURRENT, *builds.build_names()) else None


def bisect_choices(good: str, bad: str) -> Choices:
    """The recipe of an end that is a build, or else the current one's."""
    ends = [build for build in (named_build(good), named_build(bad)) if build]
    current = builds.build_if_any(builds.CURRENT)
    known = [build for build in (*ends, current) if build and build.manifest.recipe]
    choices = choices_like(next(iter(known), None))
    # An upgrade may have come from another source, and only that one has both ends.
    return choices.replace(source=(ends and choices_like(ends[-1]).source) or choices.source)


def find_ends(good: str, bad: str, named: Source | None, cancel: threading.Event | None) -> Ends:
    source = (named or source_from()).replace(ref=None)
    repository = open_repository(source, cancel)
    if repository is None:
        message = f"{source.label} has no git history to bisect."
        raise BadInput(
            "source-invalid",
            message,
            Fix.by("retry", "Name a git URL or a checkout.", source="URL"),
        )
    older, newer = _commit(repository, good), _commit(repository, bad)
    if older == newer:
        fix = Fix.by("compare", "To try two builds of one commit, compare them.")
        raise BadInput("range-invalid", f"{good} and {bad} are the same commit.", fix)
    fork = history.merge_base(repository, older, newer)
    if fork == newer:
        message = f"The good end, {good}, comes after the bad end, {bad}."
        raise BadInput("range-invalid", message, "Swap them: the good one is the older.")
    if fork is None:
        message = f"{good} and {bad} share no history in {repository.label}."
        raise BadInput("range-invalid", message, UNSHALLOW)
    return Ends(source, repository, older, newer, None if fork == older else fork)


def _commit(repository: Repository, typed: str) -> str:
    build = named_build(typed)
    if build is None:
        return repository.resolve(typed)
    revision = build.manifest.revision
    if not (ref := revision.commit or revision.tag):
        message = f"The commit that {build.name} was built from is not known."
        raise BadInput("ref-unknown", message, "Name its tag or commit instead, as in b8679.")
    return repository.resolve(ref)


class Unbuildable(Exception):
    def __init__(self, finding: Finding) -> None:
        self.finding = finding


class CommitBuilds:
    def __init__(self, running: Experiment, ends: Ends, choices: Choices, jobs: int | None) -> None:
        self._running, self._ends, self._choices, self._jobs = running, ends, choices, jobs
        self._ready: dict[str, Build] = {}

    def build(self, commit: str, title: str) -> Build:
        """A failure at either end is raised as it is. Elsewhere it is only Unbuildable."""
        running, ends = self._running, self._ends
        if known := running.journal.unbuildable.get(commit):
            raise Unbuildable(known)
        try:
            self._ready[commit] = self._ready.get(commit) or self._find_or_make(commit, title)
        except KilnError as failure:
            essential = commit in (ends.good, ends.bad) or isinstance(failure, Cancelled)
            if essential or failure.finding.cause in _NOT_THE_COMMITS_FAULT:
                raise
            running.note_down(unbuildable={**running.journal.unbuildable, commit: failure.finding})
            raise Unbuildable(failure.finding) from None
        return self._ready[commit]

    def _find_or_make(self, commit: str, title: str) -> Build:
        running, ends = self._running, self._ends
        choices = at_commit(self._choices, ends.repository, commit)
        folder = running.scratch / commit[:12]
        if stored := stored_build(choices, commit):
            return running.claim(stored)
        with contextlib.suppress(KilnError):  # one that a killed run had finished
            return Build(
                path=folder, manifest=read_document(folder / MANIFEST, Manifest, "manifest")
            )
        remove_tree(folder)
        choices = choices.replace(source=ends.source.replace(ref=commit))
        build = running.build(title, choices, self._jobs, into=folder)
        seconds = {**running.journal.build_seconds, commit: round(running.pace.builds[-1], 1)}
        running.note_down(build_seconds=seconds)
        return build

    def keep_only(self, commits: Collection[str]) -> None:
        for commit in self._ready.keys() - set(commits):
            del self._ready[commit]
            remove_tree(self._running.scratch / commit[:12])
