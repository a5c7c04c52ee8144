"""Checking a build, from its checksums to real answers, up to the first check that fails."""

import re
import signal
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, InstanceOf

from llamakiln import diagnose
from llamakiln.advice.servers import advise_server
from llamakiln.builder.runtimes import runtimes_with
from llamakiln.cuda import elf, loader
from llamakiln.cuda.binaries import head_of, is_nvidia_library, read_binary
from llamakiln.findings import BadInput, Finding, Fix, KilnError, Refused, error, errors_in, warning
from llamakiln.fitting.workload import gpus_used
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import downloaded_model
from llamakiln.llamacpp.help import check_flags
from llamakiln.llamacpp.options import Option
from llamakiln.llamacpp.settings import Settings
from llamakiln.machine.model import Machine
from llamakiln.machine.order import whatever_the_order
from llamakiln.models.model import read_model
from llamakiln.profiles.profile import Profile
from llamakiln.store import results
from llamakiln.store.abilities import flags_of, gives_help
from llamakiln.store.builds import claimed
from llamakiln.store.choosing import why_unloadable
from llamakiln.store.evidence import alterations
from llamakiln.store.inspection import inspect_build
from llamakiln.store.manifest import Build
from llamakiln.store.model_support import can_load, knows_architecture
from llamakiln.store.results import Boundary, Failure, MachineResult, Pass, Status, Step
from llamakiln.store.verdicts import GpuVerdict, missing_instructions
from llamakiln.toolbox.processes import Outcome, raise_if_cancelled, run
from llamakiln.toolbox.text import counted, describe_exit, last_lines, listed
from llamakiln.values import Value
from llamakiln.verify.requests import TrialPlan
from llamakiln.verify.trial import Trial, run_trial

_START_SECONDS = 120
_LISTED_GPU = re.compile(r"^\s+CUDA\d+: (.*?)(?: \(\d+ MiB.*)?$", re.MULTILINE)
_REBUILD_FOR_HERE = Fix.by(
    "write-machine-file", "Or write this machine's file, and build for that elsewhere."
).after(Fix.by("build", "Build it on this machine."))

CHECKS: tuple[tuple[str, Boundary, str], ...] = (
    ("checksums", "store", "Checksums match"),
    ("libraries", "host", "Libraries resolve"),
    ("cpu", "host", "The CPU has the instructions"),
    ("starts", "host", f"{options.HELP.flag} starts"),
    ("devices", "device", "It sees the cards"),
    ("kernels", "device", "Each card has code"),
    ("architecture", "model", "It knows the model"),
    ("loads", "model", "The model loads"),
    ("requests", "model", "Answers are sane"),
)
_BOUNDARIES: dict[Boundary, str] = {
    "store": "its files are not the ones that were built",
    "host": "its host code does not start on this machine",
    "device": "it starts, but cannot use the cards",
    "model": "it starts, but does not serve this model",
}


class Result(NamedTuple):
    status: Literal["passed", "failed", "not-tested"]
    detail: str
    findings: tuple[Finding, ...] = ()


def failed(findings: Iterable[Finding]) -> Result:
    findings = tuple(findings)
    return Result("failed", findings[0].message, findings)


