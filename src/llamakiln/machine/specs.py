"""What a card can do: from the driver or the machine file, else by its name, else by its age."""

import functools
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llamakiln.cuda.architectures import Capability
from llamakiln.machine.model import Gpu

Arithmetic = Literal["plain", "pascal", "volta", "a100", "ampere"]
"""How it multiplies matrices. Turing does as Volta did, and later cards as consumer Ampere did."""


@dataclass(frozen=True, order=True)
class Specs:
    bandwidth_gbs: float
    cores: int
    boost_mhz: float
    pcie_gbs: float
    arithmetic: Arithmetic = "ampere"
    threads: int = 0
    """How many it can have in flight. CUDA sets memory aside for each."""


class _Published(NamedTuple):
    bandwidth_gbs: float
    cores: int
    boost_mhz: float
    lanes: int = 16


# From TechPowerUp's database. Of the names whose words are all in the card's, the longest wins.
_BY_NAME = {
    "M40": _Published(288, 3072, 1112),
    "GTX 1060": _Published(192, 1280, 1709),
    "GTX 1070": _Published(256, 1920, 1683),
    "GTX 1070 Ti": _Published(256, 2432, 1683),
    "GTX 1080": _Published(320, 2560, 1733),
    "GTX 1080 Ti": _Published(484, 3584, 1582),
    "TITAN Xp": _Published(548, 3840, 1582),
    "P4": _Published(192, 2560, 1114),
    "P40": _Published(347, 3840, 1531),
    "P100": _Published(732, 3584, 1329),
    "V100": _Published(897, 5120, 1380),
    "GTX 1660": _Published(192, 1408, 1785),
    "GTX 1660 SUPER": _Published(336, 1408, 1785),
    "GTX 1660 Ti": _Published(288, 1536, 1770),
    "T4": _Published(320, 2560, 1590),
    "RTX 2060": _Published(336, 1920, 1680),
    "RTX 2060 SUPER": _Published(448, 2176, 1650),
    "RTX 2070": _Published(448, 2304, 1620),
    "RTX 2070 SUPER": _Published(448, 2560, 1770),
    "RTX 2080": _Published(448, 2944, 1710),
    "RTX 2080 SUPER": _Published(496, 3072, 1815),
    "RTX 2080 Ti": _Published(616, 4352, 1545),
    "TITAN RTX": _Published(672, 4608, 1770),
    "Quadro RTX 4000": _Published(416, 2304, 1545),
    "Quadro RTX 5000": _Published(448, 3072, 1815),
    "Quadro RTX 6000": _Published(672, 4608, 1770),
    "Quadro RTX 8000": _Published(672, 4608, 1770),
    "A30": _Published(933, 3584, 1440),
    "A100": _Published(1560, 6912, 1410),
    "A100 80GB": _Published(1940, 6912, 1410),
    "RTX 3050": _Published(224, 2560, 1777, lanes=8),
    "RTX 3060": _Published(360, 3584, 1777),
    "RTX 3060 Ti": _Published(448, 4864, 1665),
    "RTX 3070": _Published(448, 5888, 1725),
    "RTX 3070 Ti": _Published(608, 6144, 1770),
    "RTX 3080": _Published(760, 8704, 1710),
    "RTX 3080 Ti": _Published(912, 10240, 1665),
    "RTX 3090": _Published(936, 10496, 1695),
    "RTX 3090 Ti": _Published(1010, 10752, 1860),
    "RTX A2000": _Published(288, 3328, 1200),
    "RTX A4000": _Published(448, 6144, 1560),
    "RTX A4500": _Published(640, 7168, 1650),
    "RTX A5000": _Published(768, 8192, 1695),
    "RTX A6000": _Published(768, 10752, 1800),
    "A10": _Published(600, 9216, 1695),
    "A10G": _Published(600, 9216, 1710),
    "A40": _Published(696, 10752, 1740),
    "RTX 4060": _Published(272, 3072, 2460, lanes=8),
    "RTX 4060 Ti": _Published(288, 4352, 2535, lanes=8),
    "RTX 4070": _Published(504, 5888, 2475),
    "RTX 4070 SUPER": _Published(504, 7168, 2475),
    "RTX 4070 Ti": _Published(504, 7680, 2610),
    "RTX 4070 Ti SUPER": _Published(672, 8448, 2610),
    "RTX 4080": _Published(717, 9728, 2505),
    "RTX 4080 SUPER": _Published(736, 10240, 2550),
    "RTX 4090": _Published(1010, 16384, 2520),
    "RTX 4090 D": _Published(1010, 14592, 2520),
    "RTX 2000 Ada": _Published(256, 2816, 2130, lanes=8),
    "RTX 4000 Ada": _Published(360, 6144, 2175),
    "RTX 4000 SFF Ada": _Published(280, 6144, 1560),
    "RTX 4500 Ada": _Published(432, 7680, 2580),
    "RTX 5000 Ada": _Published(576, 12800, 2550),
    "RTX 6000 Ada": _Published(960, 18176, 2505),
    "L4": _Published(300, 7424, 2040),
    "L40": _Published(864, 18176, 2490),
    "L40S": _Published(864, 18176, 2520),
    "H100": _Published(3360, 16896, 1980),
    "H100 PCIe": _Published(2040, 14592, 1755),
    "H200": _Published(4800, 16896, 1980),
    "RTX 5050": _Published(320, 2560, 2572, lanes=8),
    "RTX 5060": _Published(448, 3840, 2497, lanes=8),
    "RTX 5060 Ti": _Published(448, 4608, 2572, lanes=8),
    "RTX 5070": _Published(672, 6144, 2512),
    "RTX 5070 Ti": _Published(896, 8960, 2452),
    "RTX 5080": _Published(960, 10752, 2617),
    "RTX 5090": _Published(1790, 21760, 2407),
    "RTX PRO 2000": _Published(288, 4352, 1957, lanes=8),
    "RTX PRO 4000": _Published(672, 8960, 2055),
    "RTX PRO 4500": _Published(896, 10496, 2407),
    "RTX PRO 5000": _Published(1340, 14080, 2377),
    "RTX PRO 6000": _Published(1790, 24064, 2617),
    "RTX PRO 6000 Max-Q": _Published(1790, 24064, 2280),
    "GB10": _Published(273, 6144, 2418),
}


