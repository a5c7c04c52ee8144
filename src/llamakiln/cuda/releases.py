"""What is known about each CUDA release, for answers from a machine file.

An installed toolkit is asked directly instead. A release newer than these tables is
unknown, which is not the same as broken: lookups return None for it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from llamakiln.cuda.architectures import Capability, Target
from llamakiln.values import Version


@dataclass(frozen=True)
class Release:
    version: Version
    ptx_isa: Version
    driver_branch: int
    max_gcc: int
    max_clang: int
    numbers: tuple[int, ...]

    @cached_property
    def targets(self) -> tuple[Target, ...]:
        """Everything its nvcc accepts, suffixes included."""
        return with_suffixes(self.numbers, self.version)


def with_suffixes(numbers: Iterable[int], toolkit: Version) -> tuple[Target, ...]:
    found = []
    for number in numbers:
        capability = Capability.from_number(number)
        found.append(Target(capability))
        if number >= 90 and toolkit >= Version.of(12, 0):
            found.append(Target(capability, "a"))
        if number >= 100 and toolkit >= Version.of(12, 9):
            found.append(Target(capability, "f"))
    return tuple(found)


_TO_AMPERE = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80)
_V11_0 = (35, 37, *_TO_AMPERE)
_V12_0 = (*_TO_AMPERE, 86, 87, 89, 90)
_V12_8 = (*_V12_0, 100, 101, 120)
_V13_0 = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)

RELEASES = tuple(
    Release(Version.parse(version), Version.parse(isa), branch, gcc, clang, numbers)
    for version, isa, branch, gcc, clang, numbers in (
        ("11.0", "7.0", 450, 9, 9, _V11_0),
        ("11.1", "7.1", 455, 10, 10, (*_V11_0, 86)),
        ("11.2", "7.2", 460, 10, 11, (*_V11_0, 86)),
        ("11.3", "7.3", 465, 10, 11, (*_V11_0, 86)),
        ("11.4", "7.4", 470, 11, 12, (*_V11_0, 86, 87)),
        ("11.5", "7.5", 495, 11, 12, (*_V11_0, 86, 87)),
        ("11.6", "7.6", 510, 11, 13, (*_V11_0, 86, 87)),
        ("11.7", "7.7", 515, 11, 13, (*_V11_0, 86, 87)),
        ("11.8", "7.8", 520, 11, 14, (35, 37, *_V12_0)),
        ("12.0", "8.0", 525, 12, 14, _V12_0),
        ("12.1", "8.1", 530, 12, 15, _V12_0),
        ("12.2", "8.2", 535, 12, 15, _V12_0),
        ("12.3", "8.3", 545, 12, 16, _V12_0),
        ("12.4", "8.4", 550, 13, 17, _V12_0),
        ("12.5", "8.5", 555, 13, 17, _V12_0),
        ("12.6", "8.5", 560, 13, 18, _V12_0),
        ("12.8", "8.7", 570, 14, 19, _V12_8),
        ("12.9", "8.8", 575, 14, 19, (*_V12_8, 103, 121)),
        ("13.0", "9.0", 580, 15, 20, _V13_0),
        ("13.1", "9.1", 590, 15, 21, _V13_0),
        ("13.2", "9.2", 595, 15, 21, _V13_0),
        ("13.3", "9.3", 610, 15, 21, _V13_0),
        ("13.4", "9.4", 615, 16, 22, (*_V13_0, 107)),
        ("13.5", "9.5", 620, 16, 22, (*_V13_0, 107)),
    )
)
NEWEST = RELEASES[-1]

COMPRESSING_TOOLKIT = Version.of(12, 8)
"""From here llama.cpp passes -compress-mode to nvcc."""
DECOMPRESSING_DRIVER = Version.of(12, 4)
"""The oldest driver, by its CUDA version, that can read such code."""


def release_of(version: Version) -> Release | None:
    """The release that a toolkit's or a driver's CUDA version belongs to."""
    if version.release > NEWEST.version:
        return None
    return next((known for known in reversed(RELEASES) if known.version <= version.release), None)


def version_from_number(number: int) -> Version:
    """12.8 from 12080, as NVML and cuda.h write it."""
    return Version.of(number // 1000, number % 1000 // 10)


def cuda_of_driver(version: str) -> Version | None:
    """The newest CUDA release of a driver such as 535.54.03."""
    branch = re.match(r"[0-9]{3}\b", version)
    if not branch or int(branch[0]) > NEWEST.driver_branch:
        return None
    return max(
        (one.version for one in RELEASES if one.driver_branch <= int(branch[0])), default=None
    )


def ptx_isa_of(version: Version) -> Version | None:
    known = release_of(version)
    return known.ptx_isa if known else None


def release_with_isa(isa: Version) -> Release | None:
    """The first release whose driver can load PTX of this version."""
    return next((known for known in RELEASES if known.ptx_isa >= isa), None)


def releases_for(target: Target) -> tuple[Release, ...]:
    """The releases that can compile for a target, oldest first."""
    return tuple(known for known in RELEASES if target in known.targets)


def clashes_with_glibc(toolkit: Version, glibc: Version) -> bool:
    """glibc 2.41 declared sinpi and cospi, and 2.42 rsqrt, unlike older toolkits do."""
    if glibc >= Version.of(2, 42):
        return toolkit.release < Version.of(13, 2)
    return glibc >= Version.of(2, 41) and toolkit.release < Version.of(13, 0)


def clashes_with_libstdcxx(toolkit: Version, gcc_major: int) -> bool:
    """Before 11.6.2, whose nvcc is 11.6.124, nvcc cannot parse GCC 11's std_function.h."""
    return gcc_major == 11 and toolkit < Version.of(11, 6, 124)


MISCOMPILED_TYPES = ("IQ1_S", "IQ2_S", "IQ3_S")
_MENDED = Version.of(13, 2, 86)


def first_sound(release: Version) -> Version:
    """The earliest nvcc of a release that is not reported to miscompile."""
    return _MENDED if release == _MENDED.release else release


def miscompiles(toolkit: Version, capability: Capability) -> bool:
    """Whether this nvcc is reported to corrupt MISCOMPILED_TYPES on such a card."""
    return capability.major == 12 and toolkit < first_sound(toolkit.release)
