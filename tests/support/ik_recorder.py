"""Records what support.ik replays."""

import collections
import contextlib
import ctypes
import itertools
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from llamakiln.llamacpp import options
from llamakiln.llamacpp.help import parse_help, probe_for
from llamakiln.llamacpp.settings import Settings, as_written
from llamakiln.models.model import read_model
from llamakiln.models.setup import IK_LLAMA
from llamakiln.server import servers
from llamakiln.server.launch import spare_port
from llamakiln.server.preparing import arguments_for
from llamakiln.store.adopt import adopt
from support import lab, recordings
from support.ik import FOLDER
from support.launches import HELP
from support.models import sample_model
from support.serving import generate, launch_for

_UNLISTED = ("--n-predict", "--logit-bias", "--no-such-flag", "-mtp", "--spec-ngram-size-n")
_VALUES = ("-sm row", "-sm attn", "-sm graph", "-fa true", "-ngl all", "-ser 7", "-mla x")
_VALUES += ("--spec-type ngram-simple --spec-type ngram-mod",)
_SETTINGS = ("-c 5000 -np 3", "-c 16384 -ctk q8_0 -ctv q6_0", "-c 4096 -ctk q8_KV -np 2")
_SMALL_ONES_ONLY = ("-c 3000 -fa off", "-c 4096 -rtr", "-c 4096 --no-mmap", "-np 2")


def _parser(server, text):
    listed = parse_help(text)
    names = {*listed.by_name, *options.BY_FLAG, *_UNLISTED} - {"--help", "-h", "--usage"}
    asked = [probe_for(name) for name in sorted(names) if listed.is_in_doubt(name)]
    asked += [(*pair.split(), options.HELP.flag) for pair in _VALUES]
    for words in asked:
        done = subprocess.run([server, *words], capture_output=True, text=True)
        yield " ".join(words[:-1]), done.stderr.strip()


def _types(server):
    """Its number and name, the values and the bytes of a block, and a row's own bytes."""
    ggml = ctypes.CDLL(server.with_name("libggml.so"))
    ggml.ggml_type_name.restype, ggml.ggml_row_size.argtypes = ctypes.c_char_p, [ctypes.c_int] * 2
    for n in range(400):
        if (name := ggml.ggml_type_name(n)) and (block := ggml.ggml_blck_size(n)):
            yield n, name.decode(), block, ggml.ggml_type_size(n), ggml.ggml_row_size(n, 0)


def _log_of(server, argv, last):
    command = [server, *argv, "--no-warmup", "--log-disable", "--port", str(spare_port())]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(command, **output) as running:
        lines = list(itertools.takewhile(lambda line: last not in line, running.stdout))
        running.kill()
    return lines


def _memory(server, folder):
    cases = [(name, typed) for name in IK_LLAMA.checked_on for typed in _SETTINGS]
    for name, typed in (*cases, *(("smollm2", typed) for typed in _SMALL_ONES_ONLY)):
        model = lab.model_file() if name == "smollm2" else sample_model(folder, name)
        lines = _log_of(server, ["-m", model, *typed.split()], "graph splits")
        yield name, typed, "".join(line for line in lines if "buffer size =" in line)


def _splits(build, folder):
    """Where its layers went, on RPC workers, with our translation of a split in layers."""
    ports = [spare_port() for _ in range(3)]
    with contextlib.ExitStack() as stack:
        for port in ports:
            command = [build.program("rpc-server"), "-p", str(port)]
            stack.callback(subprocess.Popen(command, stdout=subprocess.DEVNULL).kill)
        time.sleep(1)
        for name in ("llama", "gemma3", "qwen3moe", "deepseek2", "gpt-oss"):
            model = sample_model(folder, name)
            n = read_model(model).layers + 1
            for typed in (
                f"-ts {n - n // 3},{n // 3} -c 8192",
                f"-ts {n // 4},{n // 2},{n - n // 4 - n // 2} -c 16384 -ub 2048",
                f"-ts {n - 4},4 -c 4096 --n-cpu-moe 10",
            ):
                settings = Settings.of(["-m", str(model), *shlex.split(typed)])
                workers = [f"127.0.0.1:{port}" for port in ports[: typed.count(",") + 1]]
                names = ",".join(f"RPC0[{worker}]" for worker in workers)
                devices = ("--rpc", ",".join(workers), "-dev", names)
                argv = as_written(arguments_for(settings, build)[0])
                lines = _log_of(build.server, [*argv, *devices, "--dry-run"], "ggml ctx size")
                placed = re.findall(r"default device in layer +\d+ to (\d)", "".join(lines))
                counts = list(collections.Counter(placed).values())
                yield name, typed, argv[argv.index("-ts") + 1], counts


def _served_log(server):
    """A start, and two prompts that begin alike, so that it quotes them."""
    launch = launch_for(server, lab.model_file(), "--log-disable")
    with servers.trial_server(launch) as running:
        client = servers.client_for(servers.wait_ready(running))
        for ending in ("It failed: CUDA error: out of memory", "Nobody may know."):
            generate(client, 20, f"{recordings.SECRET_PROMPT}\n{ending}", cache_prompt=True)
        time.sleep(0.5)
        return running.log.read_text().replace(str(lab.model_file().parent), "/models")


def _write(name, rows):
    (FOLDER / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def main(server):
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        folder, build = Path(name), adopt(server)
        text = subprocess.run([server, "--help"], capture_output=True, text=True).stdout
        (HELP / "ik.txt").write_text(text.replace(str(server), "llama-server"))
        _write("parser", _parser(server, text))
        _write("types", _types(server))
        _write("memory", _memory(server, folder))
        _write("splits", _splits(build, folder))
        (FOLDER / "server.log").write_text(_served_log(server))
        recordings.record("ik", server, "--log-disable")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
