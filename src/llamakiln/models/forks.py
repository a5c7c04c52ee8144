"""The forks of llama.cpp that are known by name. What a build can do is read from the build."""

from typing import NamedTuple

from llamakiln.findings import Fix


class Fork(NamedTuple):
    name: str
    url: str
    good_for: str
    prefix: str
    """Of its builds' names."""
    own_type: str
    """A type of tensor that it alone has, by which its binaries are told."""


IK = Fork(
    name="ik_llama.cpp",
    url="https://github.com/ikawrakow/ik_llama.cpp",
    good_for="a fork for large MoEs, with quants of its own",
    prefix="ik",
    own_type="IQ4_KS",
)

FORKS = {fork.name: fork for fork in (IK,)}


def building(fork: Fork) -> Fix:
    return Fix.by("build", f"Build {fork.name}.", source=fork.url)
