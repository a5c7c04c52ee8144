"""A group, resolved into a preset and the router that serves it.

A router gives all its members one program and one environment. So it sees every member's cards,
and each is told which of them are its own.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from llamakiln import paths
from llamakiln.cuda import VISIBLE_DEVICES
from llamakiln.findings import Finding, Fix, KilnError, error, note, warning
from llamakiln.llamacpp import options, presets
from llamakiln.llamacpp.settings import Argument, Settings
from llamakiln.llamacpp.translation import for_the_newest
from llamakiln.machine.detect import detect_gpus
from llamakiln.machine.model import Gpu
from llamakiln.machine.order import selected, visible_to
from llamakiln.profiles.groups import LoadedGroup, Servable, load_servable
from llamakiln.profiles.profile import Profile, Secrets
from llamakiln.profiles.secrets import api_keys_of, copied_keys_path, secret_variables_of
from llamakiln.server.history import server_folder
from llamakiln.server.launch import Launch, Member
from llamakiln.server.preparing import arguments_for, fingerprint_of, prepare_launch
from llamakiln.server.supervisor.records import PRESET, Server
from llamakiln.store.abilities import flags_of, rules_of
from llamakiln.store.builds import CURRENT, current_name
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import short_hash
from llamakiln.toolbox.text import listed

_DOWNLOADS = (
    *(options.REPOSITORY, options.DRAFT_REPOSITORY, options.MODEL_URL),
    *(options.DOCKER_REPOSITORY, options.PROJECTOR_URL),
)


@dataclass(frozen=True)
class Routing:
    preset: str
    env: dict[str, str]
    """The router's, without any secret."""
    findings: tuple[Finding, ...]
    """As errors, what a router cannot do."""


def prepare(name: str, servable: Servable, build: Build, at_once: int = 1) -> Launch:
    """`at_once` is how many members of an on-demand group may be loaded together."""
    if isinstance(servable, LoadedGroup):
        return _prepare_group(name, servable, build, at_once)
    return prepare_launch(name, servable, build)


def _prepare_group(name: str, loaded: LoadedGroup, build: Build, at_once: int) -> Launch:
    routing, profiles = routing_of(name, loaded, build), loaded.profiles
    most = at_once if loaded.group.on_demand else len(profiles)
    args = (
        *Argument.of(options.MODELS_PRESET, server_folder(name) / PRESET).words,
        *Argument.of(options.MODELS_AT_ONCE, most).words,
    )
    env = routing.env
    if not any(map(_downloads, profiles.values())):  # a router also offers all that is cached
        env = env | {options.CACHE_VARIABLE: str(paths.cache_dir() / "no-models")}
    router, borrowed = with_members_secrets(name, loaded)
    launch = prepare_launch(name, router.replace(args=args, env=env), build)
    members = [_member(member, profile, build) for member, profile in profiles.items()]
    flags = launch.findings if _has_router(build) else ()
    return launch.replace(
        members=members,
        on_demand=loaded.group.on_demand,
        preset=routing.preset,
        expects_gpu=any(member.expects_gpu for member in members),
        fingerprint=_fingerprint(loaded),
        findings=(*_wrong_builds(name, loaded, build), *flags, *routing.findings, *borrowed),
    )


def router_limits(name: str, loaded: LoadedGroup, build: Build | None) -> list[Finding]:
    """What a router could not do for this group, or not quite."""
    return [*_wrong_builds(name, loaded, build), *routing_of(name, loaded, build).findings]


def _downloads(profile: Profile) -> bool:
    is_bundle = any(options.is_bundle(one.flag) for one in profile.settings.arguments)
    return is_bundle or any(option in profile.settings for option in _DOWNLOADS)


def _member(name: str, profile: Profile, build: Build) -> Member:
    settings = profile.settings
    return Member(
        name=name,
        gpus=settings.gpus,
        expects_gpu=build.has_cuda and not settings.keeps_to_cpu,
        embeds=bool(settings[options.EMBEDDINGS]),
    )


