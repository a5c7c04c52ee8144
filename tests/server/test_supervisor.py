import subprocess
import sys
from dataclasses import replace

import pytest

from llamakiln.machine.xids import Xid
from llamakiln.server.history import last_good_among
from llamakiln.server.supervisor.logs import LOGS_KEPT, RotatingLog, Tail
from llamakiln.server.supervisor.records import RestartPolicy, Run

CRASH = Run(id="1", profile="p", build="new", started=0, ready=5, ended=60, ending="crashed")


def delays(*crashes):
    policy, streak, found = RestartPolicy(), (), []
    for crash in crashes:
        streak = policy.streak(streak, crash)
        found.append(policy.delay(streak))
    return found


def test_restarts_back_off_and_the_third_crash_is_the_last():
    assert delays(CRASH, CRASH, CRASH) == [2, 8, None]


def test_a_long_steady_run_forgives_earlier_crashes():
    assert delays(CRASH, CRASH, replace(CRASH, ended=4000)) == [2, 8, 2]


@pytest.mark.parametrize("crash", [replace(CRASH, ready=None), replace(CRASH, xids=(Xid(79),))])
def test_what_cannot_start_is_not_restarted(crash):
    assert delays(crash) == [None]


def ran(build, ending="stopped", requests=3):
    return replace(CRASH, build=build, ending=ending, requests=requests)


@pytest.mark.parametrize(
    ("newest_first", "good"),
    [
        ([ran("c", "crashed", 1), ran("b"), ran("a")], "b"),
        ([ran("b", requests=0), ran("a")], "a"),
        ([ran("b", "crashed"), ran("b"), ran("a")], "a"),
        ([ran("b", "crashed"), ran("a", requests=0)], "a"),
        ([ran("a", requests=0), ran("a", "crashed")], None),
        ([ran("b", "lost")], "b"),
        ([replace(ran("b", "failed-to-start", 0), ready=None)], None),
    ],
)
def test_the_last_good_build_answered_and_has_not_crashed_since(newest_first, good):
    assert last_good_among(newest_first) == good


def test_a_log_rotates_at_whole_lines_and_a_follower_misses_none(tmp_path):
    log, tail, seen = RotatingLog(tmp_path / "log", limit=100), Tail(tmp_path / "log"), []
    for number in range(100):
        log.write(b"line ")
        log.write(b"%d\n" % number)
        seen += tail.read()
    assert seen + tail.read() == [f"line {number}" for number in range(100)]
    assert len(list(tmp_path.iterdir())) == LOGS_KEPT + 1
    assert all(path.stat().st_size < 120 for path in tmp_path.iterdir())
    assert (tmp_path / "log.1").read_text().startswith("line ")


def test_a_follower_gets_safe_text_and_survives_truncation(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(b"old " * 100 + b"\n\x1b[31mred\x1b[0m \xff\r\nhalf")
    tail = Tail(path, backlog=40)
    assert tail.read() == ["red \ufffd"]
    path.write_text("new\n")
    assert tail.read() == ["new"]


def test_the_supervisor_loads_none_of_the_heavy_libraries():
    code = "import sys, llamakiln.server.supervisor.__main__; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "httpx", "rich", "ssl"} & set(loaded)
