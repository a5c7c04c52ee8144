"""What the user asked for, matched to the machine's tools and the tree's options."""

import contextlib
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from llamakiln.builder.patches import patch_id
from llamakiln.builder.source import default_source, source_from
from llamakiln.builder.tree import Tree
from llamakiln.cuda.architectures import cmake_list
from llamakiln.findings import BadInput, Finding, Fix, error, warning
from llamakiln.machine.compilers import cxx_of, probe_compiler
from llamakiln.machine.model import Compiler, Machine, Toolkit, read_machine
from llamakiln.machine.places import is_program, nvccs_in
from llamakiln.machine.toolkits import probe_toolkit
from llamakiln.store.builds import get_build
from llamakiln.store.cmake_cache import is_on
from llamakiln.store.manifest import SERVER, Build, Recipe, Source, Tailoring
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import is_secret_name, listed, suggestion
from llamakiln.values import Value, Version

_OPTION = re.compile(r"(?:-D\s*)?([A-Za-z_][\w.+-]*)(?::[A-Z]+)?=([^\0\n]*)")

# CMake options that stand for one of the planner's own choices, and are checked like it.
_CHOICE_OF_OPTION = {
    "CMAKE_CUDA_ARCHITECTURES": "architectures",
    "CMAKE_CUDA_COMPILER": "toolkit",
    "CUDAToolkit_ROOT": "toolkit",
    "CMAKE_CUDA_HOST_COMPILER": "host_compiler",
    "CMAKE_CXX_COMPILER": "host_compiler",
    "CMAKE_C_COMPILER": "host_compiler",
}

RPC_WORKERS = ("ggml-rpc-server", "rpc-server")
"""One program, under its present name and its earlier one."""

_MEMORY_ORACLE = "llama-fit-params"
_READ_BY_CMAKE = re.compile(r"CMAKE_|CUDA(Toolkit)?_|BUILD_SHARED_LIBS$|\w+_(ROOT|DIR|LIBRARY)$")


class Choices(Value):
    source: Source | None = None
    cpu: bool = False
    toolkit: str | None = None
    """A version, or the path of an nvcc or of its toolkit."""
    host_compiler: str | None = None
    """A path, a name such as g++-12, or a major version of GCC."""
    architectures: str | None = None
    """As typed."""
    patches: tuple[str, ...] = ()
    without_patches: tuple[str, ...] = ()
    """Built-in patches that the planner must not add."""
    programs: tuple[str, ...] = ()
    """CMake targets, beside llama-server."""
    options: dict[str, str] = {}
    gpus: tuple[int, ...] = ()
    """The cards to serve, by index. None named means all."""
    machines: tuple[Machine, ...] = ()
    """Other machines to build for."""
    cpu_flags: tuple[str, ...] | None = None
    compress: bool = True
    tailoring: Tailoring | None = None
    force: bool = False

    @classmethod
    def like(cls, recipe: Recipe) -> Self:
        """The choices that give this recipe again."""
        return cls(
            source=recipe.source,
            cpu=recipe.backend == "cpu",
            toolkit=str(recipe.toolkit.nvcc) if recipe.toolkit else None,
            host_compiler=str(recipe.host_compiler.cxx) if recipe.host_compiler else None,
            architectures=cmake_list(recipe.architectures) or None,
            patches=recipe.patches,
            programs=recipe.programs,
            options=recipe.options,
            cpu_flags=recipe.cpu_flags,
            compress=recipe.compress,
            tailoring=recipe.tailoring,
        )

    @classmethod
    def like_build(cls, build: Build, ref: str | None = None) -> Self:
        """A build's recipe at another ref, or else at the very commit it was built from."""
        recipe, revision = build.manifest.recipe, build.manifest.revision
        if recipe is None:
            fix = Fix.by("build", "Make a new build.")
            raise BadInput("recipe-unknown", f"The recipe of {build.name} is not known.", fix)
        as_it_stood = recipe.source.ref is None and not recipe.source.is_remote
        same = None if as_it_stood else revision.tag or revision.commit or recipe.source.ref
        kept = {one.id: build.path / f"patches/{one.sha256}.diff" for one in build.manifest.patches}
        return cls.like(recipe).replace(
            source=recipe.source.replace(ref=ref or same),
            # The user's own diff file may have changed or gone since.
            patches=[
                str(kept[patch]) if patch.startswith("/") and patch in kept else patch
                for patch in recipe.patches
            ],
        )

    def as_details(self) -> tuple[tuple[str, str], ...]:
        """As a fix names them, which is as they are typed."""
        source = self.source.public if self.source else None
        usual = default_source().public.location
        named: list[tuple[str, object]] = [
            ("source", source and source.location != usual and source.location),
            ("ref", source and source.ref),
            ("toolkit", self.toolkit),
            ("host_compiler", self.host_compiler),
            ("arch", self.architectures),
            *(("patch", patch) for patch in self.patches),
            *(("no_patch", patch) for patch in self.without_patches),
            *(("program", name) for name in self.programs if name != SERVER),
            *(("define", f"{name}={value}") for name, value in self.options.items()),
            *(("gpu", str(index)) for index in self.gpus),
            *(("target", machine.file) for machine in self.machines),
            *(("for", name) for name in (self.tailoring.names if self.tailoring else ())),
        ]
        details = tuple((name, str(value)) for name, value in named if value)
        return (("cpu", ""), *details) if self.cpu else details

    def with_options_folded(self) -> Self:
        """The same choices, with options such as CMAKE_CUDA_ARCHITECTURES moved to their place."""
        options, changes = dict(self.options), dict[str, object]()
        for option, choice in _CHOICE_OF_OPTION.items():
            if (value := options.pop(option, None)) and not getattr(self, choice):
                changes.setdefault(choice, value)
        if not is_on(options.get("GGML_CUDA", "ON")):
            changes["cpu"] = True
        return self.replace(options=options, **changes)


