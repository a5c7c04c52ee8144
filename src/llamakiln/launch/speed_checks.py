"""Whether a profile leaves much faster settings unused."""

import contextlib

from llamakiln.findings import Finding, Fix, KilnError, warning
from llamakiln.fitting.choosing import Fitting, given_settings
from llamakiln.fitting.memory import as_launched
from llamakiln.fitting.speed import why_no_forecast
from llamakiln.fitting.workload import Workload
from llamakiln.machine.model import Machine
from llamakiln.models.division import turn_seconds
from llamakiln.models.fit import working_depth
from llamakiln.models.search import Placed
from llamakiln.profiles.profile import Profile
from llamakiln.store.manifest import Build

_MUCH_FASTER = 1.25
"""Below this, the forecast's own error could be all of the gain."""
_NOTICEABLE = 1.1


def check_speed(
    name: str, profile: Profile, machine: Machine, build: Build | None
) -> list[Finding]:
    """At the same context, with the same cache, and on the cards that are pinned."""
    with contextlib.suppress(KilnError):  # the check of its memory says why
        now = as_launched(profile, machine, build)
        on_the_cpu = profile.settings.keeps_to_cpu or not now.hardware.devices
        on_purpose = on_the_cpu and profile.pin_gpus
        if not on_purpose and now.estimate().fits and not why_no_forecast(now):
            return _faster(name, profile, machine, now)
    return []


def _faster(name: str, profile: Profile, machine: Machine, now: Workload) -> list[Finding]:
    context, has_cache_type = now.load.setup.context, "cache_type" in given_settings(profile)
    alike = profile.changed(context=context)
    if not has_cache_type:
        alike = alike.changed(cache_type_k="f16", cache_type_v="f16")
    fit = Fitting(alike, machine, now.build, probe=False).fit()
    if not fit.estimate.fits:
        return []
    depth = working_depth(now.load)
    old, new = (
        Placed(one.load, one.hardware).for_a_token(depth)
        for one in (now, as_launched(fit.profile, machine, now.build))
    )
    if turn_seconds(old) < _MUCH_FASTER * turn_seconds(new):
        return []
    gains = {"generate": old.generation / new.generation, "read prompts": old.prompt / new.prompt}
    said = [
        f"{what} {gain:.{gain < 10:d}f} times as fast"
        for what, gain in gains.items()
        if not 1 / _NOTICEABLE < gain < _NOTICEABLE
    ]
    cache = {"keep": "cache_type"} if has_cache_type else {"cache_type": "f16"}
    # A context that llama.cpp had to shrink is not worth keeping.
    length = {"context": context} if profile.value("context") else {"prefer": "balanced"}
    return [
        warning(
            "faster-settings",
            f"At this context, other settings are forecast to {' and '.join(said)}.",
            Fix.by("fit", "Have them chosen.", name, refit="", **length, **cache, save=""),
        )
    ]
