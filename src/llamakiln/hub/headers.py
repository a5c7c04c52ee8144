"""Reading models' headers from the hub, side by side, into header files."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from pathlib import Path, PurePosixPath

from llamakiln.findings import Finding, KilnError
from llamakiln.hub.listing import Files, RemoteFile, header_path
from llamakiln.hub.repositories import Repository
from llamakiln.models.gguf import Header, Vocabularies, parse_header
from llamakiln.models.header_files import write_header_file
from llamakiln.models.model import joined, whole_header
from llamakiln.toolbox.background import side_by_side
from llamakiln.toolbox.processes import raise_if_cancelled

_AT_ONCE = 16
_POLL_SECONDS = 0.1


def kept_header(files: Files) -> Path | None:
    """The model's header file, if it has been read before and is sound."""
    if files:
        with contextlib.suppress(KilnError):
            whole_header(path := header_path(files))
            return path
    return None


def read_headers(
    repository: Repository, models: Sequence[Files], cancel: threading.Event | None = None
) -> Iterator[tuple[Files, Path | Finding]]:
    """Each model as it arrives, with its header file or what is wrong with it.

    Whatever is the hub's fault, and so would befall the rest too, is raised.
    """
    kept = {files: kept_header(files) for files in models if files}
    unread = [files for files, path in kept.items() if not path]
    reading = _Reading(repository, [file for files in unread for file in files])
    with side_by_side([partial(reading.read, file) for file in reading.files], _AT_ONCE) as answers:
        by_file = dict(zip(reading.files, answers, strict=True))
        yield from ((files, path) for files, path in kept.items() if path)
        while unread:
            raise_if_cancelled(cancel)
            arrived = (one for one in unread if all(by_file[file].done() for file in one))
            if files := next(arrived, None):
                unread.remove(files)
                yield files, _kept(files, [by_file[file] for file in files])
            else:
                wait([one for one in answers if not one.done()], _POLL_SECONDS, FIRST_COMPLETED)


class _Reading:
    """The first file goes ahead alone: the rest can then step over its vocabulary, unread."""

    def __init__(self, repository: Repository, files: list[RemoteFile]) -> None:
        self.files, self._repository = list(dict.fromkeys(files)), repository
        self._vocabularies: Vocabularies = {}
        self._first_is_read = threading.Event()
        self._hub_failure: KilnError | None = None

    def read(self, file: RemoteFile) -> Header:
        if file != self.files[0]:
            self._first_is_read.wait()
        if self._hub_failure:
            raise self._hub_failure
        read_at = self._repository.hub.reader(self._repository.listing, file)
        try:
            return parse_header(PurePosixPath(file.name), file.size, read_at, self._vocabularies)
        except KilnError as failure:
            if failure.finding.cause != "model-file-bad":
                self._hub_failure = failure
            raise
        finally:
            self._first_is_read.set()


def _kept(files: Files, shards: Sequence[Future[Header]]) -> Path | Finding:
    try:
        header = joined(PurePosixPath(files[0].name), [shard.result() for shard in shards])
    except KilnError as failure:
        if failure.finding.cause != "model-file-bad":
            raise
        return failure.finding.replace(fix="Take another quant.")
    write_header_file(path := header_path(files), header)
    return path
