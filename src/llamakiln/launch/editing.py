"""What a user types into a profile, and what can be said of it at once."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llamakiln.findings import BadInput, Finding, Fix, KilnError, warning
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import arguments_in
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Machine
from llamakiln.models.model import Model, read_model
from llamakiln.models.repository import is_repository
from llamakiln.profiles.file import normal_key
from llamakiln.profiles.groups import LoadedGroup, group_key
from llamakiln.profiles.profile import DEFAULTS, KEYS, TOP_KEYS, Profile, nearest_key
from llamakiln.server.launch import is_loopback
from llamakiln.server.router import with_members_secrets
from llamakiln.store.builds import CURRENT, get_build
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import listed

_PATH_KEYS = (
    *(key for key, option in options.BY_KEY.items() if option.is_path),
    "secret_env_file",
    "cwd",
)


PROPOSED = Profile(parallel=1, args=(options.JINJA.flag,))


def assignments_in(typed: Sequence[str]) -> dict[str, str]:
    for number, text in enumerate(typed, 1):
        if "=" not in text:  # not quoted back, since it may be a secret
            message = f"Setting {number} is not of the form KEY=VALUE."
            raise BadInput("profile-invalid", message, "For example: context=32k")
    return {key: value for key, _, value in (text.partition("=") for text in typed)}


def edits_from(typed: Mapping[str, str], described: Machine | None = None) -> dict[str, Any]:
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
            edits |= {"gpus": _uuids(value, described), "pin_gpus": edits.get("pin_gpus", True)}
        else:
            edits[key] = value
    if edits.get("model") or edits.get("hf"):
        return {"model": None, "hf": None} | edits
    return edits


def group_edits_from(typed: Mapping[str, str]) -> dict[str, Any]:
    edits = {group_key(key): value for key, value in typed.items()}
    if key_file := edits.get("api_key_file"):
        edits["api_key_file"] = str(user_path(key_file))
    return edits


def with_arguments(profile: Profile, words: Sequence[str]) -> Profile:
    """Flags for llama-server, which win over what the profile had."""
    if words and not arguments_in(words)[0].flag:
        message = f"{words[0]!r} is one word too many: it follows no flag."
        raise BadInput("flag-invalid", message, "Name one thing, in quotes if it has spaces.")
    given = Profile().changed(args=tuple(words))
    replaced = {one.option.key for one in arguments_in(words) if one.option and one.option.key}
    profile = profile.changed(**{key: DEFAULTS[key] for key in replaced})
    profile = profile.replace(args=(*profile.args, *given.args))
    if any(not word.startswith("/") and os.path.isfile(word) for word in words):  # noqa: PTH113
        profile = profile.replace(cwd=str(user_path(".")))
    return profile.with_keys(key for key in TOP_KEYS if key in replaced)


def readable_model(typed: str | None) -> str | None:
    """The full path of a projector or a draft, which is refused here if it cannot be read."""
    return str(read_model(user_path(typed)).path) if typed else None


def _uuids(typed: str, described: Machine | None) -> list[str]:
    """Numbers are nvidia-smi's, and are looked up once, here."""
    entries = re.split(r"[,\s]+", typed.strip())
    if not any(entry.isdecimal() for entry in entries):
        return entries
    cards = {str(gpu.index): gpu.uuid for gpu in reversed((described or detect_gpus()).gpus)}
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


def check_exposure(name: str, profile: Profile) -> list[Finding]:
    """Needs no build and no machine, so it is also told when a profile is made."""
    settings, findings = profile.settings, []
    has_key = (
        options.API_KEY_FILE in settings
        or profile.without_secrets()[2].api_keys
        or os.environ.get(options.KEY_VARIABLE)
    )
    if not is_loopback(settings.host) and not has_key:
        findings.append(
            warning(
                "open-to-network",
                f"The server listens on {settings.host} without an API key, "
                "so anyone who can reach this machine can use it.",
                Fix.by("make-key", "Listen on 127.0.0.1 alone, or make a key.", name),
            )
        )
    if settings.workers:
        findings.append(
            warning(
                "rpc-unauthenticated",
                "RPC has no authentication and no encryption: "
                "anyone who can reach a worker can read its memory and run code on it.",
                "Keep workers on a network that you trust, or behind an SSH or WireGuard tunnel.",
            )
        )
    return findings


def check_group_exposure(name: str, loaded: LoadedGroup) -> list[Finding]:
    fix = Fix.by("make-group-key", "Listen on 127.0.0.1 alone, or make a key.", name)
    router = with_members_secrets(name, loaded)[0]
    return [finding.replace(fix=fix) for finding in check_exposure(name, router)]


def check_overridden(profile: Profile) -> list[Finding]:
    findings = []
    for argument in profile.overridden():
        if option := argument.option:
            message = f"{argument} in args is ignored, because the profile also sets {option.key}."
            findings.append(warning("setting-overridden", message, "Remove one of the two."))
    return findings
