"""A saved way to launch a model. None always means "left to llama.cpp"."""

import contextlib
import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from llamakiln.findings import BadInput
from llamakiln.llamacpp.settings import Argument, arguments_in, as_written, last
from llamakiln.llamacpp.values import (
    NO,
    cache_type,
    count,
    layers,
    shares,
    switch,
    text,
    uuids,
    variables,
    words,
    workers,
)
from llamakiln.profiles.secrets import split_secrets
from llamakiln.toolbox.documents import first_problem
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import suggestion
from llamakiln.values import Value

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8080

_Text = BeforeValidator(text)
_Count = BeforeValidator(count)
_CacheType = Annotated[str | None, BeforeValidator(cache_type)]
_NotNegative = Annotated[Annotated[int, Field(ge=0, lt=1 << 31)] | None, _Count]
_NumberOrAuto = Annotated[Annotated[int, Field(ge=-1, lt=1 << 31)] | None, _Count]


class Profile(Value):
    model_config = ConfigDict(extra="forbid")

    format: Annotated[int, Field(ge=1), _Count] = 1
    build: Annotated[str, _Text] = "current"
    model: Annotated[str | None, _Text] = None
    hf: Annotated[str | None, _Text] = None
    mmproj: Annotated[str | None, _Text] = None
    draft_model: Annotated[str | None, _Text] = None
    context: _NotNegative = None
    parallel: _NumberOrAuto = None
    gpu_layers: Annotated[int | Literal["all", "auto"] | None, BeforeValidator(layers)] = None
    gpus: Annotated[tuple[str, ...], BeforeValidator(uuids)] = ()
    """UUIDs, in the split's order."""
    rpc: Annotated[tuple[str, ...], BeforeValidator(workers)] = ()
    """Workers as host:port. They come before the cards in the split, as in llama.cpp."""
    tensor_split: Annotated[tuple[float, ...], BeforeValidator(shares)] = ()
    flash_attention: Annotated[Literal["on", "off", "auto"] | None, BeforeValidator(switch)] = None
    cache_type_k: _CacheType = None
    cache_type_v: _CacheType = None
    cpu_moe_layers: _NotNegative = None
    ubatch: _NotNegative = None
    threads: _NumberOrAuto = None
    host: Annotated[str, _Text] = DEFAULT_HOST
    port: Annotated[int, Field(ge=1, le=65535), _Count] = DEFAULT_PORT
    api_key_file: Annotated[str | None, _Text] = None
    secret_env_file: Annotated[str | None, _Text] = None
    """Variables such as HF_TOKEN, in a file that only the owner can read."""
    restart: bool = False
    cwd: Annotated[str | None, _Text] = None
    args: Annotated[tuple[str, ...], BeforeValidator(words)] = ()
    env: Annotated[dict[str, str], BeforeValidator(variables)] = {}

    def changed(self, **typed: Any) -> Self:
        """A copy with values as the user typed them. A wrong one is refused by name."""
        for key in typed.keys() - Profile.model_fields.keys():
            raise BadInput("profile-invalid", f"A profile has no key {key!r}.", nearest_key(key))
        try:
            return self.replace(**typed)
        except ValidationError as failure:
            message = f"That is not a valid setting: {first_problem(failure)}."
            raise BadInput("profile-invalid", message, "Correct that value.") from None

    def is_set(self, key: str) -> bool:
        return bool(getattr(self, key) != Profile.model_fields[key].default)

    def path(self, written: str) -> Path:
        """Where a path in this profile leads, once `~` and `cwd` are applied."""
        return user_path(user_path(self.cwd or ".") / os.path.expanduser(written))  # noqa: PTH111


_OTHER_NAMES = {
    "ctx": "context",
    "ctx_size": "context",
    "n_ctx": "context",
    "slots": "parallel",
    "ngl": "gpu_layers",
    "cards": "gpus",
    "devices": "gpus",
    "projector": "mmproj",
    "hf_repo": "hf",
    "model_draft": "draft_model",
    "arguments": "args",
    "extra_args": "args",
    "flags": "args",
    "environment": "env",
}


def nearest_key(typed: str) -> str:
    """What to do about a key that profiles do not have."""
    if typed in _OTHER_NAMES:
        return f"Did you mean {_OTHER_NAMES[typed]}?"
    return suggestion(typed, Profile.model_fields) or "Other llama-server flags go in args."


