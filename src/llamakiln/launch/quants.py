"""A repository's quants side by side, and the one to take."""

import math
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from llamakiln.findings import Finding
from llamakiln.hub.download import RepositoryCache
from llamakiln.hub.headers import read_headers
from llamakiln.hub.listing import Files, Quant
from llamakiln.hub.repositories import Repository
from llamakiln.launch.prospects import Conditions, Prospect
from llamakiln.models.fit import AGENT_CONTEXT
from llamakiln.models.model import Model

# Bits for each weight. Accuracy falls quickly below the first two, and hardly rises above the last.
_LEAST_BITS, _SOUND_BITS, _MOST_BITS = 2.9, 4.2, 8.7
_OLD_KINDS = re.compile(r"Q[45]_[01]$")  # K and I quants of the same size are more accurate
_ABOVE_OLD_KINDS = 6
_SAME_MODEL = 0.1
"""Quants differ a little in their weights: one may drop a block, or store the output twice."""

_CRAWLING_TPS, _SLOW_TPS, _AMPLE_TPS = 8, 20, 60
_WORTH_MORE_BITS, _WORTH_FEWER_BITS = 0.8, 1.5
"""Of the speed of the smallest sound quant."""
_BEST = "It is the most accurate that costs little in speed or context"


@dataclass(frozen=True)
class Row:
    quant: Quant
    bytes_here: int
    is_here: bool
    prospect: Prospect | None = None
    """None until its header has arrived."""


class Recommendation(NamedTuple):
    quant: Quant | None
    why: str
    other_models: frozenset[Quant] = frozenset()
    """Those that are not of the repository's main model."""


def rows_of(repository: Repository) -> list[Row]:
    """What is known at once."""
    cache = RepositoryCache(repository)
    return [
        Row(quant, cache.bytes_here(quant.files), cache.has(quant.files + quant.projector))
        for quant in repository.listing.quants
    ]


def judged_rows(
    repository: Repository,
    conditions: Conditions,
    cancel: threading.Event | None = None,
    only: Quant | None = None,
) -> Iterator[Row]:
    """Each as soon as its headers have arrived."""
    waiting = [row for row in rows_of(repository) if only in (None, row.quant)]
    wanted = [files for row in waiting for files in (row.quant.files, row.quant.projector)]
    headers: dict[Files, Path | Finding | None] = {(): None}
    for files, outcome in read_headers(repository, wanted, cancel):
        headers[files] = outcome
        arrived = [r for r in waiting if r.quant.files in headers and r.quant.projector in headers]
        for row in arrived:
            waiting.remove(row)
            model, projector = headers[row.quant.files], headers[row.quant.projector]
            yield replace(row, prospect=_prospect(row.quant, model, projector, conditions))


def _prospect(
    quant: Quant,
    model: Path | Finding | None,
    projector: Path | Finding | None,
    conditions: Conditions,
) -> Prospect:
    if not isinstance(model, Path):
        return Prospect(problem=model)
    prospect = conditions.prospect(model, projector if isinstance(projector, Path) else None)
    if not prospect.problem:
        return prospect
    message = prospect.problem.message.replace(str(model), quant.files[0].name)
    return replace(prospect, problem=prospect.problem.replace(message=message, fix=""))


@dataclass(frozen=True)
class _Candidate:
    quant: Quant
    bits: float
    fits: bool
    context: int
    tps: float | None
    uses_cpu: bool
    model: Model


def recommend(rows: Sequence[Row]) -> Recommendation:
    """The most accurate that runs about as well as the smallest sound one does."""
    loadable = _loadable(rows)
    main = _of_the_main_model(loadable)
    others = frozenset(one.quant for one in loadable if one not in main)
    candidates = _without_old_kinds(main)
    fitting = [one for one in candidates if one.fits]
    if not fitting:
        return Recommendation(None, _why_none(rows, candidates), others)
    best, why = _best(candidates, fitting)
    if best.tps and best.tps < _CRAWLING_TPS:
        why += " It will be slow here, and a smaller model may serve you better."
    return Recommendation(best.quant, why, others)


