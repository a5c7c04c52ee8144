"""Fetching a toolchain on request, and proving it."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from llamakiln.builder.choices import Choices, toolkit_version
from llamakiln.builder.downloads import Download, fetchable_compilers, fetchable_releases
from llamakiln.builder.fetching import Consent, channel_for, fetch_if_agreed
from llamakiln.builder.pairs import compiler_obstacle
from llamakiln.builder.planner import plan
from llamakiln.builder.preparation import PreparedBuild, dry_run
from llamakiln.builder.progress import Listener, Refitted
from llamakiln.cuda import releases
from llamakiln.findings import BadInput, Cancelled, Refused
from llamakiln.machine.detect import detect
from llamakiln.machine.fetched import Toolchain, toolchains
from llamakiln.machine.model import Machine, Toolkit
from llamakiln.values import Version

_ANY_TOOLKITS_ARCHITECTURE = "80-real"


@dataclass(frozen=True)
class Equipped:
    toolchain: Toolchain | None
    """None where nothing was missing."""
    prepared: PreparedBuild
    """The plan with it, and its test compile."""

    @property
    def ok(self) -> bool:
        return self.prepared.test_compile_passed or not self.prepared.failed_pairs


def install(
    machine: Machine,
    choices: Choices,
    consent: Consent,
    listener: Listener,
    cancel: threading.Event | None = None,
    *,
    toolkit: str | None = None,
    gcc: int | None = None,
) -> Equipped:
    """What is named, or else what the plan for these choices offers. Then the test compile."""
    if toolkit or gcc:
        downloads = _named(machine, toolkit, gcc)
    else:
        proposed = plan(machine, choices)
        if not proposed.ok and not proposed.downloads:
            raise Refused.of(proposed.findings)
        downloads = list(proposed.downloads)
    fetched = None
    if downloads:
        channel = channel_for((machine, *choices.machines), cancel)
        fetched = fetch_if_agreed(downloads, channel, consent, listener)
        if fetched is None:
            raise Cancelled(message="Nothing was fetched.")
        machine = detect()
        listener(Refitted(machine))
    if fetched and (toolkit or gcc):
        choices = _with_tools_of(fetched, machine, choices)
    prepared = dry_run(machine, choices.replace(source=None), listener=listener, cancel=cancel)
    return Equipped(fetched, prepared)


def _named(machine: Machine, toolkit: str | None, gcc: int | None) -> list[Download]:
    """Less what has been fetched already, and with what it takes to use them."""
    have = toolchains()
    versions: Sequence[Version | None] = _releases_named(toolkit) if toolkit else [None]
    offered = plan(machine, Choices(cpu=True)).downloads
    helpers = offered[0].helpers if offered else ()
    downloads = []
    for version in versions:
        major = _gcc_for(Toolkit(version=version, nvcc="nvcc"), gcc, machine) if version else gcc
        is_here = version in [one.toolkit for one in have]
        download = Download(
            toolkit=None if is_here else version,
            gcc=None if major in [one.gcc for one in have] else major,
            helpers=helpers,
        )
        downloads.append(download)
    return downloads if all(one.name for one in downloads) else []


def _releases_named(typed: str) -> list[Version]:
    known = fetchable_releases()
    version = toolkit_version(typed)
    if version is None or version.major < known[0].major:
        fix = f"Name one from {known[0]} on, as in 12.9."
        raise BadInput("option-invalid", f"{typed} is not a CUDA release that can be fetched.", fix)
    if len(version.parts) > 1:
        return [version]
    of_major = [releases.first_sound(one) for one in reversed(known) if one.starts_with(version)]
    of_major.sort(key=lambda one: not Download(toolkit=one).is_proven)
    return of_major or [Version.of(version.major, 0)]


def _gcc_for(toolkit: Toolkit, named: int | None, machine: Machine) -> int | None:
    ceiling = toolkit.ceiling("gcc")
    if named and ceiling and named > ceiling:
        message = f"GCC {named} is too new for {toolkit.label}, which stops at {ceiling}."
        raise Refused("host-compiler-too-new", message, "Name an older one, or none.")
    if named or any(not compiler_obstacle(c, toolkit, machine.system) for c in machine.compilers):
        return named
    usable = (c for c in fetchable_compilers() if not compiler_obstacle(c, toolkit, machine.system))
    return max(compiler.version.major for compiler in usable)


def _with_tools_of(toolchain: Toolchain, machine: Machine, choices: Choices) -> Choices:
    """So that the test compile is of these, whether or not the planner would choose them."""
    own = (one.cxx for one in machine.compilers if toolchain.holds(one.cxx))
    needs_a_card = toolchain.toolkit and not (machine.gpus or choices.machines)
    return choices.replace(
        toolkit=str(toolchain.path) if toolchain.toolkit else None,
        host_compiler=next(map(str, own), None),
        architectures=_ANY_TOOLKITS_ARCHITECTURE if needs_a_card else None,
    )
