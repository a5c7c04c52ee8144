import os
import time
from dataclasses import replace

import pytest

from llamakiln.findings import warning
from llamakiln.machine.telemetry import GpuReading
from llamakiln.models.forecast import Curve, Speed
from llamakiln.monitor import pace
from llamakiln.monitor.pace import Pace
from llamakiln.monitor.sample import Sample, Slot
from llamakiln.toolbox.text import MIB

CARD = GpuReading(0, throttled_by=(), lanes=16, most_lanes=16, watts_limit=150)


def speed(depth, tps):
    return Speed(
        depth=depth,
        generation_tps=tps,
        prompt_tps=20 * tps,
        generation_range=(0.8 * tps, 1.2 * tps),
        prompt_range=(12 * tps, 30 * tps),
    )


def pace_of(*, on_host=False):
    return Pace("chat", Curve(speeds=(speed(0, 100), speed(60000, 25)), on_host=on_host), set)


def after(watched, seconds, *slots, cards=(CARD,), findings=()):
    for second in range(seconds + 1):
        sample = Sample(time=second, state="busy", slots=slots, findings=findings)
        found = watched.concerns(sample, cards)
    return " ".join(finding.message for finding in found)


def generating(tps, depth=100):
    return Slot(0, "generating", context_used=depth, generation_tps=tps)


def test_an_answer_of_unknown_depth_is_not_judged():
    assert after(pace_of(), 9, Slot(0, "generating", generation_tps=1)) == ""


def test_only_a_lasting_shortfall_of_one_request_counts():
    assert "generated at 30.0 tok/s, where 80 to 119" in after(pace_of(), 5, generating(30))
    assert not after(pace_of(), 2, generating(30))
    assert not after(pace_of(), 5, generating(70))
    assert not after(pace_of(), 5, generating(30), replace(generating(30), id=1))
    assert "read a prompt at 300" in after(pace_of(), 9, Slot(0, "prompt", prompt_tps=300))


def test_what_is_expected_follows_the_depth():
    watched = pace_of()
    assert not after(watched, 5, generating(24, depth=60000))
    assert watched.expected.generation_tps == 25


def test_it_stays_while_idle_and_goes_once_the_speed_is_back():
    watched = pace_of()
    after(watched, 5, generating(30))
    assert after(watched, 5, Slot(0, "idle"))
    assert not after(watched, 1, generating(95))


@pytest.mark.parametrize(
    ("on_host", "card", "others", "read", "words"),
    [
        (False, {"throttled_by": ("power limit", "temperature")}, 0, 0, "by its temperature"),
        (False, {"throttled_by": ("power limit",)}, 0, 0, "power limit of 150 W"),
        (True, {"lanes": 4}, 0, 0, "4 of its 16 PCIe lanes"),
        (False, {"lanes": 4}, 0, 0, "No cause shows"),
        (True, {"lanes": 4}, 0, 90 * MIB, "reads 90 MiB a second from disk"),
        (True, {}, 3, 0, "taking 3.0 of the processor's cores"),
        (False, {}, 3, 0, "No cause shows"),
    ],
)
def test_it_names_the_likely_cause(monkeypatch, on_host, card, others, read, words):
    monkeypatch.setattr(pace, "_usage", lambda at, _: pace._Usage(at, at * others, at * read))
    assert words in after(
        pace_of(on_host=on_host), 5, generating(30), cards=[replace(CARD, **card)]
    )


def test_a_fallback_comes_before_any_other_cause():
    fallback, hot = warning("cpu-fallback", "On the CPU."), replace(CARD, throttled_by=("heat",))
    assert "fallen back" in after(pace_of(), 5, generating(3), cards=[hot], findings=(fallback,))


def test_the_servers_own_work_is_not_put_down_to_others():
    own, anyone = pace._usage(0, [os.getpid()]), pace._usage(0, [])
    assert anyone.others - own.others == pytest.approx(time.process_time(), abs=1)
