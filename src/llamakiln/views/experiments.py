"""What came of an upgrade, a bisect, a comparison or a tuning, as lines and tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from llamakiln.experiments.bisect.judging import Bisection
from llamakiln.experiments.compare import Cell
from llamakiln.experiments.experiment import Tried
from llamakiln.experiments.news import ModelSupport, News
from llamakiln.experiments.results import SMALLEST_DIFFERENCE, Difference, Rate, Summary
from llamakiln.experiments.tune.procedure import Finalist, Goal, Tuning
from llamakiln.experiments.upgrade import Upgrade
from llamakiln.findings import Finding
from llamakiln.findings.finding import MARKS
from llamakiln.toolbox.text import counted, duration, listed, size
from llamakiln.views.monitor import rate

_SHORT = {"generation": "gen", "prompt": "prompt"}
_GOALS: dict[Goal, str] = {
    "balanced": "over a request that reads 1,000 tokens and writes 250",
    "generation": "at generating",
    "prompt": "at reading prompts",
}
_AREAS = {"cuda": "CUDA", "server": "server"}
_NAMES_SHOWN = 8
_SUSPECTS_SHOWN = 12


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


def result_columns(results: Sequence[Summary]) -> dict[str, list[str]]:
    on_gpus = any(result.peak_gpu_bytes for result in results)
    peaks = [one.peak_gpu_bytes if on_gpus else one.peak_host_bytes for one in results]
    return {
        "Verdict": [f"{MARKS[result.mark]} {result.verdict_in_words}" for result in results],
        "Prompt tok/s": [str(result.prompt_tps or "") for result in results],
        "Gen tok/s": [str(result.generation_tps or "") for result in results],
        "Peak GPU" if on_gpus else "Peak RAM": [size(peak) if peak else "" for peak in peaks],
    }


def tried_line(tried: Tried) -> Line:
    """One launch, as it ends."""
    reading, result = tried.reading, Summary.of([tried.reading])
    if not result.passed:
        return result.mark, f"{tried.title}: {result.verdict_in_words}"
    speeds = f"{rate(reading.generation_tps)} tok/s, prompt {rate(reading.prompt_tps)}"
    return result.mark, f"{tried.title}: {speeds}"


def _changes_in_words(found: Mapping[Rate, Difference]) -> str:
    clear = [f"{_SHORT[which]} {one}" for which, one in found.items() if one.verdict != "tie"]
    if clear or not found:
        return ", ".join(clear)
    if any(one.noise is None for one in found.values()):
        return "too few runs"
    noise = max(one.noise or 0 for one in found.values())
    return f"tie (noise {noise:.0%})" if noise > SMALLEST_DIFFERENCE else "tie"


def comparison_page(cells: Sequence[Cell]) -> Page:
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
        columns["Against first"] = [_changes_in_words(cell.against_first) for cell in cells]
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
    return _reasons((f"{cell.profile} on {cell.build}", cell.result) for cell in cells)


def _reasons(named: Iterable[tuple[str, Summary]]) -> list[Finding]:
    """Those that failed alike share a line."""
    alike: dict[object, list[tuple[str, Summary]]] = {}
    for title, result in named:
        if not result.passed:
            why = result.finding and result.finding.message
            alike.setdefault((result.is_bad, why), []).append((title, result))
    return [same[0][1].reason(listed(title for title, _ in same)) for same in alike.values()]


def _support_line(support: ModelSupport, label: str) -> tuple[str, str]:
    subject = f"{support.architecture}, the architecture of {support.model}"
    if support.after is None:
        return "warning", f"Whether {label} knows {subject}, cannot be told."
    if support.after:
        already = " So does the current build." if support.now else ""
        return "ok", f"{label} knows {subject}.{already}"
    return "warning", f"{label} does not know {subject}."


def news_summary(news: News) -> str:
    if not news.commits:
        return f"It would be built from {news.label}."
    cuda, server = (sum(a in one.areas for one in news.commits) for a in ("cuda", "server"))
    count = counted(len(news.commits), "new commit")
    return f"{count} up to {news.label}: {cuda} in CUDA, {server} in the server."


def _news_lines(news: News) -> list[Finding | tuple[str, str]]:
    names = [*news.new_architectures[:_NAMES_SHOWN]]
    names += [f"{more} more"] if (more := len(news.new_architectures) - len(names)) else []
    added = [("note", f"New model architectures: {listed(names)}.")] if names else []
    return [*added, *(_support_line(model, news.label) for model in news.models), *news.findings]


def upgrade_page(upgrade: Upgrade, *, most_commits: int | None = 30) -> Page:
    page: Page = [_upgrade_headline(upgrade)]
    if upgrade.verdict == "available":
        return [*page, *_news_lines(upgrade.news), *_commit_list(upgrade.news, most_commits)]
    if upgrade.results:
        page += [_upgrade_table(upgrade), *_upgrade_reasons(upgrade)]
    page += [("note", f"Upstream has absorbed the patch {one}.") for one in upgrade.absorbed]
    return page + _news_lines(upgrade.news)


def _upgrade_headline(upgrade: Upgrade) -> tuple[str, str]:
    has_more = any(one.cause == "newer-line" for one in upgrade.news.findings)
    on_its_line = " on the line that you follow" if has_more else f", at {upgrade.news.label}"
    stays = f" {upgrade.old} stays current." if upgrade.old else ""
    now = "is now the current build"
    if not upgrade.is_current:
        stays = f" The profiles stay on {upgrade.old}."
        now = f"takes the place of {upgrade.old} in those profiles"
    failed = listed(one.profile for one in upgrade.results if one.new.is_bad)
    slower = listed(one.profile for one in upgrade.results if one.is_slower)
    return {
        "upgraded": ("ok", f"{upgrade.new} passed, and {now}."),
        "up-to-date": ("ok", f"{upgrade.old} is up to date{on_its_line}."),
        "available": ("note", news_summary(upgrade.news)),
        "failed": ("error", f"{upgrade.new} is refused: it fails with {failed}.{stays}"),
        "slower": ("error", f"{upgrade.new} is refused: it is slower with {slower}.{stays}"),
        "not-tested": ("warning", f"{upgrade.new} is built, but was not tested.{stays}"),
    }[upgrade.verdict]


def _upgrade_table(upgrade: Upgrade) -> Table:
    rows = []
    for one in upgrade.results:
        if one.old:
            rows.append((one.profile, upgrade.old or "", one.old, ""))
        rows.append((one.profile, upgrade.new or "", one.new, _changes_in_words(one.changes)))
    columns = {"Profile": [row[0] for row in rows], "Build": [row[1] for row in rows]}
    columns |= result_columns([row[2] for row in rows])
    changes = [row[3] for row in rows]
    return Table.of(columns | ({"Change": changes} if any(changes) else {}))


def _upgrade_reasons(upgrade: Upgrade) -> list[Finding | tuple[str, str]]:
    lines: list[Line] = [*_reasons((one.profile, one.new) for one in upgrade.results)]
    for one in upgrade.results:
        if one.new.is_bad and one.old and one.old.is_bad:
            lines.append(("note", f"{one.profile} fails on {upgrade.old} too, so this is not new."))
    if not upgrade.ok and any(one.new.passed and not one.is_slower for one in upgrade.results):
        lines.append(("note", "To go by some profiles only, name them when you upgrade."))
    return lines


def _commit_list(news: News, most: int | None) -> Page:
    """Newest first. Of a long list, the marked commits have first claim on the room."""
    commits = list(reversed(news.commits or ()))
    marks = {one.hash: ", ".join(_AREAS[a] for a in one.areas if a in _AREAS) for one in commits}
    by_claim = sorted(commits, key=lambda one: not marks[one.hash])
    kept = {one.hash for one in by_claim[:most]}
    shown = [one for one in commits if one.hash in kept]
    rows = tuple((one.tag or one.hash[:9], marks[one.hash], one.subject) for one in shown)
    page: Page = [Table(("Commit", "Touches", "Subject"), rows)] if rows else []
    if left_out := len(commits) - len(shown):
        page.append(("note", f"And {left_out:,} more."))
    return page


def bisect_page(found: Bisection) -> Page:
    good, bad = found.steps[:2]
    page: Page = [("ok" if found.ok else "warning", _bisect_headline(found))]
    if found.first_bad:
        culprit = found.suspects[0]
        page.append(("note", f"{culprit.hash}, by {culprit.author} on {culprit.date}"))
        page += [("warning", found.doubt)] if found.doubt else []
    else:
        page += [("note", f"{c.label}  {c.subject}") for c in found.suspects[:_SUSPECTS_SHOWN]]
    between = f"{counted(found.commits, 'commit')} from {good.label} to {bad.label}"
    built = counted(sum(step.built for step in found.steps), "build")
    page.append(("note", f"{between}, {built}. With {found.profile}, it {found.fault.told}."))
    page.append(_bisect_table(found))
    bad = found.evidence
    if bad.result and bad.result.is_bad:
        page.append(bad.result.reason(bad.label))
    for step in found.steps:
        if step.reason:
            page.append(("note", f"{step.label} was skipped: {step.reason.message}"))
    return page


def _bisect_headline(found: Bisection) -> str:
    if not found.first_bad:
        return found.doubt
    culprit = found.suspects[0]
    return f"The first bad commit is {culprit.label}: {culprit.subject}"


def _bisect_table(found: Bisection) -> Table:
    steps = found.steps
    columns: dict[str, list[str]] = {
        "Commit": [step.label for step in steps],
        "Verdict": [step.verdict for step in steps],
        "Trials": [step.told for step in steps],
    }
    if found.fault.rate:
        slower = f"{found.fault.rate}_tps"
        columns["tok/s"] = [str(getattr(step.result, slower, None) or "") for step in steps]
    columns["Build"] = [duration(s.build_seconds or 0) if s.built else "" for s in steps]
    return Table.of(columns | {"Subject": [step.subject for step in steps]})


def tuning_page(tuning: Tuning) -> Page:
    by_name = {one.name: one for one in tuning.finalists}
    page: Page = [_tuning_headline(tuning, by_name[tuning.winner] if tuning.winner else None)]
    if tuning.winner and tuning.improved:
        changes = by_name[tuning.winner].changes.items()
        page += [("note", f"{key}: {before} → {after}") for key, (before, after) in changes]
    columns: dict[str, list[str]] = {"Settings": [one.name for one in tuning.finalists]}
    columns |= result_columns([one.result for one in tuning.finalists])
    columns["Against yours"] = [str(one.against_yours or "") for one in tuning.finalists]
    page.append(Table.of(columns))
    if tuning.winner and (found := by_name[tuning.winner].against_defaults):
        how = f"{abs(found.change):.0%} {found.verdict} than"
        how = "ties with" if found.verdict == "tie" else f"is {how}"
        page.append(("note", f"That {how} llama.cpp's own defaults."))
    if "defaults" not in by_name:
        page.append(("note", f"{tuning.profile} as it is has llama.cpp's own defaults."))
    page += _reasons((one.name, one.result) for one in tuning.finalists)
    page += [("note", f"Dropped {why}") for why in tuning.failed]
    more = "" if tuning.finished else " The time ran out: a larger budget would try more."
    tried = f"Tried {counted(tuning.tried, 'setting')} in {duration(tuning.seconds)}"
    return [*page, ("note", f"{tried} on {tuning.build}.{more}")]


def _tuning_headline(tuning: Tuning, winner: Finalist | None) -> tuple[str, str]:
    if winner is None:
        return "error", f"No settings could be measured for {tuning.profile}."
    if not tuning.improved:
        return "ok", f"Nothing that was tried is clearly faster than {tuning.profile} as it is."
    subject = "llama.cpp's defaults" if winner.name == "defaults" else "These settings"
    if winner.against_yours is None:
        return "ok", f"{subject} work, where {tuning.profile} as it is does not."
    return "ok", f"{subject} are {winner.against_yours.change:.0%} faster {_GOALS[tuning.goal]}."
