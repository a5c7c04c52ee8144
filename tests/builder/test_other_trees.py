"""Trees, homes and toolkits that are not laid out like upstream's."""

import subprocess

import pytest

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.builder.preparation import try_toolchain
from llamakiln.builder.tree import Tree
from llamakiln.findings import BadInput, Refused
from llamakiln.store.builds import build_names
from support.building import build
from support.machines import described_machine

FILES = {
    "library.c": "int answer(void) { return 7; }\n",
    "main.c": "int answer(void);\nint main(void) { return answer(); }\n",
    "server.sh": "#!/bin/sh\nexit 7\n",
}
SHARED_AND_OUTSIDE_BIN = """project(fork C)
add_library(ggml SHARED library.c)
set_target_properties(ggml PROPERTIES VERSION 0.1 SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY lib)
add_executable(llama-server main.c)
target_link_libraries(llama-server ggml)"""
LINK_TO_A_SCRIPT = """project(fork NONE)
add_custom_target(llama-server COMMAND mkdir bin
    COMMAND ln -s ../../source/server.sh bin/llama-server)"""


def tree_with(folder, cmake):
    folder.mkdir()
    for name, text in {
        **FILES,
        "CMakeLists.txt": f"cmake_minimum_required(VERSION 3.18)\n{cmake}\n",
    }.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


@pytest.mark.parametrize("cmake", [SHARED_AND_OUTSIDE_BIN, LINK_TO_A_SCRIPT], ids=["lib", "link"])
def test_the_server_is_kept_with_all_it_needs(tmp_path, cmake):
    built = build(tree_with(tmp_path / "fork", cmake), cpu=True)
    assert "bin/llama-server" in built.manifest.files
    assert subprocess.run([built.server]).returncode == 7


def test_a_target_that_makes_nothing_is_no_build(tmp_path):
    tree = tree_with(tmp_path / "fork", "project(fork NONE)\nadd_custom_target(llama-server)")
    with pytest.raises(Refused, match="made no llama-server"):
        build(tree, cpu=True)
    assert not build_names()


def test_a_home_that_cmake_cannot_quote_is_refused_by_name_until_its_cache_moves(
    tmp_path, monkeypatch
):
    home, tree = tmp_path / "a;b", tree_with(tmp_path / "fork", LINK_TO_A_SCRIPT)
    monkeypatch.setenv("LLAMAKILN_HOME", str(home))
    with pytest.raises(BadInput, match="cannot handle the ';'"):
        build(tree, cpu=True)
    (home / "cache").symlink_to((home / "cache").rename(tmp_path / "plain"))
    assert build(tree, cpu=True).server.is_file()


def test_a_toolkit_that_nvcc_cannot_quote_is_passed_over_by_name(tmp_path):
    recipe = plan(described_machine("rtx5090"), Choices()).recipe
    recipe = recipe.replace(toolkit=recipe.toolkit.replace(nvcc=tmp_path / "a,b/bin/nvcc"))
    failure, _ = try_toolchain(recipe, Tree(), tmp_path)
    assert "cannot handle the ','" in failure.message
