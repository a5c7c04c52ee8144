"""The miniature llama.cpp with kernels to leave out, and models that need them."""

import shutil
import subprocess
import sys
from pathlib import Path

from support import miniature
from support.failing import saved_profile
from support.lab import program
from support.models import transformer, write_gguf
from support.upstream import answer

CUDA = "ggml/src/ggml-cuda"


def tailorable(folder):
    """A repository, tagged b1, whose backend multiplies Q4_K, Q6_K and Q8_0."""
    shutil.copytree(Path(__file__).with_name("miniature_instances"), folder / CUDA)
    miniature.history(folder)
    return folder


def model_in(folder, tensor_type, **shape):
    metadata, tensors = transformer(**shape)
    typed = {
        name: (size, "F32" if len(size) == 1 else tensor_type)
        for name, (size, _) in tensors.items()
    }
    return write_gguf(folder / f"{tensor_type}.gguf", "llama", metadata, typed)


def profile_in(folder, name, tensor_type, **settings):
    return saved_profile(folder, name, model=model_in(folder, tensor_type), **settings)


def built(source, *more, status=0):
    tools = ("--arch", "86-real", "--toolkit", program("nvcc"))
    return answer("build", "--source", source, *tools, *more, status=status)


def multiply(build, type_number):
    """Call the build's own dispatcher, in a process that may abort."""
    code = (
        "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).ggml_cuda_multiply(int(sys.argv[2])))"
    )
    argv = [sys.executable, "-c", code, build.bin / "libggml-cuda.so", str(type_number)]
    return subprocess.run(argv, capture_output=True, text=True, env=build.environment())
