"""Choosing what to verify a build with, and recording a machine's status by hand."""

from functools import partial
from typing import TYPE_CHECKING

from llamakiln.advice.servers import advise_server
from llamakiln.findings import KilnError, Refused
from llamakiln.machine.model import Machine, read_machine
from llamakiln.models.model import read_model
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import list_profiles
from llamakiln.store import results
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import user_path
from llamakiln.verify.verification import Verification, profile_for_model

if TYPE_CHECKING:
    from llamakiln.tui.builds.tab import BuildsTab


def choose_model(tab: "BuildsTab", build: Build) -> None:
    def ask_for_file() -> None:
        tab.ask(
            "The model to try",
            lambda typed: tab.verify(build, None, profile_for_model(user_path(typed))),
            check=lambda typed: read_model(user_path(typed)),
            path=True,
        )

    def offer(profiles: dict[str, Profile]) -> None:
        ways = [
            *((f"The profile {n}", partial(tab.verify, build, n, p)) for n, p in profiles.items()),
            ("A model file…", partial(ask_for_file)),
            ("No model: only the files, the host and the cards", partial(tab.verify, build)),
        ]
        tab.choose(f"Verify {build.name} with", ways, lambda way: way())

    tab.work(lambda: list_profiles()[0], offer)


def advised(result: Verification, build: Build, profile: Profile | None) -> KilnError:
    """A failure with its log and, where a saved profile was tried, the fixes on offer."""
    failure = Refused.of(result.findings, result.log)
    if not result.profile:
        return failure
    return advise_server(result.profile, None, failure, profile=profile, build=build) or failure


def mark(tab: "BuildsTab", build: Build) -> None:
    def record(machine: Machine, status: str, note: str) -> None:
        save = results.plan_for if status == "planned" else results.exclude
        tab.work(lambda: save(build, machine, note), lambda result: tab.changed(result.summary))

    def choose_status(typed: str) -> None:
        machine = _machine_in(typed) or tab.machine
        tab.choose(
            f"{build.name} on {machine.name}",
            [("Planned: meant for it", "planned"), ("Excluded: not for it", "excluded")],
            lambda status: tab.ask("Why? (optional)", lambda note: record(machine, status, note)),
        )

    hint = "A machine file, or nothing for the machine on the Machine tab."
    tab.ask("Mark it for which machine?", choose_status, hint=hint, check=_machine_in, path=True)


def _machine_in(typed: str) -> Machine | None:
    return read_machine(user_path(typed)) if typed else None
