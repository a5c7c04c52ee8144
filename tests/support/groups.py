"""Groups on real routers, servers that hold cards, and what is left running afterwards."""

import httpx
import openai
import psutil

from llamakiln.profiles.groups import Group, create_group
from llamakiln.profiles.profile import Profile
from llamakiln.server.launch import spare_port
from llamakiln.server.servers import list_servers
from llamakiln.store.adopt import adopt
from support.builds import WITH_BLACKWELL, stored
from support.lab import component, model_file
from support.launches import save_profile
from support.serving import processes_of


def real_build(generation="apr"):
    return adopt(component(f"server-{generation}") / "bin/llama-server", generation)


def real_profile(name, args="", **settings):
    profile = Profile(model=str(model_file()), context=512, threads=1, port=spare_port())
    return save_profile(name, profile.changed(args=f"--no-warmup {args}", **settings))


def real_group(name="desk", members=("coder", "writer"), **settings):
    for member in members:
        real_profile(member)
    return create_group(name, Group.of(members=members, **{"port": spare_port(), **settings}))


def client_at(base_url, key="none"):
    return openai.OpenAI(
        base_url=base_url,
        api_key=key,
        max_retries=0,
        http_client=httpx.Client(trust_env=False),
    )


def streamed(base_url, model, key="none"):
    """The pieces of an answer, through the official client."""
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    with client_at(base_url, key) as client:
        stream = client.chat.completions.create(
            model=model, messages=asked, max_tokens=12, temperature=0, stream=True
        )
        return [chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices]


def build_for_cards(name="cuda", fault="none"):
    """The miniature, passing for a CUDA build. It serves a model of any size at once."""
    build = stored(name, fault, backend=WITH_BLACKWELL)
    real = build.server.rename(build.bin / "real")
    build.server.write_text(f'#!/bin/sh\n[ "$1" = --list-devices ] && exit\nexec "{real}" "$@"\n')
    build.server.chmod(0o755)
    return build


def hold(driver, card, pid, mib):
    """The driver now says that this process holds so much of the card."""
    before = driver.cards[card]
    driver.set(card, free_mib=before.free_mib - mib, processes=before.processes | {pid: mib})


def running_names():
    return {server.profile: server.state for server in list_servers()}


def orphans_of(home):
    """Those that belong to no running server of ours."""
    supervisors = {server.supervisor.pid for server in list_servers()}
    found = []
    for process in processes_of(home):
        try:
            if not supervisors & {one.pid for one in (process, *process.parents())}:
                found.append(process.cmdline())
        except psutil.Error:
            continue
    return found
