"""An RTX 5060 Ti beside an RTX 3060, with an old nvcc on PATH and a new one unused."""

import json

from llamakiln.store.builds import get_build
from llamakiln.toolbox.files import sha256
from support import miniature
from support.machines import described_machine, machine_file
from support.tui import opened, shows, until

BY_HAND = (
    *("--arch", "120;86", "--patch", "disable-pdl", "-D", "BUILD_SHARED_LIBS=OFF"),
    *("--program", "llama-cli", "--program", "llama-mtmd-cli"),
)


async def test_the_first_screen_warns_and_a_wrong_list_turns_the_card_red():
    async with opened("machine", described_machine("two-cards")) as pilot:
        for seen in ("RTX 5060 Ti", "RTX 3060", "12.0.140", "13.3.73", "The nvcc on PATH"):
            assert shows(pilot.app, seen)
        await pilot.press("enter")
        await until(pilot, "✓ RTX 5060 Ti 12.0 native sm_120a")
        await pilot.press(*["down"] * 4, "enter", "tab", "ctrl+u", *"86;89")
        await until(pilot, "✗ RTX 5060 Ti 12.0 would not run")
        await pilot.press("enter")
        await until(pilot, "Archs • 86;89")
        assert shows(pilot.app, "✓ RTX 3060 8.6 native sm_86")


def test_their_own_recipe_can_be_planned(kiln):
    tools = ("--toolkit", "13.3", "--host-compiler", "/usr/bin/g++-12")
    result = kiln("plan", "--machine", machine_file("two-cards"), *tools, *BY_HAND, "--json")
    answer = json.loads(result.stdout)
    assert {
        "-DCMAKE_CUDA_COMPILER=/usr/local/cuda-13.3/bin/nvcc",
        "-DCUDAToolkit_ROOT=/usr/local/cuda-13.3",
        "-DCMAKE_C_COMPILER=/usr/bin/gcc-12",
        "-DCMAKE_CXX_COMPILER=/usr/bin/g++-12",
        "-DCMAKE_CUDA_HOST_COMPILER=/usr/bin/g++-12",
        "-DCMAKE_CUDA_ARCHITECTURES=120a;86",
        "-DBUILD_SHARED_LIBS=OFF",
    } <= set(answer["cmake_args"])
    assert answer["patches"] == ["disable-pdl"]
    assert answer["programs"] == ["llama-server", "llama-cli", "llama-mtmd-cli"]


def test_and_built(kiln, nvml, tmp_path):
    nvml("two-cards")
    kiln("build", "--source", miniature.source_tree(tmp_path / "tree"), *BY_HAND)
    build = get_build()
    assert set(build.manifest.files) == {"bin/llama-server", "bin/llama-cli", "bin/llama-mtmd-cli"}
    assert set(build.manifest.architectures.sass) == {"sm_86", "sm_120a"}
    (patch,) = build.manifest.patches
    assert sha256(build.path / f"patches/{patch.sha256}.diff") == patch.sha256
