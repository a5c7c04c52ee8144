"""Ranges of commits, and what each one touches. No file's content is needed for that."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import Literal

from llamakiln.builder.choices import RPC_WORKERS, Choices
from llamakiln.builder.git import Repository
from llamakiln.findings import BadInput
from llamakiln.store.cmake_cache import is_on
from llamakiln.toolbox.text import plain
from llamakiln.values import Value

MOST_COMMITS = 20_000

Area = Literal["cuda", "server", "core"]
"""A part of llama-server. core is everything in it that is neither of the others."""

_CODE = re.compile(r".*\.(c|cc|cpp|cxx|h|hh|hpp|cu|cuh|inc|inl|S|in|cmake)|CMakeLists\.txt")
_BACKEND = re.compile(r"ggml/src/ggml-(\w+)/")
_SERVER = re.compile(r"(tools|examples)/server/")
_ELSEWHERE = re.compile(
    r"(\.\w+|app|benches|ci|docs|examples|gguf-py|grammars|media|models|pocs|tests)/"
    r"|tools/(?!mtmd/)[^/]+/"
)


class Commit(Value):
    hash: str
    parents: tuple[str, ...] = ()
    subject: str = ""
    author: str = ""
    date: str = ""
    tag: str | None = None
    areas: tuple[Area, ...] = ()
    """What it changes of the code that a recipe compiles into the server. Empty: nothing."""

    @property
    def label(self) -> str:
        return f"{self.hash[:9]} ({self.tag})" if self.tag else self.hash[:9]


def backends_of(choices: Choices, *, cuda: bool) -> frozenset[str]:
    """The folders ggml/src/ggml-NAME that these choices compile."""
    switched = (name for name, value in choices.options.items() if is_on(value))
    names = {name.removeprefix("GGML_").lower() for name in switched} - {"cuda"}
    rpc = set(choices.programs) & set(RPC_WORKERS)
    return frozenset({"cpu", *names, *(["cuda"] if cuda else []), *(["rpc"] if rpc else [])})


def areas_of(files: Iterable[str], backends: Collection[str]) -> tuple[Area, ...]:
    return tuple(sorted({area for name in files if (area := _area(name, backends))}))


def _area(name: str, backends: Collection[str]) -> Area | None:
    if not _CODE.fullmatch(PurePosixPath(name).name):
        return None
    if backend := _BACKEND.match(name):
        if backend[1] not in backends:
            return None
        return "cuda" if backend[1] == "cuda" else "core"
    if _SERVER.match(name):
        return "server"
    return None if _ELSEWHERE.match(name) else "core"


def commits_between(
    repository: Repository, old: str, new: str, backends: Collection[str]
) -> tuple[Commit, ...]:
    """Those that `new` has and `old` lacks, every parent before its children."""
    count = int(repository.output("rev-list", "--count", f"{old}..{new}", "--"))
    if count > MOST_COMMITS:
        message = f"That range has {count:,} commits, and the limit is {MOST_COMMITS:,}."
        raise BadInput("range-too-long", message, "Choose ends that are closer together.")
    return _log(repository, backends, "--topo-order", "--reverse", f"{old}..{new}")


def commit_at(repository: Repository, commit: str) -> Commit:
    return _log(repository, (), "-1", commit)[0]


def _log(repository: Repository, backends: Collection[str], *which: str) -> tuple[Commit, ...]:
    # A NUL cannot be in a subject or a path, so it alone can be trusted to separate them.
    layout = "--format=%x00%H %P%x00%an%x00%cs%x00%D%x00%s%x00"
    options = (layout, "--name-only", "--no-renames", "--no-notes", "--decorate=short")
    fields = repository.output("log", *options, *which, "--").split("\0")[1:]
    commits = []
    for start in range(0, len(fields), 6):
        hashes, author, date, refs, subject, files = fields[start : start + 6]
        own, *parents = hashes.split()
        tags = re.findall(r"tag: ([^,\s]+)", refs)
        names = (name.strip('"') for name in files.split("\n"))
        commits.append(
            Commit(
                hash=own,
                parents=tuple(parents),
                subject=plain(subject),
                author=plain(author),
                date=date,
                tag=plain(tags[0]) if tags else None,
                areas=areas_of(names, backends),
            )
        )
    return tuple(commits)


def has_commit(repository: Repository, commit: str) -> bool:
    """Anything but a hash counts as absent, since it may come from an imported manifest."""
    return bool(re.fullmatch(r"[0-9a-f]{7,64}", commit)) and repository.holds(
        f"{commit}^{{commit}}"
    )


def is_ancestor(repository: Repository, older: str | None, newer: str) -> bool:
    """A commit counts as its own ancestor."""
    if older is None or not has_commit(repository, older):
        return False
    return repository.git("merge-base", "--is-ancestor", older, newer).ok


def merge_base(repository: Repository, one: str, other: str) -> str | None:
    return repository.git("merge-base", one, other).stdout.strip() or None


def absorbs(repository: Repository, commit: str, patch: str) -> bool:
    """Whether its history has a picked commit or a pull request, however changed since."""
    kind, _, name = patch.partition(":")
    if kind == "pick":
        return is_ancestor(repository, name, commit)
    if kind != "pr":
        return False
    # Upstream squashes a pull request into one commit, whose subject ends with its number.
    search = ("--format=%s", "--fixed-strings", f"--grep=(#{name})")
    subjects = repository.output("log", *search, commit, "--").splitlines()
    merged = any(subject.endswith(f"(#{name})") for subject in subjects)
    return merged and not any(subject.startswith("Revert") for subject in subjects)
