"""What a download tells whoever is watching."""

from dataclasses import dataclass

SILENT_SECONDS = 60.0
"""A host that says nothing for this long is given up on."""


@dataclass(frozen=True)
class Transfer:
    """How far a download has come."""

    what: str
    fraction: float
    detail: str = ""

    @property
    def summary(self) -> str:
        return f"{self.fraction:.0%}  {self.detail}".strip()