class _Generation(NamedTuple):
    arithmetic: Arithmetic
    threads_per_core: int
    pcie: int
    usual_mhz: float
    cores_per_gbs: float


# Each holds from its capability until the next.
_GENERATIONS = {
    Capability(0, 0): _Generation("plain", 16, 3, 1100, 10),
    Capability(6, 0): _Generation("pascal", 32, 3, 1350, 5),
    Capability(6, 1): _Generation("pascal", 16, 3, 1600, 8),
    Capability(7, 0): _Generation("volta", 32, 3, 1400, 6),
    Capability(7, 5): _Generation("volta", 16, 3, 1650, 6),
    Capability(8, 0): _Generation("a100", 32, 4, 1400, 4),
    Capability(8, 6): _Generation("ampere", 12, 4, 1700, 12),
    Capability(8, 9): _Generation("ampere", 12, 4, 2400, 15),
    Capability(9, 0): _Generation("ampere", 16, 5, 1900, 5),
    Capability(12, 0): _Generation("ampere", 12, 5, 2400, 11),
}
_UNKNOWN_CAPABILITY = Capability(7, 5)
_UNLISTED_GBS_PER_GIB = 3.5
"""For each major version of capability: newer and larger cards have wider, faster buses."""
_LARGEST_BUS_GIB = 24
_PCIE_3_LANE_GBS = 0.985


def link_gbs(generation: int, lanes: int) -> float:
    return round(_PCIE_3_LANE_GBS * 2.0 ** (generation - 3) * lanes, 1)


def specs_of(gpu: Gpu) -> Specs:
    capability = gpu.compute_capability or _UNKNOWN_CAPABILITY
    generation = _GENERATIONS[max(first for first in _GENERATIONS if first <= capability)]
    published = _published(gpu.name) or _typical(gpu, capability, generation)
    cores = gpu.cores or published.cores
    lacks_tensor_cores = "GTX 16" in gpu.name  # though its capability promises them
    return Specs(
        bandwidth_gbs=gpu.bandwidth_gbs or published.bandwidth_gbs,
        cores=cores,
        boost_mhz=gpu.boost_mhz or published.boost_mhz,
        pcie_gbs=gpu.pcie_gbs or link_gbs(generation.pcie, published.lanes),
        arithmetic="plain" if lacks_tensor_cores else generation.arithmetic,
        threads=cores * generation.threads_per_core,
    )


@functools.cache
def _published(name: str) -> _Published | None:
    words = _words(name)
    if "laptop" in words:  # a smaller chip than its namesake's
        return None
    names = [listed for listed in _BY_NAME if _words(listed) <= words]
    return _BY_NAME[max(names, key=len)] if names else None


def _words(name: str) -> set[str]:
    return set(re.findall(r"\w+", name.lower()))


def _typical(gpu: Gpu, capability: Capability, generation: _Generation) -> _Published:
    gib = min(max(gpu.memory_mib or 8192, 1024) / 1024, _LARGEST_BUS_GIB)
    bandwidth = gpu.bandwidth_gbs or _UNLISTED_GBS_PER_GIB * capability.major * gib
    cores = max(round(bandwidth * generation.cores_per_gbs), 1)
    return _Published(bandwidth, cores, generation.usual_mhz)
