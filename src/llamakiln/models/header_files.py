"""A model's header without the model: enough to know its memory and speed before a download."""

from pathlib import Path

from pydantic import ConfigDict

from llamakiln.models.gguf import Header, Skipped, Tensor
from llamakiln.toolbox.documents import read_document
from llamakiln.toolbox.files import write_atomically
from llamakiln.values import Value

SUFFIX = ".gguf-header"

_Number = bool | int | float
_LONGEST_KEPT = 1024  # a chat template is longer, and has no bearing


class _HeaderFile(Value):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = 1
    file_bytes: int
    metadata: dict[str, _Number | str | tuple[_Number, ...]]
    skipped: dict[str, int]
    tensors: tuple[Tensor, ...]


def is_header_file(path: Path) -> bool:
    return path.suffix == SUFFIX


def read_header_file(path: Path) -> Header:
    kept = read_document(path, _HeaderFile, "header file")
    skipped = {key: Skipped(count) for key, count in kept.skipped.items()}
    return Header({**kept.metadata, **skipped}, kept.tensors, kept.file_bytes)


def write_header_file(path: Path, header: Header) -> None:
    metadata, skipped = {}, {}
    for key, value in header.metadata.items():
        if isinstance(value, Skipped):
            skipped[key] = value.count
        else:
            metadata[key] = value[:_LONGEST_KEPT] if isinstance(value, str) else value
    kept = _HeaderFile(
        file_bytes=header.file_bytes, metadata=metadata, skipped=skipped, tensors=header.tensors
    )
    write_atomically(path, kept.model_dump_json())
