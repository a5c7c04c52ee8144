"""What a build is: its recipe, and the evidence. None always means "could not be read"."""

import os
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from llamakiln.cuda import elf
from llamakiln.cuda.architectures import Architecture
from llamakiln.cuda.binaries import head_of
from llamakiln.cuda.compatibility import Image
from llamakiln.machine.model import Compiler, Library, Toolkit
from llamakiln.toolbox.text import without_credentials
from llamakiln.values import Value

UPSTREAM = "https://github.com/ggml-org/llama.cpp"

SERVER = "llama-server"
APP = "llama"
"""Upstream's single program, in which the server is a command."""
PDL_PATCH = "disable-pdl"
GLIBC_PATCH = "glibc-math-headers"
TAILORING_PATCH = "tailoring"

Backend = Literal["cuda", "cpu"]

Moment = Annotated[datetime, Field(gt=datetime(1970, 1, 2), lt=datetime(9999, 1, 1))]
"""A time that can be shown in any zone, whatever an imported file claims."""


class Source(Value):
    location: str = UPSTREAM
    """A git URL, a folder or an archive."""
    ref: str | None = None
    """None means a URL's latest release, or a folder as it stands, edits included."""

    @property
    def is_remote(self) -> bool:
        """A URL, or git's short form for SSH: host:path."""
        return bool(re.match(r"[A-Za-z][\w+.-]*://|(\w[\w.-]*@)?\w[\w.-]+:", self.location))

    @property
    def public(self) -> Self:
        """Fit to be shown and recorded."""
        return self.replace(location=without_credentials(self.location))

    @property
    def label(self) -> str:
        where = without_credentials(self.location).removeprefix("https://github.com/")
        return f"{where} @ {self.ref}" if self.ref else where


class Tailoring(Value):
    """What a build is to serve, where that is not every model."""

    names: tuple[str, ...] = ()
    """Profiles, groups and models."""
    kernels: tuple[str, ...] = ()
    """What they could reach when they were read, as cuda/kernels.py names it."""
    doubts: tuple[str, ...] = ()
    """Why that includes whole kinds of kernel."""


class Recipe(Value):
    source: Source = Source()
    backend: Backend
    toolkit: Toolkit | None = None
    host_compiler: Compiler | None = None
    architectures: tuple[Architecture, ...] = ()
    patches: tuple[str, ...] = ()
    """In order: a built-in's id, a diff's path, pick:COMMIT, revert:COMMIT or pr:NUMBER."""
    programs: tuple[str, ...] = (SERVER,)
    options: dict[str, str] = {}
    """The user's own CMake options, which win over ours."""
    cpu_flags: tuple[str, ...] | None = None
    """The instructions that a build for other machines may use. None: this CPU's own."""
    compress: bool = True
    """False where a driver is too old to read compressed device code."""
    libraries: tuple[Library, ...] = ()
    """The optional ones that were found for it."""
    tailoring: Tailoring | None = None


class Revision(Value):
    """The source that was really compiled."""

    commit: str | None = None
    tag: str | None = None
    number: int | None = None
    """llama.cpp's build number: the count of commits."""
    subject: str = ""
    local_changes: tuple[str, ...] = ()
    """Files that differed from the commit, before any patch."""
    archive_sha256: str | None = None

    @property
    def label(self) -> str:
        name = self.tag or (self.commit or "")[:9] or "unversioned"
        return f"{name} with edits" if self.local_changes else name


class AppliedPatch(Value):
    id: str
    sha256: str
    """Of its diff, which the build keeps as patches/SHA256.diff."""
    state: Literal["applied", "already-applied", "not-needed"] = "applied"


class Cpu(Value):
    arch: str
    native: bool | None = None
    """GGML_NATIVE: compiled for the very CPU that built it."""
    flags: tuple[str, ...] | None = None
    """The instructions it needs, named as in /proc/cpuinfo."""


class ContainerGroup(Value):
    """Containers that hold the same images. A sound build has one such group."""

    images: tuple[Image, ...]
    count: int = Field(ge=1, le=100_000)


