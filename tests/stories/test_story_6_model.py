"""A driver and nothing else: from an empty home to tokens, by accepting what is proposed."""

from llamakiln.profiles.saved import load_profile, profile_names
from llamakiln.server.servers import list_servers
from llamakiln.store.builds import build_names
from llamakiln.toolbox.preferences import save_preferences
from support import miniature
from support.channel import add_gcc, add_toolkit, hide_installed
from support.hub import MIB
from support.tui import opened, shows, until


async def test_the_whole_road_in_the_app(nvml, channel, host, hub, monkeypatch, tmp_path):
    hide_installed(monkeypatch, toolkits=True, compilers=True)
    save_preferences(source=str(miniature.source_tree(tmp_path / "tree")))
    nvml("driver-only")
    add_toolkit(channel, "13.1")
    add_gcc(channel, 15)
    hub.add("org/Vast-700B-GGUF", facts={"trendingScore": 9})
    small = hub.add("org/Small-100M-GGUF", facts={"trendingScore": 5})
    small.add_quants("tiny", ["Q2_K", "Q4_K_M", "Q8_0", "BF16"], stem="small")

    async with opened() as pilot:

        async def accept(sight, *keys):
            await until(pilot, sight)
            await pilot.press(*keys)

        # The build is held up until the model is on its way, and the model until the build is done.
        host.fault, host.faulty = "wait", "gxx_impl"
        await accept("Enter: fetch CUDA 13.1 and GCC 15, and build", "enter")
        await accept("NVIDIA's licence", "y")
        await accept("to get a model: press 4, then g", "4")
        await accept("Get a model from Hugging Face", "g")
        await until(pilot, "Popular now, and small enough")
        assert not shows(pilot.app, "Vast")
        await pilot.press("enter")
        await until(pilot, "Q8_0 is recommended")
        hub.faults = [("stall", MIB)]
        await pilot.press("enter")
        await until(pilot, "1 MiB of 3 MiB")
        assert (len(pilot.app.jobs), build_names()) == (2, [])
        host.released.set()
        await until(pilot, lambda: build_names() and len(pilot.app.jobs) == 1)
        hub.released.set()

        await accept("Name the profile", "enter")
        await accept("Ready. Press l to launch it.", "l")
        await accept("small-q8_0 idle", "t")
        await until(pilot, "24 tokens at")
        (server,) = list_servers()
        assert shows(pilot.app, server.url.removeprefix("http://"))
    profile = load_profile(*profile_names())
    assert profile.model.startswith(str(hub.cache))
    assert (profile.gpu_layers, len(profile.gpus)) == ("all", 1)
