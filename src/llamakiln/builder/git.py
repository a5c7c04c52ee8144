"""Git repositories that we read: our mirrors of remote ones, and the user's own checkouts."""

import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from llamakiln import paths
from llamakiln.builder import lines
from llamakiln.builder.git_command import as_origin, failure_of, run_git
from llamakiln.builder.lines import LATEST, LINES
from llamakiln.findings import BadInput, Finding, Fix, KilnError, warning
from llamakiln.store.manifest import Revision
from llamakiln.toolbox import downloading
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.files import remove_tree, short_hash
from llamakiln.toolbox.preferences import Line
from llamakiln.toolbox.processes import Outcome
from llamakiln.toolbox.text import suggestion, without_credentials

GitListener = Callable[[Transfer | Finding], object]

UNSHALLOW = Fix(text="In a shallow clone, run", command="git fetch --unshallow")

_MAIN_BRANCH = "refs/remote/HEAD"
_RECEIVING = re.compile(r"Receiving objects: +([0-9]+)% \S+ ?([0-9.]+ \w+)?")
_FILES_AT_ONCE = 10_000

# One command opens a mirror several times, and should wait for a silent host only once.
_silent_at: dict[Path, tuple[float, Outcome]] = {}


def nobody(_event: object) -> None:
    """The listener of a fetch that nobody watches."""


def checked_ref(ref: str) -> str:
    if not re.fullmatch(r"\w[\w./+@^~{}-]{0,250}", ref) or ".." in ref:
        fix = "Name a tag, a branch or a commit, as in b8679 or master."
        raise BadInput("ref-invalid", f"{ref!r} is not a git ref.", fix)
    return ref


