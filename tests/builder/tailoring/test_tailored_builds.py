import signal

import pytest

from llamakiln.diagnose import explain_text
from llamakiln.store import builds
from llamakiln.store.adopt import adopt
from support import miniature
from support.machine_code import differing, kernels_in
from support.machines import MACHINES
from support.tailoring import CUDA, built, model_in, multiply, profile_in, tailorable
from support.upstream import answer, said

Q4_K, Q6_K = 12, 14


@pytest.fixture
def source(tmp_path):
    return tailorable(tmp_path / "llama.cpp")


def test_what_is_kept_is_the_full_builds_code_and_what_is_not_aborts_by_name(source, tmp_path, lab):
    manifest = built(source, "--for", model_in(tmp_path, "Q4_K"))
    assert (manifest["name"][-9:], manifest["kernels"]) == ("-tailored", ["Q4_K matrices"])
    assert manifest["kernels_left_out"] == ["Q6_K matrices", "Q8_0 matrices"]
    assert miniature.git(source, "status", "--short") == ""
    tailored = builds.get_build()
    assert multiply(tailored, Q4_K).stdout == f"{Q4_K}\n"
    stopped = multiply(tailored, Q6_K)
    assert (stopped.returncode, stopped.stdout) == (-signal.SIGABRT, "")
    [finding] = explain_text(stopped.stderr)
    assert (finding.cause, finding.subject) == ("kernel-not-built", "Q6_K matrices")

    assert built(source, "--like", "current", "--all-kernels", "--name", "full")["kernels"] is None
    full = builds.get_build("full")
    assert multiply(full, Q6_K).stdout == f"{Q6_K}\n"
    cuobjdump = lab("cuobjdump") / "bin/cuobjdump"
    less, every = (kernels_in(one.bin / "libggml-cuda.so", cuobjdump) for one in (tailored, full))
    assert (len(less), len(every), differing(less, every)) == (3, 5, [])
    assert len(differing(every, less)) == 2

    # The recorded patch is the whole of it, and the binaries tell anyone what they lack.
    [patch] = tailored.manifest.patches
    miniature.git(source, "apply", "--check", tailored.path / f"patches/{patch.sha256}.diff")
    assert adopt(tailored.server, "copy").manifest.kernels_left_out == (
        tailored.manifest.kernels_left_out
    )
    assert "Q4_K matrices" in said("builds", "show", tailored.name)


def test_a_part_that_does_not_compile_is_built_as_usual_and_said_to_be(source, tmp_path, capsys):
    # Only the preprocessor can see that these two declare the same name.
    pasted = "#define GLUE{0}(a, b) a##b\nstatic int GLUE{0}(cl, ash) = {0};\n"
    files = {f"{CUDA}/{name}.cu": pasted.format(at) for at, name in enumerate("ab")}
    miniature.commit(source, "Clash", files=files)
    manifest = built(source, "--for", model_in(tmp_path, "Q4_K"))
    assert "did not compile, so that is built as usual" in " ".join(capsys.readouterr().err.split())
    assert manifest["kernels"] == ["Q4_K matrices"]
    build = builds.get_build()
    assert (
        "UNITY" not in (build.path / f"patches/{manifest['patches'][0]['sha256']}.diff").read_text()
    )


def test_a_source_that_does_not_compile_still_fails_at_its_own_file(source, tmp_path):
    miniature.commit(source, "Break it", files={f"{CUDA}/scale.cu": "int broken = ;\n"})
    failure = built(source, "--for", model_in(tmp_path, "Q4_K"), status=1)
    assert "scale.cu" in failure["findings"][0]["evidence"]


def test_the_plan_gives_both_times_and_a_cpu_build_has_nothing_to_leave_out(tmp_path):
    profile_in(tmp_path, "chat", "Q6_K", cache_type_k="q5_1")
    machine = ("--machine", MACHINES / "two-cards.json")
    planned = answer("plan", *machine, "--for", "chat")
    assert planned["estimated_seconds"] < planned["estimated_seconds_in_full"] / 2
    assert {"Q6_K matrices", "Q5_1 matrices", "head size 64", "q5_1-f16 cache"} <= set(
        planned["tailoring"]["kernels"]
    )
    assert "not yet been run on a card" in said("plan", *machine, "--for", "chat")
    on_cpu = answer("plan", *machine, "--for", "chat", "--cpu")
    assert (on_cpu["tailoring"], on_cpu["findings"][-1]["cause"]) == (None, "built-in-full")


@pytest.mark.parametrize(
    ("more", "cause", "words"),
    [
        (["--for", "chta"], "model-file-missing", "chat"),
        (["--for", "chat", "--all-kernels"], "option-invalid", "one or the other"),
        (["--for", __file__], "model-file-bad", ""),
    ],
)
def test_what_cannot_be_tailored_to_is_refused_before_anything_starts(tmp_path, more, cause, words):
    profile_in(tmp_path, "chat", "Q6_K")
    [finding] = answer("build", *more, status=2)["findings"]
    assert (finding["cause"], words in finding["fix"]) == (cause, True)
