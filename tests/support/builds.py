"""Builds in the store, and binaries to inspect."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from llamakiln.store.adopt import adopt
from support import miniature
from support.lab import program

FATBINS = Path(__file__).parents[1] / "data" / "fatbins"
WITHOUT_BLACKWELL = FATBINS / "cuda13.3-sm86-sm89-ptx89.so"
WITH_BLACKWELL = FATBINS / "cuda13.3-sm86-sm120a.so"
UNEVEN = FATBINS / "cuda13.0-two-units-uneven.so"


def stored(name, fault="none", *, architectures=None, backend=None):
    """The miniature server, adopted. `backend` is a library to add as its CUDA plug-in."""
    with tempfile.TemporaryDirectory() as folder:
        server = miniature.ready_server(Path(folder), fault, architectures=architectures)
        if backend:
            shutil.copy(backend, server.with_name("libggml-cuda.so"))
        return adopt(server, name)


def tiny_model(folder):
    """All that the miniature server asks of a model."""
    path = folder / "tiny.gguf"
    path.write_bytes(b"GGUF" + bytes(60))
    return path


def compile_c(output, *options, code="int main(void) { return 0; }"):
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [program("gcc"), "-x", "c", "-", "-x", "none", "-Wl,--no-as-needed", *options]
    subprocess.run([*command, "-o", output], input=code, text=True, check=True)
    return output


def files_in(folder):
    """Everything under a folder but locks, for showing that nothing changed."""
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.name not in (".lock", ".sweep.lock") and (path.is_symlink() or path.is_file())
    }
