"""Units under a real systemd user manager."""

import os
import shutil
import subprocess

import pytest

from llamakiln.launch.autostart import unit_name, unit_path
from llamakiln.server.history import get_server, running_server
from llamakiln.store.builds import use_build
from support.builds import stored
from support.cli import ask, call
from support.failing import saved_profile
from support.groups import real_build, real_profile, running_names, streamed
from support.serving import eventually, processes_of

UNIT = unit_name("chat")


def started(systemd, name="chat"):
    systemd.ask("start", unit_name(name))
    eventually(lambda: running_names() == {name: "ready"})
    return running_server(name)


def test_a_unit_starts_and_stops_a_profile_with_its_supervisor(systemd, home):
    real_build()
    real_profile("chat")
    assert ask("autostart", "enable", "chat")["unit"] == UNIT
    subprocess.run(["systemd-analyze", "verify", "--man=no", unit_path("chat")], check=True)
    assert (systemd.ask("is-enabled", UNIT), running_names()) == ("enabled", {})
    server = started(systemd)
    assert "--metrics" in server.launch["argv"]
    assert "Paris" in "".join(streamed(f"{server.url}/v1", "chat"))
    systemd.ask("stop", UNIT)
    assert (systemd.value(UNIT, "Result"), systemd.value(UNIT, "ActiveState")) == (
        "success",
        "inactive",
    )
    assert (get_server("chat").run.ending, processes_of(home)) == ("stopped", [])


def test_it_follows_edits_upgrades_and_a_new_name(systemd, tmp_path):
    stored("old")
    stored("new")
    saved_profile(tmp_path)
    ask("autostart", "enable", "chat")
    ask("profile", "set", "chat", "context=2048")
    use_build("new")
    ask("profile", "rename", "chat", "écrit@1")
    assert ask("autostart", "list") == [{"name": "écrit@1", "unit": unit_name("écrit@1")}]
    systemd.reboot()
    eventually(lambda: running_names() == {"écrit@1": "ready"})
    server = running_server("écrit@1")
    assert (server.build, "2048" in server.launch["argv"]) == ("new", True)

    ask("stop", "écrit@1")
    assert eventually(lambda: systemd.value(unit_name("écrit@1"), "ActiveState") == "inactive")
    ask("profile", "remove", "écrit@1")
    assert [path for path in unit_path("chat").parent.rglob("*") if not path.is_dir()] == []


def test_at_boot_it_waits_for_a_late_disk(systemd, tmp_path):
    stored("b")
    model = saved_profile(tmp_path).model
    ask("autostart", "enable", "chat")
    os.rename(model, f"{model}.away")  # noqa: PTH104
    unit = f"[Service]\nStandardError=file:{tmp_path}/said\n"
    (folder := unit_path("chat").with_suffix(".service.d")).mkdir()
    (folder / "log.conf").write_text(unit)
    systemd.reboot()
    eventually(
        lambda: (tmp_path / "said").exists() and "Waiting" in (tmp_path / "said").read_text()
    )
    os.rename(f"{model}.away", model)  # noqa: PTH104
    assert eventually(lambda: running_names() == {"chat": "ready"})


def test_disabling_leaves_the_server_and_spares_a_unit_of_the_users(systemd, tmp_path):
    stored("b")
    saved_profile(tmp_path)
    ask("autostart", "enable", "chat")
    server = started(systemd)
    assert ask("autostart", "disable", "chat")["removed"]
    assert running_server("chat").pid == server.pid
    unit_path("chat").write_text("[Service]\nExecStart=/bin/true\n")
    for verb in ("enable", "disable"):
        assert "left as it is" in call("autostart", verb, "chat", status=1).stderr


@pytest.mark.parametrize("lingers", [True, False])
def test_lingering_and_a_rival_for_the_port_are_told(systemd, tmp_path, monkeypatch, lingers):
    loginctl = tmp_path / "loginctl"
    loginctl.write_text(f"#!/bin/sh\necho Linger={'yes' if lingers else 'no'}\n")
    loginctl.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("LOGNAME", "someone")
    for name in ("first", "chat"):
        saved_profile(tmp_path, name, port=8090)
        told = call("autostart", "enable", name)
    assert ("loginctl enable-linger someone" in told.stderr) != lingers
    assert ("at boot." in told.stdout) == lingers
    assert "first also starts at boot on port 8090" in told.stderr


@pytest.mark.parametrize("has_systemctl", [False, True])
def test_without_systemd_it_says_so_and_writes_nothing(tmp_path, monkeypatch, has_systemctl):
    if has_systemctl and not shutil.which("systemctl"):
        pytest.skip("needs systemctl")
    saved_profile(tmp_path)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.delenv("DBUS_SESSION_BUS_ADDRESS", raising=False)
    monkeypatch.setenv("PATH", os.environ["PATH"] if has_systemctl else str(tmp_path))
    (finding,) = ask("autostart", "enable", "chat", status=1)["findings"]
    assert (finding["cause"], "@reboot" in finding["fix"]) == ("systemd-missing", True)
    assert not unit_path("chat").exists()


def test_an_exported_unit_limits_crashes_and_not_starts_by_hand(systemd, tmp_path):
    stored("b")
    saved_profile(tmp_path, restart=True)
    path = unit_path("chat").with_name("mine.service")
    path.parent.mkdir(parents=True)
    call("profile", "export", "chat", "-o", path)
    assert "--metrics" in path.read_text()
    path.write_text(path.read_text().replace("RestartSec=5", "RestartSec=0"))
    for verb in ("start", "stop") * 4 + ("restart",) * 5:
        systemd.ask(verb, path.name)
        assert systemd.value(path.name, "Result") == "success"

    def crash():
        systemd.ask("kill", "--signal=KILL", "--kill-whom=main", path.name)
        return systemd.value(path.name, "ActiveState") == "failed"

    assert eventually(crash)
    assert int(systemd.value(path.name, "NRestarts")) <= 3
