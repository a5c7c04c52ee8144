"""What the hub is asked about a profile's repository, ahead of a fit or a launch."""

from llamakiln.findings import BadInput, Finding, KilnError, Refused, note
from llamakiln.hub.headers import kept_header, read_headers
from llamakiln.hub.listing import MAIN, Files, Listing, Quant, kept_listing
from llamakiln.hub.repositories import connect, look_up
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import (
    downloaded_model,
    environment_of,
    picked_from,
    repository_of,
    tag_in,
)
from llamakiln.llamacpp.settings import Argument, Settings
from llamakiln.models.repository import is_repository
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.secrets import secret_variables_of
from llamakiln.store.abilities import flags_of
from llamakiln.store.manifest import Build

_FRESH_SECONDS = 600


def read_ahead(profile: Profile) -> None:
    """Read the headers of what its server would download. Only for what the user has asked."""
    settings = profile.settings
    name, environment = repository_of(settings), environment_of(settings)
    if not is_repository(name) or settings[options.OFFLINE] or downloaded_model(settings):
        return
    fresh = kept_listing(name, environment, _FRESH_SECONDS)
    if fresh and (needed := _needed(fresh, settings)) and all(map(kept_header, needed)):
        return
    repository = look_up(name, environment | secret_variables_of(profile))
    needed = _needed(repository.listing, settings)
    if not needed:
        raise repository.listing.lacks(settings[options.REPOSITORY_FILE] or tag_in(settings))
    for files, outcome in read_headers(repository, needed):
        if isinstance(outcome, Finding) and files == needed[0]:
            raise BadInput.of([outcome])


def try_reading_ahead(profile: Profile) -> list[Finding]:
    """Why that could not be done, as warnings: the server may still fare better."""
    try:
        read_ahead(profile)
    except KilnError as failure:
        return [failure.finding.as_warning()]
    return []


def why_offline(settings: Settings, build: Build) -> Finding | None:
    """Whether a server should be kept from asking the hub about a model that is here already.

    With no network some builds fail, although they have the file, and the others wait first.
    """
    name = repository_of(settings)
    if not name or settings[options.OFFLINE] or options.PROJECTOR_URL in settings:
        return None
    if not (downloaded_model(settings) and flags_of(build).of(options.OFFLINE)):
        return None
    try:
        connect(environment_of(settings)).knock(name)
    except Refused as failure:
        message = f"{failure.finding.message} The copy that is here will serve."
        return note(failure.finding.cause, message)
    except BadInput:  # the token is the server's own concern
        pass
    return None


def _needed(listing: Listing, settings: Settings) -> list[Files]:
    model, *companions = map(listing.files_of, picked_from(listing.by_name, settings))
    return [model, *filter(None, companions)] if model else []


def profile_for(typed: str) -> Profile:
    """With the repository and the quant that a name or a link means."""
    if is_repository(typed):
        return Profile().changed(hf=typed)
    repository = look_up(typed)
    if repository.listing.revision != MAIN:
        message = f"llama.cpp takes a repository's main branch, not {repository.listing.revision}."
        raise BadInput("repository-invalid", message, "Download it, and name its file.")
    return _naming(repository.name, repository.asked_for)


def _naming(repository: str, quant: Quant | None) -> Profile:
    if quant and quant.tag:
        return Profile().changed(hf=f"{repository}:{quant.tag}")
    profile = Profile().changed(hf=repository)
    return profile.adding(Argument.of(options.REPOSITORY_FILE, quant.name)) if quant else profile
