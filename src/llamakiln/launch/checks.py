"""Everything that can be known to go wrong with a launch, before it is tried."""

import os
import socket
from dataclasses import dataclass, field
from pathlib import Path

from llamakiln.findings import Finding, KilnError, error, errors_in, note, warning, worst_first
from llamakiln.fitting.fit import estimate_profile
from llamakiln.launch.gpu_checks import (
    check_cards,
    check_cuda_starts,
    check_kernels,
    check_miscompiles,
    used_cards,
)
from llamakiln.machine.model import Machine
from llamakiln.models.library import downloaded, is_repository
from llamakiln.models.model import Model, projector_mismatch, read_model
from llamakiln.profiles.profile import Profile, effective, overridden, values_of
from llamakiln.profiles.secrets import KEY_VARIABLE, read_keys, read_secret_env, split_secrets
from llamakiln.server import servers
from llamakiln.server.launch import Launch, is_loopback, stray_variables
from llamakiln.store.abilities import Flags, flags_of, knows_architecture
from llamakiln.store.manifest import Build
from llamakiln.toolbox.text import listed

_READS_A_FILE = (
    "--chat-template-file",
    "--grammar-file",
    "--json-schema-file",
    "--lora",
    "--control-vector",
    "--ssl-key-file",
    "--ssl-cert-file",
    "--models-preset",
    "--models-dir",
    "--slot-save-path",
)

_WORKER_SECONDS = 3


@dataclass
class Files:
    models: list[Model] = field(default_factory=list)
    """The model and its draft, as far as they could be read."""
    findings: list[Finding] = field(default_factory=list)


def check_files(settled: Profile, build: Build) -> Files:
    files = Files()
    if settled.cwd and not os.path.isdir(folder := settled.path(".")):  # noqa: PTH112
        message = f"The profile's working folder {folder} does not exist."
        files.findings.append(error("file-missing", message, "Correct or remove its cwd."))
    model = _read(settled.model or _from_hub(settled, files), settled, files)
    projector = _read(settled.mmproj, settled, files)
    draft = _read(settled.draft_model, settled, files)
    if model and projector and (mismatch := projector_mismatch(model, projector)):
        files.findings.append(mismatch)
    files.models = [one for one in (model, draft) if one]
    files.findings += [problem for one in files.models if (problem := _unloadable(one, build))]
    files.findings += [*_named_in_args(settled), *_secret_files(settled)]
    return files


def _read(written: str | None, settled: Profile, files: Files) -> Model | None:
    try:
        return read_model(settled.path(written)) if written else None
    except KilnError as failure:
        files.findings += failure.findings
        return None


def _from_hub(settled: Profile, files: Files) -> str | None:
    if not settled.hf:
        return None
    if not is_repository(settled.hf):
        message = f"{settled.hf!r} is not a Hugging Face repository."
        fix = "Write it as owner/name, or owner/name:Q4_K_M."
        files.findings.append(error("profile-invalid", message, fix))
        return None
    if values_of(settled, "-hff", "--hf-file"):
        return None  # the server picks that file, whatever else of the repository is here
    if path := downloaded(settled.hf, os.environ | settled.env):
        return str(path)
    message = f"The server will download {settled.hf} first, so the model could not be checked."
    files.findings.append(note("model-not-downloaded", message))
    return None


def _unloadable(model: Model, build: Build) -> Finding | None:
    if model.is_projector:
        message = f"{model.path} is a projector, not a model."
        return error("model-file-bad", message, "Name it in mmproj, and its model in model.")
    if knows_architecture(build, model.architecture) is False:
        return error(
            "model-arch-unknown",
            f"Build {build.name} does not know {model.architecture}, "
            f"the architecture of {model.path.name}.",
            "Make a newer build with: llamakiln upgrade",
        )
    return None


def _named_in_args(settled: Profile) -> list[Finding]:
    fix = "Correct the path in args. A relative one starts from the profile's cwd."
    return [
        error("file-missing", f"{flag} names {settled.path(value)}, which does not exist.", fix)
        for flag in _READS_A_FILE
        for values in values_of(settled, flag)
        for value in (values.split(",") if flag in ("--lora", "--control-vector") else [values])
        if value and not os.path.exists(settled.path(value))  # noqa: PTH110
    ]