class Architectures(Value):
    asked: tuple[Architecture, ...] = ()
    sass: tuple[str, ...] = ()
    """Found in the binaries, as in sm_120a; likewise `ptx`, as in compute_89."""
    ptx: tuple[str, ...] = ()
    containers: tuple[ContainerGroup, ...] = ()


class Manifest(Value):
    format: int = 1
    name: str
    created: Moment
    origin: Literal["built", "adopted", "referenced"] = "built"
    referenced_server: Path | None = None
    """A package manager's llama-server, which stays where it is."""
    adopted_from: Path | None = None
    recipe: Recipe | None = None
    revision: Revision = Revision()
    patches: tuple[AppliedPatch, ...] = ()
    cmake_args: tuple[str, ...] = ()
    cmake_values: dict[str, str] = {}
    """The effective values, from CMakeCache.txt."""
    compilers: tuple[str, ...] = ()
    """Those that signed the binaries."""
    cpu: Cpu | None = None
    architectures: Architectures = Architectures()
    model_architectures: tuple[str, ...] | None = None
    runtime_switches: tuple[str, ...] | None = None
    """The GGML_CUDA_* variables that its code reads, such as GGML_CUDA_PDL."""
    kernels: tuple[str, ...] | None = None
    """Those that a tailored build's binaries hold. Here, None means a full build."""
    kernels_left_out: tuple[str, ...] = ()
    """Those that abort in their place."""
    source_sha256: str | None = None
    """Of a tailored build: its whole source, with every patch but the tailoring."""
    https: bool | None = None
    web_ui: bool | None = None
    nccl: bool | None = None
    library_dirs: tuple[Path, ...] = ()
    """Where its toolkit's libraries were. Never a stubs folder or one of the system's."""
    files: dict[str, str] = {}
    """The SHA-256 of each binary and library, by its path within the build.

    Those of a referenced build are outside it, so their paths are absolute.
    """
    links: dict[str, str] = {}
    """The symbolic links beside them, such as bin/libllama.so.0, and what each points to."""
    seconds: float | None = None

    @property
    def toolkit(self) -> Toolkit | None:
        return self.recipe.toolkit if self.recipe else None

    def has_source_of(self, other: "Manifest") -> bool:
        return self.source_sha256 is not None and self.source_sha256 == other.source_sha256


class Build(Value):
    """A finished build in the store."""

    path: Path
    manifest: Manifest

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def bin(self) -> Path:
        return self.path / "bin"

    @property
    def server(self) -> Path:
        return self.manifest.referenced_server or self.bin / SERVER

    @property
    def binary(self) -> Path:
        """The server's code. For an adopted `llama`, the server is only a script that starts it."""
        is_script = not head_of(self.server).startswith(elf.MAGIC)
        return self.bin / APP if is_script and f"bin/{APP}" in self.manifest.files else self.server

    @property
    def log(self) -> Path:
        return self.path / "build.log"

    @property
    def has_cuda(self) -> bool:
        return bool(self.manifest.architectures.sass or self.manifest.architectures.ptx)

    def program(self, name: str) -> Path | None:
        """Another of llama.cpp's programs, where this build has it."""
        path = self.server.parent / name
        return path if path.is_file() else None

    def library_path(self, inherited: str = "") -> str:
        """LD_LIBRARY_PATH for its programs: its own and its toolkit's, then the user's."""
        own = [] if self.manifest.referenced_server else [self.bin]
        folders = [str(folder) for folder in (*own, *self.manifest.library_dirs) if folder.is_dir()]
        # An empty entry would mean the working folder.
        return ":".join(dict.fromkeys([*folders, *filter(None, inherited.split(":"))]))

    def environment(self, own: Mapping[str, str] | None = None) -> dict[str, str]:
        """For asking one of its programs a question, which no stray LLAMA_* variable may sway."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        env |= own or {}
        return env | {"LD_LIBRARY_PATH": self.library_path(env.get("LD_LIBRARY_PATH", ""))}
