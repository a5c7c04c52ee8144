import sys

import pytest

from llamakiln.findings.finding import error, errors_in
from llamakiln.machine import order
from llamakiln.machine.gpus import GpuProbe
from support.machines import described_machine

MACHINE = described_machine("two-cards")


def needs_first(gpu):
    def check(machine):
        first = order.cuda_order(machine.gpus, {}).gpus[0]
        return [] if first.uuid == gpu.uuid else [error("split-mismatch", "It is the other card.")]

    return check


@pytest.mark.parametrize("gpu", MACHINE.gpus)
def test_a_guessed_order_never_makes_an_error(gpu):
    assert not errors_in(order.whatever_the_order(MACHINE, needs_first(gpu)))


def test_an_error_in_every_order_stands():
    findings = [error("split-mismatch", "No order helps.")]
    assert order.whatever_the_order(MACHINE, lambda _: findings) == findings


def test_cudas_own_answer_outranks_the_guess_and_is_remembered(tmp_path, monkeypatch):
    guess = order.cuda_order(MACHINE.gpus, {})
    assert guess.guessed
    uuids = [gpu.uuid for gpu in reversed(guess.gpus)]
    asker = tmp_path / "asker"
    asker.write_text(f"#!/bin/sh\necho {' '.join(uuids)}\n")
    asker.chmod(0o755)
    for program in (asker, "/bin/false"):
        monkeypatch.setattr(sys, "executable", str(program))
        gpus = order.as_cuda_sees(GpuProbe(MACHINE.driver, MACHINE.gpus, ()), {}).gpus
        known = order.cuda_order(gpus, {})
        assert ([gpu.uuid for gpu in known.gpus], known.guessed) == (uuids, False)
    assert errors_in(
        order.whatever_the_order(MACHINE.replace(gpus=gpus), needs_first(guess.gpus[0]))
    )
