"""The saved profiles, and the edits to them that have not been saved."""

from typing import Any

from llamakiln.findings import Finding
from llamakiln.profiles.profile import Profile, lifted


class Drafts:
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

    def get(self, name: str) -> Profile | None:
        """With its edits, and with flags moved into the keys that the form shows."""
        saved = self.saved.get(name)
        return lifted(saved).replace(**self._edits.get(name, {})) if saved else None

    def put(self, name: str, profile: Profile) -> None:
        saved = lifted(self.saved[name])
        self._edits[name] = {key: value for key, value in profile if value != getattr(saved, key)}
        if not self._edits[name]:
            self.discard(name)

    def discard(self, name: str) -> None:
        self._edits.pop(name, None)

    def settle(self, name: str, saved: Profile) -> None:
        """The profile has just been written."""
        self.saved[name] = saved
        self.broken.pop(name, None)
        self.discard(name)
