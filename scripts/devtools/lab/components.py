"""Everything the lab can fetch, with its pins."""

from pathlib import Path

from devtools.lab import conda, debian, pypi, real_build
from devtools.lab.cache import Component

MODEL_FILE = "smollm2-135m-q8_0.gguf"

_SOURCES = {
    "aug": ("0.3.16", "34ed0f9bd9431af045bb63d9324ae620ad0536653740e9bb163a2e1fcb973be6"),
    "apr": ("0.3.20", "70f01b7d915d31c617dc66610a332cb2d51cde84c8b152d09a352206323616f5"),
    "dec": ("0.3.38", "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"),
}
_GENERATIONS = {"aug": "August 2025", "apr": "April 2026", "dec": "December 2026"}
MODEL = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
)
_WHOLE_TOOLKIT = (
    "cuda-nvcc",
    "libcublas-dev",
    "cuda-cudart-dev",
    "cuda-driver-dev",
    "cuda-nvml-dev",
)
_PEERS = {"oldiron": "0.1.0", "cuda-doctor": "0.2.0", "llamastat": "0.3.0"}


def _model(folder: Path, *pins: str) -> None:
    from devtools.lab import model  # NumPy is slow to load, and nothing else here needs it

    folder.mkdir()
    model.convert(folder / MODEL_FILE, *pins)


def _newest_server(folder: Path, *_pins: str) -> None:
    real_build.copy_programs(folder, fetch("source-dec"))


_ALL = [
    Component("model", "SmolLM2 135M Instruct as Q8_0", 420, _model, MODEL),
    *(
        Component(f"source-{key}", f"llama.cpp of {month}", 300, pypi.llama_source, _SOURCES[key])
        for key, month in _GENERATIONS.items()
    ),
    *(
        Component(
            f"server-{key}",
            f"llama-server of {_GENERATIONS[key]}",
            1200,
            conda.environment,
            (f"llama.cpp =={number} cpu*",),
        )
        for key, number in (("aug", 6191), ("apr", 8646))
    ),
    Component(
        "server-dec",
        "llama-server, llama-fit-params and ggml-rpc-server, compiled from source-dec",
        1000,
        _newest_server,
        _SOURCES["dec"],
    ),
    Component(
        "ggml-cuda",
        "lib/libggml-cuda.so for four architectures",
        400,
        conda.cuda_build,
        ("llama.cpp ==7700 cuda129*", "12.9"),
    ),
    Component(
        "ggml-cuda-large",
        "lib/libggml-cuda.so of 1.1 GB",
        1800,
        conda.cuda_build,
        ("llama.cpp ==6800 cuda126*", "12.6"),
    ),
    Component(
        "cuobjdump", "NVIDIA's fatbin reader", 100, conda.environment, ("cuda-cuobjdump=13.2",)
    ),
    Component(
        "cuda-12.9",
        "A whole toolkit, which can build llama.cpp",
        3500,
        conda.environment,
        ("cuda-version=12.9", *_WHOLE_TOOLKIT),
    ),
    *(
        Component(
            f"nvcc-{version}",
            "nvcc, cudart and CCCL, without cuBLAS",
            800,
            conda.environment,
            (f"cuda-version={version}", f"cuda-nvcc-impl={version}"),
        )
        for version in ("12.0", "12.4", "12.8", "12.9", "13.0", "13.2")
    ),
    Component(
        "cuda-wheels",
        "A virtual environment with NVIDIA's 13.0 wheels",
        400,
        pypi.virtual_environment,
        ("cuda-toolkit[nvcc,cudart,cccl,nvvm,crt]==13.0.*",),
    ),
    *(
        Component(
            f"gcc-{major}", "bin/gcc and bin/g++, with their own glibc", 900, conda.gcc, (major,)
        )
        for major in ("12", "13", "14", "15")
    ),
    Component(
        "glibc-2.41",
        "bin/gcc and bin/g++: the system's GCC over a newer glibc",
        150,
        debian.glibc_sysroot,
        ("trixie",),
    ),
    *(
        Component(name, "For a machine that lacks it", 200, conda.environment, (name,))
        for name in ("ccache", "git")
    ),
    *(
        Component(
            f"python-{version}",
            "bin/python, for the install test",
            300,
            conda.environment,
            (f"python={version}",),
        )
        for version in ("3.11", "3.13")
    ),
    *(
        Component(
            f"peer-{name}",
            f"bin/{name}, which the benchmarks compare with",
            100,
            pypi.virtual_environment,
            (f"{name}=={version}",),
        )
        for name, version in _PEERS.items()
    ),
]
COMPONENTS = {component.name: component for component in _ALL}


def fetch(name: str) -> Path:
    """The component's folder, fetched first if need be. Raises Unavailable."""
    return COMPONENTS[name].provide()


def is_fetched(name: str) -> bool:
    return COMPONENTS[name].is_ready()
