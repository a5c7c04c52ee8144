"""A coder and an embedder at one address, a large model swapped in, and a reboot."""

import psutil
import pytest

from llamakiln.server.history import running_server
from llamakiln.server.launch import spare_port
from llamakiln.store.builds import use_build
from support.cli import ask
from support.groups import (
    build_for_cards,
    client_at,
    hold,
    orphans_of,
    real_build,
    running_names,
    streamed,
)
from support.lab import model_file
from support.models import sample_model
from support.serving import eventually

GENERATIONS = ["apr", pytest.param("dec", marks=pytest.mark.slow)]


def morning(port):
    small = ("--model", model_file(), "--context", 512, "--", "-t", 1)
    ask("profile", "new", "coder", *small)
    ask("profile", "new", "embed", *small, "--embeddings", "--pooling", "mean")
    ask("group", "new", "desk", "coder", "embed", "--port", port, "--fit")


def both_answer(base_url):
    assert "Paris" in "".join(streamed(base_url, "coder"))
    with client_at(base_url) as client:
        assert (
            len(client.embeddings.create(model="embed", input="def f():").data[0].embedding) == 576
        )


@pytest.mark.parametrize("generation", GENERATIONS)
def test_two_models_at_one_address_make_way_for_a_large_one(generation, nvml, tmp_path, home):
    driver, port = nvml("two-cards"), spare_port()
    build_for_cards()
    use_build(real_build(generation).name)
    morning(port)
    # Only its header is here, so a small real model serves in the large one's place.
    large = ("fit", sample_model(tmp_path, "qwen3moe"), "--build", "cuda", "--context", "64k")
    on_idle_cards = ask(*large)

    base_url = ask("run", "desk", "--detach")["connect"]["base_url"]
    both_answer(base_url)
    for card, member in enumerate(psutil.Process(running_server("desk").pid).children()):
        hold(driver, card, member.pid, 6000)

    in_their_place, beside_them = ask(*large), ask(*large, "--beside")
    assert in_their_place["argv"] == on_idle_cards["argv"]
    assert beside_them["host"]["weights"] > in_their_place["host"]["weights"] + 2**30

    ask("profile", "new", "large", "--model", model_file(), "--context", 1024, "--port", port)
    refusal = ask("run", "large", "--detach", status=1)["findings"][0]
    assert "desk" in refusal["message"]
    assert "llamakiln run large --replace" in refusal["fix"]
    assert ask("run", "large", "--replace", "--detach")["replaced"] == ["desk"]
    assert running_names() == {"large": "ready"}
    assert "Paris" in "".join(streamed(base_url, "coder"))  # the editor's settings stay as they are

    assert ask("run", "desk", "--replace", "--detach")["replaced"] == ["large"]
    both_answer(base_url)
    ask("stop", "desk")
    assert eventually(lambda: not orphans_of(home))


def test_after_a_reboot_it_is_all_there_again(systemd, home):
    real_build()
    morning(port := spare_port())
    ask("autostart", "enable", "desk")
    assert running_names() == {}
    for _ in range(2):
        systemd.reboot()
        eventually(lambda: running_names() == {"desk": "ready"})
        both_answer(f"http://127.0.0.1:{port}/v1")
    systemd.shut_down()
    assert (running_names(), orphans_of(home)) == ({}, [])
    assert [one["ending"] for one in ask("ps", "--all") if one["profile"]] == ["stopped"]
