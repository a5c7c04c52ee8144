"""A profile's memory: estimated, and checked against real launches."""

from collections.abc import Mapping
from typing import Any

from llamakiln.findings import Fix, KilnError, note
from llamakiln.fitting import evidence
from llamakiln.fitting.evidence import Measurement
from llamakiln.fitting.workload import Workload, with_workers, workload_of
from llamakiln.machine.model import Machine
from llamakiln.models import reports
from llamakiln.models.estimate import Estimate
from llamakiln.models.fit import context_presets
from llamakiln.models.memory import estimate
from llamakiln.models.search import Search
from llamakiln.profiles.profile import Profile
from llamakiln.store.manifest import Build
from llamakiln.values import Value


class Preset(Value):
    context: int
    slot_context: int
    fits: bool
    """With the profile's other settings as they are."""
    fits_resplit: bool
    """With the layers divided otherwise between the same devices."""


def _workload(profile: Profile, machine: Machine, build: Build | None, probe: bool) -> Workload:
    machine = with_workers(machine, profile.settings, build) if probe else machine
    return evidence.corrected(workload_of(profile.settings, machine, build))


def estimate_profile(
    profile: Profile, machine: Machine, build: Build | None, *, probe: bool = True
) -> Estimate:
    """Without `probe` no program is run, once the build's flags have been read."""
    probe = probe and not machine.from_file
    workload = _workload(profile, machine, build, probe)
    likely = workload.as_the_server_fits()
    if not likely:
        return evidence.best_estimate(workload, probe=probe)
    outcome = workload.holding(likely.placed.load).estimate()
    remark = note(
        "left-to-llama-cpp",
        "llama.cpp will shrink the unset settings to fit. These are about what it will choose.",
        Fix.by("fit", "To know beforehand, have them chosen to fit.", prefer="balanced"),
        " ".join(one.sentence for one in likely.gave_up),
    )
    return outcome.replace(exact=False, remarks=(remark, *outcome.remarks))


def as_launched(profile: Profile, machine: Machine, build: Build | None) -> Workload:
    """With whatever llama.cpp is likely to choose for itself."""
    workload = _workload(profile, machine, build, probe=False)
    likely = workload.as_the_server_fits()
    return workload.holding(likely.placed.load) if likely else workload


def presets_for(profile: Profile, machine: Machine, build: Build | None) -> list[Preset]:
    workload = _workload(profile, machine, build, probe=False)
    presets, hardware = [], workload.hardware
    for context in context_presets(workload.load.shape):
        load = workload.load.having(context=context)
        outcome = estimate(load, hardware)
        may_help = len(hardware.devices) > 1 and not outcome.host.shortfall
        resplit = Search(load, hardware, frozenset({"tensor_split"}), depth=0)
        presets.append(
            Preset(
                context=context,
                slot_context=outcome.slot_context,
                fits=outcome.fits,
                fits_resplit=outcome.fits or (may_help and bool(resplit.whole())),
            )
        )
    return presets


def record_measured(
    profile: Profile,
    machine: Machine,
    build: Build | None,
    log_text: str,
    held: Mapping[str, int] | None = None,
    reported: Mapping[str, Any] | None = None,
) -> Measurement | None:
    """Keep what a ready server allocated. None where it did not say, or said something else.

    `machine` is as it was before the launch, `held` the process's bytes on each card by UUID,
    and `reported` the `memory` object from /models/sse.
    """
    uses = reports.from_event(reported or {}) or reports.from_log(log_text)
    try:
        return evidence.record(workload_of(profile.settings, machine, build), uses, held or {})
    except (KilnError, OSError):
        return None


def last_measured(profile: Profile, machine: Machine, build: Build | None) -> Measurement | None:
    """The launch with these very settings, or else this model's latest on this build."""
    workload = workload_of(profile.settings, machine, build)
    measurements = evidence.measurements_of(workload)
    return evidence.same_launch(workload, measurements) or next(iter(measurements), None)
