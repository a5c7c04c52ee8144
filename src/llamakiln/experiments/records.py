"""What an experiment is asked, and what it keeps: a journal while unfinished, then the outcome."""

import contextlib
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, get_args

from pydantic import ValidationError

from llamakiln import paths
from llamakiln.builder.choices import Choices
from llamakiln.experiments.results import Reading
from llamakiln.findings import BadInput, Finding, Fix, KilnError
from llamakiln.toolbox.documents import first_problem, read_document, write_document
from llamakiln.values import Value
from llamakiln.verify.requests import TrialPlan

Kind = Literal["upgrade", "bisect", "compare", "tune"]
AnyOutcome = TypeVar("AnyOutcome", bound=Value)


class Orders(Value):
    kind: ClassVar[Kind]

    plan: TrialPlan = TrialPlan()
    stop_running: bool = False

    def recorded(self) -> dict[str, Any]:
        """Fit to be stored."""
        return self.model_dump(mode="json")


class BuildingOrders(Orders):
    choices: Choices = Choices()
    jobs: int | None = None

    def recorded(self) -> dict[str, Any]:
        source = self.choices.source and self.choices.source.public
        public = self.replace(choices=self.choices.replace(source=source))
        # A journal's key covers these, and one from a release without tailoring must still match.
        unused = None if self.choices.tailoring else {"choices": {"tailoring"}}
        return public.model_dump(mode="json", exclude=unused)


AnyOrders = TypeVar("AnyOrders", bound=Orders)


class Journal(Value):
    """Every costly answer so far. To resume is to ask the same questions again."""

    format: int = 1
    key: str
    """Stands for everything that those answers depend on."""
    title: str
    orders: dict[str, Any]
    readings: dict[str, tuple[Reading, ...]] = {}
    build_seconds: dict[str, float] = {}
    unbuildable: dict[str, Finding] = {}
    candidate: str | None = None
    """The build that an upgrade has added to the store."""


def folder() -> Path:
    return paths.state_dir() / "campaigns"


def _journal_path(kind: Kind) -> Path:
    return folder() / f"{kind}.json"


def read_journal(kind: Kind) -> Journal | None:
    """A damaged one counts as none, but one from a newer release is refused."""
    try:
        return read_document(_journal_path(kind), Journal, f"journal of a {kind}")
    except BadInput as failure:
        if failure.finding.cause == "format-too-new":
            raise
        return None


def write_journal(kind: Kind, journal: Journal) -> None:
    write_document(_journal_path(kind), journal, private=True)  # it holds the user's prompts


def forget_journal(kind: Kind) -> None:
    if read_journal(kind):
        _journal_path(kind).unlink(missing_ok=True)


def unfinished() -> dict[Kind, str]:
    """The title of each experiment that has begun and not ended."""
    titles = {}
    for kind in get_args(Kind):
        with contextlib.suppress(KilnError):
            if journal := read_journal(kind):
                titles[kind] = journal.title
    return titles


def orders_to_resume(model: type[AnyOrders]) -> AnyOrders:
    journal, fix = read_journal(model.kind), Fix.by(model.kind, "Start one.", help="")
    if journal is None:
        raise BadInput("nothing-to-resume", f"There is no unfinished {model.kind}.", fix)
    try:
        return model.model_validate(journal.orders)
    except ValidationError as failure:
        message = f"The journal of the unfinished {model.kind} is damaged."
        raise BadInput("file-invalid", message, fix, first_problem(failure)) from None


def _outcome_path(kind: Kind) -> Path:
    return paths.data_dir() / "outcomes" / f"{kind}.json"


def keep_outcome(kind: Kind, outcome: Value) -> None:
    try:
        last_outcome(kind, type(outcome))
    except BadInput as failure:
        if failure.finding.cause == "format-too-new":
            return
    write_document(_outcome_path(kind), outcome, private=True)


def last_outcome(kind: Kind, model: type[AnyOutcome]) -> AnyOutcome:
    if not _outcome_path(kind).exists():
        fix = Fix.by(kind, "Start one.", help="")
        raise BadInput("outcome-missing", f"No {kind} has finished yet.", fix)
    return read_document(_outcome_path(kind), model, f"record of a {kind}", "Delete that file.")