def parse_options(typed: Iterable[str]) -> dict[str, str]:
    """KEY=VALUE pairs, with or without -D and a type."""
    options = {}
    for text in typed:
        match = _OPTION.fullmatch(text.strip())
        if not match:
            message = f"{text!r} is not a CMake option."
            raise BadInput("option-invalid", message, "Write KEY=VALUE, as in GGML_RPC=ON.")
        if is_secret_name(match[1]):
            message = f"{match[1]} looks like a secret, and options are recorded with the build."
            raise BadInput("option-invalid", message, "Leave it out.")
        options[match[1]] = match[2]
    return options


def choices_from(typed: Mapping[str, Any], base: Choices | None = None) -> Choices:
    """What was typed, by option, on top of `base`. An option that is absent is not given."""
    given = defaultdict(lambda: None, typed)
    if given["like"]:
        base = Choices.like_build(get_build(given["like"]), given["ref"])
    base = base or Choices()
    named = given["source"] or (given["ref"] and not given["like"])
    without = [patch_id(one) for one in given["no_patch"] or ()]
    patches = (*base.patches, *map(patch_id, given["patch"] or ()))
    programs = " ".join(given["program"] or ()).replace(",", " ").split()
    return base.replace(
        source=source_from(given["source"], given["ref"]) if named else base.source,
        cpu=given["cpu"] or (base.cpu and not (given["toolkit"] or given["arch"])),
        toolkit=given["toolkit"] or base.toolkit,
        host_compiler=given["host_compiler"] or base.host_compiler,
        architectures=base.architectures if given["arch"] is None else given["arch"],
        patches=[one for one in patches if one not in without],
        without_patches=without or base.without_patches,
        programs=(*base.programs, *programs),
        options=base.options | parse_options(given["define"] or ()),
        gpus=given["gpu"] or base.gpus,
        machines=[read_machine(Path(path)) for path in given["target"] or ()] or base.machines,
        force=bool(given["force"]),
    )


def choices_in(fix: Fix, base: Choices) -> Choices:
    """With what a fix asks of the next build."""
    typed: dict[str, Any] = {name: value or True for name, value in fix.known_details.items()}
    if "define" in typed:
        typed["define"] = [typed["define"]]
    return choices_from(typed, base)


def no_such_toolkit(machine: Machine, typed: str) -> Finding:
    have = listed(toolkit.version for toolkit in machine.toolkits)
    fix = f"Choose among {have}, or give the path of its nvcc." if have else ""
    return error("toolkit-not-found", f"There is no CUDA toolkit {typed} here.", fix)


def chosen_compilers(machine: Machine, typed: str | None) -> tuple[Compiler, ...]:
    if typed is None:
        return machine.compilers
    if found := _compilers_named(machine, typed):
        return found
    have = listed(compiler.cxx for compiler in machine.compilers)
    fix = f"Choose among {have}." if have else "Install GCC."
    raise BadInput("compiler-not-found", f"There is no GCC or Clang at {typed}.", fix)


