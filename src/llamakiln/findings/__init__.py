"""What the product has to say when something is wrong: the cause, the evidence and the fix."""

from llamakiln.findings.errors import BadInput, Cancelled, KilnError, Refused
from llamakiln.findings.finding import (
    Finding,
    Severity,
    error,
    errors_in,
    note,
    warning,
    worst_first,
)
from llamakiln.findings.fix import Fix
from llamakiln.findings.ids import CauseId

__all__ = [
    "BadInput",
    "Cancelled",
    "CauseId",
    "Finding",
    "Fix",
    "KilnError",
    "Refused",
    "Severity",
    "error",
    "errors_in",
    "note",
    "warning",
    "worst_first",
]