@dataclass(frozen=True)
class Repository:
    folder: Path
    url: str | None = None
    """What it mirrors. None for the user's own, which is only ever read."""
    cancel: threading.Event | None = None
    listener: GitListener = nobody
    unreachable: list[KilnError] = field(default_factory=list, compare=False)
    """Why a mirror answers from what it had fetched before, if it does."""

    @classmethod
    def mirror_of(
        cls, url: str, cancel: threading.Event | None = None, listener: GitListener = nobody
    ) -> "Repository":
        folder = paths.cache_dir() / "sources" / f"{short_hash(lines.address_of(url))}.git"
        mirror = cls(folder, url, cancel, listener)
        folder.mkdir(parents=True, exist_ok=True)
        with mirror._lock():
            if not (folder / "HEAD").exists():
                mirror._start("sha1")
        return mirror

    @classmethod
    def at(
        cls, folder: Path, cancel: threading.Event | None = None, listener: GitListener = nobody
    ) -> "Repository | None":
        """None where it has no commit, or only looks like a repository."""
        own = cls(folder, None, cancel, listener)
        answer = own.git("rev-parse", "--verify", "HEAD")
        if isinstance(failure := own._failure("", answer), BadInput):
            raise failure
        return own if answer.ok else None

    @property
    def label(self) -> str:
        return without_credentials(self.url) if self.url else str(self.folder)

    def git(self, *arguments: str | Path, **variables: str) -> Outcome:
        variables = self._where | variables
        if not self.url:
            return run_git(self.folder, *arguments, cancel=self.cancel, variables=variables)
        origin, login = as_origin(self.url)
        return run_git(
            self.folder,
            *origin,
            *arguments,
            cancel=self.cancel,
            silence=downloading.SILENT_SECONDS,  # any command may have a file to fetch first
            on_line=self._show_progress,
            variables=variables | login,
        )

    def output(self, *arguments: str | Path, **variables: str) -> str:
        answer = self.git(*arguments, **variables)
        if not answer.ok:
            raise self._failure(f"git {arguments[0]} failed on {self.label}.", answer)
        return answer.stdout

    def refresh(self) -> None:
        """Bring a mirror's branches and tags up to date, or else say that they are not."""
        if not self.url or self.unreachable:
            return
        # As a pattern, because a host need not have a HEAD.
        refs = ("refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*", f"HEAD*:{_MAIN_BRANCH}*")
        answer = self._fetch("--prune", *(f"+{pair}" for pair in refs))
        if answer.ok:
            return
        failure = self._failure(f"Cannot fetch {self.label}.", answer)
        if failure.finding.cause == "disk-full" or not self.output("for-each-ref", "--count=1"):
            raise failure
        self.unreachable.append(failure)
        message = f"Cannot fetch {self.label}, so what was fetched before is used."
        self.listener(warning("source-stale", message, evidence=failure.finding.evidence))

    def commit_of(self, ref: str) -> str | None:
        """What the ref means here and now, without fetching."""
        answer = self.git("rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}")
        return answer.stdout.strip() if answer.ok else None

    def holds(self, ref: str) -> bool:
        """Asked without the address, or git would fetch an unknown commit there and then."""
        offline = ("-c", "protocol.allow=never")
        return run_git(self.folder, *offline, "cat-file", "-e", ref, variables=self._where).ok

    def file_at(self, commit: str, name: str) -> str:
        """Empty where the commit has no such file."""
        is_there = "blob" in self.output("ls-tree", commit, "--", name).split()[1:2]
        return self.output("cat-file", "blob", f"{commit}:{name}") if is_there else ""

    def resolve(self, ref: str | None) -> str:
        """The full hash. None is a mirror's latest, or a checkout's HEAD."""
        ref = checked_ref(ref or (LATEST if self.url else "HEAD"))
        if self.url is None:
            commit = self.commit_of(self.named_by(ref))
        else:
            commit = self._resolve_in_mirror(ref.removeprefix("origin/"))
        if commit is None:
            names = self.output("for-each-ref", "--format=%(refname:short)").split()
            fix = (
                suggestion(ref, [*names, *LINES]) or "Name a tag, a branch or a commit that it has."
            )
            raise BadInput("ref-unknown", f"{self.label} has no ref {ref}.", fix)
        return commit

    def line_named(self, ref: str | None) -> Line | None:
        """A branch or a tag of that name comes first."""
        return next((line for line in LINES if line == ref and not self.holds(line)), None)

    def named_by(self, ref: str) -> str:
        """A line's newest tag, or a fork's own head. Any other ref stands for itself."""
        line = self.line_named(ref)
        if line is None and ref != LATEST:
            return ref
        if line is None and self.is_fork():
            return "HEAD"
        tags = self.output("tag", "--list").split()
        return lines.newest_tag(tags, line or lines.chosen_line()) or "HEAD"

    def is_fork(self) -> bool:
        if not self.url or not self.holds(_MAIN_BRANCH):
            return False
        tags = ("--tags=b[0-9]*", "--tags=v[0-9]*")
        untagged = self.output("log", "--format=%s", _MAIN_BRANCH, "--not", *tags, "--")
        newest = lines.newest_tag(self.output("tag", "--list").split(), "nightly")
        last = self.output("log", "-1", "--format=%s", f"refs/tags/{newest}") if newest else ""
        return lines.is_fork(self.url, untagged.splitlines(), last.strip())

    def revision(self, commit: str) -> Revision:
        tags = self.output("tag", "--points-at", commit).split()
        number = lines.build_number(tags)
        if not number and self.output("rev-parse", "--is-shallow-repository").strip() != "true":
            number = int(self.output("rev-list", "--count", commit))
        return Revision(
            commit=commit,
            tag=lines.newest_tag(tags),
            number=number,
            subject=self.output("log", "-1", "--format=%s", commit).strip(),
        )

    def export(self, commit: str, into: Path) -> None:
        """Write a commit's files, through an index of our own."""
        self._fetch_files(commit)
        into.mkdir(parents=True)
        private = {"GIT_INDEX_FILE": str(into.with_suffix(".index")), "GIT_WORK_TREE": str(into)}
        git_dir = self.output("rev-parse", "--absolute-git-dir").rstrip("\n")
        self.output("read-tree", "--reset", "-u", commit, GIT_DIR=git_dir, **private)

    def diff(self, old: str, new: str) -> str:
        return self.output("diff-tree", "--patch", "--binary", "--no-renames", old, new)

    def upstream(self) -> "Repository | None":
        """Where commits that it lacks can be fetched from."""
        if self.url:
            return self
        url = self.git("config", "remote.origin.url").stdout.strip()
        if not url:
            return None
        url = str(self.folder / url) if url.startswith(".") else url
        return self.mirror_of(url, self.cancel, self.listener)

    def fetch_ref(self, ref: str) -> str | None:
        """One that a mirror does not hold as a rule, such as a pull request's."""
        kept = f"refs/fetched/{short_hash(ref)}"
        if not self.unreachable:
            answer = self._fetch(f"+{ref}:{kept}")
            if re.search(
                "couldn't find remote ref|not our ref|unadvertised|invalid refspec", answer.stderr
            ):
                return None
            if not answer.ok:
                raise self._failure(f"Cannot fetch {ref} from {self.label}.", answer)
        elif not self.holds(kept):
            raise self.unreachable[0]
        return self.commit_of(kept)

    def _resolve_in_mirror(self, ref: str) -> str | None:
        # Tags and commits do not move, so one that is here needs no network.
        settled = ref if re.fullmatch(r"[0-9a-f]{7,64}", ref) else f"refs/tags/{ref}"
        if ref != LATEST and self.holds(settled) and (commit := self.commit_of(settled)):
            return commit
        self.refresh()
        ref = self.named_by(ref)
        here = _MAIN_BRANCH if ref == "HEAD" else ref
        return self.commit_of(here) if self.holds(here) else self.fetch_ref(ref)

    def _fetch_files(self, commit: str) -> None:
        """Git would fetch them by itself, but with no progress to tell that from silence."""
        if not self.url:
            return
        listing = self.output("rev-list", "--objects", "--missing=print", "--no-walk", commit)
        missing = re.findall(r"^\?(\w+)", listing, re.MULTILINE)
        for start in range(0, len(missing), _FILES_AT_ONCE):
            # Having their commit, git would otherwise claim to have them.
            answer = self._fetch(*missing[start : start + _FILES_AT_ONCE], negotiation="noop")
            if not answer.ok:
                raise self._failure(f"Cannot fetch the files of {self.label}.", answer)

    def _fetch(self, *arguments: str, negotiation: str = "default") -> Outcome:
        when, silence = _silent_at.get(self.folder, (0.0, None))
        if silence and time.monotonic() < when + downloading.SILENT_SECONDS:
            return silence
        # History without old file contents is a tenth of the download, and enough to bisect.
        options = ("--progress", "--no-tags", "--update-shallow", "--filter=blob:none")
        command = ("-c", f"fetch.negotiationAlgorithm={negotiation}", "fetch", *options, "origin")
        with self._lock():
            answer = self.git(*command, *arguments)
            if other := re.search(
                r"mismatched algorithms: client \w+; server (\w+)", answer.stderr
            ):
                self._start(other[1])
                answer = self.git(*command, *arguments)
        if answer.timed_out:
            _silent_at[self.folder] = (time.monotonic(), answer)
        return answer

    def _start(self, object_format: str) -> None:
        remove_tree(self.folder)
        self.folder.mkdir()
        self.output("init", "--quiet", "--bare", GIT_DEFAULT_HASH=object_format)

    def _show_progress(self, line: str) -> None:
        if receiving := _RECEIVING.match(line):
            self.listener(Transfer(self.label, int(receiving[1]) / 100, receiving[2] or ""))

    @property
    def _where(self) -> dict[str, str]:
        """Under safe.bareRepository, git uses a bare repository only when it is named."""
        return {} if (self.folder / ".git").exists() else {"GIT_DIR": str(self.folder)}

    def _lock(self) -> FileLock:
        lock = FileLock(self.folder.with_suffix(".lock"))
        with lock:
            for left_by_a_kill in self.folder.rglob("*.lock"):
                left_by_a_kill.unlink(missing_ok=True)
        return lock

    def _failure(self, message: str, answer: Outcome) -> KilnError:
        return failure_of(answer, message, self.folder, is_remote=bool(self.url))
