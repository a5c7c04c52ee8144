import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln.findings import BadInput, Cancelled
from llamakiln.housekeeping.removing import running_users
from llamakiln.profiles.profile import Profile
from llamakiln.verify.requests import TrialPlan, read_requests
from llamakiln.verify.trial import garbage_in, run_trial
from support.builds import stored, tiny_model
from support.lab import model_file


@pytest.fixture
def profile(tmp_path):
    return Profile(model=str(tiny_model(tmp_path)))


def test_a_sound_build_passes_with_its_rates_and_memory(profile):
    exposed = profile.changed(args="--host 0.0.0.0 --port 1")
    trial = run_trial("p", exposed, stored("b"), plan=TrialPlan(rounds=2))
    assert (trial.verdict, len(trial.answers), trial.findings) == ("passed", 6, ())
    assert min(trial.generation_tps, trial.prompt_tps, trial.peak_host_bytes) > 0
    assert "http://127.0.0.1:" in trial.log.read_text()
    assert not running_users()


@pytest.mark.parametrize(
    ("fault", "verdict", "cause", "answered"),
    [
        ("crash", "crash", "gpu-kernel-fault", 1),
        ("no-kernel-image", "crash", "no-kernel-image", 0),
        ("garbage", "garbage", "output-garbage", 1),
        ("out-of-memory", "not-tested", "gpu-out-of-memory", 0),
    ],
)
def test_each_fault_gets_its_verdict(profile, fault, verdict, cause, answered):
    trial = run_trial("p", profile, stored("b", fault))
    assert (trial.verdict, trial.findings[0].cause, len(trial.answers)) == (
        verdict,
        cause,
        answered,
    )


@pytest.mark.parametrize(
    ("fault", "plan"),
    [("hang", TrialPlan(silence_seconds=2)), ("never-ready", TrialPlan(load_seconds=1))],
)
def test_silence_is_a_hang(profile, fault, plan):
    assert run_trial("p", profile, stored("b", fault), plan=plan).verdict == "hang"
    assert not running_users()


def test_a_model_that_cannot_fit_is_not_even_started(nvml):
    nvml("rtx5090").set(0, free_mib=10)
    profile = Profile(model=str(model_file()), gpu_layers="all", context=4096)
    trial = run_trial("p", profile, stored("b", architectures="120a-real"))
    assert (trial.verdict, trial.log) == ("not-tested", None)


def test_a_flag_that_the_build_rejects_fails_it(profile):
    trial = run_trial("p", profile.changed(args="--no-such-flag"), stored("b"))
    assert (trial.verdict, trial.findings[0].cause) == ("failed", "flag-invalid")


@pytest.mark.parametrize(("status", "verdict"), [(0, "passed"), (1, "failed"), (125, "not-tested")])
def test_the_users_judge_decides(profile, status, verdict):
    script = (
        "import http.client, os\n"
        "server = http.client.HTTPConnection('127.0.0.1', os.environ['LLAMAKILN_PORT'])\n"
        "server.request('GET', '/health')\n"
        f"raise SystemExit({status} if server.getresponse().status == 200 else 3)"
    )
    trial = run_trial(
        "p", profile, stored("b"), plan=TrialPlan(judge=(sys.executable, "-c", script))
    )
    assert (trial.verdict, trial.answers) == (verdict, ())


def test_the_users_request_is_sent_as_it_is(profile, tmp_path):
    (tmp_path / "r.json").write_text('{"prompt": "Hello", "max_tokens": 5, "stream": false}')
    plan = TrialPlan(requests=read_requests(tmp_path / "r.json"))
    trial = run_trial("p", profile, stored("b"), plan=plan)
    assert [answer.timings.predicted_n for answer in trial.answers] == [5]


def test_cancelling_ends_the_server(profile):
    cancel = threading.Event()
    with pytest.raises(Cancelled):
        run_trial(
            "p",
            profile,
            stored("b", "never-ready"),
            on_progress=lambda _: cancel.set(),
            cancel=cancel,
        )
    assert not running_users()


def test_a_missing_model_is_the_users_mistake_not_the_builds(tmp_path):
    with pytest.raises(BadInput):
        run_trial("p", Profile(model=str(tmp_path / "none.gguf")), stored("b"))


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [
        ("r.txt", "Why is the sky blue?".encode("utf-16"), 1),
        ("r.json", b'\xef\xbb\xbf[{"prompt": "a"}, {"prompt": "b"}]\r\n', 2),
        ("r.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}\n\n{"prompt": "b"}\n', 2),
        ("r.json", b'{"messages": []}', 0),
        ("r.json", b'{"prompt": ', 0),
        ("r.txt", b"\n", 0),
    ],
)
def test_requests_are_read_as_people_save_them(tmp_path, name, content, count):
    (tmp_path / name).write_bytes(content)
    if count:
        assert len(read_requests(tmp_path / name)) == count
    else:
        with pytest.raises(BadInput):
            read_requests(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "G" * 48,
        "Sure! " + "the " * 40,
        "<unused32>" * 20,
        "ab\ufffd\ufffd\ufffd c\ufffd\ufffd",
        "@#$ 1;) {}[] !!0 %^ 42 **",
        "ocker Закон 的是 ponerغير ritt",
        "ocker ritt Hum ander plat vn erst omin tul Rav isk pon elly wick arn dol zen kir uth "
        "fen orb lum ast grav nok",
    ],
)
def test_broken_output_is_garbage(text):
    assert garbage_in(text, english_prose=True)


@pytest.mark.parametrize(
    "text",
    [
        "Yes.",
        "The sky is blue. The sky is blue. The sky is blue. The sky is blue.",
        "## Why\n\n--------------------\nScattering goes as 1/λ⁴, so blue light spreads the most.",
        "天空是蓝色的，因为 Rayleigh 散射。",
    ],
)
def test_a_dull_or_unusual_answer_is_not(text):
    assert garbage_in(text, english_prose=True) is None


@given(st.text())
def test_the_users_own_requests_are_never_judged_more_strictly(text):
    assert garbage_in(text, english_prose=True) or not garbage_in(text, english_prose=False)
