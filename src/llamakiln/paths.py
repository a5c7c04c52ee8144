"""Where llamakiln keeps things. Nothing here creates a folder."""

import os
from pathlib import Path

import platformdirs

_APP = "llamakiln"


def _folder(kind: str, usual: str) -> Path:
    home = os.environ.get("LLAMAKILN_HOME")
    return Path(os.path.expanduser(home), kind).absolute() if home else Path(usual)  # noqa: PTH111


def config_dir() -> Path:
    """What the user edits: profiles and settings."""
    return _folder("config", platformdirs.user_config_dir(_APP))


def data_dir() -> Path:
    """What would be costly to lose: builds and results."""
    return _folder("data", platformdirs.user_data_dir(_APP))


def toolchains_dir() -> Path:
    """The toolkits, compilers and helpers that were fetched. Builds load libraries from here."""
    return data_dir() / "toolchains"


def cache_dir() -> Path:
    """What can be made again: sources, workspaces and indexes."""
    return _folder("cache", platformdirs.user_cache_dir(_APP))


def state_dir() -> Path:
    """What has happened: server records and logs."""
    return _folder("state", platformdirs.user_state_dir(_APP))


def after_a_move(path: Path, folder: Path) -> Path:
    """Where a path into one of our folders leads now, if it was recorded before they were moved."""
    owners = (_APP, "config", "data")
    for above in path.parents:
        if above.name == folder.name and above.parent.name in owners:
            moved = folder / path.relative_to(above)
            if os.path.exists(moved) and not os.path.exists(path):  # noqa: PTH110
                return moved
    return path


def tasks_dir() -> Path:
    return state_dir() / "tasks"


def bundled(name: str) -> Path:
    """A folder that ships with the product, in a wheel or in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_data" / name
    return installed if installed.is_dir() else package.parents[1] / name
