"""Making and removing profiles."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from llamakiln.findings import BadInput, Finding, Fix, Refused, note
from llamakiln.fitting.choosing import Fitting, Kept, given_settings
from llamakiln.fitting.files import files_of
from llamakiln.fitting.workload import machine_alone, machine_for
from llamakiln.launch.ahead import try_reading_ahead
from llamakiln.machine.model import Machine
from llamakiln.models.library import with_projector
from llamakiln.models.model import read_model
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import check_new_name, create_profile, delete_profile, existing_path
from llamakiln.server.history import running_server
from llamakiln.server.launch import free_port_from
from llamakiln.store.adopt import adopt, adoption_message
from llamakiln.store.builds import build_if_any

if TYPE_CHECKING:
    from llamakiln.transfer.importing import Imported


def propose(
    profile: Profile,
    described: Machine | None = None,
    given: Collection[str] = (),
    *,
    alone: bool = False,
) -> tuple[Profile, list[Finding]]:
    """A new profile, fitted to the machine, and what that had to give up. `given` keys stay.

    `alone` fits it to the memory that it will have once our running servers are stopped.
    """
    machine = machine_alone(described)[0] if alone else machine_for(None, described)
    if not machine.from_file and "port" not in given:
        settings = profile.settings
        profile = profile.changed(
            port=free_port_from(settings.host, settings.port) or settings.port
        )
    unread = try_reading_ahead(profile)
    try:
        path = files_of(profile.settings).model
    except BadInput:  # its size is not known, so llama.cpp fits it at launch
        return profile, unread
    model = read_model(path)
    if profile.value("model") and not profile.value("mmproj"):
        projector = with_projector(model).projector
        profile = profile.changed(mmproj=str(projector)) if projector else profile
    if profile.context and model.trained_context and "context" not in given:
        longest = model.trained_context * max(profile.parallel or 1, 1)
        profile = profile.changed(context=min(profile.context, longest))
    keep: set[Kept] = {"context", "cache_type", "ubatch", "threads"}
    keep |= {setting for setting in given_settings(profile) if setting in given}
    if profile.settings.keeps_to_cpu:
        keep |= {"gpu_layers", "gpus"}
    fit = Fitting(profile, machine, build_if_any(profile.build), keep).fit("balanced")
    too_large = [fit.estimate.too_large.as_warning()] if fit.estimate.too_large else []
    return fit.profile, [*too_large, *fit.concessions]


def save_imported(
    name: str, imported: "Imported", *, adopt_binary: bool
) -> tuple[Profile, list[Finding]]:
    """With `adopt_binary`, the program that it ran becomes the profile's build."""
    check_new_name(name)
    profile, findings = imported.profile, list(imported.findings)
    if adopt_binary and not imported.program:
        message = "The binary that it runs is not on this machine, so it cannot be adopted."
        raise BadInput("file-missing", message, "Import it without adopting that.")
    if imported.program and adopt_binary:
        build = adopt(imported.program)
        profile = profile.changed(build=build.name)
        findings.append(note("binary-adopted", adoption_message(build)))
    elif imported.program:
        message = f"It ran {imported.program}. The profile uses the current build instead."
        fix = Fix.by("adopt", "To keep that binary, adopt it, and name it as the profile's build.")
        findings.append(note("binary-not-adopted", message, fix))
    return create_profile(name, profile), findings


def check_removable(name: str) -> None:
    existing_path(name)
    if running_server(name):
        message = f"{name} is running, and its server needs the profile and its key."
        raise Refused("profile-running", message, Fix.by("stop", "Stop it first.", name))


def remove_profile(name: str) -> None:
    check_removable(name)
    delete_profile(name)
