"""A model as one thing, however many files hold it."""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import TypeVar

from llamakiln.findings import BadInput, Finding, error, warning
from llamakiln.models.forks import IK, Fork
from llamakiln.models.gguf import Header, bad_model, file_status, read_header
from llamakiln.models.header_files import is_header_file, read_header_file
from llamakiln.models.tensor_types import FILE_TYPES, IK_TYPE_NAMES, TYPE_NAMES
from llamakiln.toolbox.text import listed, plain
from llamakiln.values import Value

_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)
_MAX_SHARDS = 1024

Stamp = tuple[int, int]
P = TypeVar("P", bound=PurePath)


class Model(Value):
    path: Path
    """What llama.cpp is given: the file, or the first shard. Before a download, a header file."""
    files: tuple[Path, ...]
    name: str
    architecture: str
    quantisation: str
    size_bytes: int
    parameters: int
    trained_context: int | None
    layers: int | None
    experts: int
    embedding_length: int | None
    """For a projector, that of the model which it says it is for."""
    tensor_types: tuple[str, ...]
    """As ggml names them, such as Q4_K; the one that takes most space first."""
    projection_widths: tuple[int, ...] = ()
    """The dimensions of a projector's last stage, one of which is its model's width."""
    projector: Path | None = None
    """The projector that the library found beside it."""

    @property
    def is_projector(self) -> bool:
        return self.architecture == "clip"

    @property
    def fork(self) -> Fork | None:
        """The one whose types of tensor it holds."""
        return None if IK_TYPE_NAMES.isdisjoint(self.tensor_types) else IK

    @property
    def has_unknown_types(self) -> bool:
        """Of some other fork, or of a llama.cpp that is newer than our tables."""
        return not TYPE_NAMES.issuperset(self.tensor_types)

    @property
    def stem(self) -> str:
        """The file's name without its ending and shard number."""
        return plain(stem_of(self.path))


def stem_of(path: PurePath) -> str:
    shard = _SHARD.fullmatch(path.name)
    return shard["stem"] if shard else path.stem


def shard_paths(path: P) -> tuple[P, ...]:
    """Every file of the set that `path` is named as a part of, in order."""
    shard = _SHARD.fullmatch(path.name)
    if not shard or not 1 <= int(shard["number"]) <= int(shard["count"]) <= _MAX_SHARDS:
        return (path,)
    return tuple(
        path.with_name(f"{shard['stem']}-{number:05}-of-{shard['count']}.gguf")
        for number in range(1, int(shard["count"]) + 1)
    )


def stamps(path: Path) -> tuple[Stamp | None, ...]:
    """What changes when any file of the model does. None stands for a missing shard."""
    found: list[Stamp | None] = []
    for file in shard_paths(path):
        try:
            status = file.stat()
            found.append((status.st_size, status.st_mtime_ns))
        except OSError:
            found.append(None)
    return tuple(found)


def whole_header(path: Path) -> Header:
    """The first file's metadata with the tensors of every shard."""
    file_status(path)
    return _whole_header(path, stamps(path))


@functools.lru_cache(maxsize=16)
def _whole_header(path: Path, _stamps: tuple[Stamp | None, ...]) -> Header:
    if is_header_file(path):
        return read_header_file(path)
    first = read_header(path)
    count, files = whole_number(first, "split.count") or 1, shard_paths(path)
    if count == 1:
        return first
    if number := whole_number(first, "split.no"):
        message = f"{path} is shard {number + 1} of {count}; llama.cpp needs the first."
        raise bad_model(message, f"Use {files[0]}" if files[0] != path else "Use the first shard.")
    if len(files) != count or files[0] != path:
        fix = f"Give the shards their names back, as in NAME-00001-of-{count:05}.gguf"
        raise bad_model(f"{path} is the first of {count} shards, but is not named so.", fix)
    if missing := [file.name for file in files if not file.exists()]:
        raise BadInput(
            "model-file-missing",
            f"{path} is missing {len(missing)} of its {count} shards.",
            "Download the rest into the same folder.",
            f"Not found: {listed(missing[:3])}{'…' if len(missing) > 3 else ''}",
        )
    return joined(path, [first, *map(read_header, files[1:])])


