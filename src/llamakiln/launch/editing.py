"""Making, changing, importing and removing profiles."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from llamakiln.findings import BadInput, Finding, Fix, KilnError, Refused, note
from llamakiln.fitting.fit import Kept, fit_profile, given_settings
from llamakiln.fitting.workload import machine_for
from llamakiln.launch.checks import check_exposure, check_overridden
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import arguments_in
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.models.library import downloaded, is_repository, with_projector
from llamakiln.models.model import Model, read_model
from llamakiln.profiles.file import normal_key
from llamakiln.profiles.profile import DEFAULTS, KEYS, TOP_KEYS, Profile, nearest_key
from llamakiln.profiles.saved import (
    check_new_name,
    create_profile,
    delete_profile,
    existing_path,
    load_profile,
    profile_names,
)
from llamakiln.server.launch import free_port_from
from llamakiln.server.servers import running_server
from llamakiln.store.adopt import adopt, adoption_message
from llamakiln.store.builds import CURRENT, build_if_any, get_build
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import listed
from llamakiln.transfer.importing import Imported

if TYPE_CHECKING:
    from llamakiln.transfer.importing import Imported

_PATH_KEYS = (
    *(key for key, option in options.BY_KEY.items() if option.is_path),
    "secret_env_file",
    "cwd",
)

PROPOSED = Profile(parallel=1, args=(options.JINJA.flag,))
_AMPLE_CONTEXT = 32_768
"""Enough for most work, without taking every card for a model that needs one."""


def assignments_in(typed: Sequence[str]) -> dict[str, str]:
    for number, text in enumerate(typed, 1):
        if "=" not in text:  # not quoted back, since it may be a secret
            message = f"Setting {number} is not of the form KEY=VALUE."
            raise BadInput("profile-invalid", message, "For example: context=32k")
    return {key: value for key, _, value in (text.partition("=") for text in typed)}


def edits_from(typed: Mapping[str, str]) -> dict[str, Any]:
    """Typed values, made to mean the same from any folder. An empty one is the default."""
    edits: dict[str, Any] = {}
    for written, value in typed.items():
        key = normal_key(written)
        if key.startswith("env."):
            edits[f"env.{written[4:]}"] = value or None
        elif key not in KEYS:
            raise BadInput("profile-invalid", f"A profile has no key {key!r}.", nearest_key(key))
        elif not value:
            edits[key] = DEFAULTS[key]
        elif key == "model" and is_repository(value) and not os.path.exists(value):  # noqa: PTH110
            edits["hf"] = value
        elif key in _PATH_KEYS:
            edits[key] = str(user_path(value))
        elif key == "gpus":
            edits[key] = _uuids(value)
        else:
            edits[key] = value
    if edits.get("model") or edits.get("hf"):
        return {"model": None, "hf": None} | edits
    return edits


def with_arguments(profile: Profile, words: Sequence[str]) -> Profile:
    """Flags for llama-server, which win over what the profile had."""
    given = Profile().changed(args=tuple(words))
    replaced = {one.option.key for one in arguments_in(words) if one.option and one.option.key}
    profile = profile.changed(**{key: DEFAULTS[key] for key in replaced})
    profile = profile.replace(args=(*profile.args, *given.args))
    if any(not word.startswith("/") and os.path.isfile(word) for word in words):  # noqa: PTH113
        profile = profile.replace(cwd=str(user_path(".")))
    return profile.with_keys(key for key in TOP_KEYS if key in replaced)


def profile_or_model(typed: str) -> tuple[str | None, Profile]:
    """A saved profile with its name, or else a bare model. A file of that name wins."""
    path = user_path(typed)
    if not path.is_file() and typed in profile_names():
        return typed, load_profile(typed)
    model = path if path.exists() else downloaded(typed) or path
    return None, Profile().changed(model=str(model))


def readable_model(typed: str | None) -> str | None:
    """The full path of a projector or a draft, which is refused here if it cannot be read."""
    return str(read_model(user_path(typed)).path) if typed else None


def _uuids(typed: str) -> list[str]:
    """Numbers are nvidia-smi's, and are looked up once, here."""
    entries = re.split(r"[,\s]+", typed.strip())
    if not any(entry.isdecimal() for entry in entries):
        return entries
    cards = {str(gpu.index): gpu.uuid for gpu in reversed(detect_gpus().gpus)}
    if absent := [entry for entry in entries if entry.isdecimal() and entry not in cards]:
        message = f"This machine has no GPU {listed(absent, 'or')}."
        raise BadInput("no-gpu-visible", message, Fix.by("detect", "See its cards."))
    return [cards.get(entry, entry) for entry in entries]


def first_look(name: str, profile: Profile) -> list[Finding]:
    """Warnings about a profile just saved. Its model or its build may be yet to come."""
    findings = []
    for option in (options.MODEL, options.PROJECTOR, options.DRAFT_MODEL):
        try:
            if path := profile.settings.file(option):
                read_model(path)
        except KilnError as failure:
            findings.append(failure.finding.as_warning())
    try:
        if profile.build != CURRENT:
            get_build(profile.build)
    except KilnError as failure:
        findings.append(failure.finding.as_warning())
    return [*findings, *check_exposure(name, profile), *check_overridden(profile)]


def model_edits(model: Model | str) -> dict[str, Any]:
    """`model` is one on this machine, which brings its projector, or a Hugging Face repository."""
    if isinstance(model, str):
        return {"model": None, "hf": model, "mmproj": None}
    projector = str(model.projector) if model.projector else None
    return {"model": str(model.path), "hf": None, "mmproj": projector}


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
    keep: set[Kept] = {"context", "cache_type"}
    keep |= {setting for setting in given_settings(profile) if setting in given}
    if profile.settings.keeps_to_cpu:
        keep |= {"gpu_layers", "gpus"}
    fitted = fit_profile(profile, machine, build_if_any(profile.build), keep, _AMPLE_CONTEXT)
    return fitted.profile, fitted.concessions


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
