"""The planner against a brute-force judge that shares none of its code or tables."""

from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.cli.fixes import in_words
from llamakiln.machine.model import Machine

OLD, NEW = {52, 61, 70, 75, 80, 86, 89, 90}, {75, 80, 86, 89, 90, 100, 103, 120, 121}
TOOLKITS = {
    (12, 0, 140): (OLD, 12),
    (12, 4, 131): (OLD, 13),
    (12, 6, 85): (OLD, 13),
    (12, 8, 93): (OLD | {100, 120}, 14),
    (12, 9, 86): (OLD | NEW, 14),
    (13, 0, 88): (NEW, 15),
    (13, 1, 115): (NEW, 15),
    (13, 2, 51): (NEW, 15),
    (13, 2, 86): (NEW, 15),
    (13, 4, 92): (NEW, 16),
}
RELEASES = {version[:2]: facts for version, facts in TOOLKITS.items()}
RELEASES |= {(12, 1): (OLD, 12), (12, 2): (OLD, 12), (12, 3): (OLD, 12), (12, 5): (OLD, 13)}
RELEASES |= {(13, 3): (NEW, 15), (13, 5): (NEW, 16)}
DRIVERS = [(12, 0), (12, 2), (12, 4), (12, 8), (12, 9), (13, 0), (13, 2), (13, 4)]

worlds = st.fixed_dictionaries(
    {
        "cards": st.lists(st.sampled_from(sorted(OLD | NEW)), min_size=1, max_size=3),
        "driver": st.sampled_from(DRIVERS),
        "glibc": st.sampled_from([36, 41, 43]),
        "complete": st.dictionaries(
            st.sampled_from(list(TOOLKITS)), st.integers(0, 5).map(bool), max_size=5
        ),
        "gccs": st.lists(st.integers(11, 16), unique=True, max_size=3),
    }
)


def dotted(parts):
    return ".".join(map(str, parts))


def machine_of(world):
    return Machine(
        system={"arch": "x86_64", "glibc": f"2.{world['glibc']}", "cores": 8, "memory_mib": 32768},
        driver={"version": "1", "cuda": dotted(world["driver"])},
        gpus=[
            {"index": n, "uuid": f"GPU-{n}", "name": "Card", "compute_capability": str(card / 10)}
            for n, card in enumerate(world["cards"])
        ],
        toolkits=[
            {
                "version": dotted(one),
                "nvcc": f"/{dotted(one)}/bin/nvcc",
                "missing": ["cublas"][whole:],
            }
            for one, whole in world["complete"].items()
        ],
        compilers=[
            {
                "family": "gcc",
                "version": f"{n}.1",
                "cc": f"/gcc-{n}",
                "cxx": f"/g++-{n}",
                "default": not place,
            }
            for place, n in enumerate(world["gccs"])
        ],
    )


def serves(built, card):
    """llama.cpp builds 12X for that chip alone."""
    return built == card or (built // 10 == card // 10 != 12 and built < card)


def works(world, toolkit, gcc):
    numbers, ceiling = TOOLKITS[toolkit]
    return (
        world["complete"][toolkit]
        and gcc <= ceiling
        and toolkit[0] <= world["driver"][0]
        and all(any(serves(built, card) for built in numbers) for card in world["cards"])
    )


def needs_patch(world, toolkit):
    return toolkit < {36: (0,), 41: (13, 0), 43: (13, 2)}[world["glibc"]]


def must_not_compress(world, toolkit):
    return toolkit >= (12, 8) and world["driver"] < (12, 4)


def preference(world, toolkit, gcc):
    miscompiles = toolkit == (13, 2, 51) and max(world["cards"]) >= 120
    inexact = not set(world["cards"]) <= TOOLKITS[toolkit][0]
    workarounds = needs_patch(world, toolkit) + must_not_compress(world, toolkit) + inexact
    is_default = gcc == world["gccs"][0]
    return not miscompiles, -workarounds, toolkit[:2] <= world["driver"], toolkit, is_default, gcc


@settings(max_examples=600)
@given(worlds)
def test_it_finds_the_best_working_recipe_and_refuses_when_there_is_none(world):
    answer = plan(machine_of(world), Choices())
    pairs = [(toolkit, gcc) for toolkit in world["complete"] for gcc in world["gccs"]]
    working = [pair for pair in pairs if works(world, *pair)]
    assert (answer.ok, answer.backend) == (bool(working), "cuda")
    if not working:
        assert answer.recipe is None
        assert in_words(answer.findings[0].fix)
        return
    recipe = answer.recipe
    toolkit, gcc = max(working, key=lambda pair: preference(world, *pair))
    assert (recipe.toolkit.version.parts, recipe.host_compiler.version.major) == (toolkit, gcc)
    built = {entry.target.capability.number for entry in recipe.architectures if entry.sass}
    assert built <= TOOLKITS[toolkit][0]
    assert all(any(serves(number, card) for number in built) for card in world["cards"])
    assert bool(recipe.patches) == needs_patch(world, toolkit)
    assert recipe.compress != must_not_compress(world, toolkit)


def with_what_is_fetched(world, download):
    toolkit = download.toolkit and (*download.toolkit.parts, 999)[:3]
    gccs = [*world["gccs"], *filter(None, [download.gcc])]
    return world | {
        "gccs": gccs,
        "complete": world["complete"] | ({toolkit: True} if toolkit else {}),
    }


def release_works(world, release, gcc):
    numbers, ceiling = RELEASES[release]
    return (
        gcc <= ceiling
        and release[0] <= world["driver"][0]
        and all(any(serves(built, card) for built in numbers) for card in world["cards"])
    )


@settings(max_examples=300)
@given(worlds)
def test_every_machine_whose_driver_can_run_its_cards_gets_a_working_plan(world):
    answer = plan(machine_of(world), Choices())
    possible = any(release_works(world, release, 11) for release in RELEASES)
    assert (answer.ok or answer.needs_download) == possible
    if not answer.needs_download:
        assert answer.as_json()["fetch"] is None
        assert "toolkit-miscompiles" not in [one.cause for one in answer.findings]
        return
    assert "with no sudo" in in_words(answer.findings[0].fix) or answer.ok
    for download in answer.downloads[:3]:
        equipped = with_what_is_fetched(world, download)
        after = plan(machine_of(equipped), Choices())
        assert (after.ok, after.needs_download) == (True, False)
        release, gcc = after.recipe.toolkit.version.release, after.recipe.host_compiler.version
        assert release_works(world, release.parts, gcc.major)


@settings(max_examples=300)
@given(worlds)
def test_nothing_is_fetched_that_the_machine_could_do_without(world):
    answer = plan(machine_of(world), Choices())
    if not answer.needs_download:
        return
    first = answer.downloads[0]
    sound = [one for one in world["complete"] if one != (13, 2, 51) or max(world["cards"]) < 120]
    assert bool(first.toolkit) != any(works(world, toolkit, 11) for toolkit in sound)
    if first.toolkit and first.gcc:
        assert not any(release_works(world, one, n) for one in RELEASES for n in world["gccs"])
