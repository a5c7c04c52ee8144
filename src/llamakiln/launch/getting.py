"""Getting a model: its download, and the profile that is then proposed."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llamakiln.findings import (
    BadInput,
    Cancelled,
    Finding,
    Fix,
    KilnError,
    Refused,
    errors_in,
    warning,
)
from llamakiln.hub.download import RepositoryCache, download
from llamakiln.hub.listing import Files, Quant, bytes_of
from llamakiln.hub.repositories import OUTAGES, PASSING, Repository
from llamakiln.launch.editing import model_edits
from llamakiln.launch.making import propose
from llamakiln.launch.prospects import Conditions, Prospect, starting_profile
from llamakiln.launch.quants import Recommendation, judged_rows, recommend
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Argument
from llamakiln.machine.model import Machine
from llamakiln.models.forks import building
from llamakiln.models.model import Model, projector_mismatch, read_model
from llamakiln.profiles.profile import Profile
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.text import size


@dataclass(frozen=True)
class ModelOrder:
    """A quant to download. Its projector comes along, as it does with llama.cpp's -hf."""

    repository: Repository
    quant: Quant
    with_draft: bool = False

    @property
    def name(self) -> str:
        return self.repository.name_of(self.quant)

    def again(self, text: str, **details: object) -> Fix:
        draft = {"draft": ""} if self.with_draft else {}
        return Fix.by("get-model", text, self.name, **draft, **details)

    @property
    def files(self) -> Files:
        quant = self.quant
        return (*quant.files, *quant.projector, *(quant.draft if self.with_draft else ()))

    @property
    def path(self) -> Path:
        return RepositoryCache(self.repository).path(self.quant.files[0])

    @property
    def is_here(self) -> bool:
        return RepositoryCache(self.repository).has(self.files)

    @property
    def bytes_missing(self) -> int:
        return bytes_of(self.files) - RepositoryCache(self.repository).bytes_here(self.files)


class Got(NamedTuple):
    order: ModelOrder
    model: Model
    """With its projector."""
    draft: Model | None


class ChosenQuant(NamedTuple):
    quant: Quant
    why: str = ""
    """Only for one that was recommended."""
    prospect: Prospect | None = None
    doubts: tuple[Finding, ...] = ()

    @property
    def problem(self) -> Finding | None:
        """Why it can be downloaded, and yet have no profile."""
        return self.prospect.problem if self.prospect else None


def choose(repository: Repository, conditions: Conditions) -> ChosenQuant:
    """The quant that was named, or else the recommended one. Either is judged by its header."""
    quants, named = repository.listing.quants, repository.asked_for
    try:
        rows = list(judged_rows(repository, conditions, only=named))
    except Refused as failure:
        is_plain = named or len(quants) == 1
        if not is_plain or failure.finding.cause not in (*OUTAGES, "hub-ignores-ranges"):
            raise
        message = f"{failure.finding.message} Whether it fits is not known."
        return ChosenQuant(named or quants[0], doubts=(warning(failure.finding.cause, message),))
    quant, why, _ = Recommendation(named, "") if named else recommend(rows)
    if not quant:
        message = f"No quant of {repository.name} can be recommended. {why}"
        fix = Fix.by("get-model", "Name one anyway.", repository.name_of(quants[0]))
        models = (row.prospect.model for row in rows if row.prospect and row.prospect.needs)
        fork = next((model.fork for model in models if model and model.fork), None)
        raise Refused("quant-unsuited", message, fix.after(building(fork)) if fork else fix)
    prospect = next(row.prospect for row in rows if row.quant == quant) or Prospect()
    too_large = prospect.fit.estimate.too_large if prospect.fit else None
    doubts = filter(None, (prospect.problem, too_large, conditions.doubt_about(prospect)))
    return ChosenQuant(quant, why, prospect, tuple(doubt.as_warning() for doubt in doubts))


def get(
    order: ModelOrder,
    on_progress: Callable[[Transfer], object],
    cancel: threading.Event | None = None,
) -> None:
    try:
        download(order.repository, order.name, order.files, on_progress, cancel)
    except KilnError as failure:
        raise _to_go_on(order, failure) from None


def _to_go_on(order: ModelOrder, failure: KilnError) -> KilnError:
    kept = f"{size(bytes_of(order.files) - order.bytes_missing)} of {order.name} is kept."
    again = order.again("Go on from there.")
    if isinstance(failure, Cancelled):
        return Cancelled(message=f"Cancelled. {kept}", fix=again)
    finding = failure.finding
    if finding.cause == "download-damaged":
        afresh = order.again("Download it again, which keeps the files that are sound.")
        return Refused.of([finding.replace(fix=afresh)])
    if finding.cause in PASSING:
        message = f"{finding.message} {kept}"
        return Refused.of([finding.replace(message=message, fix=again.after(finding.fix))])
    return failure


def as_it_is(order: ModelOrder) -> Got:
    """Of one that is here. llama.cpp pairs by name alone, so a projector may be another model's."""
    cache, quant = RepositoryCache(order.repository), order.quant
    model, draft = read_model(order.path), None
    if quant.projector:
        with contextlib.suppress(BadInput):
            projector = read_model(cache.path(quant.projector[0]))
            if not errors_in(filter(None, [projector_mismatch(model, projector)])):
                model = model.replace(projector=projector.path)
    if order.with_draft and quant.draft:
        draft = read_model(cache.path(quant.draft[0]))
    return Got(order, model, draft)


def with_model(profile: Profile, got: Got) -> Profile:
    """By its path, so that it needs no network and no later commit is fetched behind its back."""
    profile = profile.changed(**model_edits(got.model))
    if not got.draft:
        return profile
    profile = profile.changed(draft_model=str(got.draft.path), draft_hf=None)
    kind = f"draft-{got.order.quant.draft_kind}"
    is_said = kind in profile.settings.speculation
    return profile if is_said else profile.adding(Argument.of(options.SPECULATION, kind))


def proposal_for(got: Got, described: Machine | None = None) -> tuple[Profile, list[Finding]]:
    return propose(with_model(starting_profile(got.model), got), described)
