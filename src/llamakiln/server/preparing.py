"""A profile and a build, resolved into exactly what will be started."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

from llamakiln.findings import Finding, Fix, KilnError, error, warning
from llamakiln.llamacpp import options
from llamakiln.llamacpp.help import Flags, check_flags
from llamakiln.llamacpp.settings import Argument, Settings
from llamakiln.llamacpp.translation import translate, with_variables_as_flags
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.secrets import (
    copied_keys_path,
    is_misread,
    key_files_of,
    read_keys,
    with_secrets_apart,
)
from llamakiln.server.launch import KEY_FILE_VARIABLE, Launch, is_loopback
from llamakiln.store.abilities import flags_of
from llamakiln.store.choosing import way_to
from llamakiln.store.manifest import Build
from llamakiln.store.model_support import mentions
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.text import listed


def settings_for(settings: Settings, build: Build) -> tuple[Settings, list[Finding]]:
    """With those variables as flags that the build would not read as they are meant."""
    flags = flags_of(build)
    settings = with_variables_as_flags(flags, settings)
    named = [name for name in settings.env if name.startswith(options.VARIABLE_PREFIX)]
    unread = [name for name in named if flags.by_hand and mentions(build, name) is False]
    message = f"Build {build.name} does not read {listed(unread)}."
    return settings, [warning("stray-variable", message, "Give it as a flag.")] if unread else []


def arguments_for(settings: Settings, build: Build) -> tuple[list[Argument], list[Finding]]:
    """The settings in a build's own words, with what that build would reject and what changed."""
    used = (name for one in settings.arguments for name in one.spellings)
    flags = flags_of(build, used)
    arguments, notes = translate(settings, flags)
    to_check = [one for one in arguments if not _needs_a_download(one, flags)]
    lacking = [_cannot_download(one.value, build) for one in arguments if one not in to_check]
    return arguments, [*lacking, *check_flags(to_check, flags, build.name, way_to), *notes]


def _needs_a_download(argument: Argument, flags: Flags) -> bool:
    is_repository = argument.option in (options.REPOSITORY, options.DRAFT_REPOSITORY)
    return is_repository and flags.by_hand


def _cannot_download(repository: str, build: Build) -> Finding:
    message = f"Build {build.name} cannot download {repository} by itself."
    return error("model-not-downloaded", message, Fix.by("get-model", "Download it.", repository))


def prepare_launch(name: str, profile: Profile, build: Build) -> Launch:
    """Writes nothing, and only asks the build about its flags. Adds the endpoints that we poll."""
    if profile.has_secrets:
        profile = with_secrets_apart(name, profile)
    settings, secrets = profile.settings, profile.secrets
    key_file = settings.file(options.API_KEY_FILE)
    inherited_keys = [key for key in os.environ.get(options.KEY_VARIABLE, "").split(",") if key]
    copy = copied_keys_path(name)
    key_files = key_files_of(profile)
    if not key_file and inherited_keys:  # kept, so that our own client finds one later
        key_file, secrets = copy, secrets.replace(api_keys=inherited_keys)
    elif not key_file and (inherited_file := os.environ.get(KEY_FILE_VARIABLE)):
        key_file = settings.path(inherited_file)
        key_files = [key_file]
    if any(map(is_misread, key_files)) and (keys := _keys_in(key_files)):
        key_file, secrets = copy, secrets.replace(api_keys=(*secrets.api_keys, *keys))
        settings = _with_key_file(settings, copy)
    settings, unread = settings_for(settings, build)
    arguments, findings = arguments_for(settings, build)
    guarded = is_loopback(settings.host) or bool(key_file)
    arguments += polled_endpoints(settings, flags_of(build), guarded=guarded)
    arguments += _without_trace_log(settings, flags_of(build))
    env = dict(settings.env)
    inherited = env.get("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH", ""))
    if libraries := build.library_path(inherited):
        env["LD_LIBRARY_PATH"] = libraries
    return Launch(
        profile=name,
        build=build.name,
        program=build.server,
        argv=tuple(word for argument in arguments for word in argument.words),
        env=env,
        secret_env_file=settings.path(profile.secret_env_file) if profile.secret_env_file else None,
        cwd=settings.cwd,
        host=settings.host.partition(",")[0].strip(),
        port=settings.port,
        api_key_file=key_file,
        gpus=settings.gpus,
        expects_gpu=build.has_cuda and not settings.keeps_to_cpu,
        restart=profile.restart,
        fingerprint=fingerprint_of(profile),
        findings=tuple(one.about(name) for one in (*findings, *unread)),
        reuses_port=reuses_port(build),
        secrets=secrets,
    )


def reuses_port(build: Build) -> bool:
    """Before that became an option, every server did."""
    flags = flags_of(build)
    return bool(flags.flags) and not flags.of(options.REUSE_PORT)


def fingerprint_of(profile: Profile) -> str:
    """It leaves out what only a fit reads, and the secrets."""
    settings, own = profile.settings, (profile.build, profile.restart, profile.secret_env_file)
    return short_hash(settings.argv, sorted(settings.env.items()), settings.cwd, *own)


def _keys_in(files: list[Path]) -> list[str]:
    """None at all if one cannot be read, which the checks will say."""
    with contextlib.suppress(KilnError):
        return [key for file in files for key in read_keys(file)]
    return []


def _with_key_file(settings: Settings, file: Path) -> Settings:
    others = (one for one in settings.arguments if one.option is not options.API_KEY_FILE)
    return replace(settings, arguments=(*others, Argument.of(options.API_KEY_FILE, file)))


def _without_trace_log(settings: Settings, flags: Flags) -> list[Argument]:
    """Forks from 2024 leave a llama.log in the working folder. Their output is the same without."""
    flag = flags.of(options.LOG_OFF)
    given = (one in settings for one in (options.LOG_FILE, options.LOG_ON, options.LOG_OFF))
    is_litter = flag and "trace" in flag.description and not any(given)
    return [Argument.of(options.LOG_OFF)] if is_litter else []


def polled_endpoints(settings: Settings, flags: Flags, *, guarded: bool) -> list[Argument]:
    """What the Monitor needs turned on. `guarded`: no stranger can reach the server."""
    wanted = []
    if flags.of(options.METRICS) and not settings[options.METRICS]:
        wanted.append(Argument.of(options.METRICS))
    slots = flags.of(options.SLOTS_ENDPOINT)
    is_off = slots and "default: disabled" in slots.description
    # Where /slots is off by default it shows every prompt, so it is not opened to strangers.
    if is_off and options.SLOTS_ENDPOINT not in settings and guarded:
        wanted.append(Argument.of(options.SLOTS_ENDPOINT))
    return wanted
