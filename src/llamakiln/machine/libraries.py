"""The libraries that llama.cpp uses if it finds them, and goes without if it does not."""

import platform
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from llamakiln.machine.model import Library, LibraryName
from llamakiln.machine.places import distinct, matching
from llamakiln.machine.toolkits import system_library_dirs

# For each, a header and the files that a program links.
CONTENTS: dict[LibraryName, tuple[str, tuple[str, ...]]] = {
    "openssl": ("openssl/ssl.h", ("libssl.so", "libcrypto.so")),
    "curl": ("curl/curl.h", ("libcurl.so",)),
    "nccl": ("nccl.h", ("libnccl.so",)),
}


def find_libraries(prefixes: Iterable[Path], root: Path = Path("/")) -> list[Library]:
    """The system's own first, then those in these prefixes."""
    includes = [root / "usr/include", root / f"usr/include/{platform.machine()}-linux-gnu"]
    folders = [root / folder.relative_to("/") for folder in system_library_dirs()]
    found = list(_among(includes, folders, None))
    for prefix in distinct((root / "usr/local", *prefixes)):
        found += _among([prefix / "include"], [prefix / "lib", prefix / "lib64"], prefix)
    return found


def _among(
    includes: Sequence[Path], folders: Sequence[Path], prefix: Path | None
) -> Iterator[Library]:
    for name, (header, (linked, *_)) in CONTENTS.items():
        folder = next((one for one in folders if (one / linked).exists()), None)
        if folder is None or not any((one / header).exists() for one in includes):
            continue
        if name != "openssl" or any(matching(folder, "libssl.so.[3-9]")):  # llama.cpp wants 3
            yield Library(name=name, include_dirs=includes, library_dir=folder, prefix=prefix)
