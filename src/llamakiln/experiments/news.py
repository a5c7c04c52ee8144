"""What there is to upgrade to."""

import threading
from collections.abc import Collection, Iterable

from pydantic import field_serializer

from llamakiln.builder import history
from llamakiln.builder.git import LATEST, Repository, checked_ref
from llamakiln.builder.history import Commit
from llamakiln.builder.source import open_repository, source_from
from llamakiln.findings import Cancelled, Finding, KilnError, note, warning
from llamakiln.models.model import Model
from llamakiln.store.abilities import ARCHITECTURE_FILES, architectures_in, knows_architecture
from llamakiln.store.manifest import Build, Source
from llamakiln.toolbox.text import counted, listed
from llamakiln.values import Value

_NAMES_SHOWN = 8


class ModelSupport(Value):
    model: str
    architecture: str
    now: bool | None
    after: bool | None
    """Whether the current build, and the newer source, know it. None: it cannot be told."""

    @property
    def line(self) -> tuple[str, str]:
        subject = f"{self.architecture}, the architecture of {self.model}"
        if self.after is None:
            return "warning", f"Whether that source knows {subject}, cannot be told."
        if self.after:
            already = " So does the current build." if self.now else ""
            return "ok", f"The newer source knows {subject}.{already}"
        either = ", either" if self.now is False else ""
        return "warning", f"The newest source does not know {subject}{either}."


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

    @property
    def summary(self) -> str:
        if not self.commits:
            return f"The newest source is {self.label}."
        cuda, server = (sum(a in one.areas for one in self.commits) for a in ("cuda", "server"))
        count = counted(len(self.commits), "new commit")
        return f"{count} up to {self.label}: {cuda} in CUDA, {server} in the server."

    @property
    def lines(self) -> list[Finding | tuple[str, str]]:
        names = [*self.new_architectures[:_NAMES_SHOWN]]
        names += [f"{more} more"] if (more := len(self.new_architectures) - len(names)) else []
        added = [("note", f"New model architectures: {listed(names)}.")] if names else []
        return [*added, *(model.line for model in self.models), *self.findings]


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
            findings.append(warning("work-left-behind", message, "Carry one over with --patch."))
    elif old:
        message = f"The commit of {old.name} is not in that history, so what is new is not known."
        findings.append(note("revision-unknown", message))
    if old and old.manifest.revision.local_changes:
        message = f"{old.name} was built with uncommitted edits, which are not carried over."
        fix = "Save them with git diff, and pass that file with --patch."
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
