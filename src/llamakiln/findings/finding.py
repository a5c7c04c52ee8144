from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    GetPydanticSchema,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from llamakiln.findings.fix import Fix
from llamakiln.findings.ids import CauseId
from llamakiln.values import Value

Severity = Literal["error", "warning", "note"]

MARKS = {"ok": "✓", "error": "✗", "warning": "!", "note": "·"}
"""Signs, so that colour never carries meaning alone."""
WHOLE_FIX = "whole_fix"
"""In JSON `fix` is a sentence, so a fix that is more than that also stands whole under this key."""


class Finding(Value):
    """One thing worth telling the user, worded like a colleague's answer."""

    cause: Annotated[CauseId, GetPydanticSchema(lambda _, schema_of: schema_of(str))]
    """A file from a later release may name any."""
    severity: Severity
    message: str
    fix: Fix = Field(default_factory=Fix)
    evidence: str = ""
    line: int | None = None
    """Where a log shows it, counted from 1."""
    subject: str | None = None
    """The flag, library, architecture or the like that a log names."""

    def as_warning(self) -> Self:
        """An error that no longer stops anything. Warnings and notes stay as they are."""
        return self.replace(severity="warning") if self.severity == "error" else self

    def about(self, subject: str) -> Self:
        """With the profile that its fix is for, which whoever found it did not know."""
        is_for_a_profile = (
            self.fix.action in ("fit", "edit-profile", "add-kernels") and not self.fix.subject
        )
        return self.replace(fix=self.fix.replace(subject=subject)) if is_for_a_profile else self

    @model_serializer(mode="wrap")
    def _with_fix_as_a_sentence(self, serialise: SerializerFunctionWrapHandler) -> Any:
        data = serialise(self)
        if any(choice.action or choice.command for choice in self.fix.choices):
            data[WHOLE_FIX] = data["fix"]
        return data | {"fix": str(self.fix)}

    @model_validator(mode="before")
    @classmethod
    def _with_whole_fix(cls, given: Any) -> Any:
        if isinstance(given, dict) and WHOLE_FIX in given:
            return given | {"fix": given[WHOLE_FIX]}
        return given


def error(cause: CauseId, message: str, fix: Fix | str = "", evidence: str = "") -> Finding:
    return Finding(cause=cause, severity="error", message=message, fix=fix, evidence=evidence)


def warning(cause: CauseId, message: str, fix: Fix | str = "", evidence: str = "") -> Finding:
    return Finding(cause=cause, severity="warning", message=message, fix=fix, evidence=evidence)


def note(cause: CauseId, message: str, fix: Fix | str = "", evidence: str = "") -> Finding:
    return Finding(cause=cause, severity="note", message=message, fix=fix, evidence=evidence)


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Errors, then warnings, then notes, each once and otherwise in the order given."""
    order = get_args(Severity)
    return tuple(sorted(dict.fromkeys(findings), key=lambda found: order.index(found.severity)))
