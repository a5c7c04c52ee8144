"""What to do about a finding. The commands print it as a command, and the app offers a key."""

import re
from typing import Any, Literal, Self

from pydantic import model_validator

from llamakiln.values import Value

Action = Literal[
    "retry",  # whatever was just asked, with the fix's details added
    "detect", "write-machine-file", "plan", "build", "add-kernels",
    "fetch", "fetch-runtime", "list-toolchains",
    "list-builds", "use-build", "remove-build", "prune", "adopt", "export-build",
    "inspect", "verify",
    "list-models", "get-model", "list-profiles", "list-starters", "new-profile", "import-running",
    "edit-profile", "remove-profile", "make-key", "fit", "export-profile",
    "list-groups", "show-group", "edit-group", "remove-group", "make-group-key",
    "autostart", "no-autostart",
    "run", "restart", "stop", "list-servers", "monitor", "read-log",
    "explain-profile", "explain-kernel-log", "explain-end-of-log", "report",
    "upgrade", "bisect", "compare", "tune",
]  # fmt: skip


class Change(Value):
    what: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.what}: {self.before or 'unset'} → {self.after or 'unset'}"


class Fix(Value):
    """Wherever a fix is wanted, a sentence stands for one that only the user can make."""

    text: str = ""
    """It reads well alone, and names no command and no key."""
    action: Action | None = None
    subject: str = ""
    """The profile, build or file to act on."""
    details: tuple[tuple[str, str], ...] = ()
    """Named values for the action. An empty value is a switch."""
    otherwise: "Fix | None" = None
    changes: tuple[Change, ...] = ()
    """What it would change, for a fix that was worked out for this very failure."""
    caveat: str = ""
    command: str = ""
    """One that only the user can run, as with sudo."""

    @classmethod
    def by(cls, action: Action, text: str, subject: str = "", /, **details: object) -> Self:
        named = tuple((name, str(value)) for name, value in details.items())
        return cls(text=text, action=action, subject=subject, details=named)

    @model_validator(mode="before")
    @classmethod
    def _from_a_sentence(cls, given: Any) -> Any:
        return {"text": given} if isinstance(given, str) else given

    def after(self, first: "Fix | str") -> "Fix":
        """This fix, as the second choice."""
        return Fix.model_validate(first).replace(otherwise=self)

    @property
    def choices(self) -> tuple["Fix", ...]:
        return (self, *self.otherwise.choices) if self.otherwise else (self,)

    @property
    def sentence(self) -> str:
        """The command ends it, so that it can be copied."""
        return f"{self.text.removesuffix('.')}: {self.command}" if self.command else self.text

    @property
    def known_details(self) -> dict[str, str]:
        """Without those that the user has to fill in, which are a word in capitals."""
        return {name: value for name, value in self.details if not re.fullmatch("[A-Z]+", value)}

    def __hash__(self) -> int:
        return hash((self.text, self.action, self.subject, self.details))

    def __bool__(self) -> bool:
        return bool(self.text)

    def __str__(self) -> str:
        return " ".join(choice.sentence for choice in self.choices)
