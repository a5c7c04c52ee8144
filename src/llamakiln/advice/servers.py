"""A failed server's log, joined with its build, its profile and this machine."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from llamakiln import diagnose
from llamakiln.advice.fixes import EditProfile, Rebuild, RollBack, with_fixes
from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.builder.tree import UNDEMANDING, Tree
from llamakiln.cuda.architectures import cmake_list
from llamakiln.cuda.loader import DRIVER_LIBRARY
from llamakiln.diagnose.explain import LACK_OF_MEMORY
from llamakiln.findings import CauseId, Finding, Fix, KilnError, Refused, errors_in, note
from llamakiln.fitting.choosing import Fitting, given_settings
from llamakiln.fitting.holders import machine_for
from llamakiln.fitting.memory import estimate_profile
from llamakiln.fitting.workload import gpus_seen, with_workers
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import files_of
from llamakiln.llamacpp.settings import Argument, arguments_in, as_written
from llamakiln.machine.detect import detect
from llamakiln.machine.model import Gpu, Machine
from llamakiln.machine.order import selected
from llamakiln.models.model import Model, read_model
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import list_profiles, load_profile
from llamakiln.server import servers
from llamakiln.server.endings import failure_of
from llamakiln.server.history import get_server, last_good_build
from llamakiln.server.kernel_checks import check_tailoring
from llamakiln.server.launch import free_port_from
from llamakiln.server.preparing import prepare_launch
from llamakiln.server.router import is_edited
from llamakiln.server.servers import is_swap
from llamakiln.server.supervisor.records import FAILED_RESTART_LOG, Server
from llamakiln.store import builds
from llamakiln.store.builds import get_build, readable_build
from llamakiln.store.choosing import why_unloadable
from llamakiln.store.manifest import PDL_PATCH, Build, Source
from llamakiln.store.model_support import can_load, knows_architecture
from llamakiln.store.verdicts import GpuVerdict, judge_build, missing_instructions
from llamakiln.toolbox.text import listed

_PDL_CHECK = "ggml_cuda_kernel_can_use_pdl"
_PDL_SWITCH = "GGML_CUDA_PDL"

_NOTHING_CARRIED: dict[str, Any] = {"patches": (), "options": {}, "programs": (), "tailoring": None}
"""To another source, where they may mean nothing."""

_SMALLEST_CONTEXT = 512
_CONTEXT_STEP = 256


@dataclass(frozen=True)
class Case:
    root: Finding
    name: str
    saved: Profile
    profile: Profile
    """The saved profile, with any edits that it was launched with."""
    build: Build | None
    machine: Machine

    def setting(self, text: str, caveat: str = "", **edits: Any) -> EditProfile:
        return EditProfile.of(text, self.name, self.saved, edits, caveat)

    def with_argument(self, text: str, new: Argument) -> EditProfile:
        """For an option that has no key of its own."""
        others = [one for one in arguments_in(self.saved.args) if one.option is not new.option]
        return self.setting(text, args=as_written([*others, new]))

    @property
    def gpus(self) -> list[Gpu]:
        return gpus_seen(self.profile.settings, self.machine, None).gpus

    def switch_to(self, title: str, build: str) -> Fix:
        current = builds.current_name()
        if self.profile.build == builds.CURRENT and current and current != build:
            return RollBack.of(title, current, build)
        return self.setting(title, build=build)

    def other_build(self, suits: Callable[[Build], object]) -> Iterator[Fix]:
        """The newest stored build that would do, for this profile alone."""
        for other in builds.list_builds()[0]:
            if other != self.build and suits(other):
                yield self.setting(f"Use build {other.name}", build=other.name)
                return

    def rebuild(self, title: str, *, latest: bool = False, **changes: Any) -> Iterator[Rebuild]:
        """The build again, with tools and architectures chosen anew for this machine."""
        failed = self.build.manifest.recipe if self.build else None
        machine = self.machine if self.machine.compilers or self.machine.from_file else detect()
        try:
            choices = Choices.like_build(self.build) if self.build and failed else Choices()
            if latest and choices.source:
                newest = choices.source.replace(ref=None) if choices.source.is_remote else None
                choices = choices.replace(source=newest)
            anew = dict.fromkeys(("toolkit", "host_compiler", "architectures", "cpu_flags"))
            choices = choices.replace(**anew, **changes)
            frugal = failed and failed.toolkit and failed.toolkit.missing
            proposal = plan(machine, choices, UNDEMANDING if frugal else Tree())
        except KilnError:
            return
        if proposal.ok and proposal.recipe:
            if failed and not latest:  # naming the very commit is no change of source
                failed = failed.replace(source=proposal.recipe.source)
            yield Rebuild.of(title, failed, proposal.recipe, Choices())


def _unserved(case: Case, build: Build | None) -> list[GpuVerdict]:
    used = {gpu.uuid for gpu in case.gpus}
    verdicts = judge_build(build, case.machine) if build else ()
    return [verdict for verdict in verdicts if verdict.uuid in used and not verdict.runs]


def _serves(case: Case, build: Build) -> bool:
    """Whether the build suits the cards, the CPU and the model, as far as can be told."""
    return (
        (build.has_cuda or not case.gpus)
        and not _unserved(case, build)
        and not missing_instructions(build, case.machine)
        and _knows_model(case, build) is not False
        and not _lacking_kernels(case, build)
    )


def _model(case: Case) -> Model | None:
    try:
        return read_model(files_of(case.profile.settings).model)
    except KilnError:
        return None


def _knows_model(case: Case, build: Build) -> bool | None:
    model = _model(case)
    return knows_architecture(build, model.architecture) if model else None


def _knows_the_name(case: Case) -> bool:
    return bool(case.build and _knows_model(case, case.build))


def gpu_code(case: Case) -> Iterator[Finding | Fix]:
    """Many different crashes come down to a build that has no code for one card."""
    root, unserved = case.root, _unserved(case, case.build)
    if not case.build or not unserved:
        if _PDL_CHECK in root.evidence and case.build and case.build.has_cuda and case.gpus:
            yield note("card-served", f"Build {case.build.name} has code for every card in use.")
        return
    first = unserved[0]
    yield root.replace(
        cause=first.cause or root.cause,
        message=f"Build {case.build.name} cannot run on {first.label}. {first.reason}",
        evidence=root.evidence if root.line else "",
        fix=first.fix,
    )
    for rebuild in case.rebuild(""):
        yield rebuild.replace(text=f"Rebuild for {cmake_list(rebuild.recipe.architectures)}")


def without_rebuilding(case: Case) -> Iterator[Fix]:
    failing = {verdict.uuid for verdict in _unserved(case, case.build)}
    if not failing:
        return
    yield from case.other_build(lambda other: _serves(case, other))
    if served := [gpu for gpu in case.gpus if gpu.uuid not in failing]:
        yield case.setting(
            f"Use only {listed(gpu.short_name for gpu in served)}",
            "The model must then fit without the other card.",
            gpus=[gpu.uuid for gpu in served],
            tensor_split=(),
        )


def pdl(case: Case) -> Iterator[Fix]:
    if _PDL_CHECK not in case.root.evidence or not case.build:
        return
    only_moves = "This only moves the crash while the build has no code for the card."
    caveat = only_moves if _unserved(case, case.build) else ""
    manifest = case.build.manifest
    has_switch = manifest.runtime_switches is None or _PDL_SWITCH in manifest.runtime_switches
    if has_switch and case.profile.env.get(_PDL_SWITCH) != "0":
        yield case.setting("Disable PDL", caveat, **{f"env.{_PDL_SWITCH}": "0"})
    elif manifest.recipe and PDL_PATCH not in manifest.recipe.patches:
        patches = (*manifest.recipe.patches, PDL_PATCH)
        yield from case.rebuild("Rebuild with PDL disabled", patches=patches)


def more_kernels(case: Case) -> Iterator[Finding | Fix]:
    """Where the profile is not seen to lack any, adding what it lacks would change nothing."""
    yield case.root.replace(fix="")
    foreseen = _lacking_kernels(case, case.build) if case.build else []
    yield from (finding.fix for finding in foreseen)
    yield from case.other_build(
        lambda one: _serves(case, one) and (foreseen or not one.manifest.kernels_left_out)
    )
    yield from case.rebuild("Build every kernel", tailoring=None)


def _lacking_kernels(case: Case, build: Build) -> list[Finding]:
    return check_tailoring(case.name, case.profile, build, case.machine)


def last_good(case: Case) -> Iterator[Fix]:
    earlier = last_good_build(case.name, other_than=case.build.name if case.build else None)
    if earlier:
        yield case.switch_to(f"Go back to build {earlier}, on which it last worked", earlier)


def newer_build(case: Case) -> Iterator[Fix]:
    # A build that knows the architecture's name may still be as old as this one.
    if case.root.cause == "model-arch-unknown" and not _knows_the_name(case):
        yield from case.other_build(
            lambda other: _knows_model(case, other) and _serves(case, other)
        )
    yield from case.rebuild("Build the latest llama.cpp", latest=True)


def other_quants(case: Case) -> Iterator[Finding | Fix]:
    """No newer llama.cpp helps a fork's quant."""
    model = _model(case)
    why = why_unloadable(model, case.build) if case.build and model else None
    if not (model and model.fork and why):
        yield from last_good(case)
        yield from newer_build(case)
        return
    stored = list(case.other_build(lambda one: can_load(one, model) and _serves(case, one)))
    source = Source(location=model.fork.url)
    anew = case.rebuild(f"Build {model.fork.name}", latest=True, source=source, **_NOTHING_CARRIED)
    fixes: list[Fix] = stored or list(anew)
    yield why.replace(evidence=case.root.evidence, fix="" if fixes else why.about(case.name).fix)
    yield from fixes


