"""What one toolkit could do for these cards, whatever the compiler."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llamakiln.builder.installing import install_parts
from llamakiln.builder.targets import BuildTargets, TargetGpu
from llamakiln.builder.tree import NO_VMM, Tree
from llamakiln.cuda import releases
from llamakiln.cuda.architectures import Architecture, Capability, Target, merged
from llamakiln.cuda.compatibility import Image, Verdict, images_of, judge, native_target, suits_card
from llamakiln.findings import Finding, error, note, warning
from llamakiln.machine.model import System, Toolkit, parts_in_words
from llamakiln.toolbox.text import listed
from llamakiln.values import Version

COMPRESSION = "GGML_CUDA_COMPRESSION_MODE"
_OLDEST_TOOLKIT = releases.RELEASES[0].version


@dataclass(frozen=True)
class Demand:
    """Everything that a toolkit is weighed against."""

    system: System
    targets: BuildTargets
    tree: Tree
    asked: tuple[Architecture, ...]
    options: dict[str, str]
    compress: bool


@dataclass(frozen=True)
class ToolkitFitness:
    toolkit: Toolkit
    architectures: tuple[Architecture, ...]
    options: dict[str, str]
    """The user's, and any that this toolkit makes necessary."""
    compress: bool
    verdicts: tuple[Verdict, ...]
    """One for each card."""
    obstacles: tuple[Finding, ...]
    """Why it cannot build this, or its output could not load at all."""
    cautions: tuple[Finding, ...]
    unsupported_gpus: tuple[Finding, ...]
    """Cards for which it has no SASS at all."""
    miscompiles: bool
    workarounds: int


def weigh_toolkit(toolkit: Toolkit, demand: Demand) -> ToolkitFitness:
    targets, driver = demand.targets, demand.targets.oldest_driver
    best = {card: _best_target(toolkit, card) for card in targets.capabilities}
    unsupported_gpus = [
        _unsupported(toolkit, card) for card in targets.cards if not best[card.capability]
    ]
    architectures = demand.asked or merged(map(Architecture, filter(None, best.values())))
    can_compress = toolkit.version >= releases.COMPRESSING_TOOLKIT
    too_old_for_it = bool(can_compress and driver and driver < releases.DECOMPRESSING_DRIVER)
    compress = demand.compress and not too_old_for_it
    compressed = can_compress and demand.options.get(COMPRESSION, compress) not in ("none", False)
    images = images_of(architectures, toolkit.version, compressed=compressed)
    served = [*targets.capabilities] or [entry.target.capability for entry in architectures]
    miscompiles = any(releases.miscompiles(toolkit.version, card) for card in served)
    served_by_another = [card for card, one in best.items() if one and one.capability != card]
    distant = [] if demand.asked else served_by_another
    cautions = [_distant(toolkit, card, best[card]) for card in distant]
    if too_old_for_it and not compressed:
        message = f"A CUDA {driver} driver cannot read compressed code, so compression is off."
        cautions.append(note("compression-off", message))
    options = demand.options
    if avoids_driver := _must_avoid_driver(toolkit, demand):
        options = {**options, NO_VMM: "ON"}
        fix = install_parts(demand.system, toolkit, ["driver-stub"], "Install the stub")
        message = f"There is no libcuda to link against, so {NO_VMM} is on, which costs memory."
        cautions.append(warning("driver-stub-missing", message, fix))
    return ToolkitFitness(
        toolkit=toolkit,
        architectures=architectures,
        options=options,
        compress=compress,
        verdicts=tuple(judge(images, card.capability, card.driver_cuda) for card in targets.cards),
        obstacles=tuple(_obstacles(toolkit, replace(demand, options=options), unsupported_gpus)),
        cautions=(*cautions, *_version_cautions(toolkit, demand, architectures, miscompiles)),
        unsupported_gpus=tuple(unsupported_gpus),
        miscompiles=miscompiles,
        workarounds=too_old_for_it + bool(distant) + avoids_driver,
    )


def _must_avoid_driver(toolkit: Toolkit, demand: Demand) -> bool:
    linked = "cuda_driver" in demand.tree.libraries
    return linked and "driver-stub" in toolkit.missing and NO_VMM not in demand.options


