import re
import subprocess

import pytest

from llamakiln.cuda.elf import Elf
from support.builds import WITH_BLACKWELL, compile_c
from support.lab import program


def readelf(*arguments):
    command = [program("readelf"), "--wide", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_sections_agree(path):
    rows = re.findall(r"\[ *\d+\] (\S+) +(\S+) +(\w{8,}) (\w+) (\w+)", readelf("--sections", path))
    expected = [
        (name, *(int(number, 16) for number in numbers))
        for name, kind, *numbers in rows
        if kind != "NOBITS"
    ]
    with path.open("rb") as file:
        found = [(one.name, one.address, one.offset, one.size) for one in Elf(file).sections]
    assert [one for one in found if one[0] != ".symtab_shndx"] == expected
    return len(found)


def test_a_cuda_library_reads_as_readelf_reads_it():
    assert assert_sections_agree(WITH_BLACKWELL) > 10


@pytest.mark.parametrize("width", ["-m32", "-m64"])
def test_more_sections_than_the_header_can_count(tmp_path, width):
    code = "".join(f'asm(".section .s{number},\\"a\\"; .byte 0");' for number in range(70_000))
    assert assert_sections_agree(compile_c(tmp_path / "many.o", "-c", width, code=code)) > 70_000


@pytest.mark.parametrize("tags", ["enable", "disable"])
def test_what_a_library_asks_for(tmp_path, tags):
    options = ("-shared", "-lm", f"-Wl,-soname,libx.so.1,-rpath,/a:$ORIGIN,--{tags}-new-dtags")
    library = compile_c(tmp_path / "libx.so", *options)
    with library.open("rb") as file:
        linkage = Elf(file).linkage
    dynamic = readelf("--dynamic", library)
    assert list(linkage.needed) == re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert (linkage.soname, linkage.search_path) == ("libx.so.1", "/a:$ORIGIN")
    assert linkage.is_runpath == ("(RUNPATH)" in dynamic)
