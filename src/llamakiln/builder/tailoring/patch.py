"""The patch itself. It adds files and lines of CMake, and edits no kernel's source."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from llamakiln.builder.patches import PatchReport, unified_diff
from llamakiln.builder.tailoring.batches import batches_of
from llamakiln.builder.tailoring.instances import (
    Instance,
    NotUnderstood,
    families_in,
    read_family,
    tiled_from_turing_on,
)
from llamakiln.builder.tree import CUDA_SOURCES, INSTANCES, has_instances
from llamakiln.cuda import kernels
from llamakiln.findings import Finding, note
from llamakiln.store.manifest import TAILORING_PATCH, Recipe
from llamakiln.toolbox.files import sha256
from llamakiln.toolbox.text import listed

_TURING = 75
_BATCHED = {
    CUDA_SOURCES: "*.cu",
    "common": "**/*.cpp",
    "src": "**/*.cpp",
    "tools/mtmd": "**/*.cpp",
    "tools/server": "*.cpp",
}
_EXPECTED_WARNINGS = ("unused-parameter", "missing-noreturn")
_PLAIN_PATH = re.compile(r"[\w./-]+")

# CMake chooses among a family's files, so each instance waits for word that its file was chosen.
_REPLACING = """
if (TARGET ggml-cuda)
    set(tailored {tailored})
    get_target_property(chosen ggml-cuda SOURCES)
    list(FILTER chosen INCLUDE REGEX "template-instances/{family}-instance")
    foreach(file IN LISTS chosen)
        get_filename_component(name "${{file}}" NAME)
        string(MAKE_C_IDENTIFIER "CHOSEN_${{name}}" word)
        set_property(SOURCE "${{file}}" PROPERTY HEADER_FILE_ONLY ON)
        set_property(SOURCE ${{tailored}} APPEND PROPERTY COMPILE_DEFINITIONS ${{word}})
    endforeach()
    target_sources(ggml-cuda PRIVATE ${{tailored}})
endif()
"""
# A target has one way of batching, so any batches that the source has become groups like ours.
_BATCHING = """
get_directory_property(targets BUILDSYSTEM_TARGETS)
foreach(target IN LISTS targets)
    get_target_property(batched ${target} UNITY_BUILD)
    get_target_property(files ${target} SOURCES)
    set(count 0)
    foreach(file IN LISTS files)
        get_source_file_property(alone "${file}" SKIP_UNITY_BUILD_INCLUSION)
        if (batched AND NOT alone AND file MATCHES "cpp$")
            math(EXPR batch "${count} / 16")
            math(EXPR count "${count} + 1")
            set_property(SOURCE "${file}" PROPERTY UNITY_GROUP together_own_${batch})
        endif()
    endforeach()
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endforeach()
"""
_BATCH = """set_source_files_properties({files}
    PROPERTIES UNITY_GROUP together_{number} SKIP_UNITY_BUILD_INCLUSION OFF)
"""


@dataclass(frozen=True)
class _Part:
    """Any of them can be taken back without the others."""

    title: str
    mark: str
    """In the name of each object file that it makes."""
    folder: str
    cmake: str
    """For the end of that folder's CMakeLists.txt."""
    files: dict[str, str] = field(default_factory=dict)


class TailoringPatch:
    def __init__(self, root: Path, recipe: Recipe, wanted: Collection[str]) -> None:
        self._root, self._in_full = root, list[str]()
        self.source_sha256 = _digest_of(root)
        self._parts = list(self._families(recipe, wanted))
        if self._parts:
            self._parts += filter(None, (_batched(root, folder) for folder in _BATCHED))
        lists = {f"{part.folder}/CMakeLists.txt" for part in self._parts}
        self._before = {name: (root / name).read_bytes().decode("latin-1") for name in lists}

    def _families(self, recipe: Recipe, wanted: Collection[str]) -> Iterator[_Part]:
        if not has_instances(self._root):
            return
        is_old = any(one.target.capability.number < _TURING for one in recipe.architectures)
        tiled = [kernels.ANY_HEAD_SIZE] if is_old else tiled_from_turing_on(self._root)
        for family, files in families_in(self._root).items():
            try:
                if not all(f"{family}-instance" in path.name for path in files):
                    raise NotUnderstood
                yield _tailored(family, read_family(files), wanted, tiled)
            except NotUnderstood:
                self._in_full.append(family)

    @property
    def applies(self) -> bool:
        return bool(self._parts)

    @property
    def findings(self) -> list[Finding]:
        if not self._parts:
            message = "How this source lays out its kernels is not known, so all are compiled."
        elif self._in_full:
            message = (
                f"The {listed(self._in_full)} kernels are not understood, so all are compiled."
            )
        else:
            return []
        return [note("built-in-full", message)]

    def apply(self) -> PatchReport:
        after = dict(self._before)
        for part in self._parts:
            after[f"{part.folder}/CMakeLists.txt"] += f"\n# llamakiln: {part.title}{part.cmake}"
            after |= part.files
        for name, text in after.items():
            path, content = self._root / name, text.encode("latin-1")
            if not path.exists() or path.read_bytes() != content:  # or Ninja would start it again
                path.write_bytes(content)
        diffs = (
            unified_diff(name, self._before.get(name, ""), after[name]) for name in sorted(after)
        )
        report = PatchReport(id=TAILORING_PATCH, state="applies", diff="".join(diffs))
        return report if self.applies else report.replace(state="not-needed")

    def take_back(self, failed_steps: Collection[str]) -> Finding | None:
        """Give up the part that made one of these steps, if any did. Apply it again afterwards."""
        for part in self._parts:
            if any(step.startswith(part.folder) and part.mark in step for step in failed_steps):
                self._parts.remove(part)
                message = f"Tailoring {part.title} did not compile, so that is built as usual."
                return note("built-in-full", message)
        return None


