"""What Enter does on each row of the form."""

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from llamakiln.findings import BadInput
from llamakiln.launch.editing import with_model
from llamakiln.models.model import Model
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.secrets import KEY_VARIABLE, key_path, new_key, read_keys
from llamakiln.store.builds import CURRENT, build_names
from llamakiln.tui.dialogs import Choose
from llamakiln.tui.launch.pickers import CardPicker, ModelPicker
from llamakiln.tui.launch.rows import Row, environment_line, preset_kind, stepped
from llamakiln.tui.text import marked
from llamakiln.views.memory import tokens

if TYPE_CHECKING:
    from llamakiln.tui.launch.tab import LaunchTab

_HINTS = {
    "context": "Tokens for all slots together, such as 32k or 50000.",
    "parallel": "How many requests are served at once. They divide the context.",
    "tensor_split": "Each device's share of the layers, such as 3,2.",
    "gpu_layers": "A number of layers, or all.",
    "cpu_moe_layers": "The experts of this many layers, counted from the first, stay in RAM.",
    "cache": "One type, or one for keys and one for values: f16, q8_0, q4_0…",
    "port": "1 to 65535.",
    "host": "127.0.0.1 serves this machine alone. For 0.0.0.0, set an API key too.",
    "args": "More llama-server flags, quoted as for a shell. Keys move to a private file.",
    "env": "NAME=value pairs, quoted as for a shell. Tokens move to a private file.",
    "rpc": "Workers as host:port, with commas between. RPC has no authentication.",
    "ubatch": "Tokens computed at once. More reads prompts faster and takes more memory.",
    "threads": "CPU threads for generating.",
    "cwd": "The server's working folder, where relative paths start.",
    "api_key_file": "A file with one key on each line.",
}
_PRESET_VERDICTS = {
    "ok": "fits",
    "warning": "fits with another split: f finds it",
    "error": "does not fit",
}
_KEYS_BEHIND = {
    "cache": ("cache_type_k", "cache_type_v"),
    "share": ("tensor_split",),
    "gpus": ("gpus", "tensor_split"),
    "env": ("env", "secret_env_file"),
    "model": (),
}


def defaults(key: str) -> dict[str, Any]:
    """The changes that leave a row's setting to llama.cpp."""
    return {name: Profile.model_fields[name].default for name in _KEYS_BEHIND.get(key, (key,))}


def edit(tab: "LaunchTab", profile: Profile, row: Row) -> None:
    match row.key:
        case "model" | "mmproj" | "draft_model":
            _pick_file(tab, profile, row)
        case "build":
            names = [(name, name) for name in (CURRENT, *build_names())]
            tab.choose("Build", names, lambda name: tab.change(build=name))
        case "context" if tab.outlook.presets:
            _choose_context(tab, profile, row)
        case "gpus":
            _pick_cards(tab, profile)
        case "api_key_file":
            _choose_key(tab, profile, row)
        case "restart" | "flash_attention":
            by = -1 if profile.flash_attention == "on" else 1
            tab.change(**stepped(row, by, profile, tab.outlook))
        case "share":
            _type(tab, profile, "tensor_split", "Split")
        case _:
            _type(tab, profile, row.key, row.label)


def _type(tab: "LaunchTab", profile: Profile, key: str, title: str) -> None:
    tab.ask(
        title,
        lambda text: tab.change(**_typed(key, text)),
        value=_written(profile, key),
        hint=f"{_HINTS[key]}\nEmpty resets it.",
        check=lambda text: profile.changed(**_typed(key, text)),
        path=key in ("cwd", "api_key_file"),
    )


def _written(profile: Profile, key: str) -> str:
    match key:
        case "cache":
            kinds = (profile.cache_type_k or "f16", profile.cache_type_v or "f16")
            return " ".join(dict.fromkeys(kinds))
        case "env":
            return environment_line(profile)
        case "args":
            return shlex.join(profile.args)
        case "rpc":
            return ",".join(profile.rpc)
        case "tensor_split":
            return ",".join(f"{share:g}" for share in profile.tensor_split)
    return "" if getattr(profile, key) is None else str(getattr(profile, key))


def _typed(key: str, text: str) -> dict[str, Any]:
    if key == "env":
        return {"env": _variables(text)}
    if not text:
        return defaults(key)
    if key == "cache":
        first, _, second = text.replace(",", " ").partition(" ")
        return {"cache_type_k": first, "cache_type_v": second.strip() or first}
    return {key: text}


def _variables(text: str) -> dict[str, str]:
    try:
        return dict(word.split("=", 1) for word in shlex.split(text))
    except ValueError:
        fix = "Write NAME=value, with quotes around a value that has spaces."
        raise BadInput("profile-invalid", "These are not variables.", fix) from None


def _pick_file(tab: "LaunchTab", profile: Profile, row: Row) -> None:
    def picked(choice: Model | str | None) -> None:
        if choice and row.key == "model":
            tab.adopt(with_model(profile, choice))
        elif isinstance(choice, Model):
            tab.change(**{row.key: str(choice.path)})
        elif choice:
            tab.change(draft_model=None, args=(*profile.args, "-hfd", choice))

    picker = ModelPicker(row.label, tab.outlook.build, projectors=row.key == "mmproj")
    tab.app.push_screen(picker, picked)


def _choose_context(tab: "LaunchTab", profile: Profile, row: Row) -> None:
    choices = [
        (
            marked(
                preset_kind(preset),
                f"{tokens(preset.context):>7}  {preset.slot_context:>9,} for each slot  "
                + _PRESET_VERDICTS[preset_kind(preset)],
            ),
            preset.context,
        )
        for preset in tab.outlook.presets
    ]

    def chosen(context: int | None) -> None:
        if context:
            tab.change(context=context)
        elif context is not None:
            _type(tab, profile, row.key, row.label)

    tab.app.push_screen(Choose("Context", [("Type a number…", 0), *choices]), chosen)


def _pick_cards(tab: "LaunchTab", profile: Profile) -> None:
    def picked(gpus: tuple[str, ...] | None) -> None:
        if gpus and gpus != profile.gpus:
            tab.change(gpus=gpus, tensor_split=())

    if tab.machine.gpus:
        tab.app.push_screen(CardPicker(tab.machine.gpus, profile.gpus), picked)
    else:
        tab.kiln.tell("This machine has no cards. Backspace clears a profile's own.")


def _choose_key(tab: "LaunchTab", profile: Profile, row: Row) -> None:
    def use(key: str, *, made: bool = False) -> None:
        def write() -> None:
            tab.change(api_key_file=None, env=profile.env | {KEY_VARIABLE: key})
            if made:
                tab.kiln.copy(key, "Copied the new key")

        if key and key_path(tab.name_shown).exists():
            tab.confirm("Replace this profile's key? The old one is lost.", "Replace it", write)
        elif key:
            write()

    def copy() -> None:
        path = profile.path(profile.api_key_file or "")
        tab.work(lambda: "".join(read_keys(path)[:1]), tab.kiln.copy)

    choices: list[tuple[str, Callable[[], object]]] = [
        *([("Copy the key", copy)] if profile.api_key_file else []),
        ("Make a new key, and copy it", lambda: use(new_key(), made=True)),
        ("Type a key", lambda: tab.ask("API key", use, password=True)),
        ("Use a file of keys", lambda: _type(tab, profile, row.key, row.label)),
    ]
    tab.choose("API key", choices, lambda action: action())
