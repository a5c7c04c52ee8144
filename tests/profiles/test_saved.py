import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln.cli.fixes import in_words
from llamakiln.findings import BadInput, Refused
from llamakiln.llamacpp import options
from llamakiln.profiles import saved, secrets
from llamakiln.profiles.file import parse_profile, render_profile
from llamakiln.profiles.profile import KEYS, Profile
from support.launches import save_profile

FORMATS = Path(__file__).parents[1] / "data" / "formats"
SAMPLE = (FORMATS / "profile-1.toml").read_text()


def written(text, name="p"):
    path = saved.profiles_dir() / f"{name}.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_the_first_format_gives_this_command(monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    written(SAMPLE)
    profile = saved.load_profile("p")
    assert " ".join(profile.settings.argv) == (
        "-m /home/user/models/glimmer-30b-Q4_K_M.gguf"
        " --mmproj /home/user/models/glimmer-mmproj.gguf"
        " -c 32768 -np 2 -ngl all -ts 3,2 --host 127.0.0.1 --port 8082 --temp 1.0 --jinja"
    )
    assert profile.settings.env == {
        "GGML_CUDA_PDL": "0",
        "CUDA_VISIBLE_DEVICES": "GPU-5b1e,GPU-90c4",
    }


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("32768", '"32K"').replace("[3, 2]", '"3/2"').replace('"all"', '"ALL"'),
        SAMPLE.replace("32768", '"32,768"').replace("8082", '"8082"').replace("format = 1", ""),
        SAMPLE.replace("gpu_layers", "GPU-Layers").replace("[env]", "[ENV]"),
        SAMPLE.replace('"--temp", "1.0"', '"--temp 1.0"').replace('"0"', "0"),
        SAMPLE.replace('"--temp", "1.0"', '"--temp", 1.0').replace('"0"', "false"),
        SAMPLE.replace('"all"', "“all”").replace("port = ", "port\u00a0= "),
    ],
)
def test_a_hand_edited_file_reads_as_meant_and_can_be_saved(text):
    written(text)
    expected = parse_profile(SAMPLE, Path("sample"))
    assert saved.load_profile("p") == expected
    changed = save_profile("p", expected.replace(gpu_layers=3, env={"A": "b"}))
    assert saved.load_profile("p") == changed


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ("context =", "contxt =", "line 5: there is no key 'contxt'. Did you mean context?"),
        ("context =", "ctx-size =", "Did you mean context?"),
        ("32768", "32k", "line 5: this is not valid TOML"),
        ("32768", '"lots"', "line 5: context: 'lots' is not a whole number"),
        ("32768", '"8.000"', "is not a whole number"),
        ("8082", "80820", "line 10: port"),
        ('["GPU-5b1e", "GPU-90c4"]', "[0, 1]", "is not a card's UUID"),
        ("parallel = 2", "Port = 2", "port is set twice"),
        ("GGML_CUDA_PDL", "threads", "line 18: threads is below [env]"),
        ("model = ", "draft_model = ", "names no model"),
    ],
)
def test_a_mistake_gets_the_file_the_line_and_a_way_out(old, new, told):
    path = written(SAMPLE.replace(old, new))
    with pytest.raises(BadInput) as raised:
        saved.load_profile("p")
    assert str(path) in raised.value.finding.message
    assert told in f"{raised.value.finding.message} {in_words(raised.value.finding.fix)}"


def test_one_broken_profile_hides_no_other():
    written(SAMPLE, "good")
    written("model = ", "bad")
    written(SAMPLE, "two words")
    found, broken = saved.list_profiles()
    assert (list(found), list(broken)) == (["good"], ["bad", "two words"])


@pytest.mark.parametrize("text", ["format = 2\nnovel = true\n", "model = 'half"])
def test_a_newer_or_broken_file_is_never_overwritten(text):
    path = written(text)
    with pytest.raises(BadInput):
        save_profile("p", Profile(model="m.gguf"))
    assert path.read_text() == text


def test_saving_touches_only_what_changed():
    path = written(SAMPLE.replace("32768", '"32k"'))
    before = path.read_text()
    profile = save_profile("p", saved.load_profile("p"))
    assert path.read_text() == before
    changes = {"gpus": ["GPU-1"], "mmproj": None, "threads": 4, "args": "--temp 0.7 --slots"}
    changed = save_profile("p", profile.changed(**changes))
    assert saved.load_profile("p") == changed
    for kept in (
        '"32k"',
        "# in the split's order",
        "# not lower",
        "# the model card's",
        "# crashes",
    ):
        assert kept in path.read_text()


@pytest.mark.parametrize("name", ["../up", "-rf", "a b", "", ".hidden", "a/b"])
def test_a_name_cannot_leave_the_folder(name):
    with pytest.raises(BadInput, match="cannot be the name"):
        saved.create_profile(name, Profile(model="m.gguf"))


