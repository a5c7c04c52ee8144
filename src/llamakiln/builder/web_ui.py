"""The web UI, which llama.cpp downloads while it builds, kept for the next build of that commit."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from llamakiln import paths
from llamakiln.store.cmake_cache import is_on
from llamakiln.store.manifest import Recipe, Revision
from llamakiln.toolbox.staging import discard, staging

_STAMP = ".ui-stamp"  # where this matches the build number, llama.cpp does not download
_KEPT = 30
WITHOUT_WEB_UI = {"LLAMA_USE_PREBUILT_UI": "OFF", "LLAMA_BUILD_UI": "OFF"}


def is_wanted(recipe: Recipe) -> bool:
    options = recipe.options
    downloads = is_on(options.get("LLAMA_USE_PREBUILT_UI", "ON"))
    return is_on(options.get("LLAMA_BUILD_WEBUI", "ON")) and (
        downloads or is_on(options.get("LLAMA_BUILD_UI", ""))
    )


@contextlib.contextmanager
def kept_for(revision: Revision, recipe: Recipe, build_dir: Path) -> Iterator[None]:
    """Around the compiling. A build that then fails has still downloaded it."""
    key = revision.commit or revision.archive_sha256
    kept = paths.cache_dir() / "web-ui" / key if key and is_wanted(recipe) else None
    if kept and kept.is_dir():
        shutil.copytree(kept, build_dir, dirs_exist_ok=True)
    try:
        yield
    finally:
        if kept and not kept.is_dir():
            with contextlib.suppress(OSError):  # it only saves a download
                _keep(build_dir, kept)


def _keep(build_dir: Path, kept: Path) -> None:
    stamp = next(build_dir.rglob(_STAMP), None)
    if stamp is None:
        return
    with staging(kept.parent) as staged:
        copy = staged / stamp.relative_to(build_dir)
        shutil.copytree(stamp.with_name("dist"), copy.with_name("dist"))
        shutil.copyfile(stamp, copy)
        staged.rename(kept)
    by_age = sorted(kept.parent.glob("[!.]*"), key=lambda folder: folder.stat().st_mtime)
    for old in by_age[:-_KEPT]:
        discard(old)
