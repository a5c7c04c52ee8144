"""Groups on llama-server's real router."""

import os
import signal
import subprocess
import sys

import httpx
import openai
import psutil
import pytest

from llamakiln.launch.run import launch
from llamakiln.profiles.groups import Group, create_group
from llamakiln.profiles.secrets import key_path
from llamakiln.server.history import get_server, running_server
from llamakiln.server.launch import spare_port
from support import miniature
from support.cli import ask, call
from support.groups import orphans_of, real_build, real_group, real_profile, running_names, streamed
from support.serving import eventually, processes_of
from support.upstream import CODE, quick_request, upstream

both_routers = pytest.mark.parametrize(
    "generation", ["apr", pytest.param("dec", marks=pytest.mark.slow)]
)


def states():
    return {name: member.state for name, member in get_server("desk").members.items()}


def crash(member):
    before = get_server("desk").members[member].crashes
    process_of(member).kill()
    eventually(lambda: get_server("desk").members[member].crashes > before)


def has_let_go_of(member):
    """April's router may have to be told of a crash, and then to start and dismiss a successor."""
    since_its_start = get_server("desk").log.read_text().rpartition(f"with name={member} on")[2]
    return f"name={member} exited" in since_its_start and "unload: " not in since_its_start


def process_of(member):
    children = psutil.Process(running_server("desk").pid).children()
    return next(one for one in children if member in one.cmdline())


@both_routers
def test_the_official_client_streams_from_two_members_at_one_address(generation, home):
    real_build(generation)
    real_group(members=("coder", "écrivain"))
    real_profile("écrivain", "--alias prose -fa --no-mmap", context=768)
    base_url = ask("run", "desk", "--detach")["connect"]["base_url"]
    assert states() == {"coder": "ready", "écrivain": "ready"}
    for model in ("coder", "écrivain", "prose"):
        pieces = streamed(base_url, model)
        assert "Paris" in "".join(pieces)
        assert len(list(filter(None, pieces))) > 1
    assert "768" in process_of("écrivain").cmdline()
    listed = httpx.get(f"{base_url}/models", trust_env=False).json()["data"]
    assert {one["id"] for one in listed} == {"coder", "écrivain"}

    sample = call("monitor", "écrivain", "--json", "--samples", 1).json
    assert (sample["state"], sample["slots"][0]["context"]) == ("idle", 768)
    assert "member of the group desk" in call("stop", "coder", status=1).stderr
    assert eventually(lambda: get_server("desk").run.requests)
    ask("stop", "desk")
    assert (get_server("desk").run.requests, processes_of(home)) == (3, [])


@both_routers
def test_on_demand_a_member_is_loaded_by_its_first_request(generation):
    real_build(generation)
    real_group(on_demand=True)
    url = launch("desk").server.url
    assert states() == {"coder": "unloaded", "writer": "unloaded"}
    assert "Paris" in "".join(streamed(f"{url}/v1", "writer"))
    assert eventually(lambda: states() == {"coder": "unloaded", "writer": "ready"})


@both_routers
def test_a_members_key_guards_the_group_and_is_never_shown(generation):
    real_build(generation)
    real_group()
    real_profile("coder", "--api-key hush-1234")
    started = call("run", "desk", "--detach")
    server, how = running_server("desk"), ask("connect", "desk")
    with pytest.raises(openai.AuthenticationError):
        streamed(how["base_url"], "writer")
    script = f'{how["openai"]}\necho "$OPENAI_API_KEY"\n{how["curl"]} -s --noproxy "*"'
    key, answer = subprocess.check_output(["sh", "-c", script], text=True).split("\n", 1)
    assert (key, '"choices"' in answer) == ("hush-1234", True)
    shown = (started.stdout, started.stderr, how, call("connect").stdout, server.launch)
    assert "hush" not in f"{shown} {server.log.read_text()} {process_of('coder').cmdline()}"

    ask("group", "key", "desk")
    assert ask("ps")[0]["edited"]
    ask("restart", "writer")
    assert streamed(how["base_url"], "coder", key_path("desk").read_text().strip())


