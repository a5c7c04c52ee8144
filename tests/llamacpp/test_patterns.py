import re
import subprocess

import pytest

from llamakiln.llamacpp.patterns import common_form
from support.lab import model_file

SOUND = [
    ".*exps", "a**", "a*+", "a{2}", "a}", "a]", "(?!a)b", "(?:a)", r"\q", r"\_", "[[:digit:]]",
    "[^]", "[]", r"(a)\1", "a|", "[0-9-a]", r"\A", "[[a]", r"[a\]{]", r"\{",
]  # fmt: skip
BROKEN = [
    "(", "a)", "[a", "*exps", "a{", "a{x}", "a{2", "(?<!a)b", "(?P<n>a)", "(?i)A", "(?>a)", "(?#a)",
    "a\\", "[z-a]", "[[:foo:]]", r"\1", "|*", r"[\d-z]", r"\x",
]  # fmt: skip


@pytest.mark.parametrize("pattern", SOUND)
def test_what_cpp_reads_is_read(pattern):
    assert re.compile(common_form(pattern))


@pytest.mark.parametrize("pattern", BROKEN)
def test_what_cpp_refuses_is_refused(pattern):
    with pytest.raises(ValueError, match=r"\w"):
        common_form(pattern)


def test_a_pattern_keeps_its_meaning():
    usual = r"blk\.([0-9]|1[0-4])\.ffn_.*_exps\."
    assert common_form(usual) == usual
    assert re.fullmatch(common_form(r"blk\.[[:digit:]]++\.\attn"), "blk.12.attn")


@pytest.mark.slow
def test_llama_cpp_agrees(lab):
    program = lab("server-dec") / "bin/llama-fit-params"
    argv = [program, "-m", model_file(), "--fit-print", "on", "-c", "256", "-ot"]

    def loads(pattern):
        return subprocess.run([*argv, f"{pattern}=CPU"], capture_output=True).returncode == 0

    assert list(filter(loads, SOUND + BROKEN)) == SOUND
