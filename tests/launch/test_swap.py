"""One server in the place of others: who must go, and who comes back."""

import os
import signal
import subprocess
import sys
import threading
import urllib.request

import pytest

from llamakiln.findings import Cancelled, Refused
from llamakiln.launch.checking import check_launch
from llamakiln.launch.run import launch
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, edit_profile, load_profile
from llamakiln.server import servers
from llamakiln.server.history import running_server
from llamakiln.server.launch import spare_port
from llamakiln.server.pausing import paused_for
from llamakiln.store.adopt import adopt
from support.builds import stored
from support.cli import ask, call
from support.failing import saved_profile
from support.groups import (
    build_for_cards,
    hold,
    orphans_of,
    real_build,
    real_group,
    real_profile,
    running_names,
    streamed,
)
from support.lab import model_file
from support.machines import described_machine
from support.models import sample_model
from support.serving import eventually

FAST, SLOW = (gpu.uuid for gpu in described_machine("two-cards").gpus)


def causes(answer):
    return [finding["cause"] for finding in answer["findings"]]


@pytest.fixture
def cards(nvml):
    driver = nvml("two-cards")
    build_for_cards()
    return driver


def holding(driver, folder, name, card, mib, **settings):
    saved_profile(folder, name, gpus=(driver.cards[card].uuid,), **settings)
    server = launch(name).server
    hold(driver, card, server.pid, mib)
    return server


def needing_the_fast_card(folder, name="big", **settings):
    model, placed = sample_model(folder, "gpt-oss"), {"gpus": (FAST,), "gpu_layers": "all"}
    return saved_profile(folder, name, model=model, **{"context": 8192, **placed, **settings})


def test_a_new_profile_is_fitted_as_if_our_servers_were_stopped(cards, tmp_path):
    model, port = sample_model(tmp_path, "qwen3moe"), spare_port()
    ask("profile", "new", "alone", "--model", model, "--port", port, "--fit")
    holding(cards, tmp_path, "chat", 0, 12000, port=port)
    made = ask("profile", "new", "later", "--model", model, "--port", port, "--fit")
    ask("profile", "new", "beside", "--model", model, "--fit", "--beside")
    assert load_profile("later") == load_profile("alone")
    assert "with chat stopped" in made["findings"][-1]["message"]
    assert load_profile("beside").value("cpu_moe_layers") > 0
    assert not check_launch("beside").in_the_way.servers


def test_a_launch_says_who_holds_the_room_and_stops_only_them(cards, tmp_path):
    holding(cards, tmp_path, "chat", 0, 9000)
    holding(cards, tmp_path, "tiny", 0, 300)
    holding(cards, tmp_path, "elsewhere", 1, 9000)
    needing_the_fast_card(tmp_path)
    first = ask("run", "big", "--detach", status=1)["findings"][0]
    assert first["cause"] == "gpu-out-of-memory"
    assert "chat holds 8.8 GiB on GPU 0" in first["message"]
    assert "llamakiln run big --replace" in first["fix"]
    assert ask("run", "big", "--replace", "--dry-run")["in_the_way"] == ["chat"]
    assert len(running_names()) == 3
    assert ask("run", "big", "--replace", "--detach")["replaced"] == ["chat"]
    assert set(running_names()) == {"big", "tiny", "elsewhere"}


def test_a_profile_that_llama_cpp_would_shrink_is_offered_the_swap_too(cards, tmp_path):
    holding(cards, tmp_path, "chat", 0, 9000)
    needing_the_fast_card(tmp_path, gpu_layers=None)
    checked = check_launch("big")
    assert checked.ok
    assert [one.cause for one in checked.in_the_way.findings] == ["memory-held"]


def test_where_the_driver_does_not_tell_the_estimate_says_what_is_held(cards, tmp_path):
    needing_the_fast_card(tmp_path, "first")
    launch("first")
    cards.set(0, free_mib=3000, processes={1: None})
    needing_the_fast_card(tmp_path, "second")
    assert check_launch("second").in_the_way.names == ["first"]
    assert check_launch("second", swap=True).ok


def test_memory_that_other_programs_hold_is_named_and_never_taken(cards, tmp_path):
    chat = holding(cards, tmp_path, "chat", 0, 1000)
    needing_the_fast_card(tmp_path)
    with subprocess.Popen(["sleep", "600"]) as stranger:
        hold(cards, 0, stranger.pid, 9000)
        refusal = ask("run", "big", "--replace", "--detach", status=1)
        stranger.kill()
    assert any(
        "sleep" in one["message"] and "8.8 GiB" in one["message"] for one in refusal["findings"]
    )
    assert running_server("chat").pid == chat.pid


def test_a_failed_swap_restores_the_old_server_as_it_was(tmp_path, home):
    real_build()
    group = real_group()
    launch("desk")
    edit_profile("coder", {"context": 256})
    (tmp_path / "lora.gguf").write_text("not an adapter")
    real_profile("big", f"--lora {tmp_path}/lora.gguf", port=group.port)
    failed = ask("run", "big", "--replace", "--detach", status=1)
    assert causes(failed)[-1] == "server-restored"
    assert running_names() == {"desk": "ready"}
    assert "ctx-size = 256" not in running_server("desk").launch["preset"]
    assert "Paris" in "".join(streamed(f"{running_server('desk').url}/v1", "writer"))
    assert (orphans_of(home), paused_for("swap").launches) == ([], ())


@pytest.fixture
def stuck_swap(tmp_path):
    """`chat` runs, and `big` wants its port and will load for ever."""
    stored("good")
    stored("stuck", "never-ready")
    port = saved_profile(tmp_path, "chat", build="good").port
    saved_profile(tmp_path, "big", build="stuck", port=port)
    launch("chat")


