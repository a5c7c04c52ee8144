"""What a plan offers where nothing installed will do: a download, or else a command."""

import shlex

import pytest

from llamakiln.builder.choices import Choices
from llamakiln.builder.cost import in_round_words
from llamakiln.builder.planner import plan
from llamakiln.builder.tree import read_tree
from llamakiln.cli.fixes import in_words
from llamakiln.findings import error
from support import miniature
from support.cli import ask, call
from support.machines import described_machine, machine_file


def on(name, *distributions, system=(), **changes):
    machine = described_machine(name)
    system = machine.system.replace(distributions=distributions, **dict(system))
    return machine.replace(system=system, **changes)


def advice(machine, **choices):
    return "\n".join(in_words(one.fix) for one in plan(machine, Choices(**choices)).findings)


def commands(machine, **choices):
    lines = advice(machine, **choices).splitlines()
    return [line[line.index(": sudo ") + 2 :] for line in lines if ": sudo " in line]


@pytest.mark.parametrize(
    ("name", "toolkit", "gcc"),
    [("driver-only", "13.1", None), ("ubuntu-22.04-stock", "12.4", None), ("no-way", "12.9", None)],
)
def test_the_smallest_download_that_works(name, toolkit, gcc):
    answer = ask("plan", "--machine", machine_file(name), status=1)
    assert (answer["fetch"]["toolkit"], answer["fetch"]["gcc"]) == (toolkit, gcc)
    assert 100e6 < answer["fetch"]["bytes"] < 700e6


def test_a_second_thing_that_is_missing_points_to_the_same_download():
    machine = on("driver-only", "debian", from_file=False, ccache=None)
    toolkit, *_, ccache = plan(machine, Choices()).findings
    assert "and ccache" in toolkit.fix.text
    assert [choice.sentence for choice in ccache.fix.choices] == [
        "The same download mends this.",
        "Or install it: sudo apt install ccache",
    ]


def test_a_plan_that_needs_nothing_offers_nothing_and_says_how_long_it_takes():
    arguments = ("plan", "--machine", machine_file("two-cards"))
    answer = ask(*arguments)
    assert answer["fetch"] is None
    assert in_round_words(answer["estimated_seconds"]) in call(*arguments).stdout


def test_more_architectures_and_fewer_cores_take_longer():
    machine = on("two-cards")
    usual = plan(machine, Choices()).seconds
    assert (
        plan(machine, Choices(cpu=True)).seconds < plan(machine, Choices(gpus=[0])).seconds < usual
    )
    assert plan(on("two-cards", system={"cores": 2}), Choices()).seconds > 2 * usual


def test_stock_ubuntu_22_04_is_refused_for_its_headers():
    first = plan(on("ubuntu-22.04-stock"), Choices()).findings[0]
    assert (first.cause, "std_function.h" in first.message) == ("host-compiler-incompatible", True)


def test_the_test_compile_reads_the_standard_headers_of_the_source(tmp_path):
    tree = miniature.source_tree(tmp_path / "tree")
    (tree / "ggml/src/ggml-cuda/new.cu").write_text("#include <charconv>\n")
    assert {"functional", "charconv"} <= set(read_tree(tree).standard_headers)


def test_only_a_toolkit_that_miscompiles_is_usable_but_a_sound_one_is_offered():
    machine = on("miscompiling-toolkit")
    only = [one for one in machine.toolkits if str(one.version.release) == "13.2"]
    answer = plan(machine.replace(toolkits=only), Choices())
    assert (answer.ok, answer.as_json()["fetch"]["toolkit"]) == (True, "13.1")


def test_a_download_is_no_fix_for_a_mistyped_program(tmp_path):
    machine = on("miscompiling-toolkit")
    only = [one for one in machine.toolkits if str(one.version.release) == "13.2"]
    tree = read_tree(miniature.source_tree(tmp_path / "tree"))
    answer = plan(machine.replace(toolkits=only), Choices(programs=["llama-typo"]), tree)
    actions = {one.cause: one.fix.action for one in answer.findings}
    assert (actions["program-unknown"], actions["toolkit-miscompiles"]) == (None, "fetch")


@pytest.mark.parametrize(("arch", "is_offered"), [("aarch64", True), ("ppc64le", False)])
def test_other_processors(arch, is_offered):
    answer = plan(on("driver-only", system={"arch": arch}, compilers=[]), Choices())
    assert [(bool(one.toolkit), bool(one.gcc)) for one in answer.downloads[:1]] == [
        (True, True)
    ] * is_offered


@pytest.mark.parametrize(
    ("distribution", "glibc", "has_gcc", "command"),
    [
        ("ubuntu", "2.39", True, "sudo apt install cuda-toolkit-13-1"),
        ("ubuntu", "2.39", False, "sudo apt install cuda-toolkit-13-1 g++"),
        ("debian", "2.36", True, "sudo apt install cuda-toolkit-13-1"),
        ("rhel", "2.34", False, "sudo dnf install cuda-toolkit-13-1 gcc-c++"),
        ("arch", "2.42", False, "sudo pacman -S cuda"),
    ],
)
def test_the_distributions_command_can_be_pasted(distribution, glibc, has_gcc, command):
    machine = on("driver-only", distribution, system={"glibc": glibc})
    machine = machine if has_gcc else machine.replace(compilers=[])
    assert commands(machine) == [command]
    assert shlex.split(command) == command.split()
    assert ("cuda-downloads" in advice(machine)) == (distribution != "arch")


def test_no_command_is_guessed_for_an_unknown_distribution():
    assert commands(on("driver-only", "nixos", compilers=[])) == []


@pytest.mark.parametrize(
    ("version", "part", "package"),
    [
        ("13.1.115", "nvvm", "libnvvm-13-1"),
        ("12.9.86", "nvvm", "cuda-nvvm-12-9"),
        ("12.9.86", "cublas", "libcublas-dev-12-9"),
    ],
)
def test_only_the_missing_part_is_named(version, part, package):
    toolkit = {"version": version, "nvcc": "/usr/local/cuda/bin/nvcc", "missing": [part]}
    assert commands(on("driver-only", "ubuntu", toolkits=[toolkit])) == [
        f"sudo apt install {package}"
    ]


def test_no_compiler_is_offered_for_a_toolkit_that_failed_by_its_own_fault():
    machine = on("rtx5090")

    def offered(cause):
        pairs = [(one.nvcc, gcc.cxx) for one in machine.toolkits for gcc in machine.compilers]
        first = plan(
            machine, Choices(), failed=dict.fromkeys(pairs, error(cause, "No."))
        ).downloads[0]
        return bool(first.toolkit), bool(first.gcc)

    assert offered("toolkit-incomplete") == (True, False)
    assert offered("host-compiler-incompatible") == (False, True)
