import contextlib
import os
import re
import shlex
import subprocess

import httpx
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.findings import Refused
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile
from llamakiln.server.launch import spare_port
from llamakiln.transfer.exporting import FORMS, export_profile
from llamakiln.transfer.importing import import_text
from support.lab import program
from support.launches import meaning, really_run, recorder, recording_build
from support.serving import eventually

AWKWARD = [
    "it's",
    'say "hi"',
    "$HOME",
    "50%",
    "%h",
    r"a\.b\\",
    ";",
    "#x",
    "`id`",
    "é ✓",
    "*",
    "“q”",
]
_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)


def awkward(values=AWKWARD, **settings):
    args = [word for value in values for word in ("--dry-sequence-breaker", value)]
    return Profile(model="/my models/m.gguf", args=args, env={"A": " ".join(values)}, **settings)


def test_a_script_gives_the_program_exactly_its_arguments(tmp_path):
    recorder(tmp_path / "bin")
    folder = tmp_path / "it's $here"
    folder.mkdir()

    @settings(max_examples=40)
    @given(st.lists(_TEXT | st.sampled_from([*AWKWARD, "", "a\nb"]), max_size=8))
    def check(values):
        profile = awkward(values, cwd=str(folder))
        (tmp_path / "go.sh").write_bytes(export_profile("p", profile, "script", None).text.encode())
        argv, env, cwd = really_run(["sh", "go.sh"], tmp_path)
        assert (tuple(argv), env["A"], cwd) == (profile.settings.argv, profile.env["A"], folder)

    check()


def test_a_script_speaks_its_builds_words_and_finds_its_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/theirs")
    build = recording_build(tmp_path / "a b", "dec", library_dirs=[tmp_path])
    text = export_profile(
        "p", Profile(model="m").changed(args="-fa --no-mmap"), "script", build
    ).text
    argv, env, _ = really_run(["sh", "-c", text], tmp_path)
    assert argv[-4:] == ["-fa", "on", "--load-mode", "none"]
    assert env["LD_LIBRARY_PATH"] == f"{tmp_path}:/theirs"


@pytest.mark.parametrize("form", ["script", "systemd"])
def test_an_export_imports_as_the_same_profile(form):
    profile = awkward([*AWKWARD, "${A}", "a\nb", "", "\\ \n"], cwd="/50% off", context=8, port=81)
    polled = ("--metrics",) if form == "systemd" else ()
    again = import_text(export_profile("p", profile, form, None).text).profile
    assert again == profile.replace(args=(*profile.args, *polled))


def test_systemd_itself_reads_the_unit_as_meant(tmp_path):
    if not os.path.exists("/usr/bin/systemd-analyze"):  # noqa: PTH110
        pytest.skip("needs systemd-analyze")
    build = recording_build(tmp_path / "100% mine", "dec")
    profile = awkward([value for value in AWKWARD if value.isascii()], restart=True)
    unit = tmp_path / "p.service"
    unit.write_text(export_profile("p", profile, "systemd", build).text)
    command = [program("systemd-analyze"), "verify", "--man=no", unit]
    env = {**os.environ, "SYSTEMD_LOG_LEVEL": "debug"}
    dump = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    # The dump is quoted for a shell, and $$ is undone only when the unit starts.
    line = re.search(r"Command Line: (.*)", dump)[1].replace("\\$", "$").replace("\\`", "`")
    words = [word.replace("$$", "$") for word in shlex.split(line)]
    assert words == [str(build.server), *profile.settings.argv, "--metrics"]
    assert f"Environment: A={profile.env['A']}\n" in dump


def test_a_llama_swap_entry_leaves_the_port_to_llama_swap():
    profile = awkward(cwd="/srv", mmproj="p.gguf", port=9, gpus=["GPU-1"])
    text = export_profile("123", profile, "llama-swap", None).text
    assert yaml.safe_load(text)["models"]["123"]["cmd"].endswith("--port ${PORT}\n")
    back = import_text(text).profile
    assert (back.args, back.mmproj, back.port) == (profile.args, "/srv/p.gguf", 5800)
    assert back.env == profile.env | {"CUDA_VISIBLE_DEVICES": "GPU-1"}


def test_a_preset_imports_as_the_same_options():
    profile = Profile(model="/a b.gguf", context=8).changed(
        args="-fa on --jinja -ot a=CPU -ot b=CPU"
    )
    back = import_text(export_profile("p", profile, "preset", None).text).profile
    expected = profile.changed(args="-fa on --jinja -ot a=CPU,b=CPU")
    assert meaning(back.settings.argv) == meaning(expected.settings.argv)


def test_a_real_router_finds_one_model_in_an_exported_preset(lab, tmp_path):
    file, port = tmp_path / "p.ini", spare_port()
    file.write_text(export_profile("p", Profile(model="/m.gguf"), "preset", None).text)
    argv = [lab("server-apr") / "bin/llama-server", "--models-preset", file, "--port", str(port)]

    def listed():
        with contextlib.suppress(httpx.HTTPError):
            answer = httpx.get(f"http://127.0.0.1:{port}/models").raise_for_status()
            return [model["id"] for model in answer.json()["data"]]

    with subprocess.Popen(argv, env={"HOME": str(tmp_path)}, stderr=subprocess.DEVNULL) as router:
        try:
            eventually(listed, 60)
            assert listed() == ["p"]
        finally:
            router.terminate()


@pytest.mark.parametrize(("form", "value"), [("preset", "top_k;temp"), ("llama-swap", "${x}")])
def test_what_a_form_cannot_quote_is_refused(form, value):
    with pytest.raises(Refused, match="cannot hold"):
        export_profile("p", awkward([value]), form, None)


@pytest.mark.parametrize("form", FORMS)
def test_no_export_holds_a_secret(form):
    typed = Profile(model="m.gguf", env={"HF_TOKEN": "hush1"}).changed(args="--api-key hush2")
    for profile in (typed, create_profile("p", typed)):
        export = export_profile("p", profile, form, None)
        assert "hush" not in export.model_dump_json()
        assert any("HF_TOKEN" in finding.message for finding in export.findings)
