"""A real server's own timings."""

from collections.abc import Sequence

import httpx

from llamakiln.launch.run import launch
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, free_name
from llamakiln.server.launch import spare_port
from llamakiln.server.servers import stop
from llamakiln.store.manifest import Build


def timings_of(
    profile: Profile, build: Build, prompts: Sequence[int], answer: int
) -> list[dict[str, float]]:
    """Of one request after another, with prompts of these many tokens."""
    name = free_name("timed")
    create_profile(name, profile.replace(port=spare_port()))
    server = launch(name, build=build).server
    url, usual = f"{server.url}/completion", {"ignore_eos": True, "cache_prompt": False}
    try:
        bodies = ({"prompt": [*range(1000, 1000 + n)], "n_predict": answer} for n in prompts)
        return [httpx.post(url, json=one | usual, timeout=600).json()["timings"] for one in bodies]
    finally:
        stop(server)
