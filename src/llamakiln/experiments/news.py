"""What an upgrade would build, and what that has which the current build lacks."""

import threading
from collections.abc import Collection, Iterable
from typing import Self

from pydantic import field_serializer

from llamakiln.builder import history
from llamakiln.builder.git import GitListener, Repository, checked_ref, nobody
from llamakiln.builder.history import Commit
from llamakiln.builder.lines import LATEST, LINES
from llamakiln.builder.source import open_repository, source_from
from llamakiln.findings import Cancelled, Finding, Fix, KilnError, note, warning
from llamakiln.models.model import Model
from llamakiln.store.manifest import Build, Revision, Source
from llamakiln.store.model_support import ARCHITECTURE_FILES, architectures_in, knows_architecture
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.preferences import Line
from llamakiln.toolbox.text import counted
from llamakiln.values import Value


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
    line: Line | None = None
    """The one that was named, to be followed from now on."""
    is_newer: bool = True
    is_older: bool = False
    nightly: str | None = None
    """The nightly line's newest tag, where that knows a model which this source does not."""
    commits: tuple[Commit, ...] | None = None
    """Since the current build, oldest first. None where its commit is not in that history."""
    new_architectures: tuple[str, ...] = ()
    models: tuple[ModelSupport, ...] = ()
    findings: tuple[Finding, ...] = ()

    def saying(self, finding: Finding) -> Self:
        return self.replace(findings=(*self.findings, finding))

    @field_serializer("source")
    def _without_credentials(self, source: Source) -> Source:
        return source.public


def newest_ref(repository: Repository, followed: str | None, line: str = LATEST) -> str:
    """The branch that was followed, or else the line's newest, or a checkout's own later work."""
    repository.refresh()
    if followed and repository.commit_of(f"refs/heads/{followed.removeprefix('origin/')}"):
        return followed
    release = repository.named_by(line)
    if repository.url or line != LATEST:
        return release
    behind = history.is_ancestor(repository, repository.resolve("HEAD"), release)
    return release if behind else "HEAD"


def gather_news(
    old: Build | None,
    named: Source | None,
    ref: str | None,
    backends: Collection[str],
    models: Iterable[Model],
    cancel: threading.Event | None,
    listener: GitListener = nobody,
) -> News:
    """With no source named, it is the current build's, or what that checkout was cloned from."""
    findings: list[Finding] = []

    def hear(event: Transfer | Finding) -> None:
        if isinstance(event, Finding):
            findings.append(event)
        else:
            listener(event)

    source, repository = _target(old, named, ref, hear, cancel)
    if repository is None:
        return News(source=source, label=source.label, findings=tuple(findings))
    commit = repository.resolve(source.ref)
    revision = repository.revision(commit)
    news = News(source=source, commit=commit, label=revision.label, line=repository.line_named(ref))
    if old:
        news = _since(old, news, revision, repository, backends, may_be_a_fork=bool(named))
    if old and news.is_older and not names_a_ref(ref):
        news = _staying_at(old, news, repository)
    known = _architectures(repository, news.commit or commit)
    before = old.manifest.model_architectures if old else None
    news = news.replace(
        new_architectures=sorted(set(known) - set(before)) if known and before else (),
        models=[_support(model, old, known) for model in models],
    )
    if repository.named_by("nightly") != "HEAD" and not repository.is_fork():
        news = _with_nightly(news, repository)
    return news.replace(findings=(*findings, *news.findings))


def names_a_ref(ref: str | None) -> bool:
    return ref not in (None, LATEST)


def _since(
    old: Build,
    news: News,
    new: Revision,
    repository: Repository,
    backends: Collection[str],
    *,
    may_be_a_fork: bool,
) -> News:
    was, commit = old.manifest.revision, news.commit or ""
    # A release from a side branch is in nobody's history, so there the numbers have to tell.
    has_lower_number = bool(was.number and new.number and new.number < was.number)
    if was.commit and history.has_commit(repository, was.commit):
        is_known = history.is_ancestor(repository, commit, was.commit)
        lacking = history.commits_between(repository, commit, was.commit, ())
        is_older = bool(lacking) and (is_known or (has_lower_number and bool(was.tag)))
        commits = history.commits_between(repository, was.commit, commit, backends)
        news = news.replace(is_newer=not (is_known or is_older), is_older=is_older, commits=commits)
        if lacking and not is_older:
            message = f"{old.name} has {counted(len(lacking), 'commit')} that {news.label} lacks."
            fix = Fix.by("retry", "Carry one over as a patch.", patch="pick:COMMIT")
            news = news.saying(warning("work-left-behind", message, fix))
    else:
        is_older = has_lower_number and not may_be_a_fork
        message = f"The commit of {old.name} is not in that history, so what is new is not known."
        news = news.replace(is_newer=not is_older, is_older=is_older)
        news = news.saying(note("revision-unknown", message))
    if was.local_changes:
        message = f"{old.name} was built with uncommitted edits, which are not carried over."
        advice = "Save them with git diff, and give that file as a patch."
        news = news.saying(
            warning("work-left-behind", message, Fix.by("retry", advice, patch="FILE"))
        )
    return news


