import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln.builder.history import Commit
from llamakiln.experiments.bisect.judging import (
    Fault,
    tries_to_clear,
    verdict_on_fault,
    verdict_on_speed,
)
from llamakiln.experiments.bisect.search import Range
from llamakiln.experiments.results import Reading
from llamakiln.findings import error

AREAS = st.sampled_from([(), ("core",), ("server",), ("cuda",)])


def line(*areas):
    return [Commit(hash=str(n), parents=[str(n - 1)], areas=a) for n, a in enumerate(areas, 1)]


def hunt(commits, culprit, unbuildable=()):
    """The suspects that are left, and the commits tried on the way."""
    bad = {culprit}
    for commit in commits:
        bad |= {commit.hash} if bad & set(commit.parents) else set()
    span, verdicts = Range(commits), {"0": "good", commits[-1].hash: "bad"}
    while commit := span.next_to_try(verdicts):
        assert commit not in verdicts
        verdicts[commit] = "skip" if commit in unbuildable else "bad" if commit in bad else "good"
    return [commit.hash for commit in span.suspects(verdicts)], list(verdicts)[2:]


@pytest.mark.parametrize("others", [(), ("core",), ("server",)])
@pytest.mark.parametrize("place", range(1, 7))
def test_the_only_cuda_change_of_six_takes_two_builds(place, others):
    commits = line(*[("cuda",) if n == place else others for n in range(1, 7)])
    suspects, tried = hunt(commits, str(place))
    assert suspects == [str(place)]
    assert tried == [str(n) for n in (place, place - 1) if 0 < n < 6]


def test_compiled_commits_come_first_but_any_can_be_the_culprit():
    suspects, tried = hunt(line((), ("core",), (), (), (), ("core",), (), ()), "4")
    assert (suspects, tried[0]) == (["4"], "2")


def test_a_long_range_takes_about_its_logarithm():
    commits = line(*[("core",)] * 1000)
    assert max(len(hunt(commits, str(n))[1]) for n in (1, 333, 1000)) <= math.log2(1000) + 1
    assert 9 <= Range(commits).builds_left({"1000": "bad"}) <= 11


def test_unbuildable_commits_leave_a_range_only_when_they_border_on_the_culprit():
    commits = line(*[("core",)] * 8)
    assert hunt(commits, "7", unbuildable={"3", "4"})[0] == ["7"]
    assert hunt(commits, "4", unbuildable={"3", "4"})[0] == ["3", "4", "5"]


@st.composite
def histories(draw):
    commits, heads = [], ["0"]
    for number in range(1, draw(st.integers(1, 14)) + 1):
        parents = draw(
            st.lists(st.integers(0, number - 1).map(str), min_size=1, max_size=2, unique=True)
        )
        commits.append(Commit(hash=str(number), parents=parents, areas=draw(AREAS)))
        heads = [*(head for head in heads if head not in parents), str(number)]
    return [*commits, Commit(hash="tip", parents=heads)]


@given(histories(), st.data())
def test_with_merges_and_skips_the_culprit_is_never_lost(commits, data):
    names = [commit.hash for commit in commits]
    culprit = data.draw(st.sampled_from(names))
    suspects, tried = hunt(commits, culprit)
    assert suspects == [culprit]
    assert set(commits[names.index(culprit)].parents) <= {"0", *tried}
    assert culprit in hunt(commits, culprit, data.draw(st.sets(st.sampled_from(names))))[0]


def readings(*verdicts):
    return [Reading(verdict=verdict) for verdict in verdicts]


def test_the_rarer_a_fault_the_more_trials_clear_a_commit():
    always, half, rare = (readings(*["crash"] * n, *["passed"] * (4 - n)) for n in (4, 2, 1))
    assert tries_to_clear(always) == 3
    assert 0.5 ** tries_to_clear(half) < 0.01
    assert 0.75 ** tries_to_clear(rare) < 0.01


def test_another_fault_is_skipped_and_not_blamed():
    fault = Fault.shown_by(readings("passed", "crash"))
    verdicts = [
        verdict_on_fault(fault, readings(one), 2)
        for one in ("hang", "garbage", "not-tested", "passed")
    ]
    assert verdicts == ["bad", "skip", "skip", None]
    assert verdict_on_fault(fault, readings("passed", "passed"), 2) == "good"


def test_a_flag_that_a_commit_lacks_is_not_the_judges_no():
    no, flag = (
        Reading(verdict="failed", finding=error(c, "")) for c in ("judge-failed", "flag-invalid")
    )
    fault = Fault.shown_by([no])
    assert [verdict_on_fault(fault, [one], 1) for one in (no, flag)] == ["bad", "skip"]


def test_one_stray_timing_does_not_decide_a_slowdown():
    fault = Fault(symptom="slow", rate="generation", ratio=0.64)
    assert verdict_on_speed(fault, [0.7, 0.6], None) == "bad"
    assert verdict_on_speed(fault, [0.7, 1.0], None) is None
    assert verdict_on_speed(fault, [0.7, 1.0, 0.97, 1.02, 0.99], None) == "good"


def test_each_commit_has_its_place_on_the_strip():
    span = Range(line(*[("core",)] * 8))
    verdicts = {"0": "good", "2": "good", "4": "skip", "7": "bad"}
    expected = "good good suspect skip trying suspect bad bad"
    assert span.states(verdicts, "5") == tuple(expected.split())
