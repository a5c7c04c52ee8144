"""One profile on upstream and on ik_llama.cpp, against what the real fork answered."""

import shlex
from pathlib import Path

import pytest

from llamakiln.cli.fixes import in_words
from llamakiln.findings import errors_in
from llamakiln.llamacpp import options
from llamakiln.llamacpp.help import parse_help
from llamakiln.llamacpp.settings import Settings, as_written
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import starters
from llamakiln.server.preparing import arguments_for, prepare_launch
from llamakiln.store.abilities import flags_of
from llamakiln.transfer.importing import import_file
from support.ik import recorded, stored_ik
from support.launches import GENERATIONS, HELP, flags, recording_build
from support.models import sample_model, write_model

SAME = ...
NGRAM = "--spec-type ngram-mod"


@pytest.fixture
def ik():
    return stored_ik()


def on(build, typed):
    arguments, findings = arguments_for(Settings.of(shlex.split(typed)), build)
    return " ".join(as_written(arguments)), findings


def test_its_help_is_read_whole_and_upstreams_is_not_taken_for_one_like_it():
    read = flags("ik")
    assert read.by_hand
    assert not any(flags(generation).by_hand for generation in GENERATIONS)
    lines = (HELP / "ik.txt").read_text().splitlines()
    assert len(read.flags) == sum(line[:12].strip().startswith("-") for line in lines) > 250
    assert read.get("-m").hint == "FNAME"  # another program's -m follows, with none
    assert read.get("-fa").choices == ("auto", "on", "off", "0", "1")
    assert read.get("-ctx-ckpt").names == ("-ctx-ckpt", "--ctx-checkpoints")
    assert read.accepts("--embeddings")
    assert not parse_help("Usage: other-program\n\n  Does something else.\n").flags


@pytest.mark.parametrize(
    ("flag", "arity"),
    [("-mla", 1), ("-rtr", 0), ("-ngl", 1), ("--alias", 1), ("-a", 1), ("--fit", 0), ("-ser", 1)],
)
def test_the_program_is_asked_once_about_what_its_help_leaves_out(ik, flag, arity, monkeypatch):
    assert flags_of(ik, [flag]).get(flag).arity == arity
    monkeypatch.setattr("llamakiln.store.abilities.run", None)
    assert flags_of(ik, [flag]).get(flag).arity == arity


def test_no_flag_of_the_fork_means_something_else_upstream():
    own = {name for row in options.OPTIONS if row.fork for name in (*row.on_flags, *row.off_flags)}
    assert len(own) > 50
    assert not any(own & flags(generation).by_name.keys() for generation in GENERATIONS)


@pytest.mark.parametrize(
    ("typed", "on_ik", "on_upstream"),
    [
        ("-ngl all", "-ngl 999", SAME),
        ("--n-gpu-layers 20 --alias a --n-predict 9", SAME, SAME),
        ("-mla 3 -amb 512 -rtr -c 512", SAME, "-c 512"),
        ("-fmoe -no-ooae", "-no-ooae", ""),
        ("--cache-reuse 256 --prio 2 --no-op-offload", "", SAME),
        ("-lv 4", "--verbosity 4", SAME),
        ("-gap f32 -crs 0.5 -fidx", SAME, ""),
        ("-fa", "-fa on", "-fa on"),
        ("-fa true", "-fa on", SAME),
        ("-no-fa", SAME, "-fa off"),
        ("-sm graph", SAME, "-sm tensor"),
        ("-sm tensor", "-sm graph", SAME),
        ("-ctk q6_0 -ctv q8_0", SAME, "-ctk q8_0 -ctv q8_0"),
        ("-ctk q8_kv", "-ctk q8_KV", "-ctk q8_0"),
        ("--no-webui", "--webui none", SAME),
        ("--webui none", SAME, "--no-webui"),
        ("--webui llamacpp", SAME, ""),
        ("--webui", "", SAME),
        ("--context-shift", "--context-shift on", SAME),
        ("--context-shift off", SAME, "--no-context-shift"),
        ("--fit on --fit-target 512", "--fit --fit-margin 512", SAME),
        ("--fit on -cmoe", "-cmoe", SAME),
        ("--fit off", "", SAME),
        ("--fit", SAME, "--fit on"),
        ("--swa-full --slots", "", SAME),
        ("--load-mode none", "--no-mmap", SAME),
        ("--lora-scaled a:0.5", "--lora-scaled a 0.5", SAME),
        ("--spec-type draft-mtp --spec-draft-n-max 2", "--spec-type mtp:n_max=2", SAME),
        (
            "--spec-type mtp:n_max=1,p_min=0.0",
            SAME,
            "--spec-type draft-mtp --spec-draft-n-max 1 --draft-p-min 0.0",
        ),
        (
            "--spec-type draft-mtp,ngram-mod --spec-ngram-mod-n-match 8 --spec-draft-n-max 2",
            f"{NGRAM}:ngram_size_n=8 --spec-type mtp:n_max=2",
            SAME,
        ),
        (f"{NGRAM}:n_max=64", SAME, f"{NGRAM} --spec-ngram-mod-n-max 64"),
    ],
)
def test_one_command_in_the_words_of_each(ik, tmp_path, typed, on_ik, on_upstream):
    for build, expected in ((ik, on_ik), (recording_build(tmp_path, "dec"), on_upstream)):
        said, findings = on(build, typed)
        assert said == (typed if expected is SAME else expected)
        assert errors_in(findings) == []
        assert bool(findings) == (said != typed)


