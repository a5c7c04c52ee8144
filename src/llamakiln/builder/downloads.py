"""What can be fetched, and about how large it is, known without the network."""

from llamakiln.cuda import releases
from llamakiln.machine.model import Compiler, Toolkit
from llamakiln.toolbox.text import listed, size
from llamakiln.values import Value, Version

_MB = 1_000_000

# Megabytes on x86-64, for the releases that have been fetched whole.
_TOOLKITS = {"12.1": 330, "12.2": 339, "12.4": 326, "12.6": 352, "12.8": 634, "12.9": 634}
_TOOLKITS |= {"13.1": 520}
_GCCS = {9: 117, 10: 120, 11: 124, 12: 130, 13: 152, 14: 163, 15: 172}
_HELPERS = {"git": 56, "ccache": 10, "openssl": 5}
_SHARE_OF_THE_RUNTIME = 0.83

_NAMES = {"openssl": "OpenSSL"}
_FIRST_TOOLKIT = Version.of(12, 0)
_TOOLKIT_PARTS = ("cuda-cudart-dev", "cuda-driver-dev", "cuda-nvml-dev", "libcublas-dev")
# Old enough for the toolkits' math headers, and for builds that go to other machines.
_NEWEST_SYSROOT = Version.of(2, 28)


class Download(Value):
    toolkit: Version | None = None
    """A release. With a third number, no earlier nvcc of that release will do."""
    gcc: int | None = None
    helpers: tuple[str, ...] = ()
    runtime: Version | None = None
    """A release whose libraries alone are wanted, for a build made elsewhere."""

    @property
    def has_compilers(self) -> bool:
        return bool(self.toolkit or self.gcc)

    @property
    def is_proven(self) -> bool:
        """Whether its toolkit has been fetched whole. A mirror may lack parts of the others."""
        return self.toolkit is None or str(self.toolkit.release) in _TOOLKITS

    @property
    def bytes(self) -> int:
        megabytes = sum(_HELPERS[name] for name in self.helpers)
        if self.toolkit:
            megabytes += _toolkit_megabytes(self.toolkit)
        if self.runtime:
            megabytes += round(_toolkit_megabytes(self.runtime) * _SHARE_OF_THE_RUNTIME)
        if self.gcc:
            megabytes += _GCCS.get(self.gcc, max(_GCCS.values()))
        return megabytes * _MB

    @property
    def label(self) -> str:
        parts = [
            self.toolkit and f"CUDA {self.toolkit.release}",
            self.runtime and f"the CUDA {self.runtime.release} runtime",
            self.gcc and f"GCC {self.gcc}",
        ]
        return listed([*filter(None, parts), *(_NAMES.get(one, one) for one in self.helpers)])

    @property
    def offer(self) -> str:
        return f"Fetch {self.label} (about {size(self.bytes)}), with no sudo."

    @property
    def name(self) -> str:
        parts = [
            f"cuda{self.toolkit.release}" if self.toolkit else "",
            f"cuda{self.runtime.release}-runtime" if self.runtime else "",
            f"gcc{self.gcc}" if self.gcc else "",
        ]
        return "-".join(filter(None, parts)) or "-".join(self.helpers)

    def as_json(self) -> dict[str, object]:
        toolkit = str(self.toolkit.release) if self.toolkit else None
        return {"toolkit": toolkit, "gcc": self.gcc, "helpers": self.helpers, "bytes": self.bytes}

    def specs(self, subdir: str) -> list[str]:
        # OpenSSL 4 is a library of another name, which no system that we export to has yet.
        specs = ["openssl <4" if name == "openssl" else name for name in self.helpers]
        if self.toolkit:
            # Unlike cuda-nvcc, this one brings no GCC along.
            nvcc = f"cuda-nvcc-impl >={self.toolkit}"
            specs += [f"cuda-version {self.toolkit.release}.*", nvcc, *_TOOLKIT_PARTS]
        if self.runtime:
            specs += [f"cuda-version {self.runtime.release}.*", "cuda-cudart", "libcublas"]
        if self.gcc:
            specs += [f"gxx_impl_{subdir} {self.gcc}.*", f"sysroot_{subdir} <={_NEWEST_SYSROOT}"]
        return specs


def _toolkit_megabytes(version: Version) -> int:
    def distance(known: str) -> tuple[int, int]:
        other = Version.parse(known)
        return abs(other.major - version.major), abs(other.minor - version.minor)

    return _TOOLKITS[min(_TOOLKITS, key=distance)]


def fetchable_releases() -> list[Version]:
    return [one.version for one in releases.RELEASES if one.version >= _FIRST_TOOLKIT]


def fetchable_toolkits() -> list[Toolkit]:
    """As the planner would see them. None is an nvcc that is known to miscompile."""
    versions = (releases.first_sound(release) for release in fetchable_releases())
    return [Toolkit(version=one, nvcc=f"cuda{one.release}/bin/nvcc") for one in versions]


def fetchable_compilers() -> list[Compiler]:
    return [
        Compiler(
            family="gcc",
            version=Version.of(major),
            cc=f"gcc{major}/bin/gcc",
            cxx=f"gcc{major}/bin/g++",
            glibc=_NEWEST_SYSROOT,
        )
        for major in _GCCS
    ]
