import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln import paths
from llamakiln.findings import Refused
from llamakiln.llamacpp.help import Flags, parse_help
from llamakiln.store.abilities import flags_of
from llamakiln.toolbox.documents import read_document
from support.launches import GENERATIONS, HELP, flags, recording_build


@pytest.mark.parametrize("generation", GENERATIONS)
def test_every_option_of_a_real_help_is_read(generation):
    lines = (HELP / f"{generation}.txt").read_text().splitlines()
    heads = [line for line in lines if line.startswith("-") and not line.startswith("-----")]
    assert len(flags(generation).flags) == len(heads)
    assert max(flag.arity for flag in flags(generation).flags) == 2


@pytest.mark.parametrize(
    ("name", "arities"),
    [("-fa", (0, 1, 1)), ("-ot", (1, 1, 1)), ("--lora-scaled", (2, 1, 1)), ("--jinja", (0, 0, 0))],
)
def test_how_many_values_a_flag_takes(name, arities):
    assert tuple(flags(generation).get(name).arity for generation in GENERATIONS) == arities


def test_a_removed_flag_is_listed_but_not_accepted():
    assert flags("dec").get("--draft-max").removed
    assert not flags("dec").accepts("--draft-max")
    assert flags("apr").accepts("--draft-max")


def test_choices_come_from_hints_and_descriptions():
    assert flags("aug").get("-sm").choices == ("none", "layer", "row")
    assert "f8_e4m3" in flags("dec").get("-ctk").choices
    assert "f8_e4m3" not in flags("apr").get("-ctk").choices


def test_a_build_is_asked_once_until_its_server_changes(tmp_path):
    build = recording_build(tmp_path, "aug")
    asked = tmp_path / "asked"
    build.server.write_text(f'#!/bin/sh\necho >> "{asked}"; cat "{HELP}/aug.txt"\n')
    assert flags_of(build).flags == flags_of(build).flags == flags("aug").flags
    assert asked.read_text() == "\n"
    build.server.write_text(f'#!/bin/sh\ncat "{HELP}/dec.txt"\n')
    assert flags_of(build).accepts("--load-mode")


def test_a_build_that_cannot_start_says_why(tmp_path):
    build = recording_build(tmp_path, "aug")
    complaint = "error while loading shared libraries: libcudart.so.13"
    build.server.write_text(f"#!/bin/sh\necho '{complaint}' >&2; exit 127\n")
    with pytest.raises(Refused) as raised:
        flags_of(build)
    assert (raised.value.finding.cause, raised.value.finding.evidence) == (
        "library-missing",
        complaint,
    )


def test_the_first_format_still_opens():
    stored = read_document(HELP.parent / "formats/flags-1.json", Flags, "list of flags")
    assert stored.get("--ctx-size").arity == 1


_LINES = (HELP / "dec.txt").read_text().splitlines()


@given(st.lists(st.tuples(st.sampled_from(_LINES), st.integers(0, 60), st.text(max_size=8))))
def test_damaged_help_never_breaks_the_parser(lines):
    parsed = parse_help("\n".join(line[:cut] + noise for line, cut, noise in lines))
    for flag in parsed.flags:
        assert all(name.startswith("-") for name in flag.names)
        assert flag.arity >= 0
        assert all(flag.choices)


def test_a_build_is_asked_with_the_profiles_libraries_and_no_stray_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "lots")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/from/the/shell")
    build = recording_build(tmp_path, "aug")
    assert "LLAMA_ARG_CTX_SIZE" not in build.environment()
    assert build.environment()["LD_LIBRARY_PATH"].endswith("/from/the/shell")
    own = build.environment({"LD_LIBRARY_PATH": "/from/the/profile"})
    assert own["LD_LIBRARY_PATH"] == build.library_path("/from/the/profile")


@pytest.mark.parametrize(("text", "replaced"), [("{not json", True), ('{"format": 2}', False)])
def test_a_damaged_list_is_replaced_and_a_newer_one_left_alone(tmp_path, text, replaced):
    build = recording_build(tmp_path, "aug")
    flags_of(build)
    (cache,) = (paths.cache_dir() / "flags").iterdir()
    cache.write_text(text)
    assert flags_of(build).accepts("--model")
    assert (cache.read_text() != text) == replaced
