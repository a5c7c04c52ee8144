"""Groups: profiles that answer at one address. Each is a TOML file, as a profile is."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, ValidationError

from llamakiln.findings import BadInput, Finding, Fix, KilnError
from llamakiln.llamacpp import options, values
from llamakiln.llamacpp.settings import DEFAULT_HOST, DEFAULT_PORT
from llamakiln.profiles.file import invalid_at, normal_key, table_in
from llamakiln.profiles.profile import Edits, Profile, Secrets
from llamakiln.profiles.saved import (
    LARGEST,
    check_new_name,
    group_names,
    group_path,
    list_profiles,
    load_profile,
    profile_names,
    saving_lock,
)
from llamakiln.profiles.secrets import key_path, with_files_found, write_secrets
from llamakiln.store.builds import CURRENT
from llamakiln.toolbox.documents import check_format, first_problem
from llamakiln.toolbox.files import (
    as_stored,
    checked_name,
    is_name,
    read_text,
    read_text_to_rewrite,
    write_atomically,
)
from llamakiln.toolbox.text import listed, suggestion
from llamakiln.values import Value

_ALWAYS_WRITTEN = ("format", "members", "port")


def _names(given: Any) -> tuple[str, ...]:
    typed = re.split(r"[,\s]+", given) if isinstance(given, str) else given
    if not isinstance(typed, list | tuple):
        raise ValueError('it is a list of profiles, as in ["coder", "embed"]')
    names = tuple(dict.fromkeys(filter(None, (str(name).strip() for name in typed))))
    if not names:
        raise ValueError("a group needs at least one profile")
    for name in names:
        if not is_name(name):
            raise ValueError(f"{name!r} cannot be the name of a profile")
    return names


class Group(Value):
    model_config = ConfigDict(extra="forbid")

    format: Annotated[int, BeforeValidator(values.number_from(1))] = 1
    members: Annotated[tuple[str, ...], BeforeValidator(_names)]
    host: Annotated[str, BeforeValidator(options.HOST.read)] = DEFAULT_HOST
    port: Annotated[int, BeforeValidator(options.PORT.read)] = DEFAULT_PORT
    on_demand: bool = False
    """A member is loaded by its first request, and may take another's place."""
    api_key_file: Annotated[str | None, BeforeValidator(values.text)] = None
    restart: bool = False

    def changed(self, **edits: Any) -> Self:
        """None or an empty text puts a key back to its default."""
        return self.of(**{**dict(self), **edits})

    @classmethod
    def of(cls, **given: Any) -> Self:
        for key in given.keys() - cls.model_fields.keys():
            raise BadInput("group-invalid", f"A group has no key {key!r}.", _nearest_key(key))
        try:
            return cls.model_validate({"members": ()} | _without_blanks(given))
        except ValidationError as failure:
            message = f"That is not a valid setting: {first_problem(failure)}."
            raise BadInput("group-invalid", message, "Correct that value.") from None

    @property
    def router(self) -> Profile:
        """What the group itself decides, in the keys that mean the same in a profile."""
        own = self.model_dump(include={"host", "port", "api_key_file", "restart"})
        return with_files_found(Profile(**own))


class LoadedGroup(Value):
    group: Group
    profiles: dict[str, Profile]

    @property
    def build(self) -> str:
        """One program serves them all. The checks say so if a member names another."""
        named = (one.build for one in self.profiles.values() if one.build != CURRENT)
        return next(named, CURRENT)


Servable = Profile | LoadedGroup


def profiles_in(name: str, servable: Servable) -> Mapping[str, Profile]:
    return servable.profiles if isinstance(servable, LoadedGroup) else {name: servable}


def _without_blanks(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value not in (None, "")}


def _nearest_key(typed: str) -> str:
    if typed in ("profiles", "models"):
        return "Did you mean members?"
    others = f"It has {listed(Group.model_fields)}. The rest is set in its members' profiles."
    return suggestion(typed, Group.model_fields) or others


def group_key(written: str) -> str:
    return normal_key(written, Group.model_fields)


def parse_group(text: str, path: Path) -> Group:
    text, table = table_in(text, path, "group-invalid")
    given = {group_key(key): value for key, value in table.items()}
    check_format(given.get("format"), Group.model_fields["format"].default, path, "group")
    written: dict[str, str] = {}
    for spelling in table:
        key = group_key(spelling)
        if key not in Group.model_fields:
            problem = f"there is no key {spelling!r}"
            raise invalid_at(text, path, spelling, problem, _nearest_key(key), "group-invalid")
        if written.setdefault(key, spelling) != spelling:
            problem = f"{key} is set twice"
            raise invalid_at(text, path, spelling, problem, "Remove one of them.", "group-invalid")
    try:
        return Group.model_validate({"members": ()} | _without_blanks(given))
    except ValidationError as failure:
        spelling = written.get(str(failure.errors()[0]["loc"][0]), "")
        problem, fix = first_problem(failure), "Correct that value."
        raise invalid_at(text, path, spelling, problem, fix, "group-invalid") from None