def _accepts(toolkit: Toolkit, target: Target) -> bool:
    known = toolkit.known_targets
    if known is None:  # newer than the tables: assume only that it has not regained old cards
        return target.capability >= releases.NEWEST.targets[0].capability
    return target in known


def _best_target(toolkit: Toolkit, card: Capability) -> Target | None:
    if _accepts(toolkit, native_target(card)):
        return native_target(card)
    # A plain 12X would be rewritten to 12Xa, and then serve no other chip.
    suffix = "f" if card.major == 12 else ""
    usable = (target for target in toolkit.known_targets or () if target.suffix == suffix)
    return max((one for one in usable if suits_card(Image("sass", one), card)), default=None)


def _obstacles(
    toolkit: Toolkit, demand: Demand, unsupported_gpus: Sequence[Finding]
) -> Iterator[Finding]:
    driver = demand.targets.oldest_driver
    if toolkit.problem:
        yield toolkit.problem
    if toolkit.version < _OLDEST_TOOLKIT:
        yield error("toolkit-too-old", f"{toolkit.label} cannot compile llama.cpp's C++17.")
    elif not demand.asked:
        yield from unsupported_gpus
    elif refused := [one.target for one in demand.asked if not _accepts(toolkit, one.target)]:
        yield _cannot_target(toolkit, refused[0], f"sm_{refused[0]}", asked=True)
    if driver and toolkit.version.major > driver.major:
        release = releases.release_of(Version.of(toolkit.version.major, 0))
        needed = f"driver {release.driver_branch} or newer" if release else "a newer driver"
        message = f"{toolkit.label} needs {needed}; the one installed stops at CUDA {driver}."
        yield error("driver-too-old", message, f"Use a {driver.major}.x toolkit, or {needed}.")
    tree, options = demand.tree, demand.options
    if lacking := [part for part in toolkit.missing if not tree.can_do_without(part, options)]:
        what = parts_in_words(lacking)
        fix = install_parts(demand.system, toolkit, lacking, f"Install {what} for {toolkit.label}")
        yield error("toolkit-incomplete", f"{toolkit.label} lacks {what}.", fix)


def _unsupported(toolkit: Toolkit, card: TargetGpu) -> Finding:
    target = native_target(card.capability)
    return _cannot_target(toolkit, target, f"sm_{target}, for {card.label}", asked=False)


def _cannot_target(toolkit: Toolkit, target: Target, what: str, *, asked: bool) -> Finding:
    able = releases.releases_for(target)
    message = f"{toolkit.label} cannot target {what}."
    if able and able[-1].version < toolkit.version.release:
        fix = f"CUDA {able[-1].version} is the last that can."
        return error("arch-unsupported-by-toolkit", message, fix)
    if not able:
        fix = "No CUDA release known to llamakiln can."
    else:
        fix = f"That takes CUDA {able[0].version} or newer."
    return error("arch-unsupported-by-toolkit" if asked else "toolkit-too-old", message, fix)


def _distant(toolkit: Toolkit, card: Capability, target: Target | None) -> Finding:
    message = f"{toolkit.label} predates capability {card}, so it builds sm_{target}, which runs."
    return note("arch-older-than-card", message)


def _version_cautions(
    toolkit: Toolkit, demand: Demand, architectures: Sequence[Architecture], miscompiles: bool
) -> Iterator[Finding]:
    driver = demand.targets.oldest_driver
    if miscompiles:
        yield warning(
            "toolkit-miscompiles",
            f"nvcc {toolkit.version} is reported to miscompile "
            f"{listed(releases.MISCOMPILED_TYPES)} on RTX 50 cards: such models give garbage.",
            "Prefer 13.2.86 or another release.",
        )
    newer = driver and driver.major == toolkit.version.major and toolkit.version.release > driver
    if newer and not any(entry.ptx for entry in architectures):
        yield note(
            "toolkit-newer-than-driver",
            f"{toolkit.label} is newer than the driver ({driver}). "
            "Its PTX would not load, so this build carries SASS only.",
        )
    if toolkit.known_targets is None and toolkit.version >= _OLDEST_TOOLKIT:
        message = f"{toolkit.label} is newer than llamakiln's tables, so its limits are unknown."
        yield note("release-unknown", message, "The test compile will tell.")