def test_a_larger_cache_than_was_asked_for_is_a_warning(tmp_path):
    [finding] = on(recording_build(tmp_path, "apr"), "-ctk q6_0")[1]
    assert (finding.severity, "larger" in finding.message) == ("warning", True)


def test_variables_reach_it_as_flags_since_it_reads_few_and_those_otherwise(ik, tmp_path):
    env = {"FLASH_ATTN": "on", "N_GPU_LAYERS": "all", "CACHE_TYPE_K": "q6_0", "EMBEDDINGS": "1"}
    profile = Profile(model="m.gguf", env={f"LLAMA_ARG_{k}": v for k, v in env.items()})
    launch = prepare_launch("p", profile, ik)
    assert "-ngl 999 -fa on -ctk q6_0 --embedding -m" in " ".join(launch.argv)
    assert not any(name.startswith("LLAMA_ARG_") for name in launch.env)
    upstream = prepare_launch("p", profile, recording_build(tmp_path, "dec"))
    assert upstream.argv[:3] == ("-ctk", "q8_0", "-m")
    assert upstream.env["LLAMA_ARG_FLASH_ATTN"] == "on"


def test_a_kind_of_draft_that_upstream_lacks_is_caught(tmp_path):
    [finding] = errors_in(on(recording_build(tmp_path, "dec"), "--spec-type suffix:n_max=16")[1])
    assert "does not accept --spec-type suffix" in finding.message


def test_a_draft_is_given_its_kind_and_its_settings(ik, tmp_path):
    draft = f"-md {write_model(tmp_path / 'draft.gguf')}"
    assert on(ik, draft)[0] == f"{draft} --spec-type draft"
    assert on(ik, f"{draft} --draft-max 8")[0] == f"{draft} --spec-type draft:n_max=8"


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("--no-such-flag", "has no flag --no-such-flag"),
        ("-mla", "-mla takes 1 value"),
        ("-rtr 1", "-rtr takes no value"),
        ("-mtp", "no longer accepts -mtp. Use --spec-type mtp:n_max=1"),
        ("--sleep-idle-seconds 5", "has no flag --sleep-idle-seconds. Remove it"),
    ],
)
def test_what_it_would_reject_is_caught(ik, typed, told):
    [finding] = errors_in(on(ik, typed)[1])
    assert told in f"{finding.message} {in_words(finding.fix)}"


def test_a_flag_of_its_own_that_changes_answers_is_not_dropped_upstream(tmp_path):
    [finding] = on(recording_build(tmp_path, "dec"), "-ser 7,1")[1]
    assert finding.severity == "error"
    assert "build --source https://github.com/ikawrakow/ik_llama.cpp" in in_words(finding.fix)


def test_every_starter_and_a_command_written_for_it_can_be_launched(ik, tmp_path):
    command = import_file(Path(__file__).parents[1] / "data/commands/01.sh").profile
    for profile in (command, *(one.profile.replace(model="m.gguf") for one in starters())):
        for build in (ik, recording_build(tmp_path, "dec")):
            assert errors_in(prepare_launch("p", profile, build).findings) == []


def test_its_trace_log_is_kept_out_of_the_working_folder_unless_one_is_asked_for(ik, tmp_path):
    plain, asking = Profile(model="m.gguf"), Profile(model="m.gguf", args="--log-file x")
    builds = ((plain, ik), (asking, ik), (plain, recording_build(tmp_path, "dec")))
    said = ["--log-disable" in prepare_launch("p", *pair).argv for pair in builds]
    assert said == [True, False, False]


@pytest.mark.parametrize(("name", "typed", "shares", "placed"), recorded("splits"))
def test_a_split_in_layers_puts_those_layers_there(ik, tmp_path, name, typed, shares, placed):
    """`placed` is what it did with these shares."""
    said = on(ik, f"-m {sample_model(tmp_path, name)} {typed}")[0].split()
    assert ",".join(map(str, placed)) == typed.split()[1]
    assert said[said.index("-ts") + 1] == shares
    assert "--n-cpu-moe" not in said
    assert ("--n-cpu-moe" in typed) == any(r"^blk\.(0|1|2|3|4|5|6|7|8|9)\." in one for one in said)


@pytest.mark.parametrize("typed", ["-ts 1,1", "-ts 3,2 -sm graph", ""])
def test_any_other_split_is_the_forks_own_business(ik, tmp_path, typed):
    typed = f"-m {write_model(tmp_path / 'm.gguf', experts=4)} --n-cpu-moe 2 {typed}".strip()
    assert on(ik, typed) == (typed, [])
