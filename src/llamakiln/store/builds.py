"""The store: finished builds side by side, and the link that says which is current."""

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from filelock import FileLock

from llamakiln import paths
from llamakiln.findings import BadInput, Finding, Fix, KilnError, Refused
from llamakiln.store.manifest import Build, Manifest
from llamakiln.toolbox.documents import read_document, write_document
from llamakiln.toolbox.files import checked_name, is_name, link_atomically, unused_name
from llamakiln.toolbox.staging import discard
from llamakiln.toolbox.text import listed, suggestion
from llamakiln.values import Value

CURRENT = "current"
MANIFEST = "manifest.json"

Work = Literal["upgrade", "bisect", "compare", "tune", "verify", "export", "run", "trial"]

_LONGEST_HISTORY = 50
_CLAIM = ".claim"


class _History(Value):
    format: int = 1
    builds: tuple[str, ...] = ()
    """Those that have been current, oldest first."""


def builds_dir() -> Path:
    return paths.data_dir() / "builds"


def current_link() -> Path:
    """Its `bin` is the stable path for the user's own scripts."""
    return paths.data_dir() / CURRENT


def store_lock() -> FileLock:
    builds_dir().mkdir(parents=True, exist_ok=True)
    return FileLock(builds_dir() / ".lock")


def build_names() -> list[str]:
    folders = builds_dir().iterdir() if builds_dir().is_dir() else ()
    return sorted(folder.name for folder in folders if is_name(folder.name) and folder.is_dir())


def current_name() -> str | None:
    link = current_link()
    return link.readlink().name if link.is_symlink() and link.is_dir() else None


def existing_name(name: str) -> str:
    """The name of a build that is in the store, readable or not. `current` is resolved."""
    if name == CURRENT:
        name = current_name() or ""
        if not name:
            fix = Fix.by("adopt", "Or adopt yours.").after(Fix.by("build", "Make one."))
            if build_names():
                fix = Fix.by("use-build", "Choose one.")
            raise BadInput("build-missing", "There is no current build yet.", fix)
    if not (builds_dir() / checked_name(name, "build")).is_dir():
        nearest = suggestion(name, build_names()) or Fix.by("list-builds", "See which there are.")
        raise BadInput("build-missing", f"There is no build named {name}.", nearest)
    return name


def get_build(name: str = CURRENT) -> Build:
    folder = builds_dir() / existing_name(name)
    fix = Fix.by("remove-build", "Remove it.", folder.name)
    manifest = read_document(folder / MANIFEST, Manifest, "manifest", fix)
    libraries = [paths.after_a_move(one, paths.toolchains_dir()) for one in manifest.library_dirs]
    if tuple(libraries) != manifest.library_dirs:
        manifest = manifest.replace(library_dirs=libraries)
    return Build(path=folder, manifest=manifest)


def build_if_any(name: str) -> Build | None:
    """None until there is a current build. A named one must exist."""
    return get_build(name) if name != CURRENT or current_name() else None


def readable_build(name: str) -> Build | None:
    """None for one that has been removed or damaged."""
    with contextlib.suppress(KilnError):
        return get_build(name)
    return None


def list_builds() -> tuple[list[Build], dict[str, Finding]]:
    """The builds, newest first, and by name those that cannot be read."""
    builds, broken = [], {}
    for name in build_names():
        try:
            builds.append(get_build(name))
        except KilnError as failure:
            broken[name] = failure.finding
    builds.sort(key=lambda build: build.manifest.created.timestamp(), reverse=True)
    return builds, broken


def check_new_name(name: str) -> str:
    if checked_name(name, "build") == CURRENT:
        raise BadInput("name-invalid", "A build cannot be named current.", "Choose another name.")
    if (builds_dir() / name).exists():
        fix = Fix.by("remove-build", "Choose another name, or remove that one first.", name)
        raise Refused("name-taken", f"A build named {name} already exists.", fix)
    return name


def free_name(wanted: str) -> str:
    return unused_name(wanted, {*build_names(), CURRENT})


