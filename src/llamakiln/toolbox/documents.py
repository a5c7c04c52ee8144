"""JSON files that hold one value and say which format they are in."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from llamakiln.findings import BadInput, Fix
from llamakiln.toolbox.files import check_size, read_text, write_atomically
from llamakiln.toolbox.text import MIB
from llamakiln.values import Value

V = TypeVar("V", bound=Value)

_KIND = "cache"
_LARGEST = 16 * MIB


def check_format(found: Any, known: int, path: Path, kind: str) -> None:
    """Refuse a file from a later release before anything can misread or overwrite it."""
    if str(found).isdecimal() and int(found) > known:
        raise BadInput(
            "format-too-new",
            f"{path} is a {kind} in format {found}; this llamakiln reads up to format {known}.",
            "Upgrade llamakiln. The file has been left as it is.",
        )


def first_problem(failure: ValidationError) -> str:
    problem = failure.errors()[0]
    where = ".".join(map(str, problem["loc"]))
    what = problem["msg"].removeprefix("Value error, ")
    return f"{where}: {what}" if where else what


def read_document(path: Path, model: type[V], kind: str, fix: Fix | str = "") -> V:
    """The value in a JSON file. The default of the model's `format` is the newest we read."""
    return validated(read_object(path, kind, fix), path, model, kind, fix)


def read_object(
    path: Path, kind: str, fix: Fix | str, parse_float: Callable[[str], Any] = float
) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path, kind, _LARGEST), parse_float=parse_float)
    except (ValueError, RecursionError) as failure:
        message = f"{path} is not a {kind}: it is not valid JSON."
        raise BadInput("file-invalid", message, fix, evidence=str(failure)) from None
    if not isinstance(data, dict):
        raise BadInput("file-invalid", f"{path} is not a {kind}: it holds no JSON object.", fix)
    return data


def validated(data: dict[str, Any], path: Path, model: type[V], kind: str, fix: Fix | str) -> V:
    check_format(data.get("format"), model.model_fields["format"].default, path, kind)
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        message = f"{path} is not a valid {kind}."
        raise BadInput("file-invalid", message, fix, evidence=first_problem(failure)) from None


def write_document(path: Path, value: Value, *, private: bool = False) -> None:
    text = json.dumps(value.model_dump(mode="json"), indent=2) + "\n"
    check_size(path, text, _LARGEST)
    write_atomically(path, text, private=private)


def try_read(path: Path, model: type[V]) -> V | None:
    """None for one that is missing, damaged or from a later release."""
    with contextlib.suppress(BadInput):
        return read_document(path, model, _KIND)
    return None


def try_write(path: Path, value: Value) -> None:
    """A damaged one is replaced. One from a later release is left as it is."""
    found = None
    with contextlib.suppress(BadInput):
        found = read_object(path, _KIND, fix="").get("format")
    # A ValueError is a name that is not UTF-8, which JSON cannot hold.
    with contextlib.suppress(BadInput, OSError, ValueError):
        check_format(found, type(value).model_fields["format"].default, path, _KIND)
        write_document(path, value)
