"""A repository's GGUF files as the hub last listed them, and the quants that they make."""

import functools
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

from llamakiln import paths
from llamakiln.findings import BadInput
from llamakiln.models import header_files
from llamakiln.models.model import stem_of
from llamakiln.models.repository import (
    DRAFTS,
    PROJECTOR,
    companion_of,
    is_repository,
    model_for,
    models_among,
    shards_of,
    tag_of,
)
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.text import listed, suggestion
from llamakiln.values import Value

MAIN = "main"
DIGEST = r"(?:[0-9a-f]{40}|[0-9a-f]{64})"

_LINK = re.compile(r"(?i)(https?|hf)://|(www\.)?(huggingface|hf)\.co/")
_NAMES_IN_A_MESSAGE = 40


class Reference(NamedTuple):
    """What a user's name or link points at."""

    repository: str
    quant: str = ""
    """A tag, or the path of a file or a folder within the repository."""
    revision: str = MAIN


class Entry(Value):
    """A repository, as a search tells of it."""

    repository: str
    parameters: int | None = Field(lt=1 << 62)
    architecture: str | None
    task: str | None
    downloads: int | None = Field(lt=1 << 62)
    gated: bool


def is_link(text: str) -> bool:
    return bool(_LINK.match(text))


def names_a_repository(text: str) -> bool:
    """Whether it reads as a link, or as owner/name with perhaps a tag or a file after a colon."""
    return is_link(text) or is_repository(text.partition(":")[0])


def _inside(name: str) -> str:
    if not name.isprintable() or "\\" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError("it would not stay in the repository's folder")
    return name


class RemoteFile(Value):
    """Its name and its checksum become paths, so neither is taken on trust."""

    name: Annotated[str, AfterValidator(_inside)]
    size: int = Field(ge=0)
    checksum: str = Field(pattern=rf"^{DIGEST}?$")
    """SHA-256, or git's own for a small file. A gated repository may hide it."""


Files = tuple[RemoteFile, ...]
"""One model: a file, or its shards."""


def bytes_of(files: Files) -> int:
    return sum(file.size for file in files)


def header_path(files: Files) -> Path:
    """By content, so that it outlasts the commits that leave the model alone."""
    folder = short_hash(*((file.checksum, file.size) for file in files))
    name = stem_of(PurePosixPath(files[0].name))
    return paths.cache_dir() / "headers" / folder / f"{name}{header_files.SUFFIX}"


@dataclass(frozen=True)
class Quant:
    tag: str | None
    """None where owner/name:TAG cannot mean it."""
    files: Files
    projector: Files = ()
    draft: Files = ()

    @property
    def name(self) -> str:
        return self.tag or self.files[0].name

    @property
    def size(self) -> int:
        return bytes_of(self.files)

    @property
    def draft_kind(self) -> str:
        """As in mtp or eagle3."""
        kinds = (kind for file in self.draft for kind in DRAFTS if kind in file.name)
        return next(kinds, "").removesuffix("-")


class Listing(Value):
    format: int = 1
    repository: str
    revision: str = MAIN
    commit: str = Field(pattern=rf"^{DIGEST}$")
    files: Files

    @functools.cached_property
    def by_name(self) -> dict[str, RemoteFile]:
        return {file.name: file for file in self.files}

    def files_of(self, name: str | None) -> Files:
        """Nothing for a model that lacks a shard, as one does while it is being uploaded."""
        shards = shards_of(name) if name else []
        is_whole = all(shard in self.by_name for shard in shards)
        return tuple(self.by_name[shard] for shard in shards) if is_whole else ()

    @functools.cached_property
    def quants(self) -> list[Quant]:
        """The smallest first."""
        names, models = list(self.by_name), models_among(self.by_name)
        companions = [name for name in names if any(w in name for w in (PROJECTOR, *DRAFTS))]
        quants = []
        for model in filter(self.files_of, models):
            tag = tag_of(model, models)
            projector = companion_of(model, PROJECTOR, companions)
            drafts = (companion_of(model, kind, companions, tag or "") for kind in DRAFTS)
            draft = next((name for name in drafts if name and name not in models), None)
            quants.append(Quant(tag, *map(self.files_of, (model, projector, draft))))
        return sorted(quants, key=lambda quant: quant.size)

    def quant(self, wanted: str) -> Quant:
        """By its tag, any of its files, or its folder."""
        by_file = {file.name: quant for quant in self.quants for file in quant.files}
        in_folder = [one for one in self.quants if one.files[0].name.startswith(f"{wanted}/")]
        tagged = model_for(wanted, models_among(self.by_name))
        if found := by_file.get(wanted) or by_file.get(tagged or ""):
            return found
        if len(in_folder) == 1:
            return in_folder[0]
        raise self.lacks(wanted)

    def lacks(self, wanted: str) -> BadInput:
        names = [quant.name for quant in self.quants]
        evidence = f"It has {listed(names[:_NAMES_IN_A_MESSAGE])}."
        message = f"{self.repository} has no quant {wanted}."
        fix = suggestion(wanted, names) or "Name one of those."
        return BadInput("quant-missing", message, fix, evidence)


def endpoint_in(environment: Mapping[str, str] = os.environ) -> str:
    """The mirror that llama.cpp would ask, or nothing for the hub itself."""
    return (environment.get("MODEL_ENDPOINT") or environment.get("HF_ENDPOINT", "")).rstrip("/")


def _path(repository: str, environment: Mapping[str, str]) -> Path:
    name = short_hash(endpoint_in(environment), repository)
    return paths.cache_dir() / "repositories" / f"{name}.json"


def keep_listing(listing: Listing, environment: Mapping[str, str]) -> None:
    if listing.revision == MAIN:
        try_write(_path(listing.repository, environment), listing)


def kept_listing(
    repository: str, environment: Mapping[str, str], within_seconds: float | None = None
) -> Listing | None:
    path = _path(repository, environment)
    listing = try_read(path, Listing)
    if listing and within_seconds and time.time() - path.stat().st_mtime > within_seconds:
        return None
    return listing
