"""A systemd user unit that runs a profile or a group through llamakiln."""

import contextlib
import getpass
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import platformdirs

from llamakiln import paths
from llamakiln.cuda import VISIBLE_DEVICES
from llamakiln.findings import BadInput, Finding, Fix, KilnError, Refused, note, warning
from llamakiln.findings.fix import Action
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Settings
from llamakiln.profiles.groups import LoadedGroup, Servable, load_servable, profiles_in
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import group_names, profile_names
from llamakiln.server.router import with_members_secrets
from llamakiln.server.servers import relative_path_in
from llamakiln.toolbox.files import checked_name, is_name, short_hash, write_atomically
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import is_secret, last_lines, listed
from llamakiln.transfer.units import unit_text
from llamakiln.values import Value

_MARK = "# Written by llamakiln autostart"
_SECONDS = 30
# A service has none of a shell's variables. These decide where things are, and which cards count.
_CARRIED = (
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "HF_HUB_OFFLINE", options.CACHE_VARIABLE),
    *("LD_LIBRARY_PATH", VISIBLE_DEVICES, "CUDA_DEVICE_ORDER"),
)


class Autostart(Value):
    name: str
    unit: str
    path: Path
    lingering: bool
    """Without it, it starts at login and stops at logout."""
    findings: tuple[Finding, ...] = ()

    @property
    def summary(self) -> str:
        return f"{self.name} will start {'at boot' if self.lingering else 'when you log in'}."


def unit_name(name: str) -> str:
    """Escaped as systemd does. An @ would make it a template."""
    checked_name(name, "profile")
    escaped = re.sub(rb"[^A-Za-z0-9_.-]", lambda byte: b"\\x%02x" % byte[0][0], name.encode())
    return f"llamakiln-{escaped.decode() if len(escaped) < 200 else short_hash(name)}.service"


def unit_path(name: str) -> Path:
    return platformdirs.user_config_path() / "systemd/user" / unit_name(name)


def _first_line() -> str:
    """Another LLAMAKILN_HOME may have a profile of the same name."""
    return f"{_MARK} ({short_hash(paths.config_dir())}), which replaces any edits."


def _begins_with(path: Path, words: str) -> bool:
    with contextlib.suppress(OSError):
        return path.read_bytes().startswith(words.encode())
    return False


def starts_at_boot(name: str) -> bool:
    path = unit_path(name)
    is_wanted = (path.parent / "default.target.wants" / path.name).is_symlink()
    return is_wanted and _begins_with(path, _first_line())


def autostarted() -> list[str]:
    names = {*profile_names(), *group_names()}
    return sorted(name for name in names if is_name(name) and starts_at_boot(name))


def _command(name: str) -> list[str]:
    return [sys.executable, "-P", "-m", "llamakiln", "run", name, "--unattended"]


def _variables() -> dict[str, str]:
    found = {name: os.environ[name] for name in _CARRIED if name in os.environ}
    if os.environ.get("LLAMAKILN_HOME"):  # it may be relative
        found["LLAMAKILN_HOME"] = str(paths.config_dir().parent)
    return {name: value for name, value in found.items() if not is_secret(name, value)}


def _systemctl(*arguments: str) -> None:
    outcome = run(["systemctl", "--user", *arguments], timeout=_SECONDS)
    if not outcome.ok:
        message = f"systemctl --user {arguments[0]} failed."
        raise Refused("systemd-failed", message, "", last_lines(outcome.output))


def _require_systemd(name: str) -> None:
    outcome = run(["systemctl", "--user", "daemon-reload"], timeout=_SECONDS)
    if outcome.ok:
        return
    assignments = [f"{key}={shlex.quote(value)}" for key, value in _variables().items()]
    cron = " ".join(["@reboot", *assignments, shlex.join(_command(name))])
    if not shutil.which("systemctl"):
        message = "This machine has no systemd."
        raise Refused("systemd-missing", message, f"Add this to your crontab instead: {cron}")
    fix = "Log in as this user, not through su or sudo. In WSL2, turn systemd on in /etc/wsl.conf."
    message = "No systemd is running for this user."
    instead = Fix(text=f"Or add this to your crontab: {cron}")
    raise Refused("systemd-missing", message, instead.after(fix), last_lines(outcome.output))


