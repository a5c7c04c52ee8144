"""The log of a build in progress. A failed build's stays behind, for `explain` and `report`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from llamakiln import paths
from llamakiln.builder.progress import Event, Listener, Output
from llamakiln.diagnose import explain_stream
from llamakiln.findings import Cancelled, Finding, KilnError
from llamakiln.toolbox.files import new_log

KEPT_FAILURES = 20


def _folder() -> Path:
    return paths.state_dir() / "build-logs"


def failed_logs() -> list[Path]:
    """Newest first."""
    return sorted(_folder().glob("*.log"), reverse=True)


class BuildLog:
    """A listener that writes the output down, and passes every event on."""

    def __init__(self, path: Path, file: BinaryIO, listener: Listener) -> None:
        self.path, self._file, self._listener = path, file, listener
        self.line_count = 0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Output):
            self._file.write(b"".join(os.fsencode(line) + b"\n" for line in event.lines))
            self._file.flush()
            self.line_count += len(event.lines)
        self._listener(event)

    def explained(self, after_line: int, status: int) -> list[Finding]:
        """Why the last command failed. A test compile that failed earlier is not its cause."""
        with self.path.open("rb") as file:
            for _ in range(after_line):
                file.readline()
            findings = explain_stream(file, status=status)
        return [one.replace(line=one.line + after_line) if one.line else one for one in findings]


@contextlib.contextmanager
def build_log(listener: Listener) -> Iterator[BuildLog]:
    path = new_log(_folder(), KEPT_FAILURES)
    keep = False
    try:
        with path.open("wb") as file:
            log = BuildLog(path, file, listener)
            yield log
    except KilnError as failure:
        compiled = failure.finding.cause in ("emitted-code-mismatch", "server-not-built")
        failure.log = failure.log or (path if compiled else None)
        keep = failure.log is not None and not isinstance(failure, Cancelled)
        raise
    finally:
        if not keep:
            path.unlink(missing_ok=True)
