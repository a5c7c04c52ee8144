import shlex
import socket

import pytest

from llamakiln.advice.builds import advise_build
from llamakiln.advice.servers import advise_server, latest_failure
from llamakiln.builder import web_ui
from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.cli.fixes import command_for
from llamakiln.findings import Refused
from llamakiln.findings.catalogue import causes
from llamakiln.fitting.memory import estimate_profile
from llamakiln.profiles.saved import load_profile
from llamakiln.store.builds import current_name, use_build
from support.failing import (
    build_for,
    logged_failure,
    miniature_build,
    saved_profile,
    serve_requests,
)
from support.launches import save_profile
from support.machines import described_machine, machine_file
from support.models import sample_model

TWO_CARDS = described_machine("two-cards")


def failure(folder, cause):
    return logged_failure(folder, causes()[cause].sample)


def recipe(machine=TWO_CARDS, **choices):
    return plan(machine, Choices(force=True, **choices)).recipe


def titles(advised):
    return [fix.text for fix in advised.fixes]


def test_a_compiler_that_failed_is_replaced_by_one_that_is_installed(tmp_path, kiln):
    advised = advise_build(failure(tmp_path, "host-compiler-incompatible"), recipe(), TWO_CARDS)
    (fix,) = advised.fixes
    assert fix.text == "Build with GCC 12.4"
    assert tuple(map(str, fix.changes)) == (
        "compiler: GCC 13.3 (/usr/bin/g++-13) → GCC 12.4 (/usr/bin/g++-12)",
    )
    same_choices = shlex.split(command_for(fix))[2:]
    assert "g++-12" in kiln("plan", "--machine", machine_file("two-cards"), *same_choices).stdout


def test_an_unknown_architecture_gets_the_toolkit_that_knows_it(tmp_path):
    old = recipe(toolkit="12.0", host_compiler="12", architectures="120;86")
    advised = advise_build(failure(tmp_path, "arch-unsupported-by-toolkit"), old, TWO_CARDS)
    assert str(advised.fixes[0].recipe.toolkit.version) == "13.3.73"
    assert advised.fixes[0].recipe.architectures == old.architectures


def test_with_no_other_tools_it_says_what_to_install(tmp_path):
    alone = TWO_CARDS.replace(compilers=TWO_CARDS.compilers[:1])
    advised = advise_build(failure(tmp_path, "host-compiler-too-new"), recipe(alone), alone)
    assert not advised.fixes
    assert advised.finding.fix.text.startswith("Nothing else that is installed would work.")


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("build-out-of-memory", "jobs: unset → 4"),
        ("dependency-missing", "LLAMA_CURL: unset → OFF"),
        ("glibc-too-new", "patches: unset → glibc-math-headers"),
        ("cmake-option-removed", "LLAMA_CUBLAS: ON → unset"),
    ],
)
def test_other_build_failures_change_one_thing(cause, change, tmp_path):
    failed = recipe(options={"LLAMA_CUBLAS": "ON"})
    advised = advise_build(failure(tmp_path, cause), failed, TWO_CARDS, jobs=8)
    assert tuple(map(str, advised.fixes[0].changes)) == (change,)


def test_a_web_ui_that_fails_can_be_left_out_once(tmp_path):
    why = failure(tmp_path, "web-ui-failed")
    (fix,) = advise_build(why, recipe(), TWO_CARDS).fixes
    assert not web_ui.is_wanted(fix.recipe)
    assert not advise_build(why, fix.recipe, TWO_CARDS).fixes


@pytest.mark.parametrize("mode", ["row", "tensor"])
@pytest.mark.parametrize("cause", ["assertion-failed", "split-mode-unsupported", "gpu-hang"])
def test_a_crash_under_another_split_offers_the_one_by_layer(cause, mode, tmp_path):
    build_for(tmp_path, "both", TWO_CARDS, "86;120")
    saved_profile(tmp_path, args=["-sm", mode, "--no-warmup"])
    advise_server("chat", TWO_CARDS, failure(tmp_path, cause)).fixes[0].apply()
    assert load_profile("chat").args == ("--no-warmup", "--split-mode", "layer")
    assert not advise_server("chat", TWO_CARDS, failure(tmp_path, cause)).fixes


