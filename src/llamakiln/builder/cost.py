"""What compiling costs, in time and in memory."""

import re

from llamakiln.builder.tree import Tree
from llamakiln.cuda import kernels
from llamakiln.machine.model import System
from llamakiln.store.cmake_cache import is_on
from llamakiln.store.manifest import Backend, Recipe, Tailoring

# Processor seconds for one architecture, from a profile of a real build.
_COSTS = tuple(
    (re.compile(pattern), seconds)
    for pattern, seconds in (
        (r"/tailored-\S*left-out\.cu\.o", 7.0),
        (r"/tailored-fattn-vec\S*\.cu\.o", 12.0),
        (r"/tailored-fattn-mma\S*-1\.cu\.o", 140.0),
        (r"/tailored-mmq\S*\.cu\.o", 80.0),
        (r"/tailored-\S*\.cu\.o", 45.0),
        (r"/unity_together_\d\S*\.o", 32.0),
        (r"/mmq-instance-\w+fp4\.cu\.o", 170.0),
        (r"/fattn-mma\S*ncols2_1\.cu\.o", 140.0),
        (r"/(mmq-instance\S*|mmvq)\.cu\.o", 80.0),
        (r"/fattn-(mma|tile)\S*instance\S*\.cu\.o", 50.0),
        (r"-instance\S*\.cu\.o", 22.0),
        (r"\.cu\.o", 12.0),
        (r"\.c(pp|xx)\.o", 8.0),
    )
)
_OTHER_STEP = 0.5
_MIB_FOR_A_JOB = {"cuda": 2048, "cpu": 1280}

# Of the December 2026 source, which stands in until a tree has been fetched.
_USUAL_HOST_SECONDS, _USUAL_CUDA_SECONDS, _USUAL_LONGEST = 1300, 5400, 209
_SECONDS_FOR_A_HOST_BYTE = 1 / 8200
_USUAL_CACHE_PAIRS = 5  # of the dozens of fattn-vec files, unless all are asked for

# Once it is tailored. For each kind of kernel: what one group costs, and how many there are.
_SECONDS_FOR_A_GROUP = {kernels.ANY_MATRICES: (80, 25), kernels.ANY_HEAD_SIZE: (300, 7)}
_EVERY_TAILORED_BUILD, _LONGEST_TAILORED, _HOST_SHARE_IN_BATCHES = 600, 140, 0.8
FOR_A_USUAL_MODEL = Tailoring(
    kernels=(*map(kernels.matrices, ("F32", "F16", "Q4_K", "Q6_K")), kernels.head_size(128))
)


def cost_of(step: str) -> float:
    return next((cost for pattern, cost in _COSTS if pattern.search(step)), _OTHER_STEP)


def job_count(system: System, backend: Backend) -> int:
    """One for each core, unless memory would run out first."""
    memory = system.memory_mib if system.free_mib is None else system.free_mib
    return max(1, min(system.cores, memory // _MIB_FOR_A_JOB[backend]))


def seconds_to_compile(recipe: Recipe, tree: Tree, jobs: int) -> float:
    """With nothing cached. However many jobs there are, the longest file has to finish."""
    host, cuda, longest = _USUAL_HOST_SECONDS, _USUAL_CUDA_SECONDS, _USUAL_LONGEST
    if tree.host_bytes is not None:
        pairs = [name for name in tree.kernel_files if name.startswith("fattn-vec-instance")]
        every_pair = is_on(recipe.options.get("GGML_CUDA_FA_ALL_QUANTS", ""))
        left_out = () if every_pair else pairs[_USUAL_CACHE_PAIRS:]
        costs = [cost_of(f"/{name}.o") for name in tree.kernel_files if name not in left_out]
        host = round(tree.host_bytes * _SECONDS_FOR_A_HOST_BYTE)
        cuda, longest = round(sum(costs)), round(max(costs, default=0))
    if recipe.tailoring and recipe.backend == "cuda" and tree.has_instances:
        cuda = min(cuda, _tailored_seconds(recipe.tailoring))
        host, longest = round(host * _HOST_SHARE_IN_BATCHES), min(longest, _LONGEST_TAILORED)
    times = len(recipe.architectures)
    return max((host + cuda * times) / jobs, longest * times)


def _tailored_seconds(tailoring: Tailoring) -> int:
    seconds = _EVERY_TAILORED_BUILD
    for kind, (each, usual_count) in _SECONDS_FOR_A_GROUP.items():
        named = kernels.among(tailoring.kernels, [kind])
        seconds += each * (usual_count if kind in named else len(named))
    return seconds


def round_minutes(seconds: float) -> int:
    minutes = max(round(seconds / 60), 1)
    return minutes if minutes < 15 else 5 * round(minutes / 5)


def in_round_words(seconds: float) -> str:
    minutes = round(seconds / 60)
    if minutes < 2:
        return "a minute or less"
    if minutes < 90:
        return f"about {round_minutes(seconds)} minutes"
    return f"about {round(minutes / 30) / 2:g} hours"
