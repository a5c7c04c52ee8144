"""Each kernel's machine code, as NVIDIA's own cuobjdump takes it out of a binary."""

import hashlib
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from elftools.elf.elffile import ELFFile

# nvcc names what is private to a file after that file.
_OF_ITS_FILE = re.compile(
    r"\d+_(GLOBAL__N_|INTERNAL)_[0-9a-f]{8}_\d+_\w+?_[0-9a-f]{8}(_\d{3,}(?=\d\d))?"
)
ONLY_TRAPS = "prints a message and traps"
_TRAP, _EXIT, _LONGEST_STUB = 0x95C, 0x94D, 1024
"""Opcodes from Volta on, and bytes."""


def kernels_in(binary, cuobjdump):
    """From a kernel's mangled name to the SHA-256 of its code, once for each file that has it."""
    found = defaultdict(set)
    with tempfile.TemporaryDirectory() as folder:
        argv = [cuobjdump, "--extract-elf", "all", Path(binary).absolute()]
        subprocess.run(argv, cwd=folder, check=True, capture_output=True)
        for cubin in Path(folder).iterdir():
            with cubin.open("rb") as file:
                for section in ELFFile(file).iter_sections():
                    if section.name.startswith(".text."):
                        name = _OF_ITS_FILE.sub("", section.name.removeprefix(".text."))
                        found[name].add(_identity(section.data()))
    return dict(found)


def _identity(code):
    """llama.cpp's NO_DEVICE_CODE stubs hold the places of their messages, which vary by file."""
    opcodes = {int.from_bytes(code[n : n + 2], "little") & 0xFFF for n in range(0, len(code), 16)}
    only_traps = _TRAP in opcodes and _EXIT not in opcodes and len(code) <= _LONGEST_STUB
    return ONLY_TRAPS if only_traps else hashlib.sha256(code).hexdigest()


def differing(tailored, full):
    """The kernels of a tailored build that the full one lacks, or has with other code."""
    return sorted(name for name, code in tailored.items() if not code <= full.get(name, set()))
