"""The user's preferences: one TOML file whose comments survive our edits."""

import tomllib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from llamakiln import paths
from llamakiln.findings import BadInput
from llamakiln.toolbox.documents import check_format, first_problem
from llamakiln.toolbox.files import (
    check_size,
    read_text,
    read_text_to_rewrite,
    user_path,
    write_atomically,
)
from llamakiln.toolbox.text import suggestion
from llamakiln.values import Value

Line = Literal["stable", "nightly"]

_KIND = "settings file"


class Preferences(Value):
    format: int = 1
    theme: str | None = None
    source: str | None = None
    """Where llama.cpp comes from when no source is named: a fork or a mirror."""
    line: Line = "stable"
    """Which of upstream's tags to follow: the vX.Y.Z made by hand, or the bNNNN made all day."""
    conda_mirror: str | None = Field(default=None, pattern=r"^(https?://|file://|/)\S")
    """The address of a copy of conda-forge, to fetch toolchains from instead."""
    toolkit_folders: tuple[str, ...] = ()
    """More places to look for CUDA toolkits and compilers."""
    model_folders: tuple[str, ...] = ()


def preferences_path() -> Path:
    return paths.config_dir() / "settings.toml"


def _read(read: Callable[[Path, str], str] = read_text) -> tuple[str, dict[str, Any]]:
    path, known = preferences_path(), Preferences().format
    text = read(path, _KIND) if path.exists() else f"format = {known}\n"
    try:
        values = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as failure:
        message = f"{path} is not valid TOML."
        raise BadInput("file-invalid", message, "Correct that line.", str(failure)) from None
    check_format(values.get("format"), known, path, _KIND)
    return text, values


def load_preferences() -> Preferences:
    _, values = _read()
    for key in values.keys() - Preferences.model_fields.keys():
        fix = suggestion(key, Preferences.model_fields) or "Remove it."
        raise BadInput("file-invalid", f"{preferences_path()} has the unknown key {key!r}.", fix)
    try:
        return Preferences.model_validate(values)
    except ValidationError as failure:
        message = f"{preferences_path()} is not a valid {_KIND}."
        raise BadInput("file-invalid", message, "Correct it.", first_problem(failure)) from None


def save_preferences(**changes: Any) -> None:
    with _lock():
        _save(changes)


def update_preferences(change: Callable[[Preferences], dict[str, Any]]) -> None:
    """Read, change and save in one turn, so that two writers cannot undo each other."""
    with _lock():
        _save(change(load_preferences()))


def with_folder(known: tuple[str, ...], folder: Path) -> tuple[str, ...]:
    return known if folder in map(user_path, known) else (*known, str(folder))


def without_folder(known: tuple[str, ...], folder: Path) -> tuple[str, ...]:
    return tuple(kept for kept in known if user_path(kept) != folder)


def _lock() -> AbstractContextManager[object]:
    from filelock import FileLock  # slow to load, and most commands only read

    paths.config_dir().mkdir(parents=True, exist_ok=True)
    return FileLock(paths.config_dir() / ".lock")


def _save(changes: dict[str, Any]) -> None:
    import tomlkit  # keeps comments, and is likewise slow to load

    document = tomlkit.parse(_read(read_text_to_rewrite)[0])
    for key, value in changes.items():
        document[key] = list(value) if isinstance(value, tuple) else value
    text = tomlkit.dumps(document)
    check_size(preferences_path(), text)
    write_atomically(preferences_path(), text)
