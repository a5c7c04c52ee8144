"""Real builds of the miniature tree through the product."""

import psutil

from llamakiln.builder.choices import Choices
from llamakiln.builder.runner import run_build
from llamakiln.builder.source import source_from
from llamakiln.machine.detect import detect


def build(tree, name=None, *, ref=None, listener=lambda event: None, cancel=None, **choices):
    wanted = Choices(source=source_from(str(tree), ref), **choices)
    return run_build(detect(), wanted, name=name, listener=listener, cancel=cancel)


def processes_in(folder):
    """The living processes whose working folder is inside this one."""
    found = psutil.process_iter(["cwd", "status", "cmdline"])
    return [
        process.info["cmdline"]
        for process in found
        if (process.info["cwd"] or "").startswith(str(folder))
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def is_in_its_long_step(home):
    """Whether a build of a slow-compile tree has got that far."""
    return any("sleep" in words for words in processes_in(home))
