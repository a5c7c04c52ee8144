"""The user's profiles, one TOML file each, and the starters that ship with the product."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from llamakiln import paths
from llamakiln.findings import BadInput, Finding, KilnError, Refused
from llamakiln.findings.errors import from_os_error
from llamakiln.profiles.file import parse_profile, render_profile
from llamakiln.profiles.profile import Profile, lifted, names_a_model
from llamakiln.profiles.secrets import (
    key_path,
    put_away_secrets,
    secret_env_path,
    split_secrets,
    write_keys,
)
from llamakiln.toolbox.files import checked_name, is_name, read_text, unused_name, write_atomically
from llamakiln.toolbox.text import MIB, suggestion
from llamakiln.values import Value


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


def _lock() -> FileLock:
    profiles_dir().mkdir(parents=True, exist_ok=True)
    return FileLock(profiles_dir() / ".lock")


def existing_path(name: str) -> Path:
    path = profile_path(name)
    if not (path.exists() or path.is_symlink()):
        fix = suggestion(name, profile_names()) or "See them with: llamakiln profile list"
        raise BadInput("profile-missing", f"There is no profile named {name}.", fix)
    return path


def profile_text(name: str) -> str:
    return read_text(existing_path(name), "profile", limit=1 * MIB)


def load_profile(name: str) -> Profile:
    """Never holds a secret: one typed into the file is put away, and the file made private."""
    path = profile_path(name)
    profile = parse_profile(profile_text(name), path)
    if split_secrets(profile)[0] == profile:
        return profile
    with contextlib.suppress(OSError):
        path.chmod(0o600)
    return put_away_secrets(name, profile)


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
    if profile_path(name).exists():
        fix = f"Choose another name, or first run: llamakiln profile remove {name}"
        raise Refused("name-taken", f"A profile named {name} already exists.", fix)
    return name


def free_name(wanted: str) -> str:
    """`wanted` made safe, or the first of wanted-2, wanted-3… that is not taken."""
    safe = "".join(sign if is_name(f"a{sign}") else "-" for sign in wanted)[:48].strip(".+@-")
    return unused_name(safe or "profile", profile_names())


def save_profile(name: str, profile: Profile) -> Profile:
    """Create or update, keeping the file's comments. Returns what was saved, secrets put away."""
    path = profile_path(name)
    with _lock():
        return _write(name, profile, profile_text(name) if path.exists() else "")


def update_profile(name: str, change: Callable[[Profile], Profile]) -> Profile:
    """Read, change and save in one turn, so that two writers cannot undo each other."""
    existing_path(name)
    with _lock():
        return _write(name, change(load_profile(name)), profile_text(name))


def set_keys(name: str, api_keys: Sequence[str] | None) -> Profile:
    """Replace a profile's API keys, or with None take them away."""
    if api_keys is not None and not api_keys:
        raise BadInput("profile-invalid", "No key was given.", "Give one on each line.")

    def change(profile: Profile) -> Profile:
        path = str(write_keys(key_path(name), api_keys)) if api_keys else None
        return lifted(profile, ("api_key_file",)).replace(api_key_file=path)

    return update_profile(name, change)


def create_profile(name: str, profile: Profile, like: str = "") -> Profile:
    """Refuses a name that is taken. `like` is a text whose comments and layout to start from."""
    checked_name(name, "profile")
    with _lock():
        return _write(check_new_name(name), profile, like)


def save_text(name: str, text: str) -> Profile:
    """Replace a profile's file with a text that the user edited, if it is valid."""
    with _lock():
        return _write(name, parse_profile(text, profile_path(name)), text)


def _write(name: str, profile: Profile, earlier: str) -> Profile:
    if not names_a_model(profile):
        fix = "Give it a model's path, or a Hugging Face repository."
        raise BadInput("profile-invalid", f"Profile {name} names no model.", fix)
    path = profile_path(name)
    parse_profile(earlier, path, needs_model=False)  # before any key file is touched
    profile = put_away_secrets(name, profile)
    write_atomically(path, render_profile(profile, earlier, path))
    return profile


def duplicate_profile(name: str, new_name: str) -> Profile:
    return create_profile(new_name, load_profile(name), like=profile_text(name))


def remove_profile(name: str) -> None:
    """Its private files go too, unless another profile names them."""
    path = existing_path(name)
    with _lock():
        path.unlink()
        own = [key for key in (key_path(name), secret_env_path(name)) if key.exists()]
        for other in profile_names() if own else ():
            with contextlib.suppress(KilnError):
                text = profile_text(other)
                own = [key for key in own if f"/{key.name}" not in text]
        for key in own:
            key.unlink(missing_ok=True)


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
        fix = suggestion(name, by_name) or "See them with: llamakiln profile starters"
        raise BadInput("profile-missing", f"There is no starter named {name}.", fix)
    return by_name[name]
