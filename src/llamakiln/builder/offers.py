"""The refs, programs and CMake options that a recipe usually has, to pick from."""

import threading
from typing import NamedTuple

from llamakiln.builder.choices import RPC_WORKERS
from llamakiln.builder.source import open_repository
from llamakiln.builder.tree import Tree
from llamakiln.store.manifest import Source

_NEWEST_REFS = 300

_PROGRAMS = {
    "llama-cli": "chat in a terminal",
    "llama-bench": "measure speed without a server",
    "llama-mtmd-cli": "ask about pictures in a terminal",
    "llama-quantize": "make a smaller quant of a model",
    "llama-imatrix": "gather what a good quant needs",
    "llama-perplexity": "measure what a quant has lost",
    "llama-gguf-split": "split or join GGUF files",
    RPC_WORKERS[0]: "lend this machine's cards to another",
}
_OPTIONS = {
    "GGML_CUDA_FA_QUANTS=all": "any pair of cache types; compiles longer",
    "GGML_CUDA_FA_ALL_QUANTS=ON": "the same, in sources that lack the above",
    "GGML_RPC=ON": "use the cards of other machines",
    "BUILD_SHARED_LIBS=OFF": "one file, with no libraries beside it",
    "GGML_NATIVE=OFF": "run on other processors too",
    "GGML_CUDA_FORCE_MMQ=ON": "never cuBLAS for quants; less memory",
    "GGML_CUDA_FORCE_CUBLAS=ON": "always cuBLAS, to rule out a fault",
    "GGML_CUDA_NO_PEER_COPY=ON": "for garbage only with several cards",
    "GGML_CUDA_GRAPHS=OFF": "slower; to rule out a fault",
}


class Ref(NamedTuple):
    name: str
    date: str
    subject: str


def usual_programs(tree: Tree) -> dict[str, str]:
    """Those that the source has, each with what it is for."""
    known = {*filter(tree.mentions, _PROGRAMS), RPC_WORKERS[0]}  # it has an earlier name too
    return {name: use for name, use in _PROGRAMS.items() if name in known}


def usual_options(tree: Tree) -> dict[str, str]:
    """As KEY=VALUE."""
    names = {option: option.partition("=")[0] for option in _OPTIONS}
    return {
        option: _OPTIONS[option]
        for option, name in names.items()
        if tree.mentions(name) and name not in tree.renamed_options
    }


def refs_of(source: Source, cancel: threading.Event | None = None) -> list[Ref]:
    """Its newest tags and branches, newest first. A remote source is fetched."""
    repository = open_repository(source, cancel)
    if repository is None:
        return []
    repository.refresh()
    listing = repository.output(
        "for-each-ref",
        f"--count={_NEWEST_REFS}",
        "--sort=-version:refname",
        "--sort=-creatordate",
        "--format=%(refname:lstrip=2)%00%(creatordate:short)%00%(subject)",
        "refs/tags",
        "refs/heads",
    )
    return [Ref(*line.split("\0", 2)) for line in listing.split("\n") if line]
