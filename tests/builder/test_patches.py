import shutil

import pytest

from llamakiln.builder.choices import Choices
from llamakiln.builder.patches import BUILTIN_PATCHES, apply_patches, patch_id
from llamakiln.builder.preparation import dry_run
from llamakiln.builder.source import lay_out, source_from
from llamakiln.builder.tree import CUDA_SOURCES
from llamakiln.findings import BadInput
from support import miniature
from support.machines import described_machine

LINES = [f"line {number}\n" for number in range(12)]


def text_with(**changed):
    return "".join(changed.get(f"n{n}", line) for n, line in enumerate(LINES))


@pytest.fixture
def repository(tmp_path):
    """`feature` changes line 5 of notes.txt, and is also pull request 7."""
    folder = tmp_path / "repository"
    miniature.history(folder)
    miniature.commit(folder, "Notes", files={"notes.txt": text_with()}, tag="b2")
    miniature.git(folder, "switch", "--quiet", "--create", "feature")
    miniature.commit(folder, "Five", files={"notes.txt": text_with(n5="five\n")})
    miniature.git(folder, "update-ref", "refs/pull/7/head", "feature")
    miniature.git(folder, "switch", "--quiet", "master")
    return folder


@pytest.fixture
def patched(tmp_path_factory):
    def apply(location, *typed, ref=None):
        into = tmp_path_factory.mktemp("work") / "source"
        checkout = lay_out(source_from(str(location), ref), into)
        reports = list(apply_patches(map(patch_id, map(str, typed)), checkout, None))
        return [report.state for report in reports], (into / "notes.txt").read_text()

    return apply


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("#123", "pr:123"),
        ("PR 123", "pr:123"),
        ("https://example.invalid/org/llama.cpp/pull/123/files", "pr:123"),
        ("cherry-pick abc1234", "pick:abc1234"),
        ("abc1234", "pick:abc1234"),
        ("revert:HEAD~2", "revert:HEAD~2"),
    ],
)
def test_patches_are_named_as_people_name_them(typed, meant):
    assert patch_id(typed) == meant


def test_what_is_no_patch_is_refused(tmp_path):
    (tmp_path / "page.diff").write_text("<html>Not found</html>")
    for typed in ("disable-pld", "pick:--exec=x", str(tmp_path / "page.diff")):
        with pytest.raises(BadInput):
            patch_id(typed)


@pytest.mark.parametrize(
    "save",
    [
        lambda diff: diff.encode() + b"\n",
        lambda diff: diff.encode(),
        lambda diff: diff.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda diff: diff.replace("\n", "\r\n").encode("utf-16"),
        lambda diff: diff.replace(" a/", " ").replace(" b/", " ").encode(),
    ],
)
def test_a_diff_applies_however_it_was_saved_and_only_once(repository, patched, tmp_path, save):
    file = tmp_path / "-my patch.diff"
    file.write_bytes(save(miniature.git(repository, "diff", "master", "feature")))
    assert patched(repository, file, file) == (
        ["applies", "already-applied"],
        text_with(n5="five\n"),
    )


@pytest.mark.parametrize("typed", ["pick:feature", "pr:7"])
@pytest.mark.parametrize("as_url", [True, False])
def test_commits_and_pull_requests_are_merged_past_nearby_changes(
    repository, patched, typed, as_url
):
    miniature.commit(repository, "Three", files={"notes.txt": text_with(n3="three\n")})
    result = patched(repository.as_uri() if as_url else repository, typed, ref="master")
    assert result == (["applies"], text_with(n3="three\n", n5="five\n"))


def test_a_clone_fetches_a_pull_request_without_being_changed(repository, patched, tmp_path):
    miniature.git(tmp_path, "clone", "--quiet", "--single-branch", repository.as_uri(), "clone")
    before = sorted((tmp_path / "clone").rglob("*"))
    assert patched(tmp_path / "clone", "#7")[0] == ["applies"]
    assert sorted((tmp_path / "clone").rglob("*")) == before


def test_a_merged_pull_request_is_already_applied_and_can_be_reverted(repository, patched):
    miniature.git(repository, "merge", "--quiet", "--no-ff", "--no-edit", "feature")
    result = patched(repository.as_uri(), "pr:7", "revert:feature", ref="master")
    assert result == (["already-applied", "applies"], text_with())


def test_a_conflict_changes_nothing_and_stops_the_plan(repository, patched):
    miniature.commit(repository, "Other", files={"notes.txt": text_with(n5="other\n")})
    assert patched(repository, "pick:feature") == (["conflicts"], text_with(n5="other\n"))
    choices = Choices(source=source_from(str(repository)), patches=["pick:feature"])
    prepared = dry_run(described_machine("rtx5090"), choices)
    assert (prepared.plan.ok, prepared.plan.findings[0].cause) == (False, "patch-conflicts")
    assert "+five" in prepared.patches[0].diff


def test_a_diff_cannot_reach_outside_the_source(repository, patched, tmp_path):
    file = tmp_path / "out.diff"
    file.write_text("--- /dev/null\n+++ b/../escaped\n@@ -0,0 +1 @@\n+x\n")
    assert patched(repository, file)[0] == ["conflicts"]


def test_disable_pdl_changes_one_line_of_the_real_tree(lab, tmp_path):
    shutil.copytree(lab("source-dec") / CUDA_SOURCES, tmp_path / CUDA_SOURCES)
    disable = BUILTIN_PATCHES["disable-pdl"].apply
    report = disable(tmp_path, None)
    added = [line for line in report.diff.splitlines()[2:] if line.startswith("+")]
    assert added == ["+// #    define GGML_CUDA_USE_PDL"]
    assert "GGML_CUDA_PDL=0" in report.detail
    assert disable(tmp_path, None).state == "already-applied"
    assert disable(lab("source-apr"), None).state == "not-needed"
