"""Making and removing profiles."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from llamakiln.findings import BadInput, Finding, Fix, Refused, note
from llamakiln.fitting.choosing import Fitting, Kept, given_settings
from llamakiln.fitting.workload import machine_for
from llamakiln.llamacpp import options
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
    profile: Profile, described: Machine | None = None, given: Collection[str] = ()
) -> tuple[Profile, list[Finding]]:
    """A new profile, fitted to the machine, and what that had to give up. `given` keys stay."""
    machine = machine_for(None, described)
    if not machine.from_file and "port" not in given:
        settings = profile.settings
        profile = profile.changed(
            port=free_port_from(settings.host, settings.port) or settings.port
        )
    path = profile.settings.file(options.MODEL)
    if not path:  # a repository's size is not known yet, so llama.cpp fits it at launch
        return profile, []
    model = with_projector(read_model(path))
    if model.projector and not profile.value("mmproj"):
        profile = profile.changed(mmproj=str(model.projector))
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
