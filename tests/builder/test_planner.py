import pytest

from llamakiln.builder.choices import Choices, parse_options
from llamakiln.builder.cost import job_count
from llamakiln.builder.planner import plan
from llamakiln.cli.fixes import in_words
from llamakiln.findings import BadInput, error, errors_in
from support.machines import described_machine


def planned(name, **choices):
    return plan(described_machine(name), Choices(**choices))


def causes(findings):
    return {finding.cause for finding in findings}


def with_toolkits(name, *versions, **more):
    toolkits = [{"version": one, "nvcc": f"/usr/local/cuda-{one}/bin/nvcc"} for one in versions]
    return described_machine(name).replace(toolkits=toolkits, **more)


@pytest.mark.parametrize(
    ("name", "toolkit", "gcc", "sass"),
    [
        ("two-cards", "13.3", 13, ["86-real", "120a-real"]),
        ("rtx5090", "13.0", 13, ["120a-real"]),
        ("gb10", "13.0", 13, ["121a-real"]),
        ("pascal-and-blackwell", "12.9", 14, ["61-real", "120a-real"]),
        ("old-driver", "12.8", 12, ["86-real"]),
        ("miscompiling-toolkit", "13.1", 13, ["120a-real"]),
        ("new-glibc", "12.9", 14, ["70-real"]),
    ],
)
def test_the_proposed_recipe(name, toolkit, gcc, sass):
    answer = planned(name).as_json()
    assert (answer["ok"], answer["backend"], answer["architectures"]) == (True, "cuda", sass)
    assert answer["toolkit"]["version"].startswith(f"{toolkit}.")
    assert answer["host_compiler"]["version"].startswith(f"{gcc}.")


@pytest.mark.parametrize(
    ("name", "choices", "ok", "cause"),
    [
        ("two-cards", {}, True, "toolkit-shadowed"),
        ("two-cards", {"architectures": "86;89"}, False, "ptx-too-new"),
        ("two-cards", {"architectures": "86-real;89-real"}, False, "no-kernel-image"),
        ("two-cards", {"architectures": "86;89", "force": True}, True, "ptx-too-new"),
        ("two-cards", {"architectures": "86;89", "toolkit": "12.0"}, True, "runs-by-jit"),
        ("two-cards", {"architectures": "86", "gpus": [1]}, True, None),
        ("two-cards", {"options": {"CMAKE_CUDA_ARCHITECTURES": "86"}}, False, "ptx-too-new"),
        ("two-cards", {"architectures": "61;120"}, False, "arch-unsupported-by-toolkit"),
        ("two-cards", {"toolkit": "12.0"}, False, "toolkit-too-old"),
        ("two-cards", {"toolkit": "12.8"}, False, "toolkit-not-found"),
        ("rtx5090", {"architectures": "100-real"}, False, "no-kernel-image"),
        ("rtx5090", {"architectures": "89"}, True, "runs-by-jit"),
        ("gb10", {"architectures": "120f"}, True, None),
        ("gb10", {"architectures": "120"}, False, "no-kernel-image"),
        ("miscompiling-toolkit", {"toolkit": "13.2"}, True, "toolkit-miscompiles"),
        ("pascal-and-blackwell", {"host_compiler": "gcc-15"}, False, "host-compiler-too-new"),
        ("old-driver", {"toolkit": "13.0"}, False, "driver-too-old"),
        (
            "old-driver",
            {"options": {"GGML_CUDA_COMPRESSION_MODE": "size"}},
            False,
            "driver-too-old",
        ),
        ("new-glibc", {"without_patches": ["glibc-math-headers"]}, False, "glibc-too-new"),
        ("no-way", {}, False, "toolkit-incomplete"),
        ("driver-mismatch", {}, False, "driver-mismatch"),
        ("driver-mismatch", {"cpu": True}, True, None),
        ("no-gpu", {}, True, "no-gpu-visible"),
        ("no-gpu", {"architectures": "native"}, False, "arch-native-without-gpu"),
        ("no-gpu", {"architectures": "120"}, False, "toolkit-not-found"),
    ],
)
def test_the_verdict_on_a_choice(name, choices, ok, cause):
    answer = planned(name, **choices)
    assert answer.ok == ok
    if cause is None:
        assert not answer.findings
    else:
        assert cause in causes(answer.findings if ok else errors_in(answer.findings))


@pytest.mark.parametrize(
    ("name", "toolkit", "compiler", "cause"),
    [
        ("two-cards", "12.0", None, "toolkit-too-old"),
        ("pascal-and-blackwell", "13.0", None, "arch-unsupported-by-toolkit"),
        ("pascal-and-blackwell", "12.9", "g++-15", "host-compiler-too-new"),
        ("old-driver", "13.0", None, "driver-too-old"),
        ("miscompiling-toolkit", "13.2", None, "toolkit-miscompiles"),
    ],
)
def test_each_alternative_says_why_not(name, toolkit, compiler, cause):
    reasons = {
        (str(one.toolkit.release), one.host_compiler and one.host_compiler.name, one.cause)
        for one in planned(name).rejected
    }
    assert (toolkit, compiler, cause) in reasons


