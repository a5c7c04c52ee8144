"""Prints what the llamakiln on the path offers to scripts: python released.py FOLDER.

`prepare` in tests/cli/test_released.py fills that folder.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import typer

from llamakiln.cli.entry import application

QUESTIONS = """
plan --machine machine.json
builds list
builds show absent
builds rollback
models
fit model.gguf --machine machine.json
fit model.gguf --machine machine.json --context 8192 --tensor-split 1,1,1
profile new chat --model model.gguf --context 4096
profile new chat --model model.gguf
profile set chat threads=2
profile set chat colour=red
profile list
profile show chat
profile duplicate chat other
profile remove other
profile starters
fit chat --machine machine.json
fit chat --afresh --save --machine machine.json
run chat --dry-run
ps
stop absent
explain failed.log
inspect cuda.so --machine machine.json
build --source tree --ref b1 --cpu --name one
builds adopt mine --name two
builds list
builds show one
builds diff one two
builds use two
builds rollback
builds mark one excluded --machine machine.json
builds export one one.tar.gz
builds import one.tar.gz --name three
builds remove three --yes
builds prune --dry-run
profile import start.sh --name tiny
profile export tiny
profile key tiny
profile check tiny
verify one --profile tiny
run tiny --detach
ps
monitor tiny --samples 1
stop tiny
logs tiny --explain
runs
explain --profile tiny
report tiny
compare one two -p tiny --request requests.json
compare --matrix
tune tiny --budget 0.1s
upgrade --check
upgrade -p tiny --request requests.json
bisect --good b1 --bad b2 -p tiny --request requests.json
"""


NAMED_BY_THE_MACHINE = ("cmake_values",)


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
        found.add(f"{prefix}.{key}")
        if key not in NAMED_BY_THE_MACHINE:
            found |= keys(item, f"{prefix}.{key}")
    return found


def offered(folder):
    """For each question its status, JSON keys and causes."""
    env = {**os.environ, "LLAMAKILN_HOME": str(Path(folder, "home"))}
    answers = {}
    for number, question in enumerate(QUESTIONS.strip().splitlines()):
        words = question.split()
        command = [sys.executable, "-m", "llamakiln", *words, "--json"]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, input=b"")
        found = sorted(keys(json.loads(done.stdout)))
        answers[f"{number}: {question}"] = [f"status={done.returncode}", *found]
    return {"flags": flags(typer.main.get_command(application(["--help"]))), "answers": answers}


if __name__ == "__main__":
    sys.stdout.write(json.dumps(offered(sys.argv[1]), indent=1) + "\n")
