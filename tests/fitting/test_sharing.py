"""A group fitted as a whole."""

import pytest

from llamakiln.launch.groups import fit_group
from llamakiln.profiles.groups import Group, LoadedGroup
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, load_profile
from support.cli import ask
from support.machines import described_machine, machine_file
from support.models import sample_model

TWO_CARDS = described_machine("two-cards")
FAST, SLOW = (gpu.uuid for gpu in TWO_CARDS.gpus)
EMBEDS = {"args": "--embeddings"}


def like_cards(count):
    machine = described_machine("two-3090")
    first = machine.gpus[0]
    gpus = [first.replace(index=n, uuid=f"{first.uuid[:-1]}{n}") for n in range(count)]
    return machine.replace(gpus=gpus)


@pytest.fixture
def fitted(tmp_path):
    def fit(machine, *, on_demand=False, prefer=None, **members):
        profiles = {
            name: Profile(model=str(sample_model(tmp_path, model)), parallel=1).changed(**own)
            for name, (model, own) in members.items()
        }
        group = Group.of(members=[*members], on_demand=on_demand)
        return fit_group("desk", LoadedGroup(group=group, profiles=profiles), machine, prefer)

    return fit


def cards_by_member(fit):
    return {
        name: {use.uuid for use in one.estimate.devices if use.total}
        for name, one in fit.members.items()
    }


def test_three_that_would_fit_on_one_card_get_one_each(fitted):
    machine, small = like_cards(3), {"context": 8192}
    on_the_first = small | {"gpus": (machine.gpus[0].uuid,), "pin_gpus": False}
    fit = fitted(
        machine,
        coder=("llama", on_the_first),
        vision=("llama", on_the_first),
        embed=("llama", on_the_first | EMBEDS),
    )
    assert sorted(map(len, cards_by_member(fit).values())) == [1, 1, 1]
    assert len(set().union(*cards_by_member(fit).values())) == 3


def test_the_one_that_generates_gets_the_faster_card_unless_pins_say_otherwise(fitted):
    embed, coder = ("llama", {"context": 2048, **EMBEDS}), {"context": 32768}
    fit = fitted(TWO_CARDS, embed=embed, coder=("llama", coder))
    assert cards_by_member(fit) == {"coder": {FAST}, "embed": {SLOW}}
    fit = fitted(
        TWO_CARDS, embed=embed, coder=("llama", coder | {"gpus": (SLOW,), "pin_gpus": True})
    )
    assert cards_by_member(fit) == {"coder": {SLOW}, "embed": {FAST}}
    assert fit.members["coder"].profile.context == 32768


@pytest.mark.parametrize("machine", ["two-cards", "two-3090", "rtx5090", "gb10"])
def test_what_is_said_to_fit_adds_up(fitted, machine):
    described = described_machine(machine)
    fit = fitted(described, moe=("qwen3moe", {}), coder=("llama", {}), embed=("llama", EMBEDS))
    assert fit.together.fits
    assert fit.members["embed"].estimate.context <= 8192
    for gpu in described.gpus:
        uses = (use for one in fit.members.values() for use in one.estimate.devices)
        taken = sum(use.total for use in uses if use.uuid == gpu.uuid)
        assert taken <= (gpu.free_mib or described.system.memory_mib) * 2**20


def test_an_embedders_context_is_not_grown_at_the_others_cost(fitted):
    embed = ("llama", {"context": 2048, **EMBEDS})
    fit = fitted(TWO_CARDS, prefer="context", moe=("qwen3moe", {}), embed=embed)
    assert fit.members["embed"].profile.context == 2048


def test_on_demand_they_take_turns_only_where_sharing_would_cost(fitted):
    large = {"a": ("qwen3moe", {"context": 32768}), "b": ("qwen35", {"context": 32768})}
    assert fitted(like_cards(2), on_demand=True, **large).together.at_once == 2
    in_turns = fitted(like_cards(1), on_demand=True, **large)
    assert (in_turns.together.fits, in_turns.together.at_once) == (True, 1)
    assert not any(one.estimate.cpu_moe_layers for one in in_turns.members.values())


def test_the_command_saves_only_when_told_and_says_when_nothing_fits(tmp_path):
    for name in "ab":
        create_profile(name, Profile(model=str(sample_model(tmp_path, "llama")), context=32768))
    ask("group", "new", "desk", "a", "b")
    fit = ("fit", "desk", "--machine", machine_file("two-cards"))
    answer = ask(*fit)
    assert answer["fits"]
    assert [(one["profile"], one["fits"]) for one in answer["members"]] == [
        ("a", True),
        ("b", True),
    ]
    assert not load_profile("a").gpus
    ask(*fit, "--save")
    assert {load_profile(name).gpus for name in "ab"} == {(FAST,), (SLOW,)}

    ask("profile", "set", "a", f"context={1 << 23}")
    refusal = ask(*fit, status=1)
    assert not refusal["fits"]
    assert "--prefer balanced" in refusal["findings"][0]["fix"]
