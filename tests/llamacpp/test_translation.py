import os
import shlex

import pytest

from llamakiln.cli.fixes import in_words
from llamakiln.llamacpp.help import check_flags
from llamakiln.llamacpp.settings import Settings, as_written
from llamakiln.llamacpp.translation import translate
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import starters
from llamakiln.server.launch import process_environment
from llamakiln.server.preparing import prepare_launch
from llamakiln.store.manifest import Build
from support.launches import GENERATIONS, flags, recording_build
from support.models import write_model

NGRAM = "--spec-type ngram-mod"


@pytest.mark.parametrize(
    ("typed", "aug", "apr", "dec"),
    [
        ("-fa --jinja", "-fa --jinja", "-fa on --jinja", "-fa on --jinja"),
        ("-fa on", "-fa", "-fa on", "-fa on"),
        ("--flash-attn off", "", "--flash-attn off", "--flash-attn off"),
        ("-fa auto -ctv q8_0", "-fa -ctv q8_0", "-fa auto -ctv q8_0", "-fa auto -ctv q8_0"),
        ("-ctv q4_0", "-ctv q4_0 -fa", "-ctv q4_0", "-ctv q4_0"),
        ("-ngl -1", "-ngl 999", "-ngl -1", "-ngl -1"),
        ("--spec-draft-ngl all", "-ngld 999", "-ngld all", "--spec-draft-ngl all"),
        ("--no-mmap", "--no-mmap", "--no-mmap", "--load-mode none"),
        ("--mlock", "--mlock", "--mlock", "--load-mode mmap+mlock"),
        ("--mlock --no-mmap", "--mlock --no-mmap", "--mlock --no-mmap", "--load-mode mlock"),
        ("-lm mlock", "--no-mmap --mlock", "--no-mmap --mlock", "-lm mlock"),
        ("--draft-max 8", "--draft-max 8", "--draft-max 8", "--spec-draft-n-max 8"),
        ("--spec-draft-n-min 2", "--draft-min 2", "--draft-min 2", "--spec-draft-n-min 2"),
        ("--spec-type draft-simple", "", "", "--spec-type draft-simple"),
        (
            "--lora-scaled a:0.5",
            "--lora-scaled a 0.5",
            "--lora-scaled a:0.5",
            "--lora-scaled a:0.5",
        ),
        (
            "--lora-scaled a 0.5",
            "--lora-scaled a 0.5",
            "--lora-scaled a:0.5",
            "--lora-scaled a:0.5",
        ),
        ("--fit off --no-jinja -np -1", "", *["--fit off --no-jinja -np -1"] * 2),
        ("-dt 0.1", "-dt 0.1", "-dt 0.1", ""),
        ("--top_k=4", "--top-k 4", "--top-k 4", "--top-k 4"),
        (
            f"{NGRAM} --draft-max 64",
            None,
            f"{NGRAM} --draft-max 64",
            f"{NGRAM} --spec-ngram-mod-n-max 64",
        ),
        (f"{NGRAM} --spec-ngram-size-n 9", None, None, f"{NGRAM} --spec-ngram-mod-n-match 9"),
        (f"{NGRAM} --spec-ngram-mod-n-min 9", None, f"{NGRAM} --draft-min 9", None),
    ],
)
def test_one_command_in_each_generations_words(typed, aug, apr, dec):
    for generation, expected in zip(GENERATIONS, (aug, apr, dec), strict=True):
        if expected is not None:
            options, _ = translate(Settings.of(typed.split()), flags(generation))
            assert " ".join(as_written(options)) == expected
            assert check_flags(options, flags(generation), generation) == []


@pytest.mark.parametrize(
    ("generation", "typed", "told"),
    [
        ("apr", "--ctx-szie 5", "Did you mean --ctx-size?"),
        ("apr", "--ngl 5", "Did you mean -ngl?"),
        ("aug", "--sleep-idle-seconds 5", "has no flag --sleep-idle-seconds"),
        ("apr", "--rpc a:1", "GGML_RPC=ON"),
        ("dec", "--spec-ngram-size-m 4", "no longer accepts --spec-ngram-size-m. Use the"),
        ("dec", "--temp --jinja", "--temp takes 1 value"),
        ("dec", "--jinja true", "--jinja takes no value"),
        ("dec", "--top-k 4k", "needs a number"),
        ("apr", "-ctk f8_e4m3", "does not accept -ctk f8_e4m3"),
        ("apr", "-ctk _é", "does not accept -ctk _é"),
        ("aug", "-sm tensor", "Use none, layer or row."),
        ("dec", "stray", "follows no flag"),
        ("dec", "--version", "exits"),
    ],
)
def test_what_a_build_would_reject_is_caught_with_the_nearest_cure(generation, typed, told):
    options, _ = translate(Settings.of(shlex.split(typed)), flags(generation))
    (finding,) = check_flags(options, flags(generation), generation)
    assert told in f"{finding.message} {in_words(finding.fix)}"


@pytest.mark.parametrize("generation", GENERATIONS)
def test_every_starter_suits_every_generation(generation, tmp_path):
    build = recording_build(tmp_path, generation)
    for starter in starters():
        launch = prepare_launch("p", starter.profile.replace(model="m.gguf"), build)
        assert [finding for finding in launch.findings if finding.severity != "note"] == []
        assert "--port" in launch.argv


def test_slots_are_opened_for_the_monitor_but_not_to_strangers(tmp_path):
    build, profile = recording_build(tmp_path, "aug"), Profile(model="m.gguf")
    assert {"--slots", "--metrics"} <= set(prepare_launch("p", profile, build).argv)
    assert "--slots" not in prepare_launch("p", profile.replace(host="0.0.0.0"), build).argv
    assert "--slots" not in prepare_launch("p", profile.changed(args="--no-slots"), build).argv


@pytest.mark.parametrize(("architecture", "told"), [("llama", True), ("dflash", False)])
def test_the_newest_builds_are_told_to_use_an_ordinary_draft(architecture, told, tmp_path):
    draft = write_model(tmp_path / "draft.gguf", architecture)
    profile = Profile(model="m.gguf", draft_model=str(draft))
    assert (
        "draft-simple" in prepare_launch("p", profile, recording_build(tmp_path, "dec")).argv
    ) == told
    assert "draft-simple" not in prepare_launch("p", profile, recording_build(tmp_path, "apr")).argv


def test_the_environment_has_our_libraries_first_the_secrets_and_no_strays(tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "/theirs")
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "7")
    recording = recording_build(tmp_path / "b", "dec", library_dirs=[tmp_path])
    build = Build(path=tmp_path / "b", manifest=recording.manifest.replace(referenced_server=None))
    recording.path.rename(build.bin)
    profile = Profile(model="m.gguf", env={"HF_TOKEN": "hush"}).changed(args="--api-key shh")
    launch = prepare_launch("p", profile, build)
    environment = process_environment(launch)
    assert environment["LD_LIBRARY_PATH"] == f"{build.bin}:{tmp_path}:/theirs"
    assert (environment["HF_TOKEN"], environment["PATH"]) == ("hush", os.environ["PATH"])
    assert "LLAMA_ARG_CTX_SIZE" not in environment
    assert launch.secrets.api_keys == ("shh",)
    assert not any(secret in launch.model_dump_json() for secret in ("hush", "shh"))
