"""Choices in a file: the recipe that was last edited, and those of a build that goes on alone."""

from pathlib import Path
from typing import Self

from llamakiln import paths
from llamakiln.builder.choices import Choices
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.values import Value


class WrittenChoices(Value):
    format: int = 1
    choices: Choices
    machine_files: tuple[Path | None, ...] = ()
    """Where each of `choices.machines` came from, which a machine does not write down."""

    @classmethod
    def of(cls, choices: Choices) -> Self:
        return cls(choices=choices, machine_files=[machine.file for machine in choices.machines])

    @property
    def whole(self) -> Choices:
        pairs = zip(self.choices.machines, self.machine_files, strict=False)
        machines = [machine.replace(from_file=True, file=file) for machine, file in pairs]
        return self.choices.replace(machines=machines)


def without_login(choices: Choices) -> Choices:
    return choices.replace(source=choices.source.public) if choices.source else choices


def _path() -> Path:
    return paths.state_dir() / "recipe.json"


def remember_choices(choices: Choices) -> None:
    try_write(_path(), WrittenChoices.of(without_login(choices).replace(force=False)))


def last_choices() -> Choices:
    written = try_read(_path(), WrittenChoices)
    return written.whole if written else Choices()
