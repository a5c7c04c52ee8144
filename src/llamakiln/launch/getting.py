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
from llamakiln.hub.download import Cache, download
from llamakiln.hub.listing import MAIN, Files, Quant, bytes_of
from llamakiln.hub.repositories import OUTAGES, Repository
from llamakiln.launch.editing import model_edits
from llamakiln.launch.making import propose
from llamakiln.launch.prospects import Judge, Prospect, starting_profile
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

    def again(self, text: str, **details: object) -> Fix:
        draft = {"draft": ""} if self.with_draft else {}
        return Fix.by("get-model", text, self.name, **draft, **details)

    @property
    def files(self) -> Files:
        quant = self.quant
        return (*quant.files, *quant.projector, *(quant.draft if self.with_draft else ()))

    @property
    def path(self) -> Path:
        return Cache(self.repository).path(self.quant.files[0])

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


class Choice(NamedTuple):
    quant: Quant
    why: str = ""
    """Only for one that was recommended."""
    prospect: Prospect | None = None
    doubts: tuple[Finding, ...] = ()

    @property
    def problem(self) -> Finding | None:
        """Why it can be downloaded, and yet have no profile."""
        return self.prospect.problem if self.prospect else None


def choose(repository: Repository, judge: Judge) -> Choice:
    """The quant that was named, or else the recommended one. Either is judged by its header."""
    quants, named = repository.listing.quants, repository.asked_for
    try:
        rows = list(judged_rows(repository, judge, only=named))
    except Refused as failure:
        is_plain = named or len(quants) == 1
        if not is_plain or failure.finding.cause not in (*OUTAGES, "hub-ignores-ranges"):
            raise
        message = f"{failure.finding.message} Whether it fits is not known."
        return Choice(named or quants[0], doubts=(warning(failure.finding.cause, message),))
    quant, why, _ = Recommendation(named, "") if named else recommend(rows)
    if not quant:
        message = f"No quant of {repository.name} can be recommended. {why}"
        fix = Fix.by("get-model", "Name one anyway.", repository.name_of(quants[0]))
        raise Refused("quant-unsuited", message, fix)
    prospect = next(row.prospect for row in rows if row.quant == quant) or Prospect()
    too_large = prospect.fit.estimate.too_large if prospect.fit else None
    doubts = filter(None, (prospect.problem, too_large, judge.doubt_about(prospect)))
    return Choice(quant, why, prospect, tuple(doubt.as_warning() for doubt in doubts))


def get(
    order: Order, on_progress: Callable[[Transfer], object], cancel: threading.Event | None = None
) -> None:
    try:
        download(order.repository, order.name, order.files, on_progress, cancel)
    except KilnError as failure:
        raise _to_go_on(order, failure) from None


def _to_go_on(order: Order, failure: KilnError) -> KilnError:
    kept = f"{size(Cache(order.repository).bytes_here(order.files))} of {order.name} is kept."
    again = order.again("Go on from there.")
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
    is_said = kind in ",".join(profile.settings.texts(options.SPECULATION))
    return profile if is_said else profile.adding(Argument.of(options.SPECULATION, kind))


def proposal_for(got: Got, described: Machine | None = None) -> tuple[Profile, list[Finding]]:
    return propose(with_model(starting_profile(got.model), got), described, alone=True)
