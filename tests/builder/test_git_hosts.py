"""Fetching the source from hosts that are slow, silent, private or gone."""

import os
import subprocess
import sys

import psutil
import pytest

from llamakiln import paths
from llamakiln.builder.source import lay_out, source_from
from llamakiln.findings import BadInput, Finding, Refused
from llamakiln.toolbox import downloading
from support import miniature
from support.hosts import silent_port
from support.upstream import with_both_lines


@pytest.fixture
def url(host):
    with_both_lines(host.folder / "llama.cpp")
    return f"{host.url}/llama.cpp"


@pytest.fixture
def events():
    return []


@pytest.fixture
def fetched(tmp_path_factory, events):
    def lay(location, ref=None):
        into = tmp_path_factory.mktemp("work") / "source"
        return lay_out(source_from(str(location), ref), into, None, events.append)

    return lay


def reason(fetched, location, ref=None):
    with pytest.raises(Refused) as refusal:
        fetched(location, ref)
    finding = refusal.value.finding
    assert finding.cause == "source-unreachable"
    return f"{finding.evidence}\n{finding.fix.text}"


def configure(monkeypatch, tmp_path, text):
    (tmp_path / "gitconfig").write_text(text)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))


def test_history_and_files_both_show_progress(url, host, fetched, events):
    noise = {f"noise/{n}": os.urandom(2000).hex() for n in range(150)}
    for name in list(noise)[:60]:
        miniature.commit(host.folder / "llama.cpp", "Noise (#6)", files={name: noise[name]})
    miniature.commit(host.folder / "llama.cpp", "Noise (#7)", files=noise, tag="v1.1.0")
    assert (fetched(url).root / "noise/149").read_text() == noise["noise/149"]
    fractions = [event.fraction for event in events]
    assert any(0 < one < 1 for one in fractions)
    assert any(0 < one < 1 for one in fractions[fractions.index(1) :])


def test_offline_it_works_from_what_it_has_and_says_so(url, host, fetched, events):
    commit = fetched(url).revision.commit
    host.go_offline()
    assert fetched(url).revision.commit == commit
    assert [one.cause for one in events if isinstance(one, Finding)] == ["source-stale"]
    assert "onnect" in reason(fetched, url, "nightly")


@pytest.mark.parametrize("scheme", ["http", "https", "git"])
def test_a_silent_host_is_given_up_on(scheme, fetched, monkeypatch):
    monkeypatch.setattr(downloading, "SILENT_SECONDS", 2)
    with silent_port() as port:
        assert "No answer" in reason(fetched, f"{scheme}://127.0.0.1:{port}/llama.cpp")


@pytest.mark.parametrize(
    ("ssh_does", "said"),
    [
        ("sleep 600", ["No answer"]),
        ("echo 'git@here: Permission denied (publickey).' >&2", ["(publickey)", "ssh-add"]),
    ],
)
def test_over_ssh(ssh_does, said, fetched, monkeypatch):
    monkeypatch.setattr(downloading, "SILENT_SECONDS", 3)
    monkeypatch.setenv("GIT_SSH_COMMAND", f"{ssh_does}; exit 255 #")
    why = reason(fetched, "git@127.0.0.1:llama.cpp")
    assert all(words in why for words in said)


def test_a_mistyped_repository(url, fetched):
    why = reason(fetched, url.replace("llama", "lama"))
    assert "not found" in why
    assert "Check the name" in why


def test_a_cut_download_says_so_and_the_next_one_works(url, host, fetched):
    host.fault, host.faulty = "cut", "git-upload-pack"
    assert "cut off" in reason(fetched, url)
    host.fault = None
    assert fetched(url).revision.tag == "v1.0.0"


def test_a_password_is_used_and_never_kept(url, host, fetched, monkeypatch, tmp_path):
    configure(monkeypatch, tmp_path, f"[credential]\nhelper = store --file {tmp_path}/stored\n")
    host.login = "me:hunter 2@"
    assert "login" in reason(fetched, url)
    assert fetched(url.replace("//", "//me:hunter%202%40@")).revision.tag == "v1.0.0"
    kept = (path for path in paths.cache_dir().rglob("*") if path.is_file())
    assert not [path for path in kept if b"hunter" in path.read_bytes()]
    assert not (tmp_path / "stored").exists()


def test_a_password_is_in_no_command_line(url, host):
    host.fault = "silent"
    source = url.replace("//", "//me:hunter2@")
    argv = [sys.executable, "-m", "llamakiln", "plan", "--cpu", "--source", source]
    with subprocess.Popen(argv) as command:
        try:
            assert host.is_stalling.wait(100)
            ours = psutil.Process(command.pid)
            shown = " ".join(" ".join(one.cmdline()) for one in (ours, *ours.children(True)))
        finally:
            command.terminate()
    assert "remote-http" in shown
    assert "hunter2" not in shown


@pytest.mark.parametrize(
    "settings", ["[safe]\nbareRepository = explicit\n", "[init]\ndefaultObjectFormat = sha256\n"]
)
def test_the_users_git_settings_do_not_stop_it(url, fetched, settings, monkeypatch, tmp_path):
    configure(monkeypatch, tmp_path, settings)
    if "sha256" in settings:  # as a git before 2.47 takes it
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    assert (fetched(url, "nightly").root / "CMakeLists.txt").exists()


def test_a_repository_of_sha256(host, fetched, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("GIT_DEFAULT_HASH", "sha256")
        with_both_lines(host.folder / "new")
    assert len(fetched(f"{host.url}/new").revision.commit) == 64


def test_another_users_checkout(tmp_path, fetched, events, monkeypatch):
    checkout = with_both_lines(tmp_path / "theirs")
    configure(monkeypatch, tmp_path, "")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    with pytest.raises(BadInput, match="belongs to another user") as refusal:
        fetched(checkout, "v1.0.0")
    assert f"safe.directory {checkout}" in refusal.value.finding.fix.text
    assert fetched(checkout).revision.commit is None
    assert "built with no version" in events[0].message
