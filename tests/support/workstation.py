"""A stand-in workstation that is the same on every run: its cards, builds, profiles and clock."""

import contextlib
import math
import socket
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.launch.making import propose
from llamakiln.machine.telemetry import GpuReading
from llamakiln.monitor.cards import EVERY_SECONDS, Holder, Occupancy
from llamakiln.profiles.groups import Group, create_group
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile
from llamakiln.server.supervisor.records import Run
from llamakiln.store import results
from llamakiln.store.adopt import adopt
from llamakiln.store.builds import MANIFEST, use_build
from llamakiln.store.manifest import Cpu, Revision
from llamakiln.toolbox.documents import write_document
from llamakiln.toolbox.text import GIB, MIB
from llamakiln.verify.verification import CHECKS
from support import miniature
from support.machines import described_machine
from support.models import sample_model, without_usual_folders
from support.nvml import Driver

NOW = datetime(2026, 12, 14, 10, 30, tzinfo=UTC).timestamp()
PORT = 18080
"""The checks ask whether it is free, so it is one that neither people nor other tests use."""
DAY = 24 * 3600

_PROFILES = {
    "coder": ("qwen3moe", "Qwen3-Coder-30B-A3B-Instruct-Q4_K_M.gguf", 32768),
    "glimmer": ("muse-glimmer", "Muse-Glimmer-30B-Q4_K_M.gguf", 131072),
    "llama-3.1-8b-instruct-long-context": ("llama", "Llama-3.1-8B-Instruct-Q4_K_M.gguf", 65536),
}
_SERVED = (
    ("glimmer", "v1.0.0-cuda13.3", 17.4, 810),
    ("glimmer", "v0.9.2-cuda13.3", 16.3, 740),
    ("coder", "v1.0.0-cuda13.3", 96.8, 1870),
)
_ON = "ACCELERATE CCACHE CPU CPU_REPACK CUDA CUDA_FA CUDA_GRAPHS CUDA_NCCL LLAMAFILE NATIVE OPENMP"
_CMAKE_VALUES = {
    "BUILD_SHARED_LIBS": "ON",
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_CUDA_ARCHITECTURES": "86-real;120a-real",
    "GGML_CUDA_COMPRESSION_MODE": "size",
    "GGML_RPC": "OFF",
    "GGML_SCHED_MAX_COPIES": "4",
    **{f"GGML_{name}": "ON" for name in _ON.split()},
    **{f"LLAMA_{name}": "ON" for name in ("BUILD_SERVER", "BUILD_TOOLS", "BUILD_UI", "OPENSSL")},
}


def wave(second, period, low, high):
    return low + (high - low) * (1 + math.sin(2 * math.pi * second / period)) / 2


