"""Fixes worked out for one failure. Each can show its change before anything is touched."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from llamakiln.builder.choices import Choices
from llamakiln.cuda.architectures import cmake_list
from llamakiln.findings import Finding, Fix, KilnError, Refused
from llamakiln.findings.fix import Change
from llamakiln.llamacpp.values import spelled
from llamakiln.profiles.profile import KEYS, Edits, Profile
from llamakiln.profiles.saved import edit_profile
from llamakiln.store.choosing import make_current, objections_to
from llamakiln.store.manifest import Recipe


class EditProfile(Fix):
    saved: Profile
    """As it was on disk when this was proposed."""
    edits: dict[str, Any]

    @classmethod
    def of(cls, text: str, name: str, saved: Profile, edits: Edits, caveat: str = "") -> Self:
        return cls(
            text=text,
            action="explain-profile",
            subject=name,
            details=(("apply", name_of(text)),),
            changes=_between(_profile_facts(saved), _profile_facts(saved.changed(**edits))),
            caveat=caveat,
            saved=saved,
            edits=dict(edits),
        )

    def apply(self) -> str:
        edit_profile(self.subject, self.edits, unless_changed_from=self.saved)
        return f"Saved {self.subject}."


class RollBack(Fix):
    @classmethod
    def of(cls, text: str, current: str, earlier: str) -> Self:
        caveats = ["Every profile that follows the current build will use it."]
        caveats += [finding.message for finding in objections_to(earlier)]
        return cls(
            text=text,
            action="use-build",
            subject=earlier,
            changes=(Change(what="current build", before=current, after=earlier),),
            caveat=" ".join(caveats),
        )

    def apply(self) -> str:
        build, against = make_current(self.subject)
        said = [f"The current build is now {build.name}.", *(one.message for one in against)]
        return " ".join(said)


class Rebuild(Fix):
    """Another recipe. Building is long work, so whoever shows this also starts it."""

    recipe: Recipe
    choices_to_build: Choices
    jobs: int | None = None

    @classmethod
    def of(
        cls,
        text: str,
        failed: Recipe | None,
        recipe: Recipe,
        asked: Choices,
        jobs: int | None = None,
    ) -> Self:
        """`asked` says whom the failed build was for, which a recipe does not."""
        choices = Choices.like(recipe).replace(gpus=asked.gpus, machines=asked.machines)
        before = _recipe_facts(failed) if failed else {}
        after = _recipe_facts(recipe) | {"jobs": str(jobs or "")}
        return cls(
            text=text,
            action="build",
            details=(*choices.as_details(), *([("jobs", str(jobs))] if jobs else [])),
            changes=_between(before, after),
            recipe=recipe,
            choices_to_build=choices,
            jobs=jobs,
        )


def with_fixes(
    failure: KilnError,
    findings: Iterable[Finding],
    fixes: Sequence[Fix],
    profile: str | None = None,
) -> Refused:
    root, *rest = findings
    if fixes and not root.fix:
        root = root.replace(fix=fixes[0])
    advised = Refused.of((root, *rest), failure.log)
    advised.fixes, advised.profile = tuple(fixes), profile
    return advised


def name_of(text: str) -> str:
    """As in use-port-8081. A number might come to mean another fix than the one that was shown."""
    words = re.findall(r"\w+", text.partition(", ")[0].replace(",", "").lower())
    return "-".join(words)


def _profile_facts(profile: Profile) -> dict[str, str]:
    facts = {key: getattr(profile, key) for key in KEYS if key not in ("args", "env")}
    words = {key: spelled(value) for key, value in facts.items() if value is not None}
    return words | {"args": shlex.join(profile.args)} | profile.env


def _between(before: Mapping[str, str], after: Mapping[str, str]) -> tuple[Change, ...]:
    return tuple(
        Change(what=what, before=before.get(what, ""), after=after.get(what, ""))
        for what in {**before, **after}
        if before.get(what, "") != after.get(what, "")
    )


def _recipe_facts(recipe: Recipe) -> dict[str, str]:
    toolkit, compiler = recipe.toolkit, recipe.host_compiler
    return {
        "source": recipe.source.label,
        "toolkit": f"{toolkit.label} ({toolkit.nvcc})" if toolkit else "",
        "compiler": f"{compiler.label} ({compiler.cxx})" if compiler else "",
        "architectures": cmake_list(recipe.architectures),
        "patches": ", ".join(recipe.patches),
        "tailored to": ", ".join(recipe.tailoring.names) if recipe.tailoring else "",
        "compression": "" if recipe.compress else "off",
        **recipe.options,
    }
