"""API keys and tokens, kept in files that only their owner can read."""

import contextlib
import json
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from llamakiln import paths
from llamakiln.findings import BadInput
from llamakiln.llamacpp.settings import arguments_in, as_written
from llamakiln.profiles.profile import Profile
from llamakiln.toolbox.documents import read_document
from llamakiln.toolbox.files import checked_name, read_text, write_atomically
from llamakiln.toolbox.text import is_secret_name
from llamakiln.values import Value

KEY_VARIABLE = "LLAMA_API_KEY"
_TOKEN_FLAGS = {"-hft": "HF_TOKEN", "--hf-token": "HF_TOKEN"}


class SecretVariables(Value):
    format: int = 1
    variables: dict[str, str] = {}


def keys_dir() -> Path:
    return paths.config_dir() / "keys"


def key_path(name: str) -> Path:
    return keys_dir() / f"{checked_name(name, 'profile')}.key"


def secret_env_path(name: str) -> Path:
    return keys_dir() / f"{checked_name(name, 'profile')}.json"


def new_key() -> str:
    return "sk-" + secrets.token_urlsafe(32)


def read_keys(path: Path) -> list[str]:
    lines = read_text(path, "file of API keys").splitlines()
    return [line for line in lines if line.strip() and not line.startswith("#")]


def read_secret_env(path: Path) -> dict[str, str]:
    return read_document(path, SecretVariables, "file of secret variables").variables


def write_private(path: Path, content: str) -> Path:
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if path.read_text() == content and not path.stat().st_mode & 0o077:
            return path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.parent.chmod(0o700)
    write_atomically(path, content, private=True)
    return path


def write_keys(path: Path, keys: Sequence[str]) -> Path:
    """In llama.cpp's own format: one key on each line, and nothing else."""
    if any(key.startswith("#") or len(key.splitlines()) != 1 for key in keys):
        raise BadInput(
            "profile-invalid",
            "An API key cannot start with # or span lines: llama.cpp would not read it.",
            "Choose another key.",
        )
    return write_private(path, "".join(f"{key}\n" for key in dict.fromkeys(keys)))


def split_secrets(profile: Profile) -> tuple[Profile, list[str], dict[str, str]]:
    """The profile without any secret, its API keys, and its secret variables."""
    env, kept = dict(profile.env), []
    given = [env.pop(KEY_VARIABLE, "")]
    for option in arguments_in(profile.args):
        if option.flag == "--api-key" and option.values:
            given += option.values
        elif option.flag in _TOKEN_FLAGS and option.values:
            env[_TOKEN_FLAGS[option.flag]] = option.value
        else:
            kept.append(option)
    keys = [key for listing in given for key in listing.split(",") if key]
    hidden = {
        name: value
        for name, value in env.items()
        if value and (is_secret_name(name) or set(keys) & set(re.split(r"[\s,=\"']", value)))
    }
    public = {name: value for name, value in env.items() if name not in hidden}
    return profile.replace(args=as_written(kept), env=public), keys, hidden


def put_away_secrets(name: str, profile: Profile) -> Profile:
    """Move secrets into this profile's own private files, and refer to those."""
    profile, keys, hidden = split_secrets(profile)
    if profile.api_key_file:
        held = profile.path(profile.api_key_file)
        if held.parent == keys_dir() and held.is_file():
            keys = keys or read_keys(held)  # a copy must outlive the profile it was made from
        elif keys and held.parent != keys_dir():
            profile = profile.replace(args=(*profile.args, "--api-key-file", profile.api_key_file))
    if keys:
        profile = profile.replace(api_key_file=str(write_keys(key_path(name), keys)))
    if profile.secret_env_file:
        held = profile.path(profile.secret_env_file)
        if held.is_file() and (hidden or held.parent == keys_dir()):
            hidden = read_secret_env(held) | hidden
    if hidden:
        content = json.dumps(SecretVariables(variables=hidden).model_dump(), indent=2) + "\n"
        path = write_private(secret_env_path(name), content)
        profile = profile.replace(secret_env_file=str(path))
    return profile
