"""A bug of ours, turned into an apology and a file that a maintainer can use."""

import contextlib
import errno
import os
import platform
import re
import tempfile
import traceback
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from llamakiln import __version__, paths
from llamakiln.findings import BadInput, KilnError
from llamakiln.findings.errors import from_os_error
from llamakiln.toolbox.text import first_line, is_utf8, with_bytes_escaped

KEPT_CRASHES = 20


def as_kiln_error(failure: BaseException) -> KilnError:
    """Any failure in the user's terms. What we did not foresee is a bug."""
    if isinstance(failure, KilnError):
        return failure
    if isinstance(failure, OSError):
        return from_os_error(failure)
    # Before Python 3.13, Path.resolve reports a link that loops as a RuntimeError.
    reason = failure.__context__ if type(failure) is RuntimeError else None
    if isinstance(reason, OSError) and reason.errno == errno.ELOOP:
        return from_os_error(reason)
    if name := _unrecordable_name(failure):
        message = f"{with_bytes_escaped(name)} is not valid UTF-8, so it cannot be recorded."
        return BadInput("name-invalid", message, "Rename it, or reach it through a link.")
    return _as_internal_error(failure)


def _unrecordable_name(failure: BaseException | None) -> str | None:
    """Records are JSON and TOML, which hold only Unicode. Only the text that was refused counts."""
    while failure:
        refused: Sequence[object] = []
        if isinstance(failure, UnicodeEncodeError):
            refused = re.split(r"[\"\n]", failure.object)
        elif isinstance(failure, ValidationError):
            refused = [problem["input"] for problem in failure.errors()]
        for text in refused:
            if isinstance(text, str) and not is_utf8(text):
                return text
        failure = failure.__cause__
    return None


def _as_internal_error(failure: BaseException) -> KilnError:
    """The traceback is saved without arguments or variables, which may hold keys."""
    heading = f"llamakiln {__version__}, Python {platform.python_version()}, {platform.platform()}"
    saved = _save(f"{heading}\n\n{''.join(traceback.format_exception(failure))}")
    fix = f"Please report it, with the traceback in {saved}" if saved else "Please report it."
    evidence = first_line(f"{type(failure).__name__}: {failure}")
    return KilnError("internal-error", "Sorry: llamakiln has met a bug of its own.", fix, evidence)


def _save(text: str) -> Path | None:
    crashes = paths.state_dir() / "crashes"
    with contextlib.suppress(OSError):
        crashes.mkdir(parents=True, exist_ok=True)
        for old in sorted(crashes.glob("*.log"), reverse=True)[KEPT_CRASHES - 1 :]:
            old.unlink()
    prefix = f"llamakiln-{datetime.now():%Y%m%d-%H%M%S}-"
    for folder in (crashes, None):  # None is the system's temporary folder
        with contextlib.suppress(OSError):
            descriptor, name = tempfile.mkstemp(".log", prefix, folder)
            with os.fdopen(descriptor, "w", errors="backslashreplace") as file:
                file.write(text)
            return Path(name)
    return None
