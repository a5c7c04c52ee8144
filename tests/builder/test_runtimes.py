"""A build from another machine, on one that has no CUDA."""

import shutil
import subprocess

import pytest

from llamakiln.machine.fetched import toolchains
from llamakiln.store.adopt import adopt
from llamakiln.store.archive import export_build
from llamakiln.store.builds import get_build
from support.builds import compile_c
from support.channel import add_toolkit, hide_installed
from support.cli import ask, call
from support.tui import answer, opened, until


@pytest.fixture
def archive(tmp_path, channel, monkeypatch):
    """Its server needs CUDA 12's runtime, which only the channel has."""
    if "libcudart.so.12 " in subprocess.check_output(["/sbin/ldconfig", "-p"], text=True):
        pytest.skip("this machine has CUDA 12's runtime")
    hide_installed(monkeypatch, toolkits=True)
    runtime = compile_c(tmp_path / "toolkit/libcudart.so.12", "-shared", code="")
    add_toolkit(channel, "12.9", {f"targets/any/lib/{runtime.name}": runtime.read_bytes()})
    linking = [f"-L{runtime.parent}", f"-l:{runtime.name}", f"-Wl,-rpath,{runtime.parent}"]
    made = adopt(compile_c(tmp_path / "bin/llama-server", *linking), "theirs")
    exported = export_build(made, tmp_path)
    shutil.rmtree(runtime.parent)
    call("builds", "remove", "theirs", "--force")
    return exported


def test_importing_fetches_the_runtime_alone_and_it_is_then_kept(archive, host):
    assert ask("builds", "import", archive, "--fetch")["ok"]
    (fetched,) = toolchains()
    assert (str(fetched.runtime), fetched.toolkit) == ("12.9", None)
    assert not [path for path in host.requests if "nvcc" in path]
    refusal = call("toolchain", "remove", fetched.name, "--force", status=1).stderr
    assert "theirs cannot run without" in refusal


def test_a_script_is_told_the_command_and_nothing_comes_unasked(archive, host):
    said = call("builds", "import", archive, status=1)
    assert "llamakiln toolchain install --runtime-for theirs" in said.stdout + said.stderr
    assert host.requests == []
    call("toolchain", "install", "--runtime-for", "theirs")
    assert ask("verify", "theirs")["ok"]


def test_a_runtime_that_is_here_serves_the_next_build_with_no_network(archive, host):
    call("builds", "import", archive, "--fetch")
    host.go_offline()
    assert ask("builds", "import", archive, "--name", "again")["ok"]


@pytest.mark.parametrize("leaves_a_link", [True, False])
def test_a_build_keeps_its_fetched_runtime_when_the_folders_move(
    archive, home, tmp_path, monkeypatch, leaves_a_link
):
    call("builds", "import", archive, "--fetch")
    if leaves_a_link:
        (home / "data").symlink_to(shutil.move(home / "data", tmp_path / "larger"))
    else:
        monkeypatch.setenv("LLAMAKILN_HOME", str(shutil.move(home, tmp_path / "larger")))
    assert ask("verify", "theirs")["ok"]
    call("toolchain", "remove", toolchains()[0].name, "--force", status=1)


async def test_the_app_offers_it_too(archive):
    async with opened("builds") as pilot:
        await until(pilot, "No builds yet")
        await pilot.press("i")
        await answer(pilot, "Import a build", archive)
        await answer(pilot, "Name this build", "theirs")
        await until(pilot, "Fetch the CUDA 12.9 runtime?")
        await pilot.press("y")
        await until(pilot, lambda: toolchains() and not pilot.app.jobs)
    assert toolchains()[0].holds(get_build("theirs").manifest.library_dirs[-1])