def test_workarounds_reach_the_recipe():
    assert "-DGGML_CUDA_COMPRESSION_MODE=none" in planned("old-driver").cmake_args
    assert planned("new-glibc").recipe.patches == ("glibc-math-headers",)


def test_no_gpu_means_a_cpu_build_with_the_default_compiler():
    answer = planned("no-gpu")
    assert (answer.backend, answer.recipe.host_compiler.version.major) == ("cpu", 12)
    assert "-DGGML_CUDA=OFF" in answer.cmake_args


def test_a_dead_end_offers_the_smallest_fix_and_never_the_cpu():
    answer = planned("no-way")
    assert (answer.backend, answer.recipe) == ("cuda", None)
    assert "install cuBLAS for CUDA 12.9" in in_words(answer.findings[0].fix)


def test_the_fix_speaks_the_distributions_language():
    machine = described_machine("no-way")
    fedora = machine.replace(system=machine.system.replace(distributions=["fedora"]))
    assert "sudo dnf install libcublas-devel-12-9" in in_words(
        plan(fedora, Choices()).findings[0].fix
    )


@pytest.mark.parametrize(
    ("machine", "fix"),
    [
        (with_toolkits("rtx5090", "12.4"), "cuda-toolkit-13-0"),
        (with_toolkits("rtx5090"), "cuda-toolkit-13-0"),
        (with_toolkits("pascal-and-blackwell", "13.0"), "cuda-toolkit-12-9"),
        (with_toolkits("old-driver", "13.0"), "cuda-toolkit-12-3"),
        (with_toolkits("rtx5090", "13.0", compilers=[]), "g++"),
        (
            with_toolkits("new-glibc", "12.4", compilers=described_machine("new-glibc").compilers),
            "g++-13",
        ),
    ],
)
def test_what_to_install(machine, fix):
    distribution = "debian" if machine.system.glibc.minor == 36 else "ubuntu"
    system = machine.system.replace(distributions=[distribution])
    answer = plan(machine.replace(system=system), Choices())
    assert not answer.ok
    assert in_words(answer.findings[0].fix).endswith(f"sudo apt install {fix}")


def test_a_toolkit_newer_than_the_tables_is_unknown_not_broken():
    machine = with_toolkits("rtx5090", "14.1", driver={"version": "700.1", "cuda": "14.1"})
    answer = plan(machine, Choices())
    assert answer.ok
    assert "release-unknown" in causes(answer.findings)


def test_a_pair_that_failed_its_trial_gives_way_and_keeps_its_reason():
    machine = described_machine("two-cards")
    failed = {(machine.toolkits[1].nvcc, machine.compilers[0].cxx): error("unknown", "It broke.")}
    answer = plan(machine, Choices(), failed=failed)
    assert answer.recipe.host_compiler == machine.compilers[1]
    assert "It broke." in answer.passed_over


def test_targets_get_all_their_cards_the_oldest_driver_and_the_common_cpu():
    old = described_machine("old-driver")
    old = old.replace(system=old.system.replace(cpu_flags=["sse4_2", "avx"]))
    answer = planned("rtx5090", machines=[old, described_machine("rtx5090")])
    assert str(answer.recipe.toolkit.version.release) == "12.8"
    assert {
        "-DCMAKE_CUDA_ARCHITECTURES=86-real;120a-real",
        "-DGGML_CUDA_COMPRESSION_MODE=none",
        "-DGGML_NATIVE=OFF",
        "-DGGML_AVX=ON",
        "-DGGML_AVX2=OFF",
    } <= set(answer.cmake_args)


def test_another_cpu_architecture_is_refused():
    answer = planned("rtx5090", machines=[described_machine("gb10")])
    assert causes(answer.findings) == {"cpu-wrong-architecture"}


def test_the_users_flags_join_ours_and_their_other_options_win():
    options = parse_options(["-DCMAKE_CUDA_FLAGS=-O1", "CMAKE_BUILD_TYPE:STRING=Debug"])
    arguments = planned("new-glibc", options=options).cmake_args
    (flags,) = [one for one in arguments if one.startswith("-DCMAKE_CUDA_FLAGS=-I")]
    assert flags.endswith(" -O1")
    assert [one for one in arguments if "BUILD_TYPE" in one] == ["-DCMAKE_BUILD_TYPE=Debug"]


@pytest.mark.parametrize("typed", ["GGML_RPC", "=ON", "--trace=1", "HF_TOKEN=x", "A B=1"])
def test_what_is_no_option_is_refused(typed):
    with pytest.raises(BadInput):
        parse_options([typed])


def test_jobs_are_limited_by_memory():
    system = described_machine("two-cards").system
    assert [job_count(system.replace(free_mib=free), "cuda") for free in (None, 9000, 100)] == [
        16,
        4,
        1,
    ]


def test_a_twin_on_path_is_called_a_copy():
    machine = described_machine("rtx5090")
    own = machine.toolkits[0].replace(version="13.0.88", on_path=False)
    twins = machine.replace(toolkits=(own, own.replace(nvcc="/opt/bin/nvcc", on_path=True)))
    [shadow] = plan(twins, Choices(toolkit=str(own.nvcc))).findings
    assert shadow.message.endswith("is another copy of 13.0.88.")