def joined(path: PurePath, shards: Sequence[Header]) -> Header:
    first, tensors = shards[0], tuple(tensor for shard in shards for tensor in shard.tensors)
    expected = whole_number(first, "split.tensors.count") or len(tensors)
    is_whole = len(tensors) == len({tensor.name for tensor in tensors}) == expected
    if not is_whole or len(shards) != (whole_number(first, "split.count") or 1):
        raise bad_model(f"The shards of {path} do not belong together.", "Download them again.")
    return Header(first.metadata, tensors, sum(shard.file_bytes for shard in shards))


def whole_number(header: Header, key: str) -> int | None:
    value = header.metadata.get(key)
    return value if isinstance(value, int) and value >= 0 else None


def read_model(path: Path) -> Model:
    """What a model's headers say. Asking again is free until one of its files changes."""
    return _describe(path, whole_header(path))


@functools.lru_cache(maxsize=16)
def _describe(path: Path, header: Header) -> Model:
    architecture = header.metadata.get("general.architecture")
    if not isinstance(architecture, str) or not architecture:
        raise bad_model(f"{path} names no architecture, so it is not a model.", "Check the path.")
    if header.metadata.get("general.type") == "adapter":
        raise bad_model(
            f"{path} is an adapter, not a model.", "Name it as a LoRA adapter, beside its model."
        )
    by_type: Counter[str] = Counter()
    for tensor in header.tensors:
        by_type[tensor.type] += tensor.size
    types = tuple(name for name, _ in by_type.most_common())
    file_type = whole_number(header, "general.file_type")
    files = shard_paths(path) if (whole_number(header, "split.count") or 1) > 1 else (path,)
    widths = {n for tensor in header.tensors if tensor.name.startswith("mm.") for n in tensor.shape}
    return Model(
        path=path,
        files=files,
        name=plain(str(header.metadata.get("general.name") or path.stem))[:200],
        architecture=plain(architecture)[:200],
        quantisation=FILE_TYPES.get(-1 if file_type is None else file_type) or "".join(types[:1]),
        size_bytes=header.file_bytes,
        parameters=sum(math.prod(tensor.shape) for tensor in header.tensors),
        trained_context=whole_number(header, f"{architecture}.context_length"),
        layers=whole_number(header, f"{architecture}.block_count"),
        experts=whole_number(header, f"{architecture}.expert_count") or 0,
        embedding_length=whole_number(header, f"{architecture}.embedding_length")
        or whole_number(header, "clip.vision.projection_dim")
        or whole_number(header, "clip.audio.projection_dim"),
        tensor_types=types,
        projection_widths=tuple(sorted(widths)),
    )


def projector_mismatch(model: Model, projector: Model) -> Finding | None:
    """Why a projector cannot feed this model: it must produce embeddings of the model's width."""
    fix = "Use the mmproj file that was published with this model."
    if not projector.is_projector:
        message = f"{projector.path} is a {projector.architecture} model, not a projector."
        return error("mmproj-mismatch", message, fix)
    width, stated = model.embedding_length, projector.embedding_length
    if not width or stated == width:
        return None
    if width in projector.projection_widths or not (stated or projector.projection_widths):
        if not stated:
            return None
        # Older converters recorded the image encoder's width, so the statement proves nothing.
        message = f"{projector.path.name} may be for another model than {model.path.name}."
        return warning("mmproj-mismatch", message, fix, f"It states width {stated}, not {width}.")
    message = f"{projector.path.name} is for another model than {model.path.name}."
    evidence = f"The model's embeddings are {width} wide; the projector's are {stated or 'not'}."
    return error("mmproj-mismatch", message, fix, evidence)
