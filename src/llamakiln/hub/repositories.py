"""From a name or a link to a repository's quants."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from llamakiln.findings import BadInput, Finding, Fix, KilnError
from llamakiln.hub.listing import MAIN, Listing, Quant, Reference, keep_listing, kept_listing
from llamakiln.toolbox.text import listed, suggestion

if TYPE_CHECKING:
    from llamakiln.hub.client import Hub

OUTAGES = ("hub-unreachable", "hub-failed")
PASSING = (*OUTAGES, "hub-rate-limited")
"""Failures that waiting may cure."""

_SUGGESTED, _COMPARED = 3, 100


@dataclass(frozen=True)
class Repository:
    hub: "Hub"
    listing: Listing
    asked_for: Quant | None = None
    outage: Finding | None = None
    """Why the listing is the one from an earlier time."""

    @property
    def name(self) -> str:
        return self.listing.repository

    def name_of(self, quant: Quant) -> str:
        """What to ask for to get the same again."""
        revision = self.listing.revision
        at = "" if revision == MAIN else f"@{revision.replace('/', '%2F')}"
        return f"{self.name}{at}:{quant.name}"


def connect(environment: Mapping[str, str] = os.environ) -> "Hub":
    from llamakiln.hub.client import Hub  # slow to load, and most commands never need it

    return Hub(environment)


def look_up(typed: str, environment: Mapping[str, str] = os.environ) -> Repository:
    """One that holds at least one model."""
    hub = connect(environment)
    reference = hub.reference(typed)
    listing, outage = _listing(hub, reference)
    if not listing.quants:
        raise _without_gguf(hub, listing)
    asked_for = listing.quant(reference.quant) if reference.quant else None
    return Repository(hub, listing, asked_for, outage)


def _listing(hub: "Hub", reference: Reference) -> tuple[Listing, Finding | None]:
    try:
        listing = hub.listing(reference)
    except KilnError as failure:
        finding = failure.finding
        if finding.cause == "repository-missing" and reference.revision == MAIN:
            if nearest := _likely_meant(hub, reference.repository):
                finding = finding.replace(fix=Fix(text=f"{nearest} {finding.fix}"))
            raise BadInput.of([finding]) from None
        may_serve = finding.cause in PASSING and reference.revision == MAIN
        if not (may_serve and (kept := kept_listing(reference.repository, hub.environment))):
            raise
        message = f"{finding.message} These are its files as they were last listed."
        return kept, finding.replace(message=message).as_warning()
    keep_listing(listing, hub.environment)
    return listing, None


def _without_gguf(hub: "Hub", listing: Listing) -> KilnError:
    name = listing.repository
    held = "no whole GGUF model" if listing.files else "no GGUF file"
    others = [other for other in _found(hub, name.partition("/")[2]) if other != name][:_SUGGESTED]
    fix = "Search for its name: other people publish conversions."
    fix = f"Try a conversion: {listed(others, 'or')}" if others else fix
    return BadInput("repository-without-gguf", f"{name} has {held}, which llama.cpp needs.", fix)


def _likely_meant(hub: "Hub", repository: str) -> str:
    """A search finds no misspelt word, so it is tried with less and less of the name."""
    owner, _, name = repository.partition("/")
    tries = (name, f"{owner}/{name[: len(name) // 2]}", f"{owner}/")
    return next(filter(None, (suggestion(repository, _found(hub, one)) for one in tries)), "")


def _found(hub: "Hub", words: str) -> list[str]:
    with contextlib.suppress(KilnError):
        return [entry.repository for entry in hub.models(words, "downloads", _COMPARED)]
    return []
