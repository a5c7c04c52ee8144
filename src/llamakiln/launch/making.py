"""Making profiles."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from llamakiln.findings import BadInput, Finding, Fix, note
from llamakiln.fitting.choosing import Fitting, Kept, given_settings
from llamakiln.fitting.holders import machine_to_fit, other_programs
from llamakiln.fitting.together import said_of
from llamakiln.launch.ahead import try_reading_ahead
from llamakiln.llamacpp.files import files_of
from llamakiln.llamacpp.presets import behind_a_router
from llamakiln.machine.model import Machine
from llamakiln.models.library import with_projector
from llamakiln.models.model import read_model
from llamakiln.profiles.groups import create_group, set_group_keys
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import check_new_name, create_profile, free_name, list_profiles
from llamakiln.server.router import aliases_in
from llamakiln.server.servers import port_for
from llamakiln.store.adopt import adopt, adoption_message
from llamakiln.store.builds import build_if_any
from llamakiln.store.choosing import fork_build_for, why_unloadable
from llamakiln.toolbox.files import checked_name

if TYPE_CHECKING:
    from llamakiln.transfer.importing import Imported, ImportedGroup


def propose(
    profile: Profile,
    described: Machine | None = None,
    given: Collection[str] = (),
    *,
    beside: bool = False,
) -> tuple[Profile, list[Finding]]:
    """A new profile, fitted to the machine, and what that had to give up. `given` keys stay.

    Our running servers' memory and ports are its to take, unless it is to run `beside` them.
    """
    machine, remarks = machine_to_fit(None, described, beside=beside)
    if not machine.from_file and "port" not in given:
        profile = profile.changed(port=port_for(profile.settings, beside=beside))
    unread = try_reading_ahead(profile)
    try:
        path = files_of(profile.settings).model
    except BadInput:  # its size is not known, so llama.cpp fits it at launch
        return profile, unread
    model = read_model(path)
    build = build_if_any(profile.build)
    other = None if "build" in given else fork_build_for(model, build)
    if other and other != build:
        profile, build = profile.changed(build=other.name), other
        message = f"This quant needs a fork, so the profile is on build {other.name}."
        remarks.append(note("fork-chosen", message))
    elif build and model.fork and (why := why_unloadable(model, build)):
        remarks.append(why.as_warning())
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
    fit = Fitting(profile, machine, build, keep).fit("balanced")
    too_large = [fit.estimate.too_large.as_warning()] if fit.estimate.too_large else []
    if too_large or fit.gave_up:
        remarks += other_programs(machine, [use.uuid for use in fit.estimate.devices])
    return fit.profile, [*too_large, *fit.concessions, *remarks]


def save_imported(
    name: str, imported: "Imported", *, adopt_binary: bool
) -> tuple[Profile, list[Finding]]:
    """With `adopt_binary`, the program that it ran becomes the profile's build."""
    check_new_name(name)
    profile, findings = imported.profile, list(imported.findings)
    if adopt_binary and not (imported.program or imported.adopted_program):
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


def save_imported_group(
    name: str, imported: "ImportedGroup", *, adopt_binary: bool
) -> list[Finding]:
    """Each model becomes a profile, unless one of that name says the same already."""
    check_new_name(checked_name(name, "group"))
    findings, members, saved = list(imported.findings), [], list_profiles()[0]
    builds: dict[Path, str] = {}
    for model, one in imported.models.items():
        findings += (said_of(model, finding) for finding in one.findings)
        if model in saved and _essence(saved[model]) == _essence(one.profile):
            members.append(model)
            continue
        member, profile = free_name(f"{model}-model" if model == name else model), one.profile
        if member != model:  # its clients go on asking for it by the name that they know
            profile = profile.changed(alias=",".join([model, *aliases_in(profile.settings)]))
            findings.append(note("import-assumed", f"{model} became the profile {member}."))
        if one.program and (build := builds.get(one.program)):
            one, profile = one.replace(program=None), profile.changed(build=build)
        adopting = adopt_binary and bool(one.program)
        one = one.replace(profile=profile, findings=())
        profile, remarks = save_imported(member, one, adopt_binary=adopting)
        builds |= {one.program: profile.build} if one.program else {}
        findings += remarks
        members.append(member)
    create_group(name, imported.group.changed(members=members))
    if imported.api_keys:
        set_group_keys(name, imported.api_keys)
    return findings


def _essence(profile: Profile) -> object:
    arguments = behind_a_router(profile.settings.arguments, profile.settings.cwd)
    return {(one.option or one.flag, one.text) for one in arguments}, profile.settings.env
