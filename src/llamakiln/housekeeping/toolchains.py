"""Removing fetched toolchains, but never one that a build needs."""

from pathlib import Path

import psutil

from llamakiln.builder.runtimes import libraries_of
from llamakiln.findings import BadInput, Fix, Refused
from llamakiln.machine.fetched import Toolchain, toolchains
from llamakiln.store.builds import list_builds
from llamakiln.store.manifest import Recipe
from llamakiln.toolbox.staging import discard
from llamakiln.toolbox.text import listed, suggestion


def toolchain_named(name: str) -> Toolchain:
    by_name = {one.name: one for one in toolchains()}
    if name not in by_name:
        fix = suggestion(name, by_name) or Fix.by("list-toolchains", "See which there are.")
        raise BadInput("toolchain-missing", f"There is no toolchain named {name}.", fix)
    return by_name[name]


def builds_that_load(toolchain: Toolchain) -> list[str]:
    """Those that would no longer start without it."""
    return [
        build.name
        for build in list_builds()[0]
        if any(toolchain.holds(binary.path) for binary in libraries_of(build).binaries)
    ]


def builds_made_with(toolchain: Toolchain) -> list[str]:
    """Those whose recipe could not be built again, or upgraded, as it is."""
    names = []
    for build in list_builds()[0]:
        recipe = build.manifest.recipe or Recipe(backend="cpu")
        tools = [
            recipe.toolkit and recipe.toolkit.nvcc,
            recipe.host_compiler and recipe.host_compiler.cxx,
        ]
        if any(toolchain.holds(tool) for tool in tools if tool):
            names.append(build.name)
    return names


def check_removable(name: str, *, force: bool = False) -> Toolchain:
    """Force overrides only what a rebuild would need."""
    toolchain = toolchain_named(name)
    if needing := builds_that_load(toolchain):
        message = f"{name} has libraries that {listed(needing)} cannot run without."
        fix = Fix.by("remove-build", "Remove what needs it first.", needing[0])
        raise Refused("toolchain-in-use", message, fix)
    programs = (process.info["exe"] for process in psutil.process_iter(["exe"]))
    if any(toolchain.holds(Path(program)) for program in programs if program):
        raise Refused("toolchain-in-use", f"A program of {name} is running.", "Let it finish.")
    if not force and (said := _cost_of_losing(toolchain)):
        raise Refused("toolchain-in-use", said[0], Fix.by("retry", "Remove it anyway.", force=""))
    return toolchain


def consequences_of_removing(name: str) -> list[str]:
    """What to say before removing one by force, in sentences."""
    return _cost_of_losing(check_removable(name, force=True))


def _cost_of_losing(toolchain: Toolchain) -> list[str]:
    made = builds_made_with(toolchain)
    return [f"Rebuilding or upgrading {listed(made)} takes {toolchain.name}."] if made else []


def remove(name: str, *, force: bool = False) -> None:
    discard(check_removable(name, force=force).path)
