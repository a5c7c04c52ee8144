"""A saved way to launch a model. None always means "left to llama.cpp".

A setting may stand in its key, in `args` or in `env`. A key wins over its flag in `args`.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from llamakiln.cuda import VISIBLE_DEVICES
from llamakiln.findings import BadInput
from llamakiln.llamacpp import options, values
from llamakiln.llamacpp.options import Option
from llamakiln.llamacpp.settings import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    Argument,
    Settings,
    arguments_in,
    as_written,
)
from llamakiln.llamacpp.values import spelled
from llamakiln.toolbox.documents import first_problem
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import is_secret, suggestion
from llamakiln.values import Value

Edits = Mapping[str, Any]
"""New values by key. env.NAME is one variable, which None removes."""

_OTHER_NAMES = {
    "ctx": "context",
    "ctx_size": "context",
    "n_ctx": "context",
    "slots": "parallel",
    "temp": "temperature",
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


class Secrets(Value):
    """Taken out of a profile, and not yet written to the private files that it names."""

    api_keys: tuple[str, ...] = ()
    variables: dict[str, str] = {}


class Profile(Value):
    """A key that stands for an option is read and explained by its row in `llamacpp.options`."""

    model_config = ConfigDict(extra="forbid")

    format: Annotated[int, BeforeValidator(values.number_from(1))] = 1
    build: Annotated[str, BeforeValidator(values.text)] = "current"
    model: str | None = None
    hf: str | None = None
    mmproj: str | None = None
    draft_model: str | None = None
    context: int | None = None
    parallel: int | None = None
    gpu_layers: int | Literal["all", "auto"] | None = None
    gpus: Annotated[tuple[str, ...], BeforeValidator(values.uuids)] = ()
    """UUIDs, in the split's order."""
    rpc: tuple[str, ...] = ()
    """They come before the cards in the split, as in llama.cpp."""
    tensor_split: tuple[float, ...] = ()
    flash_attention: Literal["on", "off", "auto"] | None = None
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    cpu_moe_layers: int | None = None
    ubatch: int | None = None
    threads: int | None = None
    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT
    api_key_file: str | None = None
    secret_env_file: Annotated[str | None, BeforeValidator(values.text)] = None
    """Variables such as HF_TOKEN, in a file that only the owner can read."""
    restart: bool = False
    cwd: Annotated[str | None, BeforeValidator(values.text)] = None
    args: Annotated[tuple[str, ...], BeforeValidator(values.words)] = ()
    env: Annotated[dict[str, str], BeforeValidator(values.variables)] = {}
    # New keys go here: see __repr_args__.
    batch: int | None = None
    alias: str | None = None
    draft_hf: str | None = None
    pin_gpus: bool = True
    """False where a fit chose `gpus`, so that the next one may choose others."""
    margin_mib: Annotated[int | None, BeforeValidator(values.mebibytes)] = None
    """What a fit leaves free on each card, for other programs."""
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    secrets: Secrets = Field(default_factory=Secrets, exclude=True, repr=False)

    @field_validator(*options.BY_KEY, mode="before")
    @classmethod
    def _read(cls, value: Any, field: ValidationInfo) -> Any:
        return options.BY_KEY[str(field.field_name)].read(value)

    def __repr_args__(self) -> Iterable[tuple[str | None, Any]]:
        """An unfinished experiment knows its profile by this, so a new key counts only if set."""
        first_keys = KEYS[: KEYS.index("env") + 1]
        return [(key, getattr(self, key)) for key in KEYS if key in first_keys or self.is_set(key)]

    def is_set(self, key: str) -> bool:
        return bool(getattr(self, key) != DEFAULTS[key])

    def value(self, key: str) -> Any:
        """A setting's value, whether it stands in its key, in `args` or in `env`."""
        option = options.BY_KEY.get(key)
        if option is None or self.is_set(key):
            return getattr(self, key)
        elsewhere = self.settings[option]
        return DEFAULTS[key] if elsewhere is None else elsewhere

    @property
    def settings(self) -> Settings:
        """What the server is given, before any build has a say. It holds no secret."""
        return self._settings

    @cached_property
    def _settings(self) -> Settings:
        args, env, _ = self.without_secrets()
        ignored = self.overridden()
        rest = Settings(tuple(one for one in arguments_in(args) if one not in ignored), env)
        own = []
        for key, option in options.BY_KEY.items():
            # The address is always given, because builds differ in its default.
            unnamed_address = option in (options.HOST, options.PORT) and option not in rest
            if self.is_set(key) or unnamed_address:
                own.append(Argument.of(option, getattr(self, key)))
        env = {name: _with_home(value) for name, value in env.items()}
        if self.gpus:
            env[VISIBLE_DEVICES] = ",".join(self.gpus)
        arguments = tuple(map(_argument_with_home, (*own, *rest.arguments)))
        return Settings(arguments, env, user_path(self.cwd) if self.cwd else None)

    def overridden(self) -> list[Argument]:
        """The flags in `args` that lose to a key. Workers and files of keys are added to it."""
        winners = [option for key, option in options.BY_KEY.items() if self.is_set(key)]
        winners = [one for one in winners if one not in (options.RPC, options.API_KEY_FILE)]
        return [argument for argument in arguments_in(self.args) if argument.option in winners]

    @property
    def has_secrets(self) -> bool:
        """Whether any stands in `args` or `env`."""
        return self.without_secrets()[2] != Secrets()

    def without_secrets(self) -> tuple[tuple[str, ...], dict[str, str], Secrets]:
        """What is left of `args` and `env`, and the secrets that were typed into them."""
        env, kept = dict(self.env), []
        listings = [env.pop(options.KEY_VARIABLE, "")]
        for argument in arguments_in(self.args):
            meant = options.meant_by(argument.flag)
            if meant is options.API_KEY and argument.values:
                listings += argument.values
            elif meant is options.TOKEN and argument.values:
                env[options.TOKEN_VARIABLE] = argument.value
            else:
                kept.append(argument)
        keys = [key.strip() for listing in listings for key in listing.split(",") if key.strip()]
        hidden = {}
        for name, value in list(env.items()):
            holds_a_key = set(keys) & set(re.split(r"[\s,=\"']", value))
            if is_secret(name, value) or holds_a_key:
                hidden[name] = env.pop(name)
        return as_written(kept), env, Secrets(api_keys=tuple(keys), variables=hidden)

    def changed(self, **edits: Any) -> Self:
        """With these settings changed wherever they stand. A wrong value is refused by name."""
        fields = {key: value for key, value in edits.items() if not key.startswith("env.")}
        for key in fields.keys() - Profile.model_fields.keys():
            raise BadInput("profile-invalid", f"A profile has no key {key!r}.", nearest_key(key))
        if variables := {key[4:]: edits[key] for key in edits if key not in fields}:
            env = fields.get("env", self.env) | variables
            fields["env"] = {name: value for name, value in env.items() if value is not None}
        try:
            profile = self.replace(**{"secrets": self._secrets_left_by(fields)} | fields)
        except ValidationError as failure:
            message = f"That is not a valid setting: {first_problem(failure)}."
            raise BadInput("profile-invalid", message, "Correct that value.") from None
        if "args" in fields:  # they are taken as they are given
            return profile
        for key in fields.keys() & options.BY_KEY.keys():
            profile = profile._written_once(options.BY_KEY[key], was_a_key=self.is_set(key))
        return profile

    def _secrets_left_by(self, edits: Edits) -> Secrets:
        """Naming another file, or none, gives up what was waiting for the old one."""
        return Secrets(
            api_keys=() if "api_key_file" in edits else self.secrets.api_keys,
            variables={} if "secret_env_file" in edits else self.secrets.variables,
        )

    def _written_once(self, option: Option[Any], *, was_a_key: bool) -> Self:
        """The key replaces its flags and variables. A flag whose place matters stays there."""
        arguments = arguments_in(self.args)
        places = [at for at, argument in enumerate(arguments) if argument.option is option]
        env = {name: value for name, value in self.env.items() if name not in option.variables}
        if not places and env == self.env:
            return self
        value = getattr(self, option.key)
        kept = {at: argument for at, argument in enumerate(arguments) if at not in places}
        if places and not was_a_key and value not in (None, ()):
            earlier = [argument for at, argument in kept.items() if at < places[-1]]
            if _would_jump_ahead(option, earlier):
                kept[places[-1]] = Argument(arguments[places[-1]].flag, (spelled(value),))
                value = DEFAULTS[option.key]
        args = as_written(kept[at] for at in sorted(kept))
        return self.replace(args=args, env=env, **{option.key: value})

    def with_keys(self, keys: Iterable[str]) -> Self:
        """The same launch, with these settings moved into their keys wherever that is so."""
        profile = self
        for key in keys:
            option, settings = options.BY_KEY[key], profile.settings
            uses = [one for one in settings.in_order if one.option is option]
            well_formed = all(len(one.values) <= 1 for one in uses) and settings[option] is not None
            if well_formed and not (option.adds_up and len(uses) > 1):
                profile = profile.changed(**{key: profile.value(key)})
        return profile

    def adding(self, argument: Argument) -> Self:
        return self.replace(args=(*self.args, *argument.words))

    def without(self, unwanted: Collection[Argument]) -> Self:
        words = [argument.words for argument in unwanted]
        kept = (one for one in arguments_in(self.args) if one.words not in words)
        return self.replace(args=as_written(kept))

    def edits_to(self, other: "Profile") -> dict[str, Any]:
        """The fewest edits that make this into the other, so that saving can leave the rest."""
        by_setting = {
            key: other.value(key)
            for key in options.BY_KEY
            if (getattr(self, key), self.value(key)) != (getattr(other, key), other.value(key))
        }
        rest = self.changed(**by_setting)._differences(other)
        if rest.keys() & {"args", *options.BY_KEY}:  # `args` or a variable was edited as text
            return self._differences(other)
        return by_setting | rest

    def _differences(self, other: "Profile") -> dict[str, Any]:
        edits = {}
        for key in (*KEYS, "secrets"):
            if key != "env" and getattr(self, key) != getattr(other, key):
                edits[key] = getattr(other, key)
        for name in {**self.env, **other.env}:
            if self.env.get(name) != other.env.get(name):
                edits[f"env.{name}"] = other.env.get(name)
        return edits


DEFAULTS = {key: field.default for key, field in Profile.model_fields.items() if not field.exclude}
KEYS = tuple(DEFAULTS)
TOP_KEYS = (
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
"""Those that are taken out of a command. The rest of it stays as the user wrote it."""


def nearest_key(typed: str) -> str:
    """What to do about a key that profiles do not have."""
    if typed in _OTHER_NAMES:
        return f"Did you mean {_OTHER_NAMES[typed]}?"
    return suggestion(typed, KEYS) or "Other llama-server flags go in args."


def _would_jump_ahead(option: Option[Any], earlier: Iterable[Argument]) -> bool:
    """Keys come first on the command line. Would that change what these earlier flags do?"""
    for argument in earlier:
        both_place = option.places_tensors and argument.option and argument.option.places_tensors
        if both_place or options.is_bundle(argument.flag):
            return True
    return False


def _with_home(value: str) -> str:
    """No shell stands between us and the server to expand a leading ~."""
    return os.path.expanduser(value) if value.startswith("~") and "/" in value else value  # noqa: PTH111


def _argument_with_home(argument: Argument) -> Argument:
    expanded = tuple(map(_with_home, argument.values))
    return argument if expanded == argument.values else Argument(argument.flag, expanded)
