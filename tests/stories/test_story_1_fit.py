"""Muse Glimmer 30B and its projector, on an RTX 5060 Ti and an RTX 3060."""

import json

from llamakiln.fitting.memory import estimate_profile
from llamakiln.transfer.importing import import_text
from support.machines import described_machine, machine_file
from support.models import sample_model, write_projector


def files(folder):
    projector = write_projector(folder / "mmproj.gguf", width=6656, mib=1340)
    return sample_model(folder, "muse-glimmer"), projector


def test_the_owners_command_fits_their_two_cards(tmp_path):
    model, projector = files(tmp_path)
    command = f"llama-server -m {model} --mmproj {projector} -ngl 99 -c 32768 -np 2 --jinja"
    outcome = estimate_profile(import_text(command).profile, described_machine("two-cards"), None)
    assert (outcome.fits, outcome.exact, outcome.slots) == (True, True, "2 slots of 16,384")
    for use, really_held in zip(outcome.devices, (11.8e9, 7.8e9), strict=True):
        assert really_held < use.total < 1.25 * really_held


def test_fit_for_me_needs_both_cards_and_gives_up_nothing(kiln, tmp_path):
    model, projector = files(tmp_path)
    flags = ("--mmproj", projector, "--context", "32k", "--parallel", 2, "--json")
    fit = json.loads(kiln("fit", model, "--machine", machine_file("two-cards"), *flags).stdout)
    assert (fit["fits"], fit["gpu_layers"], fit["gave_up"]) == (True, "all", [])
    layers = {use["label"]: use["layers"] for use in fit["devices"]}
    assert layers["GPU 0 (RTX 5060 Ti)"] > layers["GPU 1 (RTX 3060)"] > 0