def _rendered(group: Group, earlier: str, path: Path) -> str:
    """Of an `earlier` text, only the values that differ are touched."""
    import tomlkit  # slow to load, and most commands only read

    before = parse_group(earlier, path).model_dump(mode="json") if earlier else {}
    earlier = table_in(earlier, path, "group-invalid")[0]
    document = tomlkit.parse(earlier.removesuffix("\n") + "\n" if earlier else "")
    written = {group_key(key): key for key in document}
    for key, value in group.model_dump(mode="json").items():
        if key in before and before[key] == value:
            continue
        if key in _ALWAYS_WRITTEN or value != Group.model_fields[key].default:
            document[written.get(key, key)] = value
        elif key in written:
            del document[written[key]]
    return tomlkit.dumps(document)


def is_group(name: str) -> bool:
    return name in group_names() and name not in profile_names()


def existing_group_path(name: str) -> Path:
    if name not in group_names():
        fix = suggestion(name, group_names()) or Fix.by("list-groups", "See which there are.")
        raise BadInput("group-missing", f"There is no group named {name}.", fix)
    return group_path(name)


def group_text(name: str) -> str:
    return read_text_to_rewrite(existing_group_path(name), "group", LARGEST)


def read_group(name: str) -> Group:
    path = existing_group_path(name)
    group, known = parse_group(read_text(path, "group", LARGEST), path), profile_names()
    if name in known:
        message = f"{name} is the name of both a group and a profile."
        raise BadInput("name-taken", message, f"Give {path} another name.")
    return group.replace(members=[as_stored(member, known) for member in group.members])


def load_group(name: str) -> LoadedGroup:
    group = read_group(name)
    if gone := [member for member in group.members if member not in profile_names()]:
        message = f"Group {name} names {listed(gone)}, but there is no such profile."
        rest = ",".join(member for member in group.members if member not in gone)
        fix = Fix.by("edit-group", "Correct its members.", name, members=rest or "PROFILES")
        raise BadInput("profile-missing", message, fix)
    return LoadedGroup(group=group, profiles={one: load_profile(one) for one in group.members})


def load_servable(name: str) -> Servable:
    return load_group(name) if is_group(name) else load_profile(name)


def list_groups() -> tuple[dict[str, Group], dict[str, Finding]]:
    """By name: the groups, and those that cannot be read."""
    groups, broken = {}, {}
    for name in group_names():
        try:
            groups[name] = read_group(name)
        except KilnError as failure:
            broken[name] = failure.finding
    return groups, broken


def list_servables() -> dict[str, Servable]:
    """The profiles that can be read, then the groups."""
    found: dict[str, Servable] = {**list_profiles()[0]}
    for name in group_names():
        with contextlib.suppress(KilnError):
            found[name] = load_group(name)
    return found


def groups_with(profile: str) -> list[str]:
    return [name for name, group in list_groups()[0].items() if profile in group.members]


def _with_known_members(group: Group, known_before: Sequence[str] = ()) -> Group:
    members = [as_stored(member, profile_names()) for member in group.members]
    for member in members:
        if member not in known_before:
            load_profile(member)
    return group.replace(members=members)


def create_group(name: str, group: Group) -> Group:
    checked_name(name, "group")
    with saving_lock():
        path, group = group_path(check_new_name(name)), _with_known_members(group)
        write_atomically(path, _rendered(group, "", path))
    return group


def edit_group(name: str, edits: Edits) -> Group:
    """Only these edits, into the file as it is now."""
    path = existing_group_path(name)
    with saving_lock():
        before = read_group(name)
        group = _with_known_members(before.changed(**edits), before.members)
        write_atomically(path, _rendered(group, group_text(name), path))
    return group


def save_group_text(name: str, text: str, opened: str) -> None:
    """Save a text that the user edited. What the file has gained since it was `opened` stays."""
    path = existing_group_path(name)
    group = _with_known_members(parse_group(text, path))
    with saving_lock():
        if (now := group_text(name)) != opened:
            before, theirs = dict(parse_group(opened, path)), parse_group(now, path)
            kept = {key: value for key, value in theirs if getattr(group, key) == before[key]}
            text = _rendered(group.replace(**kept), text, path)
        write_atomically(path, text)


def set_group_keys(name: str, api_keys: Sequence[str] | None) -> Group:
    """Replace a group's API keys, or with None take them away."""
    read_group(name)
    if api_keys is None:
        return edit_group(name, {"api_key_file": None})
    if not api_keys:
        raise BadInput("group-invalid", "No key was given.", "Give one on each line.")
    write_secrets(Secrets(api_keys=tuple(api_keys)), key_path(name), None)
    return edit_group(name, {"api_key_file": str(key_path(name))})