def _best(candidates: list[_Candidate], fitting: list[_Candidate]) -> tuple[_Candidate, str]:
    sound = next((one for one in fitting if one.bits >= _SOUND_BITS), None)
    if not sound:
        largest = fitting[-1]
        limit = "that fits" if candidates[-1] is not largest else "listed"
        why = f"It is the largest {limit}. At {largest.bits:.1f} bits it loses accuracy."
        return largest, why
    if faster := _faster_than(sound, fitting):
        return faster
    best = [one for one in fitting if one.bits >= sound.bits and not _objection(one, sound)][-1]
    if larger := next((one for one in candidates if one.bits > best.bits), None):
        why = f"{_BEST}: {larger.quant.name} {_objection(larger, sound)}."
    else:
        why = f"{_BEST}." if len(candidates) > 1 else "It fits."
    return best, why


def _loadable(rows: Sequence[Row]) -> list[_Candidate]:
    """By their bits."""
    candidates = []
    for row in rows:
        one = row.prospect
        if one and one.model and one.fit and not one.needs:
            bits = 8 * row.quant.size / one.model.parameters
            tps = one.speed.generation_tps if one.speed else None
            figures = (bits, one.fits, one.context, tps, one.uses_cpu)
            candidates.append(_Candidate(row.quant, *figures, one.model))
    return sorted(candidates, key=lambda one: one.bits)


def _of_the_main_model(candidates: list[_Candidate]) -> list[_Candidate]:
    """There may be several sizes, or a vocoder: the one with most quants, or else the largest."""

    def like(model: Model) -> list[_Candidate]:
        kin = (one for one in candidates if one.model.architecture == model.architecture)
        return [
            one
            for one in kin
            if math.isclose(one.model.parameters, model.parameters, rel_tol=_SAME_MODEL)
        ]

    groups = (like(one.model) for one in candidates)
    return max(groups, key=lambda group: (len(group), group[0].model.parameters), default=[])


def _without_old_kinds(candidates: list[_Candidate]) -> list[_Candidate]:
    modern = [one for one in candidates if not _OLD_KINDS.search(one.quant.name)]
    has_modern = any(one.fits and _SOUND_BITS <= one.bits < _ABOVE_OLD_KINDS for one in modern)
    return modern if has_modern else candidates


def _objection(one: _Candidate, sound: _Candidate) -> str:
    """What it loses against the smallest sound quant, as the end of a sentence."""
    if not one.fits:
        return "does not fit"
    if one.bits > max(_MOST_BITS, sound.bits):
        return "is slower for no gain that you would notice"
    if one.uses_cpu and not sound.uses_cpu:
        return "would be partly on the CPU"
    if one.context < min(sound.context, AGENT_CONTEXT):
        return f"leaves room for only {one.context:,} tokens of context"
    if one.tps and sound.tps and one.tps < min(_AMPLE_TPS, _WORTH_MORE_BITS * sound.tps):
        return f"is {1 - one.tps / sound.tps:.0%} slower than {sound.quant.name}"
    return ""


def _faster_than(sound: _Candidate, fitting: Sequence[_Candidate]) -> tuple[_Candidate, str] | None:
    if not sound.tps or sound.tps >= _SLOW_TPS:
        return None
    for one in reversed(fitting):
        gain = (one.tps or 0) / sound.tps
        if _LEAST_BITS <= one.bits < sound.bits and gain >= _WORTH_FEWER_BITS:
            why = f"It is {gain:.1f} times as fast as {sound.quant.name}, at some cost in accuracy."
            return one, why
    return None


def _why_none(rows: Sequence[Row], candidates: Sequence[_Candidate]) -> str:
    if candidates:
        return f"Even the smallest, {candidates[0].quant.name}, does not fit."
    if needed := next((row.prospect for row in rows if row.prospect and row.prospect.needs), None):
        fork = needed.model and needed.model.fork
        return f"They need {fork.name if fork else 'a fork of llama.cpp, or a newer one'}."
    return "None could be read as a model."
