"""Python runs this at start-up, so a task's own process finds no more tools than its test does."""

import json
import os
import sys

if "llamakiln.detached" in sys.orig_argv:
    import pytest

    from support.channel import hide_installed

    hide_installed(pytest.MonkeyPatch(), **json.loads(os.environ["HIDDEN_TOOLS"]))