def _digest_of(root: Path) -> str:
    files = sorted(path for path in root.rglob("*") if path.is_file())
    listing = "".join(f"{sha256(path)} {path.relative_to(root)}\n" for path in files)
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def _tailored(
    family: str, instances: list[Instance], wanted: Collection[str], tiled: Collection[str]
) -> _Part:
    kept: dict[str, list[Instance]] = {}
    left_out: dict[Instance, str] = {}
    for one in instances:
        if unwanted := [name for name in one.groups if not kernels.among([name], wanted)]:
            left_out[one] = unwanted[0]
        elif one.is_tiled_attention and not kernels.among(one.groups, tiled):
            left_out[one] = "attention for cards before Turing"
        else:
            kept.setdefault(_share_of(one), []).append(one)
    mark = f"tailored-{family}-"
    texts = {f"{mark}{share}.cu": _kept_file(held) for share, held in kept.items()}
    if left_out:
        texts[f"{mark}left-out.cu"] = _left_out_file(left_out)
    names = " ".join(f"template-instances/{name}" for name in texts)
    cmake = _REPLACING.format(tailored=names, family=family)
    files = {f"{INSTANCES}/{name}": text for name, text in texts.items()}
    return _Part(f"the {family} kernels", mark, CUDA_SOURCES, cmake, files)


def _share_of(instance: Instance) -> str:
    """What one file holds never depends on what else is kept, so the compiler cache can have it."""
    words = " ".join(instance.groups)
    if "_mma_" in instance.function:  # a whole head size would keep the other cores waiting
        words += f" {instance.arguments[-1]}"
    return re.sub(r"\W+", "-", words).lower()


def _if_chosen(instance: Instance, lines: str) -> str:
    word = re.sub(r"\W", "_", instance.file)
    return f"#ifdef CHOSEN_{word}\n{lines}\n#endif\n"


def _kept_file(instances: list[Instance]) -> str:
    held = " ".join(map(kernels.BUILT.format, instances[0].groups))
    text = f'#include "{instances[0].header}"\n\n'
    for number, one in enumerate(instances):
        says_so = f'__attribute__((used)) static const char held_{number}[] = "{held}";'
        text += _if_chosen(one, f"template {one.signature};\n{says_so}")
    return text


def _left_out_file(left_out: dict[Instance, str]) -> str:
    """The header's templates are read under other names, so that these can take theirs."""
    templates = {one.function: one for one in left_out}
    text = "".join(f'#pragma GCC diagnostic ignored "-W{one}"\n' for one in _EXPECTED_WARNINGS)
    text += "".join(f"#define {name} real_{name}\n" for name in templates)
    text += f'#include "{next(iter(left_out)).header}"\n'
    for name, one in templates.items():
        text += f"#undef {name}\n{one.template};\n"
    for one, name in left_out.items():
        message = f"{kernels.NOT_BUILT.format(name)} This build was tailored to other models."
        text += _if_chosen(one, f'template <> {one.signature} {{ GGML_ABORT("{message}"); }}')
    return text


def _batched(root: Path, folder: str) -> _Part | None:
    listing = root / folder / "CMakeLists.txt"
    if not listing.is_file():
        return None
    has_its_own = b"UNITY_BUILD" in listing.read_bytes()
    found = listing.parent.glob("*.cpp" if has_its_own else _BATCHED[folder])
    names = {path: str(path.relative_to(listing.parent)) for path in found}
    batches = batches_of(path for path, name in names.items() if _PLAIN_PATH.fullmatch(name))
    cmake = _BATCHING
    for number, batch in enumerate(batches):
        cmake += _BATCH.format(files=" ".join(map(names.__getitem__, batch)), number=number)
    title = f"the small files of {folder}"
    return _Part(title, "unity_together_", folder, cmake) if batches else None
