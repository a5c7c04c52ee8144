"""Comparing launches: what a program was really given, and what two command lines mean."""

import os
import subprocess
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from llamakiln.llamacpp.help import parse_help
from llamakiln.llamacpp.settings import arguments_in
from llamakiln.profiles.saved import create_profile, edit_profile, load_profile, profile_names
from llamakiln.store.manifest import Build, Manifest

HELP = Path(__file__).parents[1] / "data" / "help"
GENERATIONS = ("aug", "apr", "dec")


@cache
def flags(generation):
    """From the recorded --help of a real llama-server."""
    return parse_help((HELP / f"{generation}.txt").read_text())


def meaning(argv):
    """Options under one name each, in one order, less the address that llamakiln always gives."""
    options = []
    for option in arguments_in(argv):
        known = flags("dec").get(option.flag) or flags("apr").get(option.flag)
        negated = option.flag.startswith("--no-")
        options.append((known.names[0] if known and not negated else option.flag, option.values))
    defaults = (("--host", ("127.0.0.1",)), ("--port", ("8080",)))
    return sorted((option for option in options if option not in defaults), key=lambda o: o[0])


def recorder(folder, generation=None):
    """A llama-server that records its arguments, environment and folder, and has that --help."""
    folder.mkdir(parents=True, exist_ok=True)
    program = folder / "llama-server"
    show_help = f'[ "$1" = --help ] && exec cat "{HELP}/{generation}.txt"\n' if generation else ""
    program.write_text(
        f"#!/bin/sh\n{show_help}"
        '[ -n "$RECORD" ] || exit 0\n'
        'printf "%s\\0" "$@" > "$RECORD.argv"; env -0 > "$RECORD.env"; pwd > "$RECORD.cwd"\n'
    )
    program.chmod(0o755)
    return program


def recording_build(folder, generation, **manifest):
    server = recorder(folder / generation, generation)
    draft = Manifest(name=generation, created=datetime.now(UTC), referenced_server=server)
    return Build(path=server.parent, manifest=draft.replace(**manifest))


def really_run(command, folder):
    """Run something that starts a recorder. Returns the server's (argv, env, cwd)."""
    record = folder / "record"
    env = {**os.environ, "RECORD": str(record), "PATH": f"{folder}/bin:{os.environ['PATH']}"}
    subprocess.run(command, env=env, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    argv, variables = (
        record.with_suffix(ending).read_bytes().decode().split("\0")[:-1]
        for ending in (".argv", ".env")
    )
    record.with_suffix(".argv").unlink()
    cwd = Path(record.with_suffix(".cwd").read_text().removesuffix("\n"))
    return argv, dict(entry.split("=", 1) for entry in variables), cwd


def save_profile(name, profile):
    """Make a profile, or edit it into this one."""
    if name in profile_names():
        return edit_profile(name, load_profile(name).edits_to(profile))
    return create_profile(name, profile)
