"""Getting a model: its download, and the profile that is then proposed."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from llamakiln.findings import BadInput, Cancelled, Finding, Fix, KilnError, Refused, errors_in
from llamakiln.hub.download import Cache, download
from llamakiln.hub.listing import MAIN, Files, Quant, bytes_of
from llamakiln.hub.repositories import OUTAGES, Repository
from llamakiln.launch.editing import PROPOSED, model_edits
from llamakiln.launch.making import propose
from llamakiln.launch.prospects import Judge
from llamakiln.launch.quants import Recommendation, judged_rows, recommend
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Argument
from llamakiln.machine.model import Machine
from llamakiln.models.model import Model, projector_mismatch, read_model
from llamakiln.profiles.profile import Profile
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.text import size


@dataclass(frozen=True)
class Order:
    """A quant to download. Its projector comes along, as it does with llama.cpp's -hf."""

    repository: Repository
    quant: Quant
    with_draft: bool = False

    @property
    def name(self) -> str:
        """What to ask for to get the same again."""
        revision = self.repository.listing.revision
        at = "" if revision == MAIN else f"@{revision.replace('/', '%2F')}"
        return f"{self.repository.name}{at}:{self.quant.name}"

    @property
    def files(self) -> Files:
        quant = self.quant
        return (*quant.files, *quant.projector, *(quant.draft if self.with_draft else ()))

    @property
    def is_here(self) -> bool:
        return Cache(self.repository).has(self.files)

    @property
    def bytes_missing(self) -> int:
        return bytes_of(self.files) - Cache(self.repository).bytes_here(self.files)


class Got(NamedTuple):
    order: Order
    model: Model
    """With its projector."""
    draft: Model | None


def chosen_quant(repository: Repository, judge: Callable[[], Judge]) -> Recommendation:
    """The one that was named, the only one, or else the recommended one, with the reason."""
    quants = repository.listing.quants
    if repository.asked_for or len(quants) == 1:
        return Recommendation(repository.asked_for or quants[0], "")
    choice = recommend(list(judged_rows(repository, judge())))
    if not choice.quant:
        message = f"No quant of {repository.name} can be recommended. {choice.why}"
        smallest = repository.name_of(quants[0])
        raise Refused("model-too-large", message, Fix.by("get-model", "Name one anyway.", smallest))
    return choice


def get(
    order: Order, on_progress: Callable[[Transfer], object], cancel: threading.Event | None = None
) -> Got:
    try:
        download(order.repository, order.name, order.files, on_progress, cancel)
    except KilnError as failure:
        raise _to_go_on(order, failure) from None
    return as_it_is(order)


def _to_go_on(order: Order, failure: KilnError) -> KilnError:
    kept = f"{size(Cache(order.repository).bytes_here(order.files))} of {order.name} is kept."
    again = Fix.by("get-model", "Go on from there.", order.name)
    if isinstance(failure, Cancelled):
        return Cancelled(message=f"Cancelled. {kept}", fix=again)
    finding = failure.finding
    if finding.cause in (*OUTAGES, "hub-rate-limited"):
        message = f"{finding.message} {kept}"
        return Refused.of([finding.replace(message=message, fix=again.after(finding.fix))])
    return failure


def as_it_is(order: Order) -> Got:
    """Of one that is here. llama.cpp pairs by name alone, so a projector may be another model's."""
    cache, quant = Cache(order.repository), order.quant
    model, draft = read_model(cache.path(quant.files[0])), None
    if quant.projector:
        with contextlib.suppress(BadInput):
            projector = read_model(cache.path(quant.projector[0]))
            if not errors_in(filter(None, [projector_mismatch(model, projector)])):
                model = model.replace(projector=projector.path)
    if order.with_draft and quant.draft:
        draft = read_model(cache.path(quant.draft[0]))
    return Got(order, model, draft)


def proposal_for(got: Got, described: Machine | None = None) -> tuple[Profile, list[Finding]]:
    """By its path, so that it needs no network and no later commit is fetched behind its back."""
    profile = PROPOSED.changed(**model_edits(got.model))
    if got.draft:
        kind = Argument.of(options.SPECULATION, f"draft-{got.order.quant.draft_kind}")
        profile = profile.changed(draft_model=str(got.draft.path)).adding(kind)
    return propose(profile, described, alone=True)
