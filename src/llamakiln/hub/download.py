"""Downloading into the Hugging Face cache.

huggingface_hub's own download throws away what a cancelled or killed one had fetched, and checks
no checksum, so the bytes are moved here. The layout, the locks and the unfinished files are
llama.cpp's.
"""

import contextlib
import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from llamakiln.findings import KilnError, Refused
from llamakiln.hub.listing import Files, RemoteFile, bytes_of
from llamakiln.hub.repositories import OUTAGES, Repository
from llamakiln.models.hub_cache import UNFINISHED, download_folders, folder_name
from llamakiln.toolbox.background import in_background
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.files import write_atomically
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.staging import check_room
from llamakiln.toolbox.text import GIB, MIB, duration, size

_LARGEST_REQUEST = 4 * GIB  # the hub refuses to send a very large file in one piece
_PAUSES = (0, 1, 2, 4, 8, 15)
"""Seconds before each further try that brings nothing new."""
_TICK_SECONDS, _RATE_SECONDS = 0.2, 10
_MAKE_ROOM = "Free some space there, or set HF_HOME to a folder on a larger disk."


class RepositoryCache:
    """One repository's folder there."""

    def __init__(self, repository: Repository) -> None:
        self._listing = repository.listing
        root, name = download_folders(repository.hub.environment)[0], folder_name(repository.name)
        self.folder, self._locks = root / name, root / ".locks" / name

    def path(self, file: RemoteFile) -> Path:
        """Where programs look for it."""
        return self.folder / "snapshots" / self._listing.commit / file.name

    def blob(self, file: RemoteFile) -> Path:
        return self.folder / "blobs" / file.checksum

    def unfinished(self, file: RemoteFile) -> Path:
        return self.folder / "blobs" / f"{file.checksum}{UNFINISHED}"

    def lock(self, file: RemoteFile) -> FileLock:
        return FileLock(self._locks / f"{file.checksum}.lock")

    def whole(self, file: RemoteFile) -> Path | None:
        """Its bytes. On a disk that has no links, they are not among the blobs."""
        places = (self.blob(file), self.path(file)) if file.checksum else (self.path(file),)
        return next((place for place in places if _size(place) == file.size), None)

    def bytes_here(self, files: Files) -> int:
        return sum(
            file.size if self.whole(file) else min(_size(self.unfinished(file)), file.size)
            for file in files
        )

    def has(self, files: Files) -> bool:
        return all(_size(self.path(file)) == file.size for file in files)

    def publish(self, files: Files) -> None:
        """Make whole files visible, the first one last, so that no model is seen in part.

        llama.cpp looks at one commit only, so what was downloaded at an earlier one comes along.
        """
        quants = self._listing.quants
        earlier = (part for one in quants for part in (one.files, one.projector, one.draft))
        for model in (*earlier, files):
            for file in reversed(model) if all(map(self.whole, model)) else ():
                self._link(file)
        revision = self._listing.revision
        if revision != self._listing.commit and ".." not in revision and revision[0] != "/":
            write_atomically(self.folder / "refs" / revision, self._listing.commit)

    def _link(self, file: RemoteFile) -> None:
        path, blob = self.path(file), self.blob(file)
        if _size(path) == file.size:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            path.symlink_to(os.path.relpath(blob, path.parent))
        except FileExistsError:  # another download got there first
            pass
        except OSError:
            blob.replace(path)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


class _Progress:
    """The worker counts, and the caller's thread tells."""

    def __init__(self, what: str, total: int, here: int) -> None:
        self._what, self._total = what, total
        self.here, self.fetched, self.waiting_for = here, 0, ""
        self._earlier: deque[tuple[float, int]] = deque()

    def transfer(self) -> Transfer:
        now, earlier = time.monotonic(), self._earlier
        if self.waiting_for:
            earlier.clear()
        earlier.append((now, self.fetched))
        while now - earlier[0][0] > _RATE_SECONDS:
            earlier.popleft()
        parts = [f"{size(self.here)} of {size(self._total)}", self.waiting_for]
        if arrived := self.fetched - earlier[0][1]:
            rate = arrived / (now - earlier[0][0])
            parts += [f"{size(rate)}/s", f"{duration((self._total - self.here) / rate)} left"]
        return Transfer(self._what, self.here / max(self._total, 1), ", ".join(filter(None, parts)))


