"""Real components from scripts/lab. One that is missing fails in CI, and skips elsewhere."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from devtools import lab
from devtools.lab.components import MODEL_FILE

# Tests get another HOME, but a package client needs the mirrors and certificates of the real one.
USERS_SETTINGS = {
    "HOME": str(Path.home()),
    "HF_ENDPOINT": "https://huggingface.co",
    **{name: value for name, value in os.environ.items() if name.startswith("HF_")},
}


def in_ci():
    return os.environ.get("CI", "").lower() in {"true", "1"}


def missing(what, how):
    (pytest.fail if in_ci() else pytest.skip)(f"needs {what}: {how}")


def component(name):
    """A test starts a download only in CI, or under `scripts/test --slow`."""
    if lab.is_fetched(name):
        return lab.fetch(name)
    if not (in_ci() or os.environ.get("LLAMAKILN_LAB_ON_DEMAND")):
        missing(name, f"run scripts/lab {name}")
    try:
        with mock.patch.dict(os.environ, USERS_SETTINGS):
            return lab.fetch(name)
    except lab.Unavailable as reason:
        missing(name, reason)


def program(name):
    """A program on PATH."""
    return Path(shutil.which(name) or missing(name, "install it, or run scripts/test"))


def model_file():
    return component("model") / MODEL_FILE


def ready_server():
    """A real llama-server of no particular generation: conda-forge's, or else the one on PATH."""
    if not lab.is_fetched("server-apr") and (found := shutil.which("llama-server")):
        return Path(found)
    return component("server-apr") / "bin" / "llama-server"
