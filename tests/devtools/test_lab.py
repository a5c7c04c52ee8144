import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from devtools.lab.cache import Component, Unavailable
from devtools.lab.downloads import download
from support import lab as lab_support


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMAKILN_LAB", str(tmp_path / "lab"))
    return tmp_path / "lab"


def write_pin(folder, pin):
    folder.mkdir()
    (folder / "pin").write_text(pin)


def test_callers_at_the_same_moment_share_one_fetch():
    made = []
    component = Component("part", "", 0, lambda folder: made.append(folder.mkdir()))
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(Component.provide, [component] * 4))
    assert len(folders) == len(made) == 1


def test_a_failed_fetch_leaves_nothing(folder):
    def half(target):
        target.mkdir()
        raise Unavailable("the network went away")

    with pytest.raises(Unavailable):
        Component("part", "", 0, half).provide()
    assert not (folder / "part").exists()
    assert not list((folder / "store").iterdir())


def test_a_changed_pin_is_fetched_again():
    for pin in ("1", "2"):
        assert (Component("part", "", 0, write_pin, (pin,)).provide() / "pin").read_text() == pin


def test_a_folder_put_there_by_hand_is_kept(folder):
    (folder / "part").mkdir(parents=True)
    assert not list(Component("part", "", 0, write_pin, ("1",)).provide().iterdir())


def test_a_component_too_large_for_the_disk_is_not_started():
    with pytest.raises(Unavailable, match="MB free"):
        Component("part", "", 10**12, write_pin, ("1",)).provide()


def test_a_download_is_kept_only_with_the_pinned_checksum(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    original.write_bytes(b"weights")
    download(original.as_uri(), copy, hashlib.sha256(b"weights").hexdigest())
    assert copy.read_bytes() == b"weights"
    with pytest.raises(Unavailable, match="checksum"):
        download(original.as_uri(), copy, "0" * 64)
    assert not copy.exists()


def test_a_missing_component_skips_by_name_but_fails_in_ci(channel, monkeypatch):
    monkeypatch.delenv("LLAMAKILN_LAB_ON_DEMAND", raising=False)
    monkeypatch.delenv("CI", raising=False)
    with pytest.raises(pytest.skip.Exception, match="run scripts/lab cuobjdump"):
        lab_support.component("cuobjdump")
    monkeypatch.setenv("CI", "true")
    with pytest.raises(pytest.fail.Exception, match="Cannot download from"):
        lab_support.component("cuobjdump")
