"""The one family of errors that reaches the user. Anything else is a bug."""

import errno
import os
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Self

from llamakiln import paths
from llamakiln.findings.finding import Finding, error, worst_first
from llamakiln.findings.fix import Fix
from llamakiln.findings.ids import CauseId

_BAD_PATH = (errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)

MAKE_ROOM = Fix.by(
    "prune",
    "Move llamakiln's folders to a larger disk, with links in their place, or free some space.",
)


class KilnError(Exception):
    exit_status: ClassVar[int] = 1

    def __init__(
        self, cause: CauseId, message: str, fix: Fix | str = "", evidence: str = ""
    ) -> None:
        super().__init__(message)
        self.findings: tuple[Finding, ...] = (error(cause, message, fix, evidence),)
        self.log: Path | None = None
        """The log that the findings' line numbers point into."""
        self.fixes: tuple[Fix, ...] = ()
        """Those worked out for this very failure, the best first."""
        self.profile: str | None = None
        """The one that failed."""

    @classmethod
    def of(cls, findings: Iterable[Finding], log: Path | None = None) -> Self:
        ordered = worst_first(findings)
        failure = cls(ordered[0].cause, ordered[0].message)
        failure.findings, failure.log = ordered, log
        return failure

    @property
    def finding(self) -> Finding:
        return self.findings[0]

    @property
    def findings_beside_fixes(self) -> tuple[Finding, ...]:
        """For a view that lists the fixes too, so that the first is not said twice."""
        if self.finding.fix in self.fixes:
            return (self.finding.replace(fix=""), *self.findings[1:])
        return self.findings


class Refused(KilnError):
    """The answer is no: it cannot build, will not run, does not fit, or failed."""


class BadInput(KilnError):
    """Wrong usage, or a file that is missing, damaged or of the wrong kind."""

    exit_status = 2


class Cancelled(KilnError):
    """The user stopped the work."""

    def __init__(
        self,
        cause: CauseId = "cancelled",
        message: str = "Cancelled. Nothing was changed.",
        fix: Fix | str = "",
    ) -> None:
        super().__init__(cause, message, fix)


def from_os_error(failure: OSError) -> KilnError:
    """What the system refused, in the user's terms."""
    where = f" {failure.filename}" if failure.filename else ""
    if failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        message = f"The disk filled up while writing{where or ' a file'}."
        if failure.filename and not _is_ours(failure.filename):
            return Refused("disk-full", message, "Free some space there, or use another disk.")
        return Refused("disk-full", message, MAKE_ROOM)
    if failure.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        fix = "Correct its permissions and those of the folders above it, or use another path."
        if failure.filename and _is_ours(failure.filename):
            fix = "Correct its permissions, or set LLAMAKILN_HOME to a folder you can write to."
        return Refused(
            "permission-denied", f"Cannot use{where or ' a file'}: {failure.strerror}.", fix
        )
    if failure.filename and failure.errno in _BAD_PATH:
        return BadInput(
            "file-unreadable", f"Cannot use{where}: {failure.strerror}.", "Check the path."
        )
    return Refused("system-error", f"The system refused{where}: {failure.strerror or failure}.")


def _is_ours(filename: object) -> bool:
    """Whether it is in one of our folders, or is a folder that has to be made on the way there."""
    path = Path(os.path.realpath(str(filename)))
    for folder in (paths.config_dir(), paths.data_dir(), paths.cache_dir(), paths.state_dir()):
        ours = Path(os.path.realpath(folder))
        if path.is_relative_to(ours) or (path in ours.parents and not os.path.lexists(path)):
            return True
    return False
