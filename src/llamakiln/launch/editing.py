"""Settings typed at a command line, made into a profile that means the same from any folder."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llamakiln.findings import BadInput, Finding, KilnError
from llamakiln.fitting.fit import fit_profile
from llamakiln.launch.checks import check_exposure, check_overridden
from llamakiln.launch.fit import build_for
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.models.library import downloaded, is_repository
from llamakiln.models.model import Model, read_model
from llamakiln.profiles.file import normal_key
from llamakiln.profiles.profile import MAIN_KEYS, Profile, effective, keeps_to_cpu, lifted
from llamakiln.profiles.saved import load_profile, profile_names
from llamakiln.server.launch import free_port_from
from llamakiln.store.builds import CURRENT, get_build
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import listed

_PATH_KEYS = ("model", "mmproj", "draft_model", "api_key_file", "secret_env_file", "cwd")

PROPOSED = Profile(parallel=1, args=("--jinja",))
_AMPLE_CONTEXT = 32_768
"""Enough for most work, without taking every card for a model that needs one."""


def assignments_in(typed: Sequence[str]) -> dict[str, str]:
    for number, text in enumerate(typed, 1):
        if "=" not in text:  # not quoted back, since it may be a secret
            message = f"Setting {number} is not of the form KEY=VALUE."
            raise BadInput("profile-invalid", message, "For example: context=32k")
    return {key: value for key, _, value in (text.partition("=") for text in typed)}


def with_settings(profile: Profile, typed: Mapping[str, str]) -> Profile:
    """An empty value goes back to the default. env.NAME is a variable."""
    changes: dict[str, Any] = {}
    env = dict(profile.env)
    for written, value in typed.items():
        key = normal_key(written)
        if key.startswith("env."):
            env.pop(written[4:], None)
            env |= {written[4:]: value} if value else {}
        elif not value and key in Profile.model_fields:
            changes[key] = Profile.model_fields[key].default
        elif key == "model" and is_repository(value) and not os.path.exists(value):  # noqa: PTH110
            changes["hf"] = value
        elif key in _PATH_KEYS:
            changes[key] = str(user_path(value))
        else:
            changes[key] = _uuids(value) if key == "gpus" else value
    if changes.get("model") or changes.get("hf"):
        changes = {"model": None, "hf": None} | changes
    return lifted(profile.changed(env=env), changes.keys()).changed(**changes)


def with_arguments(profile: Profile, words: Sequence[str]) -> Profile:
    """Flags for llama-server, which win over what the profile had."""
    given = lifted(Profile().changed(args=tuple(words)), MAIN_KEYS)
    settled = effective(given)
    keys = {
        key: getattr(given, key)
        for key in Profile.model_fields
        if key != "args" and settled.is_set(key)
    }
    files = (*(keys.get(key) for key in _PATH_KEYS), *given.args)
    if any(file and not file.startswith("/") and os.path.isfile(file) for file in files):  # noqa: PTH113
        keys["cwd"] = str(user_path("."))
    return profile.replace(**keys, args=(*profile.args, *given.args))


def profile_or_model(typed: str) -> tuple[Profile, bool]:
    """What a name stands for, and whether that is a saved profile. A file of that name wins."""
    path = user_path(typed)
    if not path.is_file() and typed in profile_names():
        return load_profile(typed), True
    model = path if path.exists() else downloaded(typed) or path
    return Profile().changed(model=str(model)), False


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
        raise BadInput("no-gpu-visible", message, "See its cards with: llamakiln detect")
    return [cards.get(entry, entry) for entry in entries]


def first_look(name: str, profile: Profile) -> list[Finding]:
    """Warnings about a profile just saved. Its model or its build may be yet to come."""
    settled, findings = effective(profile), []
    for written in filter(None, (settled.model, settled.mmproj, settled.draft_model)):
        try:
            read_model(settled.path(written))
        except KilnError as failure:
            findings.append(failure.finding.as_warning())
    try:
        if profile.build != CURRENT:
            get_build(profile.build)
    except KilnError as failure:
        findings.append(failure.finding.as_warning())
    return [*findings, *check_exposure(name, profile), *check_overridden(profile)]


def with_model(profile: Profile, model: Model | str) -> Profile:
    """`model` is one on this machine, or a Hugging Face repository."""
    if isinstance(model, str):
        return profile.changed(model=None, hf=model, mmproj=None)
    projector = str(model.projector) if model.projector else None
    return profile.changed(model=str(model.path), hf=None, mmproj=projector)


def propose(
    model: Model | str, machine: Machine, starter: Profile = PROPOSED
) -> tuple[Profile, tuple[str, ...]]:
    """The starter's settings fitted to the machine, and what that had to give up."""
    profile = with_model(starter, model)
    if not machine.from_file:
        profile = profile.replace(port=free_port_from(profile.host, profile.port) or profile.port)
    if isinstance(model, str):  # its size is not known yet, so llama.cpp fits it at launch
        return profile, ()
    if profile.context and model.trained_context:
        longest = model.trained_context * max(profile.parallel or 1, 1)
        profile = profile.replace(context=min(profile.context, longest))
    keep = ["context", "cache_type", *(["gpu_layers", "gpus"] if keeps_to_cpu(profile) else [])]
    fitted = fit_profile(profile, machine, build_for(profile), keep, _AMPLE_CONTEXT)
    return fitted.profile, fitted.gave_up
