"""Rates from what real servers of three generations and a fork answered, replayed."""

import dataclasses
import statistics
import tracemalloc
from itertools import pairwise

import pytest

from llamakiln.machine.telemetry import GpuReading
from llamakiln.monitor.poller import Counters, SlotReply, parse_metrics, parse_props, parse_slots
from llamakiln.monitor.rates import Meter
from llamakiln.monitor.sample import GENERATION, Sample, Timeline
from llamakiln.server.supervisor.logs import LogReader
from support.recordings import GENERATIONS, SECRET_PROMPT, recording

EVERYTHING = ("slots", "metrics", "log")
each_generation = pytest.mark.parametrize("generation", GENERATIONS)


def replay(generation, work, sources=EVERYTHING, meter=None, start=1000):
    """The meter, a sample for each frame, and the server's own timings."""
    recorded, meter, reader = recording(generation), meter or Meter(), LogReader()
    props, samples = parse_props(recorded["props"]), []
    for frame in recorded[work]["frames"]:
        now = start + frame["time"]
        if "slots" in sources:
            meter.saw_slots(now, parse_slots(frame["slots"]))
        if "metrics" in sources:
            meter.saw_counters(now, parse_metrics(frame["metrics"]))
        for event in filter(None, map(reader.event, frame["log"] if "log" in sources else ())):
            meter.saw_event(now, event)
        samples.append(
            Sample(
                time=now,
                state="busy" if meter.busy(now) else "idle",
                generation_tps=meter.generation_tps(now),
                prompt_tps=meter.prompt_tps(now),
                slots=meter.slots(now, props),
            )
        )
    return meter, samples, recorded[work]["timings"]


def rates(samples):
    return [sample.generation_tps for sample in samples if sample.generation_tps]


@each_generation
@pytest.mark.parametrize("work", ["one", "four"])
@pytest.mark.parametrize("sources", [EVERYTHING, ("slots",)])
def test_live_rates_agree_with_the_servers_own_timings(generation, work, sources):
    _, samples, timings = replay(generation, work, sources)
    own = sum(each["predicted_per_second"] for each in timings)
    # The frames are further apart where the server was slow to answer.
    live = [(b.generation_tps, b.time - a.time) for a, b in pairwise(samples) if b.generation_tps]
    assert statistics.fmean(*zip(*live, strict=True)) == pytest.approx(own, rel=0.03)
    assert (samples[0].generation_tps, samples[-1].generation_tps) == (0, 0)


