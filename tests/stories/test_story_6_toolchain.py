"""A driver and nothing else."""

import shutil
import subprocess
from unittest import mock

import pytest

from llamakiln import paths
from llamakiln.machine.fetched import toolchains
from llamakiln.store.builds import build_names, get_build
from llamakiln.toolbox.preferences import save_preferences
from support import miniature
from support.channel import add_gcc, add_toolkit, hide_installed
from support.cli import ask, call
from support.lab import USERS_SETTINGS
from support.tui import opened, shows, until


@pytest.fixture
def bare(nvml, monkeypatch, tmp_path):
    """The source is the miniature."""
    hide_installed(monkeypatch, toolkits=True, compilers=True)
    save_preferences(source=str(miniature.source_tree(tmp_path / "tree")))
    return nvml


@pytest.fixture
def offering(bare, channel):
    bare("driver-only")
    add_toolkit(channel, "13.1")
    add_gcc(channel, 15)


def downloads(host):
    return [path for path in host.requests if path.endswith(".tar.bz2")]


async def test_the_first_screen_offers_the_toolchain_and_it_leads_to_a_build(offering, host):
    async with opened() as pilot:
        await until(pilot, "Fetch CUDA 13.1 and GCC 15 (about 660 MiB), with no sudo")
        assert host.requests == []
        await pilot.press("f")
        await until(pilot, "Which fix?")
        await pilot.press("enter")
        await until(pilot, "NVIDIA's licence")
        assert shows(pilot.app, "It is a download of")
        assert downloads(host) == []
        await pilot.press("y")
        await until(pilot, lambda: toolchains() and not pilot.app.jobs)
        await pilot.press("b")
        await until(pilot, "Built")
    recipe = get_build().manifest.recipe
    assert toolchains()[0].holds(recipe.host_compiler.cxx)
    assert set(get_build().manifest.architectures.sass) == {"sm_86", "sm_120a"}


async def test_saying_no_or_cancelling_fetches_nothing(offering, host):
    async with opened("compile") as pilot:
        await until(pilot, "Press b to fetch CUDA 13.1 and GCC 15, and build.")
        await pilot.press("f")
        await until(pilot, "Which fix?")
        await pilot.press("enter")
        await until(pilot, "NVIDIA's licence")
        await pilot.press("escape")
        await until(pilot, lambda: not pilot.app.jobs)
        assert downloads(host) == []
        host.fault, host.faulty = "stall", "gxx_impl"
        await pilot.press("b")
        await until(pilot, "NVIDIA's licence")
        await pilot.press("y")
        await until(pilot, "fetch ━")
        await pilot.press("x", "y")
        await until(pilot, lambda: not pilot.app.jobs)
    assert (toolchains(), build_names()) == ([], [])
    assert not list(paths.toolchains_dir().glob(".staging*"))


async def test_a_toolchain_is_removed_on_the_machine_tab(offering):
    call("toolchain", "install", "--gcc", "15")
    async with opened() as pilot:
        await pilot.press("delete")
        await until(pilot, "gcc15 GCC 15")
        await pilot.press("enter")
        await until(pilot, "Remove gcc15?")
        await pilot.press("y")
        await until(pilot, "Removed gcc15.")
    assert toolchains() == []


def test_a_script_is_offered_the_same(offering):
    assert ask("plan", status=1)["fetch"]["gcc"] == 15
    assert "with no sudo: llamakiln build --fetch" in call("plan", status=1).stdout
    assert set(ask("build", "--fetch")["architectures"]["sass"]) == {"sm_86", "sm_120a"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "major", "sass"),
    [("pascal-and-blackwell", 12, {"sm_61", "sm_120a"}), ("driver-only", 13, {"sm_86", "sm_120a"})],
)
def test_with_real_downloads(bare, lab, home, tmp_path, monkeypatch, machine, major, sass):
    bare(machine)
    if major == 12:
        shutil.copytree(home / "config", home / "New Volume/config")
        monkeypatch.setenv("LLAMAKILN_HOME", str(home / "New Volume"))
    save_preferences(source=str(miniature.source_tree(tmp_path / "threaded", "needs-openmp")))
    with mock.patch.dict("os.environ", USERS_SETTINGS):
        made = ask("build", "--fetch")
    (fetched,) = toolchains()
    assert (fetched.toolkit.major, set(made["architectures"]["sass"])) == (major, sass)
    assert (bool(fetched.gcc), made["https"]) == (True, True)
    assert subprocess.run([get_build().server, "--version"], env={}).returncode == 0
    assert ask("plan", "--source", lab("source-dec"))["trial_passed"]
    assert "cannot run without" in call("toolchain", "remove", fetched.name, status=1).stderr
    call("builds", "remove", made["name"], "--force")
    call("toolchain", "remove", fetched.name)
