"""The kernels that llama.cpp compiles ahead in template-instances, and who can reach each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llamakiln.builder.tailoring.source_text import LOCAL_INCLUDE, block_at, code_of
from llamakiln.builder.tree import CUDA_SOURCES, INSTANCES
from llamakiln.cuda import kernels

_MACRO = re.compile(r"^#[ \t]*define[ \t]+(DECL_\w+)\(([^)]*)\)[ \t]+(\S.*)", re.MULTILINE)
_USE = re.compile(r"\b(DECL_\w+)\(([^()]*)\)")
_INSTANTIATION = re.compile(r"template void (\w+) ?<([^<>]*)> ?\(([^()]*)\)")
_DEEPEST_MACRO = 4

_ATTENTION = re.compile(r"ggml_cuda_flash_attn_ext_(mma_f16|tile|vec|vec_f16|vec_f32)_case")
_FLOAT_TYPES = {"float": "F32", "half2": "F16", "nv_bfloat162": "BF16"}
_TYPE = "GGML_TYPE_"
FOR_AMD = "tiles for AMD cards"

_TILE = "BEST_FATTN_KERNEL_TILE"
_FROM_TURING_ON = re.compile(r"\n    if \(turing_mma_available\(cc\)((?: && Q->ne\[0\] != \d+)*)\)")


class NotUnderstood(Exception):
    pass


@dataclass(frozen=True)
class Instance:
    file: str
    header: str
    """As its file includes it."""
    template: str
    """Its declaration, as the header has it."""
    function: str
    arguments: tuple[str, ...]
    parameters: str

    @property
    def signature(self) -> str:
        return f"void {self.function}<{', '.join(self.arguments)}>({self.parameters})"

    @property
    def groups(self) -> tuple[str, ...]:
        """A launch reaches it only if it reaches all of these."""
        first = self.arguments[0]
        types = [one.removeprefix(_TYPE) for one in self.arguments if one.startswith(_TYPE)]
        if self.function == "mul_mat_q_case" and len(types) == 1:
            return (kernels.matrices(types[0]),)
        if self.function == "mul_mat_f_cuda" and first in _FLOAT_TYPES:
            if any(one.endswith("_CDNA") for one in self.arguments):
                return (FOR_AMD,)
            return (kernels.matrices(_FLOAT_TYPES[first]),)
        starts_with_head = re.match(r"template ?<int D(KQ)?\b", self.template) and first.isdigit()
        if _ATTENTION.fullmatch(self.function) and starts_with_head:
            if not types:
                return (kernels.head_size(first),)
            if len(types) == 2:
                return kernels.head_size(first), kernels.cache(*types)
        raise NotUnderstood

    @property
    def is_tiled_attention(self) -> bool:
        return self.function.endswith("_tile_case")


def families_in(root: Path) -> dict[str, list[Path]]:
    """The files, by the start of their names: mmq, fattn-mma-f16 and so on."""
    families: dict[str, list[Path]] = {}
    for path in sorted((root / INSTANCES).glob("*.cu")):
        families.setdefault(path.stem.partition("-instance")[0], []).append(path)
    return families


def read_family(files: list[Path]) -> list[Instance]:
    """Each file must include the same one header, and then only name instances."""
    codes = {path.name: code_of(path) for path in files}
    includes = {header for code in codes.values() for header in LOCAL_INCLUDE.findall(code)}
    if len(includes) != 1 or not all(re.fullmatch(r"[\w-]+\.cu", name) for name in codes):
        raise NotUnderstood
    header = includes.pop()
    definitions = code_of(files[0].parent / header)
    macros = _macros_in(definitions)
    instances, templates = [], dict[str, str]()
    for name, code in codes.items():
        for statement in _statements(LOCAL_INCLUDE.sub("", code), macros):
            if not (named := _INSTANTIATION.fullmatch(statement)):
                raise NotUnderstood
            function, arguments, parameters = named.groups()
            if function not in templates:
                templates[function] = _template_of(function, definitions)
            instances.append(
                Instance(name, header, templates[function], function, _split(arguments), parameters)
            )
    if not instances or not all(one.groups for one in instances):
        raise NotUnderstood
    return instances


def _split(listing: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in listing.split(","))


def _macros_in(code: str) -> dict[str, tuple[tuple[str, ...], str]]:
    """Without those that have two bodies, of which only the preprocessor knows the right one."""
    found = _MACRO.findall(code)
    names = [name for name, _, _ in found]
    return {name: (_split(takes), body) for name, takes, body in found if names.count(name) == 1}


def _statements(code: str, macros: dict[str, tuple[tuple[str, ...], str]]) -> Iterator[str]:
    def expanded(use: re.Match[str]) -> str:
        takes, body = macros.get(use[1], ((), ""))
        if len(takes) != len(_split(use[2])):
            raise NotUnderstood
        given = dict(zip(takes, _split(use[2]), strict=True))
        return re.sub(r"\w+", lambda word: given.get(word[0], word[0]), body)

    for _ in range(_DEEPEST_MACRO):
        code = _USE.sub(expanded, code)
    return filter(None, (" ".join(statement.split()) for statement in code.split(";")))


def _template_of(function: str, code: str) -> str:
    found: list[str] = re.findall(rf"template\s*<[^<>]*>\s*void\s+{function}\s*\([^()]*\)", code)
    if len(found) != 1:
        raise NotUnderstood
    return " ".join(found[0].split())


def tiled_from_turing_on(root: Path) -> list[str]:
    """The head sizes for which a card with Turing's tensor cores can get tiled attention.

    That is read from the function which chooses, and is any size unless it has the known shape.
    """
    code = code_of(root / CUDA_SOURCES / "fattn.cu")
    chooser = re.search(r"best_fattn_kernel ggml_cuda_get_best_fattn_kernel\([^()]*\) {", code)
    choices = block_at(code, chooser.start()) if chooser else ""
    if not (branch := _FROM_TURING_ON.search(choices)):
        return [kernels.ANY_HEAD_SIZE]
    taken = block_at(choices, branch.start())
    always_returns = re.search(r"[;}]\s*return \w+;\s*$", taken)
    callers = sum(
        len(re.findall(r"(?<!void )\bggml_cuda_flash_attn_ext_tile\(", path.read_text("latin-1")))
        for path in (root / CUDA_SOURCES).glob("*.cu*")
    )
    if not always_returns or _TILE in choices[: branch.start()] + taken or callers != 1:
        return [kernels.ANY_HEAD_SIZE]
    return [kernels.head_size(size) for size in re.findall(r"!= (\d+)", branch[1])]
