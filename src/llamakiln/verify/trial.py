"""A trial: a profile is launched on a build, on a spare port, and sent real requests."""

import contextlib
import os
import re
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from llamakiln import diagnose, paths
from llamakiln.diagnose.explain import CPU_FALLBACK, LACK_OF_MEMORY
from llamakiln.findings import (
    BadInput,
    Cancelled,
    Finding,
    KilnError,
    Refused,
    error,
    errors_in,
    warning,
)
from llamakiln.fitting.together import estimate_together
from llamakiln.llamacpp.settings import DEFAULT_HOST
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.machine.order import whatever_the_order
from llamakiln.profiles.groups import LoadedGroup, Servable
from llamakiln.server import servers
from llamakiln.server.client import Answer, Client, RequestFailed
from llamakiln.server.endings import failure_of
from llamakiln.server.kernel_checks import check_tailoring
from llamakiln.server.launch import Launch, accepted_key, spare_port
from llamakiln.server.router import prepare
from llamakiln.server.supervisor.records import Server
from llamakiln.store.builds import Work, claimed
from llamakiln.store.manifest import Build
from llamakiln.store.results import (
    Failure,
    Pass,
    Symptom,
    is_builds_fault,
    new_result,
    record_run,
    what_went_wrong,
)
from llamakiln.toolbox.files import new_log
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import describe_exit, last_lines
from llamakiln.values import Value
from llamakiln.verify.requests import Request, TrialPlan, own_requests

TrialVerdict = Literal["passed", "crash", "hang", "garbage", "failed", "not-tested"]
"""failed: it refused its flags or a request, fell back to the CPU, or the judge said no."""

_LOOP = re.compile(r"(.{1,12}?)\1{11,}", re.DOTALL)
_LONGEST_JUDGED = 4000
_ENOUGH_WORDS = 24
_COMMON_WORD = re.compile(
    r"\b(an?|and|are|as|at|be|but|by|for|from|has|have|i|in|is|its?|not|of|on|or|so|that|the"
    r"|they|this|to|was|we|which|with|you)\b"
)
_ONE_SCRIPT = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "MATHEMATICAL": "LATIN", "GREEK": "LATIN"}

LOGS_KEPT = 200

_NOT_THE_BUILDS_FAULT = (
    *LACK_OF_MEMORY,
    *("port-in-use", "model-file-missing", "disk-full", "server-not-started", "server-stopped"),
    "kernel-not-built",
)
_CANNOT_TELL = 125  # as in git bisect run
_DYING_SECONDS, _ROUTER_LAG_SECONDS = 15, 5
_JUDGE_HUNG = "The judge did not end."
_LONGEST_ANSWER = 1024
_OURS_TO_SET = ("messages", "stream", "stream_options", "prompt", "cancel", "timeout", "on_text")


class Judged(Value):
    verdict: TrialVerdict

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @property
    def is_bad(self) -> bool:
        return self.verdict not in ("passed", "not-tested")


