import pytest

from llamakiln.builder import history
from llamakiln.builder.choices import Choices
from llamakiln.builder.git import Repository
from support import miniature
from support.upstream import CODE, CUDA, DOCS, upstream

WITH_CUDA = history.backends_of(
    Choices(options={"GGML_VULKAN": "ON", "GGML_SYCL": "OFF"}), cuda=True
)


@pytest.mark.parametrize(
    ("path", "areas"),
    [
        ("ggml/src/ggml-cuda/fattn-common.cuh", ("cuda",)),
        ("tools/server/server-context.cpp", ("server",)),
        ("examples/server/server.cpp", ("server",)),
        ("ggml/src/ggml-vulkan/ggml-vulkan.cpp", ("core",)),
        ("ggml/src/ggml-backend.cpp", ("core",)),
        ("tools/mtmd/clip.cpp", ("core",)),
        ("tools/CMakeLists.txt", ("core",)),
        ("vendor/cpp-httplib/httplib.h", ("core",)),
        ("ggml/src/ggml-sycl/mmq.cpp", ()),
        ("tools/llama-bench/llama-bench.cpp", ()),
        ("tools/server/README.md", ()),
        ("tests/test-backend-ops.cpp", ()),
        ("convert_hf_to_gguf.py", ()),
    ],
)
def test_a_path_counts_only_if_the_recipe_compiles_it_into_the_server(path, areas):
    assert history.areas_of([path], WITH_CUDA) == areas


def test_a_range_is_read_from_a_mirror_that_has_no_file_contents(tmp_path):
    source = tmp_path / "upstream"
    hashes = upstream(source, (CUDA, None), (DOCS, None), (CODE, None))
    odd = miniature.commit(source, "\x1b[31mtag: %s 漢字", files={'src/a "b"\tc.cpp': ""})
    miniature.git(source, "config", "uploadpack.allowFilter", "true")
    mirror = Repository.mirror_of(f"file://{source}")
    mirror.refresh()
    source.rename(tmp_path / "unreachable")
    commits = history.commits_between(mirror, hashes[0], odd, {"cpu"})
    assert [(one.hash, one.tag, one.areas) for one in commits] == [
        (hashes[1], "b2", ()),
        (hashes[2], "b3", ()),
        (hashes[3], "b4", ("core",)),
        (odd, None, ("core",)),
    ]
    assert (commits[-1].subject, commits[-1].parents) == ("tag: %s 漢字", (hashes[3],))
    absorbed = ["pr:3", f"pick:{hashes[1]}"]
    patches = [*absorbed, "pr:4", "pr:33", f"pick:{odd}", f"pick:{'a' * 40}", "disable-pdl"]
    assert [one for one in patches if history.absorbs(mirror, hashes[2], one)] == absorbed
