"""The saved profiles, and the edits to them that have not been saved."""

from typing import Any

from llamakiln.findings import Finding
from llamakiln.profiles.profile import Edits, Profile
from llamakiln.profiles.secrets import with_secrets_apart


class UnsavedEdits:
    """Only changed keys are remembered, so an edit made to the file meanwhile is never undone."""

    def __init__(self) -> None:
        self.saved: dict[str, Profile] = {}
        self.broken: dict[str, Finding] = {}
        self._edits: dict[str, dict[str, Any]] = {}

    def read(self, saved: dict[str, Profile], broken: dict[str, Finding]) -> None:
        self.saved, self.broken = saved, broken

    @property
    def names(self) -> list[str]:
        return sorted({*self.saved, *self.broken}, key=str.casefold)

    @property
    def unsaved(self) -> list[str]:
        return [name for name in self._edits if name in self.saved]

    def edits(self, name: str) -> Edits:
        return self._edits.get(name, {})

    def get(self, name: str) -> Profile | None:
        """With its edits."""
        saved = self.saved.get(name)
        return saved.changed(**self.edits(name)) if saved and name in self._edits else saved

    def add(self, name: str, edits: Edits) -> None:
        """A secret among them is set apart at once, so that it shows nowhere."""
        saved = self.saved[name]
        profile = saved.changed(**self.edits(name)).changed(**edits)
        if profile.has_secrets:
            profile = with_secrets_apart(name, profile)
        self._edits[name] = saved.edits_to(profile)
        if not self._edits[name]:
            self.discard(name)

    def discard(self, name: str) -> None:
        self._edits.pop(name, None)

    def settle(self, name: str, saved: Profile) -> None:
        """The profile has just been written."""
        self.saved[name] = saved
        self.broken.pop(name, None)
        self.discard(name)