def publish(folder: Path, manifest: Manifest) -> Build:
    """Make a staged folder a build, in one step. Only the first becomes current unasked."""
    write_document(folder / MANIFEST, manifest)
    _flush(folder)
    with store_lock():
        home = builds_dir() / check_new_name(manifest.name)
        if not build_names():
            _point_at(home.name)  # it dangles, and so counts for nothing, until the rename
        elif not current_name():
            current_link().unlink(missing_ok=True)
        folder.rename(home)
    return Build(path=home, manifest=manifest)


def _flush(folder: Path) -> None:
    """So that a power cut cannot leave a visible build with empty files."""
    for path in folder.rglob("*"):
        if not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _point_at(name: str) -> None:
    link_atomically(current_link(), Path("builds", name))


def _history_path() -> Path:
    return paths.data_dir() / "current-history.json"


def _current_before() -> list[str]:
    """What was current before the current build. The link, not the list, says where we are."""
    if not _history_path().exists():
        return []
    fix = "Delete that file. Only the order of rollbacks is lost."
    names = list(read_document(_history_path(), _History, "history of builds", fix).builds)
    current = current_name()
    if current in names:
        del names[len(names) - 1 - names[::-1].index(current) :]
    return names


def _remember(names: list[str]) -> None:
    write_document(_history_path(), _History(builds=tuple(names[-_LONGEST_HISTORY:])))


def use_build(name: str) -> Build:
    with store_lock():
        build, current = get_build(name), current_name()
        if build.name != current:
            _remember([*_current_before(), *filter(None, [current]), build.name])
            _point_at(build.name)
    return build


def previous_name() -> str | None:
    """The build that a rollback would return to."""
    candidates = set(build_names()) - {current_name()}
    return next((name for name in reversed(_current_before()) if name in candidates), None)


def rollback() -> Build:
    """Return to the build that was current before this one. Repeating it goes further back."""
    with store_lock():
        name, earlier = previous_name(), _current_before()
        if not name:
            fix = Fix.by("use-build", "Choose one by name.")
            raise Refused("no-earlier-build", "No other build has been current before.", fix)
        build = get_build(name)
        _point_at(name)
        with contextlib.suppress(OSError):  # a full disk must not stand in a rollback's way
            _remember(earlier[: len(earlier) - earlier[::-1].index(name)])
    return build


@contextlib.contextmanager
def claimed(build: Build, work: Work) -> Iterator[None]:
    """Keeps a build in the store meanwhile, also at moments when nothing runs from it.

    A claim is an empty, locked file, so it needs no room on the disk and ends with its process.
    """
    with contextlib.ExitStack() as held:
        # From a store that we cannot write to, we cannot remove either.
        with contextlib.suppress(OSError), store_lock():
            for path in builds_dir().glob(f"{_CLAIM} *"):
                if not _is_held(path):
                    path.unlink(missing_ok=True)
            if build.path.parent == builds_dir():
                name = existing_name(build.name)
                path = builds_dir() / f"{_CLAIM} {uuid.uuid4().hex[:12]} {work} {name}"
                fcntl.flock(held.enter_context(path.open("x")), fcntl.LOCK_EX)
                held.callback(path.unlink, missing_ok=True)
        yield


def claims_on(name: str) -> list[str]:
    """In words, the work under way that needs this build."""
    claims = (path for path in builds_dir().glob(f"{_CLAIM} * * {name}") if _is_held(path))
    works = {path.name.split(" ")[2] for path in claims}
    return [f"the {work} under way" for work in sorted(works - {"trial"} or works)]


def _is_held(claim: Path) -> bool:
    try:
        with claim.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as failure:
        return not isinstance(failure, FileNotFoundError)
    return False


def in_use_by(name: str, users: list[str]) -> Refused:
    message = f"{name} is in use by {listed(users)}."
    return Refused("build-in-use", message, "Stop that first, or let it finish.")


def remove_build(name: str) -> None:
    """Take a build out in one step, unless it is claimed. If it was current, the one before is."""
    with store_lock():
        name = existing_name(name)
        if claims := claims_on(name):
            raise in_use_by(name, claims)
        was_current = name == current_name()
        if was_current and (previous := previous_name()):
            _point_at(previous)
        discard(builds_dir() / name)
        if was_current and not current_name():
            current_link().unlink(missing_ok=True)
