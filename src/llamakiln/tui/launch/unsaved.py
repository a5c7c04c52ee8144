"""The saved profiles and groups, and the edits to profiles that have not been saved."""

from typing import Any

from llamakiln.findings import Finding
from llamakiln.profiles.groups import Group
from llamakiln.profiles.profile import Edits, Profile
from llamakiln.profiles.secrets import with_secrets_apart


class UnsavedEdits:
    """Only changed keys are remembered, so an edit made to the file meanwhile is never undone."""

    def __init__(self) -> None:
        self.saved: dict[str, Profile] = {}
        self.groups: dict[str, Group] = {}
        self.broken: dict[str, Finding] = {}
        self._edits: dict[str, dict[str, Any]] = {}

    def read(
        self,
        profiles: tuple[dict[str, Profile], dict[str, Finding]],
        groups: tuple[dict[str, Group], dict[str, Finding]],
    ) -> None:
        self.saved, self.groups = profiles[0], groups[0]
        unreadable = {name: why for name, why in groups[1].items() if name not in self.saved}
        self.broken = unreadable | profiles[1]

    @property
    def names(self) -> list[str]:
        profiles = sorted({*self.saved, *self.broken}, key=str.casefold)
        return [*sorted(self.groups, key=str.casefold), *profiles]

    @property
    def unsaved(self) -> list[str]:
        return [name for name in self._edits if name in self.saved]

    def edits(self, name: str) -> Edits:
        return self._edits.get(name, {})

    def edits_in(self, name: str) -> dict[str, Edits]:
        """By profile: its own, or those of a group's members."""
        names = self.groups[name].members if name in self.groups else [name]
        return {one: self.edits(one) for one in names if one in self.unsaved}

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
