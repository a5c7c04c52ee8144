"""One profile's settings, a row each, and what Enter, the arrows and Backspace do on them."""

import shlex
from dataclasses import dataclass
from functools import partial
from typing import Any

from textual.content import Content
from textual.message import Message

from llamakiln.findings import BadInput
from llamakiln.launch.editing import edits_from, model_edits
from llamakiln.launch.getting import ModelOrder
from llamakiln.launch.preview import Outlook
from llamakiln.llamacpp import options
from llamakiln.llamacpp.values import spelled
from llamakiln.machine.model import Machine
from llamakiln.models.model import Model
from llamakiln.profiles.profile import DEFAULTS, Edits, Profile
from llamakiln.store.builds import CURRENT, build_names
from llamakiln.tui.dialogs import Asking
from llamakiln.tui.launch.api_key import choose_key
from llamakiln.tui.launch.pickers import GpuPicker, ModelPicker, Picked
from llamakiln.tui.launch.row_list import SettingList
from llamakiln.tui.launch.rows import cache_types, environment_line, preset_kind, rows_for, stepped
from llamakiln.tui.text import marked
from llamakiln.views.memory import tokens

_HINTS = {
    "margin_mib": "What Fit for me leaves free on each card for other programs: 2G, or MiB.",
    "cache": options.CACHE_TYPE_K.help,
    "args": "More llama-server flags, quoted as for a shell. Keys move to a private file.",
    "env": "NAME=value pairs, quoted as for a shell. Tokens move to a private file.",
    "cwd": "The server's working folder, where relative paths start.",
}
_PRESET_VERDICTS = {
    "ok": "fits",
    "warning": "fits with another split: F finds it",
    "error": "does not fit",
}
_KEYS_BEHIND = {
    "cache": ("cache_type_k", "cache_type_v"),
    "share": ("tensor_split",),
    "gpus": ("gpus", "pin_gpus", "tensor_split"),
    "env": ("env", "secret_env_file"),
    "draft_model": ("draft_model", "draft_hf"),
    "model": (),
}


