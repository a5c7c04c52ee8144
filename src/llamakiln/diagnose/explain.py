"""From a log, and what is known from outside it, to findings with the root cause first."""

import io
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from llamakiln.diagnose.reader import Block, blocks, open_log
from llamakiln.diagnose.scanner import Hit, scan
from llamakiln.diagnose.triage import Sighting, Triage
from llamakiln.findings import Finding, Severity, worst_first
from llamakiln.toolbox.text import describe_exit

UNKNOWN = "unknown"
CONSEQUENCE = "consequence"

_NEARBY_LINES = 20
_ASK = "Read the log around this line. llamakiln report gathers what a maintainer would ask for."
# Healthy programs say "error" too. These are the kinds that nothing carries on after.
_GRAVE = re.compile(r"(?i)fatal|\d\)?: error|^error:|load(ing)? (the )?model|undefined reference")
_ASSERTION = re.compile(r"(?:(?P<place>[\w.-]+:\d+): )?GGML_ASSERT\((?P<check>.*)\) failed")
_OLD_ASSERTION = re.compile(r"GGML_ASSERT: .*?(?P<place>[\w.-]+:\d+): (?P<check>.+)")
_AFTER_ASSERTION = (
    "Search llama.cpp's issues for that check. If another build works, llamakiln bisect finds the "
    "commit; if none does, take options away until it runs. llamakiln report gathers what a "
    "maintainer would ask for."
)

_ASKED_TO_STOP = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP)


def findings_of(triage: Triage) -> tuple[Finding, ...]:
    ranked = _ranked(list(triage.errors.values()))
    warnings = [seen for name, seen in triage.warnings.items() if name not in triage.errors]
    return worst_first(
        [
            *_unexplained(triage, ranked),
            *_errors(ranked),
            *(_finding(seen, "warning") for seen in warnings),
            *_ending(triage, ranked),
        ]
    )


def _ranked(sightings: list[Sighting]) -> list[Sighting]:
    """The earliest proved fatal cause first, but any cause before those that it explains."""
    waiting = sorted(sightings, key=_precedence)
    ranked = []
    while waiting:
        chain = [waiting.pop(0)]
        while deeper := next((one for one in waiting if _explains(one, chain[0])), None):
            waiting.remove(deeper)
            chain.insert(0, deeper)
        ranked += chain
    return ranked


def _precedence(seen: Sighting) -> tuple[bool, bool, bool, int]:
    return seen.cause.survivable, seen.cause.last_resort, not seen.proved, seen.hit.line


def _explains(one: Sighting, other: Sighting) -> bool:
    named = {other.cause.id, other.cause.kind_of}.intersection(one.cause.explains)
    return bool(named) and (one.proved or not other.proved)


def _follows(later: Sighting, earlier: Sighting) -> bool:
    if _explains(earlier, later):
        return True
    independent = later.cause.survivable or earlier.cause.survivable
    return later.attempt == earlier.attempt and not independent


def _errors(ranked: list[Sighting]) -> Iterator[Finding]:
    for place, seen in enumerate(ranked):
        if not any(_follows(seen, earlier) for earlier in ranked[:place]):
            yield _finding(seen, "error")
        elif all(seen.hit.line != earlier.hit.line for earlier in ranked[:place]):
            finding = _finding(seen, "note")
            yield finding.replace(message=f"As a consequence: {finding.message}", fix="")


def _finding(seen: Sighting, severity: Severity) -> Finding:
    cause, name = seen.cause, seen.hit.name
    sure = seen.proved and severity != "warning"
    message = cause.message if sure else cause.unsure or cause.message
    if name and cause.named:
        message = cause.named.replace("{name}", name)
    finding = _at(seen.hit, cause.kind_of or cause.id, severity, message, cause.fix)
    return finding.replace(subject=name or None)


def _at(hit: Hit, cause: str, severity: Severity, message: str, fix: str = "") -> Finding:
    return Finding(
        cause=cause,
        severity=severity,
        message=message,
        fix=fix,
        evidence=hit.evidence,
        line=hit.line,
    )


