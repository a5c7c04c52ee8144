"""What scripts rely on: the commands, flags, JSON keys and exit statuses in docs/commands.md."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from llamakiln.cli.entry import application
from llamakiln.machine import detect
from llamakiln.profiles import saved as profiles
from support import miniature
from support.builds import UNEVEN, WITH_BLACKWELL, WITHOUT_BLACKWELL, stored
from support.cli import ask, call
from support.machines import machine_file
from support.models import sample_model, write_model
from support.serving import spare_port

ROOT = Path(__file__).parents[2]
LOGS = ROOT / "tests/data/logs"
TWO_CARDS = machine_file("two-cards")
LLAMAKILN = [sys.executable, "-m", "llamakiln"]

RECIPE = "--toolkit --host-compiler --arch --patch --cpu -D --target"
PROMISED = {
    "detect": "",
    "plan": f"--machine {RECIPE}",
    "build": f"--source --ref --name {RECIPE}",
    **{f"builds {one}": "" for one in ("list", "show", "use", "rollback", "remove", "export")},
    "builds import": "",
    "builds adopt": "--name",
    "inspect": "--machine",
    "verify": "--profile",
    "models": "",
    "fit": "--machine --build --context --parallel --gpu-layers --tensor-split --cache-type "
    "--cpu-moe-layers",
    "profile new": "--model --build --port --context",
    **{f"profile {one}": "" for one in ("list", "show", "remove", "export")},
    "profile import": "--name",
    "run": "--detach --dry-run",
    **dict.fromkeys(("ps", "stop", "logs", "monitor", "explain", "report"), ""),
    **dict.fromkeys(("upgrade", "compare", "tune"), ""),
    "bisect": "--good --bad --profile --source",
}


def commands_under(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_under(command, f"{name} ")
        else:
            yield prefix + name, command


@pytest.fixture(scope="module")
def commands():
    return dict(commands_under(typer.main.get_command(application(["--help"]))))


def holds(document, keys):
    assert set(keys.split()) <= document.keys()
    for finding in document.get("findings", ()):
        assert {"cause", "message", "fix"} <= finding.keys()
        assert finding["severity"] in ("error", "warning", "note")
    return document


def test_the_promised_commands_take_the_promised_flags(commands):
    for name, flags in PROMISED.items():
        taken = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(flags.split()) <= taken, name


def test_every_command_has_json_examples_and_a_place_in_the_manual(commands):
    manual = (ROOT / "docs/commands.md").read_text()
    for name, command in commands.items():
        text = call(*name.split(), "--help").stdout
        assert "--json" in text, name
        assert "llamakiln " in text.partition("Examples:")[2], name
        options = [one for one in command.params if one.param_type_name == "option"]
        assert all(one.help or one.hidden for one in options), name
        assert f"`{name}`" in manual or f"`{name} " in manual, name


def test_detect_writes_a_file_that_the_others_read(nvml, tmp_path):
    nvml("two-cards")
    machine = holds(ask("detect"), "format system driver gpus toolkits compilers problems")
    holds(machine["gpus"][0], "index uuid name compute_capability memory_mib free_mib")
    (tmp_path / "here.json").write_text(json.dumps(machine))
    assert ask("detect", "--machine", tmp_path / "here.json") == machine


@pytest.fixture
def sealed(monkeypatch):
    """No program can be started, no connection made and no card asked."""

    def forbidden(*arguments, **_):
        pytest.fail(f"An answer from a machine file reached out: {arguments}")

    monkeypatch.setattr(subprocess.Popen, "__init__", forbidden)
    monkeypatch.setattr(socket.socket, "connect", forbidden)
    for probe in ("probe_gpus", "probe_system"):
        monkeypatch.setattr(detect, probe, forbidden)


@pytest.mark.parametrize(("name", "status"), [("two-cards", 0), ("no-gpu", 0), ("no-way", 1)])
def test_plan_from_a_file(sealed, name, status):
    keys = "ok backend toolkit host_compiler architectures cmake_args patches findings rejected"
    answer = holds(ask("plan", "--machine", machine_file(name), status=status), keys)
    machine = json.loads(machine_file(name).read_text())
    assert answer["ok"] == (status == 0)
    assert answer["toolkit"] in [*machine["toolkits"], None]
    assert answer["host_compiler"] in [*machine["compilers"], None]


def test_plan_takes_every_choice(sealed):
    answer = ask(
        *("plan", "--machine", TWO_CARDS, "--toolkit", "13.3", "--arch", "12.0 8.6"),
        *("--host-compiler", "/usr/bin/g++-12", "--patch", "disable-pdl", "-DA=1", "-D", "B=2"),
    )
    assert answer["architectures"] == ["120a-real", "86-real"]
    assert answer["patches"] == ["disable-pdl"]
    assert {"-DA=1", "-DB=2", "-DCMAKE_CUDA_HOST_COMPILER=/usr/bin/g++-12"} < {
        *answer["cmake_args"]
    }
    other = ask("plan", "--machine", TWO_CARDS, "--target", machine_file("rtx5090"))
    assert (other["toolkit"]["version"], other["architectures"]) == ("13.3.73", ["120a-real"])


@pytest.mark.parametrize(
    ("binary", "status", "verdict", "cause"),
    [
        (WITH_BLACKWELL, 0, "native", None),
        (WITHOUT_BLACKWELL, 1, "fails", "ptx-too-new"),
        (UNEVEN, 1, "partial", "no-kernel-image"),
    ],
)
def test_inspect_from_a_file(sealed, binary, status, verdict, cause):
    answer = holds(ask("inspect", binary, "--machine", TWO_CARDS, status=status), "sass ptx gpus")
    first = answer["gpus"][0]
    assert (first["index"], first["verdict"], first["cause"]) == (0, verdict, cause)


@pytest.mark.parametrize(("context", "status"), [(4096, 0), (1 << 22, 1)])
def test_fit_from_a_file_keeps_what_is_given(sealed, tmp_path, context, status):
    given = ("--context", context, "--gpu-layers", "all", "--tensor-split", "3,2")
    answer = ask(
        "fit", sample_model(tmp_path, "llama"), "--machine", TWO_CARDS, *given, status=status
    )
    holds(answer, "fits exact context gpu_layers tensor_split cpu_moe_layers devices host")
    assert (answer["fits"], answer["context"]) == (status == 0, context)
    assert (answer["tensor_split"], len(answer["devices"])) == ([3, 2], 2)
    for place in (*answer["devices"], answer["host"]):
        assert all(type(place[part]) is int for part in ("weights", "context", "compute"))


def test_without_a_terminal_the_app_is_a_summary():
    assert "CUDA 13.3 with GCC 13.3" in call("--machine", TWO_CARDS).stdout


def test_import_and_show_need_no_model_or_build(sealed, tmp_path):
    (tmp_path / "start.sh").write_text("GGML_CUDA_PDL=0 llama-server -m /absent.gguf --jinja\n")
    ask("profile", "import", tmp_path / "start.sh", "--name", "chat")
    shown = ask("profile", "show", "chat")
    assert {"/absent.gguf", "--jinja"} <= set(shown["argv"])
    assert shown["env"] == {"GGML_CUDA_PDL": "0"}
    assert [one["name"] for one in ask("profile", "list")] == ["chat"]
    assert "/absent.gguf" in call("profile", "export", "chat").stdout
    call("profile", "remove", "chat")
    assert ask("profile", "list") == []


def test_explain_succeeds_whenever_it_can_read():
    first = holds(ask("explain", LOGS / "port-in-use-1.log"), "findings")["findings"][0]
    assert (first["cause"], type(first["line"])) == ("port-in-use", int)
    healthy = ask("explain", "-", stdin=(LOGS / "healthy-1.log").read_bytes())
    assert "error" not in [one["severity"] for one in healthy["findings"]]


def test_the_whole_road(tmp_path):
    tree, model = miniature.source_tree(tmp_path / "tree"), write_model(tmp_path / "m/tiny.gguf")
    built = ask("build", "--cpu", "--source", tree, "--name", "first")
    assert (built["name"], Path(built["path"], "bin/llama-server").is_file()) == ("first", True)
    call("builds", "export", "first", tmp_path / "first.tar.gz")
    ask("builds", "import", tmp_path / "first.tar.gz", "--name", "second")
    call("builds", "use", "second")
    call("builds", "rollback")
    current = {one["name"]: one["current"] for one in ask("builds", "list")}
    assert current == {"first": True, "second": False}
    assert [one["path"] for one in ask("models", model.parent)] == [str(model)]

    ask("profile", "new", "chat", "--model", model, "--port", spare_port(), "--", "--jinja")
    assert holds(ask("verify", "first", "--profile", "chat"), "ok steps")["ok"]
    assert "--jinja" in holds(ask("run", "chat", "--dry-run"), "argv env")["argv"]
    assert ask("ps") == []
    ask("run", "chat", "--detach")
    assert holds(ask("ps")[0], "profile pid url state")["state"] == "ready"
    for line in call("monitor", "chat", "--json", "--samples", 2).stdout.splitlines():
        holds(json.loads(line), "time state generation_tps prompt_tps")
    call("stop", "chat")
    assert "listening" in call("logs", "chat").stdout
    assert call("report", "chat").stdout.startswith("#")

    model.unlink()
    assert holds(ask("run", "chat", "--dry-run", status=2), "argv env")["ok"] is False


@pytest.mark.parametrize(
    "words",
    [
        "plan --machine", "plan --target", "inspect", "fit", "explain", "builds adopt",
        "builds import", "profile import --name p", "build --cpu --source",
    ],
)  # fmt: skip
@pytest.mark.parametrize("kind", ["missing", "folder", "noise", "long", "under a file"])
def test_a_wrong_file_is_status_2(tmp_path, words, kind):
    (tmp_path / "noise").write_bytes(bytes(range(256)) * 8)
    (tmp_path / "folder").mkdir()
    path = tmp_path / {"long": "x" * 300, "under a file": "noise/x"}.get(kind, kind)
    readable = (words, kind) in (("explain", "noise"), ("inspect", "folder"))
    answer = ask(*words.split(), path, status=(0, 2) if readable else 2)
    assert readable or holds(answer, "ok findings")["ok"] is False


@pytest.mark.parametrize("words", ["plan --nonsense", "fit", "run absent", "monitor absent"])
def test_wrong_usage_is_status_2_in_json_too(words):
    answer = call(*words.split(), "--json", status=2)
    assert holds(answer.json, "ok findings")["ok"] is False
    assert answer.stderr
    assert not words.startswith("monitor") or answer.stdout.count("\n") == 1


def test_a_bug_ends_in_an_apology_and_a_saved_traceback(monkeypatch, home):
    monkeypatch.setattr(profiles, "list_profiles", lambda: 1 / 0)
    answer = call("profile", "list", "--json", status=1, bug=True)
    [saved] = (home / "state/crashes").iterdir()
    assert str(saved) in answer.stderr
    assert "Traceback" not in answer.stderr
    assert "ZeroDivisionError" in saved.read_text()
    assert answer.json["findings"][0]["cause"] == "internal-error"
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        call("profile", "list", status=1)


@pytest.mark.parametrize("words", ["profile starters", "profile export chat"])
def test_a_reader_that_has_left_is_no_error_to_report(words):
    call("profile", "new", "chat", "--model", "/absent.gguf")
    reading, writing = os.pipe()
    os.close(reading)
    ended = subprocess.run([*LLAMAKILN, *words.split()], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (ended.returncode, b"Broken" in ended.stderr) == (141, False)


def test_closed_streams_a_full_one_and_one_in_ascii(kiln):
    closed = subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *LLAMAKILN, "explain", "-"])
    assert closed.returncode == 0
    arguments = ("plan", "--machine", TWO_CARDS)
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run(
            [*LLAMAKILN, *arguments, "--json"], stdout=full, stderr=subprocess.PIPE
        )
    assert (ended.returncode, b"disk filled up" in ended.stderr) == (1, True)
    assert "native sm_120a" in kiln(*arguments, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_ctrl_c_is_quiet(tmp_path):
    os.mkfifo(tmp_path / "slow")
    with (
        subprocess.Popen(
            [*LLAMAKILN, "plan", "--machine", tmp_path / "slow"],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as child,
        (tmp_path / "slow").open("w"),  # returns once the command has begun to read
    ):
        child.send_signal(signal.SIGINT)
        assert (child.communicate()[1], child.returncode) == (b"", 130)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("run c", ["chat"]), ("builds use ", ["b1", "current"]), ("ins", ["inspect"])],
)
def test_names_are_completed(monkeypatch, typed, offered):
    stored("b1")
    call("profile", "new", "chat", "--model", "/absent.gguf")
    monkeypatch.setenv("_LLAMAKILN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"llamakiln {typed}")
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ") + 1))
    assert call().stdout.split() == offered
