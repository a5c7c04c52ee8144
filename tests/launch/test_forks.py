"""ik_llama.cpp from its source to its log: built, offered, checked, sized and upgraded."""

import os

import pytest

from llamakiln import diagnose
from llamakiln.builder.source import source_from
from llamakiln.diagnose.patterns import without_prompts
from llamakiln.fitting.memory import estimate_profile, record_measured
from llamakiln.launch.checking import check_launch
from llamakiln.models.forks import IK
from llamakiln.models.model import read_model
from llamakiln.models.reports import from_log
from llamakiln.models.tensor_types import IK_TENSOR_TYPES, TENSOR_TYPES
from llamakiln.monitor.local import LogFollower
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile
from llamakiln.store import builds
from llamakiln.store.adopt import adopt
from llamakiln.store.model_support import fork_of, lacking_types
from llamakiln.toolbox.text import MIB
from support import miniature
from support.building import build
from support.builds import WITH_BLACKWELL, stored
from support.cli import ask, call
from support.failing import saved_profile
from support.hub import write_quant
from support.ik import FOLDER, recorded, stored_ik, type_names_in_c, write_iks_quant
from support.lab import model_file
from support.launches import recording_build
from support.machines import described_machine
from support.models import sample_model, write_model
from support.recordings import SECRET_PROMPT
from support.tui import opened, until
from support.upstream import CODE, answer, quick_request, said

CPU_ONLY = described_machine("two-cards").replace(gpus=())
LOG = FOLDER / "server.log"


@pytest.fixture
def upstream(lab):
    return adopt(lab("server-apr") / "bin/llama-server", "apr")


def fork_tree(folder):
    """The miniature, laid out as that fork is and with its types."""
    miniature.history(folder)
    (folder / "examples").mkdir()
    miniature.git(folder, "mv", "tools/server", "examples/server")
    tools, top, ggml = (
        (folder / name).read_text()
        for name in ("tools/CMakeLists.txt", "CMakeLists.txt", "ggml/src/ggml.c")
    )
    server = "if (LLAMA_BUILD_EXAMPLES)\n    add_subdirectory(examples/server)\nendif()\n"
    files = {
        "tools/CMakeLists.txt": tools.replace("add_subdirectory(server)", ""),
        "CMakeLists.txt": top + server,
        "ggml/src/ggml.c": ggml + type_names_in_c(),
    }
    return miniature.commit(folder, "Part from upstream", files=files)


def test_it_builds_unaided_and_is_upgraded_beside_the_current_build(tmp_path):
    stored("main")
    first = fork_tree(source := tmp_path / "fork")
    old = answer("build", "--cpu", "--source", source, "--ref", "HEAD")["name"]
    assert old == f"ik-{first[:9]}-cpu"
    assert f"ik_llama.cpp {first[:9]}" in said("builds", "list")
    saved_profile(tmp_path, build=old)
    create_profile("other", load_profile("chat").changed(build="current"))
    answer("run", "chat", "--detach")
    newest = miniature.commit(source, "More", files={CODE: (source / CODE).read_text() + "//\n"})

    quick = ("--repeats", 2, "--request", quick_request(tmp_path), "--stop-running")
    outcome = answer("upgrade", "--build", old, *quick)
    assert (outcome["verdict"], outcome["new"]) == ("upgraded", f"ik-{newest[:9]}-cpu")
    assert [one["profile"] for one in outcome["hearings"]] == ["chat"]
    assert (builds.current_name(), load_profile("other").build) == ("main", "current")
    assert load_profile("chat").build == answer("ps")[0]["build"] == outcome["new"]
    assert f"profile set NAME build={old}" in said("upgrade", "--last")


def test_upstreams_examples_stay_off(tmp_path):
    made = build(miniature.source_tree(tmp_path / "tree"), "b", cpu=True)
    assert "-DLLAMA_BUILD_EXAMPLES=OFF" in made.manifest.cmake_args


def test_it_is_a_source_by_name_unless_a_folder_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert source_from("ik_llama.cpp").location == IK.url
    (tmp_path / "ik_llama.cpp").mkdir()
    assert source_from("ik_llama.cpp").location == str(tmp_path / "ik_llama.cpp")


async def test_the_app_offers_it(tmp_path, monkeypatch):
    fork_tree(tmp_path / "fork")
    instead = {"COUNT": "1", "KEY_0": f"url.{tmp_path}/fork.insteadOf", "VALUE_0": IK.url}
    for name, value in instead.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    async with opened(machine=described_machine("two-cards")) as pilot:
        await pilot.press("2")
        await until(pilot, "Recipe")
        await pilot.press("home", "enter")
        await until(pilot, "a fork for large MoEs")
        await pilot.press("end", "enter")
        await until(pilot, "ikawrakow/ik_llama.cpp")