@dataclass
class BuildChecks:
    build: Build
    machine: Machine
    settings: Settings
    """Which cards need code: the profile's, or else all that are visible."""
    cancel: threading.Event | None = None

    @cached_property
    def _help(self) -> Outcome:
        return self._run(options.HELP)

    @property
    def _foreign(self) -> bool:
        cpu = self.build.manifest.cpu
        return cpu is not None and cpu.arch != self.machine.system.arch

    def _run(self, question: Option[bool]) -> Outcome:
        env = self.build.environment()
        return run(
            [self.build.server, question.flag], timeout=_START_SECONDS, env=env, cancel=self.cancel
        )

    def checksums(self) -> Result:
        manifest, name = self.build.manifest, self.build.name
        if not manifest.files:
            return Result("not-tested", "its manifest lists no files")
        altered = alterations(self.build)
        if not altered:
            return Result("passed", counted(len(manifest.files), "file"))
        fix = "Build or import it again."
        if manifest.referenced_server:
            fix = f"Its package has changed. Remove {name}, then adopt {self.build.server} again."
        message = f"{name} is no longer what its manifest says."
        return failed([error("build-altered", message, fix, "\n".join(altered))])

    def libraries(self) -> Result:
        server = self.build.binary
        if self._foreign or not head_of(server).startswith(elf.MAGIC):
            return Result("not-tested", "it is not a binary for this kind of CPU")
        folders = loader.split_path(self.build.environment()["LD_LIBRARY_PATH"])
        linked = loader.load([read_binary(server.resolve())], folders)
        # The real loader has the last word: it may know folders that we do not.
        missing = dict(linked.missing) if linked.missing and not gives_help(self._help) else {}
        if gpus_used(self.settings, self.machine, None):
            # Without its libraries, a CUDA plug-in is skipped in silence.
            with_plug_ins = loader.load_program(server, folders).missing
            missing |= {
                name: asker
                for name, asker in with_plug_ins.items()
                if "ggml-cuda" in asker.name and name not in linked.missing
            }
        if missing:
            return failed(
                _missing_library(name, asker.name, self.build) for name, asker in missing.items()
            )
        return Result("passed", f"{len(linked.binaries) - 1} found")

    def cpu(self) -> Result:
        cpu, arch = self.build.manifest.cpu, self.machine.system.arch
        if cpu and self._foreign:
            message = f"It was built for {cpu.arch}, and this machine is {arch}."
            return failed([error("cpu-wrong-architecture", message, "Build it on this machine.")])
        lacking = missing_instructions(self.build, self.machine)
        if cpu is None or lacking is None:
            return Result("not-tested", "its needs are unknown")
        if lacking:
            message = f"It needs {listed(lacking)}, which this CPU lacks."
            evidence = "It was built with GGML_NATIVE on another CPU." if cpu.native else ""
            return failed([error("cpu-illegal-instruction", message, _REBUILD_FOR_HERE, evidence)])
        return Result("passed", " ".join(cpu.flags or ()) or f"any {arch} will do")

    def starts(self) -> Result:
        if not gives_help(self._help):
            return failed(_why(options.HELP.flag, self._help))
        unread = check_flags((), flags_of(self.build), self.build.name)
        return Result("passed", "but its flags cannot be read" if unread else "", tuple(unread))

    def devices(self) -> Result:
        if not self.build.has_cuda:
            return Result("not-tested", "it is a CPU build")
        expected = self.machine.visible_gpus
        if not expected:
            broken = errors_in(self.machine.problems)
            of_driver = [one for one in broken if one.cause.startswith(("driver-", "gpu-"))]
            return failed(of_driver) if of_driver else Result("not-tested", "there is no card here")
        outcome = self._run(options.LIST_DEVICES)
        if re.search(f"(invalid|unknown) argument: {options.LIST_DEVICES.flag}", outcome.output):
            return Result("not-tested", "this build cannot list its devices")
        if not outcome.ok:
            return failed(_why(options.LIST_DEVICES.flag, outcome))
        seen = _LISTED_GPU.findall(outcome.stdout)
        if len(seen) >= len(expected):
            return Result("passed", ", ".join(seen))
        message = f"It sees {len(seen)} of this machine's {counted(len(expected), 'card')}."
        fix = "Compare with nvidia-smi, and check CUDA_VISIBLE_DEVICES."
        unseen = error("no-gpu-visible", message, fix, last_lines(outcome.output))
        return failed([*errors_in(diagnose.explain_text(outcome.output)), unseen])

    def kernels(self) -> Result:
        if not self.build.has_cuda:
            return Result("not-tested", "it is a CPU build")
        every = {one.uuid: one for one in inspect_build(self.build, self.machine).gpus}

        def verdicts_on(machine: Machine) -> list[GpuVerdict | None]:
            return [every.get(gpu.uuid) for gpu in gpus_used(self.settings, machine, None)]

        def findings_on(machine: Machine) -> list[Finding]:
            return [one.finding for one in verdicts_on(machine) if one and one.finding]

        verdicts, findings = (
            verdicts_on(self.machine),
            whatever_the_order(self.machine, findings_on),
        )
        if errors_in(findings):
            return failed(errors_in(findings))
        if not verdicts:
            return Result("not-tested", "there is no card here")
        if None in verdicts:
            return Result("not-tested", "a capability is unknown")
        if not all(one and one.runs for one in verdicts):
            return Result("not-tested", "it depends on how CUDA numbers the cards", tuple(findings))
        in_order = sorted(filter(None, verdicts), key=lambda one: one.index)
        detail = ", ".join(f"GPU {one.index} {one.headline}" for one in in_order)
        return Result("passed", detail, tuple(findings))