def other_layout(case: Case) -> Iterator[Fix]:
    """A damaged file is as bad on every build, but a whole one may suit another."""
    if case.root.fix.action == "upgrade":
        yield from last_good(case)
        yield from newer_build(case)


def by_layer(case: Case) -> Iterator[Fix]:
    mode = case.profile.settings.split_mode
    if mode in ("row", "tensor", "graph") and not _unserved(case, case.build):
        layer = Argument.of(options.SPLIT_MODE, "layer")
        yield case.with_argument(f"Split by layer instead of by {mode}", layer)


def with_jinja(case: Case) -> Iterator[Fix]:
    if options.JINJA.flag in case.root.evidence and not case.profile.settings[options.JINJA]:
        yield case.with_argument("Use the model's own template", Argument.of(options.JINJA))


def instructions(case: Case) -> Iterator[Finding | Fix]:
    if case.build and (lacking := missing_instructions(case.build, case.machine)):
        message = f"Build {case.build.name} needs {listed(lacking)}, which this CPU lacks."
        yield case.root.replace(message=message, fix="")
    yield from case.rebuild("Rebuild for this CPU")


def library(case: Case) -> Iterator[Finding | Fix]:
    name = case.root.subject
    if name == DRIVER_LIBRARY:
        fix = "It comes with the NVIDIA driver: install that, or start the container with --gpus."
        yield case.root.replace(fix=fix)
        return
    machine = case.machine if case.machine.toolkits or case.machine.from_file else detect()
    for toolkit in machine.toolkits:
        folders = (folder for folder in toolkit.library_dirs if folder.name != "stubs")
        if name and (home := next((one for one in folders if (one / name).exists()), None)):
            path = ":".join(filter(None, [str(home), case.profile.env.get("LD_LIBRARY_PATH")]))
            yield case.setting(f"Take {name} from {toolkit.label}", **{"env.LD_LIBRARY_PATH": path})
            break
    yield from case.rebuild("Rebuild with what is installed now")


