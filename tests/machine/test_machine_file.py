import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.findings import BadInput
from llamakiln.machine.model import read_machine
from support.machines import described_machine, machine_file

FORMATS = Path(__file__).parents[1] / "data" / "formats"
CLEAN = machine_file("two-cards").read_text()
TWO_CARDS = described_machine("two-cards").model_dump()


def read(folder, content):
    path = folder / "two-cards.json"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_machine(path)


def changed(*replacements):
    text = CLEAN
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def test_format_1_reads_whole_and_a_newer_one_is_refused(tmp_path):
    sample = FORMATS / "machine-1.json"
    added_since = {
        "has_git": True,
        "libraries": True,
        "compilers": {"__all__": {"runtime_dir", "has_sysroot"}},
    }
    read_back = read_machine(sample).model_dump(mode="json", exclude=added_since)
    assert read_back == json.loads(sample.read_text())
    with pytest.raises(BadInput, match="in format 2"):
        read(tmp_path, '{"format": 2, "system": "laid out anew"}')


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_it_may_be_saved_on_windows(tmp_path, codec):
    assert read(tmp_path, CLEAN.replace("\n", "\r\n").encode(codec)).model_dump() == TWO_CARDS


@pytest.mark.parametrize(
    "replacements",
    [
        ('"595.84"', "595.84", '"13.2"', "13.2", '"2.39"', "2.39", '"8.6"', "8.6"),
        ('"12.0"', "12", '"8.6"', "86", '"13.2"', "13020"),
        ('"12.0"', '"sm_120"', '"13.3.0"', '"13.3.0-6ubuntu2"'),
        ('"cores": 16', '"cores": "16"', "16311", "16311.0"),
        ('"x86_64"', '"amd64"', '"gcc"', '"GCC"', '"avx2"', '"AVX2"'),
        ('"missing": []', '"missing": null', '"default": false', '"default": null'),
        ('"format": 1', '"problems": null, "owner": {"name": "lab"}, "ccache": true, "name": 7'),
        ('"missing": []', '"layout": "runfile", "targets": 3', '"cores"', '"os": {}, "cores"'),
        ('"index"', '"mig": "Disabled", "serial": 12, "index"'),
    ],
)
def test_other_spellings_and_unknown_keys_change_nothing(tmp_path, replacements):
    assert read(tmp_path, changed(*replacements)).model_dump() == TWO_CARDS


def test_a_number_keeps_its_last_zero(tmp_path):
    assert str(read(tmp_path, changed('"2.39"', "2.40")).system.glibc) == "2.40"


def test_a_problem_needs_no_fix(tmp_path):
    problem = (
        '"problems": [{"cause": "gpu-lost", "severity": "error", "message": "M", "fix": null}]'
    )
    assert read(tmp_path, changed('"format": 1', problem)).problems[0].cause == "gpu-lost"


def test_a_wrong_value_under_a_known_key_is_named(tmp_path):
    with pytest.raises(BadInput) as refusal:
        read(tmp_path, changed('"8.6"', '"Ampere"'))
    assert refusal.value.finding.evidence.startswith("gpus.1.compute_capability: 'Ampere'")


def test_a_driver_that_names_no_cuda_version_is_known_by_its_branch(tmp_path):
    machine = read(tmp_path, changed('"595.84"', '"575.57.08"', '"13.2"', "null"))
    assert str(machine.driver_cuda) == "12.9"
    assert "driver-too-old" in {one.cause for one in plan(machine, Choices()).rejected}


def test_cards_without_a_driver_are_planned_for_and_the_gap_is_said():
    proposed = plan(described_machine("two-cards").replace(driver=None), Choices())
    assert (proposed.ok, proposed.backend) == (True, "cuda")
    assert "driver-unknown" in {one.cause for one in proposed.findings}


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@settings(max_examples=150)
@given(st.data(), st.sampled_from([None, True, -1, 0, 12, 1e9, "", "x", "99.9", [], [[]], {}]))
def test_any_value_anywhere_is_planned_for_or_refused(tmp_path_factory, data, odd):
    document = json.loads((FORMATS / "machine-1.json").read_text())
    holder, key = data.draw(st.sampled_from(list(places_in(document))))
    holder[key] = odd
    try:
        machine = read(tmp_path_factory.getbasetemp(), json.dumps(document))
    except BadInput:
        return
    assert plan(machine, Choices()).headline
