"""What a real ik_llama.cpp answered, and a build that gives the same answers.

To record again, from a CPU build that has rpc-server, and in an empty home:
PYTHONPATH=scripts:tests python -m support.ik_recorder PATH/llama-server
"""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path

from llamakiln.store import builds
from llamakiln.store.evidence import with_evidence
from llamakiln.store.manifest import Manifest
from llamakiln.toolbox.staging import staging
from support.builds import compile_c
from support.launches import HELP
from support.models import transformer, write_gguf

FOLDER = Path(__file__).parents[1] / "data/ik"

_SERVER = """\
#!{python} -IS
import json, sys
given, answers = " ".join(sys.argv[1:]), map(json.loads, open({answers!r}))
if given == "--help":
    sys.exit(print(open({help!r}).read()) or 1)
for arguments, said in answers:
    if f" {{arguments}} " in f" {{given}} ":
        print(said, file=sys.stderr)
sys.exit(1)
"""


def recorded(name):
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text().splitlines()]


def type_names_in_c():
    names = ", ".join(f'"{name}"' for _, name, *_ in recorded("types"))
    return f"const char *ggml_type_names[] = {{{names}}};\n"


def stored_ik(name="ik", **manifest):
    """It answers about its flags and holds the names of its types, and serves nothing."""
    with staging(builds.builds_dir()) as folder:
        compile_c(folder / "bin/libggml.so", "-shared", "-fPIC", code=type_names_in_c())
        server = folder / "bin/llama-server"
        files = {"answers": str(FOLDER / "parser.jsonl"), "help": str(HELP / "ik.txt")}
        server.write_text(_SERVER.format(python=sys.executable, **files))
        server.chmod(0o755)
        outline = Manifest(name=name, created=datetime.now(UTC), origin="adopted")
        return builds.publish(folder, with_evidence(outline, folder).replace(**manifest))


def write_iks_quant(path, **shape):
    """A model whose embeddings are IQ4_K_R4, which takes as much room as Q4_K."""
    metadata, tensors = transformer(**shape)
    tensors["token_embd.weight"] = (tensors["token_embd.weight"][0], "Q4_K")
    write_gguf(path, "llama", metadata, tensors)
    entry = b"token_embd.weight" + (2).to_bytes(4, "little")
    with path.open("r+b") as file:
        file.seek(file.read(1 << 16).index(entry) + len(entry) + 16)
        file.write((339).to_bytes(4, "little"))
    return path
