import io
import shutil
import tarfile

import pytest

from llamakiln.builder.source import lay_out, source_from
from llamakiln.builder.tree import read_tree
from llamakiln.findings import BadInput, Refused
from support import miniature


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "a [repo] 'here'"
    miniature.history(folder, ["none"] * 2)
    return folder


@pytest.fixture
def laid_out(tmp_path_factory):
    def lay(location, ref=None):
        return lay_out(source_from(str(location), ref), tmp_path_factory.mktemp("work") / "source")

    return lay


def everything_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def test_a_url_means_its_latest_release_by_number(repository, laid_out):
    release = miniature.commit(repository, "Tenth", tag="b10")
    revision = laid_out(repository.as_uri()).revision
    assert (revision.commit, revision.tag, revision.number) == (release, "b10", 10)
    miniature.git(repository, "tag", "v1.0.0", "b2")
    assert laid_out(repository.as_uri()).revision.tag == "v1.0.0"


def test_a_branch_is_fetched_again_and_a_known_tag_needs_no_network(repository, laid_out):
    laid_out(repository.as_uri(), "master")
    newer = miniature.commit(repository, "Newer")
    assert laid_out(repository.as_uri(), "origin/master").revision.commit == newer
    shutil.rmtree(repository)
    assert (laid_out(repository.as_uri(), "b1").root / "changes/1.txt").exists()


def test_a_server_that_sends_history_without_contents_still_gives_whole_trees(repository, laid_out):
    miniature.git(repository, "config", "uploadpack.allowFilter", "true")
    miniature.git(repository, "config", "uploadpack.allowAnySHA1InWant", "true")
    assert (laid_out(repository.as_uri(), "b2").root / "changes/2.txt").read_text() == "2\n"


def test_a_checkout_is_built_with_its_edits_and_never_changed(repository, laid_out):
    (repository / "changes/1.txt").write_text("edited")
    (repository / "changes/2.txt").unlink()
    (repository / "new.cu").write_text("new")
    (repository / "out").mkdir()
    for name in ("CMakeCache.txt", "stale.o"):
        (repository / "out" / name).touch()
    before = everything_in(repository)
    edited, at_ref = laid_out(repository), laid_out(repository, "b1")
    assert edited.revision.local_changes == ("changes/1.txt", "changes/2.txt", "new.cu")
    assert (edited.root / "changes/1.txt").read_text() == "edited"
    assert not (edited.root / "out").exists()
    assert ((at_ref.root / "changes/1.txt").read_text(), at_ref.revision.local_changes) == (
        "1\n",
        (),
    )
    assert everything_in(repository) == before


def test_a_folder_inside_another_project_does_not_take_its_commit(repository, laid_out):
    assert laid_out(miniature.source_tree(repository / "vendor/llama.cpp")).revision.commit is None


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_an_archive_from_git_keeps_its_commit(repository, laid_out, tmp_path, kind):
    archive = tmp_path / f"source.{kind}"
    miniature.git(repository, "archive", "--prefix=llama.cpp-b2/", "-o", archive, "b2")
    checkout = laid_out(archive)
    assert checkout.revision.commit == miniature.git(repository, "rev-parse", "b2")
    assert (checkout.root / "ggml/CMakeLists.txt").exists()
    archive.write_bytes(archive.read_bytes()[:3000])
    with pytest.raises(BadInput, match="not a whole"):
        laid_out(archive)


@pytest.mark.parametrize("name", ["../escaped", "/tmp/escaped"])
def test_an_archive_cannot_write_outside_its_folder(laid_out, tmp_path, name):
    with tarfile.open(tmp_path / "source.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(BadInput, match="leaves its folder"):
        laid_out(tmp_path / "source.tar")


@pytest.mark.parametrize("as_url", [True, False])
def test_an_unknown_ref_gets_the_nearest(repository, laid_out, as_url):
    with pytest.raises(BadInput, match="has no ref mastr") as refusal:
        laid_out(repository.as_uri() if as_url else repository, "mastr")
    assert refusal.value.finding.fix.text == "Did you mean master?"


@pytest.mark.parametrize("ref", ["--upload-pack=x", "a b", "a..b", "a:b"])
def test_a_ref_never_becomes_a_git_option(ref):
    with pytest.raises(BadInput, match="not a git ref"):
        source_from("anywhere", ref)


def test_an_unreachable_source_says_so_without_its_password(laid_out, home):
    with pytest.raises(Refused) as refusal:
        laid_out("http://me:hunter2@127.0.0.1:1/llama.cpp")
    assert refusal.value.finding.cause == "source-unreachable"
    assert "hunter2" not in f"{refusal.value.findings}{everything_in(home)}"


def test_a_folder_that_is_not_llama_cpp_is_refused(laid_out, tmp_path):
    with pytest.raises(BadInput, match=r"not llama\.cpp"):
        laid_out(tmp_path)


def test_each_generation_says_what_it_needs(lab):
    august, december = read_tree(lab("source-aug")), read_tree(lab("source-dec"))
    assert (august.requires_curl, august.rewrites_blackwell) == (True, False)
    assert (december.requires_curl, december.rewrites_blackwell) == (False, True)
    assert august.can_do_without("nvml", {})
    assert not december.can_do_without("nvml", {})
    assert not august.can_do_without("cublas", {})
    assert {"cub/cub.cuh", "cuda_fp4.h", "nccl.h"} <= set(december.optional_headers)
    assert december.renamed_options["LLAMA_CUBLAS"] == "GGML_CUDA"
