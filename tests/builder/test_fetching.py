"""Toolchains from a channel on loopback: the asking, the fetching, and all that can go wrong."""

import os
import resource
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from llamakiln import paths
from llamakiln.builder import fetching
from llamakiln.builder.conda import Channel
from llamakiln.builder.downloads import Download
from llamakiln.findings import Cancelled, Refused
from llamakiln.machine.detect import detect
from llamakiln.machine.fetched import find_program, toolchains
from llamakiln.toolbox import downloading
from llamakiln.toolbox.preferences import save_preferences
from llamakiln.values import Version
from support import miniature
from support.channel import add_gcc, add_helper, add_toolkit, hide_installed
from support.cli import ask, call
from support.hosts import hosting, make_certificate

INSTALL = ("toolchain", "install", "--gcc", "14")


@pytest.fixture
def with_gcc(channel):
    add_gcc(channel, 14, **{"lib/filler": os.urandom(400_000)})
    return channel


def quote_for(*downloads, cancel=None):
    return fetching.quote(downloads, fetching.channel_for([detect()], cancel))


def left_behind():
    return [path.name for path in paths.toolchains_dir().glob("*") if path.name != ".sweep.lock"]


def cause_of(*arguments, status=1):
    return ask(*arguments, status=status)["findings"][0]["cause"]


def test_a_toolchain_is_fetched_listed_found_and_removed(with_gcc):
    assert ask(*INSTALL)["name"] == "gcc14"
    (listed,) = ask("toolchain", "list")
    assert (listed["gcc"], listed["toolkit"], listed["bytes"] > 400_000) == (14, None, True)
    assert "GCC 14" in call("toolchain", "list").stdout
    assert paths.toolchains_dir() / "gcc14/bin/g++" in [one.cxx for one in detect().compilers]
    assert "There is nothing to fetch" in call(*INSTALL).stdout
    assert "gcc14" in call("toolchain", "remove", "gcc-14", status=2).stderr
    call("toolchain", "remove", "gcc14")
    assert (ask("toolchain", "list"), left_behind()) == ([], [])


@pytest.mark.parametrize("name", ["New Volume", "100% (ssd)", "données"])
def test_a_fetched_gcc_links_in_a_folder_of_any_name(channel, home, monkeypatch, name):
    shutil.copytree(home / "config", home / name / "config")
    monkeypatch.setenv("LLAMAKILN_HOME", str(home / name))
    folder, specs = paths.toolchains_dir() / "gcc14", "lib/gcc/linux/14/specs"
    add_gcc(channel, 14, **{specs: f"*link:\n+ %{{!static:-rpath {folder}/lib}}\n".encode()})
    call(*INSTALL)
    linking = [folder / "bin/gcc", f"-specs={folder / specs}", "-xc", "-", "-o", home / "program"]
    subprocess.run(linking, input=b"int main(void) { return 0; }", check=True)
    assert f"{folder}/lib\0".encode() in (home / "program").read_bytes()


def test_the_terms_give_the_size_the_disk_and_the_licence_before_any_download(with_gcc, host):
    add_toolkit(with_gcc, "12.9")
    offered = quote_for(Download(toolkit="12.9", gcc=14))
    assert offered.bytes == sum(
        path.stat().st_size
        for package in offered.packages
        for path in with_gcc.glob(f"*/{package.name}-{package.version}-0.tar.bz2")
    )
    terms = " ".join(offered.terms)
    assert all(part in terms for part in ("a download of", "takes up to", "NVIDIA's licence"))
    assert "NVIDIA" not in " ".join(quote_for(Download(gcc=14)).terms)
    assert not [path for path in host.requests if path.endswith(".tar.bz2")]


def test_it_takes_the_next_best_where_the_channel_lacks_a_part(channel):
    add_toolkit(channel, "13.1", without=["libcublas-dev"])
    add_toolkit(channel, "12.9")
    add_helper(channel, "git")
    helpers = ("git", "ccache")
    offered = quote_for(*(Download(toolkit=one, helpers=helpers) for one in ("13.1", "12.9")))
    assert offered.download == Download(toolkit=Version.of(12, 9), helpers=["git"])
    assert "does not have all of CUDA 13.1" in offered.terms[0]
    with pytest.raises(Refused, match=r"does not have all of CUDA 13\.1"):
        quote_for(Download(toolkit="13.1"))


def test_an_nvcc_that_miscompiles_is_not_fetched_for_a_sound_one(channel):
    add_toolkit(channel, "13.2")
    assert quote_for(Download(toolkit="13.2.86"))
    with pytest.raises(Refused, match="does not have"):
        quote_for(Download(toolkit="13.2.1000"))


def test_a_build_fetches_only_when_told_to(with_gcc, host, tmp_path, monkeypatch):
    hide_installed(monkeypatch, compilers=True)
    build = ("build", "--source", miniature.source_tree(tmp_path / "tree"))
    refusal = call(*build, status=1).stderr
    assert "llamakiln build --fetch" in refusal
    assert host.requests == []
    made = ask(*build, "--fetch")
    assert made["recipe"]["host_compiler"]["cxx"] == str(paths.toolchains_dir() / "gcc14/bin/g++")
    assert cause_of("toolchain", "remove", "gcc14") == "toolchain-in-use"
    call("toolchain", "remove", "gcc14", "--force")
    call("verify", made["name"])