def _missing_library(name: str, asker: str, build: Build) -> Finding:
    fix: Fix | str = "Install the package that provides it."
    if name == loader.DRIVER_LIBRARY:
        fix = "It comes with the NVIDIA driver. Install that, or use a build for the CPU."
    elif runtimes := runtimes_with(name, build):
        fetch = Fix.by("fetch-runtime", runtimes[0].offer, build.name)
        fix = Fix(text="Or put its runtime and cuBLAS on LD_LIBRARY_PATH.").after(fetch)
    elif is_nvidia_library(name):
        fix = "Install that CUDA version's runtime and cuBLAS, or put them on LD_LIBRARY_PATH."
    return error("library-missing", f"{asker} needs {name}, which is not on this machine.", fix)


def _why(flag: str, outcome: Outcome) -> list[Finding]:
    if outcome.status == -signal.SIGILL:
        message = f"llama-server {flag} ran into an instruction that this CPU lacks."
        return [error("cpu-illegal-instruction", message, _REBUILD_FOR_HERE)]
    if known := errors_in(diagnose.explain_text(outcome.output)):
        return [finding.replace(line=None) for finding in known]
    ending = "did not finish" if outcome.status is None else describe_exit(outcome.status)
    message = f"llama-server {flag} {ending}."
    return [error("server-failed", message, "Build it again here.", last_lines(outcome.output))]


_NO_MODEL = Result("not-tested", "no model was given")


class Verification(Value):
    build: str
    profile: str | None
    ok: bool
    """No check failed. Some may not have been made."""
    boundary: Boundary | None
    status: Status
    steps: tuple[Step, ...]
    findings: tuple[Finding, ...]
    log: Path | None
    failure: InstanceOf[KilnError] | None = Field(default=None, exclude=True)
    """With the fixes on offer, where a check failed."""

    @property
    def summary(self) -> tuple[str, str]:
        """A mark and a sentence."""
        if self.boundary:
            where = _BOUNDARIES[self.boundary]
            return "error", f"{self.build} fails at the {self.boundary} boundary: {where}."
        if self.steps[-1].status == "passed":
            return "ok", f"{self.build} served real requests on this machine."
        return "note", f"Nothing failed, but {self.build} answered no request this time."


def profile_for_model(model: Path) -> Profile:
    """Enough to try a model that has no profile yet."""
    return Profile(model=str(model), context=2048)


def verify(
    build: Build,
    machine: Machine,
    name: str | None = None,
    profile: Profile | None = None,
    *,
    on_step: Callable[[Step], object] = lambda _: None,
    cancel: threading.Event | None = None,
) -> Verification:
    """Make each check on this machine, and keep the result. The last ones need a profile."""
    if machine.from_file:
        message = "A build can be verified only on the machine itself, not from its machine file."
        raise BadInput("machine-on-paper", message, "Export it, and import it over there.")
    of_build = BuildChecks(build, machine, profile.settings if profile else Settings(()), cancel)
    of_model = _ModelChecks(build, machine, name or "verify", profile, cancel)
    of_model.check_model_exists()
    steps: list[Step] = []
    failure: Step | None = None
    with claimed(build, "verify"):
        for check, boundary, title in CHECKS:
            raise_if_cancelled(cancel)
            make_check = getattr(of_model if boundary == "model" else of_build, check)
            result = Result("not-tested", "not reached") if failure else make_check()
            steps.append(Step(name=check, title=title, boundary=boundary, **result._asdict()))
            failure = failure or (steps[-1] if result.status == "failed" else None)
            on_step(steps[-1])
    status, remarks = _keep(build, machine, name, steps, of_model.tried)
    findings = (*(finding for step in steps for finding in step.findings), *remarks)
    advised: KilnError | None = Refused.of(findings, of_model.log) if failure else None
    if advised and name:
        advised = advise_server(name, None, advised, profile=profile, build=build)
    return Verification(
        build=build.name,
        profile=name,
        ok=failure is None,
        boundary=failure.boundary if failure else None,
        status=status,
        steps=tuple(steps),
        findings=findings,
        log=of_model.log,
        failure=advised,
    )


