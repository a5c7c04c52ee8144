"""The CUDA libraries for a build that was made on another machine."""

import contextlib
import re
import threading
from pathlib import Path

from llamakiln.builder.downloads import Download, fetchable_releases
from llamakiln.builder.fetching import Consent, channel_for, fetch_if_agreed
from llamakiln.builder.progress import Listener
from llamakiln.cuda import loader
from llamakiln.findings import KilnError
from llamakiln.machine.fetched import Toolchain, toolchains
from llamakiln.machine.model import Machine
from llamakiln.store import builds
from llamakiln.store.manifest import Build
from llamakiln.toolbox.documents import write_document
from llamakiln.values import Version

_IN_THE_RUNTIME = re.compile(r"lib(?:cudart|cublas|cublasLt)\.so\.([0-9]+)")


def runtimes_with(library: str, build: Build) -> list[Download]:
    """Its own release, then later ones: within a major version, they serve earlier builds."""
    named = _IN_THE_RUNTIME.fullmatch(library)
    if not named:
        return []
    toolkit = build.manifest.toolkit
    same_major = [one for one in fetchable_releases() if one.major == int(named[1])]
    if toolkit is None:  # only the newest is sure to serve
        return [Download(runtime=one) for one in reversed(same_major)]
    return [Download(runtime=one) for one in same_major if one >= toolkit.version.release]


def libraries_of(build: Build) -> loader.Loaded:
    """None at all where its server cannot be read, which verifying it will say."""
    with contextlib.suppress(KilnError, OSError):
        return loader.load_program(build.binary, loader.split_path(build.library_path()))
    return loader.Loaded()


def missing_runtime(build: Build) -> list[Download]:
    missing = libraries_of(build).missing
    return next(filter(None, (runtimes_with(name, build) for name in missing)), [])


def supply_runtime(
    build: Build,
    machine: Machine,
    consent: Consent | None,
    listener: Listener,
    cancel: threading.Event | None = None,
) -> Build:
    """The build, knowing where its libraries now are. A toolchain that is here may have them."""
    downloads = missing_runtime(build)
    if not downloads:
        return build
    would_serve: list[Version | None] = [one.runtime for one in downloads]
    toolchain = next((one for one in toolchains() if one.runtime in would_serve), None)
    if toolchain is None and consent:
        toolchain = fetch_if_agreed(downloads, channel_for([machine], cancel), consent, listener)
    if toolchain is None:
        return build
    folders = (*build.manifest.library_dirs, *_library_dirs(toolchain))
    manifest = build.manifest.replace(library_dirs=dict.fromkeys(folders).keys())
    write_document(build.path / builds.MANIFEST, manifest)
    return build.replace(manifest=manifest)


def _library_dirs(toolchain: Toolchain) -> list[Path]:
    return sorted(toolchain.path.glob("targets/*/lib"))
