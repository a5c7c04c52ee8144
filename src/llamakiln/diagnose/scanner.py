"""Finding the lines of a log that matter, in order: causes, and signs of progress."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, get_args

from llamakiln.diagnose.patterns import PatternSet, any_of, compiled, without_noise
from llamakiln.diagnose.reader import Block
from llamakiln.findings.catalogue import Cause, causes
from llamakiln.toolbox.text import plain

Strength = Literal["signs", "unless_retried", "symptoms", "if_fatal", "if_aborted", "warnings"]

_BEFORE, _AFTER = 160, 240
_LONGEST_NAME = 200
_LONGEST_MESSAGE = 8192
_ROUND = 64
_CONTINUED = r".*(CMake Error.*:|terminate called after .*|CUDA error.*\n.*current device: .*)$"


class Landmark(Enum):
    SUSPECT = auto()
    """Perhaps where things went wrong, if it turns out that they did."""
    ERROR = auto()
    """An error, unless the program goes on to succeed."""
    MARKED = auto()
    """llama.cpp's own word for an error, which counts unless it is retried."""
    FAILED = auto()
    RETRYING = auto()
    SUCCEEDED = auto()
    SERVING = auto()
    """It is answering requests, though the log may not show it starting."""
    STARTING = auto()
    BUILDING = auto()


LANDMARKS = {
    Landmark.SUSPECT: (r'"level":"(?i:err)|level=ERROR', r"(^|\s)FAILED: "),
    Landmark.ERROR: (
        r"(^\s*|[:|\]] +|\dZ? )(fatal error|error|Error|ERROR|FATAL|fatal)( [A-Z]+\d+)?: ",
        r"\b(nvcc|ptxas|nvlink|fatbinary)\b.* (fatal|error) +: ",
        r"[Ee]rror loading model|[Ff]ailed to load (the )?model|undefined reference to ",
        r"(^|[\s.])[A-Z]\w+(Error|Exception): ",
        # Builds that do not print a level word their errors like this.
        r"\b(llama|ggml|gguf|common|clip|mtmd|main|load|init)\w*: +(failed|unable) to ",
        r"\b[a-z]+_\w+: (could not |error \w+ing |(failed|unable) to )",
        r"\b(srv|slot) +[\w()]+: (id +\d+ \| task -?\d+ \| )?(failed|unable) to ",
    ),
    Landmark.MARKED: (
        r"\d\.\d\d\.\d{3}\.\d{3} E +\S",
        r"(^|\] )E (\w+ +)?\w+: ",
        r'"level":"error","msg"',
    ),
    Landmark.FAILED: (
        r"identification source file .* failed",
        r"CMake Error|Configuring incomplete|CMake Generate step failed",
        r"ninja: build stopped: [^i]|ninja: error",
        r"make(\[\d+\])?: \*\*\* .*(Error|Stop|Killed)",
        r"\b(mold|ld\.(lld|gold|bfd)|lld): (error|fatal): ",
        r"Active: failed |\(code=(dumped|killed), signal=(SEGV|ABRT|BUS|FPE|ILL|KILL)\)",
        r"ld returned \d+ exit status|errors? detected in the compilation|Failed building wheel",
        r"exiting due to |model_load_failed|main: error: |Failed to load model from file",
        r"failed to (initialize (router models|HTTP server)|load models on startup)",
        r"failed to create.context with model|\b0x[cC]0000[0-9a-fA-F]{3}\b|access violation",
        r"CUDA error( \d+ at |: |$)",
        r"GGML_ASSERT(\(.*\) failed|: )|\.(c|cpp|cu|cuh|h):\d+: fatal error$",
        r" in ggml_abort \(|\(ggml_abort\+0x",
        r"terminat(e called|ing due to) |Assertion .* failed|(^|\s)panic: ",
        r"Segmentation fault|Bus error|\(core dumped\)|(^|\s)Aborted\s*$",
        r"\bSIG(SEGV|ABRT|BUS|FPE|KILL)\b",
        r"(^\s*|[:|\]]\s+|\dZ? )Killed(\s*$|\s\s)|signal: killed",
        r"(llama|ggml|kobold)\S*\[\d+\]:? (segfault|general protection)",
        r"^The program (exited with status|was killed by) ",  # our own epilogue
        r"(runner|llama-server) process (has terminated|no longer running)",
        r"terminated unexpectedly with exit code|\(Exit code: [1-9]",
        r"Main process exited, code=(dumped|killed, status=9|exited, status=[1-9])",
        r"(llama|server|[Pp]rocess|name=)\S* exit(ed|s) with (code|status) -(6|11)\b",
        r"exited with (code|status) ([1-9]\d?|12\d|13[1-9])\b",
        r"error: Compute error|failed to (decode|encode), ret = -",
        r"Xid( \([^)\n]*\))?:? (\d|[0-35-9]\d|4[0-46-9]|\d{3})\b",  # 45 is only the clean-up
    ),
    Landmark.RETRYING: (
        r"retrying without pipeline parallelism|retry succeeded",
        r"fitting without it|failed to measure (draft|MTP|the memory)",
        r"error while trying to fit params",
        r"layout did not fit|applying backoff",
        r"tokens will be translated between|falling back to chatml",
    ),
    Landmark.SUCCEEDED: (
        r"listening on (https?|unix)://|: model loaded|all slots are idle",
        r"initializing,? (slots, )?n_slots",
        r"runner started in|Application startup complete",
        r"\b(eval|total) time += ",
        r"Build files have been written to|Successfully (built|installed) ",
    ),
    Landmark.SERVING: (
        r"\bslot +\w+(\(\))?: id +\d|\bsrv +(send_error|log_server_r|params_from_|stop)\w*: ",
        r"got exception: |: Invalid API Key|\[GIN\] .*\| 200 \||HTTP/1\.1. 200",
    ),
    Landmark.STARTING: (
        r"\bbuild:? \d+ \(\w+\) with |build_info: |: initializing \.\.\.",
        r"ggml_cuda_init: found |llama_model_loader: loaded meta data|load_model: loading model",
    ),
    Landmark.BUILDING: (
        r"The (C|CXX|CUDA) compiler identification",
        r"Building (C|CXX|CUDA) object|Linking (C|CXX|CUDA) |nvcc .* -c ",
        r"(^|\s)FAILED: |ninja: |make(\[\d+\])?: |[/-]ld(\.\w+)?: |collect2: ",
    ),
}
ALARMS = (Landmark.SUSPECT, Landmark.ERROR, Landmark.MARKED)
_PROGRESS = set(Landmark) - {*ALARMS, Landmark.FAILED}