class Trial(Judged):
    profile: str
    build: str
    load_seconds: float | None = None
    answers: tuple[Answer, ...] = ()
    """Each has its own rates: timings.prompt_per_second and timings.predicted_per_second."""
    peak_gpu_bytes: dict[str, int] = {}
    peak_host_bytes: int | None = None
    findings: tuple[Finding, ...] = ()
    """For any verdict but passed, the first says why."""
    log: Path | None = None
    status: int | None = None
    """The exit status of a server that died."""

    def evidence(
        self, work: Work, plan: TrialPlan, *, works_elsewhere: bool = False
    ) -> Failure | Pass | None:
        """What it shows about its build. `works_elsewhere`: another build passed this trial."""
        if self.verdict == "passed":
            watched_for: tuple[Symptom, ...] = ("crash", "hang")
            watched_for += ("garbage",) if self.answers else ()
            watched_for += ("failed",) if plan.judge else ()
            return Pass(self.profile, work, len(self.answers) + bool(plan.judge), watched_for)
        if self.verdict == "not-tested":
            return None
        why = self.findings[0]
        cause = "judge-failed" if why.message == _JUDGE_HUNG else why.cause
        if not is_builds_fault(
            cause, self.status, ready=self.loaded, works_elsewhere=works_elsewhere
        ):
            return None
        return Failure(
            profile=self.profile,
            work=work,
            symptom=self.verdict,
            cause=why.cause,
            message=what_went_wrong(why.cause, why.message, self.status),
            requests=len(self.answers),
        )

    @property
    def loaded(self) -> bool:
        """Whether the server got as far as being ready."""
        return self.load_seconds is not None

    @property
    def prompt_tps(self) -> float | None:
        return _rate((one.timings.prompt_n, one.timings.prompt_per_second) for one in self.answers)

    @property
    def generation_tps(self) -> float | None:
        timings = (answer.timings for answer in self.answers)
        return _rate((one.predicted_n, one.predicted_per_second) for one in timings)


def _rate(requests: Iterable[tuple[int | None, float | None]]) -> float | None:
    """All the tokens over all the time, so that a short request counts for little."""
    known = [(tokens, tokens / rate) for tokens, rate in requests if tokens and rate]
    return sum(tokens for tokens, _ in known) / sum(time for _, time in known) if known else None


