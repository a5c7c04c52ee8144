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


def kernels_in(binary, cuobjdump):
    """From a kernel's mangled name to the SHA-256 of its code. Several files may each have one."""
    found = defaultdict(set)
    with tempfile.TemporaryDirectory() as folder:
        argv = [cuobjdump, "--extract-elf", "all", Path(binary).absolute()]
        subprocess.run(argv, cwd=folder, check=True, capture_output=True)
        for cubin in Path(folder).iterdir():
            with cubin.open("rb") as file:
                for section in ELFFile(file).iter_sections():
                    if section.name.startswith(".text."):
                        name = _OF_ITS_FILE.sub("", section.name.removeprefix(".text."))
                        found[name].add(hashlib.sha256(section.data()).hexdigest())
    return dict(found)


def differing(tailored, full):
    """The kernels of a tailored build that the full one lacks, or has with other code."""
    return sorted(name for name, code in tailored.items() if not code <= full.get(name, set()))