@dataclass(frozen=True, eq=False)
class Clue:
    cause: Cause
    strength: Strength

    @property
    def proves(self) -> bool:
        return self.strength in ("signs", "unless_retried")


@dataclass(frozen=True, eq=False)
class Rule:
    pattern: str
    meaning: Clue | Landmark

    @property
    def loose(self) -> bool:
        return isinstance(self.meaning, Clue)

    def search(self, text: bytes, position: int) -> Any:
        return compiled(self.pattern, loose=self.loose).search(text, position)


@dataclass(frozen=True)
class Hit:
    meaning: Clue | Landmark
    line: int
    evidence: str = ""
    name: str = ""
    """What the pattern captured as `name`."""


@functools.cache
def _rules() -> tuple[list[Rule], PatternSet]:
    rules = [
        Rule(pattern, Clue(cause, strength))
        for cause in causes().values()
        for strength in get_args(Strength)
        for pattern in getattr(cause, strength)
    ]
    rules += [Rule(any_of(*patterns), landmark) for landmark, patterns in LANDMARKS.items()]
    return rules, PatternSet((rule.pattern, rule.loose) for rule in rules)


def scan(blocks: Iterable[Block], wanted: Callable[[Clue | Landmark], bool]) -> Iterator[Hit]:
    """What the log shows. `wanted` is asked as it goes, so nothing settled is sought again."""
    rules, all_patterns = _rules()
    for block in blocks:
        present = [rules[index] for index in all_patterns.occurring(block.text)]
        present = [rule for rule in present if wanted(rule.meaning)]
        alarming = any(rule.meaning not in _PROGRESS for rule in present)
        text = without_noise(block.text, complete=block.last) if alarming else block.text
        line, counted = block.first_line, 0
        for rule, match in _matches(text, block.repeated, present, wanted):
            start, end = match.span()
            start = end - len(text[start:end].lstrip()) if text[start] in b"\n\r" else start
            line += text.count(b"\n", counted, start) - text.count(b"\n", start, counted)
            counted = start
            if rule.meaning in _PROGRESS:
                yield Hit(rule.meaning, line)
            else:
                yield Hit(rule.meaning, line, _evidence(block.text, start, end), _name(match))


def _matches(
    text: bytes, repeated: int, rules: list[Rule], wanted: Callable[[Clue | Landmark], bool]
) -> Iterator[tuple[Rule, Any]]:
    upcoming: dict[Rule, tuple[int, Any]] = {}

    def seek(rule: Rule, position: int) -> None:
        match = rule.search(text, position)
        while match and match.end() <= repeated:
            match = rule.search(text, match.end())
        upcoming[rule] = (match.start() if match else len(text), match)

    def next_other_than(these: Collection[Rule]) -> int:
        others = (start for rule, (start, _) in upcoming.items() if rule not in these)
        return min(others, default=len(text))

    for rule in rules:
        seek(rule, max(repeated - _LONGEST_MESSAGE, 0))
    routine: list[Rule] = []
    while upcoming:
        rule = min(upcoming, key=lambda one: upcoming[one][0])
        match = upcoming[rule][1]
        if not match or not wanted(rule.meaning):
            del upcoming[rule]
            continue
        yield rule, match
        # A repeat says nothing new until something else has happened in between.
        seek(rule, max(match.end(), next_other_than([rule])))
        # Nor does a long round of the same landmarks, as in a crash loop, until it nearly ends.
        routine = [*routine, rule] if isinstance(rule.meaning, Landmark) else []
        if len(routine) == _ROUND:
            resume = next_other_than(routine) - _LONGEST_MESSAGE
            for repeating in upcoming.keys() & routine:
                seek(repeating, max(upcoming[repeating][0], resume))
            routine = []


def _name(match: Any) -> str:
    name = match.groupdict().get(b"name") or b""
    return plain(name[:_LONGEST_NAME].decode(errors="replace")).strip()


def _evidence(text: bytes, start: int, end: int) -> str:
    """The lines of a match, cut where they are long, with the next where it completes them."""
    low, high = max(start - _BEFORE, 0), min(end, start + 2 * _AFTER) + _AFTER
    before = text[low:start].replace(b"\r", b"\n").rpartition(b"\n")[2]
    lines = (before + text[start:high]).replace(b"\r", b"\n").split(b"\n")
    count = text.count(b"\n", start, end - 1) + 1
    if compiled(_CONTINUED).match(b"\n".join(lines[:2])):
        count = max(count, 2)
    shown = [plain(line.decode(errors="replace")).strip() for line in lines[:count]]
    head = "…" if len(before) == _BEFORE else ""
    tail = "…" if count >= len(lines) and high < len(text) else ""
    return head + "\n".join(filter(None, shown)) + tail
