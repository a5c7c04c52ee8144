"""The flags that a build accepts, and the generation of llama.cpp that they place it in."""

import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path

from llamakiln import paths
from llamakiln.findings import Fix, Refused
from llamakiln.llamacpp import options
from llamakiln.llamacpp.help import Flags, parse_help, probe_for
from llamakiln.models.forks import IK
from llamakiln.models.model import stamps
from llamakiln.models.setup import APRIL_2026, AUGUST_2025, FORKED_IN_2024, IK_LLAMA, NEWEST, Rules
from llamakiln.store.manifest import Build
from llamakiln.store.model_support import fork_of
from llamakiln.toolbox.documents import try_read, try_write
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.processes import Outcome, run
from llamakiln.toolbox.text import describe_exit, last_lines

_HELP_SECONDS = 60


def flags_of(build: Build, used: Iterable[str] = ()) -> Flags:
    """Asks the build once, and again whenever its server has been replaced.

    Where its help leaves one of the `used` flags in doubt, the program is tried on that flag.
    """
    cache = _cache_file(build)
    known = _cached_flags(cache, stamps(cache)) if cache.exists() else None
    flags = known or _from_help(build)
    for name in used:
        if flags.is_in_doubt(name) and (answer := ask(build, probe_for(name))).status:
            flags = flags.after_probe(name, answer.stderr)
    if flags is not known:
        try_write(cache, flags)
    return flags


def ask(build: Build, arguments: Iterable[str]) -> Outcome:
    """In an empty folder, since merely reading its arguments can make a fork write a log."""
    with tempfile.TemporaryDirectory() as folder:
        env = build.environment()
        return run([build.server, *arguments], timeout=_HELP_SECONDS, env=env, cwd=Path(folder))


def gives_help(outcome: Outcome) -> bool:
    """ik_llama.cpp ends its help with status 1."""
    return outcome.ok or bool(parse_help(outcome.stdout).of(options.MODEL))


def _from_help(build: Build) -> Flags:
    outcome = ask(build, [options.HELP.flag])
    if not gives_help(outcome):
        raise _does_not_start(build, outcome)
    flags = parse_help(outcome.stdout)
    return flags if flags.of(options.MODEL) else Flags()


def rules_of(build: Build | None) -> Rules:
    """The generation that a build's flags place it in."""
    flags = flags_of(build) if build else Flags()
    if build and flags.by_hand:
        return IK_LLAMA if fork_of(build) is IK else FORKED_IN_2024
    if not flags.flags or flags.of(options.LOAD_MODE):
        return NEWEST
    return APRIL_2026 if flags.of(options.OWN_FIT) else AUGUST_2025


@functools.lru_cache(maxsize=8)
def _cached_flags(cache: Path, _stamps: object) -> Flags | None:
    """The memory bars ask at every key, and a list of flags is slow to read."""
    return try_read(cache, Flags)


def _cache_file(build: Build) -> Path:
    try:
        status = build.server.stat()
    except OSError:
        raise Refused(
            "build-missing",
            f"The server of build {build.name} is gone from {build.server}.",
            "Choose another build, or install it again.",
        ) from None
    key = short_hash(build.server.resolve(), status.st_size, status.st_ctime_ns)
    return paths.cache_dir() / "flags" / f"{key}.json"


def _does_not_start(build: Build, outcome: Outcome) -> Refused:
    ending = "did not answer" if outcome.status is None else describe_exit(outcome.status)
    missing_library = "error while loading shared libraries" in outcome.stderr
    return Refused(
        "library-missing" if missing_library else "build-does-not-start",
        f"Build {build.name} does not start: llama-server {options.HELP.flag} {ending}.",
        Fix.by("verify", "Find out why.", build.name),
        last_lines(outcome.stderr, 3),
    )
