"""Take a picture of each tab from the real app, in a home of its own.

The Monitor watches a real llama-server that answers real requests on the processor. The rest of
the workstation stands in for one: its two cards come from the tests' NVML library, its toolkits
from a machine file, its CUDA builds from the miniature tree, and its large models are headers.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import re
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest
from textual.pilot import Pilot

from devtools import lab
from devtools.lab.components import MODEL_FILE
from llamakiln.findings import KilnError
from llamakiln.launch.making import propose
from llamakiln.launch.run import launch
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile
from llamakiln.server import servers
from llamakiln.store.adopt import adopt
from llamakiln.store.builds import get_build
from llamakiln.toolbox.preferences import save_preferences
from llamakiln.verify.verification import verify
from support import miniature
from support.builds import WITHOUT_BLACKWELL
from support.machines import described_machine
from support.models import sample_model
from support.nvml import Driver
from support.serving import generate
from support.tui import opened, screen_text, until

SIZE = (100, 30)
_CHART_SECONDS = 70
_FONTS = '"DejaVu Sans Mono", Menlo, Consolas'
_FONT_PIXELS = 20.27
"""At which these fonts' cells are as wide as the picture's, so that borders join."""


def _move_into(home: Path, cards: Driver) -> None:
    os.environ["LLAMAKILN_LAB"] = str(lab.lab_folder())
    for name in list(os.environ):
        if name.startswith(("XDG_", "LLAMAKILN_HOME", "NO_COLOR", "CUDA_VISIBLE_DEVICES")):
            del os.environ[name]
    os.environ["HOME"] = str(home)
    cards.install(pytest.MonkeyPatch())
    cards.load("two-cards")


def _furnish(home: Path, machine: Machine) -> None:
    miniature.history(home / "llama.cpp")
    save_preferences(source=str(home / "llama.cpp"))
    adopt(miniature.ready_server(home / "new", architectures="86-real;120a-real"), "two-cards")
    old = miniature.ready_server(home / "old")
    shutil.copy(WITHOUT_BLACKWELL, old.with_name("libggml-cuda.so"))
    adopt(old, "last-spring")
    shutil.copytree(lab.fetch("server-dec"), home / "cpu", symlinks=True)
    adopt(home / "cpu/bin/llama-server", "cpu")

    models = home / "models"
    for name, architecture, file, context in (
        ("glimmer", "muse-glimmer", "Muse-Glimmer-30B-Q4_K_M.gguf", 131072),
        ("coder", "qwen3moe", "coder.gguf", 32768),
        ("long", "gpt-oss", "long.gguf", 131072),
    ):
        model = sample_model(models, architecture, file)
        wanted = Profile(context=context, parallel=2, port=8082, args=("--jinja",))
        create_profile(name, propose(wanted.changed(model=str(model)), machine)[0])
    small = Path(shutil.copy(lab.fetch("model") / MODEL_FILE, models))
    wanted = Profile(build="cpu", context=4096, parallel=2, threads=1, port=8090)
    create_profile("smol", propose(wanted.changed(model=str(small)), machine)[0])
    verify(get_build("cpu"), machine, "smol", load_profile("smol"))


@contextlib.contextmanager
def _serving(cards: Driver) -> Iterator[None]:
    """Two clients that ask and pause by turns, and cards that follow them."""
    server, done = launch("smol").server, threading.Event()
    asking: set[int] = set()
    telling = threading.Lock()

    def tell_the_cards() -> None:
        with telling:
            for card, share in enumerate((1.0, 0.7)):
                load = round(share * (0, 78, 96)[len(asking)])
                held = {server.pid: round(share * 620)}
                free = cards.cards[card].memory_mib - 300 - held[server.pid]
                cards.set(card, utilisation=load, power_w=15 + load, temperature=44 + load // 5)
                cards.set(card, processes=held, free_mib=free, energy_j=None)

    def ask(number: int, lengths: tuple[int, ...], pause: float) -> None:
        with contextlib.suppress(KilnError), servers.client_for(server) as client:
            for tokens in itertools.cycle(lengths):
                asking.add(number)
                tell_the_cards()
                prompt = "Tell me about kilns. " * (tokens // 8)
                generate(client, tokens, prompt, cache_prompt=False, cancel=done)
                asking.discard(number)
                tell_the_cards()
                if done.wait(pause):
                    return

    clients = [
        threading.Thread(target=ask, args=habits)
        for habits in ((0, (320, 500, 240), 3), (1, (160, 280), 11))
    ]
    for client in clients:
        client.start()
    try:
        yield
    finally:
        done.set()
        for client in clients:
            client.join()
        servers.stop(server)


async def _take(pilot: Pilot[None], path: Path) -> None:
    pilot.app.clear_notifications()
    await pilot.pause(0.2)
    private = (Path.home().name, str(lab.lab_folder()), socket.gethostname())
    for word in private:
        if re.search(rf"(?<!\w){re.escape(word)}(?!\w)", screen_text(pilot.app)):
            raise SystemExit(f"{path.name} would show {word}:\n{screen_text(pilot.app)}")
    svg = re.sub(r"@font-face \{.*?\}\s*", "", pilot.app.export_screenshot(), flags=re.DOTALL)
    svg = svg.replace("Fira Code", _FONTS).replace(
        "font-size: 20px", f"font-size: {_FONT_PIXELS}px"
    )
    svg = re.sub(r"terminal-\d+", "terminal", svg)
    path.write_text(svg.replace("<svg ", '<svg xml:space="preserve" ', 1))
    print(path)


async def _walk(machine: Machine, cards: Driver, folder: Path) -> None:
    async with opened("machine", machine, SIZE) as pilot:
        await _take(pilot, folder / "machine.svg")

        await pilot.press("2", "down", "down")
        await until(pilot, lambda: pilot.app.tabs["build"].recipe.checked)
        await _take(pilot, folder / "build.svg")

        await pilot.press("3")
        await until(pilot, "3 builds")
        await pilot.press("up", "up")
        await until(pilot, "Answers are sane")
        await _take(pilot, folder / "builds.svg")

        await pilot.press("4")
        await until(pilot, "Profiles")
        await pilot.press("down", "enter", "down", "down")
        await until(pilot, lambda: pilot.app.tabs["launch"].preview)
        await _take(pilot, folder / "launch.svg")

        with _serving(cards):
            await pilot.press("5")
            await asyncio.sleep(_CHART_SECONDS)
            await until(pilot, lambda: screen_text(pilot.app).count("generating") == 2)
            await asyncio.sleep(2)
            await _take(pilot, folder / "monitor.svg")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/screenshots", description=__doc__)
    usual = Path(__file__).parents[2] / "docs/images"
    parser.add_argument("folder", nargs="?", type=Path, default=usual, help="docs/images")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for component in ("server-dec", "model"):
        lab.fetch(component)  # while the package clients still find their settings
    with tempfile.TemporaryDirectory() as scratch:
        home, cards = Path(scratch), Driver(Path(scratch))
        _move_into(home, cards)
        here = {"name": "workstation", "ccache": "/usr/bin/ccache", "from_file": False}
        machine = described_machine("two-cards").replace(**here)
        # The lab's server was compiled for this very processor.
        flags = detect_gpus().system.cpu_flags
        machine = machine.replace(system=machine.system.replace(cpu_flags=flags))
        _furnish(home, machine)
        asyncio.run(_walk(machine, cards, folder))


if __name__ == "__main__":
    main()
