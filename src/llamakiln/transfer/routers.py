"""Files that list several servers: router presets, llama-swap's configuration and Compose."""

import contextlib
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from llamakiln.findings import BadInput, Finding, note, warning
from llamakiln.llamacpp import options
from llamakiln.llamacpp.presets import LOAD_AT_START
from llamakiln.llamacpp.settings import Settings
from llamakiln.llamacpp.values import on_off_or_auto, switch
from llamakiln.toolbox.text import listed
from llamakiln.transfer.command import Command, Container, read_beside, settings_in, unsupported
from llamakiln.transfer.shell import containers
from llamakiln.transfer.shell.scope import check_length
from llamakiln.transfer.shell.script import commands_in_words

SERVE_IT = "Serve it with: "
"""Begins the comment in which a group's export gives what its format has no place for."""

_ROUTER_ONLY = (LOAD_AT_START, "stop-timeout", "dedup-cache-models")

# Those that an import uses, or that only tell llama-swap how to reach and to list the server.
_SWAP_ENTRY_KEYS = ("cmd", "env", "macros", "proxy", "checkEndpoint", "name", "description")
_SWAP_BEHAVIOUR = ("matrix", "hooks", "globalTTL", "apiKeys")
_INSTEAD_OF_SWAPS = {
    "apiKeys": "Give the profile a key of its own.",
    "aliases": "The server answers to any name, and the profile's alias is the one it reports.",
    "ttl": f"{options.SLEEP_SECONDS.flag} in args frees the cards of an idle server.",
}
_FIRST_SWAP_PORT = 5800
_DEEPEST_MACRO = 10
_MACRO = re.compile(r"\$\{([\w.-]+)\}")
_INTERPOLATION = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)(?:(:?[-?])([^}]*))?\})")


@dataclass(frozen=True)
class RouterFile:
    """All the models of one file, and what it says of their router."""

    commands: list[Command]
    on_demand: bool
    host: str | None = None
    port: str | None = None
    api_keys: list[str] = field(default_factory=list)


def commands_in_preset(text: str) -> list[Command]:
    return [_command(name, settings) for name, settings in _sections(text).items()]


def whole_preset(text: str) -> RouterFile:
    sections, usage = _sections(text), _usage(text)
    env = dict(word.split("=", 1) for word in usage if re.match(r"[A-Za-z_]\w*=", word))
    starts = [switch(settings.pop(LOAD_AT_START, "off")) for settings in sections.values()]
    commands = [_command(name, settings) for name, settings in sections.items()]
    commands = [replace(command, env=env | command.env) for command in commands]
    router = Settings.of(usage, {})
    host, port = (next(iter(router.texts(one)), None) for one in (options.HOST, options.PORT))
    return RouterFile(commands, not all(starts), host, port)


def _usage(text: str) -> list[str]:
    comment = re.search(rf"(?m)^[;#] {SERVE_IT}(.*)", text)
    with contextlib.suppress(ValueError):  # it is only a comment, and may have been edited
        return shlex.split(comment[1]) if comment else []
    return []


def _sections(text: str) -> dict[str, dict[str, str]]:
    sections: dict[str, dict[str, str]] = {}
    section = "default"
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[([^\]]*)\]", line):
            section = header[1].strip()
            sections[section] = {}
        elif setting := re.match(r"\s*([A-Za-z_][\w.-]*)\s*=([^;#]*)", line):
            if setting[1] != "version":
                sections.setdefault(section, {})[setting[1]] = setting[2].strip()
        elif line.strip()[:1] not in ("", ";", "#"):
            message = f"Line {number} of this router preset is not a section or a setting."
            raise unsupported(message, "Correct that line.")
    shared = sections.pop("*", {})
    if not sections:
        raise unsupported("This router preset has no section for a model.", "Add one.")
    return {name: shared | own for name, own in sections.items()}


def _command(name: str, settings: dict[str, str]) -> Command:
    argv, env = list[str](), {}
    for key, value in settings.items():
        if key.isupper() and "_" in key:
            env[key] = value
        elif key not in _ROUTER_ONLY:
            argv += _words(key, value)
    given = Settings.of(argv, env)
    if "/" in name and options.MODEL not in given and options.REPOSITORY not in given:
        argv += [options.REPOSITORY.flag, name]
    findings = []
    if lost := [key for key in settings if key in _ROUTER_ONLY]:
        message = f"A profile has no place for the router's {listed(lost)}."
        findings.append(warning("import-dropped", message))
    return Command("", tuple(argv), env, label=name, findings=tuple(findings))


