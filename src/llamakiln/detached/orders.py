"""What can be left to a process of its own, and the action that each order stands for."""

import threading
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import Field

from llamakiln.advice.builds import build_and_advise
from llamakiln.builder import on_request
from llamakiln.builder.fetching import Consent
from llamakiln.builder.progress import Listener
from llamakiln.builder.remembering import WrittenChoices, without_login
from llamakiln.findings import Refused
from llamakiln.hub.listing import Listing
from llamakiln.hub.repositories import Repository, connect
from llamakiln.launch.getting import ModelOrder, get
from llamakiln.launch.tailoring import build_in_place_of
from llamakiln.machine.detect import detect
from llamakiln.store.builds import get_build
from llamakiln.values import Value
from llamakiln.views.toolchains import outcome


class _RecipeOrder(Value):
    recipe: WrittenChoices

    @property
    def public(self) -> Self:
        """Fit to be written down."""
        return self.replace(recipe=WrittenChoices.of(without_login(self.recipe.whole)))


class BuildOrder(_RecipeOrder):
    kind: Literal["build"] = "build"
    name: str | None = None
    jobs: int | None = None
    in_place_of: str | None = None

    def carry_out(self, listener: Listener, consent: Consent, cancel: threading.Event) -> str:
        """Returns the build's name."""
        make = build_and_advise
        if self.in_place_of:
            make = partial(build_in_place_of, get_build(self.in_place_of))
        return make(
            detect(),
            self.recipe.whole,
            name=self.name,
            jobs=self.jobs,
            listener=listener,
            cancel=cancel,
            consent=Consent(consent.ask, for_helpers_alone=False),
        ).name


class ToolchainOrder(_RecipeOrder):
    kind: Literal["toolchain"] = "toolchain"

    def carry_out(self, listener: Listener, consent: Consent, cancel: threading.Event) -> str:
        """Returns what there is to say of it."""
        done = on_request.install(detect(), self.recipe.whole, consent, listener, cancel)
        if not done.ok:
            raise Refused.of(done.prepared.failed_pairs.values())
        return " ".join(line for _, line in outcome(done))


class Destination(Value):
    """The setting of a profile that is to have the file."""

    profile: str
    key: str
    was: str | None
    """If it is something else by then, it is left alone."""


class DownloadOrder(Value):
    kind: Literal["download"] = "download"
    listing: Listing
    first_file: str
    with_draft: bool = False
    destination: Destination | None = None

    @classmethod
    def of(cls, order: ModelOrder, destination: Destination | None) -> Self:
        return cls(
            listing=order.repository.listing,
            first_file=order.quant.files[0].name,
            with_draft=order.with_draft,
            destination=destination,
        )

    @property
    def public(self) -> Self:
        return self

    def model_order(self) -> ModelOrder:
        quant = self.listing.quant(self.first_file)
        return ModelOrder(Repository(connect(), self.listing), quant, self.with_draft)

    def carry_out(self, listener: Listener, _consent: Consent, cancel: threading.Event) -> str:
        get(self.model_order(), listener, cancel)
        return ""


Order = Annotated[BuildOrder | ToolchainOrder | DownloadOrder, Field(discriminator="kind")]