def garbage_in(text: str, *, english_prose: bool) -> str | None:
    """What is wrong with an answer, as the end of "The answer…", or None.

    A request of the user's own may rightly get a tool call, a table or any language, so the
    stricter tests apply only where we asked for English prose.
    """
    text = text[:_LONGEST_JUDGED].strip()
    if not text:
        return "is empty" if english_prose else None
    if text.count("\ufffd") > max(2, len(text) // 10):
        return "is not valid text"
    looping = sum(len(loop[0]) for loop in _LOOP.finditer(text) if loop[1].strip())
    if looping > len(text) * (0.5 if english_prose else 0.9):
        return "repeats one fragment"
    return _unlike_prose(text) if english_prose else None


def _unlike_prose(text: str) -> str | None:
    letters = [character for character in text if character.isalpha()]
    if len(text) >= 16 and len(letters) < len(text) / 4:
        return "is mostly symbols"
    scripts = {unicodedata.name(letter, "?").split()[0] for letter in letters}
    if len({_ONE_SCRIPT.get(script, script) for script in scripts}) >= 3:
        return "mixes unrelated scripts"
    words = re.findall(r"[a-z]+", text.lower())
    if len(words) >= _ENOUGH_WORDS and not _COMMON_WORD.search(text.lower()):
        return "is a jumble of word pieces"
    return None


class _Ended(Exception):
    """The trial has reached a verdict other than passed."""

    def __init__(self, verdict: TrialVerdict, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        blameless = self.findings[0].cause in _NOT_THE_BUILDS_FAULT
        self.verdict: TrialVerdict = "not-tested" if blameless else verdict


def run_trial(
    name: str,
    profile: Servable,
    build: Build,
    machine: Machine | None = None,
    plan: TrialPlan | None = None,
    *,
    on_progress: Callable[[str], object] = lambda _: None,
    cancel: threading.Event | None = None,
    keep: bool = True,
) -> Trial:
    """Whatever the server does becomes a verdict. Raises only for bad input, and on cancel.

    Without a machine the cards are probed afresh, which is right when free memory has changed.
    What it shows is kept beside the build, unless the caller knows more and keeps it itself.
    """
    machine, plan = machine or detect_gpus(), plan or TrialPlan()
    launch = prepare(name, _private(profile), build)
    trial = Trial(profile=name, build=build.name, verdict="passed")
    if rejected := errors_in(launch.findings):
        return trial.replace(verdict="failed", findings=rejected)
    lacking = errors_in(check_tailoring(name, profile, build, machine))
    if obstacles := lacking or _shortage(name, profile, machine, build):
        return trial.replace(verdict="not-tested", findings=obstacles)
    log = new_log(paths.state_dir() / "trials", LOGS_KEPT)
    on_progress("Loading the model")
    with claimed(build, "trial"), servers.trial_server(launch, log) as server:
        attempt = _Attempt(server, launch, plan, on_progress, cancel)
        try:
            attempt.load(needs_gpu=launch.expects_gpu and bool(machine.visible_gpus))
            attempt.exercise()
        except _Ended as ended:
            trial = trial.replace(verdict=ended.verdict, findings=ended.findings)
        record = servers.end(server).run
    trial = trial.replace(
        load_seconds=attempt.load_seconds,
        answers=attempt.answers,
        peak_gpu_bytes=record.peak_gpu_bytes,
        peak_host_bytes=record.peak_host_bytes,
        log=log,
        status=record.status if record.failed else None,
    )
    if keep and (evidence := trial.evidence("trial", plan)):
        record_run(build, new_result(machine, "planned"), evidence)
    return trial


def _private(servable: Servable) -> Servable:
    """On a spare port that only this machine can reach."""
    private = {"host": DEFAULT_HOST, "port": spare_port(), "restart": False}
    if isinstance(servable, LoadedGroup):
        return servable.replace(group=servable.group.changed(**private))
    return servable.changed(**private)


def _shortage(name: str, servable: Servable, machine: Machine, build: Build) -> list[Finding]:
    """A model that we cannot size may still load: the server decides."""

    def on(ordered: Machine) -> list[Finding]:
        together = estimate_together(name, servable, ordered, build, probe=True)
        if gone := [one for one in together.unknown.values() if one.cause == "model-file-missing"]:
            raise BadInput.of(gone)
        return together.shortages

    return errors_in(whatever_the_order(machine, on))


@dataclass
class _Attempt:
    server: Server
    launch: Launch
    plan: TrialPlan
    on_progress: Callable[[str], object]
    cancel: threading.Event | None
    load_seconds: float | None = None
    answers: list[Answer] = field(default_factory=list)

    def load(self, *, needs_gpu: bool) -> None:
        began = time.monotonic()
        try:
            servers.wait_ready(self.server, timeout=self.plan.load_seconds, cancel=self.cancel)
        except Cancelled:
            raise Cancelled from None
        except KilnError as failure:
            timed_out = failure.finding.cause == "server-timeout"
            raise _Ended("hang" if timed_out else "crash", failure.findings) from None
        logged = diagnose.explain_file(self.server.log) if needs_gpu else ()
        if fallback := [finding for finding in logged if finding.cause in CPU_FALLBACK]:
            raise _Ended("failed", [fallback[0].replace(severity="error")])
        self.load_seconds = time.monotonic() - began

    def exercise(self) -> None:
        plan = self.plan
        with servers.client_for(self.server) as client:
            for member in self.launch.members:
                client.model = member.name
                (self._embed if member.embeds else self._chat)(client)
            client.model = None
            if not self.launch.members:
                self._chat(client)
            for _ in range(plan.rounds if plan.judge else 0):
                self._judge()
            try:
                client.get("/health", timeout=plan.silence_seconds)
            except KilnError as failure:
                raise self._lost(failure, "After its last request") from None

    def _chat(self, client: Client) -> None:
        plan, whom = self.plan, f" to {client.model}" if client.model else ""
        if self.launch.on_demand:  # only a request loads it
            with contextlib.suppress(Refused):
                client.chat("Hello", max_tokens=1, cancel=self.cancel, timeout=plan.load_seconds)
        requests = plan.requests or (() if plan.judge else own_requests(_slot_context(client)))
        for number, request in enumerate(requests * plan.rounds, 1):
            self.on_progress(f"Request {number} of {len(requests) * plan.rounds}{whom}")
            self._ask(client, request, number)

    def _embed(self, client: Client) -> None:
        try:
            client.embed("A kiln turns clay into pottery.", self.plan.load_seconds)
        except RequestFailed as failure:
            if failure.status >= 500:  # one that gives a vector for each token refuses with 400
                self._check_member(client.model)
                raise _Ended("failed", failure.findings) from None
        except KilnError as failure:
            raise self._lost(failure, f"On a request to {client.model}") from None

    def _ask(self, client: Client, request: Request, number: int) -> None:
        ours = not self.plan.requests
        options: Request = {"max_tokens": self.plan.max_tokens if ours else _LONGEST_ANSWER}
        options |= {key: value for key, value in request.items() if key not in _OURS_TO_SET}
        try:
            answer = client.chat(
                request["messages"],
                cancel=self.cancel,
                timeout=self.plan.silence_seconds,
                **options,
            )
        except Cancelled:
            raise
        except RequestFailed as failure:
            self._check_member(client.model)
            # An embedding server or a router turns a chat away, and is none the worse for it.
            unsuited = ours and (failure.status < 500 or failure.status == 501)
            raise _Ended("not-tested" if unsuited else "failed", failure.findings) from None
        except KilnError as failure:
            self._check_member(client.model)
            raise self._lost(failure, f"On request {number}") from None
        self.answers.append(answer)
        if flaw := garbage_in(answer.text, english_prose=ours):
            message = f"The answer to request {number} {flaw}."
            fix = "Try this profile on another build. If that is sound, suspect this one's kernels."
            raise _Ended("garbage", [error("output-garbage", message, fix, answer.text[:200])])

    def _check_member(self, name: str | None) -> None:
        """A router outlives its members, and only answers for a dead one with an error."""
        if name and servers.wait_ended(self.server, _ROUTER_LAG_SECONDS).members[name].crashes:
            why = errors_in(diagnose.explain_file(self.server.log))
            raise _Ended("crash", [*why, error("member-crashed", f"Its member {name} crashed.")])

    def _lost(self, failure: KilnError, when: str) -> _Ended:
        if failure.finding.cause == "server-timeout":
            message = f"{when}, the server was silent for {self.plan.silence_seconds:g} s."
            return _Ended("hang", [error("server-hang", message, "See how far its log got.")])
        crash = failure_of(servers.wait_ended(self.server, _DYING_SECONDS))
        return _Ended("crash", (crash or failure).findings)

    def _judge(self) -> None:
        self.on_progress("Running your judge")
        told = {"URL": self.server.url, "BUILD": self.launch.build, "LOG": str(self.server.log)}
        told |= {
            "PORT": str(self.launch.port),
            "API_KEY": accepted_key(servers.settings_of(self.server)) or "",
        }
        env = {**os.environ, **{f"LLAMAKILN_{key}": value for key, value in told.items()}}
        outcome = run(self.plan.judge, timeout=self.plan.judge_seconds, env=env, cancel=self.cancel)
        last_words = last_lines(outcome.output)
        if outcome.timed_out:
            raise _Ended("hang", [error("server-hang", _JUDGE_HUNG, "", last_words)])
        if outcome.status is None:
            message = f"The judge {self.plan.judge[0]} cannot be started."
            raise BadInput("judge-failed", message, "Check its path and its mode.", last_words)
        if outcome.ok:
            return
        if crash := failure_of(servers.wait_ended(self.server, 1)):
            raise _Ended("crash", crash.findings)
        message = f"The judge {describe_exit(outcome.status)}."
        if outcome.status == _CANNOT_TELL:
            raise _Ended("not-tested", [warning("judge-failed", message, "", last_words)])
        raise _Ended("failed", [error("judge-failed", message, "", last_words)])


def _slot_context(client: Client) -> int:
    with contextlib.suppress(KilnError, LookupError, TypeError, ValueError):
        return int(client.get("/props")["default_generation_settings"]["n_ctx"])
    return 512