def _unexplained(triage: Triage, ranked: list[Sighting]) -> Iterator[Finding]:
    """A failure that no known cause accounts for. One that the program survived does not."""
    if triage.failure:
        first, end = triage.failure.first_error, triage.failure.end
        if not any(_accounts_for(seen, end) for seen in ranked):
            yield from _unknown_failure(first, end)
    elif triage.loose_error and not ranked:
        message = "The log holds an error that llamakiln does not know:"
        grave = _GRAVE.search(triage.loose_error.evidence) and not triage.serving
        severity: Severity = "error" if grave else "warning"
        yield _at(triage.loose_error, UNKNOWN, severity, message, _ASK)


def _unknown_failure(first: Hit, end: Hit) -> Iterator[Finding]:
    if stopped := _assertion(first, "error"):
        yield stopped
        return
    message = "It failed for a reason that llamakiln does not know. The first error:"
    yield _at(first, UNKNOWN, "error", message, _ASK)
    if stopped := _assertion(end, "note"):
        yield stopped


def _assertion(hit: Hit, severity: Severity) -> Finding | None:
    """What a failed check does say: which one, and where. Why it failed would be a guess."""
    found = _ASSERTION.search(hit.evidence) or _OLD_ASSERTION.search(hit.evidence)
    if not found:
        return None
    where = f" in {found['place']}" if found["place"] else ""
    message = (
        f"llama.cpp stopped itself because a check{where} failed: {found['check']}. "
        "The log does not say why."
    )
    return _at(hit, UNKNOWN, severity, message, _AFTER_ASSERTION)


def _accounts_for(seen: Sighting, end: Hit) -> bool:
    return not seen.cause.survivable or end.line - seen.hit.line <= _NEARBY_LINES


def _ending(triage: Triage, ranked: list[Sighting]) -> Iterator[Finding]:
    if not (triage.failure and ranked and _accounts_for(ranked[0], triage.failure.end)):
        return
    end = triage.failure.end
    if end.line > ranked[0].hit.line and all(end.line != seen.hit.line for seen in ranked):
        yield _at(end, CONSEQUENCE, "note", "As a consequence, it failed here.")


def explain_file(
    path: Path, *, status: int | None = None, xids: Sequence[int] = ()
) -> tuple[Finding, ...]:
    """The findings in a log, the root cause first.

    `status` is how the program ended, negative for a signal, and `xids` are those that the
    driver raised meanwhile. When `status` is a failure, the first finding is always an error.
    """
    with open_log(path) as file:
        return explain_stream(file, status=status, xids=xids)


def explain_text(
    text: str, *, status: int | None = None, xids: Sequence[int] = ()
) -> tuple[Finding, ...]:
    stream: io.BufferedReader = io.BufferedReader(io.BytesIO(text.encode(errors="replace")))
    return explain_stream(stream, status=status, xids=xids)


def explain_stream(
    stream: io.BufferedReader, *, status: int | None = None, xids: Sequence[int] = ()
) -> tuple[Finding, ...]:
    triage = Triage()
    log = _WithEpilogue(blocks(stream), _epilogue(status, xids))
    for hit in scan(log, triage.wants):
        triage.take(hit)
    triage.finish()
    return tuple(
        finding if (finding.line or 0) <= log.lines else finding.replace(line=None)
        for finding in findings_of(triage)
    )


def _epilogue(status: int | None, xids: Sequence[int]) -> str:
    """Outside facts as log lines, so that the catalogue weighs them like any other."""
    lines = [f"The driver raised Xid {xid}." for xid in xids]
    if status and status not in _ASKED_TO_STOP:
        lines.append(f"The program {describe_exit(status)}.")
    return "\n".join(lines)


class _WithEpilogue:
    def __init__(self, log: Iterable[Block], epilogue: str) -> None:
        self._log, self._epilogue = log, epilogue
        self.lines = 0
        """How many lines were the log's own."""

    def __iter__(self) -> Iterator[Block]:
        for block in self._log:
            if block.last:
                self.lines = block.first_line + block.text.count(b"\n")
            yield block
        yield Block(self._epilogue.encode(), self.lines + 1, repeated=0, last=True)