def _words(key: str, value: str) -> list[str]:
    flag = f"-{key}" if key in options.SHORT_NAMES else f"--{key}"
    option = options.BY_FLAG.get(flag)
    if option and option.read is on_off_or_auto:
        return [flag, value]
    is_switch = key.startswith("no-") or (option is not None and option.read is switch)
    if not is_switch and value not in ("true", "false", "on", "off", ""):
        return [flag, value]
    if value not in ("false", "off", "0", "disabled"):
        return [flag]
    if option and flag in option.on_flags:
        same_length = (
            off for off in option.off_flags if off.startswith("--") == flag.startswith("--")
        )
        return list(same_length)[:1]
    return [] if option or key.startswith("no-") else [f"--no-{key}"]


def _document(text: str) -> dict[str, Any]:
    try:
        return _table(yaml.safe_load(text))
    except yaml.YAMLError as failure:
        mark = getattr(failure, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise unsupported(f"This is not valid YAML{where}.", "Correct it.") from None


def whole_swap_file(text: str, inherited: Mapping[str, str]) -> RouterFile | None:
    """None for any other YAML."""
    document = _document(text)
    models = _table(document.get("models"))
    if "services" in document or len(models) < 2:
        return None
    groups = [_table(group) for group in _table(document.get("groups")).values()]
    together = [group for group in groups if group.get("swap") is False]
    resident = any({*map(_text, _list(one.get("members")))} >= set(models) for one in together)
    variables = {f"env.{name}": value for name, value in inherited.items()}
    keys = [_with_macros(_text(key), variables) for key in _list(document.get("apiKeys"))]
    carried = ["apiKeys", "hooks"] if resident else ["apiKeys"]
    if resident or not together:  # otherwise some stay while others swap, which no group does
        carried.append("groups")
    rest = {key: value for key, value in document.items() if key not in carried}
    rest["models"] = {name: {**_table(entry), "aliases": None} for name, entry in models.items()}
    commands = []
    for command in filter(None, _swap_entries(rest, inherited)):
        aliases = ",".join(map(_text, _list(_table(models[command.label]).get("aliases"))))
        argv = (*command.argv, options.ALIAS.flag, aliases) if aliases else command.argv
        findings = tuple(one for one in command.findings if "${PORT}" not in one.message)
        commands.append(replace(command, argv=argv, findings=findings))
    host, _, port = "".join(_usage(text)[-1:]).rpartition(":")
    return RouterFile(commands, not resident, host.strip("[]"), port, keys)


def commands_in_yaml(text: str, path: Path | None, inherited: Mapping[str, str]) -> list[Command]:
    document = _document(text)
    if "services" in document:
        beside = str(path or Path("compose.yaml").absolute())
        outer = {
            **settings_in(read_beside(".env", str(Path(beside).parent), None) or ""),
            **inherited,
        }
        services = _table(document["services"]).items()
        found = [_service(name, _table(service), beside, outer) for name, service in services]
    else:
        found = _swap_entries(document, inherited)
    if not any(found):
        raise unsupported("This YAML has no llama-swap model or Compose service of llama.cpp.")
    return [command for command in found if command]


def _table(value: Any) -> dict[str, Any]:
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else {}


def _text(value: Any) -> str:
    """Anything but a scalar is dropped unread, because aliases can make it enormous."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int | float) else ""


def _list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _swap_entries(document: dict[str, Any], inherited: Mapping[str, str]) -> list[Command | None]:
    bare = {"model": document} if "cmd" in document else document  # an entry pasted alone
    models = _table(document.get("models", bare))
    entries = {name: _table(entry) for name, entry in models.items() if "cmd" in _table(entry)}
    port, found = int(document.get("startPort", _FIRST_SWAP_PORT)), list[Command | None]()
    for name in sorted(entries):  # the order in which llama-swap hands out ports
        macros = {f"env.{variable}": value for variable, value in inherited.items()}
        for owner in (document, entries[name]):
            macros |= {key: _text(value) for key, value in _table(owner.get("macros")).items()}
        try:
            line = _with_macros(_text(entries[name]["cmd"]), macros | {"MODEL_ID": name})
            taken, port = port, port + ("${PORT}" in line)
            settings = [_text(entry) for entry in _list(entries[name].get("env"))]
            env = containers.variables_of((_with_macros(each, macros) for each in settings), {})
            words = shlex.split(line.replace("${PORT}", str(taken)))
            command = commands_in_words(words, env, None, inherited)[0]
        except BadInput as failure:
            command, line = Command("", (), refusal=failure), ""
        if "${PORT}" in line:
            chosen = note("import-assumed", f"${{PORT}} became {taken}, as it would in llama-swap.")
            command = replace(command, findings=(*command.findings, chosen))
        dropped = _dropped_from_swap(name, entries[name], document if "models" in document else {})
        found.append(replace(command, label=name, findings=(*command.findings, *dropped)))
    return found


def _dropped_from_swap(name: str, entry: dict[str, Any], document: dict[str, Any]) -> list[Finding]:
    """What llama-swap itself does for a model, which is no part of its command."""
    lost = [key for key in entry if key not in _SWAP_ENTRY_KEYS and entry[key]]
    groups = _table(document.get("groups")).values()
    if any(name in map(_text, _list(_table(group).get("members"))) for group in groups):
        lost.append("groups")
    lost += [key for key in _SWAP_BEHAVIOUR if document.get(key)]
    fixes = [fix for key, fix in _INSTEAD_OF_SWAPS.items() if key in lost]
    message = f"A profile has no place for llama-swap's {listed(lost)}."
    return [warning("import-dropped", message, " ".join(fixes))] if lost else []


def _with_macros(text: str, macros: Mapping[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1] not in macros and found[1] != "PORT":
            raise unsupported(f"The llama-swap macro {found[0]} is not defined.", "Define it.")
        return macros.get(found[1], found[0])

    for _ in range(_DEEPEST_MACRO):
        text = re.sub(r"(?m)^[ \t]*#.*$", "", text)
        check_length(len(text) + sum(len(value(found)) for found in _MACRO.finditer(text)))
        text = _MACRO.sub(value, text)
    return re.sub(r"\\[ \t]*(\n|\Z)", " ", text)


def _service(
    name: str, service: dict[str, Any], beside: str, outer: Mapping[str, str]
) -> Command | None:
    def texts(key: str, *long_form: str) -> list[str]:
        found = []
        for entry in _list(service.get(key)):
            if isinstance(entry, dict):
                entry = ":".join(filter(None, (_text(entry.get(part)) for part in long_form)))
            found.append(_interpolated(_text(entry), outer))
        return found

    def words(key: str) -> list[str]:
        whole = isinstance(service.get(key), str)
        return shlex.split(texts(key)[0].replace("\\\n", " ")) if whole else texts(key)

    if "llama" not in " ".join([name, *texts("image"), *texts("entrypoint"), *texts("command")]):
        return None
    argv = containers.arguments_of(
        "".join(texts("image")) or "llama.cpp", words("entrypoint") + words("command")
    )
    if argv is None:
        return None
    env: dict[str, str] = {}
    for path in texts("env_file", "path"):
        env |= containers.env_file(path, beside)
    for variable, value in _table(service.get("environment")).items():
        env[variable] = _interpolated(_text(value), outer)
    if isinstance(service.get("environment"), list):
        env |= containers.variables_of(texts("environment"), outer)
    resources = _table(_table(_table(service.get("deploy")).get("resources")).get("reservations"))
    cards = [_list(_table(each).get("device_ids")) for each in _list(resources.get("devices"))]
    container = Container(
        containers.mounts_of(texts("volumes", "source", "target"), str(Path(beside).parent)),
        containers.ports_of(texts("ports", "host_ip", "published", "target")),
        host_network=texts("network_mode") == ["host"],
        cards=",".join(_text(card) for listing in cards for card in listing),
    )
    restart = texts("restart") not in ([], ["no"], ["false"])
    return Command("", argv, env, label=name, restart=restart, container=container)


def _interpolated(text: str, outer: Mapping[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        dollar, name, operator = found[1], found[2] or found[3], found[4] or ""
        if dollar or outer.get(name) or (name in outer and not operator.startswith(":")):
            return dollar or outer[name]
        if not operator.endswith("-"):
            raise unsupported(f"The Compose file needs ${name}, which is not set.", "Set it.")
        return found[5]

    return _INTERPOLATION.sub(value, text)
