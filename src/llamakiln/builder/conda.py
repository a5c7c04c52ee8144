"""Packages from conda-forge, without conda."""

import json
import os
import platform
import re
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamakiln import paths
from llamakiln.findings import Refused
from llamakiln.findings.errors import MAKE_ROOM
from llamakiln.toolbox import downloading
from llamakiln.toolbox.preferences import load_preferences, preferences_path
from llamakiln.toolbox.processes import Outcome, run
from llamakiln.toolbox.text import last_lines, without_credentials
from llamakiln.values import Value, Version

CONDA_FORGE = "conda-forge"

_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_ATTEMPTS = 4
_NOT_DAMAGE = re.compile(
    r"response body|sending request|HTTP status|redirect|os error (13|30|32|1[01]\d)\)"
)
"""The errors are those of permissions and sockets. A garbled file name gives others."""


class Package(Value):
    name: str
    version: str
    build: str
    bytes: int
    licence: str

    @property
    def is_nvidias(self) -> bool:
        return "NVIDIA" in self.licence


class Unsolvable(Refused):
    """The channel answered, and has no such set of packages."""


def subdir_of(arch: str) -> str | None:
    return _SUBDIRS.get(arch)


@dataclass(frozen=True)
class Channel:
    glibc: Version
    """Of the oldest system that has to run the packages, or what they compile."""
    cancel: threading.Event | None = None
    arch: str = field(default_factory=platform.machine)
    address: str = field(default_factory=lambda: load_preferences().conda_mirror or CONDA_FORGE)
    index: Path = field(default_factory=lambda: paths.cache_dir() / "conda-index")
    driver_cuda: Version | None = None

    @property
    def label(self) -> str:
        return without_credentials(self.address)

    def solve(self, specs: Iterable[str]) -> tuple[Package, ...]:
        """These packages, with all that they need."""
        return self._packages(self._ask({"specs": list(specs)}))

    def install(
        self,
        packages: Sequence[Package],
        scratch: Path,
        final: Path,
        on_bytes: Callable[[int], object] = lambda _: None,
    ) -> Path:
        """A prefix inside `scratch`, which works once it has been renamed to `final`."""
        request = {
            "specs": [f"{one.name} =={one.version} {one.build}" for one in packages],
            "names": [one.name for one in packages],
            "into": str(scratch / "prefix"),
            "packages": str(scratch / "packages"),
            "final": str(final),
        }
        counts: list[int] = []

        def on_line(line: str) -> None:
            if line.isdecimal():
                counts.append(int(line))
                on_bytes(int(line))

        for _ in range(_ATTEMPTS):  # one connection in hundreds stalls, and whole packages are kept
            counts.clear()
            answer = self._ask(request, on_line)
            if not (answer.timed_out and any(counts)):
                break
        self._packages(answer)
        return scratch / "prefix"

    def _ask(
        self, request: dict[str, Any], on_line: Callable[[str], object] | None = None
    ) -> Outcome:
        system = {"__unix": "0", "__linux": "4.18", "__glibc": str(self.glibc)}
        system |= {"__cuda": str(self.driver_cuda)} if self.driver_cuda else {}
        where = {"channel": self.address, "index": str(self.index)}
        whole = request | where | {"subdir": subdir_of(self.arch), "system": system}
        return run(
            [sys.executable, "-Pm", "llamakiln.builder.conda_worker"],
            # Not an argument, which `ps` would show with a mirror's password in it.
            env=os.environ | {"LLAMAKILN_CONDA_REQUEST": json.dumps(whole)},
            silence=downloading.SILENT_SECONDS,
            cancel=self.cancel,
            on_line=on_line,
        )

    def _packages(self, outcome: Outcome) -> tuple[Package, ...]:
        answer = json.loads(outcome.stdout) if outcome.ok else {"failure": outcome.stderr}
        if "packages" in answer:
            return tuple(map(Package.model_validate, answer["packages"]))
        if "unsolvable" in answer:
            message = f"{self.label} does not have that for this machine."
            raise Unsolvable("toolchain-unavailable", message, evidence=answer["unsolvable"])
        raise self._failure(answer["failure"])

    def _failure(self, whole: str) -> Refused:
        said = without_credentials(last_lines(whole))
        if re.search(r"No space left|quota exceeded|File too large", said):
            return Refused(
                "disk-full", "The disk filled up, so nothing was installed.", MAKE_ROOM, said
            )
        # A package is unpacked as it comes, so damage shows in many ways before its checksum does.
        if "package cache" in whole and not _NOT_DAMAGE.search(whole):
            message = f"A package from {self.label} is damaged, so nothing was installed."
            return Refused("download-damaged", message, "Try again, or use another mirror.", said)
        advice = f"Check the network and HTTPS_PROXY, or set conda_mirror in {preferences_path()}"
        if "certificate" in said.lower():
            advice = "Add its certificate to the system's, or name a bundle in SSL_CERT_FILE."
        message = f"Cannot download from {self.label}, so nothing was installed."
        return Refused("download-failed", message, advice, said)
