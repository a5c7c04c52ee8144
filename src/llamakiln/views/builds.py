"""Builds in words: one line for each, its facts, and how two differ."""

import contextlib
from datetime import datetime
from pathlib import Path

from pydantic import Field

from llamakiln.cuda import kernels
from llamakiln.cuda.architectures import cmake_list
from llamakiln.findings import Finding, KilnError
from llamakiln.machine.model import Machine
from llamakiln.store import builds
from llamakiln.store.features import NAMES
from llamakiln.store.manifest import Build, Manifest
from llamakiln.store.model_support import revision_label
from llamakiln.store.results import MachineResult, Status, results_of
from llamakiln.store.verdicts import judge_build, lost_libraries, missing_instructions
from llamakiln.toolbox.files import folder_size
from llamakiln.toolbox.text import counted, duration, listed, size
from llamakiln.values import Value

_NOTHING = "—"


class RecipeDifference(Value):
    what: str
    first: str | None
    second: str | None

    @property
    def row(self) -> tuple[str, str, str]:
        return self.what, self.first or _NOTHING, self.second or _NOTHING


def code_of(manifest: Manifest) -> str:
    """What it runs on, briefly: 86 120a +PTX, or CPU."""
    sass, ptx = manifest.architectures.sass, manifest.architectures.ptx
    if not sass:
        return " ".join(["PTX", *(name.removeprefix("compute_") for name in ptx)]) if ptx else "CPU"
    return " ".join([*(name.removeprefix("sm_") for name in sass), *(["+PTX"] if ptx else [])])


def made_on(manifest: Manifest) -> str:
    return f"{manifest.created.astimezone():%Y-%m-%d %H:%M}"


def now_current(build: Build) -> str:
    return f"{build.name} is now current. Running servers keep their build."


def standing(build: Build, machine: Machine, result: MachineResult | None) -> tuple[str, str]:
    """A mark and a few words on how the build stands with a machine."""
    cpu = build.manifest.cpu
    visible = {gpu.uuid for gpu in machine.visible_gpus}
    verdicts = [verdict for verdict in judge_build(build, machine) if verdict.uuid in visible]
    if cpu and cpu.arch != machine.system.arch:
        return "error", f"built for {cpu.arch}"
    if unserved := [verdict.index for verdict in verdicts if not verdict.runs]:
        return "error", f"fails on GPU {', '.join(map(str, unserved))}"
    if not machine.from_file and (lacking := missing_instructions(build, machine)):
        return "error", f"needs {lacking[0]}"
    if not machine.from_file and lost_libraries(build):
        return "error", "toolkit gone"
    if result and result.status == "excluded":
        return "error", "excluded" if result.is_ruled_out else result.failures[-1].word
    if result and result.has_failed_check:
        return "warning", "failed verify"
    if result and result.status == "tested":
        same = result.driver == machine.driver_version
        return ("ok", "tested") if same else ("warning", "driver changed")
    if any(verdict.verdict == "jit" for verdict in verdicts):
        return "warning", "JIT only"
    return "note", "planned" if result else "not tested"


def recipe_facts(manifest: Manifest) -> dict[str, str]:
    """What went into a build, by the name that each row has on screen."""
    recipe, revision, code = manifest.recipe, manifest.revision, manifest.architectures
    toolkit, tailoring = manifest.toolkit, recipe and recipe.tailoring
    compiler = listed(manifest.compilers)
    if recipe and recipe.host_compiler:
        compiler = f"{recipe.host_compiler.label} ({recipe.host_compiler.cxx})"
    patches = [
        patch.id if patch.state == "applied" else f"{patch.id} ({patch.state})"
        for patch in manifest.patches
    ]
    facts = {
        "Source": recipe.source.label if recipe else "",
        "Revision": " ".join(filter(None, [revision.tag, revision.commit])),
        "Local changes": ", ".join(revision.local_changes),
        "Patches": ", ".join(patches),
        "Toolkit": f"CUDA {toolkit.version} ({toolkit.nvcc})" if toolkit else "",
        "Compiler": compiler,
        "Asked for": cmake_list(code.asked),
        "Emitted": " ".join(code.sass + code.ptx) or "no CUDA code",
        "Tailored to": ", ".join(tailoring.names) if tailoring and manifest.kernels else "",
        "Kernels": kernels.in_words(manifest.kernels or ()),
        "CPU": _cpu(manifest),
        "Has": _features(manifest),
        "Programs": " ".join(recipe.programs) if recipe else "",
    }
    return {name: value for name, value in facts.items() if value}


def nothing_to_add(build: Build, name: str) -> str:
    return f"Build {build.name} has every kernel that {name} can reach."


def kernels_added(old: Build, new: Build) -> str:
    added = set(old.manifest.kernels_left_out) - set(new.manifest.kernels_left_out)
    made = f"Built {new.name} in {duration(new.manifest.seconds or 0)}"
    if not new.manifest.has_source_of(old.manifest):
        return f"{made}. Its source has changed since {old.name}, which stays in use."
    return f"{made}, adding {kernels.in_words(added)}. It takes the place of {old.name}."


