import json
import os
import signal

import pytest

from llamakiln.models.forecast import Curve, Speed
from llamakiln.monitor.sample import GENERATION
from llamakiln.server import servers
from llamakiln.server.supervisor.activity import read_activity
from llamakiln.server.supervisor.records import RestartPolicy
from support.cli import ask
from support.lab import model_file, ready_server
from support.machines import machine_file
from support.serving import eventually, generate, kept_busy, launch_for, miniature_launch, running
from support.tui import opened, screen_text, shows, type_in, until


def latest(pilot):
    session = pilot.app.tabs["monitor"].session
    return session and session.latest


def generating(pilot):
    return lambda: latest(pilot) and latest(pilot).generation_tps


async def test_the_empty_monitor_names_the_next_keys_and_notices_a_new_server(tmp_path):
    async with opened("monitor") as pilot:
        await until(pilot, "4 Launch a profile")
        await pilot.press("t", "x", "o", "h")
        await until(pilot, "Nothing has run yet")
        await pilot.press("escape")
        with running(miniature_launch(tmp_path)):
            await until(pilot, "glimmer idle")


async def test_a_real_server_is_paused_killed_and_restarted_under_the_monitor():
    launch = launch_for(ready_server(), model_file(), "--slots", restart=True)
    with running(launch, restarts=RestartPolicy(delays=(1,))) as server:
        client = servers.client_for(server)
        async with opened("monitor") as pilot:
            with kept_busy(client):
                await until(pilot, "generating")
                await until(pilot, generating(pilot))
                os.kill(server.pid, signal.SIGSTOP)
                await until(pilot, "The server is paused")
                assert shows(pilot.app, "generation ? tok/s")
                await pilot.press("z")
                await until(pilot, "Requests ─")
                await pilot.press("escape")
                os.kill(server.pid, signal.SIGCONT)
                await until(pilot, generating(pilot))
                os.kill(server.pid, signal.SIGKILL)
            await until(pilot, "glimmer was killed by SIGKILL")
            await until(pilot, "glimmer idle")
            assert servers.refresh(server).pid != server.pid
            with kept_busy(client):
                await until(pilot, generating(pilot))


async def test_a_real_server_is_held_against_its_forecast():
    rates = {"generation_range": (8000, 9900), "prompt_range": (1, 2), "prompt_tps": 1.5}
    beyond_any_cpu = Curve(speeds=[Speed(depth=0, generation_tps=9000, **rates)], on_host=True)
    launch = launch_for(ready_server(), model_file(), "--slots").replace(expected=beyond_any_cpu)
    with running(launch) as server:
        async with opened("monitor") as pilot:
            await until(pilot, "expected 9,000")
            assert not shows(pilot.app, "was expected")
            with kept_busy(servers.client_for(server)):
                await until(pilot, "where 8,000 to 9,900 was expected")
        sample = ask("monitor", "glimmer", "--samples", 1)
        assert sample["expected"]["generation_tps"] == 9000


async def test_one_key_tests_it_another_copies_and_stopping_asks(tmp_path):
    with running(miniature_launch(tmp_path)) as server:
        async with opened("monitor") as pilot:
            await until(pilot, "glimmer idle")
            await pilot.press("t")
            await until(pilot, "24 tokens at")
            assert shows(pilot.app, "first token after")
            await pilot.press("c")
            await until(pilot, "Base URL")
            await pilot.press("enter", "escape", "x")
            assert pilot.app.clipboard == f"{server.url}/v1"
            await until(pilot, "Stop glimmer?")
            await pilot.press("y")
            await until(pilot, "l launches it again")
            assert shows(pilot.app, "■ glimmer stopped")
            await pilot.press("h")
            await until(pilot, "glimmer on b1: stopped")


async def test_a_look_at_another_tab_leaves_no_gap_but_watching_does_pause(tmp_path, monkeypatch):
    with running(miniature_launch(tmp_path)):
        async with opened("monitor") as pilot:
            await until(pilot, "glimmer idle")
            session, before = pilot.app.tabs["monitor"].session, latest(pilot)
            await pilot.press("1")
            await until(pilot, lambda: latest(pilot) is not before)
            await pilot.press("5")
            await until(pilot, "glimmer idle")
            assert pilot.app.tabs["monitor"].session is session
            monkeypatch.setattr("llamakiln.tui.monitor.tab._WATCHED_UNSEEN_SECONDS", 0.01)
            await pilot.press("1")
            await until(pilot, lambda: session.stopped)
            await pilot.press("5")
            await until(pilot, lambda: not pilot.app.tabs["monitor"].session.stopped)


async def test_switching_and_attaching(tmp_path):
    first = miniature_launch(tmp_path, name="first")
    second = miniature_launch(tmp_path, "slow", name="second")
    with running(first), running(second):
        async with opened("monitor") as pilot:
            await until(pilot, "second idle")
            await pilot.press("S")
            await until(pilot, "An address…")
            await pilot.press("down", "enter")
            await until(pilot, "first idle")
            await pilot.press("a")
            await type_in(pilot, "no [/] address")
            await until(pilot, "is not a server's address")
            await type_in(pilot, second.port)
            await until(pilot, "second idle")


@pytest.mark.parametrize("size", [(80, 24), (200, 60)])
async def test_eight_cards_with_hostile_names_all_fit(tmp_path, nvml, size):
    machine = json.loads(machine_file("two-cards").read_text())
    card = {**machine["gpus"][0], "name": "[/] RTX PRO 6000 Blackwell Max-Q Workstation Edition"}
    driver = nvml({**machine, "gpus": [{**card, "uuid": f"GPU-{n}"} for n in range(8)]})
    driver.set(7, temperature=77, power_w=None)
    with running(miniature_launch(tmp_path, name="n" * 80)):
        async with opened("monitor", size=size) as pilot:
            await until(pilot, "77 ?/180 W")
            assert all(f"{n} [/] RTX" in screen_text(pilot.app) for n in range(8))
            assert shows(pilot.app, "prompt - tok/s")


@pytest.mark.parametrize(("key", "left"), [("q", 1), ("x", 0)])
async def test_quitting_asks_whether_to_leave_the_server_running(tmp_path, key, left):
    with running(miniature_launch(tmp_path)):
        async with opened("machine") as pilot:
            await pilot.press("q")
            await until(pilot, "Still running: glimmer.")
            await pilot.press("escape")
            await until(pilot, lambda: not shows(pilot.app, "Leave it"))
            await pilot.press("q")
            await until(pilot, "Leave it running")
            await pilot.press(key)
            await pilot.app.workers.wait_for_complete()
            assert pilot.app.return_code == 0
        assert len(servers.list_servers()) == left


async def test_requests_from_before_it_opened_are_drawn_and_give_the_idle_speed(tmp_path):
    with running(miniature_launch(tmp_path)) as server:
        with servers.client_for(server) as client:
            generate(client, 500)
        eventually(lambda: read_activity(server.folder))
        async with opened(None) as pilot:
            await until(pilot, "idle · last request 200 tok/s")
            drawn = pilot.app.tabs["monitor"].session.timeline.columns(GENERATION, 200, 1)
    assert {round(rate) for rate in drawn if rate} == {200}
    assert 2 <= sum(map(bool, drawn)) <= 3
