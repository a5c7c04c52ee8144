"""The user's profiles, one TOML file each, and the starters that ship with the product."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from llamakiln import paths
from llamakiln.findings import BadInput, Finding, Fix, KilnError, Refused
from llamakiln.findings.errors import from_os_error
from llamakiln.profiles.file import parse_profile, render_profile
from llamakiln.profiles.profile import Edits, Profile, Secrets
from llamakiln.profiles.secrets import (
    copied_keys_path,
    key_path,
    secret_env_path,
    seems_to_hold_secret,
    with_files_found,
    with_secrets_apart,
    write_secrets,
)
from llamakiln.toolbox.files import (
    as_stored,
    check_size,
    checked_name,
    is_name,
    read_text,
    read_text_to_rewrite,
    unused_name,
    write_atomically,
)
from llamakiln.toolbox.text import MIB, suggestion
from llamakiln.values import Value

LARGEST = 1 * MIB


class Starter(Value):
    name: str
    summary: str
    profile: Profile
    text: str


def profiles_dir() -> Path:
    return paths.config_dir() / "profiles"


def profile_path(name: str) -> Path:
    return profiles_dir() / f"{checked_name(name, 'profile')}.toml"


def profile_names() -> list[str]:
    return sorted(path.stem for path in profiles_dir().glob("[!.]*.toml"))


def groups_dir() -> Path:
    return paths.config_dir() / "groups"


def group_path(name: str) -> Path:
    return groups_dir() / f"{checked_name(name, 'group')}.toml"


def group_names() -> list[str]:
    """Groups and profiles are started by name, so no two of them share one."""
    return sorted(path.stem for path in groups_dir().glob("[!.]*.toml"))


def saving_lock() -> FileLock:
    profiles_dir().mkdir(parents=True, exist_ok=True)
    return FileLock(profiles_dir() / ".lock")


def existing_path(name: str) -> Path:
    path = profile_path(name)
    if not (path.exists() or path.is_symlink()):
        if name in group_names():
            fix: Fix | str = Fix.by("show-group", "See its members.", name)
            raise BadInput("profile-missing", f"{name} is a group, not a profile.", fix)
        fix = suggestion(name, [*profile_names(), *group_names()]) or Fix.by(
            "list-profiles", "See which there are."
        )
        raise BadInput("profile-missing", f"There is no profile named {name}.", fix)
    return path


def profile_text(name: str) -> str:
    """To change or copy."""
    return read_text_to_rewrite(existing_path(name), "profile", LARGEST)


def load_profile(name: str) -> Profile:
    """Leaves the text as it is. A secret that was typed into it is set apart, and shows nowhere."""
    path = existing_path(name)
    try:
        profile = with_files_found(parse_profile(read_text(path, "profile", LARGEST), path))
    except BadInput:
        guard_secrets(name)  # it cannot be launched or saved, which would do that
        raise
    if "\N{REPLACEMENT CHARACTER}" in repr(profile):
        profile_text(name)  # refuses stray bytes, which only a comment can do without
    return with_secrets_apart(name, profile) if profile.has_secrets else profile


def guard_secrets(name: str) -> None:
    """Close the file to other users, if a secret was typed into it."""
    with contextlib.suppress(KilnError, OSError):
        path = profile_path(name)
        mode = path.stat().st_mode
        if mode & 0o077 and seems_to_hold_secret(read_text(path, "profile", LARGEST)):
            path.chmod(mode & 0o700)


def edit_profile(name: str, edits: Edits, *, unless_changed_from: Profile | None = None) -> Profile:
    """The one way to save: only these edits, into the file as it is now."""
    existing_path(name)
    with saving_lock():
        profile = load_profile(name)
        if unless_changed_from not in (None, profile):
            message = f"{name} has been edited since this fix was worked out."
            raise Refused("profile-changed", message, "Launch it again. Nothing was changed.")
        return _write(name, profile.changed(**edits), profile_text(name))


def list_profiles() -> tuple[dict[str, Profile], dict[str, Finding]]:
    """By name: the profiles, and those that cannot be read."""
    profiles, broken = {}, {}
    for name in profile_names():
        try:
            profiles[name] = load_profile(name)
        except KilnError as failure:
            broken[name] = failure.finding
        except OSError as failure:
            broken[name] = from_os_error(failure).finding
    return profiles, broken


def check_new_name(name: str) -> str:
    if profile_path(as_stored(name, profile_names())).exists():
        fix = Fix.by("remove-profile", "Choose another name, or remove that one first.", name)
        raise Refused("name-taken", f"A profile named {name} already exists.", fix)
    if as_stored(name, group_names()) in group_names():
        raise Refused("name-taken", f"A group named {name} already exists.", "Choose another name.")
    return name


def free_name(wanted: str) -> str:
    """`wanted` made safe, or the first of wanted-2, wanted-3… that is not taken."""
    safe = "".join(sign if is_name(f"a{sign}") else "-" for sign in wanted)[:48].strip(".+@-")
    taken = [*profile_names(), *group_names()]
    return unused_name(as_stored(safe, taken) if is_name(safe) else "profile", taken)


def set_keys(name: str, api_keys: Sequence[str] | None) -> Profile:
    """Replace a profile's API keys, or with None take them away."""
    if api_keys is None:
        return edit_profile(name, {"api_key_file": None})
    if not api_keys:
        raise BadInput("profile-invalid", "No key was given.", "Give one on each line.")
    secrets = load_profile(name).secrets.replace(api_keys=api_keys)
    return edit_profile(name, {"api_key_file": None, "secrets": secrets})