@each_generation
def test_each_of_four_slots_has_its_own_rate_and_context(generation):
    _, samples, timings = replay(generation, "four")
    middle = samples[len(samples) // 2]
    assert [slot.phase for slot in middle.slots] == ["generating"] * 4
    assert sum(slot.generation_tps for slot in middle.slots) == pytest.approx(
        middle.generation_tps, rel=0.1
    )
    for used in (slot.context_used for slot in middle.slots):
        assert used is None if generation == "ik" else 14 < used < 200
    assert len(timings) == 4


@each_generation
@pytest.mark.parametrize("work", ["one", "four", "short"])
@pytest.mark.parametrize("sources", [EVERYTHING, ("slots", "metrics"), ("log",), ("metrics",)])
def test_every_token_is_counted_once(generation, work, sources):
    meter, _, timings = replay(generation, work, sources)
    assert meter.generated_tokens == sum(each["predicted_n"] for each in timings)


@each_generation
@pytest.mark.parametrize("sources", [EVERYTHING, ("slots", "metrics"), ("log",)])
def test_short_requests_back_to_back_run_at_the_speed_of_one(generation, sources):
    _, samples, timings = replay(generation, "short", sources)
    own = statistics.mean(each["predicted_per_second"] for each in timings)
    assert statistics.mean(rates(samples)) == pytest.approx(own, rel=0.2)


@each_generation
def test_recent_requests_carry_the_servers_timings_and_cache_reuse(generation):
    meter, _, timings = replay(generation, "short")
    assert len(meter.requests()) == len(timings)
    latest, own = meter.requests()[0], timings[-1]
    assert (latest.complete, latest.generated_tokens) == (True, 8)
    assert latest.prompt_tokens == own["prompt_n"]
    assert latest.cached_tokens == (own["cache_n"] or 13)  # Aug's timings leave it out
    assert latest.generation_tps == pytest.approx(own["predicted_per_second"], abs=0.01)


def test_a_fork_that_calls_a_reading_slot_idle_is_seen_to_read_by_its_log():
    meter, samples, _ = replay("ik", "cancelled")
    reading = [sample for sample in samples if sample.slots[0].phase == "prompt"]
    assert len(reading) >= 2
    assert {sample.state for sample in reading} == {"busy"}
    assert reading[-1].generation_tps == 0
    assert [one.complete for one in meter.requests()] == [True, False]
    assert replay("ik", "cancelled", ("slots",))[1][-1].state == "idle"


@pytest.mark.parametrize("generation", GENERATIONS[:3])
@pytest.mark.parametrize("sources", [EVERYTHING, ("slots",)])
def test_a_cancelled_requests_count_is_not_taken_for_the_next_ones(generation, sources):
    meter, samples, [own] = replay(generation, "cancelled", sources)
    reading = [sample for sample in samples if sample.slots[0].phase == "prompt"]
    assert len(reading) >= 2
    assert reading[-1].generation_tps == 0
    assert 80 <= meter.generated_tokens <= 110
    if "log" in sources:
        answered, cancelled = meter.requests()
        assert (answered.complete, cancelled.complete) == (True, False)
        assert 60 <= cancelled.generated_tokens <= 70
        # While older servers kept /slots waiting, the recording did not note when lines came.
        within = 1.1 if generation == "dec" else 2
        assert 1 / within < reading[-1].prompt_tps / own["prompt_per_second"] < within


@each_generation
@pytest.mark.parametrize("sources", [("metrics",), ("log",)])
def test_without_slots_the_rate_is_unknown_until_something_tells_it(generation, sources):
    _, samples, [own] = replay(generation, "one", sources)
    assert next(sample for sample in samples if sample.state == "busy").generation_tps is None
    assert rates(samples)[-1] == pytest.approx(own["predicted_per_second"], rel=0.1)


@each_generation
def test_a_restart_that_nobody_noticed_makes_no_spike(generation):
    meter, before, _ = replay(generation, "four")
    _, after, _ = replay(generation, "one", meter=meter, start=before[-1].time + 0.5)
    _, undisturbed, _ = replay(generation, "one")
    assert max(rates(after)) <= max(rates(undisturbed)) * 1.01


def test_prompt_text_is_dropped_at_the_door():
    frames = recording("aug")["cancelled"]["frames"]
    assert SECRET_PROMPT in str(frames[-1]["slots"])
    meter, samples, _ = replay("aug", "cancelled")
    assert "secret" not in repr((samples, vars(meter)))


def test_draft_acceptance_is_read_in_both_wordings():
    lead = "slot print_timing: id  0 | task 7 | "
    for lines in (
        [lead, "draft acceptance rate = 0.75000 (   30 accepted /    40 generated)"],
        [lead + "draft acceptance = 0.75000 (   30 accepted /    40 generated), mean len =  2.50"],
    ):
        meter, reader = Meter(), LogReader()
        released = (
            "slot      release: id  0 | task 7 | stop processing: n_tokens = 9, truncated = 0"
        )
        for event in filter(None, map(reader.event, [*lines, released])):
            meter.saw_event(1, event)
        assert meter.requests()[0].draft_acceptance == 0.75


def test_counters_rounded_to_six_digits_give_no_rate_until_they_have_grown():
    meter = Meter()
    meter.saw_counters(0, Counters(2.5e6, 50_000, 0, 0))
    meter.saw_counters(10, Counters(2.50001e6, 50_000.1, 0, 0))
    assert not meter.generation_tps(10)
    meter.saw_counters(20, Counters(2.501e6, 50_020, 0, 0))
    assert meter.generation_tps(20) == pytest.approx(50)


def test_a_day_of_samples_takes_no_more_memory_than_its_first_hours():
    meter, timeline = Meter(), Timeline()
    base = Sample(time=0, state="busy", cards=(GpuReading(0, load_percent=50, watts=100),))

    def live(seconds):
        for now in seconds:
            meter.saw_slots(now, (SlotReply(0, True, now // 60, 4096, now % 60 * 25, processed=9),))
            rate = meter.generation_tps(now)
            timeline.add(dataclasses.replace(base, time=now, generation_tps=rate))
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = live(range(0, 14_400, 20)), live(range(14_400, 86_400, 20))
    finally:
        tracemalloc.stop()
    assert late - early < 20_000
    assert timeline.columns(GENERATION, 1, 60) == [25]
