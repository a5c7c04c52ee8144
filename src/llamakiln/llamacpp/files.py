"""The files that a launch loads. Until a repository's are here, header files stand for them."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from llamakiln.findings import BadInput, Fix
from llamakiln.hub.headers import kept_header
from llamakiln.hub.listing import kept_listing
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Settings
from llamakiln.models.hub_cache import downloaded_files
from llamakiln.models.repository import PROJECTOR, companion_of, model_for, models_among

_DRAFTS = {
    "draft-mtp": "mtp-",
    "draft-dflash": "dflash-",
    "draft-lilicorr": "dflash-",
    "draft-eagle3": "eagle3-",
    "draft-dspark": "dspark-",
}
"""From a kind of speculation to the repository's file that llama.cpp then fetches."""


class FileNames(NamedTuple):
    """Names within a repository."""

    model: str | None = None
    projector: str | None = None
    draft: str | None = None


class ModelFiles(NamedTuple):
    model: Path
    projector: Path | None
    draft: Path | None


def repository_of(settings: Settings) -> str:
    """Without its tag. Nothing where the model is a file."""
    named = "" if settings[options.MODEL] else settings[options.REPOSITORY] or ""
    return named.partition(":")[0]


def tag_in(settings: Settings) -> str:
    return (settings[options.REPOSITORY] or "").partition(":")[2]


def environment_of(settings: Settings) -> dict[str, str]:
    return {**os.environ, **settings.env}


def picked_from(names: Collection[str], settings: Settings) -> FileNames:
    """What llama.cpp would load of these."""
    tag = tag_in(settings)
    if file := settings[options.REPOSITORY_FILE]:
        model = next((name for name in (file, file.replace("/", "_")) if name in names), None)
    else:
        model = model_for(tag, models_among(names))
    if not model:
        return FileNames()
    projector = draft = None
    if settings.or_default(options.PROJECTOR_AUTO) and options.PROJECTOR not in settings:
        projector = companion_of(model, PROJECTOR, names)
    if options.DRAFT_MODEL not in settings and options.DRAFT_REPOSITORY not in settings:
        asked = settings.speculation
        drafts = (companion_of(model, _DRAFTS[k], names, tag) for k in _DRAFTS if k in asked)
        draft = next(filter(None, drafts), None)
    return FileNames(model, projector, draft)


def downloaded_model(settings: Settings) -> Path | None:
    """The model's own file, where it is on this machine or is said to be."""
    if not repository_of(settings):
        return settings.file(options.MODEL)
    return downloaded_files_of(settings)[0]


def downloaded_files_of(settings: Settings) -> list[Path | None]:
    """Of its repository: the model, the projector and the draft."""
    here: Mapping[str, Path] = downloaded_files(repository_of(settings), environment_of(settings))
    return [here[name] if name else None for name in picked_from(here, settings)]


def _header_files(settings: Settings) -> list[Path | None]:
    listing = kept_listing(repository_of(settings), environment_of(settings))
    if not listing:
        return [None] * len(FileNames._fields)
    return [kept_header(listing.files_of(name)) for name in picked_from(listing.by_name, settings)]


def files_of(settings: Settings) -> ModelFiles:
    """For reading headers. It never asks the hub."""
    model, projector, draft = (
        settings.file(option) for option in (options.MODEL, options.PROJECTOR, options.DRAFT_MODEL)
    )
    if repository_of(settings):
        pairs = zip(downloaded_files_of(settings), _header_files(settings), strict=True)
        model, its_projector, its_draft = (whole or header for whole, header in pairs)
        projector, draft = projector or its_projector, draft or its_draft
    if not model:
        name = settings[options.REPOSITORY]
        raise BadInput(
            "model-not-downloaded",
            f"{name or 'The model'} has not been downloaded, so its memory is not known yet.",
            Fix.by("fit", "A fit reads its header from the hub.") if name else "Launch it once.",
        )
    return ModelFiles(model, projector, draft)
