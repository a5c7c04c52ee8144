import pytest

from llamakiln.findings import BadInput
from llamakiln.machine.detect import detect_gpus
from llamakiln.profiles.profile import Profile
from llamakiln.store import results
from llamakiln.store.adopt import adopt
from llamakiln.verify.verification import verify
from support.builds import WITH_BLACKWELL, compile_c, stored, tiny_model
from support.lab import model_file
from support.machines import described_machine

BLACKWELL = "120a-real"


def climb(build, model=None):
    return verify(build, detect_gpus(), "p", Profile(model=str(model)) if model else None)


def statuses(verification):
    return {step.name: step.status for step in verification.steps}


def failure_of(verification):
    (step,) = [step for step in verification.steps if step.status == "failed"]
    later = verification.steps[verification.steps.index(step) + 1 :]
    assert {one.status for one in later} <= {"not-tested"}
    assert not verification.ok
    return step.name, verification.boundary, verification.findings[0].cause


def changed(build, **changes):
    return build.replace(manifest=build.manifest.replace(**changes))


def test_a_sound_cuda_build_passes_every_check_and_is_tested(nvml):
    nvml("rtx5090")
    build = stored("b", architectures=BLACKWELL)
    cpu = build.manifest.cpu.replace(flags=())
    verification = climb(changed(build, cpu=cpu, model_architectures=("llama",)), model_file())
    assert set(statuses(verification).values()) == {"passed"}
    assert results.result_for(build, detect_gpus()).status == "tested"

    assert climb(build).status == "tested"
    assert results.result_for(build, detect_gpus()).steps[-1].status == "passed"


def test_what_could_not_be_tried_is_not_passed_and_does_not_stop_the_climb(tmp_path):
    build = changed(stored("b"), cpu=None)
    without = climb(build)
    assert (without.ok, without.status, statuses(without)["requests"]) == (
        True,
        "planned",
        "not-tested",
    )

    found = statuses(climb(build, tiny_model(tmp_path)))
    assert [found[check] for check in ("cpu", "architecture", "requests")] == [
        "not-tested",
        "not-tested",
        "passed",
    ]


def test_an_altered_build_is_never_run(tmp_path):
    build = stored("b")
    build.server.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    assert failure_of(climb(build)) == ("checksums", "store", "build-altered")
    assert not (tmp_path / "ran").exists()


def test_a_missing_library_is_named(tmp_path):
    library = compile_c(tmp_path / "toolkit/libcublas.so.99", "-shared", code="")
    linking = [f"-L{library.parent}", f"-l:{library.name}", f"-Wl,-rpath,{library.parent}"]
    build = adopt(compile_c(tmp_path / "bin/llama-server", *linking), "b")
    assert climb(build).ok

    library.unlink()
    verification = climb(build)
    assert failure_of(verification) == ("libraries", "host", "library-missing")
    assert "libcublas.so.99" in verification.findings[0].message
    assert verification.status == "excluded"


@pytest.mark.parametrize(
    ("needs", "cause"),
    [
        ({"flags": ("not_on_any_cpu",)}, "cpu-illegal-instruction"),
        ({"arch": "ppc64le"}, "cpu-wrong-architecture"),
    ],
)
def test_another_cpus_build_stops_at_the_cpu(needs, cause):
    build = stored("b")
    build = changed(build, cpu=build.manifest.cpu.replace(**needs))
    assert failure_of(climb(build)) == ("cpu", "host", cause)


def test_an_illegal_instruction_that_the_manifest_missed_stops_at_help(tmp_path):
    code = "#include <signal.h>\nint main(void) { raise(SIGILL); }"
    build = adopt(compile_c(tmp_path / "llama-server", code=code), "b")
    assert failure_of(climb(build)) == ("starts", "host", "cpu-illegal-instruction")


def test_a_build_that_does_not_see_the_cards_stops_at_the_devices(nvml):
    nvml("two-cards")
    assert failure_of(climb(stored("b", backend=WITH_BLACKWELL)))[:2] == ("devices", "device")


def test_only_the_profiles_cards_need_code(nvml, tmp_path):
    blackwell = nvml("two-cards").cards[0].uuid
    build = stored("b", architectures=BLACKWELL)
    assert failure_of(climb(build)) == ("kernels", "device", "no-kernel-image")

    profile = Profile(model=str(tiny_model(tmp_path)), gpus=(blackwell,))
    assert verify(build, detect_gpus(), "p", profile).status == "tested"


def test_an_unknown_model_stops_the_climb_without_excluding_the_machine():
    build = changed(stored("b"), origin="built", model_architectures=("gpt2",))
    verification = climb(build, model_file())
    assert failure_of(verification) == ("architecture", "model", "model-arch-unknown")
    assert verification.status == "planned"


def test_a_crash_on_the_second_request_keeps_its_earliest_error(tmp_path):
    build = stored("b", "crash")
    assert failure_of(climb(build, tiny_model(tmp_path))) == (
        "requests",
        "model",
        "gpu-kernel-fault",
    )
    climb(build)
    kept = results.result_for(build, detect_gpus())
    assert (kept.status, kept.steps[-1].findings[0].cause) == ("excluded", "gpu-kernel-fault")


def test_lack_of_memory_is_not_a_failure(tmp_path):
    verification = climb(stored("b", "out-of-memory"), tiny_model(tmp_path))
    assert (verification.ok, statuses(verification)["loads"]) == (True, "not-tested")


def test_a_machine_from_a_file_cannot_be_verified():
    with pytest.raises(BadInput, match="not from its machine file"):
        verify(stored("b"), described_machine("rtx5090"))
