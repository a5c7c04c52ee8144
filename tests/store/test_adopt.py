import os
import shutil
import subprocess

import pytest

from llamakiln.cuda.loader import load_program
from llamakiln.findings import BadInput, Refused
from llamakiln.store import builds
from llamakiln.store.adopt import adopt
from llamakiln.store.evidence import alterations
from support import miniature
from support.builds import WITH_BLACKWELL, compile_c, files_in


def starts(program):
    env = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    return subprocess.run([program, "--help"], env=env, capture_output=True).returncode == 0


def test_a_build_folder_is_copied_with_its_recipe_and_outlives_the_original(tmp_path):
    tree, folder = miniature.source_tree(tmp_path / "llama.cpp"), tmp_path / "llama.cpp/build"
    miniature.build_by_hand(tree, folder, "-DGGML_CUDA_FORCE_MMQ=ON", architectures="86-real")
    before = files_in(folder / "bin")

    build = adopt(folder)

    recipe = build.manifest.recipe
    assert (build.name, recipe.backend, recipe.source.location) == ("llama.cpp", "cuda", str(tree))
    assert [str(one) for one in recipe.architectures] == ["86-real"]
    assert recipe.options["GGML_CUDA_FORCE_MMQ"] == "ON"
    assert recipe.toolkit.version.major >= 12
    assert recipe.host_compiler.cxx.exists()
    assert build.manifest.architectures.sass == ("sm_86",)
    assert files_in(folder / "bin") == before
    loaded = subprocess.check_output(["ldd", build.server], text=True)
    assert str(build.bin) in loaded
    assert str(folder) not in loaded

    shutil.rmtree(folder)
    assert starts(builds.current_link() / "bin/llama-server")
    assert alterations(build) == []


def test_an_old_layout_with_rpath_and_scattered_libraries_is_gathered(tmp_path):
    folder = tmp_path / "build"
    compile_c(folder / "src/libllama.so", "-shared", code="")
    linking = [f"-L{folder}/src", "-lllama", f"-Wl,--disable-new-dtags,-rpath,{folder}/src"]
    build = adopt(compile_c(folder / "bin/llama-server", *linking), "old")
    assert load_program(build.server).binaries[1].path == build.bin / "libllama.so"


def test_libraries_whose_links_became_copies_are_taken_under_the_names_asked_for(tmp_path):
    library = compile_c(tmp_path / "libggml-base.so", "-shared", "-Wl,-soname,libggml-base.so.1")
    shutil.copy(library, tmp_path / "libggml-base.so.1")
    build = adopt(compile_c(tmp_path / "llama-server", library), "unzipped")
    assert list(build.manifest.files) == ["bin/libggml-base.so.1", "bin/llama-server"]


def test_an_installed_prefix_of_the_users_own_brings_the_libraries_from_its_lib(tmp_path):
    compile_c(tmp_path / "lib/libhelper.so", "-shared", code="")
    linking = [f"-L{tmp_path}/lib", "-lhelper", "-Wl,-rpath,$ORIGIN/../lib"]
    build = adopt(compile_c(tmp_path / "bin/llama-server", *linking), "installed")
    shutil.rmtree(tmp_path / "lib")
    assert starts(build.server)
    assert [name.split()[0] for name in build.manifest.compilers] == ["GCC"]


def test_a_package_is_referred_to_in_place(lab):
    build = adopt(lab("server-apr") / "bin/llama-server", "packaged")
    assert build.manifest.origin == "referenced"
    assert all(path.is_symlink() for path in build.bin.iterdir())
    assert starts(builds.current_link() / "bin/llama-server")

    builds.remove_build("packaged")
    assert build.server.is_file()


def test_a_server_that_has_lost_its_library_is_refused(tmp_path):
    server = miniature.ready_server(tmp_path)
    for library in server.parent.glob("libllama*"):
        library.unlink()
    with pytest.raises(Refused, match="needs libllama"):
        adopt(server, "lost")
    assert builds.build_names() == []


def test_what_is_not_a_server_is_refused(tmp_path):
    (tmp_path / "llama-server.txt").write_text("notes")
    for path in (tmp_path, tmp_path / "nothing", tmp_path / "llama-server.txt", WITH_BLACKWELL):
        with pytest.raises(BadInput):
            adopt(path, "x")


@pytest.mark.parametrize("name", ["", "../up", "-rf", "a b", "current", ".hidden"])
def test_an_unsafe_name_is_refused(tmp_path, name):
    with pytest.raises(BadInput, match="name"):
        adopt(miniature.ready_server(tmp_path), name)
