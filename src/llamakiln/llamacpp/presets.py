"""The INI file that tells llama-server's router how to start each of its models."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Argument, Settings
from llamakiln.llamacpp.values import switch

LOAD_AT_START = "load-on-startup"

_ROUTERS_OWN: tuple[options.Option[Any], ...] = (
    *(options.HOST, options.PORT, options.API_KEY_FILE, options.API_PREFIX),
    *(options.SSL_KEY_FILE, options.SSL_CERT_FILE),
)
_NAME_DEVICES = (
    *(options.DEVICES, options.DRAFT_DEVICES, options.PROJECTOR_DEVICE),
    *(options.TENSOR_OVERRIDE, options.DRAFT_OVERRIDE),
)
_CARD = re.compile(r"\bCUDA(\d{1,3})\b")


class Unsayable(Exception):
    """What a preset cannot hold, as the end of a sentence."""


def behind_a_router(arguments: Sequence[Argument], cwd: Path | None) -> list[Argument]:
    """A router chooses the address and guards it, and starts every server in its own folder."""
    return [_anchored(one, cwd) for one in arguments if one.option not in _ROUTERS_OWN]


def _anchored(argument: Argument, cwd: Path | None) -> Argument:
    if not cwd or not argument.value:
        return argument
    path = os.path.normpath(cwd / argument.value)
    known = argument.option and argument.option.is_path and not argument.option.adds_up
    is_path = known or (re.search(r"[./]", argument.value) and os.path.exists(path))  # noqa: PTH110
    return Argument(argument.flag, (path, *argument.values[1:])) if is_path else argument


def own_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Those that a section can set for one model. All others are the router's."""
    return {name: value for name, value in env.items() if name.startswith(options.VARIABLE_PREFIX)}


def in_flags(settings: Settings) -> Settings:
    """With the variables that stand for valued flags made into those, so that one rule serves."""
    valued = [one for one in settings.variables() if one.option and one.option.read is not switch]
    folded = {name for one in valued if one.option for name in one.option.variables}
    env = {name: value for name, value in settings.env.items() if name not in folded}
    return Settings((*valued, *settings.arguments), env, settings.cwd)


def on_devices(settings: Settings, numbers: Sequence[int]) -> list[Argument]:
    """Its arguments where more cards are in view. `numbers` says what its own are called there."""

    def renumbered(card: re.Match[str]) -> str:
        return f"CUDA{numbers[int(card[1])]}" if int(card[1]) < len(numbers) else card[0]

    if settings.workers and not settings.devices:
        raise Unsayable(f"its cards beside RPC workers, unless {options.DEVICES.flag} names all")
    arguments = [
        Argument(one.flag, tuple(_CARD.sub(renumbered, value) for value in one.values))
        if one.option in _NAME_DEVICES
        else one
        for one in settings.arguments
    ]
    own = ",".join(f"CUDA{number}" for number in numbers) or "none"
    if not settings.devices:
        arguments.append(Argument.of(options.DEVICES, own))
    drafts = options.DRAFT_MODEL in settings or options.DRAFT_REPOSITORY in settings
    if drafts and options.DRAFT_DEVICES not in settings:  # older builds would take every card
        arguments.append(Argument.of(options.DRAFT_DEVICES, own))
    return arguments


def section(name: str, arguments: Sequence[Argument], env: Mapping[str, str]) -> str:
    """No `version` goes above it: some routers would list a model named "default" for that."""
    _check_order(arguments)
    given = [*(one.option for one in arguments if one.option), *_ROUTERS_OWN]
    said = {variable for option in given for variable in option.variables}
    variables = {key: value for key, value in own_variables(env).items() if key not in said}
    entries: dict[object, tuple[str, str]] = {}
    for argument in arguments:
        option, key = argument.option, _key(argument)
        if len(argument.values) > 1 or not key:
            raise Unsayable(f"{argument.flag or argument.value} with its values")
        value = argument.value if argument.values else "true"
        if option is options.FLASH_ATTENTION:
            value = argument.text
        if option in entries and option and option.adds_up:
            value = _both(option, entries[option][1], value)
        entries[option or key] = key, value  # a router keeps one value, however it is spelled
    lines = [f"[{name}]"]
    for key, value in (*variables.items(), *entries.values()):
        if re.search(r"[;#\r\n]|^\s|\s$|^$", value):
            raise Unsayable(f"the value of {key}: its format has no quoting")
        lines.append(f"{key} = {value}")
    return "\n".join(lines) + "\n"


def _both(option: options.Option[object], first: str, second: str) -> str:
    counts_layers = option in (options.CPU_MOE_LAYERS, options.CPU_FFN_LAYERS)
    if counts_layers:
        return max(first, second, key=lambda count: (len(count), count))
    return f"{first},{second}"


def _check_order(arguments: Sequence[Argument]) -> None:
    """A router sorts the flags, and so puts the overrides after all that keep layers on the CPU."""
    to_a_device = False
    for argument in arguments:
        if argument.option is options.TENSOR_OVERRIDE:
            to_a_device |= any(not one.endswith("=CPU") for one in argument.value.split(","))
        elif to_a_device and argument.option and argument.option.places_tensors:
            raise Unsayable(f"{options.TENSOR_OVERRIDE.flag} ahead of {argument.flag}")


def _key(argument: Argument) -> str:
    option = argument.option
    if option is options.TENSOR_OVERRIDE:
        return option.flag.lstrip("-")
    return (option.long_flag if option and option.key else argument.flag).lstrip("-")
