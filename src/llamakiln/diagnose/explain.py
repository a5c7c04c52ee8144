"""From a log, and what is known from outside it, to findings with the root cause first."""

import io
import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from llamakiln.diagnose.reader import Block, blocks, open_log
from llamakiln.diagnose.scanner import ALARMS, Clue, Hit, Landmark, scan
from llamakiln.findings import CauseId, Finding, Fix, Severity, warning, worst_first
from llamakiln.findings.catalogue import Cause, causes
from llamakiln.toolbox.text import describe_exit

_NEARBY_LINES = 20
CPU_FALLBACK: tuple[CauseId, ...] = ("no-gpu-visible", "driver-too-old", "driver-mismatch")
"""The causes after which llama.cpp carries on without its cards."""
LACK_OF_MEMORY: tuple[CauseId, ...] = ("gpu-out-of-memory", "host-out-of-memory")

_ASK = Fix.by(
    "report", "Read the log around this line. A report gathers what a maintainer would ask for."
)
_CHECK_DISK = Fix(
    text="Compilers word a full disk in many ways, so check for room.", command="df -h"
)
# Healthy programs say "error" too. These are the kinds that nothing carries on after.
_GRAVE = re.compile(
    r"(?i)fatal|\d\)?: error|^error:|load(ing)? (the )?model|undefined reference"
    r"|main: failed|initialize the context|^[\w.]+(error|exception): "
)
_ASSERTION_FAILED = "assertion-failed"
_ASKED_TO_STOP = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP)


@dataclass(frozen=True)
class Sighting:
    cause: Cause
    hit: Hit
    proved: bool
    attempt: int
    """Counts the times that the program started again after failing."""
    serving: bool


@dataclass(frozen=True)
class Failure:
    first_error: Hit
    end: Hit


class Sightings(dict[str, Sighting]):
    """Each cause once: its first proof, else its first symptom."""

    def keep(self, new: Sighting) -> None:
        known = self.get(new.cause.id)
        if not known or (new.proved and not known.proved):
            self[new.cause.id] = new
        elif new.hit.line == known.hit.line and not known.hit.name:
            self[new.cause.id] = replace(known, hit=replace(known.hit, name=new.hit.name))

    def take_over(self, others: "Sightings") -> None:
        for sighting in others.values():
            self.keep(sighting)
        others.clear()


@dataclass
class Triage:
    errors: Sightings = field(default_factory=Sightings)
    warnings: Sightings = field(default_factory=Sightings)
    failure: Failure | None = None
    loose_error: Hit | None = None
    """An error of no known cause that no success has followed."""
    marked_error: Hit | None = None
    """The same, of those that llama.cpp itself marks as errors."""
    survived_error: Hit | None = None
    """One that llama.cpp marked, did not retry, and carried on after."""
    serving: bool = False
    building: bool = False

    _unless_retried: Sightings = field(default_factory=Sightings)
    _if_fatal: Sightings = field(default_factory=Sightings)
    _if_aborted: Sightings = field(default_factory=Sightings)
    _suspect: Hit | None = None
    _attempt: int = 0
    _failed: bool = False
    _served: bool = False

    def wants(self, meaning: Clue | Landmark) -> bool:
        if meaning is Landmark.SERVING:
            return not self.serving
        if isinstance(meaning, Landmark):
            return not (self.failure and meaning in ALARMS)
        if meaning.strength == "warnings":
            return meaning.cause.id not in self.warnings
        if meaning.strength == "if_aborted":
            return meaning.cause.id not in self._if_aborted
        known = self.errors.get(meaning.cause.id)
        return not known or (meaning.proves and not known.proved)

    def take(self, hit: Hit) -> None:
        match hit.meaning:
            case Clue() as clue:
                self._weigh(clue, hit)
            case Landmark.SUSPECT:
                self._suspect = self._suspect or hit
            case Landmark.ERROR:
                self._suspect = self._suspect or hit
                self.loose_error = self.loose_error or hit
            case Landmark.MARKED:
                self._suspect = self._suspect or hit
                self.marked_error = self.marked_error or hit
            case Landmark.FAILED:
                self._fail(hit)
            case Landmark.RETRYING:
                self._forgive()
            case Landmark.SUCCEEDED:
                self.survived_error = self.survived_error or self.marked_error
                self._forgive()
                self._begin()
                self.serving = not self.building
                self._served |= self.serving
            case Landmark.SERVING:
                self.serving = self._served = True
            case Landmark.STARTING:
                self._begin()
                self.building = False
            case Landmark.BUILDING:
                # Not a new attempt: a parallel build goes on after one job has failed.
                self.building, self.serving = True, False

    def finish(self) -> None:
        """The log has ended, and no recovery came."""
        if self._failed:
            self._blame()
        self.errors.take_over(self._unless_retried)
        fatal = {one.cause.reported_as for one in self.errors.values() if not one.cause.survivable}
        if fatal == {_ASSERTION_FAILED}:
            self.errors.take_over(self._if_aborted)
        if not (self.errors or self.failure or self._served):
            # Going without a card is only a warning where the log shows that the server ran.
            self.errors.update({n: one for n, one in self.warnings.items() if one.cause.survivable})
        for seen in list(self.errors.values()):
            if self.building and seen.cause.during_build:
                del self.errors[seen.cause.id]
                self.errors.keep(replace(seen, cause=causes()[seen.cause.during_build]))

    def _weigh(self, clue: Clue, hit: Hit) -> None:
        if self.building and clue.cause.not_in_builds:
            return
        sighting = Sighting(clue.cause, hit, clue.proves, self._attempt, self.serving)
        if clue.strength == "warnings":
            self.warnings.keep(sighting)
            self._know_line(hit.line)
        elif clue.strength == "if_fatal":
            self._if_fatal.keep(sighting)
            self._know_line(hit.line)
        elif clue.strength == "if_aborted":
            self._if_aborted.keep(sighting)
        elif clue.strength == "signs" or self._failed:
            if not clue.cause.survivable:
                self.errors.take_over(self._unless_retried)
            self.errors.keep(sighting)
        else:
            self._unless_retried.keep(sighting)

    def _know_line(self, line: int) -> None:
        """The catalogue says what it is worth, however much it looks like an error."""
        if self.marked_error and self.marked_error.line == line:
            self.marked_error = None
        if self.loose_error and self.loose_error.line == line:
            self.loose_error = None

    def _fail(self, hit: Hit) -> None:
        # Ninja names the job that failed before it shows the compiler's own words.
        first_error = (self.building and self.loose_error) or self._suspect or hit
        self.failure = self.failure or Failure(first_error, hit)
        self._failed = True
        self._blame()

    def _blame(self) -> None:
        explained = [*self.errors.values(), *self._unless_retried.values()]
        if all(seen.cause.survivable or seen.cause.id in self._if_fatal for seen in explained):
            self.errors.take_over(self._if_fatal)
        self.errors.take_over(self._unless_retried)

    def _forgive(self) -> None:
        self._unless_retried.clear()
        self._if_fatal.clear()
        self._suspect = self.loose_error = self.marked_error = None

    def _begin(self) -> None:
        self._attempt += self._failed
        self._failed = self.serving = False