@dataclass(frozen=True)
class Setting:
    key: str
    flags: tuple[str, ...]
    """The first is the spelling that every build knows."""
    variable: str


SETTINGS = tuple(
    Setting(key, tuple(flags.split()), f"LLAMA_ARG_{variable}")
    for key, flags, variable in (
        ("model", "-m --model", "MODEL"),
        ("hf", "-hf -hfr --hf-repo", "HF_REPO"),
        ("mmproj", "--mmproj -mm", "MMPROJ"),
        ("draft_model", "-md --model-draft --spec-draft-model", "MODEL_DRAFT"),
        ("rpc", "--rpc", "RPC"),
        ("context", "-c --ctx-size", "CTX_SIZE"),
        ("parallel", "-np --parallel", "N_PARALLEL"),
        ("gpu_layers", "-ngl --gpu-layers --n-gpu-layers", "N_GPU_LAYERS"),
        ("tensor_split", "-ts --tensor-split", "TENSOR_SPLIT"),
        ("flash_attention", "-fa --flash-attn", "FLASH_ATTN"),
        ("cache_type_k", "-ctk --cache-type-k", "CACHE_TYPE_K"),
        ("cache_type_v", "-ctv --cache-type-v", "CACHE_TYPE_V"),
        ("cpu_moe_layers", "--n-cpu-moe -ncmoe", "N_CPU_MOE"),
        ("ubatch", "-ub --ubatch-size", "UBATCH"),
        ("threads", "-t --threads", "THREADS"),
        ("host", "--host", "HOST"),
        ("port", "--port", "PORT"),
        ("api_key_file", "--api-key-file", "API_KEY_FILE"),
    )
)
BY_FLAG = {flag: setting for setting in SETTINGS for flag in setting.flags}
EVERY_EXPERT = Setting("cpu_moe_layers", ("-cmoe", "--cpu-moe"), "LLAMA_ARG_CPU_MOE")
"""A switch that stands for the largest value of that key."""
MAIN_KEYS = (
    "model",
    "hf",
    "mmproj",
    "rpc",
    "context",
    "parallel",
    "gpu_layers",
    "tensor_split",
    "host",
    "port",
    "api_key_file",
)
"""Those that an import takes out of the arguments. The rest stay as the user wrote them."""

_OTHER_SOURCES = ("-mu", "--model-url", "-dr", "--docker-repo", "--models-dir", "--models-preset")


def lifted(profile: Profile, keys: Collection[str] | None = None) -> Profile:
    """The same launch, with flags moved out of `args` and into the keys that stand for them."""
    options = arguments_in(profile.args)
    for setting in SETTINGS:
        given = [option for option in options if option.flag in setting.flags]
        if not given or (keys is not None and setting.key not in keys):
            continue
        if setting.key in ("rpc", "api_key_file") and len(given) + profile.is_set(setting.key) > 1:
            continue  # llama.cpp adds these up
        if not profile.is_set(setting.key):
            values = given[-1].values or (("on",) if setting.key == "flash_attention" else ())
            if len(values) != 1 or not (changed := _with(profile, setting.key, values[0])):
                continue  # left for the check of flags to report
            profile = changed
        options = [option for option in options if option not in given]
    return profile.replace(args=as_written(options))


def effective(profile: Profile) -> Profile:
    """The profile with every key holding what the server will use. `args` keeps the rest."""
    options, profile = arguments_in(profile.args), lifted(profile)
    for setting in SETTINGS:
        value = profile.env.get(setting.variable)
        if value and not profile.is_set(setting.key) and not last(options, *setting.flags):
            profile = _with(profile, setting.key, value) or profile
    return profile


def _with(profile: Profile, key: str, value: str) -> Profile | None:
    with contextlib.suppress(ValidationError):
        return profile.replace(**{key: value}) if value.strip() else None
    return None


def overridden(profile: Profile) -> list[tuple[str, Argument]]:
    """The options in `args` that lose to a key, each with that key."""
    return [
        (setting.key, option)
        for option in arguments_in(profile.args)
        if (setting := BY_FLAG.get(option.flag))
        and setting.key not in ("rpc", "api_key_file")
        and profile.is_set(setting.key)
    ]


