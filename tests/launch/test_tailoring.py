import pytest

from llamakiln.advice.servers import advise_server
from llamakiln.builder.choices import Choices
from llamakiln.launch.checking import check_launch
from llamakiln.launch.tailoring import tailored, tailored_anew
from llamakiln.profiles.groups import Group, create_group
from llamakiln.profiles.saved import edit_profile, load_profile, profile_path
from llamakiln.store import builds
from llamakiln.transfer.exporting import export_saved
from llamakiln.verify.trial import run_trial
from support import miniature
from support.failing import logged_failure
from support.tailoring import CUDA, built, model_in, multiply, profile_in, tailorable
from support.upstream import answer, quick_request, said


@pytest.fixture
def source(tmp_path, nvml):
    nvml("two-3090")
    folder = tailorable(tmp_path / "llama.cpp")
    profile_in(tmp_path, "chat", "Q4_K")
    built(folder.as_uri(), "--for", "chat", "--name", "old")
    profile_in(tmp_path, "coder", "Q6_K")
    return folder


def lacks(name, **options):
    findings = check_launch(name, **options).findings
    return [(one.severity, one.message) for one in findings if one.cause == "kernel-not-built"]


def test_a_launch_that_needs_more_is_stopped_and_one_command_compiles_only_that(source, tmp_path):
    assert lacks("chat") == []
    refusal = answer("run", "coder", "--detach", status=1)
    [finding] = refusal["findings"]
    assert finding["cause"] == "kernel-not-built"
    assert refusal["fixes"][0]["command"] == "llamakiln builds add-kernels coder"
    assert "Q6_K matrices" in finding["message"]
    assert "llamakiln builds add-kernels coder" in said("profile", "check", "coder", status=1)
    assert run_trial("coder", load_profile("coder"), builds.get_build()).verdict == "not-tested"

    profile_in(tmp_path, "pinned", "Q4_K", build="old")
    miniature.commit(source, "Later", fault="crash", tag="b2")
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("CCACHE_STATSLOG", str(tmp_path / "stats"))
        new = answer("builds", "add-kernels", "coder")
    steps = (tmp_path / "stats").read_text().split("# ")
    missed = {step.split()[0].rpartition("/")[2] for step in steps if "\ncache_miss" in step}
    assert {name for name in missed if "mmq" in name or "unity" in name} <= {
        "tailored-mmq-q6_k-matrices.cu",
        "tailored-mmq-left-out.cu",
    }
    assert (new["current"], new["revision"]["tag"]) == (True, "b1")
    assert new["kernels"] == ["Q4_K matrices", "Q6_K matrices"]
    assert load_profile("pinned").build == new["name"]
    assert multiply(builds.get_build(), 14).stdout == "14\n"
    assert answer("run", "coder", "--detach")
    assert "has every kernel" in said("builds", "add-kernels", "coder")


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_checkout_is_built_as_it_was_or_else_the_old_build_stays(tmp_path, nvml, is_edited):
    nvml("two-3090")
    source = tailorable(tmp_path / "llama.cpp")

    def edit():
        with (source / "ggml/src/ggml.c").open("a") as file:
            file.write("// more\n")

    if is_edited:
        edit()
    built(source, "--for", model_in(tmp_path, "Q4_K"), "--name", "old")
    edit()
    if not is_edited:
        miniature.commit(source, "Later")
    other = model_in(tmp_path, "Q6_K")
    [finding] = answer("verify", "old", "--model", other)["findings"]
    assert f"llamakiln builds add-kernels {other}" in finding["fix"]
    words = said("builds", "add-kernels", other, "--name", "new")
    assert (builds.current_name(), "builds use new" in words) == (
        "old" if is_edited else "new",
        is_edited,
    )
    assert builds.get_build("new").manifest.recipe.source.ref is None


def test_only_what_would_reach_a_card_is_checked(source, tmp_path):
    edit_profile("coder", {"gpu_layers": 0})
    assert [severity for severity, _ in lacks("coder")] == ["error"]
    edit_profile("coder", {"args": "--device none"})
    assert lacks("coder") == []
    edit_profile("coder", {"draft_model": str(model_in(tmp_path, "Q8_0"))})
    assert "Q8_0" in lacks("coder")[0][1]
    assert answer("tune", "coder", status=1)["findings"][0]["cause"] == "kernel-not-built"
    exported = export_saved("coder", "script", {})
    assert ("kernel-not-built", "warning") in [
        (one.cause, one.severity) for one in exported.findings
    ]
    edit_profile("chat", {"draft_hf": "someone/draft"})
    assert [severity for severity, _ in lacks("chat")] == ["warning"]

    profile_in(tmp_path, "a", "Q6_K"), profile_in(tmp_path, "b", "Q8_0")
    create_group("both", Group(members=["a", "b"]))
    [(_, message)] = lacks("both")
    assert "Q6_K and Q8_0 matrices" in message


def test_an_abort_that_the_checks_did_not_foresee_is_mended_by_a_full_build(source, tmp_path):
    failure = logged_failure(tmp_path, "left-out.cu:9: kernel not built: Q6_K matrices. This build")
    foreseen, unforeseen = (advise_server(name, None, failure) for name in ("coder", "chat"))
    assert [fix.action for fix in foreseen.fixes] == ["add-kernels", "build"]
    [in_full] = unforeseen.fixes
    assert (unforeseen.finding.fix, in_full.recipe.tailoring) == (in_full, None)


def test_an_upgrade_is_tailored_to_todays_profiles(source, tmp_path):
    quick = ("--repeats", 2, "--request", quick_request(tmp_path))
    assert answer("upgrade", *quick)["verdict"] == "up-to-date"
    profile_path("chat").unlink()
    miniature.commit(source, "Later", files={f"{CUDA}/new.cuh": "\n"}, tag="b2")
    outcome = answer("upgrade", *quick)
    assert (outcome["verdict"], outcome["hearings"][0]["old"]["verdict"]) == (
        "upgraded",
        "not-tested",
    )
    manifest = builds.get_build().manifest
    assert (manifest.recipe.tailoring.names, manifest.kernels) == (("coder",), ("Q6_K matrices",))


def test_a_profile_that_cannot_be_read_today_keeps_what_it_had(tmp_path):
    profile_in(tmp_path, "chat", "Q4_K")
    loose = model_in(tmp_path, "Q8_0")
    before = tailored(Choices(), ["chat", str(loose)])
    (tmp_path / "Q4_K.gguf").unlink()
    loose.unlink()
    after = tailored_anew(before, []).tailoring
    assert after.names == ("chat",)
    assert "Q4_K matrices" in after.kernels


def test_a_tailored_bisect_leaves_a_full_build_full(tmp_path, nvml):
    nvml("two-3090")
    source = tailorable(tmp_path / "llama.cpp")
    profile_in(tmp_path, "chat", "Q4_K")
    built(source.as_uri(), "--name", "full")
    culprit = miniature.commit(source, "Crash", fault="crash", tag="b2")
    ends = ("--good", "full", "--bad", "b2", "--request", quick_request(tmp_path), "--repeats", 1)
    found = answer("bisect", *ends, "--profile", "chat", "--for", "chat")
    assert (found["first_bad"], found["choices"]["tailoring"]["names"]) == (culprit, ["chat"])
    assert [step["built"] for step in found["steps"]] == [False, True]
    answer("bisect", "--last", "--revert")
    assert (builds.current_name() != "full", builds.get_build().manifest.kernels) == (True, None)
