import io
import json
import os
import sys

import pytest

from llamakiln.cli import main
from llamakiln.profiles.saved import load_profile, profile_names, profile_path
from llamakiln.profiles.secrets import key_path, read_keys
from llamakiln.server.launch import spare_port
from support.builds import stored
from support.launches import recorder
from support.models import write_model


@pytest.fixture
def profile(capsys, tmp_path, monkeypatch):
    """Runs `llamakiln profile …` in this process, and returns its JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(command, *arguments, status=0, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as ended:
            main(["profile", command, "--json", *map(str, arguments)])
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        assert "hush" not in printed.out + printed.err
        return json.loads(printed.out)

    return run


def causes(document):
    return [finding["cause"] for finding in document["findings"]]


def test_new_show_set_duplicate_list_and_remove(profile, tmp_path):
    write_model(tmp_path / "m.gguf")
    made = profile(
        "new", "a", "--model", "m.gguf", "--context", "2k", "--", "--port", 81, "--temp", 1
    )
    assert made["findings"] == []
    assert " ".join(profile("show", "a")["argv"]) == (
        f"-m {tmp_path}/m.gguf -c 2048 --host 127.0.0.1 --port 81 --temp 1"
    )
    changed = profile("set", "a", "context=", "Host=0.0.0.0", "env.A=b c", "args=-t 2")
    assert (changed["context"], changed["env"], causes(changed)) == (
        None,
        {"A": "b c"},
        ["open-to-network"],
    )
    assert profile("set", "a", "threads=3")["argv"].count("-t") == 1
    profile("duplicate", "a", "b")
    profile_path("c").write_text("modle = 1")
    assert [(row["name"], row["ok"]) for row in profile("list")] == [
        ("a", True),
        ("b", True),
        ("c", False),
    ]
    profile("remove", "c")
    assert profile_names() == ["a", "b"]


def test_a_starter_a_repository_and_cards_by_number(profile, nvml):
    cards = [card.uuid for card in nvml("two-cards").cards]
    made = profile(
        "new", "a", "--starter", "team", "--model", "org/name:Q8_0", "--gpus", "1,0", "--", "-np", 2
    )
    assert (made["hf"], made["model"], made["parallel"]) == ("org/name:Q8_0", None, 2)
    assert made["gpus"] == cards[::-1]
    assert "team" in [starter["name"] for starter in profile("starters")]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (("new", "b"), 2, "profile-invalid"),
        (("new", "b", "--model", "m.gguf", "--port", "http"), 2, "profile-invalid"),
        (("new", "b", "--model", "m.gguf", "--gpus", "7"), 2, "no-gpu-visible"),
        (("new", "../b", "--model", "m.gguf"), 2, "name-invalid"),
        (("new", "a", "--model", "other.gguf"), 1, "name-taken"),
        (("show", "b"), 2, "profile-missing"),
        (("set", "a", "contxt=1"), 2, "profile-invalid"),
        (("set", "a", "hush"), 2, "profile-invalid"),
        (("import", "gone.sh", "--name", "b"), 2, "file-missing"),
        (("import", "--pid", os.getpid()), 2, "import-unsupported"),
        (("export", "a", "--format", "docker"), 2, "export-unsupported"),
        (("check", "a"), 2, "build-missing"),
    ],
)
def test_wrong_use_changes_nothing(profile, arguments, status, cause):
    assert causes(profile("new", "a", "--model", "m.gguf")) == ["model-file-missing"]
    before = profile_path("a").read_text()
    assert causes(profile(*arguments, status=status)) == [cause]
    assert (profile_names(), profile_path("a").read_text()) == (["a"], before)


def test_keys_are_made_replaced_and_never_printed(profile):
    profile("import", "-", "--name", "a", stdin="llama-server -m m.gguf --api-key hush1")
    assert read_keys(key_path("a")) == ["hush1"]
    profile("key", "a", "--stdin", stdin="hush2\r\nhush3\n")
    assert read_keys(key_path("a")) == ["hush2", "hush3"]
    profile("key", "a")
    assert len(read_keys(key_path("a"))[0]) > 32
    profile("key", "a", "--remove")
    assert "--api-key-file" not in profile("show", "a")["argv"]


def test_an_import_offers_the_binary_and_an_export_needs_leave_to_replace(profile, tmp_path):
    server = recorder(tmp_path / "bin", "apr")
    (tmp_path / "go.sh").write_text("bin/llama-server -m /m.gguf -fa")
    offered = profile("import", "go.sh")
    assert (offered["name"], offered["program"], offered["build"]) == ("go", str(server), "current")
    assert profile("import", "go.sh", "--adopt")["build"] != "current"
    assert "-fa on" in profile("export", "go-2", "-o", "out.sh")["text"]
    assert os.access("out.sh", os.X_OK)
    profile("export", "go-2", "-o", "out.sh", status=1)
    assert profile("export", "go-2", "-o", "go.service")["format"] == "systemd"


def test_check_answers_no_for_a_wrong_flag(profile, tmp_path):
    stored("b")
    profile("new", "a", "--model", write_model(tmp_path / "m.gguf"), "--port", spare_port())
    assert profile("check", "a")["ok"]
    profile("set", "a", "args=--tmep 1")
    assert causes(profile("check", "a", status=1))[0] == "flag-invalid"


def test_edit_checks_the_result_and_keeps_a_broken_one(profile, monkeypatch):
    profile("new", "a", "--model", "m.gguf")
    monkeypatch.setenv("VISUAL", "true; echo 'context = \"8k\"' >>")
    monkeypatch.setattr("sys.stderr.fileno", lambda: 2, raising=False)
    assert profile("edit", "a")["context"] == load_profile("a").context == 8192
    profile("edit", "a", status=2)
    assert profile_path("a").read_text().count("8k") == 2


def test_the_real_program_prints_names_as_text(kiln):
    kiln("profile", "import", "-", "--name", "a", input="llama-server -m '/[/]b[bold].gguf'")
    assert "]b[bold].gguf" in kiln("profile", "list").stdout
    assert "-m '/[/]b[bold].gguf'" in kiln("profile", "show", "a").stdout