def create_profile(name: str, profile: Profile, like: str = "") -> Profile:
    """Refuses a name that is taken. `like` is a text whose comments and layout to start from."""
    checked_name(name, "profile")
    with saving_lock():
        return _write(check_new_name(name), profile, like)


def save_text(name: str, text: str, opened: str | None = None) -> Profile:
    """Save a text that the user edited. What the file has gained since it was `opened` stays."""
    path = profile_path(name)
    profile = parse_profile(text, path)
    with saving_lock():
        if opened is not None and (now := profile_text(name)) != opened:
            before = parse_profile(opened, path, needs_model=False)
            ours, theirs = before.edits_to(profile), before.edits_to(parse_profile(now, path))
            profile = profile.changed(**{key: theirs[key] for key in theirs.keys() - ours.keys()})
        return _write(name, profile, text)


def _write(name: str, profile: Profile, earlier: str) -> Profile:
    if not profile.settings.names_a_model:
        fix = "Give it a model's path, or a Hugging Face repository."
        raise BadInput("profile-invalid", f"Profile {name} names no model.", fix)
    profile = with_secrets_apart(name, profile)
    text = render_profile(profile, earlier, profile_path(name))  # before any key file is touched
    check_size(profile_path(name), text, LARGEST)
    write_secrets(profile.secrets, key_path(name), secret_env_path(name))
    write_atomically(profile_path(name), text, private=seems_to_hold_secret(text))
    return profile.replace(secrets=Secrets())


def keep_secrets(name: str, secrets: Secrets) -> None:
    """Before a profile is used: write the secrets that were typed into it, and make it private."""
    if secrets != Secrets():
        write_secrets(secrets, key_path(name), secret_env_path(name))
    guard_secrets(name)


def duplicate_profile(name: str, new_name: str, edits: Edits | None = None) -> Profile:
    return create_profile(
        new_name, load_profile(name).changed(**edits or {}), like=profile_text(name)
    )


def delete_saved(path: Path) -> None:
    """A profile's file or a group's. Its private files go too, unless another names them."""
    name = path.stem
    with saving_lock():
        path.unlink()
        own = [key for key in (key_path(name), secret_env_path(name)) if key.exists()]
        for key in (*(key for key in own if not is_named(key)), copied_keys_path(name)):
            key.unlink(missing_ok=True)


def is_named(private_file: Path) -> bool:
    """By any profile or group, readable or not."""
    for path in (*profiles_dir().glob("[!.]*.toml"), *groups_dir().glob("[!.]*.toml")):
        with contextlib.suppress(KilnError):
            if f"/{private_file.name}" in read_text(path, "profile", LARGEST):
                return True
    return False


def starters() -> list[Starter]:
    """Settings for common uses, each waiting for a model."""
    found = []
    for path in sorted(paths.bundled("profiles").glob("*.toml")):
        text = read_text(path, "starter profile")
        summary = text.partition("\n")[0].lstrip("# ")
        profile = parse_profile(text, path).replace(model=None)
        found.append(Starter(name=path.stem, summary=summary, profile=profile, text=text))
    return found


def get_starter(name: str) -> Starter:
    by_name = {starter.name: starter for starter in starters()}
    if name not in by_name:
        fix = suggestion(name, by_name) or Fix.by("list-starters", "See which there are.")
        raise BadInput("profile-missing", f"There is no starter named {name}.", fix)
    return by_name[name]
