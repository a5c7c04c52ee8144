"""A profile as TOML: read as its author meant it, and written with their comments intact."""

import re
import shlex
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llamakiln.findings import BadInput, CauseId
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import arguments_in, as_written
from llamakiln.llamacpp.values import is_flag_with_value, spread
from llamakiln.profiles.profile import KEYS, Profile, nearest_key
from llamakiln.toolbox.documents import check_format, first_problem

_TYPOGRAPHY = str.maketrans({"“": '"', "”": '"', "„": '"', "‘": "'", "’": "'", "\u00a0": " "})
_ALWAYS_WRITTEN = ("format", "build", "port")
_LONGEST_LINE = 72


def normal_key(written: str, keys: Iterable[str] = KEYS) -> str:
    """GPU-Layers and gpuLayers are gpu_layers."""
    squeezed = re.sub(r"[-_\s]", "", written.lower())
    known = (key for key in keys if key.replace("_", "") == squeezed)
    return next(known, written.strip().lower().replace("-", "_"))


def parse_profile(text: str, path: Path, *, needs_model: bool = True) -> Profile:
    """`path` only names the file in errors."""
    text, table = table_in(text, path)
    written = {normal_key(key): key for key in table}
    values = {normal_key(key): value for key, value in table.items() if value != ""}
    check_format(values.get("format"), Profile().format, path, "profile")
    api_key = values.pop("api_key", None)
    _check_keys(text, path, table)
    try:
        if isinstance(values.get("args"), list):
            values["args"] = spread(values["args"])
        profile = Profile.model_validate(values)
        if api_key:
            profile = profile.replace(args=(*profile.args, options.API_KEY.flag, str(api_key)))
    except ValidationError as failure:
        key = written.get(str(failure.errors()[0]["loc"][0]), "")
        raise invalid_at(text, path, key, first_problem(failure), "Correct that value.") from None
    except ValueError as failure:
        raise invalid_at(text, path, "args", f"args: {failure}", "Close the quote.") from None
    if needs_model and not profile.settings.names_a_model:
        fix = 'Add model = "~/models/file.gguf", or hf = "owner/repository".'
        raise invalid_at(text, path, "", "it names no model", fix)
    return profile


def table_in(
    text: str, path: Path, cause: CauseId = "profile-invalid"
) -> tuple[str, dict[str, Any]]:
    """The text with any typographic quotes made plain, and what it holds."""
    problems = []
    for attempt in (text, text.translate(_TYPOGRAPHY)):
        try:
            return attempt, tomllib.loads(attempt)
        except (ValueError, RecursionError) as failure:
            problems.append(str(failure))
    place = re.search(r" \(at line (\d+), column \d+\)", problems[0])
    where = f"{path}, line {place[1]}" if place else str(path)
    raise BadInput(
        cause,
        f"{where}: this is not valid TOML.",
        """Put text in quotes, as in context = "32k". Use 'single quotes' around backslashes.""",
        problems[0],
    )


def _check_keys(text: str, path: Path, table: dict[str, Any]) -> None:
    seen = set()
    for written, value in table.items():
        key = normal_key(written)
        if key not in (*KEYS, "api_key"):
            raise invalid_at(text, path, written, f"there is no key {written!r}", nearest_key(key))
        if key in seen:
            raise invalid_at(text, path, written, f"{key} is set twice", "Remove one of them.")
        seen.add(key)
        if key == "env" and isinstance(value, dict):
            for name in value.keys() & set(KEYS):
                problem = f"{name} is below [env], so it would become a variable"
                raise invalid_at(text, path, name, problem, "Move it above the [env] line.")


def invalid_at(
    text: str, path: Path, key: str, problem: str, fix: str, cause: CauseId = "profile-invalid"
) -> BadInput:
    """The line itself is not quoted, because it may hold a key."""
    start = re.compile(rf"""\s*\[*\s*["']?{re.escape(key)}["']?\s*[]=.]""")
    numbers = (number for number, line in enumerate(text.split("\n"), 1) if start.match(line))
    number = next(numbers, None) if key else None
    where = f"{path}, line {number}" if number else str(path)
    return BadInput(cause, f"{where}: {problem}.", fix)


def render_profile(profile: Profile, earlier: str = "", path: Path = Path("profile")) -> str:
    """The text of a profile. Of an `earlier` text, only the values that differ are touched."""
    import tomlkit  # slow to load, and most commands only read

    earlier, _ = table_in(earlier, path)
    before = parse_profile(earlier, path, needs_model=False)
    if earlier and not earlier.endswith("\n"):
        earlier += "\n"
    try:
        document = tomlkit.parse(earlier)
    except tomlkit.exceptions.TOMLKitError as failure:
        message = f"{path} cannot be changed without losing its layout."
        raise BadInput("profile-invalid", message, "Edit it by hand.", str(failure)) from None
    written = {normal_key(key): key for key in document}
    document.pop(written.get("api_key", ""), None)
    for key in KEYS:
        value = getattr(profile, key)
        wanted = profile.is_set(key) or key in (_ALWAYS_WRITTEN if not earlier else ("format",))
        if value == getattr(before, key) and (key in written or not wanted):
            continue
        if key == "env" and key in written:
            _update_table(document[written[key]], before.env, value)
        elif wanted or (key in written and key in _ALWAYS_WRITTEN):
            document[written.get(key, key)] = _toml(key, value, document.get(written.get(key, key)))
        elif key in written:
            del document[written[key]]
    return tomlkit.dumps(document)


def _update_table(table: Any, before: dict[str, str], after: dict[str, str]) -> None:
    for name in before.keys() - after.keys():
        del table[name]
    for name, value in after.items():
        if before.get(name) != value:
            table[name] = value


def _toml(key: str, value: Any, earlier: Any) -> Any:
    if key == "args":
        return _arguments(value, earlier.as_string() if earlier is not None else "")
    if key == "tensor_split":
        return [int(share) if share.is_integer() and share < 1e15 else share for share in value]
    return list(value) if isinstance(value, tuple) else value


def _arguments(words: tuple[str, ...], earlier: str) -> Any:
    """One option on each line, with the comments that stood beside and above it before."""
    import tomlkit

    if any(map(is_flag_with_value, words)):
        return shlex.join(words)  # in a list, that word would be read back as two
    above, beside = _comments(earlier)
    lines = []
    for argument in arguments_in(words):
        items = ", ".join(tomlkit.string(word).as_string() for word in as_written([argument]))
        lines += [*above.pop(argument.flag, []), f"{items},{beside.pop(argument.flag, '')}"]
    lines += [comment for comments in above.values() for comment in comments]
    if "#" not in earlier and len(short := " ".join(lines)) < _LONGEST_LINE:
        return tomlkit.array(f"[{short.removesuffix(',')}]")
    return tomlkit.array("[\n" + "".join(f"    {line}\n" for line in lines) + "]")


def _comments(array: str) -> tuple[dict[str, list[str]], dict[str, str]]:
    above: dict[str, list[str]] = {}
    beside: dict[str, str] = {}
    waiting: list[str] = []
    for line in array.split("\n") if array.startswith("[") else ():
        pieces = re.findall(r""""(?:[^"\\]|\\.)*"|'[^']*'|#.*""", line)
        comment = pieces.pop() if pieces and pieces[-1].startswith("#") else ""
        if pieces:
            flag = (pieces[0][1:-1].split() or [""])[0]
            above.setdefault(flag, []).extend(waiting)
            beside[flag], waiting = f"  {comment}" if comment else "", []
        elif comment:
            waiting.append(comment)
    above.setdefault("#", []).extend(waiting)
    return above, beside
