import contextlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln.experiments.experiment import Pace
from llamakiln.experiments.results import difference, in_turn
from llamakiln.findings import BadInput
from llamakiln.verify.requests import judge_from, seconds_from


def verdicts(change, noise, count):
    chance = random.Random(1)
    for _ in range(1000):
        before, after = (
            [m * chance.gauss(1, noise) for _ in range(count)] for m in (1, 1 + change)
        )
        yield difference(before, after).verdict


@pytest.mark.parametrize(("noise", "count"), [(0.005, 3), (0.1, 2), (0.1, 3), (0.1, 10)])
def test_noise_alone_is_a_tie(noise, count):
    assert list(verdicts(0, noise, count)).count("tie") >= 980


def test_a_real_slowdown_is_seen_through_ordinary_noise():
    assert list(verdicts(-0.1, 0.015, 3)).count("slower") >= 950


def test_a_tiny_difference_or_a_single_sample_is_a_tie():
    assert difference([100] * 3, [102] * 3).verdict == "tie"
    assert (difference([100], [60]).verdict, difference([100], [60]).noise) == ("tie", None)


def test_a_huge_difference_needs_no_second_sample():
    assert difference([100], [40]).verdict == "slower"


def test_turns_cancel_a_steady_drift():
    assert [name for number in range(2) for name in in_turn("ab", number)] == list("abba")


def test_time_left_goes_by_the_cached_builds_and_not_the_cold_one():
    assert Pace(builds_left=3, trials_left=4).seconds_left() is None
    assert Pace(3, 4, builds=[3000, 60], trials=[10]).seconds_left(of_this_build=20) == 180


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90", 90), ("90s", 90), ("10 min", 600), ("1h30m", 5400), ("1.5H", 5400)],
)
def test_a_budget_is_read_as_people_write_it(typed, seconds):
    assert seconds_from(typed) == seconds


@pytest.mark.parametrize("typed", ["", "0", "-5", "ten", "5 days", "1" * 500])
def test_a_budget_that_is_none_is_refused(typed):
    with pytest.raises(BadInput):
        seconds_from(typed)


def test_a_judge_is_a_program_and_never_a_shell_line(tmp_path):
    script = tmp_path / "my judge.sh"
    script.touch(0o755)
    assert judge_from(str(script)) == (str(script),)
    assert judge_from("sh -c 'a | b'")[1:] == ("-c", "a | b")
    with pytest.raises(BadInput, match="not run by a shell"):
        judge_from("true | true")


@given(st.text())
def test_any_text_is_read_or_refused(typed):
    for read in (seconds_from, judge_from):
        with contextlib.suppress(BadInput):
            assert read(typed)
