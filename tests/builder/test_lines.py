"""The right source, from a repository on loopback that has upstream's mix of tags."""

import pytest

from llamakiln.builder.lines import is_fork
from llamakiln.store import builds
from llamakiln.toolbox.preferences import load_preferences, save_preferences
from support import miniature
from support.cli import ask, call
from support.failing import saved_profile
from support.models import write_model
from support.upstream import quick_request, with_both_lines


@pytest.fixture
def upstream(host):
    folder = with_both_lines(host.folder / "llama.cpp")
    save_preferences(source=f"{host.url}/llama.cpp")
    return folder


def built(*arguments):
    return ask("build", "--cpu", *arguments)["revision"]


def upgrade(tmp_path, *arguments, status=0):
    quick = ("--repeats", 2, "--request", quick_request(tmp_path))
    return ask("upgrade", *quick, *arguments, status=status)


def test_stable_is_the_default_and_a_line_that_is_built_is_remembered(upstream):
    assert built()["tag"] == "v1.0.0"
    call("plan", "--cpu", "--ref", "nightly")
    assert load_preferences().line == "stable"
    assert built("--ref", "nightly")["tag"] == "b11801"
    miniature.commit(upstream, "More (#9)", tag="b11802")
    assert built()["tag"] == "b11802"
    assert built("--ref", "b11800")["tag"] == "b11800"
    assert load_preferences().line == "nightly"
    assert built("--ref", "stable")["tag"] == built()["tag"] == "v1.0.0"


def test_a_mistyped_line_gets_its_name(upstream):
    assert "nightly" in call("plan", "--cpu", "--ref", "nighly", status=2).stderr


def test_a_new_model_is_told_which_tag_knows_it(upstream, tmp_path):
    built()
    known, unknown = (write_model(tmp_path / f"{name}.gguf", name) for name in ("kiln9", "kiln10"))
    said = call("upgrade", "--check", "--model", known).stdout
    assert "b11801, the newest on the nightly line, knows kiln9" in said
    assert "llamakiln upgrade --ref b11801" in said
    assert "is up to date on the line that you follow" in said
    assert "Nor does b11801" in call("upgrade", "--check", "--model", unknown).stdout
    saved_profile(tmp_path)
    assert upgrade(tmp_path, "--ref", "b11801")["verdict"] == "upgraded"
    assert "kiln9" in builds.get_build().manifest.model_architectures


def test_an_upgrade_goes_back_only_to_a_ref_that_is_named(upstream, tmp_path):
    built("--ref", "b11801")
    saved_profile(tmp_path)
    assert upgrade(tmp_path)["verdict"] == "up-to-date"
    assert upgrade(tmp_path, "-D", "GGML_RPC=ON")["verdict"] == "upgraded"
    manifest = builds.get_build().manifest
    assert (manifest.revision.tag, manifest.recipe.options) == ("b11801", {"GGML_RPC": "ON"})
    back = upgrade(tmp_path, "--ref", "v1.0.0")
    assert builds.get_build().manifest.revision.tag == "v1.0.0"
    assert "this goes back" in " ".join(one["message"] for one in back["news"]["findings"])


def test_an_upgrade_to_a_line_follows_it_from_then_on(upstream, tmp_path):
    built()
    saved_profile(tmp_path)
    upgrade(tmp_path, "--ref", "nightly")
    miniature.commit(upstream, "More (#9)", tag="b11802")
    assert ask("upgrade", "--check")["news"]["label"] == "b11802"


def test_offline_nothing_is_said_to_be_up_to_date(upstream, host):
    built()
    host.go_offline()
    assert ask("upgrade", "--check", status=1)["findings"][0]["cause"] == "source-unreachable"


def test_a_fork_builds_its_own_head(upstream, host):
    fork = host.folder / "fork"
    miniature.git(host.folder, "clone", "--quiet", upstream, fork)
    head = miniature.commit(fork, "Faster kernels")
    assert built("--source", f"{host.url}/fork")["commit"] == head
    assert built("--source", f"{host.url}/fork", "--ref", "b11800")["tag"] == "b11800"


@pytest.mark.parametrize(
    ("url", "untagged", "expected"),
    [
        ("https://github.com/ggml-org/llama.cpp.git", ["Fix a typo"], False),
        ("git@github.com:ggerganov/llama.cpp", [], False),
        ("https://github.com/someone/llama.cpp", [], True),
        ("https://git.example.invalid/llama.cpp", ["docs : fix a link (#5)"], False),
        ("https://git.example.invalid/llama.cpp", ["Faster kernels", "docs (#5)"], True),
    ],
)
def test_a_fork_is_told_from_a_mirror(url, untagged, expected):
    assert is_fork(url, untagged, "cuda : a fix (#4)") == expected


@pytest.mark.parametrize(("base", "tag"), [("v1.0.0", "v1.0.0"), ("b11801", "b11801")])
def test_a_pull_request_goes_on_the_line_that_it_was_written_for(upstream, base, tag):
    miniature.git(upstream, "checkout", "--quiet", "--detach", base)
    name = "src/llama-arch.cpp"
    text = (upstream / name).read_text().replace('"llama" ', '"llama5" ')
    request = miniature.commit(upstream, "Add a model", files={name: text})
    miniature.git(upstream, "update-ref", "refs/pull/7/head", request)
    miniature.git(upstream, "checkout", "--quiet", "master")
    made = ask("build", "--cpu", "--patch", "pr:7")
    assert (made["revision"]["tag"], made["patches"][0]["state"]) == (tag, "applied")
    assert "llama5" in made["model_architectures"]
    assert load_preferences().line == "stable"