class Workstation:
    def __init__(self, home, patch, name="two-cards"):
        """`patch` is a MonkeyPatch."""
        self.home, self.patch = Path(home), patch
        here = {"name": "workstation", "ccache": "/usr/bin/ccache", "from_file": False}
        machine = described_machine(name).replace(**here)
        facts = {"os": "Ubuntu 24.04", "cpu": "AMD Ryzen 7 7700X", "free_mib": 58000}
        self.machine = machine.replace(system=machine.system.replace(**facts))
        (self.home / "lib").mkdir()
        cards = Driver(self.home / "lib")
        cards.load(name)
        patch.delenv("LD_LIBRARY_PATH", raising=False)
        cards.install(patch)
        without_usual_folders(patch, self.home)
        patch.setenv("HOME", str(home))
        patch.setenv("LLAMAKILN_HOME", str(self.home / "llamakiln"))
        patch.setenv("GIT_ALLOW_PROTOCOL", "file")
        patch.setattr("llamakiln.machine.detect.probe_system", lambda: self.machine.system)
        patch.setattr("llamakiln.tui.widgets.cards.occupancies", self._occupancies)
        patch.setattr("llamakiln.tui.compile.phase_line.time", SimpleNamespace(time=lambda: NOW))
        patch.setattr("llamakiln.views.builds.folder_size", lambda _: 212 * MIB)
        patch.setattr("llamakiln.server.history.runs", lambda *_, **__: self.runs)
        patch.setattr("llamakiln.tui.monitor.tab.other_endpoints", list)
        patch.setattr(socket, "gethostname", lambda: "workstation")
        self.runs, self.later = [], contextlib.ExitStack()

    def readings(self, second, load=0, held=(0, 0)):
        """Of each card, with `held` bytes of ours."""
        cards = []
        for gpu, ours, others, limit in zip(
            self.machine.gpus, held, (1.1 * GIB, 0), (180, 170), strict=False
        ):
            busy = round(
                load * wave(second + 7 * gpu.index, 23, 0.45, 0.6) + wave(second, 31, 0, 3)
            )
            cards.append(
                GpuReading(
                    gpu.index,
                    gpu.uuid,
                    gpu.name,
                    memory_total=gpu.memory_mib * MIB,
                    memory_used=int(ours + others),
                    memory_server=int(ours),
                    load_percent=busy,
                    temperature=38 + busy // 3,
                    watts=14 + 1.9 * busy,
                    watts_limit=limit,
                    throttled_by=(),
                    pcie_in=(1 + busy // 2) * MIB,
                    pcie_out=(busy // 4) * MIB,
                )
            )
        return tuple(cards)

    def _occupancies(self, stop):
        holders = {
            0: (Holder("gnome-shell", 700 * MIB, False), Holder("firefox", 420 * MIB, False))
        }
        for second in range(int(NOW) - 300, int(NOW) + 1, EVERY_SECONDS):
            was_busy = 110 < NOW - second < 210
            held = (13.1 * GIB, 9.4 * GIB) if was_busy else (0, 0)
            cards = self.readings(second, 100 * was_busy, held)
            ram, load = int((6.5 + 3 * was_busy) * GIB), wave(second, 37, 2, 9) + 12 * was_busy
            yield Occupancy(second, cards, holders, ram, 64 * GIB, load)

    def furnish(self):
        self._build("v0.9.2-cuda13.3", "4be1c09d7", days_ago=26)
        newest = self._build("v1.0.0-cuda13.3", "9f3a71c2e", days_ago=2)
        use_build(newest.name)
        steps = [
            results.Step(name=name, title=title, boundary=boundary, status="passed")
            for name, boundary, title in CHECKS
        ]
        result = results.new_result(self.machine, "tested", "Verified with glimmer.")
        result = result.replace(steps=steps, profile="glimmer", when=newest.manifest.created)
        results.update_result(newest, result, lambda _: result)
        for name, (architecture, file, context) in _PROFILES.items():
            model = sample_model(self.home / "models", architecture, file)
            wanted = Profile(model=str(model), context=context, parallel=1)
            create_profile(name, propose(wanted, self.machine)[0].changed(port=PORT))
        self.runs = [self._run(place, *served) for place, served in enumerate(_SERVED)]

    def add_group(self):
        create_group("daily", Group.of(members=("coder", "glimmer"), on_demand=True, port=PORT + 1))

    def _build(self, name, commit, days_ago):
        server = miniature.ready_server(self.home / name, architectures="86-real;120a-real")
        build = adopt(server, name)
        manifest = build.manifest.replace(
            origin="built",
            created=datetime.fromtimestamp(NOW - days_ago * DAY, UTC),
            seconds=492,
            recipe=plan(self.machine, Choices()).recipe,
            revision=Revision(tag=name.partition("-")[0], commit=commit),
            cpu=Cpu(arch="x86_64", native=True, flags=self.machine.system.cpu_flags),
            model_architectures=sorted(one for one, _, _ in _PROFILES.values()),
            cmake_values=_CMAKE_VALUES,
            https=True,
            web_ui=True,
        )
        write_document(build.path / MANIFEST, manifest)
        return build.replace(manifest=manifest)

    def _run(self, place, profile, build, generation, prompt):
        started = NOW - (place + 1) * 4 * 3600
        return Run(
            id=str(place),
            profile=profile,
            build=build,
            started=started,
            ready=started + 9,
            ended=started + 5400,
            ending="stopped",
            xids=(),
            requests=40 + 17 * place,
            prompt_tokens=prompt * 100,
            prompt_seconds=100,
            generated_tokens=round(generation * 1000),
            generation_seconds=1000,
            peak_gpu_bytes={"all": 22 * GIB},
        )


def in_utc(patch):
    patch.setenv("TZ", "UTC")
    time.tzset()