def test_git_and_ccache_come_along_and_are_used(with_gcc, tmp_path, monkeypatch):
    miniature.history(tmp_path / "tree")
    add_helper(with_gcc, "git")
    add_helper(with_gcc, "ccache")
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("sh", "as", "ld", "ar", "ranlib", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.delenv("CCACHE_DIR")
    assert (find_program("git"), find_program("ccache")) == (None, None)
    made = ask("build", "--source", tmp_path / "tree", "--fetch")
    (fetched,) = toolchains()
    assert (fetched.helpers, fetched.gcc, made["revision"]["tag"]) == (
        ("git", "ccache"),
        None,
        "b1",
    )
    log = paths.data_dir() / "builds" / made["name"] / "build.log"
    assert "ccache found" in log.read_text()
    assert list((paths.cache_dir() / "ccache").iterdir())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("damage", "download-damaged"), ("cut", "download-failed"), ("silent", "download-failed")],
)
def test_a_bad_download_says_so_and_leaves_nothing(with_gcc, host, fault, cause, monkeypatch):
    monkeypatch.setattr(downloading, "SILENT_SECONDS", 6 if fault == "silent" else 60)
    host.fault, host.faulty = fault, "gxx_impl"
    assert cause_of(*INSTALL) == cause
    assert left_behind() == []


def test_a_package_that_the_mirror_lists_and_lacks(with_gcc):
    next(with_gcc.glob("*/gxx_impl*")).unlink()
    assert cause_of(*INSTALL) == "download-failed"


def test_offline(with_gcc, host):
    host.go_offline()
    said = call(*INSTALL, status=1).stderr
    assert f"Cannot download from {host.url}/channel, so nothing was installed" in said
    assert left_behind() == []


def test_a_disk_with_too_little_room_is_refused_before_the_download(with_gcc, host, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
    assert cause_of(*INSTALL) == "disk-full"
    assert not [path for path in host.requests if path.endswith(".tar.bz2")]


def test_a_disk_that_fills_up_meanwhile(with_gcc, kiln):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    assert "The disk filled up" in kiln(*INSTALL, status=1, preexec_fn=limit).stderr
    assert left_behind() == []


def test_cancelling_in_mid_download(with_gcc, host):
    cancel = threading.Event()
    offered = quote_for(Download(gcc=14), cancel=cancel)
    host.fault, host.faulty = "stall", "gxx_impl"

    def listener(event):
        if isinstance(event, downloading.Transfer) and 0 < event.fraction < 1:
            cancel.set()

    with pytest.raises(Cancelled):
        fetching.fetch(offered, listener)
    assert left_behind() == []


def test_a_kill_leaves_nothing_to_be_found_and_the_next_fetch_clears_up(with_gcc, host):
    host.fault, host.faulty = "stall", "gxx_impl"
    with subprocess.Popen([sys.executable, "-m", "llamakiln", *INSTALL, "--yes"]) as command:
        assert host.is_stalling.wait(100)
        workers = psutil.Process(command.pid).children()
        command.kill()
    psutil.wait_procs(workers, 2)
    assert not [one for one in workers if one.is_running() and one.status() != "zombie"]
    assert ask("toolchain", "list") == []
    host.fault = None
    call(*INSTALL)
    assert left_behind() == ["gcc14"]


def test_a_proxy_is_obeyed(with_gcc, host, monkeypatch):
    with hosting(host.folder) as proxy:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", proxy.url)
        call(*INSTALL)
    assert proxy.requests
    assert host.requests == []


def test_a_certificate_must_be_trusted(with_gcc, host, tmp_path, monkeypatch):
    authority, certificate = make_certificate(tmp_path)
    with hosting(host.folder, certificate) as secure:
        save_preferences(conda_mirror=f"{secure.url}/channel")
        assert "SSL_CERT_FILE" in call(*INSTALL, status=1).stderr
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        call(*INSTALL)


def test_a_mirrors_password_is_used_and_never_shown_or_kept(with_gcc, host):
    host.login = "me:hunter2"
    save_preferences(conda_mirror=host.url.replace("//", "//me:hunter2@") + "/channel")
    answer = call(*INSTALL)
    assert "hunter2" not in answer.stdout + answer.stderr
    kept = (*paths.data_dir().rglob("*"), *paths.cache_dir().rglob("*"))
    assert not [path for path in kept if path.is_file() and b"hunter2" in path.read_bytes()]


def test_a_mirror_may_be_a_folder(with_gcc):
    save_preferences(conda_mirror=str(with_gcc))
    assert ask(*INSTALL)["gcc"] == 14


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (("--toolkit", "eleven"), 2, "not a CUDA release"),
        (("--toolkit", "11.8"), 2, "from 12.0 on"),
        (("--toolkit", "12.4", "--gcc", "15"), 1, "too new for CUDA 12.4"),
        (("--gcc", "13"), 1, "does not have all of GCC 13"),
    ],
)
def test_what_cannot_be_fetched_is_refused(with_gcc, arguments, status, said):
    assert said in call("toolchain", "install", *arguments, status=status).stderr


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("numeric field was not a number: " + "\x8f\n" * 99, "download-damaged"),
        ("failed to unpack: File name too long (os error 36)", "download-damaged"),
        ("Connection reset by peer (os error 104)", "download-failed"),
    ],
)
def test_what_a_damaged_package_unpacks_to_is_not_blamed_on_the_network(ending, cause):
    said = f"failed to interact with the package cache layer.\nCaused by: {ending}"
    assert Channel._failure(SimpleNamespace(label="a mirror"), said).finding.cause == cause
