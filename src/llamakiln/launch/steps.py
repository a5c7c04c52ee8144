"""The steps from a driver to tokens, and how far this machine has come."""

from typing import Literal, NamedTuple

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import Plan, plan
from llamakiln.builder.remembering import last_choices
from llamakiln.findings import KilnError
from llamakiln.machine.model import Machine
from llamakiln.profiles.saved import profile_names
from llamakiln.server.servers import list_servers
from llamakiln.store.builds import current_name

StepName = Literal["toolchain", "build", "model", "launch"]


class Standing(NamedTuple):
    plan: Plan
    """For the recipe that was last edited, or else the proposed one."""
    build: str | None
    profiles: list[str]
    running: list[str]

    @property
    def done(self) -> dict[StepName, bool]:
        """An adopted build needs no toolchain."""
        return {
            "toolchain": self.plan.ok or bool(self.build),
            "build": bool(self.build),
            "model": bool(self.profiles),
            "launch": bool(self.running),
        }

    @property
    def next_step(self) -> StepName | None:
        return next((step for step, is_done in self.done.items() if not is_done), None)


def standing_of(machine: Machine) -> Standing:
    if machine.from_file:
        return Standing(plan(machine, Choices()), None, [], [])
    try:
        proposed = plan(machine, last_choices())
    except KilnError:  # it names a compiler that has gone
        proposed = plan(machine, Choices())
    running = [server.profile for server in list_servers()]
    return Standing(proposed, current_name(), profile_names(), running)
