"""Git repositories that we read: our mirrors of remote ones, and the user's own checkouts."""

import os
import re
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from llamakiln import paths
from llamakiln.findings import BadInput, Fix, Refused
from llamakiln.store.manifest import Revision
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.processes import Outcome, run
from llamakiln.toolbox.text import suggestion, without_credentials
from llamakiln.values import Version

LATEST = "latest"

_SECONDS = 3600
_RELEASE_TAGS = (re.compile(r"v([0-9]{1,9}(\.[0-9]{1,9}){2})"), re.compile(r"b([0-9]{1,9})"))
# Whatever the user has configured, reading must run none of their programs and write nothing.
_SETTINGS = (
    "core.hooksPath=/dev/null",
    "core.fsmonitor=",
    "core.splitIndex=false",
    "core.sparseCheckout=false",
    "core.autocrlf=false",
    "core.quotePath=false",
    "color.ui=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "submodule.recurse=false",
    "log.showSignature=false",
    "apply.whitespace=nowarn",
    "http.lowSpeedLimit=100",
    "http.lowSpeedTime=60",
)
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


def run_git(
    folder: Path, *arguments: str | Path, cancel: threading.Event | None = None, **variables: str
) -> Outcome:
    """Git in this very folder, never in a repository that happens to enclose it."""
    if not shutil.which("git"):
        raise Refused("dependency-missing", "git is not installed.", "Install git.")
    env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C", **variables}
    env["GIT_CEILING_DIRECTORIES"] = str(folder.resolve().parent)
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    return run(["git", *settings, *arguments], timeout=_SECONDS, env=env, cwd=folder, cancel=cancel)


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

    @classmethod
    def mirror_of(cls, url: str, cancel: threading.Event | None = None) -> "Repository":
        name = short_hash(without_credentials(url).rstrip("/").removesuffix(".git"))
        mirror = cls(paths.cache_dir() / "sources" / f"{name}.git", url, cancel)
        mirror.folder.mkdir(parents=True, exist_ok=True)
        with mirror._lock():
            mirror.output("init", "--quiet", "--bare")
        return mirror

    @property
    def label(self) -> str:
        return without_credentials(self.url) if self.url else str(self.folder)

    def git(self, *arguments: str | Path, **variables: str) -> Outcome:
        # The address is given each time, so that a password in it is never stored.
        remote = ("-c", f"remote.origin.url={self.url}") if self.url else ()
        return run_git(self.folder, *remote, *arguments, cancel=self.cancel, **variables)

    def output(self, *arguments: str | Path, **variables: str) -> str:
        answer = self.git(*arguments, **variables)
        if not answer.ok:
            raise self._failure(f"git {arguments[0]} failed on {self.label}.", answer)
        return answer.stdout

    def refresh(self) -> None:
        """Bring a mirror's branches and tags up to date."""
        if self.url:
            answer = self._fetch(
                "--prune", "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"
            )
            if not answer.ok:
                raise self._failure(f"Cannot fetch {self.label}.", answer)

    def commit_of(self, ref: str) -> str | None:
        """What the ref means here and now, without fetching."""
        answer = self.git("rev-parse", "--verify", "--quiet", f"{ref}^{{commit}}")
        return answer.stdout.strip() if answer.ok else None

    def holds(self, ref: str) -> bool:
        """Asked without the address, or git would fetch an unknown commit there and then."""
        return run_git(self.folder, "-c", "protocol.allow=never", "cat-file", "-e", ref).ok

    def file_at(self, commit: str, name: str) -> str:
        """Empty where the commit has no such file."""
        return self.git("cat-file", "blob", f"{commit}:{name}").stdout

    def resolve(self, ref: str | None) -> str:
        """The full hash. None is a mirror's latest release, or a checkout's HEAD."""
        ref = checked_ref(ref or (LATEST if self.url else "HEAD"))
        if self.url is None:
            commit = self.commit_of((self.latest_release() or "HEAD") if ref == LATEST else ref)
        else:
            commit = self._resolve_in_mirror(ref.removeprefix("origin/"))
        if commit is None:
            names = self.output("for-each-ref", "--format=%(refname:short)").split()
            fix = suggestion(ref, names) or "Name a tag, a branch or a commit that it has."
            raise BadInput("ref-unknown", f"{self.label} has no ref {ref}.", fix)
        return commit

    def latest_release(self) -> str | None:
        """The newest numbered release, or else the newest build tag."""
        return _newest_release(self.output("tag", "--list").split())

    def revision(self, commit: str) -> Revision:
        tags = self.output("tag", "--points-at", commit).split()
        numbered = [int(match[1]) for match in map(_RELEASE_TAGS[1].fullmatch, tags) if match]
        if not numbered and self.output("rev-parse", "--is-shallow-repository").strip() != "true":
            numbered = [int(self.output("rev-list", "--count", commit))]
        return Revision(
            commit=commit,
            tag=_newest_release(tags),
            number=max(numbered, default=None),
            subject=self.output("log", "-1", "--format=%s", commit).strip(),
        )

    def export(self, commit: str, into: Path) -> None:
        """Write a commit's files, through an index of our own."""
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
        return self.mirror_of(str(self.folder / url) if url.startswith(".") else url, self.cancel)

    def fetch_ref(self, ref: str) -> str | None:
        """One that a mirror does not hold as a rule, such as a pull request's."""
        kept = f"refs/fetched/{short_hash(ref)}"
        return self.commit_of(kept) if self._fetch(f"+{ref}:{kept}").ok else None

    def _resolve_in_mirror(self, ref: str) -> str | None:
        # Tags and commits do not move, so one that is here needs no network.
        settled = ref if re.fullmatch(r"[0-9a-f]{7,64}", ref) else f"refs/tags/{ref}"
        if ref != LATEST and self.holds(settled) and (commit := self.commit_of(settled)):
            return commit
        self.refresh()
        if ref == LATEST:
            ref = self.latest_release() or "HEAD"
        known = ref != "HEAD" and self.holds(ref) and self.commit_of(ref)
        return known or self.fetch_ref(ref)

    def _fetch(self, *arguments: str) -> Outcome:
        with self._lock():
            # History without old file contents is a tenth of the download, and enough to bisect.
            options = ("--quiet", "--no-tags", "--update-shallow", "--filter=blob:none")
            return self.git("fetch", *options, "origin", *arguments)

    def _lock(self) -> FileLock:
        lock = FileLock(self.folder.with_suffix(".lock"))
        with lock:
            for left_by_a_kill in self.folder.rglob("*.lock"):
                left_by_a_kill.unlink(missing_ok=True)
        return lock

    def _failure(self, message: str, answer: Outcome) -> Refused:
        said = without_credentials(answer.stderr).strip().splitlines()
        evidence = next((line for line in said if line.startswith("fatal")), "".join(said[:1]))
        if "No space left" in answer.stderr:
            return Refused("disk-full", message, "Free some space.", evidence)
        fix = Fix.by(
            "retry",
            "Check the address and the network, or name a local checkout or archive.",
            source="PATH",
        )
        return Refused("source-unreachable", message, fix if self.url else "", evidence)


def _newest_release(tags: list[str]) -> str | None:
    for pattern in _RELEASE_TAGS:
        if matches := list(filter(None, map(pattern.fullmatch, tags))):
            return max(matches, key=lambda match: Version.parse(match[1]))[0]
    return None
