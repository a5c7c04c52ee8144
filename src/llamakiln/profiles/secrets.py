"""API keys and tokens, kept in files that only their owner can read."""

import contextlib
import re
import secrets
from pathlib import Path

from llamakiln import paths
from llamakiln.findings import BadInput, KilnError
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Argument
from llamakiln.profiles.profile import Profile, Secrets
from llamakiln.toolbox.documents import read_document
from llamakiln.toolbox.files import checked_name, read_bytes, read_text, write_atomically
from llamakiln.toolbox.text import is_secret, without_credentials
from llamakiln.values import Value

_KEY_FILE = "file of API keys"
_SETTING = re.compile(r"""(?<![\w-])([\w-]+)["']? *= *["']?([^\s"']+)""")
_FLAG = re.compile(r"(?<![\w-])--?[A-Za-z][\w-]*")


class SecretVariables(Value):
    format: int = 1
    variables: dict[str, str] = {}


def keys_dir() -> Path:
    return paths.config_dir() / "keys"


def key_path(name: str) -> Path:
    return keys_dir() / f"{checked_name(name, 'profile')}.key"


def copied_keys_path(name: str) -> Path:
    """For keys that a launch takes from the environment, or from a file that would be misread."""
    return paths.state_dir() / "keys" / key_path(name).name


def secret_env_path(name: str) -> Path:
    return keys_dir() / f"{checked_name(name, 'profile')}.json"


def new_key() -> str:
    return "sk-" + secrets.token_urlsafe(32)


def read_keys(path: Path) -> list[str]:
    lines = (line.strip() for line in read_text(path, _KEY_FILE).split("\n"))
    keys = [line for line in lines if line and not line.startswith("#")]
    if not all(map(_can_be_sent, keys)):
        message = f"{path} is not a {_KEY_FILE}: it holds characters that no request could send."
        raise BadInput("file-invalid", message, "Write one key on each line, as plain text.")
    return keys


def _can_be_sent(key: str) -> bool:
    return key.isprintable() and "\N{REPLACEMENT CHARACTER}" not in key


def is_misread(key_file: Path) -> bool:
    """llama.cpp takes a byte-order mark, a CR or a blank at either end for part of the key."""
    with contextlib.suppress(KilnError):
        lines = read_bytes(key_file, _KEY_FILE).split(b"\n")
        theirs = [line for line in lines if line and not line.startswith(b"#")]
        return theirs != [key.encode() for key in read_keys(key_file)]
    return False


def key_files_of(profile: Profile) -> list[Path]:
    """Those that it names, less the one that is still to be written."""
    settings = profile.settings
    files = [settings.path(one) for one in settings.texts(options.API_KEY_FILE) if one]
    return files[1:] if profile.secrets.api_keys and profile.api_key_file else files


def read_secret_env(path: Path) -> dict[str, str]:
    return read_document(path, SecretVariables, "file of secret variables").variables


def _write_private(path: Path, content: str) -> None:
    with contextlib.suppress(OSError):
        if path.read_bytes() == content.encode() and not path.stat().st_mode & 0o077:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.parent.chmod(0o700)
    write_atomically(path, content, private=True)


def seems_to_hold_secret(text: str) -> bool:
    """Of a profile's text, which need not be valid."""
    settings = _SETTING.findall(text)
    if any(is_secret(name.replace("-", "_").upper(), value) for name, value in settings):
        return True
    for flag in _FLAG.findall(text):
        option = options.meant_by(flag)
        if option in (options.API_KEY, options.TOKEN) or Argument(flag).is_named_secret:
            return True
    return without_credentials(text) != text


def with_files_found(profile: Profile) -> Profile:
    """Its private files are named by their whole path, which a move of our folders outdates."""
    for key in ("api_key_file", "secret_env_file"):
        named = Path(getattr(profile, key) or "")
        if named.is_absolute() and (moved := paths.after_a_move(named, keys_dir())) != named:
            profile = profile.replace(**{key: str(moved)})
    return profile


def with_secrets_apart(name: str, profile: Profile) -> Profile:
    """The profile as it will be stored, naming its own private files. Nothing is written yet."""
    profile = with_files_found(profile)
    args, env, typed = profile.without_secrets()
    keys = typed.api_keys or profile.secrets.api_keys
    variables = profile.secrets.variables | typed.variables
    key_file, env_file = profile.api_key_file, profile.secret_env_file
    if key_file:
        held = profile.settings.path(key_file)
        if not keys and _is_anothers(held, key_path(name)):
            keys = tuple(read_keys(held))
        elif keys and held.parent != keys_dir():
            args = (*args, options.API_KEY_FILE.flag, key_file)
    if env_file:
        held = profile.settings.path(env_file)
        if (variables and held.is_file()) or _is_anothers(held, secret_env_path(name)):
            variables = read_secret_env(held) | variables
    return profile.replace(
        args=args,
        env=env,
        api_key_file=str(key_path(name)) if keys else key_file,
        secret_env_file=str(secret_env_path(name)) if variables else env_file,
        secrets=Secrets(api_keys=keys, variables=variables),
    )


def _is_anothers(held: Path, own: Path) -> bool:
    """A copy of a profile must outlive the one that it was made from."""
    return held.parent == keys_dir() and held != own and held.is_file()


def write_secrets(secrets: Secrets, key_file: Path | None, env_file: Path | None) -> None:
    """Keys go in llama.cpp's own format: one on each line, and nothing else."""
    if any(key.startswith("#") or not _can_be_sent(key) for key in secrets.api_keys):
        raise BadInput(
            "profile-invalid",
            "An API key cannot start with #, span lines or hold control characters.",
            "Choose another key.",
        )
    if secrets.api_keys and key_file:
        _write_private(key_file, "".join(f"{key}\n" for key in dict.fromkeys(secrets.api_keys)))
    if secrets.variables and env_file:
        document = SecretVariables(variables=secrets.variables).model_dump_json(indent=2)
        _write_private(env_file, f"{document}\n")


def api_keys_of(profile: Profile) -> list[str]:
    """Whether they have been written yet or not. Likewise `secret_variables_of`."""
    waiting = profile.without_secrets()[2].api_keys or profile.secrets.api_keys
    file = profile.settings.file(options.API_KEY_FILE)
    return list(waiting) if waiting or not file else read_keys(file)


def secret_variables_of(profile: Profile) -> dict[str, str]:
    waiting = profile.secrets.variables | profile.without_secrets()[2].variables
    if profile.secrets.variables or not profile.secret_env_file:
        return waiting
    return read_secret_env(profile.settings.path(profile.secret_env_file)) | waiting