def download(
    repository: Repository,
    name: str,
    files: Files,
    on_progress: Callable[[Transfer], object],
    cancel: threading.Event | None = None,
) -> None:
    """All of them, each checked against its checksum. `name` is what progress calls them."""
    cache = RepositoryCache(repository)
    progress = _Progress(name, bytes_of(files), cache.bytes_here(files))
    if missing := bytes_of(files) - progress.here:
        check_room(cache.folder, missing, f"Downloading {name}", _MAKE_ROOM)

    def tick() -> None:
        raise_if_cancelled(cancel)
        on_progress(progress.transfer())

    for file in files:
        with _locked(cache.lock(file), progress, tick):
            progress.here = cache.bytes_here(files)
            if not _fetch(repository, cache, file, progress, tick):
                message = f"{file.name} did not match its checksum, and has been thrown away."
                raise Refused("download-damaged", message)
    cache.publish(files)
    on_progress(Transfer(name, 1, size(bytes_of(files))))


@contextlib.contextmanager
def _locked(lock: FileLock, progress: _Progress, tick: Callable[[], None]) -> Iterator[None]:
    while not lock.is_locked:
        try:
            lock.acquire(_TICK_SECONDS)
        except Timeout:
            progress.waiting_for = "waiting for another program that is downloading it"
            tick()
    try:
        yield
    finally:
        lock.release()


def _fetch(
    repository: Repository,
    cache: RepositoryCache,
    file: RemoteFile,
    progress: _Progress,
    tick: Callable[[], None],
) -> bool:
    """Whether it is sound. One that was here already is checked too, and replaced if it is not."""
    if not file.checksum:
        repository.hub.reader(repository.listing, file)(0, 1)  # the refusal says why it is hidden
        raise Refused("hub-failed", f"The hub gives no checksum for {file.name}.", "Try another.")

    def fill(path: Path, mode: str) -> bool:
        with path.open(mode) as opened:  # closing it ends a worker that has been given up on
            filling = _Filling(repository, file, opened, progress)  # type: ignore[arg-type]
            outcome = in_background(filling.run)
            tick()
            while not wait([outcome], _TICK_SECONDS).done:
                tick()
            return outcome.result()

    if whole := cache.whole(file):
        if fill(whole, "rb"):
            return True
        whole.unlink()
        progress.here -= file.size
    unfinished = cache.unfinished(file)
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    try:
        is_sound = fill(unfinished, "a+b")
    except OSError as failure:
        failure.filename = str(unfinished)
        raise
    if is_sound:
        unfinished.replace(cache.blob(file))
    else:
        unfinished.unlink()
    return is_sound


class _Filling:
    """Adds what an open file lacks, and sums all of it."""

    def __init__(
        self, repository: Repository, file: RemoteFile, opened: BinaryIO, progress: _Progress
    ) -> None:
        self._repository, self._file, self._opened = repository, file, opened
        self._progress, self._sum = progress, _new_sum(file)

    def run(self) -> bool:
        self._opened.seek(0)
        while chunk := self._opened.read(8 * MIB):
            self._progress.waiting_for = "checking what is here"
            self._sum.update(chunk)
        self._progress.waiting_for = ""
        pauses, furthest = iter(_PAUSES), 0
        while (start := self._opened.tell()) < self._file.size:
            failure = self._try_from(start)
            if self._opened.tell() > max(furthest, start):
                pauses, furthest = iter(_PAUSES), self._opened.tell()
            elif (pause := next(pauses, None)) is None:
                raise failure or Refused("hub-failed", "The hub sends nothing.", "Try again later.")
            else:
                self._progress.waiting_for = "trying again"
                time.sleep(pause)
        if self._opened.writable():
            self._opened.flush()
            os.fsync(self._opened.fileno())
        return self._sum.hexdigest() == self._file.checksum

    def _try_from(self, start: int) -> KilnError | None:
        repository, progress = self._repository, self._progress
        count = min(self._file.size - start, _LARGEST_REQUEST)
        try:
            with repository.hub.part(repository.listing, self._file, start, count) as part:
                if start and not part.is_ranged:
                    self._opened.truncate(self._opened.seek(0))
                    self._sum, progress.here = _new_sum(self._file), progress.here - start
                for chunk in part.chunks:
                    self._opened.write(chunk)
                    self._sum.update(chunk)
                    progress.here += len(chunk)
                    progress.fetched += len(chunk)
                    progress.waiting_for = ""
        except KilnError as failure:
            if failure.finding.cause not in OUTAGES or repository.outage:
                raise
            return failure
        return None


def _new_sum(file: RemoteFile) -> "hashlib._Hash":
    is_gits = len(file.checksum) == 40
    return hashlib.sha1(f"blob {file.size}\0".encode()) if is_gits else hashlib.sha256()