def _check_ours(path: Path) -> None:
    if os.path.lexists(path) and not _begins_with(path, _MARK):
        message = f"{path} was not written by llamakiln autostart, so it is left as it is."
        raise Refused("name-taken", message, "Remove or rename it.")


def enable(name: str) -> Autostart:
    """It starts nothing now."""
    servable, path = load_servable(name), unit_path(name)
    _require_systemd(name)
    _check_ours(path)
    floats = any(map(_needs_this_folder, profiles_in(name, servable).values()))
    service = [
        "Type=exec",
        "# llamakiln stops the server itself, and its supervisor deals with crashes.",
        "KillMode=mixed",
        "SuccessExitStatus=130",
    ]
    text = unit_text(
        _first_line(),
        [f"Description=llamakiln: {name}"],
        [_command(name)],
        _variables(),
        Path.cwd() if floats else None,
        service,
    )
    was_there = path.exists()
    write_atomically(path, text)
    try:
        _systemctl("enable", path.name)
    except KilnError:
        if not was_there:
            path.unlink()
        raise
    lingering = _lingers()
    findings = [*([] if lingering else [_no_lingering()]), *_concerns(name, servable)]
    if floats:
        findings.append(note("folder-assumed", f"Its relative paths start from {Path.cwd()}."))
    return Autostart(name=name, unit=path.name, path=path, lingering=lingering, findings=findings)


def disable(name: str) -> bool:
    """Whether there was a unit. A running server stays."""
    path = unit_path(name)
    if not os.path.lexists(path):
        if name not in (*profile_names(), *group_names()):
            load_servable(name)  # says which name was meant
        return False
    _check_ours(path)
    # By hand, so that it works where no manager runs just now.
    (path.parent / "default.target.wants" / path.name).unlink(missing_ok=True)
    path.unlink()
    run(["systemctl", "--user", "daemon-reload"], timeout=_SECONDS)
    return True


def _needs_this_folder(profile: Profile) -> bool:
    return not profile.settings.cwd and bool(relative_path_in(profile.settings))


def _lingers() -> bool:
    user = getpass.getuser()
    answer = run(["loginctl", "show-user", user, "--property=Linger"], timeout=_SECONDS)
    return "yes" in answer.stdout or Path("/var/lib/systemd/linger", user).exists()


def _no_lingering() -> Finding:
    message = "Lingering is off, so it starts when you log in, and stops when you log out."
    command = f"loginctl enable-linger {shlex.quote(getpass.getuser())}"
    fix = Fix(text="To have it start at boot and stay, run", command=command)
    return warning("lingering-off", message, fix)


def _served_as(name: str, servable: Servable) -> Settings:
    if isinstance(servable, LoadedGroup):
        return with_members_secrets(name, servable)[0].settings
    return servable.settings


def _concerns(name: str, servable: Servable) -> list[Finding]:
    found, settings, rivals = [], _served_as(name, servable), []
    for other in autostarted():
        with contextlib.suppress(BadInput):
            if other != name and _served_as(other, load_servable(other)).port == settings.port:
                rivals.append(other)
    if rivals:
        message = f"{listed(rivals)} also starts at boot on port {settings.port}, so one will fail."
        fix = Fix.by("no-autostart", "Give one another port, or leave it out.", rivals[0])
        found.append(warning("port-in-use", message, fix))
    inherited = (options.KEY_VARIABLE, *options.API_KEY_FILE.variables)
    if options.API_KEY_FILE not in settings and any(map(os.environ.get, inherited)):
        message = "The API key in your environment is not put in the unit, so it will ask for none."
        action: Action = "make-group-key" if isinstance(servable, LoadedGroup) else "make-key"
        found.append(warning("secret-left-out", message, Fix.by(action, "Give it one.", name)))
    return found
