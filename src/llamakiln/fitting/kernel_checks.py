"""Whether a tailored build has every kernel that a launch can reach."""

from llamakiln.cuda import kernels
from llamakiln.findings import Finding, Fix, KilnError, error, warning
from llamakiln.fitting.workload import gpus_seen
from llamakiln.llamacpp import options
from llamakiln.llamacpp.kernels import reach_of
from llamakiln.llamacpp.settings import Settings
from llamakiln.machine.model import Machine
from llamakiln.profiles.groups import Servable, profiles_in
from llamakiln.store import builds
from llamakiln.store.manifest import Build


def check_tailoring(name: str, servable: Servable, build: Build, machine: Machine) -> list[Finding]:
    left_out = build.manifest.kernels_left_out
    if not left_out:
        return []
    certain, possible, doubts = set[str](), set[str](), list[str]()
    for profile in profiles_in(name, servable).values():
        settings = profile.settings
        # With no layer on a card, long prompts are still sent to one.
        if settings.devices == ["none"] or not gpus_seen(settings, machine, build).gpus:
            continue
        try:
            reach = reach_of(settings)
        except KilnError as failure:
            possible.update(kernels.among(left_out, kernels.ANYTHING))
            doubts.append(failure.finding.message)
            continue
        certain.update(kernels.among(_in_use(left_out, settings), reach.certain))
        possible.update(kernels.among(_in_use(left_out, settings), reach.possible))
        doubts += reach.doubts
    fix, tailored = (
        _adding(name, servable, build),
        f"Build {build.name} was tailored to other models",
    )
    if certain:
        message = f"{tailored}, and lacks the kernels for {kernels.in_words(certain)}."
        return [error("kernel-not-built", message, fix)]
    if possible:
        message = f"{tailored}, and may lack a kernel that {name} needs."
        return [warning("kernel-not-built", message, fix, "\n".join(dict.fromkeys(doubts)))]
    return []


def _in_use(names: tuple[str, ...], settings: Settings) -> list[str]:
    without_attention = settings[options.FLASH_ATTENTION] == "off"
    return kernels.among(names, [kernels.ANY_MATRICES if without_attention else "*"])


def _adding(name: str, servable: Servable, build: Build) -> Fix:
    if not build.manifest.recipe:
        return Fix.by("build", "Make a build that has them.")
    usual = builds.current_name() if servable.build == builds.CURRENT else servable.build
    which = {} if build.name == usual else {"build": build.name}
    return Fix.by("add-kernels", "Compile what is missing.", name, **which)