def _keep(
    build: Build, machine: Machine, profile: str | None, steps: list[Step], trial: Trial | None
) -> tuple[Status, list[Finding]]:
    """Tested takes real answers. A model that will not load says nothing about the machine."""
    failure = next((step for step in steps if step.status == "failed"), None)
    status: Status = "tested" if steps[-1].status == "passed" else "planned"
    if failure and failure.boundary != "model":
        status = "excluded"
    result = results.new_result(machine, status, failure.detail if failure else "")
    result = result.replace(profile=profile, steps=steps)
    shown = trial.evidence("verify", TrialPlan()) if trial else None
    if isinstance(shown, Failure):
        shown = shown.replace(profile=profile)
    elif shown:
        shown = Pass(profile, "verify")  # the user asked, so it clears however late a failure

    def merge(earlier: MachineResult) -> MachineResult:
        if shown:
            return result.with_failures(*earlier.failures_after(shown))
        # Fewer checks do not undo what real requests showed.
        if status == "planned" and earlier.driver == result.driver:
            if earlier.steps and earlier.steps[-1].status != "not-tested":
                return earlier
            if earlier.status == "tested":
                return result.replace(status="tested", note=result.note or earlier.note)
        return result.with_failures(*earlier.failures)

    try:
        kept = results.update_result(build, result, merge)
    except (KilnError, OSError) as reason:
        return status, [
            warning("result-not-kept", "This result could not be kept.", "", str(reason))
        ]
    return kept.status, [] if failure else results.failures_here(build, machine)


@dataclass
class _ModelChecks:
    build: Build
    machine: Machine
    name: str
    profile: Profile | None
    cancel: threading.Event | None
    tried: Trial | None = None

    @property
    def log(self) -> Path | None:
        return self.tried.log if self.tried else None

    @cached_property
    def _model(self) -> Path | None:
        return downloaded_model(self.profile.settings) if self.profile else None

    @property
    def _trial(self) -> Trial | None:
        if self.profile and not self.tried:
            subject = (self.name, self.profile, self.build)
            self.tried = run_trial(*subject, cancel=self.cancel, keep=False)
        return self.tried

    def check_model_exists(self) -> None:
        if self._model and not self._model.exists():
            message = f"There is no model at {self._model}."
            raise BadInput("model-file-missing", message, "Correct the path.")

    def architecture(self) -> Result:
        if not self._model:
            return Result("not-tested", "its file is not here yet") if self.profile else _NO_MODEL
        try:
            model = read_model(self._model)
        except KilnError:
            return Result("not-tested", "the model is unreadable")
        if not can_load(self.build, model) and (why := why_unloadable(model, self.build)):
            return failed([why.about(self.name)])
        if knows_architecture(self.build, model.architecture) is None:
            return Result("not-tested", "its list cannot be read")
        return Result("passed", model.architecture)

    def loads(self) -> Result:
        trial = self._trial
        if trial and trial.loaded:
            return Result("passed", f"in {trial.load_seconds:.1f} s")
        return _short_of_passing(trial) if trial else _NO_MODEL

    def requests(self) -> Result:
        trial = self._trial
        if not trial or not trial.loaded:
            return Result("not-tested", "not reached") if trial else _NO_MODEL
        if trial.verdict != "passed":
            return _short_of_passing(trial)
        rate = f", {trial.generation_tps:.1f} tok/s" if trial.generation_tps else ""
        return Result("passed", counted(len(trial.answers), "request") + rate)


def _short_of_passing(trial: Trial) -> Result:
    if trial.is_bad:
        return failed(trial.findings)
    reasons = tuple(finding.as_warning() for finding in trial.findings[:1])
    return Result("not-tested", reasons[0].message, reasons)