def _features(manifest: Manifest) -> str:
    known = {name: getattr(manifest, feature) for feature, name in NAMES.items()}
    return ", ".join(
        name if has else f"no {name}" for name, has in known.items() if has is not None
    )


def _cpu(manifest: Manifest) -> str:
    cpu = manifest.cpu
    if cpu is None:
        return ""
    way = {True: ", native", False: ", portable", None: ""}[cpu.native]
    needs = "instructions unknown" if cpu.flags is None else " ".join(cpu.flags) or "any such CPU"
    return f"{cpu.arch}{way}: {needs}"


def all_facts(build: Build) -> dict[str, str]:
    manifest = build.manifest
    made = {
        "built": "built" + (f" in {duration(manifest.seconds)}" if manifest.seconds else ""),
        "adopted": f"copied from {manifest.adopted_from}",
        "referenced": f"refers to {manifest.referenced_server}",
    }[manifest.origin]
    options = manifest.recipe.options if manifest.recipe else {}
    known = manifest.model_architectures
    facts = {
        "Made": f"{made_on(manifest)}, {made}",
        **recipe_facts(manifest),
        "Options": " ".join(f"-D{name}={value}" for name, value in options.items()),
        "Models": counted(len(known), "architecture") if known else "looked up in its binaries",
        "Folder": str(build.path),
    }
    return {name: value for name, value in facts.items() if value}


def differences(first: Manifest, second: Manifest) -> list[RecipeDifference]:
    """Where two builds' recipes differ, then the CMake values that differ."""
    found = _unequal(recipe_facts(first), recipe_facts(second))
    if not any(one.what == "Patches" for one in found):  # the same names, with other contents
        found += _unequal(
            *({f"Patch {p.id}": p.sha256[:12] for p in m.patches} for m in (first, second))
        )
    chosen = [manifest.recipe.options if manifest.recipe else {} for manifest in (first, second)]
    # An option that only one tree has is not a choice that anyone made.
    names = sorted({*chosen[0], *chosen[1]} | (first.cmake_values.keys() & second.cmake_values))
    values = [
        own | manifest.cmake_values for own, manifest in zip(chosen, (first, second), strict=True)
    ]
    found += _unequal(*({name: one[name] for name in names if name in one} for one in values))
    if first.model_architectures and second.model_architectures:
        known = set(first.model_architectures), set(second.model_architectures)
        only = [", ".join(sorted(mine - theirs)) for mine, theirs in (known, known[::-1])]
        found += _unequal(*({"Only it knows": names} if names else {} for names in only))
    return found


def _unequal(first: dict[str, str], second: dict[str, str]) -> list[RecipeDifference]:
    return [
        RecipeDifference(what=name, first=first.get(name), second=second.get(name))
        for name in {**first, **second}
        if first.get(name) != second.get(name)
    ]


class BuildRow(Value):
    name: str
    current: bool
    path: Path
    size_bytes: int = 0
    created: datetime | None = None
    revision: str = ""
    code: str = ""
    status: Status | None = None
    """On the machine asked about."""
    severity: str
    standing: str
    problem: Finding | None = None
    """Why it cannot be read."""
    build: Build | None = Field(default=None, exclude=True)
    results: tuple[MachineResult, ...] = Field(default=(), exclude=True)

    @property
    def size(self) -> str:
        if self.build is None:
            return ""
        return "in place" if self.build.manifest.referenced_server else size(self.size_bytes)

    @property
    def made(self) -> str:
        return made_on(self.build.manifest) if self.build else ""


def overview(machine: Machine) -> list[BuildRow]:
    """Newest first, then those that cannot be read."""
    readable, broken = builds.list_builds()
    current = builds.current_name()
    rows = [_entry(build, machine, current) for build in readable]
    for name, problem in broken.items():
        words = "newer format" if problem.cause == "format-too-new" else "unreadable"
        row = BuildRow(
            name=name,
            current=name == current,
            path=builds.builds_dir() / name,
            severity="error",
            standing=words,
            problem=problem,
        )
        rows.append(row)
    return rows


def _entry(build: Build, machine: Machine, current: str | None) -> BuildRow:
    results: tuple[MachineResult, ...] = ()
    taken = 0
    # Another process may be removing it, and damaged results must not hide the build.
    with contextlib.suppress(KilnError, OSError):
        taken = folder_size(build.path)
        results = results_of(build)
    here = next((result for result in results if result.key == machine.identity), None)
    mark, words = standing(build, machine, here)
    return BuildRow(
        name=build.name,
        current=build.name == current,
        path=build.path,
        size_bytes=taken,
        created=build.manifest.created,
        revision=revision_label(build),
        code=code_of(build.manifest),
        status=here.status if here else None,
        severity=mark,
        standing=words,
        build=build,
        results=results,
    )
