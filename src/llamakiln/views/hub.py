"""Repositories, quants and their prospects, in the words that the app and the commands share."""

from llamakiln.findings.finding import MARKS
from llamakiln.hub.listing import Quant, bytes_of
from llamakiln.hub.search import Found, Room
from llamakiln.launch.prospects import Conditions, Prospect
from llamakiln.launch.quants import Recommendation, Row
from llamakiln.toolbox.text import listed, size
from llamakiln.views.memory import tokens
from llamakiln.views.monitor import roughly

FOUND_HEADERS = ("Repository", "Weights", "Downloads", "At 4 bits")
PROSPECT_HEADERS = ("Context", "tok/s")
QUANT_HEADERS = ("", "Quant", "Size", *PROSPECT_HEADERS, "Prompt", "Architecture", "")
STAR = "★"

_WAITING = "…"
_ROOMS: dict[Room | None, str] = {
    "cards": "on the cards",
    "memory": "uses RAM",
    "none": "too large",
    None: "",
}


def _short(count: int | None) -> str:
    if count is None:
        return "?"
    for unit, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return f"{count / scale:.{int(count < 9.95 * scale)}f}{unit}"
    return str(count)


def found_row(found: Found) -> tuple[str, ...]:
    remarks = filter(None, (_ROOMS[found.room], "gated" * found.gated))
    return found.repository, _short(found.parameters), _short(found.downloads), ", ".join(remarks)


def prospect_cells(prospect: Prospect | None) -> tuple[str, str]:
    if not prospect:
        return _WAITING, ""
    if not prospect.fits:
        return "no fit" if prospect.fit else "?", ""
    speed = prospect.speed
    return tokens(prospect.context), f"~{roughly(speed.generation_tps)}" if speed else ""


def prospect_document(prospect: Prospect) -> dict[str, object]:
    context = prospect.context if prospect.fits else None
    return {"fits": prospect.fits, "context": context, "speed": prospect.speed}


def architecture_cell(architecture: str, known: bool | None) -> str:
    return (
        f"{MARKS['ok' if known else 'error']} {architecture}" if known is not None else architecture
    )


def quant_row(row: Row, choice: Recommendation | None = None) -> tuple[str, ...]:
    prospect = row.prospect or Prospect()
    speed, model = prospect.speed if prospect.fits else None, prospect.model
    return (
        STAR if choice and choice.quant == row.quant else "",
        row.quant.name,
        size(row.quant.size),
        *prospect_cells(row.prospect),
        f"~{roughly(speed.prompt_tps)}" if speed else "",
        architecture_cell(model.architecture, prospect.known_to_build) if model else "",
        ", ".join(_remarks(row, prospect, choice)),
    )


def _remarks(row: Row, prospect: Prospect, choice: Recommendation | None) -> list[str]:
    remarks, model = [], prospect.model
    if model and choice and row.quant in choice.other_models:
        remarks.append(f"another model: {_short(model.parameters)}")
    if model and model.trained_context and prospect.context > model.trained_context:
        remarks.append(f"trained for {tokens(model.trained_context)}")
    if row.is_here:
        remarks.append("downloaded")
    elif row.bytes_here:
        remarks.append(f"{100 * row.bytes_here // row.quant.size}% here")
    if prospect.problem:
        remarks.append("cannot be used")
    if prospect.needs:
        remarks.append(f"needs {prospect.needs}")
    elif prospect.fork_build:
        remarks.append(f"on {prospect.fork_build.name}")
    return [*remarks, *(prospect.fit.gave_up_briefly if prospect.fit else ())]


def prospect_sentence(prospect: Prospect) -> str:
    """What the cells have no room for."""
    if not prospect.fit:
        return prospect.problem.message if prospect.problem else ""
    if not prospect.fits:
        return next(iter(prospect.fit.estimate.findings)).message
    if prospect.model and prospect.model.has_unknown_types:
        return "It holds types of tensor that need a fork of llama.cpp, or a newer one."
    no_speed = prospect.fit.forecast.why_not
    return " ".join([*prospect.fit.gave_up, no_speed]).strip() or "It gives up nothing to fit."


def recommendation_line(choice: Recommendation) -> str:
    start = f"{choice.quant.name} is recommended." if choice.quant else "None is recommended."
    return f"{start} {choice.why}"


def projector_sentence(quant: Quant) -> str:
    projector = size(bytes_of(quant.projector))
    return f"Its projector ({projector}) comes too, and is counted." if quant.projector else ""


def draft_words(quant: Quant) -> str:
    return f"its {quant.draft_kind} draft ({size(bytes_of(quant.draft))})"


def basis_line(conditions: Conditions) -> str:
    context = "at the context given" if conditions.context else "in the balanced fit"
    line = f"Speeds are forecast for an empty cache, {context}"
    return (
        f"{line}, with {listed(conditions.set_aside)} stopped."
        if conditions.set_aside
        else f"{line}."
    )