def with_named_tools(machine: Machine, choices: Choices) -> tuple[Machine, Choices]:
    """Probe tools that were named by a path which detection did not know by that name."""
    choices = choices.with_options_folded()
    if machine.from_file:
        return machine, choices
    if (
        choices.toolkit
        and "/" in choices.toolkit
        and not toolkits_named(machine.toolkits, choices.toolkit)
    ):
        for nvcc in nvccs_in(user_path(choices.toolkit))[:1]:
            if isinstance(toolkit := probe_toolkit(nvcc), Toolkit):
                choices = choices.replace(toolkit=str(toolkit.nvcc))
                if toolkit.nvcc not in (known.nvcc for known in machine.toolkits):
                    machine = machine.replace(toolkits=(*machine.toolkits, toolkit))
    if choices.host_compiler and not _compilers_named(machine, choices.host_compiler):
        cxx = cxx_of(user_path(shutil.which(choices.host_compiler) or choices.host_compiler))
        same = (one for one in machine.compilers if one.cxx.resolve() == cxx.resolve())
        compiler = next(same, None) or (probe_compiler(cxx) if is_program(cxx) else None)
        if isinstance(compiler, Compiler):
            choices = choices.replace(host_compiler=str(compiler.cxx))
            machine = machine.replace(compilers=[*dict.fromkeys((*machine.compilers, compiler))])
    return machine, choices


def toolkit_version(typed: str) -> Version | None:
    with contextlib.suppress(ValueError):
        return Version.parse(re.sub(r"(?i)^cuda[- ]?", "", typed.strip()))
    return None


def toolkits_named(toolkits: Sequence[Toolkit], typed: str) -> tuple[Toolkit, ...]:
    if wanted := toolkit_version(typed):
        return tuple(one for one in toolkits if one.version.starts_with(wanted))
    path = user_path(typed)
    return tuple(one for one in toolkits if path in (one.nvcc, *one.nvcc.parents[:2]))


def _compilers_named(machine: Machine, typed: str) -> tuple[Compiler, ...]:
    if "/" in typed:
        return tuple(one for one in machine.compilers if user_path(typed) in (one.cc, one.cxx))
    exact = tuple(one for one in machine.compilers if typed in (one.cc.name, one.cxx.name))
    named = re.fullmatch(r"(?i)(gcc|g\+\+|clang|clang\+\+|)[- ]?([0-9]{1,3}(?:\.[0-9]+)*)", typed)
    if exact or not named:
        return exact
    family = "clang" if named[1].lower().startswith("clang") else "gcc"
    version = Version.parse(named[2])
    of_family = (one for one in machine.compilers if one.family == family)
    return tuple(one for one in of_family if one.version.starts_with(version))


def programs_for(choices: Choices, tree: Tree) -> tuple[str, ...]:
    for name in choices.programs:
        if not re.fullmatch(r"\w[\w.+-]*", name):
            fix = "Name a CMake target, such as llama-cli."
            raise BadInput("option-invalid", f"{name!r} is not the name of a program.", fix)
    worker = next((name for name in RPC_WORKERS if tree.mentions(name)), RPC_WORKERS[0])
    asked = [worker if name in RPC_WORKERS else name for name in choices.programs]
    # It costs seconds to build, and answers for models that our own formulas do not cover.
    oracle = [_MEMORY_ORACLE] if tree.words and tree.mentions(_MEMORY_ORACLE) else []
    asked = [name for name in asked if name != _MEMORY_ORACLE]
    return tuple(dict.fromkeys((SERVER, *asked, *oracle)))


def unknown_programs(recipe: Recipe, tree: Tree) -> Iterator[Finding]:
    for name in recipe.programs:
        if name != "all" and not tree.mentions(name):
            programs = (word for word in tree.words or () if word.startswith("llama-"))
            message = f"This source has no program named {name}."
            yield error("program-unknown", message, suggestion(name, programs) or "Leave it out.")


def ignored_options(recipe: Recipe, tree: Tree) -> Iterator[Finding]:
    for name in recipe.options:
        if name in tree.renamed_options:
            successor = tree.renamed_options[name]
            fix = f"It is now {successor}." if successor else "Leave it out."
            yield warning("option-ignored", f"This source no longer uses {name}.", fix)
        elif not _READ_BY_CMAKE.match(name) and not tree.mentions(name):
            known = (word for word in tree.words or () if word.startswith(("GGML_", "LLAMA_")))
            yield would_ignore(name).replace(fix=suggestion(name, known))


def would_ignore(name: str) -> Finding:
    return warning("option-ignored", f"This source ignores the option {name}.")


def travel_warnings(recipe: Recipe, here: Machine, targets: Sequence[Machine]) -> Iterator[Finding]:
    ours = (recipe.host_compiler and recipe.host_compiler.glibc) or here.system.glibc
    for target in targets:
        if ours and target.system.glibc and target.system.glibc < ours:
            yield warning(
                "glibc-too-old",
                f"{target.name} has glibc {target.system.glibc}, and this build uses {ours}. "
                "It may not start there.",
                "Choose a conda compiler, which brings older headers, or build on that machine.",
            )
    if targets and is_on(recipe.options.get("GGML_NATIVE", "")):
        message = "GGML_NATIVE ties the build to this CPU, although it is meant for others."
        yield warning("cpu-illegal-instruction", message, "Leave out that option.")
