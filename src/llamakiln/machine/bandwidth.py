"""How fast a card reads its memory, which is how fast it generates. Used only to rank cards."""

import re

from llamakiln.machine.model import Gpu

# GB/s, for machine files that do not give it. The longest matching name wins.
_BY_NAME = {
    "GTX 1080 Ti": 484,
    "P40": 346,
    "P100": 732,
    "V100": 900,
    "T4": 320,
    "RTX 2060": 336,
    "RTX 2070": 448,
    "RTX 2080": 448,
    "RTX 2080 Ti": 616,
    "RTX 3050": 224,
    "RTX 3060": 360,
    "RTX 3060 Ti": 448,
    "RTX 3070": 448,
    "RTX 3080": 760,
    "RTX 3090": 936,
    "RTX A4000": 448,
    "RTX A5000": 768,
    "RTX A6000": 768,
    "A100": 1555,
    "RTX 4060": 272,
    "RTX 4060 Ti": 288,
    "RTX 4070": 504,
    "RTX 4080": 717,
    "RTX 4090": 1008,
    "RTX 6000 Ada": 960,
    "L4": 300,
    "L40S": 864,
    "H100": 3350,
    "H200": 4800,
    "RTX 5060": 448,
    "RTX 5070": 672,
    "RTX 5070 Ti": 896,
    "RTX 5080": 960,
    "RTX 5090": 1792,
    "RTX PRO 6000": 1792,
    "GB10": 273,
}
_UNLISTED_PER_GIB = 3.5
"""For each major version of capability: newer and larger cards have wider, faster buses."""
_LARGEST_BUS_GIB = 24


def bandwidth(gpu: Gpu) -> float:
    if gpu.bandwidth_gbs:
        return gpu.bandwidth_gbs
    if names := [name for name in _BY_NAME if re.search(rf"\b{name}\b", gpu.name)]:
        return _BY_NAME[max(names, key=len)]
    generation = gpu.compute_capability.major if gpu.compute_capability else 7
    gib = min((gpu.memory_mib or 8192) / 1024, _LARGEST_BUS_GIB)
    return max(_UNLISTED_PER_GIB * generation * gib, 1.0)
