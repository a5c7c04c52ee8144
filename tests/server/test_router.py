"""What a group's router is told about cards, which no router here can be shown."""

import configparser

import pytest

from llamakiln.profiles.groups import Group, LoadedGroup
from llamakiln.profiles.profile import Profile
from llamakiln.server.router import routing_of
from support.machines import described_machine

FAST, SLOW = (gpu.uuid for gpu in described_machine("two-cards").gpus)


@pytest.fixture(autouse=True)
def _cards(nvml):
    nvml("two-cards")


def routed(**members):
    profiles = {name: Profile(model="/m.gguf").changed(**own) for name, own in members.items()}
    routing = routing_of(
        "desk", LoadedGroup(group=Group.of(members=[*members]), profiles=profiles), None
    )
    sections = configparser.ConfigParser()
    sections.read_string(routing.preset)
    return routing, sections


def cards_of(routing, section, key="device"):
    in_view = routing.env["CUDA_VISIBLE_DEVICES"].split(",")
    return [in_view[int(one.removeprefix("CUDA"))] for one in section[key].split(",")]


def test_each_member_gets_its_own_cards_in_its_own_order():
    routing, sections = routed(
        a={"gpus": (FAST,)},
        b={"gpus": (SLOW,), "draft_model": "/d.gguf", "port": 9000},
        c={"gpus": (SLOW, FAST), "tensor_split": (3, 1), "args": "-ot ffn_up=CUDA0"},
    )
    assert [cards_of(routing, sections[name]) for name in "abc"] == [[FAST], [SLOW], [SLOW, FAST]]
    (draft_key,) = (key for key in sections["b"] if "draft" in key and "device" in key)
    assert cards_of(routing, sections["b"], draft_key) == [SLOW]
    assert (sections["c"]["tensor-split"], sections["c"]["ot"]) == ("3,1", "ffn_up=CUDA1")
    assert "port" not in sections["b"]
    assert not routing.findings


def test_members_on_the_same_cards_name_no_device():
    routing, sections = routed(a={"gpus": (SLOW,)}, b={"gpus": (SLOW,)})
    assert routing.env == {"CUDA_VISIBLE_DEVICES": SLOW}
    assert "device" not in sections["a"]


def test_a_projectors_card_comes_first():
    routing, _ = routed(a={"gpus": (FAST,)}, b={"gpus": (SLOW,), "mmproj": "/p.gguf"})
    assert routing.env["CUDA_VISIBLE_DEVICES"] == f"{SLOW},{FAST}"


def test_what_members_must_share_is_said():
    routing, sections = routed(
        a={"env": {"GGML_CUDA_PDL": "0", "LLAMA_ARG_CTX_SIZE": "512"}, "alias": "gpt,mine"},
        b={"alias": "gpt"},
    )
    said = " ".join(finding.message for finding in routing.findings)
    assert "GGML_CUDA_PDL is also set for b" in said
    assert "does not answer to gpt" in said
    assert (sections["a"]["alias"], sections["a"]["ctx-size"]) == ("mine", "512")
    assert routing.env == {"GGML_CUDA_PDL": "0"}
