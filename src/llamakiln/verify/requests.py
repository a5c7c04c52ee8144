"""What a trial asks of a server: our own requests, or the user's."""

import json
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from pydantic import Field

from llamakiln.findings import BadInput
from llamakiln.toolbox.files import read_text, user_path
from llamakiln.values import Value

Request = dict[str, Any]
"""The body of a chat completion."""

_FACTS = (
    "The kiln is lit at dawn and must reach its full heat before the evening.",
    "A potter who hurries the cooling will find the glaze cracked on every bowl.",
    "Clay from the river bank shrinks more than clay that is dug from the hill.",
    "The largest jars stand at the back, where the flame arrives last.",
)
_TOKENS_IN_A_FACT = 24
_MOST_FACTS = 16

_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_PART = r"([0-9]{1,6}(?:\.[0-9]{1,3})?)(?![0-9.]) *(hours?|h|minutes?|min|m|seconds?|sec|s|) *"
_LONGEST_SPAN = 60
_SHELL_WORDS = ("|", "||", "&&", ";", ">", "<", ">>")


class TrialPlan(Value):
    requests: tuple[Request, ...] = ()
    """The user's own. Without any, and without a judge, ours are sent."""
    judge: tuple[str, ...] = ()
    """A command, run with LLAMAKILN_URL set: 0 is good, 125 is "cannot tell", the rest bad."""
    rounds: int = Field(default=1, ge=1)
    """How often the requests are sent, all to the same server."""
    max_tokens: int = Field(default=48, ge=1)
    load_seconds: float = 1800
    silence_seconds: float = 300
    """A request that stays silent for this long has hung."""
    judge_seconds: float = 1800


def _said(*turns: str) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def own_requests(slot_context: int) -> tuple[Request, ...]:
    """A short prompt, a follow-up that reuses its cache, and one long enough for batch kernels."""
    opening = "Explain in a few sentences why the sky is blue."
    count = max(1, min(_MOST_FACTS, slot_context // 2 // _TOKENS_IN_A_FACT))
    notes = " ".join(f"Note {n + 1}: {_FACTS[n % len(_FACTS)]}" for n in range(count))
    follow_up = _said(opening, "Air scatters blue light the most.", "And why is a sunset red?")
    bodies: tuple[Request, ...] = (
        {"messages": _said(opening), "cache_prompt": False},
        {"messages": follow_up},
        {"messages": _said(f"{notes}\nDescribe the potter's day."), "cache_prompt": False},
    )
    return tuple({**body, "temperature": 0, "seed": 1} for body in bodies)


def plan_from(request: str | Path | None, judge: str | None) -> TrialPlan:
    """From a file of requests and a judge's command, as typed."""
    requests = read_requests(user_path(request)) if request else ()
    return TrialPlan(requests=requests, judge=judge_from(judge) if judge else ())


def read_requests(path: Path) -> tuple[Request, ...]:
    """A chat completion's JSON body, a list or lines of them, or a prompt in plain text."""
    text = read_text(path, "request file").strip()
    fix = 'Give a prompt as plain text, or JSON such as {"messages": [{"role": "user", …}]}.'
    if not text:
        raise BadInput("file-invalid", f"{path} is empty.", fix)
    if path.suffix not in (".json", ".jsonl") and not text.startswith("{"):
        return ({"messages": _said(text)},)
    try:
        bodies = _json_values(text)
    except (ValueError, RecursionError) as failure:
        raise BadInput("file-invalid", f"{path} is not valid JSON.", fix, str(failure)) from None
    requests = tuple(map(_as_chat, bodies))
    if not requests or not all(requests):
        raise BadInput("file-invalid", f"{path} holds a request with no messages.", fix)
    return requests


def _json_values(text: str) -> list[Any]:
    values: list[Any] = []
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        values += value if isinstance(value, list) else [value]
        text = text[end:].lstrip()
    return values


def _as_chat(body: Any) -> Request:
    if not isinstance(body, dict):
        return {}
    if isinstance(body.get("prompt"), str) and "messages" not in body:
        body["messages"] = _said(body.pop("prompt"))
    return body if isinstance(body.get("messages"), list) and body["messages"] else {}


def seconds_from(typed: str) -> float:
    text = typed.strip().lower()
    valid = len(text) <= _LONGEST_SPAN and re.fullmatch(f"(?:{_PART})+", text)
    parts = re.findall(_PART, text) if valid else []
    seconds = sum(float(number) * _UNITS[unit[:1]] for number, unit in parts)
    if not seconds:
        raise BadInput("option-invalid", f"{typed!r} is not a time.", "Write 90s, 10m or 1h30m.")
    return seconds


def judge_from(typed: str) -> tuple[str, ...]:
    """Checked now, and not after an hour's build. It is split like a shell's, but run by none."""
    try:
        words = [typed] if user_path(typed).is_file() else shlex.split(typed)
    except (ValueError, OSError) as failure:
        message = f"The judge's command cannot be read: {failure}."
        raise BadInput("judge-failed", message, "Check its quotes.") from None
    if any(word in _SHELL_WORDS or word.startswith("$LLAMAKILN") for word in words):
        fix = "Put it in a script, or write: sh -c 'COMMAND'"
        raise BadInput("judge-failed", "The judge is not run by a shell.", fix)
    first = next(iter(words), "")
    program = shutil.which(user_path(first) if "/" in first else first) or shutil.which(
        user_path(first)
    )
    if not program:
        message = f"The judge {first!r} is not a program that can be run."
        raise BadInput("judge-failed", message, "Check its path, and that it is executable.")
    return (str(user_path(program)), *words[1:])
