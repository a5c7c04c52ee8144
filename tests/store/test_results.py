"""Every real run is evidence about its build, and only what is the build's fault counts."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pexpect
import pytest

from llamakiln.advice.fixes import RollBack
from llamakiln.findings import Refused
from llamakiln.launch.run import launch
from llamakiln.machine.detect import detect_gpus
from llamakiln.server import servers
from llamakiln.server.history import last_good_build
from llamakiln.store import builds, results
from llamakiln.store.adopt import adopt
from llamakiln.verify.trial import run_trial
from support import miniature
from support.building import build
from support.builds import stored
from support.cli import ask, call
from support.failing import saved_profile, serve_requests
from support.lab import model_file, ready_server
from support.serving import eventually
from support.tui import click_on, opened, shows, until
from support.upstream import CODE, CUDA, quick_request, upstream

FORMATS = Path(__file__).parents[1] / "data/formats"


def standings():
    return {row["name"]: row["standing"] for row in ask("builds", "list")}


def causes(answer):
    return {one["cause"]: one["severity"] for one in answer["findings"]}


@pytest.fixture
def crashed(tmp_path):
    """`good` is current. `bad` has crashed in a live run of chat, on its second request."""
    saved_profile(tmp_path)
    stored("bad", "crash"), stored("good")
    serve_requests("chat", 2)
    builds.use_build("good")


def mend(name, folder):
    """As a change of driver might."""
    shutil.copy(miniature.ready_server(folder / "mended"), builds.get_build(name).server)


def test_an_upgrade_and_a_bisect_speak_for_both_their_builds(tmp_path):
    upstream(tmp_path / "llama.cpp", (CUDA, "flaky"), (CODE, None))
    build(tmp_path / "llama.cpp", "old", ref="b1", cpu=True)
    saved_profile(tmp_path)
    new = ask("upgrade", "--repeats", 2, status=1)["new"]
    assert standings() == {"old": "tested", new: "crashed"}
    assert "It crashed in an upgrade with chat." in call("builds", "show", new).stdout

    for name in ("old", new):
        call("builds", "mark", name, "planned")
    assert standings() == {"old": "planned", new: "planned"}
    quick = ("--request", quick_request(tmp_path), "--rounds", 2)
    found = ask("bisect", "--good", "old", "--bad", new, "--profile", "chat", *quick)
    assert 0 < found["steps"][1]["result"]["failures"] < found["steps"][1]["result"]["trials"]
    assert standings() == {"old": "tested", new: "crashed"}


def test_a_comparison_blames_only_the_builds_that_are_at_fault(tmp_path):
    saved_profile(tmp_path)
    faults = {"none": "tested", "crash": "crashed", "hang": "hung", "garbage": "garbage"}
    faults["out-of-memory"] = "not tested"
    for fault in faults:
        stored(fault, fault)
    call("compare", *faults, "--repeats", 1, "--hang-after", 2)
    assert standings() == faults

    saved_profile(tmp_path, args=["--no-such-flag"])
    call("compare", "none", "--repeats", 1)
    assert standings() == faults


def test_a_judges_no_counts_only_if_it_says_yes_to_another_build(tmp_path):
    saved_profile(tmp_path)
    stored("a"), stored("b")
    call("compare", "a", "b", "--repeats", 1, "--judge", "false")
    assert standings() == {"a": "not tested", "b": "not tested"}
    call("compare", "a", "b", "--repeats", 1, "--judge", "sh -c 'test $LLAMAKILN_BUILD = b'")
    assert standings() == {"a": "failed", "b": "tested"}


@pytest.mark.parametrize(("fault", "standing"), [("none", "tested"), ("crash", "crashed")])
def test_tuning_and_a_lone_trial_count(tmp_path, fault, standing):
    profile = saved_profile(tmp_path)
    stored("tuned", fault)
    run_trial("chat", profile, stored("tried", fault))
    two = tmp_path / "two.json"
    two.write_text(json.dumps([{"prompt": "Hello", "max_tokens": 4}] * 2))
    call("tune", "chat", "--budget", "1s", "--request", two, status=(0, 1))
    assert standings() == {"tuned": standing, "tried": standing}


def test_a_real_server_is_tested_by_its_first_answer_and_blamed_for_a_fault(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(os.environ["LLAMAKILN_HOME"]).parent)
    adopt(ready_server(), "real")
    saved_profile(tmp_path, model=model_file(), context=512, threads=1)
    with monkeypatch.context() as relative:
        relative.setenv("LLAMAKILN_HOME", Path(os.environ["LLAMAKILN_HOME"]).name)
        server = launch("chat").server
    try:
        assert standings() == {"real": "not tested"}
        with servers.client_for(server) as client:
            client.chat("Hello", max_tokens=4)
        eventually(lambda: standings() == {"real": "tested"}, 60)
        os.kill(server.pid, signal.SIGSEGV)
        servers.wait_ended(server, 60)
    finally:
        servers.stop(server)
    assert standings() == {"real": "crashed"}
    assert "SIGSEGV" in call("builds", "show", "real").stdout


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_being_ended_from_outside_is_no_fault(tmp_path, ending):
    saved_profile(tmp_path)
    stored("b")
    server = launch("chat").server
    os.kill(server.pid, ending)
    assert not servers.wait_ended(server, 60).alive
    assert standings() == {"b": "not tested"}


@pytest.mark.parametrize(("fault", "args"), [("out-of-memory", []), ("none", ["--no-such-flag"])])
def test_nor_is_a_lack_of_memory_or_a_wrong_flag(tmp_path, fault, args):
    saved_profile(tmp_path, args=args)
    stored("b", fault)
    with pytest.raises(Refused) as refusal:
        launch("chat", force=True)
    assert refusal.value.log
    assert standings() == {"b": "not tested"}


@pytest.mark.parametrize("cause", ["unknown", "assertion-failed"])
def test_an_abort_while_loading_may_be_a_settings_fault(cause):
    def blamed(**facts):
        return results.is_builds_fault(cause, -signal.SIGABRT, **facts)

    assert not blamed(ready=False, works_elsewhere=False)
    assert blamed(ready=False, works_elsewhere=True)
    assert blamed(ready=True, works_elsewhere=False)


def test_a_crashed_build_is_launched_and_chosen_with_a_warning(crashed, tmp_path):
    used = call("builds", "use", "bad", "--json")
    assert (used.json["current"], used.json["machines"][0]["status"]) == (True, "excluded")
    assert "Build bad crashed in a live run with chat" in used.stderr
    assert causes(ask("run", "chat", "--dry-run"))["build-failed-here"] == "warning"
    saved_profile(tmp_path, "other")
    assert causes(ask("profile", "check", "other"))["build-failed-here"] == "note"
    assert "crashed in a live run" in call("run", "chat", "--detach").stderr
    call("stop", "chat")


@pytest.mark.parametrize("command", [("use", "bad"), ("rollback",)])
@pytest.mark.parametrize(("reply", "current"), [("n", "good"), ("y", "bad")])
def test_on_a_terminal_it_asks_first(crashed, command, reply, current):
    argv = ["-m", "llamakiln", "builds", *command]
    with pexpect.spawn(sys.executable, argv, encoding="utf-8", timeout=120) as child:
        child.expect("crashed in a live run")
        child.expect("all the same")
        child.sendline(reply)
        child.expect(pexpect.EOF)
    assert builds.current_name() == current


async def test_so_does_the_app(crashed):
    async with opened("builds") as pilot:
        await until(pilot, "✗ crashed")
        await pilot.press("down")
        await until(pilot, "It crashed in a live run with chat.")
        await pilot.press("u")
        await until(pilot, "Make it current all the same?")
        assert builds.current_name() == "good"
        await click_on(pilot, "Use it")
        await until(pilot, lambda: builds.current_name() == "bad")


async def test_a_crashed_build_is_never_called_ready(crashed):
    builds.use_build("bad")
    assert "✓" not in call("profile", "check", "chat").stdout
    async with opened("launch", size=(120, 40)) as pilot:
        await until(pilot, "launch it all the same")
        assert not shows(pilot.app, "Ready")


def test_the_fix_that_goes_back_warns_like_any_other_choice(crashed, nvml):
    fix = RollBack.of("Go back", "good", "bad")
    assert "crashed in a live run" in fix.caveat
    assert "crashed in a live run" in fix.apply()
    nvml("two-cards")
    stored("blackwell", architectures="120a-real")
    assert "cannot run on GPU 1" in RollBack.of("Go back", "bad", "blackwell").apply()


def test_only_a_run_of_that_profile_which_gets_further_clears_it(crashed, tmp_path):
    builds.use_build("bad")
    serve_requests("chat", 1)
    call("verify", "bad")
    assert standings()["bad"] == "crashed"
    mend("bad", tmp_path)
    saved_profile(tmp_path, "other")
    serve_requests("other", 2)
    assert standings()["bad"] == "crashed"
    serve_requests("chat", 2)
    assert standings()["bad"] == "tested"
    assert "build-failed-here" not in causes(ask("run", "chat", "--dry-run"))


def test_garbage_is_cleared_only_by_a_run_whose_answers_are_read(tmp_path):
    saved_profile(tmp_path)
    stored("b", "garbage")
    call("verify", "b", "--profile", "chat", status=1)
    serve_requests("chat", 3)
    assert (standings(), last_good_build("chat")) == ({"b": "garbage"}, None)
    mend("b", tmp_path)
    call("compare", "b", "--repeats", 1)
    assert (standings(), last_good_build("chat")) == ({"b": "tested"}, "b")


def test_verifying_clears_a_failure_however_late_it_came(tmp_path):
    saved_profile(tmp_path), saved_profile(tmp_path, "other")
    late = {"work": "run", "symptom": "crash", "cause": "unknown", "message": "", "requests": 900}
    here = results.new_result(detect_gpus(), "planned")
    results.record_run(stored("b"), here, results.Failure(profile="chat", **late))
    assert causes(ask("verify", "b", "--profile", "other"))["build-failed-here"] == "warning"
    assert ask("verify", "b", "--profile", "chat")["status"] == "tested"


def test_no_run_overrules_the_users_own_mark(tmp_path):
    saved_profile(tmp_path)
    stored("b")
    call("builds", "mark", "b", "excluded", "--note", "Wrong logits.")
    serve_requests("chat", 2)
    assert standings() == {"b": "excluded"}
    assert "Wrong logits." in call("run", "chat", "--dry-run").stderr


def test_an_earlier_record_keeps_its_other_machines(tmp_path):
    saved_profile(tmp_path)
    kept = stored("b")
    shutil.copy(FORMATS / "machines-1.json", kept.path / results.RESULTS)
    (earlier,) = results.results_of(kept)
    serve_requests("chat", 1)
    there, here = results.results_of(kept)
    assert (there, here.status) == (earlier, "tested")