def test_tools_without_jinja_turn_it_on(tmp_path):
    build_for(tmp_path, "both", TWO_CARDS, "86;120")
    saved_profile(tmp_path, args=["--no-jinja"])
    advise_server("chat", TWO_CARDS, failure(tmp_path, "jinja-needed")).fixes[0].apply()
    assert load_profile("chat").args == ("--jinja",)


@pytest.mark.parametrize(
    ("cause", "offered"),
    [
        ("model-has-more-tensors", ["Build the latest llama.cpp"]),
        ("model-layout-unexpected", ["Build the latest llama.cpp"]),
        ("model-file-bad", []),
    ],
)
def test_only_a_whole_model_is_offered_a_newer_build(cause, offered, tmp_path):
    build_for(tmp_path, "both", TWO_CARDS, "86;120")
    saved_profile(tmp_path)
    assert titles(advise_server("chat", TWO_CARDS, failure(tmp_path, cause))) == offered


def test_a_crash_in_the_pdl_check_looks_at_the_cards_code_first(tmp_path):
    build_for(tmp_path, "ada", TWO_CARDS, "86;89")
    saved_profile(tmp_path)
    advised = advise_server("chat", TWO_CARDS, failure(tmp_path, "ptx-too-new"))
    assert "cannot run on GPU 0 (RTX 5060 Ti, capability 12.0)" in advised.finding.message
    assert "SASS for sm_86 and sm_89 only" in advised.finding.message
    assert (advised.finding.cause, advised.finding.line) == ("ptx-too-new", 1)
    assert titles(advised) == ["Rebuild for 86-real;120a-real", "Disable PDL", "Use only RTX 3060"]
    assert "only moves the crash" in advised.fixes[1].caveat


def test_with_code_for_every_card_disabling_pdl_is_the_fix(tmp_path):
    build_for(tmp_path, "right", TWO_CARDS, "120-real;86-real")
    saved_profile(tmp_path)
    crash = (
        "CUDA error: unknown error\n  current device: 0, in function ggml_cuda_kernel_can_use_pdl"
    )
    advised = advise_server("chat", TWO_CARDS, logged_failure(tmp_path, crash))
    assert titles(advised) == ["Disable PDL"]
    advised.fixes[0].apply()
    assert load_profile("chat").env == {"GGML_CUDA_PDL": "0"}


def test_the_context_offered_is_the_most_that_fits(tmp_path):
    build = build_for(tmp_path, "right", TWO_CARDS, "120-real;86-real")
    model = sample_model(tmp_path, "llama")
    args = ["-c", "1000000", "-t", "3"]
    saved_profile(tmp_path, model=model, gpu_layers="all", parallel=8, args=args)
    advise_server("chat", TWO_CARDS, failure(tmp_path, "gpu-out-of-memory")).fixes[0].apply()
    fixed = load_profile("chat")
    assert fixed.args == ("-t", "3")
    assert estimate_profile(fixed, TWO_CARDS, build).fits
    assert not estimate_profile(fixed.replace(context=fixed.context + 256), TWO_CARDS, build).fits


def test_the_context_offered_is_no_more_than_the_model_can_use(tmp_path):
    build_for(tmp_path, "right", TWO_CARDS, "120-real;86-real")
    settings = {"gpu_layers": "all", "parallel": 1, "cache_type_k": "q4_0", "context": 99_999_999}
    saved_profile(tmp_path, model=sample_model(tmp_path, "llama"), **settings)
    advised = advise_server("chat", TWO_CARDS, failure(tmp_path, "gpu-out-of-memory"))
    assert titles(advised)[0] == "Use a context of 131,072, all that the model can use"