def with_members_secrets(name: str, loaded: LoadedGroup) -> tuple[Profile, list[Finding]]:
    """A model that is behind a key must not come out into the open by joining a group."""
    router, variables, keys = loaded.group.router, dict[str, str](), {}
    try:
        for member, profile in loaded.profiles.items():
            variables |= secret_variables_of(profile)
            if not router.api_key_file and (own := api_keys_of(profile)):
                keys[member] = own
    except KilnError as failure:
        return router, list(failure.findings)
    copy = copied_keys_path(name)
    every_key = tuple(key for own in keys.values() for key in own)
    router = router.replace(
        api_key_file=str(copy) if keys else router.api_key_file,
        secret_env_file=str(copy.with_suffix(".json")) if variables else None,
        secrets=Secrets(api_keys=every_key, variables=variables),
    )
    message = f"{name} has no key of its own, so it asks every client for that of "
    fix = Fix.by("make-group-key", "To keep them apart, make it one.", name)
    return router, [note("key-borrowed", f"{message}{listed(keys, 'or')}.", fix)] if keys else []


def _llama_swap(name: str) -> Fix:
    text = "Or serve the group with llama-swap, which can."
    return Fix.by("export-profile", text, name, format="llama-swap")


def _has_router(build: Build) -> bool:
    flags = flags_of(build)
    return bool(flags.of(options.MODELS_PRESET)) or not flags.flags


def _wrong_builds(name: str, loaded: LoadedGroup, build: Build | None) -> Iterator[Finding]:
    builds = {
        member: current_name() if profile.build == CURRENT else profile.build
        for member, profile in loaded.profiles.items()
    }
    if len(set(builds.values())) > 1:
        which = listed(f"{member} is on {named or CURRENT}" for member, named in builds.items())
        message = f"llama-server's router runs every member on one build, but {which}."
        yield error("router-unsupported", message, _llama_swap(name).after("Give them one build."))
    elif build and not _has_router(build):
        message = f"Build {build.name} has no router, so it cannot serve a group."
        newer = Fix.by("upgrade", "Make a newer build.")
        fix = _llama_swap(name).after("Give them another." if flags_of(build).by_hand else newer)
        yield error("router-unsupported", message, fix)


def routing_of(
    name: str, loaded: LoadedGroup, build: Build | None, *, without_secrets: bool = False
) -> Routing:
    """Without a build, in the words of the newest."""
    members = {member: presets.in_flags(one.settings) for member, one in loaded.profiles.items()}
    members, findings = _without_shared_aliases(members)
    cards = _cards_of(members) if not build or build.has_cuda else {}
    in_view = _in_view(members, cards)
    sections = []
    for member, settings in members.items():
        try:
            if cards and cards[member] != in_view:
                numbers = [in_view.index(uuid) for uuid in cards[member]]
                settings = replace(settings, arguments=tuple(presets.on_devices(settings, numbers)))
            arguments = arguments_for(settings, build)[0] if build else for_the_newest(settings)
            arguments = presets.behind_a_router(arguments, settings.cwd)
            if without_secrets:
                arguments = [argument.without_secret for argument in arguments]
            sections.append(presets.section(member, arguments, settings.env))
        except presets.Unsayable as what:
            message = f"A router's preset cannot hold, for {member}, {what}."
            fix = _llama_swap(name).after("Change that setting.")
            findings.append(error("router-unsupported", message, fix))
    if not loaded.group.on_demand:
        sections = [f"{text}{presets.LOAD_AT_START} = true\n" for text in sections]
    env, remarks = _shared_variables(name, members, has_own_cards=bool(cards))
    if cards:
        env[VISIBLE_DEVICES] = ",".join(in_view)
    findings += [*remarks, *_stray_projectors(members, cards, in_view, build)]
    findings += _lost_certificates(members)
    return Routing("\n".join(sections), env, tuple(findings))


def _cards_of(members: Mapping[str, Settings]) -> dict[str, list[str]]:
    """The UUIDs that each would see alone. Empty where all would see the same."""
    if len({settings.env.get(VISIBLE_DEVICES) for settings in members.values()}) < 2:
        return {}
    present = detect_gpus().gpus
    return {name: _seen_by(settings, present) for name, settings in members.items()}


def _seen_by(settings: Settings, present: Sequence[Gpu]) -> list[str]:
    if not settings.gpus:
        return [gpu.uuid for gpu in visible_to(present, os.environ | settings.env).gpus]
    # A UUID may be cut short, and an export may be for another machine.
    return [next((gpu.uuid for gpu in selected(one, present)), one) for one in settings.gpus]


def _in_view(members: Mapping[str, Settings], cards: Mapping[str, list[str]]) -> list[str]:
    """A projector's card comes first, since older builds put every projector there."""
    names = sorted(cards, key=lambda name: not _offloads_a_projector(members[name]))
    return list(dict.fromkeys(uuid for name in names for uuid in cards[name]))


