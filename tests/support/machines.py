from pathlib import Path

from llamakiln.machine.model import read_machine

MACHINES = Path(__file__).parents[1] / "data" / "machines"


def machine_file(name):
    return MACHINES / f"{name}.json"


def described_machine(name):
    return read_machine(machine_file(name))