class ProfileForm(SettingList, Asking):
    HELP = """
        Left and right step a value that sits between arrows. Enter types or picks any value,
        and Backspace leaves it to llama.cpp. Under the context, each usual size is marked
        ✓ where it fits with the other settings as they are, ! where it needs another split, and
        ✗ where it does not fit.
        """

    class Edited(Message):
        """There are edits to take."""

    @dataclass
    class KeyGiven(Message):
        """A key is saved at once, as on the command line."""

        key: str
        made: bool = False

    @dataclass
    class Ordered(Message):
        """A model has to be downloaded before the row can take it."""

        key: str
        order: ModelOrder

    def __init__(self, id: str, machine: Machine) -> None:
        super().__init__(id)
        self.profile = Profile()
        self._untaken: list[Edits] = []
        self._outlook = Outlook()
        self._machine = machine

    def show(self, outlook: Outlook, machine: Machine) -> None:
        self._outlook, self._machine = outlook, machine
        self.show_rows(rows_for(self.profile, outlook, machine))

    def _change(self, edits: Edits) -> None:
        self.profile = self.profile.changed(**edits)  # keys may outrun the tab
        self._untaken.append(edits)
        self.post_message(self.Edited())

    def take_edits(self) -> list[Edits]:
        edits, self._untaken = self._untaken, []
        return edits

    def step_row(self, place: int, by: int) -> None:
        if (row := self.rows[place]).steps:
            self._change(stepped(row, by, self.profile, self._outlook))

    def reset_row(self, place: int) -> None:
        self._change(defaults(self.rows[place].key))

    def edit_row(self, place: int) -> None:
        row = self.rows[place]
        match row.key:
            case "model" | "mmproj" | "draft_model":
                picker = ModelPicker(
                    row.label, self._machine, self._outlook.build, projectors=row.key == "mmproj"
                )
                self.open(picker, partial(self.take_file, row.key))
            case "build":
                names = [(name, name) for name in (CURRENT, *build_names())]
                self.choose("Build", names, lambda name: self._change({"build": name}))
            case "context" if self._outlook.presets:
                self._choose_context()
            case "gpus":
                self._pick_gpus()
            case "api_key_file":
                self.choose_key()
            case "restart" | "flash_attention":
                self.step_row(place, -1 if self.profile.value("flash_attention") == "on" else 1)
            case "share":
                self._type("tensor_split", options.TENSOR_SPLIT.label)
            case _:
                self._type(row.key, row.label)

    def _type(self, key: str, title: str) -> None:
        profile = self.profile
        self.ask(
            title,
            lambda text: self._change(_typed(profile, key, text)),
            value=_written(profile, key),
            hint=f"{_HINTS.get(key) or options.BY_KEY[key].help}\nEmpty resets it.",
            check=lambda text: profile.changed(**_typed(profile, key, text)),
            path=key in ("cwd", "api_key_file"),
        )

    def take_file(self, key: str, choice: Picked) -> None:
        if isinstance(choice, ModelOrder):
            self.post_message(self.Ordered(key, choice))
        else:
            self._change(file_edits(key, choice))

    def _choose_context(self) -> None:
        def chosen(context: int) -> None:
            if context:
                self._change({"context": context})
            else:
                self._type("context", options.CONTEXT.label)

        choices: list[tuple[str | Content, int]] = [("Type a number…", 0)]
        for preset in self._outlook.presets:
            kind = preset_kind(preset)
            sizes = f"{tokens(preset.context):>7}  {preset.slot_context:>9,} for each slot"
            choices.append((marked(kind, f"{sizes}  {_PRESET_VERDICTS[kind]}"), preset.context))
        self.choose("Context", choices, chosen)

    def _pick_gpus(self) -> None:
        def picked(gpus: tuple[str, ...]) -> None:
            if gpus == self.profile.gpus:
                self._change({"pin_gpus": True})
            else:
                self._change({"gpus": gpus, "pin_gpus": True, "tensor_split": ()})

        if self._machine.gpus:
            self.open(GpuPicker(self._machine.gpus, self.profile.gpus), picked)
        else:
            self.tell("This machine has no cards. Backspace clears a profile's own.")

    def choose_key(self) -> None:
        choose_key(
            self,
            self.profile,
            lambda key, made: self.post_message(self.KeyGiven(key, made)),
            partial(self._type, "api_key_file", options.API_KEY_FILE.label),
        )


def file_edits(key: str, choice: Model | str) -> dict[str, Any]:
    if key == "model":
        return model_edits(choice)
    if isinstance(choice, Model):
        return defaults(key) | {key: str(choice.path)}
    return defaults(key) | {"draft_hf": choice}


def defaults(key: str) -> dict[str, Any]:
    """The edits that leave a row's setting to llama.cpp."""
    return {name: DEFAULTS[name] for name in _KEYS_BEHIND.get(key, (key,))}


def _written(profile: Profile, key: str) -> str:
    match key:
        case "cache":
            return cache_types(profile)
        case "env":
            return environment_line(profile)
        case "args":
            return shlex.join(profile.args)
    value = profile.value(key)
    return "" if value is None else spelled(value)


def _typed(profile: Profile, key: str, text: str) -> Edits:
    if key == "env":
        return profile.edits_to(profile.changed(env=_variables(text)))
    if key == "cache":
        first, _, second = text.replace(",", " ").partition(" ")
        return edits_from({"cache_type_k": first, "cache_type_v": second.strip() or first})
    return edits_from({key: text})


def _variables(text: str) -> dict[str, str]:
    try:
        return dict(word.split("=", 1) for word in shlex.split(text))
    except ValueError:
        fix = "Write NAME=value, with quotes around a value that has spaces."
        raise BadInput("profile-invalid", "These are not variables.", fix) from None
