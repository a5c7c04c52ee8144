"""The Hugging Face cache, which llama.cpp shares with other programs."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from llamakiln.models.model import shard_paths
from llamakiln.models.repository import is_repository
from llamakiln.toolbox.files import user_path

UNFINISHED = ".downloadInProgress"
"""llama.cpp's ending for a file that is arriving. With the same, each resumes the other's."""


def download_folders(environment: Mapping[str, str] = os.environ) -> list[Path]:
    """The Hugging Face and llama.cpp caches. llama.cpp downloads into the first."""
    cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    named = (
        ("LLAMA_CACHE", ""),
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
    )
    folders = [
        user_path(environment[name]) / below for name, below in named if environment.get(name)
    ]
    usual = [cache / "huggingface/hub", Path.home() / ".cache/huggingface/hub", cache / "llama.cpp"]
    return list(dict.fromkeys([*folders, *usual]))


def folder_name(repository: str) -> str:
    return f"models--{repository.replace('/', '--')}"


def _flat_start(repository: str) -> str:
    """How older builds begin the name of each file."""
    return f"{repository.replace('/', '_')}_"


def downloaded_files(repository: str, environment: Mapping[str, str]) -> dict[str, Path]:
    """Its whole models and their companions, by their paths within it. The newest come first."""
    if not is_repository(repository):
        return {}
    files: list[tuple[str, Path]] = []
    flat = _flat_start(repository)
    for folder in download_folders(environment):
        snapshots = folder.glob(f"{folder_name(repository)}/snapshots/*")
        for snapshot in sorted(snapshots, key=lambda one: (not _is_main(one), one)):
            found = snapshot.glob("**/*.gguf")
            files += sorted((str(file.relative_to(snapshot)), file) for file in found)
        files += sorted((f.name.removeprefix(flat), f) for f in folder.glob(f"{flat}*.gguf"))
    whole: dict[str, Path] = {}
    for name, file in files:
        if name not in whole and all(map(os.path.exists, shard_paths(file))):
            whole[name] = file
    return whole


def _is_main(snapshot: Path) -> bool:
    with contextlib.suppress(OSError):
        return (snapshot.parents[1] / "refs/main").read_bytes().strip() == snapshot.name.encode()
    return False


def unfinished_repositories() -> list[str]:
    files = download_folders()[0].glob(f"models--*/blobs/*{UNFINISHED}")
    names = (file.parents[1].name.removeprefix("models--").replace("--", "/") for file in files)
    return sorted(set(filter(is_repository, names)))


def bytes_arriving(repository: str, environment: Mapping[str, str], since: float) -> int | None:
    """The size of its unfinished files that have grown since then, or None while there are none."""
    if not is_repository(repository):
        return None
    sizes = []
    for folder in download_folders(environment):
        for start in (f"{folder_name(repository)}/**/", _flat_start(repository)):
            with contextlib.suppress(OSError):  # a file is renamed the moment it is whole
                found = [file.stat() for file in folder.glob(f"{start}*{UNFINISHED}")]
                sizes += [one.st_size for one in found if one.st_mtime >= since]
    return sum(sizes) if sizes else None