def values_of(profile: Profile, *flags: str) -> list[str]:
    """The value of each use of a flag in `args`, as for -ot, which may be given many times."""
    return [option.value for option in arguments_in(profile.args) if option.flag in flags]


def value_of(profile: Profile, *flags: str, variable: str = "") -> str | None:
    """A flag's last value in `args` ("" for a switch), else its variable's, else None."""
    given = values_of(profile, *flags)
    return given[-1] if given else profile.env.get(variable)


def has_flag(profile: Profile, *flags: str, variable: str = "") -> bool:
    value = value_of(profile, *flags, variable=variable)
    return value is not None and value.lower() not in NO


def named_devices(profile: Profile) -> list[str] | None:
    named = value_of(profile, "-dev", "--device", variable="LLAMA_ARG_DEVICE")
    return named.split(",") if named else None


def split_mode(profile: Profile) -> str:
    return value_of(profile, "-sm", "--split-mode", variable="LLAMA_ARG_SPLIT_MODE") or "layer"


def keeps_every_expert_on_cpu(profile: Profile) -> bool:
    return has_flag(profile, *EVERY_EXPERT.flags, variable=EVERY_EXPERT.variable)


def names_a_model(profile: Profile) -> bool:
    """By a path, a repository, an address, a router's list, or one of llama.cpp's presets."""
    settled = effective(profile)
    variables = ("MODEL_URL", "DOCKER_REPO", "MODELS_DIR", "MODELS_PRESET")
    return bool(
        settled.model
        or settled.hf
        or any(values_of(profile, *_OTHER_SOURCES))
        or any(profile.env.get(f"LLAMA_ARG_{name}") for name in variables)
        or any(
            word.startswith(("--fim-", "--embd-", "--gpt-oss-", "--vision-"))
            and word.endswith(("-default", "-spec"))
            for word in profile.args
        )
    )


def keeps_to_cpu(profile: Profile) -> bool:
    """Whether it asks for no card at all."""
    hidden = not profile.gpus and profile.env.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return effective(profile).gpu_layers == 0 or named_devices(profile) == ["none"] or hidden


def asks_for_gpu(profile: Profile) -> bool:
    """Whether it says so itself, as opposed to leaving the choice to llama.cpp."""
    settled = effective(profile)
    if keeps_to_cpu(profile):
        return False
    if settled.gpus or any("CUDA" in name for name in named_devices(profile) or ()):
        return True
    offloads = settled.gpu_layers not in (None, "auto") or bool(settled.tensor_split)
    return offloads and not settled.rpc


def options_of(profile: Profile) -> list[Argument]:
    """The keys, then `args`. The address is always given, because builds differ in its default."""
    profile = split_secrets(profile)[0]
    losers = [option for _, option in overridden(profile)]
    free = [option for option in arguments_in(profile.args) if option not in losers]
    own = []
    for setting in SETTINGS:
        elsewhere = last(free, *setting.flags) or profile.env.get(setting.variable)
        if profile.is_set(setting.key) or (setting.key in ("host", "port") and not elsewhere):
            own.append(Argument(setting.flags[0], (spelled(getattr(profile, setting.key)),)))
    return [_with_home(option) for option in (*own, *free)]


def spelled(value: object) -> str:
    """A key's value as llama-server takes it."""
    if isinstance(value, tuple):
        return ",".join(map(spelled, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _with_home(option: Argument) -> Argument:
    """No shell stands between us and the server to expand a leading ~."""
    values = tuple(map(_home, option.values))
    return option if values == option.values else Argument(option.flag, values)


def _home(value: str) -> str:
    return os.path.expanduser(value) if value.startswith("~") and "/" in value else value  # noqa: PTH111


def argv_of(profile: Profile) -> tuple[str, ...]:
    """Without the program and without any secret."""
    return as_written(options_of(profile))


def env_of(profile: Profile) -> dict[str, str]:
    """The variables that the profile sets, without any secret."""
    env = {name: _home(value) for name, value in split_secrets(profile)[0].env.items()}
    return env | {"CUDA_VISIBLE_DEVICES": ",".join(profile.gpus)} if profile.gpus else env


def shell_line(program: object, argv: Sequence[str], env: Mapping[str, str]) -> str:
    """A command that can be pasted into a shell."""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    return " ".join([*assignments, shlex.join([str(program), *argv])])
