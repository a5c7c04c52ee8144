"""Does this image run on this card with this driver? The one place that answers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from llamakiln.cuda import releases
from llamakiln.cuda.architectures import Architecture, Capability, Target
from llamakiln.findings import CauseId
from llamakiln.toolbox.text import listed
from llamakiln.values import Value, Version

_THOR = {Capability(10, 1), Capability(11, 0)}  # one chip, renumbered in CUDA 13


@dataclass(frozen=True)
class Image:
    """One piece of device code."""

    kind: Literal["sass", "ptx"]
    target: Target
    isa: Version | None = None
    """The PTX version, where known."""
    toolkit: Version | None = None
    """The toolkit that made it, where known. The major alone will do."""
    needs_decompression: bool = False
    """Packed by -compress-mode, which old drivers cannot read."""

    @property
    def name(self) -> str:
        return f"{'sm' if self.kind == 'sass' else 'compute'}_{self.target}"


class Verdict(Value):
    verdict: Literal["native", "jit", "partial", "fails"]
    cause: CauseId | None = None
    reason: str = ""
    fix: str = ""
    image: str | None = None
    """The image that the driver would load."""
    served: int = 0
    containers: int = 1

    @property
    def runs(self) -> bool:
        return self.verdict in ("native", "jit")

    @property
    def mark(self) -> str:
        """Which of the signs stands beside it."""
        return {"native": "ok", "jit": "warning"}.get(self.verdict, "error")


def suits_card(image: Image, card: Capability) -> bool:
    """Whether the card can execute the image, given a driver that is new enough."""
    built, suffix = image.target.capability, image.target.suffix
    if built == card or (
        image.kind == "ptx" and suffix and built < card and {built, card} == _THOR
    ):
        return True
    if suffix == "a":
        return False
    if image.kind == "ptx" and not suffix:
        return built <= card
    if built.is_tegra or card.is_tegra:
        return False
    return built.major == card.major and built.minor <= card.minor


def judge(images: Iterable[Image], card: Capability, driver_cuda: Version | None) -> Verdict:
    """The verdict on one container. With no driver known, only the card is considered."""
    images = tuple(images)
    suitable = [image for image in images if suits_card(image, card)]
    if not suitable:
        return _no_image(images, card)
    # The driver takes the best match, SASS before PTX, and does not try a second.
    best = max(suitable, key=lambda image: (image.kind == "sass", image.target))
    refusal = driver_cuda and _driver_refusal(best, images, card, driver_cuda)
    if refusal:
        return refusal
    if best.kind == "sass":
        reason = f"It holds SASS for {best.name}."
        return Verdict(verdict="native", reason=reason, image=best.name, served=1)
    return Verdict(
        verdict="jit",
        reason=f"{_sass_held(images, card)}, so the driver compiles its {best.name} PTX at start.",
        fix=f"Build for {native_target(card)} to start sooner and use the card's own kernels.",
        image=best.name,
        served=1,
    )


def judge_all(
    containers: Iterable[Sequence[Image]], card: Capability, driver_cuda: Version | None
) -> Verdict:
    """The verdict on a binary. Each container loads alone, so each must serve the card."""
    alike = Counter(tuple(container) for container in containers)
    verdicts = [(judge(images, card, driver_cuda), count) for images, count in alike.items()]
    if not verdicts:
        return _no_image((), card).replace(containers=0)
    total = alike.total()
    served = sum(count for verdict, count in verdicts if verdict.runs)
    order = ("fails", "jit", "native")
    worst = min((verdict for verdict, _ in verdicts), key=lambda one: order.index(one.verdict))
    worst = worst.replace(served=served, containers=total)
    if 0 < served < total:
        reason = f"Only {served} of its {total} containers serve this card. One that does not: "
        return worst.replace(verdict="partial", reason=reason + worst.reason)
    return worst


def native_target(card: Capability) -> Target:
    """What a build for this card should name."""
    return Target(card, "a" if card.major == 12 else "")


def images_of(
    architectures: Iterable[Architecture], toolkit: Version | None, *, compressed: bool = False
) -> tuple[Image, ...]:
    """What a toolkit emits for an arch list."""
    isa = releases.ptx_isa_of(toolkit) if toolkit else None
    images = []
    for entry in architectures:
        if entry.sass:
            images.append(Image("sass", entry.target, None, toolkit, compressed))
        if entry.ptx:
            images.append(Image("ptx", entry.target, isa, toolkit, compressed))
    return tuple(images)


def _sass_held(images: Sequence[Image], card: Capability) -> str:
    held = names_of(images, "sass")
    return f"It holds SASS for {listed(held)} only" if held else f"It holds no SASS for {card}"


def names_of(images: Iterable[Image], kind: str) -> tuple[str, ...]:
    """The distinct names of one kind of image, oldest architecture first."""
    ordered = sorted((image for image in images if image.kind == kind), key=lambda one: one.target)
    return tuple(dict.fromkeys(image.name for image in ordered))


def _no_image(images: Sequence[Image], card: Capability) -> Verdict:
    ptx = names_of(images, "ptx")
    if not images:
        reason = "It holds no CUDA code."
    elif ptx:
        reason = f"{_sass_held(images, card)}, and its PTX ({listed(ptx)}) cannot run on {card}."
    else:
        reason = f"{_sass_held(images, card)}, and no PTX."
    tied = (image for image in images if image.target.suffix)
    near = [one for one in tied if suits_card(Image(one.kind, Target(one.target.capability)), card)]
    if near:
        scope = "that chip alone" if near[0].target.suffix == "a" else "its own family"
        reason += f" The {near[0].target.suffix} suffix ties {near[0].name} to {scope}."
    return Verdict(verdict="fails", cause="no-kernel-image", reason=reason, fix=_rebuild(card))


def _rebuild(card: Capability) -> str:
    able = releases.releases_for(native_target(card))
    if not able:
        return f"Build for {native_target(card)}."
    if able[-1] is releases.NEWEST:
        return f"Build for {native_target(card)}, with toolkit {able[0].version} or newer."
    return f"Build for {native_target(card)}, with toolkit {able[-1].version} or older."


def _driver_refusal(
    image: Image, images: Sequence[Image], card: Capability, driver: Version
) -> Verdict | None:
    cause: CauseId = "driver-too-old"
    rebuild = ""
    if image.toolkit and image.toolkit.major > driver.major:
        needed = Version.of(image.toolkit.major, 0)
        reason = f"It was built with CUDA {image.toolkit.major}, and the driver stops at {driver}."
        rebuild = f"Build with a {driver.major}.x toolkit"
    elif image.needs_decompression and driver < releases.DECOMPRESSING_DRIVER:
        needed = releases.DECOMPRESSING_DRIVER
        reason = f"Its code is compressed in a way that a CUDA {driver} driver cannot read."
        rebuild = "Build with -D GGML_CUDA_COMPRESSION_MODE=none"
    elif image.kind == "ptx" and (newer := _newer_ptx(image, driver)):
        cause, needed = "ptx-too-new", newer
        ours = f"ISA {image.isa}" if image.isa else f"from toolkit {newer}"
        known = releases.ptx_isa_of(driver)
        theirs = f"CUDA {driver}, ISA {known}" if known else f"CUDA {driver}"
        reason = (
            f"{_sass_held(images, card)}, and its PTX ({ours}) "
            f"is too new for the driver ({theirs})."
        )
        rebuild = f"Build for {native_target(card)}"
    else:
        return None
    release = releases.release_of(needed)
    upgrade = f"driver {release.driver_branch} or newer" if release else "a newer driver"
    fix = f"{rebuild}, or install {upgrade}."
    return Verdict(verdict="fails", cause=cause, reason=reason, fix=fix)


def _newer_ptx(image: Image, driver: Version) -> Version | None:
    """The CUDA version that the image's PTX needs, if the driver is older than that."""
    known = releases.ptx_isa_of(driver)
    if image.isa and known:
        if image.isa <= known:
            return None
        first = releases.release_with_isa(image.isa)
        return first.version if first else Version.of(releases.NEWEST.version.major + 1, 0)
    if image.isa and driver > releases.NEWEST.version:
        return None
    toolkit = image.toolkit.release if image.toolkit else None
    return toolkit if toolkit and toolkit > driver.release else None
