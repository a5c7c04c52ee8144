"""The file of a profile or a group: its text, and renaming or removing all of that name."""

import contextlib
from pathlib import Path

from llamakiln.findings import Finding, Fix, KilnError, Refused
from llamakiln.launch import autostart
from llamakiln.profiles import groups, saved
from llamakiln.profiles.groups import edit_group, groups_with, is_group, read_group
from llamakiln.profiles.secrets import copied_keys_path, key_path, secret_env_path
from llamakiln.server.history import rename_history, running_server
from llamakiln.server.servers import group_serving
from llamakiln.store.results import rename_profile_in_results
from llamakiln.toolbox.files import checked_name, write_atomically
from llamakiln.toolbox.text import listed


def path_of(name: str) -> Path:
    return groups.existing_group_path(name) if is_group(name) else saved.existing_path(name)


def text_of(name: str) -> str:
    return groups.group_text(name) if is_group(name) else saved.profile_text(name)


def save_text(name: str, text: str, opened: str) -> None:
    if is_group(name):
        groups.save_group_text(name, text, opened)
    else:
        saved.save_text(name, text, opened)


def _check_stopped(name: str, why: str) -> None:
    if server := running_server(name) or group_serving(name):
        where = "" if server.profile == name else f" in {server.profile}"
        fix = Fix.by("stop", "Stop it first.", server.profile)
        raise Refused("profile-running", f"{name} is running{where}, and {why}.", fix)


def check_removable(name: str) -> None:
    path_of(name)
    _check_stopped(name, "its server needs its settings and its key")
    if holders := groups_with(name):
        rest = ",".join(one for one in read_group(holders[0]).members if one != name)
        fix = Fix.by("edit-group", "Take it out first.", holders[0], members=rest)
        if not rest:
            fix = Fix.by("remove-group", "Remove the group first.", holders[0])
        raise Refused("profile-in-group", f"{name} is a member of {listed(holders)}.", fix)


def remove(name: str) -> None:
    """A group's members stay."""
    check_removable(name)
    if autostart.starts_at_boot(name):
        autostart.disable(name)
    saved.delete_saved(path_of(name))


def rename(name: str, new_name: str) -> list[Finding]:
    """Its keys, its runs, its place in groups and its start at boot go with it."""
    path, edit = path_of(name), edit_group if is_group(name) else saved.edit_profile
    _check_stopped(name, "its server goes by that name")
    own = read_group(name).router if is_group(name) else saved.load_profile(name)
    holders, at_boot = groups_with(name), autostart.starts_at_boot(name)
    with saved.saving_lock():
        saved.check_new_name(checked_name(new_name, "profile"))
        path.rename(path.with_stem(new_name))
    for group in holders:
        members = [new_name if one == name else one for one in read_group(group).members]
        edit_group(group, {"members": members})
    for key, path_for in (("api_key_file", key_path), ("secret_env_file", secret_env_path)):
        old, new = path_for(name), path_for(new_name)
        if getattr(own, key) == str(old) and old.exists():
            write_atomically(new, old.read_bytes(), private=True)
            edit(new_name, {key: str(new)})
            if not saved.is_named(old):
                old.unlink()
    copied_keys_path(name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        rename_history(name, new_name)
        rename_profile_in_results(name, new_name)
    if not at_boot:
        return []
    autostart.disable(name)
    try:
        return list(autostart.enable(new_name).findings)
    except KilnError as failure:
        message = f"{new_name} no longer starts at boot. {failure.finding.message}"
        fix = Fix.by("autostart", "Have it do so again.", new_name)
        return [failure.finding.as_warning().replace(message=message, fix=fix)]
