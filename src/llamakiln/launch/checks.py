"""Everything that can be known to go wrong with a launch, before it is tried."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamakiln.findings import Finding, Fix, KilnError, error, errors_in, note, warning, worst_first
from llamakiln.fitting.memory import estimate_profile
from llamakiln.fitting.overrides import check_overrides
from llamakiln.fitting.workload import gpus_used, hardware_of, with_workers, worker_fault
from llamakiln.hub.listing import endpoint_in
from llamakiln.launch import gpu_checks
from llamakiln.launch.editing import check_exposure, check_group_exposure, check_overridden
from llamakiln.launch.feature_checks import check_features
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import downloaded_model, environment_of, files_of
from llamakiln.llamacpp.help import Flags
from llamakiln.llamacpp.options import Option
from llamakiln.llamacpp.settings import Settings, arguments_in, as_written
from llamakiln.machine.model import Machine
from llamakiln.machine.order import whatever_the_order
from llamakiln.models.model import Model, projector_mismatch, read_model
from llamakiln.models.repository import is_repository
from llamakiln.profiles.groups import LoadedGroup
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.secrets import key_files_of, read_keys, read_secret_env
from llamakiln.server import servers
from llamakiln.server.launch import Launch, stray_variables
from llamakiln.store.abilities import ask, flags_of
from llamakiln.store.choosing import why_unloadable
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import listed, size

_REFUSAL = re.compile(r"error: |sto[a-z]{1,3}$")
"""The second is all that is said of a word where a number belongs."""


@dataclass
class Files:
    models: list[Model] = field(default_factory=list)
    """The model and its draft, as far as they could be read."""
    findings: list[Finding] = field(default_factory=list)


def check_files(settings: Settings, build: Build) -> Files:
    files = Files()
    if settings.cwd and not os.path.isdir(settings.cwd):  # noqa: PTH112
        message = f"The profile's working folder {settings.cwd} does not exist."
        files.findings.append(error("file-missing", message, "Correct or remove its cwd."))
    model = _read(settings.file(options.MODEL) or _from_hub(settings, files), files)
    projector = _read(settings.file(options.PROJECTOR), files)
    draft = _read(settings.file(options.DRAFT_MODEL), files)
    if model and projector and (mismatch := projector_mismatch(model, projector)):
        files.findings.append(mismatch)
    files.models = [one for one in (model, draft) if one]
    files.findings += [problem for one in files.models if (problem := why_unloadable(one, build))]
    files.findings += _other_files(settings)
    to_download = [one for one in files.findings if one.cause == "model-not-downloaded"]
    # Through a mirror that speaks plain HTTP, any build can download.
    over_http = endpoint_in(environment_of(settings)).startswith("http:")
    files.findings += check_features(
        settings, build, will_download=bool(to_download) and not over_http
    )
    return files


def _read(path: Path | None, files: Files) -> Model | None:
    try:
        return read_model(path) if path else None
    except KilnError as failure:
        files.findings += failure.findings
        return None


def _from_hub(settings: Settings, files: Files) -> Path | None:
    repository = settings[options.REPOSITORY]
    if not repository:
        return None
    if not is_repository(repository):
        message = f"{repository!r} is not a Hugging Face repository."
        fix = "Write it as owner/name, or owner/name:Q4_K_M."
        files.findings.append(error("profile-invalid", message, fix))
        return None
    if path := downloaded_model(settings):
        return path
    try:
        header = files_of(settings).model
        how_much = f": {size(read_model(header).size_bytes)}"
    except KilnError:
        header, how_much = None, ", so the model could not be checked"
    message = f"The server will download {repository} first{how_much}."
    beforehand = Fix.by("get-model", "Or download it beforehand.", repository)
    files.findings.append(note("model-not-downloaded", message, beforehand))
    return header


def _other_files(settings: Settings) -> Iterator[Finding]:
    fix = "Correct the path in args. A relative one starts from the profile's cwd."
    for argument in settings.in_order:
        option = argument.option
        if not option or not option.is_path or option.key:
            continue
        for written in argument.value.split(",") if option.adds_up else [argument.value]:
            if written and not os.path.exists(path := settings.path(written)):  # noqa: PTH110
                yield error(
                    "file-missing", f"{argument.flag} names {path}, which does not exist.", fix
                )


def _check_secret_files(launch: Launch, profile: Profile) -> Iterator[Finding]:
    """Those that the launch is about to write are sound."""
    key_files = key_files_of(profile)
    if launch.api_key_file and not (key_files or launch.secrets.api_keys):
        key_files = [launch.api_key_file]
    env_file = None if launch.secrets.variables else launch.secret_env_file
    try:
        keys = [key for file in key_files for key in read_keys(file)]
        if key_files and not (keys or launch.secrets.api_keys):
            message = f"{key_files[0]} holds no key, so the server would let anyone in."
            yield error("file-invalid", message, Fix.by("make-key", "Make one.", launch.profile))
        if env_file:
            read_secret_env(env_file)
    except KilnError as failure:
        yield from failure.findings
        return
    for path in filter(None, (*key_files, env_file)):
        if path.stat().st_mode & 0o077:
            yield warning("key-exposed", f"Other users can read {path}.", f"Run: chmod 600 {path}")


def check_parser(launch: Launch, build: Build) -> list[Finding]:
    """A help written by hand does not tell every value, so the program has the last word."""
    if not flags_of(build).by_hand or errors_in(launch.findings):
        return []
    # It opens files and contacts workers as it reads its arguments. Those have their own checks.
    asked = [one for one in arguments_in(launch.argv) if one.option and not _is_opened(one.option)]
    said = ask(build, (*as_written(asked), options.HELP.flag)).stderr
    refused = next(filter(_REFUSAL.match, said.splitlines()), "")
    named = (str(one) for one in asked if refused.endswith(f": {one.flag}"))
    message = f"Build {build.name} does not accept {next(named, 'these arguments')}."
    fix = "Correct that. Its own help lists what it takes."
    return [error("flag-invalid", message, fix, refused)] if refused else []


def _is_opened(option: Option[Any]) -> bool:
    return option is options.RPC or (option.is_path and option is not options.DRAFT_MODEL)


def check_other_settings(profile: Profile, flags: Flags) -> list[Finding]:
    findings = check_overridden(profile)
    if stray := [name for name in stray_variables() if name not in profile.env]:
        message = f"Your environment sets {listed(stray)}, which the server will not be given."
        fix = "To use such a variable, put it in the profile's [env]."
        findings.append(warning("stray-variable", message, fix))
    # The help does not mention these files, but they came in the same generation as this option.
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    for path in (Path("/etc"), own) if flags.of(options.LOAD_MODE) else ():
        if os.path.isfile(file := path / "llama.cpp/config.ini"):  # noqa: PTH113
            message = f"This build also reads {file}, whose settings are not checked."
            findings.append(warning("stray-settings", message, "Move them into the profile."))
    return findings


def preflight(
    launch: Launch, profile: Profile, build: Build, machine: Machine, leaving: Collection[str] = ()
) -> tuple[Finding, ...]:
    """Errors first. For a machine file, no card is probed and no worker is contacted.

    `leaving` names servers that will have been stopped by then.
    """
    findings = [
        *_check_serving(launch, profile, build, machine, with_memory=True),
        *_check_secret_files(launch, profile),
        *check_exposure(launch.profile, profile),
        *(() if machine.from_file else servers.obstacles_to(launch, leaving)),
    ]
    return worst_first(findings)


def check_member(launch: Launch, profile: Profile, build: Build, machine: Machine) -> list[Finding]:
    """Its address is the group's, and its memory is checked with the others'."""
    exposure = check_exposure(launch.profile, profile)
    findings = _check_serving(launch, profile, build, machine, with_memory=False)
    return findings + [one for one in exposure if one.cause != "open-to-network"]


def check_router(
    launch: Launch, loaded: LoadedGroup, machine: Machine, leaving: Collection[str]
) -> list[Finding]:
    return [
        *launch.findings,
        *_check_secret_files(launch, loaded.group.router),
        *check_group_exposure(launch.profile, loaded),
        *(() if machine.from_file else servers.obstacles_to(launch, leaving)),
    ]


def _check_serving(
    launch: Launch, profile: Profile, build: Build, machine: Machine, *, with_memory: bool
) -> list[Finding]:
    settings, flags, probe = profile.settings, flags_of(build), not machine.from_file
    files = check_files(settings, build)
    on_gpus = bool(gpus_used(settings, machine, build))
    said = {one.cause for one in launch.findings} & {"model-not-downloaded"}
    findings = [
        *(one.about(launch.profile) for one in files.findings if one.cause not in said),
        *launch.findings,
        *check_parser(launch, build),
        *gpu_checks.check_kernels(settings, build, flags, on_gpus=on_gpus),
        *check_other_settings(profile, flags),
    ]

    def on_the_cards(ordered: Machine) -> list[Finding]:
        used = gpus_used(settings, ordered, build)
        found = gpu_checks.check_gpus(launch.profile, settings, build, ordered)
        found += gpu_checks.check_miscompiles(build, used, files.models)
        found += check_overrides(settings, hardware_of(settings, ordered, build)[0].devices)
        if with_memory and files.models and not errors_in(files.findings):
            found += _check_memory(launch.profile, profile, build, ordered)
        return found

    findings += whatever_the_order(with_workers(machine, settings, build), on_the_cards)
    if probe and on_gpus and not errors_in(findings):
        findings += gpu_checks.check_cuda_starts(settings, launch)
    if probe:
        findings += filter(None, map(worker_fault, settings.workers))
    return findings


def _check_memory(name: str, profile: Profile, build: Build, machine: Machine) -> list[Finding]:
    try:
        findings = estimate_profile(profile, machine, build).findings
    except KilnError as failure:
        message = "Its memory could not be worked out, so whether it fits is not known."
        return [note("fit-unknown", message, evidence=failure.finding.message)]
    # Here a split that is wrong either way has one cause.
    splits = (
        one.replace(cause="split-mismatch") if one.cause == "split-too-long" else one
        for one in findings
    )
    return [finding.about(name) for finding in splits]