def findings_of(triage: Triage) -> tuple[Finding, ...]:
    ranked = _ranked(list(triage.errors.values()))
    warnings = [seen for name, seen in triage.warnings.items() if name not in triage.errors]
    errors = [*_unexplained(triage, ranked), *_errors(ranked)]
    cautions = [_finding(seen, "warning") for seen in warnings]
    if triage.survived_error and not (errors or cautions):
        message = "llama.cpp reported an error, and carried on:"
        cautions.append(_at(triage.survived_error, "unknown", "warning", message, _ASK))
    return worst_first([*errors, *cautions, *_ending(triage, ranked)])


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
    if _explains(earlier, later) or (_is_vague(later) and _are_near(later.hit, earlier.hit)):
        return True
    independent = later.cause.survivable or earlier.cause.survivable
    return later.attempt == earlier.attempt and not independent


def _is_vague(seen: Sighting) -> bool:
    """As "a request failed" is, which the server logs beside every reason for it."""
    return seen.cause.survivable and seen.cause.last_resort


def _are_near(one: Hit, other: Hit) -> bool:
    return abs(one.line - other.line) <= _NEARBY_LINES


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
    finding = _at(seen.hit, cause.reported_as, severity, message, cause.fix)
    return finding.replace(subject=name or None)


def _at(hit: Hit, cause: CauseId, severity: Severity, message: str, fix: Fix) -> Finding:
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
    message = "The log holds an error that llamakiln does not know:"
    if triage.failure:
        if not any(_accounts_for(seen, triage.failure.end) for seen in ranked):
            message = "It failed for a reason that llamakiln does not know. The first error:"
            fix = _ASK.after(_CHECK_DISK) if triage.building else _ASK
            yield _at(triage.failure.first_error, "unknown", "error", message, fix)
    elif triage.marked_error and not ranked:
        yield _at(triage.marked_error, "unknown", "error", message, _ASK)
    elif triage.loose_error and not ranked:
        grave = _GRAVE.search(triage.loose_error.evidence) and not triage.serving
        severity: Severity = "error" if grave else "warning"
        yield _at(triage.loose_error, "unknown", severity, message, _ASK)


def _accounts_for(seen: Sighting, end: Hit) -> bool:
    if not seen.cause.survivable:
        return True
    # A server answers a bad request and goes on, so a crash after that has its own reason.
    answered = seen.serving and seen.hit.line < end.line
    return _are_near(seen.hit, end) and not (answered or _is_vague(seen))


def _ending(triage: Triage, ranked: list[Sighting]) -> Iterator[Finding]:
    if not (triage.failure and ranked and _accounts_for(ranked[0], triage.failure.end)):
        return
    first, end = triage.failure.first_error, triage.failure.end
    if ranked[0].cause.reported_as == _ASSERTION_FAILED and first.line < ranked[0].hit.line:
        yield _at(first, "unknown", "note", "This error came before it:", Fix())
    if end.line > ranked[0].hit.line and all(end.line != seen.hit.line for seen in ranked):
        yield _at(end, "consequence", "note", "As a consequence, it failed here.", Fix())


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


def explain_log(stream: io.BufferedReader) -> tuple[Finding, ...]:
    """For a log that the user names, where an empty one is worth a word."""
    log = blocks(stream)
    first = next((block for block in log if block.text.strip()), None)
    if first:
        return _explain(chain([first], log), "")
    fix = "llama.cpp logs to standard error: capture it with 2>&1."
    return (warning("log-empty", "The log is empty, so there is nothing to go by.", fix),)


def explain_stream(
    stream: io.BufferedReader, *, status: int | None = None, xids: Sequence[int] = ()
) -> tuple[Finding, ...]:
    return _explain(blocks(stream), _epilogue(status, xids))


def _explain(own_lines: Iterable[Block], epilogue: str) -> tuple[Finding, ...]:
    triage = Triage()
    log = _WithEpilogue(own_lines, epilogue)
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
