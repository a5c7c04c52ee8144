"""Searching the hub, and a first guess at what this machine can hold."""

import re
from typing import Literal

from llamakiln.hub.listing import Entry, names_a_repository
from llamakiln.hub.repositories import connect
from llamakiln.machine.model import Machine
from llamakiln.models.families import FAMILIES
from llamakiln.toolbox.text import GIB, MIB

Room = Literal["cards", "memory", "none"]
"""Where a 4-bit quant would go: on the cards, wholly or partly into system memory, or nowhere."""

USUAL_COUNT = 30
_TRENDING = 200
_BYTES_FOR_A_PARAMETER = 0.6  # Q4_K_M
_BESIDE_THE_WEIGHTS = 1.5 * GIB
_SHARE_OF_MEMORY = 0.75
_CHATS = ("text-generation", "image-text-to-text", "audio-text-to-text", "any-to-any")
_STATED_SIZE = re.compile(r"(?i)(?<![\w.])(\d{1,4}(?:\.\d{1,3})?(?=B)|\d{2,3}(?=M))([BM])\b")
_HAS_EXPERTS = re.compile(r"(?i)moe|gpt-oss|deepseek|llama4|-A\d+(\.\d+)?B\b")


class Found(Entry):
    room: Room | None
    """None where the hub does not give its size."""


def search(words: str, machine: Machine, count: int = USUAL_COUNT) -> list[Found]:
    """The most downloaded first. With no words: what is popular now, and small enough."""
    hub, words = connect(), " ".join(words.split())
    if not words:
        return _popular(hub.models("", "trending_score", _TRENDING), machine)[:count]
    if names_a_repository(words):
        words = hub.reference(words).repository
    return [_found(model, machine) for model in hub.models(words, "downloads", count)]


def _popular(trending: list[Entry], machine: Machine) -> list[Found]:
    """System memory serves a model with experts well, and any other only for want of a card."""
    suited = []
    for found in (_found(entry, machine) for entry in trending):
        is_known = not found.architecture or found.architecture in FAMILIES
        chats = found.task in _CHATS if found.task else is_known
        has_experts = _HAS_EXPERTS.search(f"{found.repository} {found.architecture}")
        in_memory = found.room == "memory" and (has_experts or not machine.visible_gpus)
        if chats and (found.room in ("cards", None) or in_memory):
            suited.append(found)
    return sorted(suited, key=lambda found: found.room is None)


def _found(entry: Entry, machine: Machine) -> Found:
    parameters = entry.parameters or _parameters_in(entry.repository)
    room = _room_for(parameters, machine) if parameters else None
    return Found(**{**dict(entry), "parameters": parameters}, room=room)


def _parameters_in(name: str) -> int | None:
    stated = _STATED_SIZE.findall(name.partition("/")[2].replace("_", "-").upper())
    counts = (round(float(number) * (1e9 if unit == "B" else 1e6)) for number, unit in stated)
    return max(counts, default=None)


def _room_for(parameters: int, machine: Machine) -> Room:
    weights = parameters * _BYTES_FOR_A_PARAMETER
    memory = machine.system.memory_mib * MIB * _SHARE_OF_MEMORY
    sizes = [gpu.memory_mib for gpu in machine.visible_gpus]
    cards = sum(max(mib * MIB - _BESIDE_THE_WEIGHTS, 0) for mib in sizes if mib)
    if None in sizes:  # a card that has the host's memory for its own
        cards, memory = cards + memory, 0
    if weights <= cards:
        return "cards"
    return "memory" if weights <= cards + memory else "none"