def test_its_types_are_those_of_its_own_library():
    ours = {**TENSOR_TYPES, **IK_TENSOR_TYPES}
    theirs = {number: (name.upper(), *sizes) for number, name, *sizes in recorded("types")}
    only_in_memory = {136, 147, 148, 149, 150}
    assert {n for n in theirs if n >= 133} - only_in_memory == IK_TENSOR_TYPES.keys()
    for number in IK_TENSOR_TYPES:
        kind = ours[number]
        assert (kind.name, kind.block, kind.block_bytes, kind.row_bytes) == theirs[number]
    assert IK_TENSOR_TYPES[144].size(2048 * 10, rows=10) == 10 * (8 * 136 + 4)


@pytest.mark.parametrize("generation", ["aug", "apr"])
def test_a_builds_types_are_read_from_its_binaries(lab, generation):
    real, ik = adopt(lab(f"server-{generation}") / "bin/llama-server"), stored_ik()
    its_own = [kind.name for kind in IK_TENSOR_TYPES.values()]
    assert lacking_types(real, ["Q4_K", "TQ1_0", *its_own]) == its_own
    assert lacking_types(ik, ["Q4_K", "Q1_0", "TQ1_0", "type 250", *its_own]) == ["TQ1_0"]
    assert (fork_of(real), fork_of(ik)) == (None, IK)
    assert lacking_types(stored("unreadable"), its_own) == []


def test_its_quant_is_stopped_upstream_with_the_way_on(upstream, tmp_path):
    path = write_iks_quant(tmp_path / "big.gguf")
    assert "IQ4_K_R4" in read_model(path).tensor_types
    assert "needs ik_llama.cpp" in call("profile", "new", "big", "--model", path, "--fit").stderr
    refusal = call("run", "big", status=1).stderr
    assert "This quant needs ik_llama.cpp" in refusal
    assert f"--source {IK.url}" in refusal
    assert "upgrade" not in refusal
    assert ask("verify", "--profile", "big", status=1)["boundary"] == "model"

    stored_ik()
    assert "build: current → ik" in call("run", "big", status=1).stderr
    call("profile", "new", "bigger", "--model", path, "--fit")
    assert load_profile("bigger").build == "ik"
    assert "-ngl all" not in call("run", "bigger", "--dry-run").stdout


def test_the_hub_recommends_its_quants_once_it_is_built(upstream, hub):
    write_iks_quant(hub.add("org/m").folder / "m-IQ4_K_R4.gguf")
    assert "needs ik_llama.cpp" in call("hub", "quants", "org/m").stdout
    assert f"--source {IK.url}" in call("hub", "get", "org/m", status=1).stderr
    stored_ik()
    assert [row["recommended"] for row in ask("hub", "quants", "org/m")] == [True]


def test_a_repository_is_served_from_its_downloaded_files(hub):
    write_quant(hub.add("org/m").folder / "m-Q4_K_M.gguf", "Q4_K_M", "tiny")
    stored_ik()
    create_profile("p", Profile(hf="org/m:Q4_K_M", context=512))
    assert "llamakiln hub get org/m:Q4_K_M" in call("run", "p", "--dry-run", status=1).stderr
    call("hub", "get", "org/m:Q4_K_M")
    command = call("run", "p", "--dry-run").stdout
    assert "/m-Q4_K_M.gguf " in command
    assert " -hf" not in command


def causes(build, tmp_path, machine=CPU_ONLY, **settings):
    profile = Profile(model=str(write_model(tmp_path / "m.gguf")), context=512).changed(**settings)
    found = check_launch("p", profile, build=build, machine=machine).findings
    return {one.cause: one.severity for one in found if one.severity != "note"}


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"args": "-sm attn"}, {}),
        ({"cache_type_k": "q8_KV", "cache_type_v": "q6_0"}, {}),
        ({"args": "-sm row"}, {"flag-invalid": "error"}),
        ({"args": "-ser 7"}, {"flag-invalid": "error"}),
        ({"args": "-mla x"}, {"flag-invalid": "error"}),
        ({"args": "--spec-type ngram-simple,ngram-mod"}, {"flag-invalid": "error"}),
        ({"cache_type_v": "q8_KV"}, {"kv-type-unsupported": "error"}),
        ({"cache_type_k": "f8_e4m3"}, {"kv-type-unsupported": "error"}),
    ],
)
def test_the_program_has_the_last_word_on_a_value(tmp_path, settings, found):
    assert causes(stored_ik(), tmp_path, **settings) == found


