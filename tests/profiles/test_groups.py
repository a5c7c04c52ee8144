from pathlib import Path

import pytest

from llamakiln.findings import BadInput
from llamakiln.profiles import groups
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, group_path
from support.cli import ask, call

SAMPLE = (Path(__file__).parents[1] / "data/formats/group-1.toml").read_text()


@pytest.fixture(autouse=True)
def members():
    for name in ("coder", "embed", "vision"):
        create_profile(name, Profile(model=f"/{name}.gguf"))


def written(text):
    group_path("desk").parent.mkdir(exist_ok=True)
    group_path("desk").write_bytes(text if isinstance(text, bytes) else text.encode())


def test_the_first_format_opens():
    written(SAMPLE)
    assert dict(groups.read_group("desk")) == {
        "format": 1,
        "members": ("coder", "embed"),
        "host": "0.0.0.0",
        "port": 8090,
        "on_demand": True,
        "api_key_file": "~/keys.txt",
        "restart": True,
    }


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("on_demand", "on-demand").replace("8090", '"8090"'),
        SAMPLE.replace('["coder", "embed"]', '"coder, embed, coder"'),
    ],
    ids=["windows", "utf-16", "dashes", "a text"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(text):
    written(SAMPLE)
    clean = groups.read_group("desk")
    written(text)
    assert groups.read_group("desk") == clean


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('models = ["coder"]', "Did you mean members?"),
        ('members = ["coder"]\nport = 70000', "line 2"),
        ('members = ["coder"]\ncontext = 4096', "set in its members' profiles"),
        ("members = []", "at least one profile"),
        ('members = ["../coder"]', "cannot be the name"),
        ('members = ["coder"]\nformat = 2', "Upgrade llamakiln"),
        ('members = ["coder", "gone"]', "names gone"),
    ],
)
def test_a_fault_is_named(text, words):
    written(text)
    with pytest.raises(BadInput) as failure:
        groups.load_group("desk")
    assert words in f"{failure.value.finding.message} {failure.value.finding.fix}"


def test_a_save_touches_only_what_was_edited():
    written(SAMPLE)
    call("group", "set", "desk", "members=coder,vision", "restart=")
    expected = SAMPLE.replace("embed", "vision").replace("restart = true\n", "")
    assert groups.group_text("desk") == expected


def test_a_text_saved_late_keeps_what_the_file_has_gained():
    written(SAMPLE)
    groups.edit_group("desk", {"port": 8091})
    groups.save_group_text("desk", SAMPLE.replace("embed", "vision"), opened=SAMPLE)
    assert groups.group_text("desk") == SAMPLE.replace("embed", "vision").replace("8090", "8091")


def test_the_commands_make_show_list_and_remove():
    ask("group", "new", "desk", "coder", "embed", "--port", 8090, "--on-demand")
    shown = ask("group", "show", "desk")
    assert (shown["members"], shown["port"], shown["on_demand"]) == (["coder", "embed"], 8090, True)
    assert [one["name"] for one in ask("group", "list")] == ["desk"]
    for words, status in (
        ("group new coder embed", 1),
        ("profile new desk --model /x.gguf", 1),
        ("group new other coder absent", 2),
        ("group new other desk", 2),
        ("group remove coder --yes", 2),
        ("profile remove coder --yes", 1),
    ):
        call(*words.split(), status=status)
    ask("group", "remove", "desk")
    assert (ask("group", "list"), len(ask("profile", "list"))) == ([], 3)