def swapping(name="big"):
    command = [sys.executable, "-m", "llamakiln", "run", name, "--replace", "--detach"]
    return subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)


def settles(home, expected):
    eventually(lambda: running_names() == expected and not orphans_of(home))
    return not paused_for("swap").launches


def test_a_cancelled_swap_restores_it(stuck_swap, home):
    cancel = threading.Event()
    with pytest.raises(Cancelled, match="chat is running again"):
        launch(
            "big",
            swap=True,
            cancel=cancel,
            on_progress=lambda line: "Loading" in line and cancel.set(),
        )
    assert settles(home, {"chat": "ready"})


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_swap_restores_it(stuck_swap, home, ending):
    with swapping() as swap:
        eventually(lambda: running_names() == {"big": "loading"})
        os.killpg(swap.pid, ending)
    assert settles(home, {"chat": "ready"})


def test_an_interrupt_at_the_very_start_of_the_newcomer_restores_it(stuck_swap, home, monkeypatch):
    start = servers.start

    def interrupted(planned, *arguments, **more):
        server = start(planned, *arguments, **more)
        if planned.profile == "big":
            raise KeyboardInterrupt
        return server

    monkeypatch.setattr(servers, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        launch("big", swap=True)
    assert running_names() == {"chat": "ready"}


def test_a_swap_killed_between_the_two_restores_it(tmp_path, home):
    stored("stubborn", "ignore-stop")
    port = saved_profile(tmp_path, "chat").port
    saved_profile(tmp_path, "big", port=port)
    first = launch("chat").server
    with swapping() as swap:
        eventually(lambda: running_names() == {"chat": "stopping"})
        os.killpg(swap.pid, signal.SIGKILL)
    first.process.send(signal.SIGKILL)
    assert settles(home, {"chat": "ready"})
    assert running_server("chat").pid != first.pid


def test_a_killed_swap_whose_newcomer_then_dies_restores_it(stuck_swap, home):
    with swapping() as swap:
        eventually(lambda: running_names() == {"big": "loading"} and running_server("big").pid)
        os.killpg(swap.pid, signal.SIGKILL)
    running_server("big").supervisor.send(signal.SIGKILL)
    assert settles(home, {"chat": "ready"})


def test_a_killed_swap_whose_newcomer_gets_ready_stands(tmp_path, home):
    stored("good")
    slow = stored("slow")
    real = slow.server.rename(slow.bin / "real")
    waiting = f'case "$*" in *--port*) until [ -e "{tmp_path}/go" ]; do sleep 0.1; done;; esac'
    slow.server.write_text(f'#!/bin/sh\n{waiting}\nexec "{real}" "$@"\n')
    slow.server.chmod(0o755)
    port = saved_profile(tmp_path, "chat", build="good").port
    saved_profile(tmp_path, "big", build="slow", port=port)
    launch("chat")
    with swapping() as swap:
        eventually(lambda: running_names() == {"big": "loading"})
        os.killpg(swap.pid, signal.SIGKILL)
    (tmp_path / "go").touch()
    assert settles(home, {"big": "ready"})


def test_a_second_swap_waits_its_turn(stuck_swap, tmp_path):
    saved_profile(tmp_path, "third", build="good", port=load_profile("chat").port)
    with swapping() as swap:
        eventually(lambda: running_names() == {"big": "loading"})
        with pytest.raises(Refused, match="Another swap"):
            launch("third", swap=True)
        swap.send_signal(signal.SIGINT)
    assert running_names() == {"chat": "ready"}


def test_an_edit_shows_until_a_restart_and_a_failed_restart_goes_back(tmp_path):
    stored("good")
    stored("bad", "out-of-memory")
    saved_profile(tmp_path, build="good")
    ask("run", "chat", "--detach")
    assert not ask("ps")[0]["edited"]
    ask("profile", "set", "chat", "context=2048")
    assert "edited since it started" in call("ps").stdout
    assert not ask("restart", "chat")["edited"]
    assert "2048" in running_server("chat").launch["argv"]

    ask("profile", "set", "chat", "build=bad")
    failed = ask("restart", "chat", status=1)
    assert (causes(failed)[0], causes(failed)[-1]) == ("gpu-out-of-memory", "server-restored")
    assert [(one["build"], one["edited"]) for one in ask("ps")] == [("good", True)]
    with open(failed["log"]) as log:  # noqa: PTH123
        assert "out of memory" in log.read()


def test_closed_connections_delay_only_a_server_that_binds_otherwise(lab):
    """August's server, like ik_llama.cpp's, has SO_REUSEPORT, and later ones SO_REUSEADDR."""
    port = spare_port()
    for name in ("aug", "apr"):
        adopt(lab(f"server-{name}") / "bin/llama-server", name)
        create_profile(name, Profile(model=str(model_file()), build=name, port=port, context=512))
    first = launch("aug").server
    urllib.request.urlopen(f"{first.url}/health").read()
    told = []
    assert launch("aug", again=True, on_progress=told.append).server.pid != first.pid
    assert not any("Waiting" in line for line in told)

    cancel = threading.Event()
    with pytest.raises(Cancelled, match="aug is running again"):
        launch(
            "apr", swap=True, cancel=cancel, on_progress=lambda s: "Waiting" in s and cancel.set()
        )


def test_an_edit_points_to_a_restart_only_while_it_runs(tmp_path):
    stored("good")
    saved_profile(tmp_path)
    launch("chat")
    assert "llamakiln restart chat" in call("profile", "set", "chat", "context=512").stderr
    call("stop", "chat")
    assert "llamakiln run chat" in call("profile", "set", "chat", "context=256").stderr