def _secret_files(settled: Profile) -> list[Finding]:
    findings: list[Finding] = []
    for written, read in (
        (settled.api_key_file, read_keys),
        (settled.secret_env_file, read_secret_env),
    ):
        if not written:
            continue
        path = settled.path(written)
        try:
            empty = not read(path) and read is read_keys
        except KilnError as failure:
            findings += failure.findings
            continue
        if empty:
            message = f"{path} holds no key, so the server would let anyone in."
            findings.append(error("file-invalid", message, "Make one with: llamakiln profile key"))
        if path.stat().st_mode & 0o077:
            message = f"Other users can read {path}."
            findings.append(warning("key-exposed", message, f"Run: chmod 600 {path}"))
    return findings


def check_exposure(name: str, profile: Profile) -> list[Finding]:
    """Needs no build and no machine, so it is also told when a profile is made."""
    settled, findings = effective(profile), []
    has_key = (
        settled.api_key_file
        or values_of(settled, "--api-key-file")
        or split_secrets(profile)[1]
        or os.environ.get(KEY_VARIABLE)
    )
    if not is_loopback(settled.host) and not has_key:
        findings.append(
            warning(
                "open-to-network",
                f"The server listens on {settled.host} without an API key, "
                "so anyone who can reach this machine can use it.",
                f"Make a key with: llamakiln profile key {name}. Or set host to 127.0.0.1.",
            )
        )
    if settled.rpc:
        findings.append(
            warning(
                "rpc-unauthenticated",
                "RPC has no authentication and no encryption: "
                "anyone who can reach a worker can read its memory and run code on it.",
                "Keep workers on a network that you trust, or behind an SSH or WireGuard tunnel.",
            )
        )
    return findings


def check_overridden(profile: Profile) -> list[Finding]:
    return [
        warning(
            "setting-overridden",
            f"{option} in args is ignored, because the profile also sets {key}.",
            "Remove one of the two.",
        )
        for key, option in overridden(profile)
    ]


def check_other_settings(profile: Profile, flags: Flags) -> list[Finding]:
    findings = check_overridden(profile)
    if stray := [name for name in stray_variables() if name not in profile.env]:
        message = f"Your environment sets {listed(stray)}, which the server will not be given."
        fix = "To use such a variable, put it in the profile's [env]."
        findings.append(warning("stray-variable", message, fix))
    # --help does not mention these files, but they came in the same generation as --load-mode.
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    for path in (Path("/etc"), own) if flags.accepts("--load-mode") else ():
        if os.path.isfile(file := path / "llama.cpp/config.ini"):  # noqa: PTH113
            message = f"This build also reads {file}, whose settings are not checked."
            findings.append(warning("stray-settings", message, "Move them into the profile."))
    return findings


def check_workers(settled: Profile) -> list[Finding]:
    findings = []
    for worker in settled.rpc:
        host, _, port = worker.rpartition(":")
        try:
            socket.create_connection((host, int(port)), _WORKER_SECONDS).close()
        except (OSError, UnicodeError) as failure:
            message = f"The RPC worker at {worker} does not answer."
            fix = "Start ggml-rpc-server there, or remove it from the profile's rpc."
            findings.append(error("rpc-worker-failed", message, fix, str(failure)))
    return findings


def preflight(
    launch: Launch, profile: Profile, build: Build, machine: Machine
) -> tuple[Finding, ...]:
    """Errors first. For a machine on paper, no card is probed and no worker is contacted."""
    settled, flags = effective(profile), flags_of(build)
    probe = not machine.from_file
    files = check_files(settled, build)
    used = used_cards(settled, build, machine)
    findings = [
        *files.findings,
        *launch.findings,
        *check_cards(settled, build, machine),
        *check_miscompiles(build, used, files.models),
        *check_kernels(settled, build, flags, on_cards=bool(used)),
        *check_exposure(launch.profile, profile),
        *check_other_settings(profile, flags),
    ]
    obstacle = None if machine.from_file else servers.obstacle_to(launch)
    silent = check_workers(settled) if probe else []
    if probe and used and not errors_in(findings):
        findings += check_cuda_starts(settled, launch)
    # A running server's own memory would be counted against it.
    running = obstacle and obstacle.cause == "already-running"
    if files.models and not errors_in(files.findings) and not running:
        findings += _fit(profile, build, machine, probe=probe and not silent)
    return worst_first([*findings, *filter(None, [obstacle]), *silent])


def _fit(profile: Profile, build: Build, machine: Machine, *, probe: bool) -> list[Finding]:
    try:
        findings = estimate_profile(profile, machine, build, probe=probe).findings
    except KilnError as failure:
        message = "Its memory could not be worked out, so whether it fits is not known."
        return [note("fit-unknown", message, evidence=failure.finding.message)]
    return list(findings)
