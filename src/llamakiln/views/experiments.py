"""What came of an upgrade, a bisect, a comparison or a tuning, as lines and tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from llamakiln.experiments.compare import Cell
from llamakiln.experiments.results import SMALLEST_DIFFERENCE, Difference, Rate, Summary
from llamakiln.findings import Finding, error
from llamakiln.findings.finding import MARKS
from llamakiln.toolbox.text import size
from llamakiln.verify.trial import LACK_OF_MEMORY

MAKE_ROOM = "Free the memory, or have running servers stopped for the trial (--stop-running)."

_SHORT = {"generation": "gen", "prompt": "prompt"}


@dataclass(frozen=True)
class Table:
    headers: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]

    @classmethod
    def of(cls, columns: Mapping[str, Sequence[str]]) -> Self:
        return cls(tuple(columns), tuple(zip(*columns.values(), strict=True)))


Line = Finding | tuple[str, str]
"""A finding, or a mark (ok, error, warning or note) with its text."""
Page = list[Line | Table]
"""An outcome as it is shown."""


def mark(result: Summary) -> str:
    return "ok" if result.passed else "error" if result.is_bad else "warning"


def verdict(result: Summary) -> str:
    sometimes = 0 < result.failures < result.trials
    count = f" {result.failures} of {result.trials}" if sometimes else ""
    return result.verdict.replace("-", " ") + count


def told(result: Summary) -> str:
    if result.passed and result.generation_tps:
        return f"passed, generating {result.generation_tps} tok/s"
    return verdict(result)


def result_columns(results: Sequence[Summary]) -> dict[str, list[str]]:
    on_cards = any(result.peak_gpu_bytes for result in results)
    peaks = [one.peak_gpu_bytes if on_cards else one.peak_host_bytes for one in results]
    return {
        "Verdict": [f"{MARKS[mark(result)]} {verdict(result)}" for result in results],
        "Prompt tok/s": [str(result.prompt_tps or "") for result in results],
        "Gen tok/s": [str(result.generation_tps or "") for result in results],
        "Peak GPU" if on_cards else "Peak RAM": [size(peak) if peak else "" for peak in peaks],
    }


def differences(found: Mapping[Rate, Difference]) -> str:
    clear = [f"{_SHORT[rate]} {one}" for rate, one in found.items() if one.verdict != "tie"]
    if clear or not found:
        return ", ".join(clear)
    if any(one.noise is None for one in found.values()):
        return "too few runs"
    noise = max(one.noise or 0 for one in found.values())
    return f"tie (noise {noise:.0%})" if noise > SMALLEST_DIFFERENCE else "tie"


def reason(title: str, result: Summary) -> Finding:
    """Why it did not pass."""
    why = result.finding or error("unknown", "No reason was given.")
    untested = not result.is_bad
    log = f"The server's log is {result.log}" if result.log and not untested else ""
    return why.replace(
        severity="warning" if untested else "error",
        message=f"{title}{' was not tested' if untested else ''}: {why.message}",
        fix=MAKE_ROOM if why.cause in LACK_OF_MEMORY else log or why.fix,
        line=None,
    )


def run_page(cells: Sequence[Cell]) -> Page:
    shared = [("note", facts)] if (facts := _shared_facts(cells)) else []
    return [_run_table(cells), *shared, *reasons(cells)]


def matrix_page(cells: Sequence[Cell]) -> Page:
    nothing = ("note", "There are no results yet. Each comparison and upgrade adds its own.")
    return [matrix_table(cells) if cells else nothing]


def _run_table(cells: Sequence[Cell]) -> Table:
    """The cells of one run. What is the same in every row is left to `_shared_facts`."""
    columns = {
        "Build": [cell.build for cell in cells],
        **{title: values for title, values in _facts(cells).items() if len(set(values)) > 1},
        **result_columns([cell.result for cell in cells]),
    }
    if any(cell.against_first for cell in cells):
        columns["Against first"] = [differences(cell.against_first) for cell in cells]
    return Table.of(columns)


def _shared_facts(cells: Sequence[Cell]) -> str:
    same = {title: values[0] for title, values in _facts(cells).items() if len(set(values)) == 1}
    return "  ".join(f"{title}: {value}" for title, value in same.items() if value)


def matrix_table(cells: Sequence[Cell]) -> Table:
    """Cells of any runs. A profile that was tried with other settings or requests is numbered."""
    settings: dict[str, list[str]] = {}
    for cell in cells:
        if cell.settings not in settings.setdefault(cell.profile, []):
            settings[cell.profile].append(cell.settings)

    def profile(cell: Cell) -> str:
        known = settings[cell.profile]
        return cell.profile + (f" ({known.index(cell.settings) + 1})" if len(known) > 1 else "")

    unnamed = any(cell.source not in cell.build for cell in cells)
    return Table.of(
        {
            "Build": [cell.build for cell in cells],
            **({"Source": [cell.source for cell in cells]} if unnamed else {}),
            **{title: values for title, values in _facts(cells).items() if any(values)},
            "Profile": [profile(cell) for cell in cells],
            **result_columns([cell.result for cell in cells]),
            "Date": [f"{cell.when:%F}" for cell in cells],
        }
    )


def _facts(cells: Sequence[Cell]) -> dict[str, list[str]]:
    return {
        "Profile": [cell.profile for cell in cells],
        "Toolkit": [cell.toolkit for cell in cells],
        "Patches": [", ".join(one[:16] for one in cell.patches) for cell in cells],
        "Driver": [cell.driver or "" for cell in cells],
    }


def reasons(cells: Sequence[Cell]) -> list[Finding]:
    """Why each cell that did not pass did not."""
    named = ((f"{cell.profile} on {cell.build}", cell.result) for cell in cells)
    return [reason(title, result) for title, result in named if not result.passed]
