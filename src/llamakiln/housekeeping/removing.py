"""Removing builds, but never one that something uses."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path
from typing import get_args

import psutil

from llamakiln.findings import Fix, KilnError, Refused
from llamakiln.profiles.saved import list_profiles, profile_path
from llamakiln.server.pausing import Occasion, paused_for
from llamakiln.server.servers import list_servers
from llamakiln.store import builds
from llamakiln.toolbox.files import folder_size
from llamakiln.toolbox.text import listed
from llamakiln.values import Value

_ALL_THE_SAME = Fix.by("retry", "Or remove it all the same.", force="")


class Pruning(Value):
    removed: dict[str, int]
    """The bytes that each takes."""
    kept: dict[str, str]
    """Why each stays."""

    @property
    def freed(self) -> int:
        return sum(self.removed.values())


def running_users() -> dict[str, list[str]]:
    """By build, what needs it now: our servers and other work, and the user's own scripts."""
    users: defaultdict[str, list[str]] = defaultdict(list)
    ours: set[int] = set()
    for server in list_servers():
        users[server.build].append(f"the running server {server.profile}")
        ours |= server.process.family() if server.process else set()
    for occasion in get_args(Occasion):
        with contextlib.suppress(KilnError):
            for launch in paused_for(occasion).launches:
                users[launch.build].append(f"the server {launch.profile}, stopped for a {occasion}")
    for name in builds.build_names():
        if claims := builds.claims_on(name):
            users[name] += claims
    store = builds.builds_dir().resolve()
    for process in psutil.process_iter(["exe"]):
        program = Path(process.info["exe"] or "/")
        if process.pid not in ours and program.is_relative_to(store):
            users[program.relative_to(store).parts[0]].append(f"process {process.pid}")
    return users


def profile_users() -> dict[str, list[str]]:
    """By build, the profiles that name it. One that cannot be read holds any that it mentions."""
    users: defaultdict[str, list[str]] = defaultdict(list)
    profiles, broken = list_profiles()
    for name, profile in profiles.items():
        users[profile.build].append(f"the profile {name}")
    for name in broken:
        text = None
        with contextlib.suppress(OSError):
            text = profile_path(name).read_bytes().replace(b"\0", b"")
        for build in builds.build_names():
            if text is None or os.fsencode(build) in text:
                users[build].append(f"the unreadable profile {name}")
    return users


def check_removable(name: str, *, force: bool = False) -> str:
    """The build's own name. Force overrides everything but what is running."""
    name = builds.existing_name(name)
    if running := running_users().get(name):
        raise builds.in_use_by(name, running)
    if force:
        return name
    if profiles := profile_users().get(name):
        message = f"{name} is used by {listed(profiles)}."
        raise Refused("build-in-use", message, _ALL_THE_SAME.after("Choose another build there."))
    if name == builds.current_name() and len(builds.build_names()) > 1:
        fix = _ALL_THE_SAME.after(Fix.by("use-build", "Make another one current first."))
        raise Refused("build-in-use", f"{name} is the current build.", fix)
    return name


def consequences_of_removing(name: str) -> list[str]:
    """What to say before removing a build by force, in sentences."""
    check_removable(name, force=True)
    said = []
    if profiles := profile_users().get(name):
        said.append(f"It is used by {listed(profiles)}.")
    if name == builds.current_name():
        said.append(f"It is current; afterwards {builds.previous_name() or 'no build'} will be.")
    return said


def remove(name: str, *, force: bool = False) -> str:
    name = check_removable(name, force=force)
    builds.remove_build(name)
    return name


def plan_pruning(keep: int = 1) -> Pruning:
    """What `prune` would do. The `keep` newest builds stay, used or not."""
    readable, broken = builds.list_builds()
    kept = {build.name: "among the newest" for build in readable[:keep]}
    kept |= dict.fromkeys(broken, "cannot be read; remove it by name")
    if previous := builds.previous_name():
        kept[previous] = "where a rollback would go"
    running, profiles = running_users(), profile_users()
    for name in builds.build_names():
        if users := [*running.get(name, ()), *profiles.get(name, ())]:
            kept[name] = f"used by {listed(users)}"
    if current := builds.current_name():
        kept[current] = "current"
    removed = {build.name: folder_size(build.path) for build in readable if build.name not in kept}
    return Pruning(removed=removed, kept=kept)


def prune(agreed: Pruning, keep: int = 1) -> Pruning:
    """Remove what was agreed to, less anything that has come into use since."""
    now = plan_pruning(keep)
    removed, kept = {}, dict(now.kept)
    for name in (name for name in now.removed if name in agreed.removed):
        try:
            builds.remove_build(name)
            removed[name] = now.removed[name]
        except Refused:  # claimed while those before it were being deleted
            kept[name] = "in use"
    return Pruning(removed=removed, kept=kept)
