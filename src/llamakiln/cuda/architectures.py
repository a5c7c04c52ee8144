"""Compute capabilities, what code is compiled for, and arch lists as people type them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, cast

from llamakiln.findings import BadInput, Fix, Refused
from llamakiln.values import Spelled

# Jetson and DRIVE boards, which stand outside the rule that SASS carries across a major version.
_TEGRA = {(3, 2), (5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)}

Suffix = Literal["", "a", "f"]

LONGEST_LIST = 4096
_EXAMPLES = 'Write a list such as "120;86", "12.0 8.6+PTX", sm_120a, 86-real or native.'
_NUMBER = r"(?P<major>[1-9][0-9]?)\.?(?P<minor>[0-9])(?P<suffix>[af]?)"
_ENTRY = re.compile(rf"(?P<prefix>sm_?|compute_?)?{_NUMBER}(?P<tail>-real|-virtual|\+ptx)?")
_GENCODE_FLAG = re.compile(r"(?<![\w-])(?:--?gencode|--generate-code)[=\s]*")
_GENCODE_ARCH = re.compile(r"(?<![\w-])arch=compute_\w+\s*,\s*code=")
_ARCH_FLAG = re.compile(r"(?<![\w-])(?:-arch|--gpu-architecture)[=\s]+sm_(\w+)")
_ASSIGNMENT = re.compile(r"^(?:-d\s*)?(?:cmake_cuda_architectures|cudaarchs|torch_cuda_arch_list)=")


@dataclass(frozen=True, order=True)
class Capability(Spelled):
    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([1-9][0-9]?)\.([0-9])", text.strip())
        if not match:
            raise ValueError(f"{text!r} is not a compute capability such as 8.6")
        return cls(int(match[1]), int(match[2]))

    @classmethod
    def from_number(cls, number: int) -> Self:
        """12.1 from 121, as nvcc and CMake write it."""
        return cls(*divmod(number, 10))

    @property
    def number(self) -> int:
        return self.major * 10 + self.minor

    @property
    def is_tegra(self) -> bool:
        return (self.major, self.minor) in _TEGRA

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@dataclass(frozen=True, order=True)
class Target(Spelled):
    """A capability with its suffix: `a` for that chip alone, `f` for its family."""

    capability: Capability
    suffix: Suffix = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(rf"(?:sm_|compute_)?{_NUMBER}", text.strip())
        if not match:
            raise ValueError(f"{text!r} is not a target such as 86 or 120a")
        capability = Capability(int(match["major"]), int(match["minor"]))
        return cls(capability, cast(Suffix, match["suffix"]))

    def __str__(self) -> str:
        return f"{self.capability.number}{self.suffix}"


@dataclass(frozen=True, order=True)
class Architecture(Spelled):
    """One entry of CMake's arch list: a target, and which kinds of code to keep for it."""

    target: Target
    sass: bool = True
    ptx: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """One entry. A bare number means both kinds, as in CMake; 8.6 means SASS, as in PyTorch."""
        match = _ENTRY.fullmatch(text.strip().lower())
        if not match or int(match["major"]) < 2:
            raise ValueError(f"{text!r} is not a CUDA architecture")
        target = Target.parse(match["major"] + match["minor"] + match["suffix"])
        prefix, tail = match["prefix"] or "", match["tail"]
        if tail == "+ptx":
            return cls(target, sass=True, ptx=True)
        if tail == "-virtual" or (prefix.startswith("compute") and not tail):
            return cls(target, sass=False, ptx=True)
        return cls(target, sass=True, ptx=not (tail or prefix or "." in text))

    def __str__(self) -> str:
        kind = {(True, False): "-real", (False, True): "-virtual"}.get((self.sass, self.ptx), "")
        return f"{self.target}{kind}"


def parse_architectures(text: str, native: Sequence[Capability] = ()) -> tuple[Architecture, ...]:
    """An arch list in any usual spelling. `native` stands for the capabilities given."""
    if len(text) > LONGEST_LIST:
        message = f"The arch list is over {LONGEST_LIST:,} characters long."
        raise BadInput("arch-list-invalid", message, _EXAMPLES)
    found: list[Architecture] = []
    for word in _words(text):
        if word == "native":
            found += _native(native)
            continue
        try:
            found.append(Architecture.parse(word))
        except ValueError:
            raise BadInput("arch-list-invalid", _complaint(word), _EXAMPLES) from None
    if not found:
        raise BadInput("arch-list-invalid", "The arch list is empty.", _EXAMPLES)
    return merged(found)


def _words(text: str) -> list[str]:
    text = _ASSIGNMENT.sub("", re.sub(r"""["'\\\[\]“”‘’\ufeff]""", "", text).strip().lower())
    # Only the code= half of a gencode flag says what ends up in the binary.
    text = _GENCODE_ARCH.sub(" ", _GENCODE_FLAG.sub(" ", text))
    text = _ARCH_FLAG.sub(r"\1", text).replace("-arch=native", "native")
    return re.findall(r"[^\s;,]+", re.sub(r"\s*\+\s*ptx", "+ptx", text))


def _complaint(word: str) -> str:
    if re.fullmatch(r"(\+?cu|cuda-?)[0-9.]+", word):
        return f"{word!r} names a CUDA toolkit version, not a card's architecture."
    if word in ("all", "all-major"):
        return f"{word!r} would build for every card ever made, which takes hours. Name yours."
    return f"{word!r} is not a CUDA architecture."


def _native(capabilities: Sequence[Capability]) -> list[Architecture]:
    if not capabilities:
        raise Refused(
            "arch-native-without-gpu",
            "The arch list says native, but there is no card here to take it from.",
            Fix.by("retry", "Or build for a machine file.", target="FILE").after(
                Fix.by("retry", "Name the architectures.", arch="120;86")
            ),
        )
    return [Architecture(Target(capability)) for capability in capabilities]


def merged(architectures: Iterable[Architecture]) -> tuple[Architecture, ...]:
    """Each target once, in the order first named, with every kind of code asked for it."""
    by_target: dict[Target, Architecture] = {}
    for entry in architectures:
        earlier = by_target.get(entry.target, entry)
        by_target[entry.target] = Architecture(
            entry.target, sass=entry.sass or earlier.sass, ptx=entry.ptx or earlier.ptx
        )
    return tuple(by_target.values())


def as_llama_cpp_builds(architectures: Iterable[Architecture]) -> tuple[Architecture, ...]:
    """llama.cpp turns a plain 12X into 12Xa, whose FP4 instructions its kernels need."""
    built = []
    for entry in architectures:
        if entry.target.capability.major == 12 and not entry.target.suffix:
            entry = replace(entry, target=Target(entry.target.capability, "a"))
        built.append(entry)
    return merged(built)


def cmake_list(architectures: Iterable[Architecture]) -> str:
    return ";".join(map(str, architectures))
