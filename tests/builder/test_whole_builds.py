"""HTTPS and the web UI, which llama.cpp goes without with no more than a warning."""

import os
import shutil

import pytest

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.machine.detect import detect
from llamakiln.profiles.profile import Profile
from llamakiln.store.builds import get_build
from llamakiln.store.features import features_in, has_feature
from support import miniature
from support.cli import ask, call
from support.failing import saved_profile
from support.launches import save_profile
from support.machines import described_machine


@pytest.fixture
def tree(tmp_path):
    miniature.history(tmp_path / "tree", ["none"] * 2)
    return tmp_path / "tree"


def test_a_build_records_what_it_has(tree):
    has_openssl = any(one.name == "openssl" for one in detect().libraries)
    made = ask("build", "--cpu", "--source", tree)
    assert (made["https"], made["web_ui"], made["nccl"]) == (has_openssl, True, None)
    assert "HTTPS, web UI" in call("builds", "show", made["name"]).stdout


def test_a_build_that_lacks_them_says_so_and_so_does_a_launch_that_needs_them(
    tree, tmp_path, monkeypatch
):
    monkeypatch.setenv("UI_BUCKET", str(tmp_path / "unreachable"))
    said = call("build", "--cpu", "--source", tree, "-D", "CMAKE_DISABLE_FIND_PACKAGE_OpenSSL=ON")
    assert ", but no HTTPS or web UI." in said.stdout
    assert all(f"has no {name}" in said.stderr for name in ("HTTPS", "web UI"))
    assert "no HTTPS, no web UI" in call("builds", "show", "current").stdout
    build = get_build()
    from_an_earlier_release = build.replace(manifest=build.manifest.replace(https=None))
    assert has_feature(from_an_earlier_release, "https") is False

    over_https = os.environ["HF_ENDPOINT"].replace("http:", "https:")
    saved_profile(tmp_path, "local")
    call("run", "local", "--dry-run")
    save_profile("hub", Profile(hf="someone/tiny", env={"HF_ENDPOINT": over_https}))
    assert "has no HTTPS, so it cannot download" in call("run", "hub", status=1).stderr


def test_what_was_turned_off_is_not_warned_of(tree):
    off = ("-D", "LLAMA_OPENSSL=OFF", "-D", "LLAMA_USE_PREBUILT_UI=OFF")
    assert "has no" not in call("build", "--cpu", "--source", tree, *off).stderr


def test_the_web_ui_is_downloaded_once_for_a_commit(tree, tmp_path, monkeypatch):
    bucket = tmp_path / "bucket"
    bucket.mkdir()
    (bucket / "index.html").write_text("<html>")
    monkeypatch.setenv("UI_BUCKET", str(bucket))

    def has_ui(ref):
        return ask("build", "--cpu", "--source", tree, "--ref", ref)["web_ui"]

    assert has_ui("b1")
    shutil.rmtree(bucket)
    assert (has_ui("b1"), has_ui("b2")) == (True, False)


def test_the_plan_warns_of_what_will_be_missing_and_offers_openssl():
    answer = plan(described_machine("two-cards").replace(libraries=[]), Choices())
    found = {one.cause: one for one in answer.findings}
    assert (answer.ok, answer.as_json()["fetch"]) == (True, None)
    assert found["https-missing"].fix.text.startswith("Fetch OpenSSL")
    assert "tensor" in found["nccl-missing"].message


def test_real_binaries_are_read_rightly(lab):
    for name in ("server-aug", "server-apr"):
        files = (*lab(name).glob("bin/llama-server"), *lab(name).glob("lib/lib*.so"))
        assert features_in(files) == {"https": True, "web_ui": True, "nccl": None}


@pytest.mark.slow
def test_a_real_server_that_was_built_without_its_web_ui(lab):
    assert features_in(lab("server-dec").rglob("*llama*"))["web_ui"] is False
