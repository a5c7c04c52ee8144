"""A real systemd user manager of a test's own, which also starts where systemd is not the init."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.serving import eventually

MANAGER = Path("/usr/lib/systemd/systemd")


class Manager:
    def __init__(self, cgroups):
        self._cgroups, self._process = cgroups, None

    def boot(self):
        """With none of the test's variables, as after a real boot."""
        joining = "".join(
            f"echo $$ > {shlex.quote(f'{one}/cgroup.procs')}; " for one in self._cgroups
        )
        # It starts only where /run says that systemd booted the machine. This /run is private.
        script = f"set -e; mount -t tmpfs none /run; mkdir -p /run/systemd/system; {joining}"
        self._process = subprocess.Popen(
            ["unshare", "--mount", "sh", "-c", f"{script}exec {MANAGER} --user"],
            env={name: os.environ[name] for name in ("HOME", "PATH", "XDG_RUNTIME_DIR")},
            stdin=subprocess.DEVNULL,
        )
        eventually(lambda: self._process.poll() is not None or self._is_up())
        if self._process.poll() is not None:
            pytest.skip("a systemd user manager cannot be started here")

    def _is_up(self):
        return self.ask("show", "--value", "--property=SystemState") in ("running", "degraded")

    def shut_down(self):
        if self._process and self._process.poll() is None:
            self._process.terminate()
            self._process.wait(120)

    def reboot(self):
        self.shut_down()
        self.boot()

    def ask(self, *words):
        command = ["systemctl", "--user", *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.strip()

    def value(self, unit, name):
        return self.ask("show", unit, "--value", f"--property={name}")


def _own_cgroups():
    """The folders in which systemd would keep track of its services."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    places = {kind: place for _, kind, place in (line.split(":", 2) for line in lines)}
    roots = {"systemd": places.get("name=systemd"), "unified": places.get(""), "": places.get("")}
    folders = (Path(f"/sys/fs/cgroup/{root}/{place}") for root, place in roots.items() if place)
    return [folder for folder in folders if (folder / "cgroup.procs").exists()]


@contextlib.contextmanager
def user_manager(home, monkeypatch):
    if not MANAGER.exists():
        pytest.skip("needs systemd")
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(tempfile.TemporaryDirectory())  # a socket's path is short
        monkeypatch.setenv("XDG_RUNTIME_DIR", runtime)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
        cgroups = [folder / f"llamakiln-test-{Path(runtime).name}" for folder in _own_cgroups()]
        for cgroup in cgroups:
            try:
                cgroup.mkdir()
            except OSError:
                pytest.skip("a systemd user manager needs a cgroup of its own")
            stack.callback(_remove_cgroup, cgroup)
        manager = Manager(cgroups)
        stack.callback(manager.shut_down)
        manager.boot()
        yield manager


def _remove_cgroup(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        with contextlib.suppress(OSError):
            Path(folder).rmdir()
