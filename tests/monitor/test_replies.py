import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.monitor import poller
from llamakiln.monitor.rates import Meter
from llamakiln.monitor.sample import GENERATION, KEPT_SECONDS, Sample, Timeline
from llamakiln.server.supervisor.logs import LogReader
from llamakiln.views import monitor
from llamakiln.views.charts import bar_rows
from support.recordings import GENERATIONS, recording

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
names = st.sampled_from(["id", "data", "status", "value", "default_generation_settings", "n_ctx"])
anything = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner), max_leaves=8
)
FRAMES = [frame for name in GENERATIONS for frame in recording(name)["cancelled"]["frames"]]
LINES = [line for frame in FRAMES for line in frame["log"]]


@given(anything)
def test_no_reply_makes_a_parser_raise(reply):
    for parse in (poller.parse_slots, poller.parse_props, poller.parse_router_models):
        parse(reply)
    assert poller.parse_metrics(str(reply)) is None
    assert 0 <= (poller.parse_progress(reply) or 0) <= 1


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(FRAMES), st.integers(0, 99), scalars), max_size=12))
def test_damaged_replies_in_any_order_give_sane_rates(damages):
    meter, reader = Meter(), LogReader()
    for step, (frame, place, value) in enumerate(damages):
        slots, now = copy.deepcopy(frame["slots"]), step / 2
        slots[0][sorted(slots[0])[place % len(slots[0])]] = value
        if parsed := poller.parse_slots(slots):
            meter.saw_slots(now, parsed)
        if counters := poller.parse_metrics(frame["metrics"].replace(str(place), str(value))):
            meter.saw_counters(now, counters)
        if event := reader.event(LINES[place % len(LINES)].replace(str(step), str(value))):
            meter.saw_event(now, event)
        for rate in (meter.generation_tps(now), meter.prompt_tps(now), meter.generated_tokens):
            assert 0 <= (rate or 0) < float("inf")
        assert all(map(monitor.slot_phase, meter.slots(now)))
        assert all(map(monitor.request_row, meter.requests()))


@pytest.mark.parametrize(
    ("generation", "sleeping", "lets_sleep"),
    [("aug", None, False), ("apr", False, False), ("dec", False, True), ("ik", None, False)],
)
def test_each_generation_is_told_by_what_it_offers(generation, sleeping, lets_sleep):
    recorded = recording(generation)
    props = poller.parse_props(recorded["props"])
    assert props == poller.Props(False, sleeping, 4, 1024, "smollm2-135m-q8_0")
    assert poller.parse_metrics(recorded["one"]["frames"][0]["metrics"]).lets_sleep is lets_sleep


def test_a_chart_starts_at_zero_and_leaves_the_unknown_blank():
    assert bar_rows([None, 0, 0.01, 50, 100, 100], 100) == [" _▁▄██"]
    assert bar_rows([None, 0, 25, 75], 100, height=2) == ["   ▄", " _▄█"]
    assert (monitor.rate(None), monitor.rate(0)) == ("?", "0")


def test_a_timeline_keeps_gaps_and_forgets_what_its_ring_overwrites():
    timeline = Timeline()
    for time, rate in ((100, 20), (101, 0), (103, 30)):
        timeline.add(Sample(time=time, state="busy", generation_tps=rate))
    assert timeline.columns(GENERATION, 5) == [None, 20, 0, None, 30]
    assert timeline.columns(GENERATION, 1, step=5) == [25]
    timeline.add(Sample(time=101 + KEPT_SECONDS, state="busy", generation_tps=7))
    assert timeline.columns(GENERATION, 2) == [None, 7]
