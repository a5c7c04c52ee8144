"""docker run, and how a container's paths and ports map onto this machine's."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from llamakiln.findings import warning
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import DEFAULT_PORT, Settings, arguments_in, as_written
from llamakiln.transfer.command import (
    Command,
    Container,
    read_beside,
    server_arguments,
    settings_in,
    unsupported,
)
from llamakiln.transfer.shell.scope import why_unknown

ENGINES = ("docker", "podman", "nerdctl")
_SWITCHES = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|replace|quiet"
    r"|publish-all|no-healthcheck|oom-kill-disable)"
)


def from_run(words: Sequence[str], outer: Mapping[str, str]) -> Command | None:
    """`words` follow the engine's name. None if they start no llama.cpp image."""
    if "run" not in words[:2]:
        return None
    rest, given = list(words[words.index("run") + 1 :]), dict[str, list[str]]()
    while rest and rest[0].startswith("-"):
        option, equals, value = rest.pop(0).partition("=")
        if not equals and not _SWITCHES.fullmatch(option) and rest:
            value = rest.pop(0)
        given.setdefault(option, []).append(value)

    def values(*names: str) -> list[str]:
        return [value for name in names for value in given.get(name, ())]

    argv = arguments_of(rest[0], values("--entrypoint") + rest[1:]) if rest else None
    if argv is None:
        return None
    env: dict[str, str] = {}
    for path in values("--env-file"):
        env |= env_file(path, None)
    mounts = values("-v", "--volume")
    for mount in values("--mount"):
        parts = {key: value for key, _, value in (p.partition("=") for p in mount.split(","))}
        inside = parts.get("target") or parts.get("dst") or parts.get("destination")
        mounts.append(f"{parts.get('source') or parts.get('src')}:{inside}")
    container = Container(
        mounts=mounts_of(mounts, "."),
        ports=ports_of(values("-p", "--publish")),
        host_network="host" in values("--network", "--net"),
        cards="".join(values("--gpus")).strip('"').partition("device=")[2],
    )
    env |= variables_of(values("-e", "--env"), outer)
    restart = any(policy != "no" for policy in values("--restart"))
    return Command("", argv, env, restart=restart, container=container)


def arguments_of(image: str, command: Sequence[str]) -> tuple[str, ...] | None:
    """The server's arguments, given an image and what it is told to run."""
    if (argv := server_arguments(command)) is not None:
        return argv
    if not re.search(r"llama[.-]?(cpp|server)", image) or ":light" in image:
        return None
    if command and command[0] in ("--server", "-s") and ":full" in image:
        return tuple(command[1:])
    return tuple(command) if not command or command[0].startswith("-") else None


def env_file(path: str, beside: str | None) -> dict[str, str]:
    if (text := read_beside(path, None, beside)) is None:
        message = f"The container's environment file {path} cannot be read."
        raise unsupported(message, "Import from the folder that holds it.")
    return settings_in(text)


def variables_of(entries: Iterable[str], outer: Mapping[str, str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries)
    return {
        name: value if sign else outer[name] for name, sign, value in pairs if sign or name in outer
    }


def mounts_of(entries: Iterable[str], folder: str) -> tuple[tuple[str, str], ...]:
    """Named volumes are left out: they have no path that we may rely on."""
    pairs = (entry.split(":") for entry in entries)
    return tuple(
        (os.path.abspath(posixpath.join(folder, os.path.expanduser(pair[0]))), pair[1].rstrip("/"))  # noqa: PTH100, PTH111
        for pair in pairs
        if len(pair) > 1 and pair[0].startswith(("/", ".", "~")) and not why_unknown(pair[0])
    )


def ports_of(entries: Iterable[str]) -> tuple[tuple[str, str, str], ...]:
    found = (re.fullmatch(r"(?:(.*):)?(\d+):(\d+)(?:/tcp)?", entry) for entry in entries)
    return tuple(((m[1] or "0.0.0.0").strip("[]"), m[2], m[3]) for m in found if m)


def on_this_machine(command: Command, container: Container) -> Command:
    """The same server without its container: mounted paths and the published port resolved."""

    def outside(value: str) -> str:
        for ours, theirs in sorted(container.mounts, key=lambda mount: -len(mount[1])):
            if value == theirs or value.startswith(f"{theirs}/"):
                return ours + value[len(theirs) :]
        return value

    arguments = arguments_in([outside(word) for word in command.argv])
    env = {name: outside(value) for name, value in command.env.items()}
    if container.cards:
        env.setdefault("CUDA_VISIBLE_DEVICES", container.cards)
    argv = as_written(arguments)
    if not container.host_network:
        inside = next(reversed(Settings(tuple(arguments), env).texts(options.PORT)), None)
        published = [entry for entry in container.ports if inside in (None, entry[2])]
        host, number, _ = (
            published[0] if published else ("127.0.0.1", inside or str(DEFAULT_PORT), "")
        )
        address = (options.HOST, options.PORT)
        variables = [name for option in address for name in option.variables]
        env = {name: value for name, value in env.items() if name not in variables}
        kept = as_written(argument for argument in arguments if argument.option not in address)
        argv = (*kept, options.HOST.flag, host, options.PORT.flag, number)
    lost = warning(
        "import-dropped",
        "The profile runs one of your builds on this machine, not the container's image.",
        "Paths outside the container's mounts were left as they are. Check them.",
    )
    return replace(command, argv=argv, env=env, container=None, findings=(*command.findings, lost))
