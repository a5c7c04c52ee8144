"""How searches, quants and downloads are printed."""

import contextlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.progress_bar import ProgressBar
from rich.table import Table

from llamakiln.cli import output
from llamakiln.cli.fixes import in_words
from llamakiln.cli.profile_view import show_saved
from llamakiln.findings import Finding, Fix, KilnError
from llamakiln.hub.listing import Files, bytes_of
from llamakiln.hub.repositories import Repository
from llamakiln.hub.search import Found
from llamakiln.launch.getting import ChosenQuant, Got, ModelOrder
from llamakiln.launch.prospects import Conditions, Prospect, starter_for
from llamakiln.launch.quants import Recommendation, Row, judged_rows, rows_of
from llamakiln.profiles.profile import Profile
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.text import size
from llamakiln.views import hub as describe
from llamakiln.views.speed import choice_words


class Made(NamedTuple):
    name: str
    profile: Profile
    findings: Sequence[Finding]


def show_found(found: Sequence[Found]) -> None:
    if not found:
        output.show("No GGUF repository was found. Try fewer words, or check their spelling.")
        return
    output.show_table(describe.FOUND_HEADERS, map(describe.found_row, found))
    output.say("For each quant's fit and speed: llamakiln hub quants OWNER/NAME", "dim")


def filled_in(repository: Repository, conditions: Conditions, *, as_json: bool) -> list[Row]:
    """On a terminal, the rows show as they arrive. After a failure, the sizes are still told."""
    rows = {row.quant: row for row in rows_of(repository)}

    def so_far() -> Table:
        cells = [describe.quant_row(row) for row in rows.values()]
        return output.table_of(describe.QUANT_HEADERS, cells)

    try:
        with output.live(so_far):
            for row in judged_rows(repository, conditions):
                rows[row.quant] = row
    except KilnError:
        if not as_json:
            output.show_table(("Quant", "Size"), ((one.name, size(one.size)) for one in rows))
        raise
    return list(rows.values())


def quant_document(row: Row, choice: Recommendation) -> dict[str, Any]:
    quant, prospect = row.quant, row.prospect or Prospect()
    model, fit = prospect.model, prospect.fit
    return {
        "quant": quant.name,
        "bytes": quant.size,
        **describe.prospect_document(prospect),
        "gave_up": fit.gave_up if fit else (),
        "recommended": quant == choice.quant,
        "why": choice.why if quant == choice.quant else None,
        "architecture": model.architecture if model else None,
        "known_to_build": prospect.known_to_build,
        "files": [file.name for file in quant.files],
        "projector": _companion_document(quant.projector),
        "draft": _companion_document(quant.draft),
        "parameters": model.parameters if model else None,
        "downloaded": row.is_here,
        "problem": prospect.problem,
    }


def _companion_document(files: Files) -> dict[str, Any] | None:
    return {"file": files[0].name, "bytes": bytes_of(files)} if files else None


def show_quants(
    repository: Repository, rows: Sequence[Row], choice: Recommendation, conditions: Conditions
) -> None:
    cells = (describe.quant_row(row, choice) for row in rows)
    output.show_table(describe.QUANT_HEADERS, cells)
    output.show()
    output.show(describe.basis_line(conditions), "dim")
    if choice.quant and choice.quant.projector:
        output.show(describe.projector_sentence(choice.quant), "dim")
    prospects = [row.prospect for row in rows if row.prospect]
    troubles = (one.problem or conditions.doubt_about(one) for one in prospects)
    output.show_findings(dict.fromkeys(one.as_warning() for one in troubles if one))
    kind = "ok" if choice.quant else "error"
    output.show(output.marked(kind, describe.recommendation_line(choice)))
    if choice.quant:
        name = repository.name_of(choice.quant)
        output.show(f"  Download it: llamakiln hub get {shlex.quote(name)}")
        if choice.quant.draft:
            output.show(f"  --draft adds {describe.draft_words(choice.quant)}.")


def show_choice(choice: ChosenQuant) -> None:
    if choice.why:
        output.say(describe.recommendation_line(Recommendation(choice.quant, choice.why)))
    if (prospect := choice.prospect) and prospect.fit and prospect.fits:
        output.say(f"Forecast: {choice_words(prospect.fit)}.")
        output.say(describe.prospect_sentence(prospect))
    output.show_findings(choice.doubts, output.err)


@contextlib.contextmanager
def downloading(order: ModelOrder) -> Iterator[Callable[[Transfer], None]]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    latest, tenths = Transfer(order.name, 0), -1

    def on_progress(transfer: Transfer) -> None:
        nonlocal latest, tenths
        latest = transfer
        if not output.err.is_terminal and int(transfer.fraction * 10) > tenths:
            tenths = int(transfer.fraction * 10)
            output.say(transfer.summary)

    def bar() -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(1, latest.fraction, width=20), output.text(latest.summary))
        return row

    missing = order.bytes_missing
    output.say(
        f"Downloading {order.name}: {size(missing)}." if missing else f"Checking {order.name}."
    )
    try:
        with output.live(bar):
            yield on_progress
    except KeyboardInterrupt:
        output.say(in_words(order.again("Stopped. To go on from there.")))
        raise


def show_got(order: ModelOrder, got: Got | None) -> None:
    output.show(output.marked("ok", f"{order.name} is here, and matches its checksum."))
    for path in filter(None, (order.path, *_companions(got).values())):
        output.show(f"  {path}")
    if order.with_draft and not order.quant.draft:
        output.show(output.marked("note", "The repository has no draft for it."))


def _companions(got: Got | None) -> dict[str, Path | None]:
    return {
        "projector": got.model.projector if got else None,
        "draft": got.draft.path if got and got.draft else None,
    }


def got_document(
    order: ModelOrder, got: Got | None = None, made: Made | None = None
) -> dict[str, Any]:
    return {
        "ok": True,
        "repository": order.repository.name,
        "quant": order.quant.name,
        "path": order.path,
        "bytes": order.quant.size,
        **_companions(got),
        "profile": made.name if made else None,
        "findings": made.findings if made else (),
    }


def show_ending(got: Got, made: Made | None, suggested: str) -> None:
    if made:
        show_saved("Made", made.name, made.profile, False, made.findings)
    else:
        output.say(in_words(_for_a_profile(got, suggested)), "dim")


def _for_a_profile(got: Got, name: str) -> Fix:
    text = "For a profile fitted to this machine."
    if got.draft:
        return got.order.again(text, profile=name)
    details: dict[str, object] = {"model": got.model.path, "mmproj": got.model.projector}
    details |= {"starter": starter_for(got.model)}
    return Fix.by("new-profile", text, name, **{k: v for k, v in details.items() if v}, fit="")
