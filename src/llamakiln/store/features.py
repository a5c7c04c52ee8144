"""What llama.cpp goes without, with at most a warning, when it cannot find or fetch it."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from llamakiln.cuda.elf import Damaged, Elf
from llamakiln.cuda.loader import is_ggml_family
from llamakiln.store.manifest import Build

Feature = Literal["https", "web_ui", "nccl"]

NAMES: dict[str, str] = {"https": "HTTPS", "web_ui": "web UI", "nccl": "NCCL"}
WITHOUT: dict[Feature, str] = {
    "https": "no HTTPS, so it cannot download a model or serve with a certificate",
    "web_ui": "no web UI, so it answers programs but shows a browser nothing",
    "nccl": "no NCCL, so split mode tensor is slower than it could be",
}

# The libraries that give each, then texts that are compiled in only with it, and only without.
_SIGNS: dict[Feature, tuple[tuple[str, ...], tuple[bytes, ...], tuple[bytes, ...]]] = {
    "https": (
        ("libssl.", "libcurl"),
        (b"SSL routines",),
        (b"HTTPS is not supported", b"built without CURL"),
    ),
    "web_ui": (
        (),
        (b"Cross-Origin-Embedder-Policy", b"gzip is not supported by this browser"),
        (b"/v1/chat/completions",),  # in every server, so this counts only without the others
    ),
    "nccl": (("libnccl.",), (), (b"NCCL not compiled in",)),
}


def features_in(files: Iterable[Path]) -> dict[Feature, bool | None]:
    """From the binaries themselves, since an option says only what was asked for."""
    found: dict[Feature, bool | None] = dict.fromkeys(_SIGNS)
    for path in (one for one in files if is_ggml_family(one.name)):
        with contextlib.suppress(OSError, Damaged), path.open("rb") as file:
            binary = Elf(file)
            for feature, (libraries, with_it, without_it) in _SIGNS.items():
                if found[feature]:
                    continue
                links_it = any(name.startswith(libraries) for name in binary.linkage.needed)
                if links_it or any(map(binary.mentions, with_it)):
                    found[feature] = True
                elif any(map(binary.mentions, without_it)):
                    found[feature] = False
    return found


def has_feature(build: Build, feature: Feature) -> bool | None:
    """A manifest from before these were recorded does not say, but its binaries do."""
    recorded: bool | None = getattr(build.manifest, feature)
    if recorded is not None:
        return recorded
    return features_in(build.path / name for name in build.manifest.files)[feature]


def lacks_in_words(build: Build) -> str:
    """For the end of a sentence that says it was built. NCCL matters to few, and is left out."""
    lacking = [NAMES[one] for one in ("https", "web_ui") if getattr(build.manifest, one) is False]
    return f", but no {' or '.join(lacking)}" if lacking else ""