def test_a_taken_name_is_refused():
    saved.create_profile("p", Profile(model="first.gguf"))
    with pytest.raises(Refused):
        saved.create_profile("p", Profile(model="second.gguf"))
    assert saved.load_profile("p").model == "first.gguf"
    assert saved.free_name("p") == "p-2"
    assert saved.free_name("../My model") == "My-model"


def test_secrets_go_to_private_files_that_a_copy_does_not_share(home):
    typed = {"args": "--api-key one,two -hft hf_three --jinja", "env": {"KEY": "one", "A": "b"}}
    saved.create_profile("p", Profile(model="m.gguf").changed(**typed))
    saved.duplicate_profile("p", "q")
    saved.delete_saved(saved.profile_path("p"))
    copy = saved.load_profile("q")
    assert (copy.args, copy.env) == (("--jinja",), {"A": "b"})
    assert secrets.read_keys(Path(copy.api_key_file)) == ["one", "two"]
    assert secrets.read_secret_env(Path(copy.secret_env_file)) == {
        "KEY": "one",
        "HF_TOKEN": "hf_three",
    }
    assert {p.name: p.stat().st_mode & 0o777 for p in secrets.keys_dir().iterdir()} == {
        "q.key": 0o600,
        "q.json": 0o600,
    }
    assert "hf_three" not in saved.profile_text("q")


@pytest.mark.parametrize(
    "line", ['api_key = "hush"', 'args = ["--api-key=hush"]', '[env]\nLLAMA_API_KEY = "hush"']
)
def test_a_key_typed_into_the_file_never_comes_out(line):
    path = written(f'model = "m.gguf"\n{line}\n')
    profile = saved.load_profile("p")
    assert "hush" not in profile.model_dump_json()
    assert "hush" not in repr(profile)
    saved.keep_secrets("p", profile.secrets)  # as a launch does
    assert path.stat().st_mode & 0o777 == 0o600
    saved.edit_profile("p", {})
    assert "hush" not in path.read_text()
    assert secrets.read_keys(Path(saved.load_profile("p").api_key_file)) == ["hush"]


def test_a_variable_that_holds_the_key_among_other_words_is_a_secret_too():
    typed = Profile(model="m.gguf", env={"OPTS": "-c 8 --api-key hush"}, args=("--api-key", "hush"))
    assert saved.create_profile("p", typed).env == {}


def test_the_first_format_of_secret_variables_still_opens():
    assert list(secrets.read_secret_env(FORMATS / "secret-variables-1.json")) == ["HF_TOKEN"]


def test_a_key_beats_args_and_args_beat_a_variable():
    profile = Profile(model="m", context=1024).changed(
        args="--ctx_size 99 -np 1 --parallel=3 -fa --seed 5",
        env={"LLAMA_ARG_N_PARALLEL": "8", "LLAMA_ARG_PORT": "9000"},
    )
    assert [profile.value(key) for key in ("context", "parallel", "port")] == [1024, 3, 9000]
    assert profile.value("flash_attention") == "on"
    assert profile.with_keys(options.BY_KEY).args == ("--seed", "5")
    assert "99" not in profile.settings.argv
    assert "--port" not in profile.settings.argv


def test_a_value_that_no_key_can_hold_stays_in_args():
    assert Profile(model="m").changed(args="-c lots -ngl").with_keys(options.BY_KEY).args == (
        "-c",
        "lots",
        "-ngl",
    )


def test_every_starter_becomes_a_profile_with_its_comments():
    assert len(saved.starters()) > 3
    for starter in saved.starters():
        made = saved.create_profile(starter.name, starter.profile.replace(hf="a/b"), starter.text)
        assert saved.load_profile(starter.name) == made
        assert made.model is None
        assert starter.summary in saved.profile_text(starter.name)


_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)


@given(st.lists(_TEXT | st.sampled_from(["-a", "--x y", "#", '"']), max_size=6), _TEXT)
def test_any_arguments_survive_the_file(words, value):
    profile = Profile(model="m.gguf", args=tuple(words), env={"A": value})
    for earlier in ("", SAMPLE):
        assert parse_profile(render_profile(profile, earlier), Path("p")) == profile


_VALUES = [
    "true",
    "-1",
    "1e400",
    "nan",
    "[[]]",
    "{a=1}",
    "1979-05-27",
    '""',
    "[1.5, 'x']",
    "9" * 400,
]


@given(st.sampled_from(KEYS), st.sampled_from(_VALUES) | st.text(max_size=9))
def test_any_value_is_read_or_refused(key, value):
    with contextlib.suppress(BadInput):
        assert parse_profile(f'hf = "a/b"\n{key} = {value}\n', Path("p")).settings.argv
