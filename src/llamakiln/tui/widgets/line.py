"""A line to type in, which can complete a path."""

import os
from pathlib import Path

from textual import events
from textual.binding import Binding
from textual.suggester import Suggester
from textual.widgets import Input

_EDITING = ("delete", "cursor", "home", "end")


class PathSuggester(Suggester):
    def __init__(self) -> None:
        super().__init__(use_cache=False, case_sensitive=True)

    async def get_suggestion(self, value: str) -> str | None:
        folder, slash, start = value.rpartition("/")
        if not slash or not start:
            return None
        try:
            with os.scandir(Path(folder + slash).expanduser()) as entries:
                names = [e.name + "/" * e.is_dir() for e in entries if e.name.startswith(start)]
        except (OSError, RuntimeError, ValueError):
            return None
        return folder + slash + min(names) if names else None


class Line(Input):
    """`usual` stands in it while it is empty. A `path` is completed as it is typed."""

    BINDINGS = [
        Binding("enter", "submit", "Accept"),
        Binding("tab", "complete", "Complete", tooltip="Complete the path"),
    ]

    def __init__(
        self, value: str = "", usual: str = "", *, path: bool = False, password: bool = False
    ) -> None:
        super().__init__(
            value,
            usual,
            password=password,
            suggester=PathSuggester() if path else None,
            select_on_focus=not value.endswith("/"),  # a folder is there to be typed after
            compact=True,
        )
        self.cursor_blink = False

    @property
    def typed(self) -> str:
        return self.value.strip()

    async def on_key(self, pressed: events.Key) -> None:
        """Textual would run Backspace's binding only after the letters that came with it."""
        bindings = self._bindings.key_to_bindings.get(pressed.key, ())
        if bindings and bindings[0].action.startswith(_EDITING):
            pressed.stop()
            pressed.prevent_default()
            await self.run_action(bindings[0].action)

    def validate_value(self, value: str) -> str:
        """A whole path, typed or pasted after the "~/" on offer, takes its place."""
        return value[2:] if self.suggester and value.startswith(("~//", "~/~/")) else value

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "complete" or len(self._suggestion) > len(self.value)

    def watch__suggestion(self) -> None:
        self.refresh_bindings()

    def action_complete(self) -> None:
        self.value = self._suggestion
        self.cursor_position = len(self.value)
