"""From a plan's offer to a toolchain that is whole, with the user's consent in between."""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llamakiln import paths
from llamakiln.builder.conda import Channel, Package, Unsolvable, subdir_of
from llamakiln.builder.downloads import Download
from llamakiln.builder.progress import Listener, Output
from llamakiln.findings import Refused
from llamakiln.machine.fetched import OPENSSL_ALONE, Toolchain, read_toolchain, toolchain_folders
from llamakiln.machine.model import Machine
from llamakiln.toolbox.downloading import Transfer
from llamakiln.toolbox.files import link_atomically, unused_name, write_atomically
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.staging import check_room, staging
from llamakiln.toolbox.text import size

NVIDIA_LICENCE = "https://docs.nvidia.com/cuda/eula/"

# Bytes on disk for each one downloaded, rounded up: NVIDIA's libraries are compressed already.
_NVIDIAS_GROWTH, _OTHERS_GROWTH = 2.4, 5.5
_SYSTEM_CERTIFICATES = (
    Path("/etc/ssl/certs/ca-certificates.crt"),
    Path("/etc/pki/tls/certs/ca-bundle.crt"),
    Path("/etc/ssl/ca-bundle.pem"),
)


@dataclass(frozen=True)
class Quote:
    """A download that the channel really has, and what it costs."""

    download: Download
    packages: tuple[Package, ...]
    channel: Channel
    instead_of: Download | None = None

    @property
    def bytes(self) -> int:
        return sum(package.bytes for package in self.packages)

    @property
    def disk_bytes(self) -> int:
        growth = {True: _NVIDIAS_GROWTH, False: _OTHERS_GROWTH}
        return round(sum(one.bytes * growth[one.is_nvidias] for one in self.packages))

    @property
    def question(self) -> str:
        return f"Fetch {self.download.label}?"

    @property
    def terms(self) -> list[str]:
        """What to know before agreeing, in sentences."""
        source = self.channel.label
        said = [
            f"It is a download of {size(self.bytes)} from {source}, and takes up to "
            f"{size(self.disk_bytes)} in {paths.toolchains_dir()}."
        ]
        if self.instead_of:
            said.insert(0, f"{source} does not have all of {self.instead_of.label}.")
        if any(package.is_nvidias for package in self.packages):
            said.append(f"Using CUDA means accepting NVIDIA's licence: {NVIDIA_LICENCE}")
        return said


@dataclass(frozen=True)
class Consent:
    ask: Callable[[Quote], bool]
    for_helpers_alone: bool = True
    """False where a build that lacks only helpers should start without a question."""


def channel_for(machines: Iterable[Machine], cancel: threading.Event | None) -> Channel:
    """The machine that will use the toolchain comes first, then those that it builds for."""
    here, *others = machines
    glibcs = [one.system.glibc for one in (here, *others) if one.system.glibc]
    if not subdir_of(here.system.arch) or not here.system.glibc:
        message = "Toolchains can be fetched only for x86-64 and aarch64, with glibc."
        raise Refused("toolchain-unavailable", message, "Install your distribution's.")
    return Channel(min(glibcs), cancel, here.system.arch)


def quote(downloads: Sequence[Download], channel: Channel) -> Quote:
    """For the first that the channel has. It goes without any helper that the channel lacks."""
    subdir, first = subdir_of(channel.arch) or "", downloads[0]
    try:
        return Quote(first, channel.solve(first.specs(subdir)), channel)
    except Unsolvable as failure:
        evidence = failure.finding.evidence

    @functools.cache
    def solved(download: Download) -> tuple[Package, ...] | None:
        with contextlib.suppress(Unsolvable):
            return channel.solve(download.specs(subdir)) if download.name else ()
        return None

    helpers = [name for name in first.helpers if solved(Download(helpers=[name]))]
    for download in (one.replace(helpers=helpers) for one in downloads):
        parts = (Download(toolkit=download.toolkit), Download(gcc=download.gcc))
        # Asked apart, each part is asked about once, however many pairs it is in.
        if all(solved(part) is not None for part in parts) and (packages := solved(download)):
            return Quote(download, packages, channel, instead_of=first)
    others = ", or of anything else that would do" if downloads[1:] else ""
    message = f"{channel.label} does not have all of {first.label}{others}."
    raise Refused("toolchain-unavailable", message, "Use a fuller mirror, or none.", evidence)


def fetch(agreed: Quote, listener: Listener) -> Toolchain:
    """Whatever ends it early, no part of it is left to be found."""
    home, label = paths.toolchains_dir(), agreed.download.label
    final = home / unused_name(agreed.download.name, [one.name for one in toolchain_folders()])

    def on_bytes(count: int) -> None:
        detail = f"{size(count)} of {size(agreed.bytes)}"
        listener(Transfer(label, min(count / max(agreed.bytes, 1), 1), detail))

    listener(Output((f"Fetching {label}",)))
    with staging(home) as scratch:
        check_room(home, agreed.disk_bytes, f"Fetching {label}")
        prefix = agreed.channel.install(agreed.packages, scratch, final, on_bytes)
        _fit_to_this_system(prefix, final)
        raise_if_cancelled(agreed.channel.cancel)
        if not final.exists():  # or another llamakiln has fetched the same meanwhile
            prefix.rename(final)
    listener(Output((f"Fetched {label} into {final}",)))
    return read_toolchain(final)


def _fit_to_this_system(prefix: Path, final: Path) -> None:
    # conda writes the folder's name into GCC's specs, where a space or a % has a meaning.
    escaped = re.sub(r"[^\w/.-]", r"\\\g<0>", str(final))
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        write_atomically(specs, specs.read_bytes().replace(bytes(final), os.fsencode(escaped)))
    # Its git, and servers linked to its OpenSSL, then trust what the system trusts.
    bundle = next((path for path in _SYSTEM_CERTIFICATES if path.exists()), None)
    if bundle and (prefix / "ssl/cacert.pem").exists():
        link_atomically(prefix / "ssl/cacert.pem", bundle)
    for pattern in ("include/openssl", "lib/libssl.so*", "lib/libcrypto.so*"):
        for name in (path.relative_to(prefix) for path in prefix.glob(pattern)):
            link_atomically(prefix / OPENSSL_ALONE / name, Path("../..", name))


def fetch_if_agreed(
    downloads: Sequence[Download], channel: Channel, consent: Consent, listener: Listener
) -> Toolchain | None:
    offered = quote(downloads, channel)
    return fetch(offered, listener) if consent.ask(offered) else None
