"""Whether a tailored build has every kernel that a launch can reach."""

from llamakiln.cuda import VISIBLE_DEVICES, kernels
from llamakiln.findings import Finding, Fix, KilnError, error, warning
from llamakiln.llamacpp import options
from llamakiln.llamacpp.kernels import Reach, reach_of
from llamakiln.llamacpp.settings import Settings
from llamakiln.machine.model import Machine
from llamakiln.profiles.groups import Servable, profiles_in
from llamakiln.profiles.saved import group_names, profile_names
from llamakiln.store import builds
from llamakiln.store.manifest import Build

_WITH_DEVICES_OF_THEIR_OWN = (
    *(options.DRAFT_MODEL, options.DRAFT_REPOSITORY, options.PROJECTOR, options.PROJECTOR_URL),
    options.REPOSITORY,
)


def check_tailoring(
    name: str, servable: Servable, build: Build, machine: Machine | None = None
) -> list[Finding]:
    """Without a machine, it is taken to have a card."""
    left_out = build.manifest.kernels_left_out
    if not left_out or (machine and not machine.gpus):
        return []
    certain, possible, doubts = set[str](), set[str](), list[str]()
    for profile in profiles_in(name, servable).values():
        if reach := _reach_on_cards(profile.settings):
            without_attention = profile.settings[options.FLASH_ATTENTION] == "off"
            at_risk = kernels.among(left_out, [kernels.ANY_MATRICES if without_attention else "*"])
            certain.update(kernels.among(at_risk, reach.certain))
            possible.update(kernels.among(at_risk, reach.possible))
            doubts += reach.doubts
    lead = f"Build {build.name} was tailored to other models, and"
    if certain:
        message = f"{lead} lacks the kernels for {kernels.in_words(certain)}."
        return [error("kernel-not-built", message, _adding(name, servable, build))]
    if possible:
        message, why = (
            f"{lead} may lack a kernel that this needs.",
            "\n".join(dict.fromkeys(doubts)),
        )
        return [warning("kernel-not-built", message, _adding(name, servable, build), why)]
    return []


def _reach_on_cards(settings: Settings) -> Reach | None:
    """No layers on a card is not enough to spare it: long prompts are still sent to one."""
    is_alone = not any(option in settings for option in _WITH_DEVICES_OF_THEIR_OWN)
    if settings.env.get(VISIBLE_DEVICES) in ("", "-1") or (
        is_alone and settings.devices == ["none"]
    ):
        return None
    try:
        return reach_of(settings)
    except KilnError as failure:
        if failure.finding.cause != "model-not-downloaded":  # the fault is then the file's
            return None
        return Reach(possible=set(kernels.ANYTHING), doubts=["Its header has not been read."])


def _adding(name: str, servable: Servable, build: Build) -> Fix:
    if not build.manifest.recipe:
        return Fix.by("build", "Make a build that has them.")
    if name not in (*profile_names(), *group_names()):  # a model that is tried without a profile
        [profile, *_] = profiles_in(name, servable).values()
        name = str(profile.settings.file(options.MODEL) or name)
    usual = builds.current_name() if servable.build == builds.CURRENT else servable.build
    which = {} if build.name == usual else {"build": build.name}
    return Fix.by("add-kernels", "Compile what is missing.", name, **which)