@both_routers
def test_a_crashed_member_comes_back_while_the_others_serve(generation, home):
    real_build(generation)
    real_group()
    url = f"{launch('desk').server.url}/v1"
    crash("coder")
    assert "coder has crashed 1 time" in call("ps").stdout
    assert streamed(url, "writer")
    for _ in range(2):
        eventually(lambda: has_let_go_of("coder") and states()["coder"] in ("crashed", "unloaded"))
        assert "Paris" in "".join(streamed(url, "coder"))
        eventually(lambda: states()["coder"] == "ready")
        crash("coder")
    eventually(lambda: not running_names() and not processes_of(home))
    assert "coder failed again and again" in call("logs", "desk", "--explain").stdout


@both_routers
def test_a_member_that_cannot_load_fails_the_start_by_name(generation, home, tmp_path):
    real_build(generation)
    real_group()
    (tmp_path / "lora.gguf").write_text("not an adapter")
    real_profile("writer", f"--lora {tmp_path}/lora.gguf")
    failed = ask("run", "desk", "--detach", "--force", status=1)
    assert any("its member writer failed" in one["message"] for one in failed["findings"])
    assert eventually(lambda: not processes_of(home))


@both_routers
@pytest.mark.parametrize("victim", ["command", "supervisor", "router"])
def test_a_kill_during_the_start_leaves_nothing_orphaned(generation, victim, home, tmp_path):
    real_build(generation)
    real_group()
    command = [sys.executable, "-m", "llamakiln", "run", "desk", "--detach"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as run:
        server = eventually(lambda: (one := running_server("desk")) and one.pid and one)
        router = psutil.Process(server.pid)
        member = eventually(router.children)[0]
        member.suspend()  # so that the group is still starting
        os.kill(
            {"command": run.pid, "supervisor": server.supervisor.pid}.get(victim, server.pid),
            signal.SIGKILL,
        )
        if victim == "command":
            member.resume()
    expected = {"desk": "ready"} if victim == "command" else {}
    assert eventually(lambda: running_names() == expected and not orphans_of(home))
    ask("stop", "desk")
    assert eventually(lambda: not processes_of(home))


def test_what_the_router_cannot_do_is_said_with_llama_swap_offered():
    real_build("apr")
    real_build("aug")
    real_profile("old", build="aug")
    real_profile("new")
    real_profile("odd", '--chat-template-kwargs \'{"a": "x;y"}\'')
    real_profile("here", env={"GGML_CUDA_PDL": "0"})
    real_profile("there", env={"GGML_CUDA_PDL": "1"})
    groups = {
        "one build": ("old", "new"),
        "has no router": ("old",),
        "cannot hold": ("new", "odd"),
        "differ in GGML_CUDA_PDL": ("here", "there"),
    }
    for number, (words, members) in enumerate(groups.items()):
        create_group(f"g{number}", Group.of(members=members, port=spare_port()))
        first = ask("run", f"g{number}", "--detach", status=1)["findings"][0]
        assert (first["cause"], words in first["message"]) == ("router-unsupported", True)
        assert f"profile export g{number} --format llama-swap" in first["fix"]
        assert call("profile", "export", f"g{number}", "--format", "llama-swap").stdout
    assert running_names() == {}


def test_an_upgrade_tries_every_member_and_takes_the_group_along(tmp_path, lab):
    source, main = tmp_path / "llama.cpp", "tools/server/main.c"
    upstream(source)
    # What is built passes all but --version on to a real server, since it has no router itself.
    real = lab("server-apr") / "bin/llama-server"
    passing_on = (
        f'if (strcmp(arguments[1], "--version")) execv("{real}", arguments);\n    started = '
    )
    text = (source / main).read_text().replace("started = ", passing_on, 1)
    miniature.commit(source, "Pass it on", files={main: f"#include <unistd.h>\n{text}"}, tag="b2")
    miniature.commit(source, "Move on", files={CODE: f"{(source / CODE).read_text()}\n"}, tag="b3")
    ask("build", "--cpu", "--source", source, "--ref", "b2", "--name", "old")
    real_group()
    ask("run", "desk", "--detach")
    quick = ("--repeats", 2, "--request", quick_request(tmp_path), "--stop-running")
    outcome = ask("upgrade", "--profile", "desk", *quick)
    assert [one["profile"] for one in outcome["hearings"]] == ["desk"]
    assert (running_server("desk").build, states()["writer"]) == (outcome["new"], "ready")