def _staying_at(old: Build, news: News, repository: Repository) -> News:
    """A changed recipe is then built at the current build's own commit."""
    was = old.manifest.revision
    back = Fix.by("upgrade", "To go back to it, name it.", ref=news.source.ref)
    said = note("newer-line", f"{news.label} is older than {old.name}, so it is passed over.", back)
    is_here = bool(was.commit and history.has_commit(repository, was.commit))
    return news.saying(said).replace(
        source=news.source.replace(ref=was.commit if not was.tag or not is_here else was.tag),
        commit=repository.resolve(was.commit) if is_here else None,
        label=was.replace(local_changes=()).label,
        commits=() if is_here else None,
    )


def _with_nightly(news: News, repository: Repository) -> News:
    tag = repository.named_by("nightly")
    commit = repository.resolve(tag)
    if news.commit and history.is_ancestor(repository, commit, news.commit):
        return news
    unknown = [one for one in news.models if one.after is False]
    known = (_architectures(repository, commit) or ()) if unknown else ()
    for one in unknown:
        if one.architecture in known:
            message = f"{tag}, the newest on the nightly line, knows {one.architecture}."
            fix = Fix.by("upgrade", "Build that.", ref=tag)
            news = news.replace(nightly=tag).saying(warning("newer-line", message, fix))
        elif known:
            message = f"Nor does {tag}, the newest on the nightly line, know {one.architecture}."
            news = news.saying(note("model-arch-unknown", message))
    if not news.is_newer and not news.nightly:
        fix = Fix.by("upgrade", "Follow that line.", ref="nightly")
        news = news.saying(note("newer-line", f"The nightly line has reached {tag}.", fix))
    return news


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
    listener: GitListener,
    cancel: threading.Event | None,
) -> tuple[Source, Repository | None]:
    recipe = old.manifest.recipe if old else None
    followed = recipe.source.ref if recipe and not ref else None
    source = named or (recipe.source.replace(ref=None) if recipe else source_from())
    try:
        repository = open_repository(source, cancel, listener)
    except KilnError as failure:
        if named or failure.finding.cause != "source-missing" or not recipe:
            raise
        repository = None
    if repository is None and not named and recipe:
        source = source_from()  # an archive never has anything newer
        repository = open_repository(source, cancel, listener)
    source = source.replace(ref=ref and checked_ref(ref))
    if repository is None:
        return source, None
    if ref in LINES:
        repository.refresh()  # it may have a branch of that name
    line = repository.line_named(ref) or LATEST
    if ref and ref != line:
        origin = None if repository.url or repository.commit_of(ref) else repository.upstream()
        return (source.replace(location=origin.url), origin) if origin else (source, repository)
    here = source.replace(ref=newest_ref(repository, followed, line))
    if named or repository.url:
        return here, repository
    return _origin(repository, here, old, followed, line) or (here, repository)


def _origin(
    checkout: Repository, here: Source, old: Build | None, followed: str | None, line: str
) -> tuple[Source, Repository] | None:
    """We never fetch into the user's checkout, so what it has not pulled comes from a mirror."""
    try:
        mirror = checkout.upstream()
        if mirror is None or mirror.url is None:
            return None
        ref = newest_ref(mirror, followed, line)
        own, theirs = checkout.resolve(here.ref), mirror.resolve(ref)
    except Cancelled:
        raise
    except KilnError as failure:
        why = failure.finding
        checkout.listener(warning(why.cause, f"{why.message} The checkout is used as it is."))
        return None
    built = old.manifest.revision.commit if old else None
    has_own_news = own != built and not history.is_ancestor(mirror, own, theirs)
    return None if has_own_news else (Source(location=mirror.url, ref=ref), mirror)
