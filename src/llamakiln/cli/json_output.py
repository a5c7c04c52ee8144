"""JSON for scripts, which need not wait for Rich to load."""

import json
import sys
from typing import Any

from pydantic_core import to_jsonable_python

from llamakiln.cli.fixes import in_words
from llamakiln.findings import Fix
from llamakiln.findings.finding import WHOLE_FIX


def print_json(value: Any, *, one_line: bool = False) -> None:
    """Values, paths and dates may appear anywhere inside."""
    data = to_jsonable_python(value, fallback=str, inf_nan_mode="null")
    _spell_fixes(data)
    sys.stdout.write(json.dumps(data, indent=None if one_line else 2) + "\n")
    sys.stdout.flush()


def _spell_fixes(data: Any) -> None:
    """A finding's `fix` gets its command."""
    if isinstance(data, dict):
        if WHOLE_FIX in data:
            data["fix"] = in_words(Fix.model_validate(data.pop(WHOLE_FIX)))
        data = list(data.values())
    for inner in data if isinstance(data, list) else ():
        _spell_fixes(inner)