def _largest_context(case: Case, ceiling: int | None) -> int | None:
    """The most that fits when nothing else is changed. Halving finds it: memory only grows."""
    if ceiling is None:
        return None

    def fits(steps: int) -> bool:
        profile = case.profile.changed(context=steps * _CONTEXT_STEP)
        return estimate_profile(profile, case.machine, case.build, probe=False).fits

    low, high = _SMALLEST_CONTEXT // _CONTEXT_STEP, ceiling // _CONTEXT_STEP
    if high < low or not fits(low):
        return None
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low * _CONTEXT_STEP


def less_memory(case: Case) -> Iterator[Finding | Fix]:
    estimate = estimate_profile(case.profile, case.machine, case.build, probe=False)
    if estimate.fits:
        message = "By our estimate it fits now, so something else may have held the memory."
        yield note("memory-free-now", message)
        if (half := estimate.context // 2) >= _SMALLEST_CONTEXT:
            yield case.setting(f"Halve the context, to {half:,}", context=half)
        return
    if case.root.line:
        yield estimate.findings[0].replace(severity="note", fix="")
    usable = min(estimate.context, estimate.slot_context * estimate.parallel)
    if context := _largest_context(case, usable):
        why = "all that the model can use" if context == usable else "the most that fits"
        yield case.setting(f"Use a context of {context:,}, {why}", context=context)
    fit = Fitting(case.profile, case.machine, case.build).fit()
    if fit.estimate.fits and fit.profile != case.profile:
        title = f"Let the fit choose the rest, for a context of {fit.estimate.context:,}"
        yield case.setting(title, " ".join(fit.gave_up), **case.profile.edits_to(fit.profile))


def more_context(case: Case) -> Iterator[Fix]:
    now = estimate_profile(case.profile, case.machine, case.build, probe=False)
    context = _largest_context(case, now.context * 2)
    if context and context > now.context:
        yield case.setting(f"Use a context of {context:,}, which fits", context=context)
    if now.parallel > 1 and not now.unified:
        yield case.setting(f"Give one slot all {now.context:,} tokens", parallel=1)


def other_port(case: Case) -> Iterator[Fix]:
    ours = case.profile.settings
    taken = {other.settings.port for other in list_profiles()[0].values()}
    if number := free_port_from(ours.host, ours.port + 1, taken):
        yield case.setting(f"Use port {number}, which is free", port=number)


def without_flag(case: Case) -> Iterator[Fix]:
    named = re.findall(r"(?<![\w-])--?[A-Za-z][\w.-]*\w", case.root.subject or case.root.message)
    arguments = arguments_in(case.saved.args)
    for argument in arguments:
        if argument.flag in named:
            args = as_written(other for other in arguments if other.flag != argument.flag)
            yield case.setting(f"Remove {argument}", args=args)
            return


def cache_types(case: Case) -> Iterator[Fix]:
    blames_attention = "flash" in (case.root.evidence or case.root.message).lower()
    if blames_attention and case.profile.value("flash_attention") != "on":
        yield case.setting("Turn flash attention on", flash_attention="on")
    if "cache_type" in given_settings(case.profile):
        caveat = "The context then takes more memory."
        yield case.setting("Use an f16 cache", caveat, cache_type_k=None, cache_type_v=None)


def no_draft(case: Case) -> Iterator[Fix]:
    kept = (one for one in arguments_in(case.saved.args) if not options.is_for_a_draft(one.flag))
    without = case.saved.changed(args=as_written(kept)).changed(draft_model=None, draft_hf=None)
    if edits := case.saved.edits_to(without):
        yield case.setting("Launch without the draft model", **edits)


def no_projector(case: Case) -> Iterator[Fix]:
    if case.profile.value("mmproj"):
        yield case.setting("Launch without the projector", "It then reads text only.", mmproj=None)


def missing_gpus(case: Case) -> Iterator[Finding | Fix]:
    machine, root = case.machine, case.root
    if faults := errors_in(machine.problems):
        yield root.replace(cause=faults[0].cause, fix=f"{faults[0].message} {faults[0].fix}")
    elif not machine.gpus:
        yield root.replace(fix="llamakiln sees no NVIDIA card here either. Is the driver loaded?")
    elif not all(selected(uuid, machine.gpus) for uuid in case.profile.settings.gpus):
        yield root.replace(fix="The profile names a card that is not in this machine.")
        yield case.setting("Use the cards that are here", gpus=(), tensor_split=())
    elif case.build and not case.build.has_cuda:
        yield root.replace(fix=f"Build {case.build.name} has no CUDA code.")
        yield from case.other_build(lambda other: other.has_cuda)
        yield from case.rebuild("Build with CUDA", cpu=False)
    elif not case.gpus:
        yield root.replace(fix="CUDA_VISIBLE_DEVICES hides every card. Unset it.")


Adviser = Callable[[Case], Iterable[Finding | Fix]]
"""Gives fixes, best first. An error replaces the log's own finding; a note is added."""

_CRASH = (gpu_code, pdl, by_layer, last_good, without_rebuilding)
_ADVISERS: dict[CauseId, tuple[Adviser, ...]] = {
    "no-kernel-image": _CRASH,
    "ptx-too-new": _CRASH,
    "driver-too-old": _CRASH,
    "gpu-kernel-fault": _CRASH,
    "unknown": _CRASH,
    "server-failed": _CRASH,
    "assertion-failed": _CRASH,
    "kernel-not-built": (more_kernels,),
    "split-mode-unsupported": (by_layer, last_good),
    "gpu-hang": (by_layer, last_good),
    "chat-template-failed": (with_jinja, last_good),
    "model-file-bad": (other_layout,),
    "library-missing": (library, last_good),
    "cpu-illegal-instruction": (instructions, last_good),
    "model-arch-unknown": (newer_build, last_good),
    "model-quant-unknown": (other_quants,),
    "no-gpu-visible": (missing_gpus,),
    "gpu-out-of-memory": (less_memory,),
    "host-out-of-memory": (less_memory,),
    "context-exceeded": (more_context,),
    "port-in-use": (other_port,),
    "flag-invalid": (without_flag, last_good),
    "kv-type-unsupported": (cache_types,),
    "draft-model-failed": (no_draft, last_good),
    "mmproj-mismatch": (no_projector, last_good),
}


def why_it_failed(server: Server) -> KilnError | None:
    """With advice. None for a server that has not failed."""
    failure = failure_of(servers.refresh(server))
    return failure and advise_server(server.profile, None, failure)


def latest_failure(name: str, machine: Machine | None = None) -> KilnError | None:
    """With advice, why the profile's server crashed, or else the errors that it has survived."""
    server = get_server(name)
    failure = server and (failure_of(server) or _failed_restart(server) or _survived(server))
    return advise_server(name, machine, failure) if failure else None


def advise_server(
    name: str,
    machine: Machine | None,
    failure: KilnError,
    *,
    profile: Profile | None = None,
    build: Build | None = None,
) -> KilnError:
    """A failure of this profile, with specific fixes where there are any.

    `profile` and `build` are for a launch that did not use the saved ones.
    """
    if not isinstance(failure, Refused) or failure.profile:
        return failure
    try:
        saved = load_profile(name)
    except KilnError:
        return failure
    server = get_server(name)
    its_own = server if server and failure.log in (server.log, server.failure_log) else None
    named = build is not None
    build = build or readable_build(its_own.build if its_own else (profile or saved).build)
    launched = profile or saved
    machine = with_workers(machine or machine_for(name), launched.settings, build)
    case = Case(failure.finding, name, saved, launched, build, machine)
    if its_own and not (profile or named) and _has_moved_on(case, its_own):
        moved = note(
            "profile-changed", f"{name} is no longer set up like this run. Launch it again."
        )
        return with_fixes(failure, (*failure.findings, moved), (), name)
    return _advised(case, failure)


def _failed_restart(server: Server) -> KilnError | None:
    """The server that runs is the earlier one, brought back."""
    log = server.folder / FAILED_RESTART_LOG
    findings = diagnose.explain_file(log) if log.exists() and is_edited(server) else ()
    return Refused.of(findings, log) if errors_in(findings) else None


def _survived(server: Server) -> KilnError | None:
    findings = diagnose.explain_file(server.log) if server.log.exists() else ()
    return Refused.of(findings, server.log) if errors_in(findings) else None


def _has_moved_on(case: Case, server: Server) -> bool:
    """Whether the profile now gives another command than the one that failed."""
    try:
        now = prepare_launch(case.name, case.saved, get_build(case.saved.build))
    except KilnError:
        return False
    then = servers.launch_of(server)
    # Otherwise it is partly the shell's own.
    inherited = {} if "LD_LIBRARY_PATH" in case.saved.env else {"LD_LIBRARY_PATH": ""}
    return (now.build, now.argv, now.env | inherited) != (
        then.build,
        then.argv,
        then.env | inherited,
    )


def _advised(case: Case, failure: KilnError) -> Refused:
    root, *rest = failure.findings
    fixes: list[Fix] = []
    advisers = _ADVISERS.get(root.cause, ())
    if is_swap(root.fix):  # smaller settings would stay with it long after the others have gone
        fixes, advisers = [root.fix], () if root.cause in LACK_OF_MEMORY else advisers
    for adviser in advisers:
        # Advice is a bonus: a model that has since gone must not hide the failure itself.
        with contextlib.suppress(KilnError, OSError):
            for advice in adviser(case):
                if not isinstance(advice, Finding):
                    fixes.append(advice)
                elif advice.severity == "error":
                    root = advice
                else:
                    rest.insert(0, advice)
    distinct = {tuple(fix.changes) or fix.text: fix for fix in reversed(fixes)}
    fixes = [fix for fix in fixes if fix in distinct.values()]
    if fixes:
        rest = [finding for finding in rest if finding.cause != "last-good-build"]
        root = root.replace(fix="") if root is case.root and root.line else root
    return with_fixes(failure, (root, *rest), fixes, case.name)