@pytest.mark.parametrize(
    ("cause", "before", "after"),
    [
        ("flag-invalid", {"args": ["--no-mmap", "--jinja"]}, {"args": ("--jinja",)}),
        ("kv-type-unsupported", {"args": ["-fa", "off"]}, {"args": (), "flash_attention": "on"}),
        ("draft-model-failed", {"args": ["-md", "d.gguf", "--draft-max", "8"]}, {"args": ()}),
        ("mmproj-mismatch", {"mmproj": "eyes.gguf"}, {"mmproj": None}),
        ("context-exceeded", {"context": 4096}, {"context": 8192}),
        ("no-gpu-visible", {"gpus": ["GPU-00000000-0000-0000-0000-000000000000"]}, {"gpus": ()}),
    ],
)
def test_a_fix_changes_only_the_setting_at_fault(cause, before, after, tmp_path):
    build_for(tmp_path, "right", TWO_CARDS, "120-real;86-real")
    profile = saved_profile(tmp_path, **before)
    advise_server("chat", TWO_CARDS, failure(tmp_path, cause)).fixes[0].apply()
    assert load_profile("chat") == profile.replace(**after)


def test_a_missing_library_is_found_in_an_installed_toolkit(tmp_path):
    (tmp_path / "libcudart.so.13").touch()
    toolkit = TWO_CARDS.toolkits[1].replace(library_dirs=[tmp_path])
    miniature_build(tmp_path, "moved")
    saved_profile(tmp_path)
    machine = TWO_CARDS.replace(toolkits=[toolkit])
    advise_server("chat", machine, failure(tmp_path, "library-missing")).fixes[0].apply()
    assert load_profile("chat").env == {"LD_LIBRARY_PATH": str(tmp_path)}


def test_the_port_offered_is_free_and_no_other_profiles(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        busy = holder.getsockname()[1]
        saved_profile(tmp_path, port=busy)
        saved_profile(tmp_path, "other", port=busy + 1)
        advised = advise_server("chat", TWO_CARDS, failure(tmp_path, "port-in-use"))
    assert advised.fixes[0].edits["port"] > busy + 1


def test_a_fix_never_overwrites_a_later_edit(tmp_path):
    profile = saved_profile(tmp_path)
    advised = advise_server("chat", TWO_CARDS, failure(tmp_path, "port-in-use"))
    save_profile("chat", profile.replace(context=2048))
    with pytest.raises(Refused, match="has been edited"):
        advised.fixes[0].apply()
    assert load_profile("chat") == profile.replace(context=2048)


def test_a_real_crash_offers_the_build_that_last_worked(tmp_path):
    miniature_build(tmp_path, "b8679")
    miniature_build(tmp_path, "b8685", "crash")
    saved_profile(tmp_path)
    serve_requests("chat", 1)
    assert latest_failure("chat") is None
    use_build("b8685")
    serve_requests("chat", 2)
    advised = latest_failure("chat")
    assert advised.finding.cause == "gpu-kernel-fault"
    assert tuple(map(str, advised.fixes[0].changes)) == ("current build: b8685 → b8679",)
    advised.fixes[0].apply()
    assert current_name() == "b8679"
    assert not latest_failure("chat").fixes


def test_a_card_named_by_the_start_of_its_uuid_is_still_that_card(tmp_path):
    build_for(tmp_path, "b1", TWO_CARDS, "120")
    saved_profile(tmp_path, gpus=[TWO_CARDS.gpus[0].uuid[:10]])
    crash = advise_server("chat", TWO_CARDS, failure(tmp_path, "gpu-kernel-fault"))
    assert crash.finding.cause == "gpu-kernel-fault"  # the card without code is not in use
    unseen = Refused("no-gpu-visible", "CUDA found no card.")
    assert not advise_server("chat", TWO_CARDS, unseen).fixes


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (Choices(gpus=[0]), "--gpu 0"),
        (Choices(machines=[TWO_CARDS]), shlex.join(["--target", str(machine_file("two-cards"))])),
    ],
)
def test_a_rebuild_is_for_the_same_cards_and_machines(tmp_path, asked, words):
    failed, why = plan(TWO_CARDS, asked).recipe, failure(tmp_path, "host-compiler-incompatible")
    (fix,) = advise_build(why, failed, TWO_CARDS, asked=asked).fixes
    assert words in command_for(fix)
    again = plan(TWO_CARDS, fix.choices_to_build)
    assert again.ok
    assert again.recipe.cpu_flags == failed.cpu_flags
