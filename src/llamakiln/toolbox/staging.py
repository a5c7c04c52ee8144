"""Folders that appear whole or not at all, and go the same way."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from llamakiln.findings import Fix, Refused
from llamakiln.toolbox.files import remove_tree
from llamakiln.toolbox.text import MIB, size

_MARGIN = 16 * MIB


@contextlib.contextmanager
def staging(home: Path) -> Iterator[Path]:
    """An empty, hidden folder in `home`, gone afterwards unless it was renamed."""
    with _lock(home):
        _sweep_abandoned(home)
        folder = _hidden_in(home)
        held = FileLock(folder.with_suffix(".lock"))
        held.acquire()
    try:
        folder.mkdir()
        yield folder
    finally:
        remove_tree(folder)
        folder.with_suffix(".lock").unlink(missing_ok=True)
        held.release()


def discard(folder: Path) -> None:
    """Take a folder away in one step, however long deleting it takes."""
    with _lock(folder.parent):
        folder.rename(_hidden_in(folder.parent))
        _sweep_abandoned(folder.parent)


def _lock(home: Path) -> FileLock:
    home.mkdir(parents=True, exist_ok=True)
    return FileLock(home / ".sweep.lock")


def _hidden_in(home: Path) -> Path:
    return home / f".staging-{uuid.uuid4().hex[:12]}"


def _sweep_abandoned(home: Path) -> None:
    """A killed process leaves its folder behind, but not its lock."""
    for folder in {path.with_suffix("") for path in home.glob(".staging-*")}:
        with contextlib.suppress(Timeout), FileLock(folder.with_suffix(".lock"), timeout=0):
            remove_tree(folder)
            folder.with_suffix(".lock").unlink(missing_ok=True)


def check_room(place: Path, needed: int, work: str, fix: Fix | str = "") -> None:
    """`work` starts the sentence, as in "Importing it"."""
    existing = next(folder for folder in (place, *place.parents) if folder.exists())
    free = shutil.disk_usage(existing).free
    if free < needed + _MARGIN:
        raise Refused(
            "disk-full",
            f"{work} needs {size(needed + _MARGIN)}, and the disk has {size(free)} free.",
            fix or Fix.by("prune", "Use a larger disk, or free some space."),
            evidence=str(existing),
        )