def _offloads_a_projector(settings: Settings) -> bool:
    return options.PROJECTOR in settings and settings.or_default(options.PROJECTOR_OFFLOAD)


def _stray_projectors(
    members: Mapping[str, Settings],
    cards: Mapping[str, list[str]],
    in_view: Sequence[str],
    build: Build | None,
) -> Iterator[Finding]:
    if rules_of(build).projector_on_first_device:
        return
    for name, own in cards.items():
        if _offloads_a_projector(members[name]) and own[:1] != in_view[:1]:
            message = (
                f"This build puts every projector of a group on one card, so {name}'s goes on "
                "another member's, where it has not been counted."
            )
            yield warning("router-shares", message, Fix.by("upgrade", "A newer build does not."))


def _lost_certificates(members: Mapping[str, Settings]) -> Iterator[Finding]:
    if secured := [name for name, one in members.items() if options.SSL_KEY_FILE in one]:
        message = f"A group speaks plain HTTP, so the certificate of {listed(secured)} is not used."
        yield warning("router-shares", message)


def _without_shared_aliases(
    members: Mapping[str, Settings],
) -> tuple[dict[str, Settings], list[Finding]]:
    """A router does not start if two of its models answer to one name."""
    names = {member: {member, *aliases_in(settings)} for member, settings in members.items()}
    uses = Counter(name for own in names.values() for name in own)
    kept, findings = dict(members), []
    for member, settings in members.items():
        if not (shared := sorted(name for name in names[member] - {member} if uses[name] > 1)):
            continue
        arguments = [one for one in settings.arguments if one.option is not options.ALIAS]
        if unique := [name for name in aliases_in(settings) if name not in shared]:
            arguments.append(Argument.of(options.ALIAS, ",".join(unique)))
        kept[member] = replace(settings, arguments=tuple(arguments))
        message = f"{member} does not answer to {listed(shared)} here, which another member uses."
        findings.append(warning("router-shares", message))
    return kept, findings


def aliases_in(settings: Settings) -> list[str]:
    names = (name.strip() for text in settings.texts(options.ALIAS) for name in text.split(","))
    return list(filter(None, names))


def _shared_variables(
    name: str, members: Mapping[str, Settings], *, has_own_cards: bool
) -> tuple[dict[str, str], list[Finding]]:
    wanted: dict[str, dict[str, str]] = {}
    for member, settings in members.items():
        for variable in settings.env.keys() - presets.own_variables(settings.env).keys():
            wanted.setdefault(variable, {})[member] = settings.env[variable]
    env, findings = {}, []
    for variable, by_member in sorted(wanted.items()):
        is_same = len(set(by_member.values())) == 1
        if variable == VISIBLE_DEVICES and (has_own_cards or not is_same):
            continue
        env[variable] = next(iter(by_member.values()))
        shares = "A router gives all its members one environment"
        if not is_same:
            message = f"{shares}, but {listed(by_member)} differ in {variable}."
            fix = _llama_swap(name).after("Give them one value.")
            findings.append(error("router-unsupported", message, fix))
        elif others := [member for member in members if member not in by_member]:
            message = f"{shares}, so {variable} is also set for {listed(others)}."
            findings.append(warning("router-shares", message))
    return env, findings


def _fingerprint(servable: Servable) -> str:
    if isinstance(servable, Profile):
        return fingerprint_of(servable)
    # In a group, a member's own address has no bearing.
    placeless = (one.changed(host="-", port=1) for one in servable.profiles.values())
    return short_hash(servable.group, *map(fingerprint_of, placeless))


def is_edited(server: Server) -> bool:
    """Whether starting it afresh would give it other settings, or another key."""
    started_with, key_file = server.launch.get("fingerprint"), server.launch.get("api_key_file")
    with contextlib.suppress(KilnError, OSError):
        if not (server.alive and started_with):
            return False
        has_new_key = key_file and os.stat(key_file).st_mtime > server.run.started  # noqa: PTH116
        return bool(has_new_key) or started_with != _fingerprint(load_servable(server.profile))
    return False


def edited_since(server: Server) -> list[Finding]:
    if not is_edited(server):
        return []
    message = f"{server.profile} has been edited since it started."
    fix = Fix.by("restart", "To use the edits, restart it.", server.profile)
    return [note("profile-changed", message, fix)]
