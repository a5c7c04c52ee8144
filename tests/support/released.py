"""Prints what the llamakiln on the path offers to scripts: python released.py FOLDER MACHINE."""

import json
import os
import subprocess
import sys
from pathlib import Path

import typer

from llamakiln.cli.entry import application

QUESTIONS = """
plan --machine MACHINE
builds list
builds show absent
builds rollback
models
fit model.gguf --machine MACHINE
fit model.gguf --machine MACHINE --context 8192 --tensor-split 1,1,1
profile new chat --model model.gguf --context 4096
profile new chat --model model.gguf
profile set chat threads=2
profile set chat colour=red
profile list
profile show chat
profile duplicate chat other
profile remove other
profile starters
fit chat --machine MACHINE
fit chat --afresh --save --machine MACHINE
run chat --dry-run
ps
stop absent
explain failed.log
"""


def flags(group, prefix=""):
    found = {
        prefix: sorted(o for p in group.params for o in (*p.opts, *p.secondary_opts) if o[0] == "-")
    }
    for name, command in getattr(group, "commands", {}).items():
        found |= flags(command, f"{prefix} {name}".strip())
    return found


def keys(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, prefix)}
    if not isinstance(value, dict):
        return set()
    found = {f"{prefix}.cause={value['cause']}"} if "cause" in value else set()
    for key, item in value.items():
        found |= {f"{prefix}.{key}", *keys(item, f"{prefix}.{key}")}
    return found


def offered(folder, machine):
    """For each question its status, JSON keys and causes. The folder holds model.gguf."""
    Path(folder, "failed.log").write_text("cudaMalloc failed: out of memory\n")
    env = {**os.environ, "LLAMAKILN_HOME": str(Path(folder, "home"))}
    answers = {}
    for number, question in enumerate(QUESTIONS.strip().splitlines()):
        words = [str(machine) if word == "MACHINE" else word for word in question.split()]
        command = [sys.executable, "-m", "llamakiln", *words, "--json"]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, input=b"")
        found = sorted(keys(json.loads(done.stdout)))
        answers[f"{number}: {question}"] = [f"status={done.returncode}", *found]
    return {"flags": flags(typer.main.get_command(application())), "answers": answers}


if __name__ == "__main__":
    sys.stdout.write(json.dumps(offered(*sys.argv[1:]), indent=1) + "\n")
