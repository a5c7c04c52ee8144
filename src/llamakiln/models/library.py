"""The models on this machine."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamakiln import paths
from llamakiln.findings import BadInput, Finding, KilnError
from llamakiln.models.hub_cache import download_folders
from llamakiln.models.model import Model, Stamp, projector_mismatch, read_model, shard_paths, stamps
from llamakiln.toolbox import preferences
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.toolbox.files import user_path
from llamakiln.values import Value

_MAX_DEPTH = 8
_NEVER_MODELS = {"blobs", "node_modules", "site-packages", "__pycache__"}
_PRECISIONS = ("F16", "BF16", "Q8_0", "F32")
_NOT_A_NAME = re.compile(r"mmproj|model|gguf|ud|b?f\d+|i?q\d|[kmsl01]|x+[sl]")


def lm_studio_folders() -> list[Path]:
    return [Path.home() / ".lmstudio/models", Path.home() / ".cache/lm-studio/models"]


class _Entry(Value):
    stamps: tuple[Stamp | None, ...]
    model: Model


class _Index(Value):
    format: int = 1
    entries: tuple[_Entry, ...] = ()


@dataclass(frozen=True)
class Library:
    models: tuple[Model, ...]
    """By name, each with its projector."""
    projectors: tuple[Model, ...]
    broken: dict[Path, Finding]
    folders: tuple[Path, ...]
    """Those that were searched."""


def index_path() -> Path:
    return paths.cache_dir() / "models.json"


def model_folders() -> list[Path]:
    own = [user_path(folder) for folder in preferences.load_preferences().model_folders]
    usual = [Path.home() / "models", *download_folders(), *lm_studio_folders()]
    return list(dict.fromkeys([*own, *usual]))


def checked_folder(text: str | Path) -> Path:
    folder = user_path(text)
    if not folder.is_dir():
        raise BadInput("file-missing", f"There is no folder at {folder}.", "Check the path.")
    return folder


def add_folder(text: str | Path) -> Path:
    folder = checked_folder(text)
    preferences.update_preferences(
        lambda old: {"model_folders": preferences.with_folder(old.model_folders, folder)}
    )
    return folder


def remove_folder(text: str | Path) -> Path:
    folder, known = user_path(text), preferences.load_preferences().model_folders
    if folder not in map(user_path, known):
        fix = f"The added folders are: {', '.join(known) or 'none'}"
        raise BadInput("file-missing", f"{folder} is not one of your model folders.", fix)
    preferences.update_preferences(
        lambda old: {"model_folders": preferences.without_folder(old.model_folders, folder)}
    )
    return folder


def find_models(folders: Iterable[Path] = ()) -> Library:
    """The models in these folders, or else in the user's own and the usual caches."""
    searched = tuple(folders) or tuple(model_folders())
    index = try_read(index_path(), _Index) or _Index()
    known = {entry.model.path: entry for entry in index.entries}
    entries, broken = {}, {}
    for path in _first_files(searched):
        now = stamps(path)
        try:
            fresh = path in known and known[path].stamps == now
            entries[path] = known[path] if fresh else _Entry(stamps=now, model=read_model(path))
        except KilnError as failure:
            broken[path] = failure.finding
    elsewhere = {path: e for path, e in known.items() if path not in entries and path.exists()}
    if known != entries | elsewhere:
        try_write(index_path(), _Index(entries=tuple((entries | elsewhere).values())))
    found = sorted((entry.model for entry in entries.values()), key=lambda m: m.stem.casefold())
    projectors = tuple(model for model in found if model.is_projector)
    # A file without tensors is only a vocabulary.
    models = [model for model in found if model.parameters and not model.is_projector]
    return Library(_paired(models, projectors), projectors, broken, searched)


def with_projector(model: Model) -> Model:
    """A model from outside the library, paired as it would be in it."""
    projectors = []
    nearby = (one for folder in _projector_folders(model) for one in folder.glob("*mmproj*.gguf"))
    for path in sorted(nearby):
        with contextlib.suppress(KilnError):
            projectors.append(read_model(path))
    return _paired([model], [found for found in projectors if found.is_projector])[0]


def _first_files(folders: Iterable[Path]) -> Iterator[Path]:
    """One path for each model, however many links and shards lead to it."""
    visited: set[tuple[int, int]] = set()
    for folder in folders:
        shards: set[Path] = set()
        for file in _ggufs(folder, visited, _MAX_DEPTH):
            if file not in shards:
                shards.update(shard_paths(file))
                yield file


def _ggufs(folder: Path, visited: set[tuple[int, int]], depth: int) -> Iterator[Path]:
    try:
        children = sorted(os.scandir(folder), key=lambda child: child.name)
        if not _is_new(folder.stat(), visited):
            return
    except OSError:
        return
    for child in children:
        if child.name.startswith(".") or child.name in _NEVER_MODELS:
            continue
        with contextlib.suppress(OSError):  # a link that leads nowhere, or in a circle
            if child.is_dir():
                yield from _ggufs(Path(child), visited, depth - 1) if depth else ()
            elif child.name.lower().endswith(".gguf") and _is_new(child.stat(), visited):
                yield Path(child)


def _is_new(status: os.stat_result, visited: set[tuple[int, int]]) -> bool:
    identity = (status.st_dev, status.st_ino)
    new = identity not in visited
    visited.add(identity)
    return new


def _paired(models: list[Model], projectors: Iterable[Model]) -> tuple[Model, ...]:
    by_folder = defaultdict(list)
    for projector in projectors:
        by_folder[projector.path.parent].append((projector, _words(projector)))
    paired = []
    for model in models:
        folders = _projector_folders(model)
        nearby = [candidate for folder in folders for candidate in by_folder.get(folder, ())]
        best = _best_projector(model, nearby) if nearby else None
        paired.append(model.replace(projector=best.path) if best else model)
    return tuple(paired)


def _projector_folders(model: Model) -> Sequence[Path]:
    """Repositories keep a quant, and above all a set of shards, in a folder below its projector."""
    folders = model.path.parents
    for depth, folder in enumerate(folders):
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            return folders[:depth]
    return folders[: 2 if len(model.files) > 1 else 1]


def _words(model: Model) -> set[str]:
    words = re.split(r"[^a-z0-9]+", model.stem.lower())
    return {word for word in words if word and not _NOT_A_NAME.fullmatch(word)}


def _best_projector(model: Model, nearby: list[tuple[Model, set[str]]]) -> Model | None:
    """One of the right width whose name, where it has one, is not another model's."""
    words = _words(model)
    fitting = [
        (len(named), projector)
        for projector, named in nearby
        if (named <= words or projector.name == model.name)
        and not projector_mismatch(model, projector)
    ]

    def preference(candidate: tuple[int, Model]) -> tuple[int, int]:
        shared, projector = candidate
        return -shared, (*_PRECISIONS, projector.quantisation).index(projector.quantisation)

    return min(fitting, key=preference)[1] if fitting else None
