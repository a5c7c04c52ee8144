import signal
import subprocess
import sys

import pytest

from llamakiln.experiments import records
from llamakiln.server import servers
from llamakiln.store import builds
from support import miniature
from support.builds import stored
from support.failing import saved_profile
from support.serving import eventually
from support.upstream import CODE, DOCS, answer, quick_request, said, temporary_builds, upstream


@pytest.fixture
def source(tmp_path):
    saved_profile(tmp_path)
    return tmp_path / "llama.cpp"


def arguments(source, good, bad, *more):
    ends = ("--good", good, "--bad", bad, "--profile", "chat", "--source", source, "--cpu")
    return ("bisect", *ends, "--request", quick_request(source.parent), *more)


def test_a_commit_that_does_not_build_leaves_a_range_and_no_build_stays(source):
    hashes = upstream(source, (CODE, "no-compile"), (CODE, "crash"))
    found = answer(*arguments(source, "b1", "b3", "--repeats", 1), status=1)
    assert found["first_bad"] is None
    assert [commit["hash"] for commit in found["suspects"]] == hashes[1:]
    assert [step["verdict"] for step in found["steps"]] == ["good", "bad", "skip"]
    assert (builds.build_names(), builds.current_name(), temporary_builds()) == ([], None, [])
    assert "one of these 2" in said("bisect", "--last", "--revert", status=1)


def test_a_fault_that_comes_and_goes_is_tried_again(source):
    hashes = upstream(source, (CODE, "flaky"), (CODE, None))
    found = answer(*arguments(source, "b1", "b3"))
    good, _, culprit = found["steps"]
    assert found["first_bad"] == hashes[1]
    assert (culprit["result"]["trials"], culprit["result"]["failures"]) == (2, 1)
    assert good["result"]["trials"] >= 7


def test_a_slowdown_is_found_through_a_merge_in_a_mirror(source):
    upstream(source, (DOCS, None))
    miniature.git(source, "checkout", "--quiet", "-b", "side", "b1")
    culprit = miniature.commit(source, "Simplify", fault="slow")
    miniature.git(source, "checkout", "--quiet", "master")
    miniature.git(source, "merge", "--quiet", "--no-edit", "side")
    miniature.git(source, "config", "uploadpack.allowFilter", "true")
    found = answer(*arguments(source, "b1", "master"), "--source", f"file://{source}")
    assert found["first_bad"] == culprit
    assert (found["fault"]["symptom"], found["fault"]["ratio"]) == ("slow", pytest.approx(0.25))


def test_after_a_kill_the_server_comes_back_and_the_work_goes_on(source, tmp_path, capfd):
    hashes = upstream(source, (CODE, "garbage"))
    stored("mine")
    before = answer("run", "chat", "--detach")
    # The second time that this judge is run, it waits to be interrupted.
    judge, gate = tmp_path / "judge", tmp_path / "gate"
    second = f"[ -e {gate}.1 ] && [ ! -e {gate}.2 ]"
    judge.write_text(f"#!/bin/sh\n{second} && touch {gate}.2 && sleep 200\ntouch {gate}.1\n")
    judge.chmod(0o755)
    command = arguments(source, "b1", "b2", "--stop-running", "--judge", judge, "--repeats", 2)
    (tmp_path / "requests.json").write_text('{"prompt": "An answer long enough to judge"}')
    process = subprocess.Popen([sys.executable, "-m", "llamakiln", *map(str, command)])
    eventually(gate.with_suffix(".2").exists)
    assert servers.list_servers() == []
    process.send_signal(signal.SIGKILL)
    process.wait()

    eventually(lambda: [one for one in servers.list_servers() if one.state == "ready"])
    assert len(temporary_builds()) == 2
    found = answer("bisect", "--resume")
    _, resumed, afterwards = capfd.readouterr().err.partition("Resuming, with 2 trials")
    assert resumed
    assert "Building" not in afterwards
    assert (found["first_bad"], found["fault"]["symptom"]) == (hashes[1], "garbage")
    assert [(one.url, one.state) for one in servers.list_servers()] == [(before["url"], "ready")]
    assert (temporary_builds(), records.unfinished()) == ([], {})


def test_ends_that_are_not_what_they_are_said_to_be_are_refused(source):
    upstream(source, (CODE, "crash"), (CODE, None))
    refusal = answer(*arguments(source, "b2", "b3"), status=1)["findings"]
    assert "is not good" in refusal[0]["message"]
    assert (records.unfinished(), temporary_builds()) == ({}, [])


@pytest.mark.parametrize(
    ("good", "bad", "cause"),
    [
        ("b2", "b1", "range-invalid"),
        ("b1", "b1", "range-invalid"),
        ("b1", "b9", "ref-unknown"),
        ("--upload-pack=x", "b2", "ref-invalid"),
    ],
)
def test_bad_ends_are_refused_before_any_build(source, good, bad, cause):
    upstream(source, (CODE, None))
    assert answer(*arguments(source, good, bad), status=2)["findings"][0]["cause"] == cause
