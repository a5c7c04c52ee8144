import json

import pytest

from llamakiln.cli.entry import main
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile
from llamakiln.store.adopt import adopt
from llamakiln.toolbox.text import MIB
from support.launches import recorder
from support.machines import machine_file
from support.models import CASES, sample_model, without_usual_folders, write_model

FROM_FILE = ("--machine", machine_file("two-cards"))


@pytest.fixture
def answer(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(command, *arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main([command, "--json", *map(str, arguments)])
        printed = capsys.readouterr().out
        assert (ending.value.code or 0) == status, printed
        return json.loads(printed)

    return run


def test_given_values_are_kept_and_figures_are_in_bytes(answer, tmp_path):
    case = CASES[1]
    flags = "--context 32k --parallel 2 --gpu-layers all --tensor-split 3/2 --cache-type Q8_0"
    fit = answer("fit", sample_model(tmp_path, "llama"), *FROM_FILE, *flags.split())
    kept = ("context", "gpu_layers", "tensor_split", "cache_type", "cpu_moe_layers")
    assert {key: fit[key] for key in kept} == {key: case["settings"][key] for key in kept}
    assert (fit["fits"], fit["exact"]) == (True, True)
    assert [use["weights"] // MIB for use in fit["devices"]] == [2479, 1923]
    assert all(use["compute"] > 0 for use in (*fit["devices"], fit["host"]))


def test_what_was_chosen_gives_the_same_answer_when_it_is_given(answer, tmp_path):
    model = sample_model(tmp_path, "qwen35")
    chosen = answer("fit", model, *FROM_FILE)
    split = ",".join(map(str, chosen["tensor_split"]))
    given = answer(
        "fit", model, *FROM_FILE, "--context", chosen["context"], "--tensor-split", split
    )
    assert given["devices"] == chosen["devices"]


def test_what_does_not_fit_is_a_no_with_its_figures(answer, tmp_path):
    flags = ("--gpu-layers", "all", "--tensor-split", "0,1")
    fit = answer("fit", sample_model(tmp_path, "gemma3"), *FROM_FILE, *flags, status=1)
    assert (fit["fits"], fit["findings"][0]["cause"]) == (False, "gpu-out-of-memory")
    assert fit["devices"][0]["weights"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--context lots", "profile-invalid"),
        ("--tensor-split 1,1,1", "split-too-long"),
        ("--cache-type q9_0", "kv-type-unsupported"),
        ("--parallel 999", "flag-invalid"),
        ("--build absent", "build-missing"),
        ("--mmproj /absent.gguf", "model-file-missing"),
        ("--save", "usage"),
    ],
)
def test_a_wrong_value_is_wrong_usage(answer, tmp_path, flags, cause):
    refusal = answer("fit", write_model(tmp_path / "m.gguf"), *FROM_FILE, *flags.split(), status=2)
    assert refusal["findings"][0]["cause"] == cause


def test_a_profile_is_judged_as_it_is_or_fitted_afresh(answer, tmp_path):
    model = str(sample_model(tmp_path, "qwen3"))
    chat = Profile(model=model, context=8192, gpu_layers="all", tensor_split=(0, 1), port=9000)
    create_profile("chat", chat)
    assert not answer("fit", "chat", *FROM_FILE, "--save", status=1)["fits"]
    assert load_profile("chat") == chat
    answer("fit", "chat", *FROM_FILE, "--afresh", "--context", "16k", "--save")
    saved = load_profile("chat")
    assert (saved.context, saved.port, len(saved.gpus)) == (16384, 9000, 2)
    assert answer("fit", "chat", *FROM_FILE)["fits"]


def test_an_older_build_lends_its_rules(answer, tmp_path, lab):
    flags = (sample_model(tmp_path, "deepseek2"), *FROM_FILE, "--context", 32768)
    new = answer("fit", *flags)
    adopt(lab("server-aug") / "bin/llama-server", "old")
    old = answer("fit", *flags, "--build", "old")
    assert answer("fit", *flags) == old  # it is the current build
    assert old["devices"][0]["context"] * 576 == new["devices"][0]["context"] * (576 + 512)


def stored(folder, generation):
    return adopt(recorder(folder / generation, generation), generation).name


def test_the_command_shown_is_one_that_uses_its_draft(answer, tmp_path):
    model, draft = write_model(tmp_path / "m.gguf"), write_model(tmp_path / "d.gguf")

    def argv(*more):
        return " ".join(answer("fit", model, "--draft-model", draft, *more)["argv"])

    assert "--spec-type draft-simple" in argv()
    assert "--spec-type draft-simple" in argv("--build", stored(tmp_path, "dec"))
    assert "--spec-type" not in argv("--build", stored(tmp_path, "apr"))


def test_a_flag_that_would_not_run_is_pointed_out(answer, tmp_path):
    model, build = write_model(tmp_path / "m.gguf"), stored(tmp_path, "dec")
    found = answer("fit", model, "--build", build, "--", "--tmep", "1", "-ot", "(=CPU")
    said = [one["message"] for one in found["findings"] if one["cause"] == "flag-invalid"]
    assert ["--tmep" in said[0], "regular expression" in said[1]] == [True, True]


def test_models_are_listed_with_whether_the_build_knows_them(answer, tmp_path, lab, monkeypatch):
    server = lab("server-aug") / "bin/llama-server"
    without_usual_folders(monkeypatch, tmp_path)
    for architecture in ("llama", "muse-glimmer"):
        sample_model(tmp_path / "disk", architecture)
    assert answer("models") == []
    adopt(server)
    listed = answer("models", "--add-folder", tmp_path / "disk")
    assert [(m["quantisation"], m["trained_context"], m["known_to_build"]) for m in listed] == [
        ("Q4_K_M", 131072, True),
        ("Q4_K_M", 131072, False),
    ]


def test_people_get_tables_and_warnings(kiln, tmp_path):
    model = sample_model(tmp_path, "qwen3moe", "[b]big.gguf")
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    listing = kiln("models", tmp_path)
    assert "[b]big.gguf  qwen3moe" in listing.stdout
    assert "Git LFS pointer" in listing.stderr
    fit = kiln("fit", model, *FROM_FILE, "--context", "256k").stdout
    assert "✓ It fits: context 262,144" in fit
    assert "stay on the CPU" in fit
