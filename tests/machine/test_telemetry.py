import os
import re
from pathlib import Path

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llamakiln
from llamakiln.machine.gpus import probe_gpus
from llamakiln.machine.nvml import nvml_session
from llamakiln.machine.telemetry import card_handles, read_gpus
from llamakiln.machine.xids import Xid, XidWatch, describe_xids, xids_in
from llamakiln.monitor.attachment import card_warnings, cpu_fallback
from llamakiln.toolbox.text import MIB

FAULT = "3,912,8812402117,-;NVRM: Xid (PCI:0000:{}:00): {}, pid=5120, name=llama-server\n"
NO_SUCH_PROCESS = 2**22 + 1


def test_a_card_reports_the_servers_share_and_why_it_is_slow(nvml):
    held = {os.getpid(): 9000, os.getppid(): 500}
    nvml("two-cards").set(0, processes=held, free_mib=6311, power_w=168, throttle_reasons=0x25)
    first, second = read_gpus({os.getpid()})
    assert (first.memory_server, first.memory_others) == (9000 * MIB, 1000 * MIB)
    assert (first.watts, first.throttled_by) == (168, ("power limit", "temperature"))
    assert (second.memory_server, second.throttled_by) == (0, ())


@pytest.mark.parametrize("processes", [{NO_SUCH_PROCESS: 9000}, {os.getpid(): None}])
def test_the_share_is_unknown_in_a_container_and_on_wsl(nvml, processes):
    nvml("two-cards").set(0, processes=processes)
    assert read_gpus({os.getpid()})[0].memory_server is None


@pytest.mark.parametrize(
    ("kernel", "card", "on_the_cpu"),
    [
        ("6.6.87.2-microsoft-standard-WSL2", {}, False),
        ("6.8.0", {"free_mib": 7000}, False),
        ("6.8.0", {}, True),
        ("6.8.0", {"free_mib": 14000, "drawing": {os.getppid(): 2100}}, True),
    ],
)
def test_an_empty_list_proves_nothing_where_it_may_be_short(
    nvml, monkeypatch, kernel, card, on_the_cpu
):
    monkeypatch.setattr("platform.release", lambda: kernel)
    nvml("two-cards").set(0, **card)
    assert bool(cpu_fallback(None, read_gpus({os.getpid()}))) == on_the_cpu


@pytest.mark.parametrize("has_second_form", [True, False])
def test_nearly_full_goes_by_what_is_really_free(nvml, has_second_form):
    driver = nvml("two-cards")
    driver.set(0, memory_mib=97887, reserved_mib=640, free_mib=2048)
    driver.set(1, memory_mib=12288, reserved_mib=380, free_mib=5)
    if not has_second_form:
        driver.fail("MemoryInfo_v2", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    (found,) = card_warnings(read_gpus(), working=False)
    assert found.message == "GPU 1 (RTX 3060) is nearly full: 5 MiB free."


def test_what_a_card_will_not_say_is_unknown_and_a_lost_one_hides_no_other(nvml):
    driver = nvml("two-cards")
    driver.set(0, power_w=None, utilisation=None, throttle_reasons=None)
    driver.lose(1)
    first, second = read_gpus()
    assert (first.watts, first.load_percent, first.throttled_by) == (None, None, None)
    assert (first.temperature, first.lost, second.lost) == (40, False, True)


def functions_that_we_call():
    source = "".join(file.read_text() for file in Path(llamakiln.__file__).parent.rglob("*.py"))
    named = set(re.findall(r"\bnvml(?:Init|Shutdown|Device|System|EventSet)\w*", source))
    assert len(named) > 20
    return sorted(named)


def test_every_function_that_we_call_is_the_bindings():
    assert [name for name in functions_that_we_call() if not hasattr(pynvml, name)] == []


def test_any_one_function_may_be_missing_from_the_binding(nvml, kernel_log):
    nvml("two-cards")
    essential = {"nvmlInit", "nvmlDeviceGetCount", "nvmlDeviceGetHandleByIndex"}
    without_cards = set()
    for name in functions_that_we_call():
        with pytest.MonkeyPatch.context() as patch, nvml_session():
            patch.delattr(pynvml, name)
            XidWatch(filter(None, card_handles()), kernel_log).finish()
            answering = [card for card in read_gpus({os.getpid()}) if not card.lost]
            if (len(answering), len(probe_gpus().gpus)) != (2, 2):
                without_cards.add(name)
            patch.undo()  # so that the session can end
    assert without_cards == essential


@pytest.mark.parametrize(
    "absent",
    [
        ("Temperature", "CurrentClocksThrottleReasons"),
        ("TemperatureV", "CurrentClocksEventReasons"),
    ],
)
@pytest.mark.parametrize("absent_from", ["driver", "binding"])
def test_either_generation_of_a_query_is_enough(nvml, monkeypatch, absent, absent_from):
    driver = nvml("two-cards")
    driver.set(0, temperature=83, throttle_reasons=0x20)
    for name in absent:
        if absent_from == "driver":
            driver.fail(name, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        else:
            monkeypatch.delattr(pynvml, f"nvmlDeviceGet{name}")
    card = read_gpus()[0]
    assert (card.temperature, card.throttled_by) == (83, ("temperature",))


def test_without_a_driver_there_are_no_cards():
    assert read_gpus() == ()


@pytest.fixture
def kernel_log(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # so that there is no journal to fall back on
    return tmp_path / "kmsg"


def test_a_fault_that_both_sources_report_counts_once(nvml, kernel_log):
    driver = nvml("two-cards")
    kernel_log.write_text(FAULT.format("01", 13))
    with nvml_session():
        watch = XidWatch(card_handles()[:1], kernel_log)
        driver.xid(0, 43)
        with kernel_log.open("a") as log:
            log.write(FAULT.format("01", 43) + FAULT.format("01", 31) + FAULT.format("02", 79))
        assert watch.finish() == (Xid(43, "0000:01:00"), Xid(31, "0000:01:00"))


def test_could_not_check_differs_from_none(nvml, kernel_log):
    driver = nvml("two-cards")
    with nvml_session():
        assert describe_xids(XidWatch(card_handles(), kernel_log).finish()) == "none"
        driver.fail("RegisterEvents", card=1)
        assert describe_xids(XidWatch(card_handles(), kernel_log).finish()) == "could not check"
        kernel_log.touch()
        assert describe_xids(XidWatch(card_handles(), kernel_log).finish()) == "none"


@pytest.mark.parametrize(("prints", "expected"), [("", None), (FAULT.format("01", 8), (8,))])
def test_the_journal_counts_only_where_it_shows_the_kernel(kernel_log, prints, expected):
    journalctl = kernel_log.with_name("journalctl")
    journalctl.write_text(f"#!/bin/sh\nprintf '{prints}'\n")
    journalctl.chmod(0o755)
    found = XidWatch([], kernel_log).finish()
    assert (found and tuple(xid.code for xid in found)) == expected


@given(st.text(), st.integers(0, 999))
def test_an_xid_is_found_among_any_text(noise, code):
    xid = Xid(code, "0000:0a:00")
    assert xid in xids_in(noise + xid.kernel_line + noise)
