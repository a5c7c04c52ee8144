"""A miniature llama.cpp that real CMake and nvcc build in seconds, with faults to plant in it.

Its llama-server answers like the real one of December 2026, at 200 tokens a second, for any file
that begins with GGUF. A CUDA build of it takes its cards from NVML, and so from the `nvml` fixture.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.lab import program
from support.once import made_once

TREE = Path(__file__).with_name("miniature_tree")
TOKENS_PER_SECOND = 200

RUN_FAULTS = {
    "none": "works",
    "crash": "aborts with a CUDA error block on its second request",
    "flaky": "crashes like that on every second start, counted for each commit and home",
    "hang": "never answers its second request, while /health stays fine",
    "slow": "generates at a quarter of the speed",
    "garbage": "generates GGGG",
    "no-kernel-image": "aborts on its first request, for want of code for the card",
    "out-of-memory": "exits while loading, for want of memory on the card",
    "never-ready": "loads for ever",
    "ignore-stop": "ignores SIGTERM and SIGINT",
}
BUILD_FAULTS = {
    "no-compile": "has an error in ggml.c",
    "slow-compile": "has a build step that takes minutes, for cancelling",
    "wrong-arch": "reports the architectures that it was given, and builds sm_75",
    "needs-driver": "links against libcuda.so.1, as the real one does",
    "needs-openmp": "uses OpenMP, as the real one does",
}
_MARK = b"planted-fault="


def source_tree(folder, fault="none"):
    """A copy of the tree, with no git history."""
    shutil.copytree(TREE, folder, dirs_exist_ok=True)
    plant(folder, fault)
    return folder


def plant(tree, fault):
    if fault not in RUN_FAULTS | BUILD_FAULTS:
        raise ValueError(f"The miniature has no fault named {fault}")
    (tree / "cmake/fault.cmake").write_text(f'set(FAULT "{fault}")\n')


def git(repository, *arguments):
    """Runs git, untouched by the user's configuration, and returns what it printed."""
    identity = ["-c", "user.name=Tests", "-c", "user.email=tests@example.invalid"]
    env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    command = ["git", "-C", repository, *identity, *arguments]
    return subprocess.check_output(command, env=env, text=True).strip()


def commit(repository, message, *, fault=None, files=None, tag=None):
    """Commit the tree as it stands, after writing `files` (path to text). Returns the full hash."""
    if fault:
        plant(repository, fault)
    for name, text in (files or {}).items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    git(repository, "add", "--all")
    git(repository, "commit", "--quiet", "--allow-empty", "--message", message)
    if tag:
        git(repository, "tag", tag)
    return git(repository, "rev-parse", "HEAD")


def history(folder, faults=("none",)):
    """A repository with a commit for each fault, tagged b1, b2, ... Returns their hashes."""
    source_tree(folder)
    git(folder, "init", "--quiet", "--initial-branch", "master")
    return [
        commit(
            folder,
            f"Change {number}",
            fault=fault,
            files={f"changes/{number}.txt": f"{number}\n"},
            tag=f"b{number}",
        )
        for number, fault in enumerate(faults, 1)
    ]


def build_by_hand(tree, folder, *options, architectures=None):
    """Build llama-server with CMake alone, as a user would. Returns the program."""
    if architectures:
        options += ("-DGGML_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={architectures}")
        options += (f"-DCMAKE_CUDA_COMPILER={program('nvcc')}",)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for arguments in (
        ["-S", tree, "-B", folder, "-G", "Ninja", "-DGGML_CCACHE=OFF", *options],
        ["--build", folder, "--target", "llama-server"],
    ):
        result = subprocess.run(["cmake", *arguments], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    return folder / "bin/llama-server"


def ready_server(folder, fault="none", *, architectures=None):
    """`folder`/bin/llama-server with its libraries, at once: compiled once, and then only copied.

    `architectures`, such as "120a-real;86-real", makes it a CUDA build.
    """
    if fault not in RUN_FAULTS:
        raise ValueError(f"{fault} is not a fault of a finished server")
    shutil.copytree(_compiled(architectures) / "bin", folder / "bin", symlinks=True)
    server = folder / "bin/llama-server"
    code = server.read_bytes()
    start = code.index(_MARK) + len(_MARK)
    name = fault.encode() + b"\0"
    server.write_bytes(code[:start] + name + code[start + len(name) :])
    return server


def _compiled(architectures):
    def compile_into(folder):
        options = ("-DLLAMA_BUILD_NUMBER=1", "-DLLAMA_BUILD_COMMIT=1a2b3c4")
        options += ("-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",)
        build_by_hand(TREE, folder, *options, architectures=architectures)

    sources = [path for path in TREE.rglob("*") if path.is_file()]
    variant = f"{architectures} {program('nvcc')}" if architectures else ""
    return made_once("miniature", sources, compile_into, variant)
