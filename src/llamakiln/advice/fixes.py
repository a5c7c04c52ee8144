"""Fixes that are ours to make. Each can show its change before anything is touched."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from llamakiln.builder.choices import Choices
from llamakiln.cuda.architectures import cmake_list
from llamakiln.findings import Finding, KilnError, Refused
from llamakiln.findings.finding import Offer
from llamakiln.machine.model import Machine
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import load_profile, save_profile
from llamakiln.store import builds
from llamakiln.store.manifest import SERVER, Recipe, Source
from llamakiln.values import Value


class Change(Value):
    what: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.what}: {self.before or 'unset'} → {self.after or 'unset'}"


class ChangeProfile(Value):
    title: str
    name: str
    saved: Profile
    """As it was on disk when this was proposed."""
    wanted: Profile
    caveat: str = ""

    @property
    def changes(self) -> list[Change]:
        return _between(_profile_facts(self.saved), _profile_facts(self.wanted))

    def apply(self) -> str:
        if load_profile(self.name) != self.saved:
            message = f"{self.name} has been edited since this fix was worked out."
            raise Refused("profile-changed", message, "Launch it again. Nothing was changed.")
        save_profile(self.name, self.wanted)
        return f"Saved {self.name}."


class RollBack(Value):
    title: str
    current: str
    earlier: str
    caveat: str = "Every profile that follows the current build will use it."

    @property
    def changes(self) -> list[Change]:
        return [Change(what="current build", before=self.current, after=self.earlier)]

    def apply(self) -> str:
        builds.use_build(self.earlier)
        return f"The current build is now {self.earlier}."


class Rebuild(Value):
    """Another recipe. Building is long work, so whoever shows this also starts it."""

    title: str
    failed: Recipe | None
    recipe: Recipe
    jobs: int | None = None
    gpus: tuple[int, ...] = ()
    machines: tuple[Machine, ...] = ()
    """Whom the failed build was for, which a recipe does not say."""
    caveat: str = ""

    @property
    def changes(self) -> list[Change]:
        before = _recipe_facts(self.failed) if self.failed else {}
        jobs = {"jobs": str(self.jobs)} if self.jobs else {}
        return _between(before, _recipe_facts(self.recipe) | jobs)

    @property
    def choices(self) -> Choices:
        return Choices.like(self.recipe).replace(gpus=self.gpus, machines=self.machines)

    @property
    def command(self) -> str:
        choices, source = self.choices, self.recipe.source.public
        options: list[tuple[str, object]] = [
            ("--source", source.location != Source().location and source.location),
            ("--ref", source.ref),
            ("--toolkit", choices.toolkit),
            ("--host-compiler", choices.host_compiler),
            ("--arch", choices.architectures),
            *(("--patch", patch) for patch in choices.patches),
            *(("--program", name) for name in choices.programs if name != SERVER),
            *(("-D", f"{name}={value}") for name, value in choices.options.items()),
            *(("--gpu", str(index)) for index in self.gpus),
            *(("--target", machine.file) for machine in self.machines),
            ("--jobs", self.jobs),
        ]
        words = [word for flag, value in options if value for word in (flag, str(value))]
        return shlex.join(["llamakiln", "build", *(["--cpu"] if choices.cpu else []), *words])


Remedy = ChangeProfile | RollBack | Rebuild


class Advised(Refused):
    """A failure of our own build or server, with the fixes that we could make."""

    remedies: tuple[Remedy, ...] = ()
    profile: str | None = None

    @classmethod
    def about(
        cls,
        failure: KilnError,
        findings: Iterable[Finding],
        remedies: Sequence[Remedy],
        profile: str | None = None,
    ) -> Self:
        offers = tuple(map(_offer, remedies))
        root, *rest = findings
        if offers and not root.fix:
            root = root.replace(fix=offers[0].sentence)
        advised = cls.of((root, *rest), failure.log)
        advised.remedies, advised.offers, advised.profile = tuple(remedies), offers, profile
        return advised


def name_of(remedy: Remedy) -> str:
    """As in use-port-8081. A number might come to mean another fix than the one that was shown."""
    words = re.findall(r"\w+", remedy.title.partition(", ")[0].replace(",", "").lower())
    return "-".join(words)


def _offer(remedy: Remedy) -> Offer:
    match remedy:
        case ChangeProfile():
            command = f"llamakiln explain --profile {remedy.name} --apply {name_of(remedy)}"
        case RollBack():
            command = f"llamakiln builds use {remedy.earlier}"
        case Rebuild():
            command = remedy.command
    changes = tuple(map(str, remedy.changes))
    return Offer(title=remedy.title, changes=changes, caveat=remedy.caveat, command=command)


def _between(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    return [
        Change(what=what, before=before.get(what, ""), after=after.get(what, ""))
        for what in {**before, **after}
        if before.get(what, "") != after.get(what, "")
    ]


def _profile_facts(profile: Profile) -> dict[str, str]:
    facts = {
        key: ", ".join(map(_spelled, value)) if isinstance(value, tuple) else _spelled(value)
        for key, value in profile
    }
    return facts | {"args": shlex.join(profile.args), "env": ""} | profile.env


def _spelled(value: object) -> str:
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _recipe_facts(recipe: Recipe) -> dict[str, str]:
    toolkit, compiler = recipe.toolkit, recipe.host_compiler
    return {
        "source": recipe.source.label,
        "toolkit": f"{toolkit.label} ({toolkit.nvcc})" if toolkit else "",
        "compiler": f"{compiler.label} ({compiler.cxx})" if compiler else "",
        "architectures": cmake_list(recipe.architectures),
        "patches": ", ".join(recipe.patches),
        "compression": "" if recipe.compress else "off",
        **recipe.options,
    }