def test_a_flag_of_its_own_leads_to_the_build_that_is_here(upstream, tmp_path):
    stored_ik()
    create_profile("p", Profile(model=str(write_model(tmp_path / "m.gguf")), args="-ser 7,1"))
    assert "profile set p build=ik" in call("run", "p", "--dry-run", status=1).stderr


def test_on_cards_its_own_defaults_and_kernels_count(tmp_path):
    kernels = stored("cuda", backend=WITH_BLACKWELL).manifest.architectures
    ik, machine = stored_ik(architectures=kernels), described_machine("rtx5090")
    assert causes(ik, tmp_path, machine, cache_type_k="q8_0", cache_type_v="q6_0") == {}
    assert causes(ik, tmp_path, machine, cache_type_v="q5_1") == {"kv-type-unsupported": "warning"}


def test_flags_that_cannot_be_read_are_never_passed_in_silence(tmp_path):
    silent = recording_build(tmp_path, "dec")
    silent.server.write_text("#!/bin/sh\necho 'See our website.'\n")
    assert causes(silent, tmp_path) == {"flags-unread": "warning"}


def test_a_help_that_ends_with_status_one_is_a_start():
    stored_ik()
    steps = {step["name"]: step["status"] for step in ask("verify")["steps"]}
    assert steps["starts"] == "passed"


@pytest.mark.parametrize(("name", "typed", "log"), recorded("memory"))
def test_memory_is_what_it_allocated(tmp_path, name, typed, log):
    model = model_file() if name == "smollm2" else sample_model(tmp_path, name)
    estimate = estimate_profile(Profile(model=str(model), args=typed), CPU_ONLY, stored_ik())
    [real] = from_log(log)
    assert estimate.exact
    assert estimate.host.weights == pytest.approx(real.weights, abs=MIB / 10)
    assert estimate.host.context == pytest.approx(real.context, abs=MIB / 10)
    assert 0.5 < estimate.host.compute / real.compute < 1.2


@pytest.mark.parametrize(
    ("name", "machine", "args"),
    [
        ("qwen35", CPU_ONLY, ""),
        ("llama", described_machine("rtx5090"), ""),
        ("deepseek2", CPU_ONLY, "-fa off"),
        ("deepseek2", CPU_ONLY, "-mla 0"),
        ("gemma3", CPU_ONLY, "--swa-compress"),
    ],
)
def test_what_was_never_checked_on_it_is_not_called_exact(tmp_path, name, machine, args):
    profile = Profile(model=str(sample_model(tmp_path, name)), context=4096, args=args)
    estimate = estimate_profile(profile, machine, stored_ik())
    assert not estimate.exact
    assert "memory-inexact" in [one.cause for one in estimate.remarks]


def test_a_launch_makes_it_exact_and_its_forecast_is_called_upstreams(tmp_path):
    ik, machine = stored_ik(), CPU_ONLY.replace(from_file=False)
    profile = Profile(model=str(write_model(tmp_path / "m.gguf", "qwen2")), context=4096)
    assert not estimate_profile(profile, machine, ik).exact
    assert record_measured(profile, machine, ik, LOG.read_text())
    measured = estimate_profile(profile, machine, ik)
    assert (measured.exact, measured.basis, measured.host.context) == (True, "measured", 90 * MIB)
    create_profile("p", profile)
    assert "upstream's speed" in call("fit", "p").stdout


def test_its_log_is_healthy_and_the_prompts_in_it_go_no_further(tmp_path):
    text = LOG.read_text()
    assert "Free memory 0 MiB" in text
    assert "out of memory" in text  # in a prompt
    assert "slot data" not in text
    assert not [one for one in diagnose.explain_file(LOG) if one.severity != "note"]
    shown = []
    follower = LogFollower(LOG, shown.extend)
    kinds = [event.kind for event in follower.events()]
    follower.close()
    assert sorted(kinds) == sorted(["started", "reached", "prompt", "generation", "released"] * 2)
    for kept in ("\n".join(shown), os.fsdecode(without_prompts(text.encode()))):
        assert not any(word in kept for word in (SECRET_PROMPT[-12:], "Nobody", "CUDA error"))
        assert kept.count("slot released") == 2


def test_upstreams_log_of_its_quant_names_it():
    line = "gguf_init_from_reader: tensor 'a' has invalid ggml type {}. should be in [0, 44)"
    forks = [
        n for n in range(44, 500) if "ik_llama" in diagnose.explain_text(line.format(n))[0].message
    ]
    assert set(IK_TENSOR_TYPES) <= set(forks)
    assert 142 not in forks
