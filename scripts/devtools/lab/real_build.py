"""Real llama.cpp, compiled by the product. The demo and the slow tests share this one build."""

import shutil
from pathlib import Path

from devtools.lab.cache import Unavailable, lab_folder, locked
from devtools.product import Product, ProductFailed

NAME = "demo"
_RECIPE = (
    *("--cpu", "--program", "llama-server", "--program", "llama-fit-params"),
    *("--program", "ggml-rpc-server", "--program", "llama-app"),
    *("-D", "GGML_RPC=ON", "-D", "LLAMA_USE_PREBUILT_UI=OFF"),
)


def demo_product() -> Product:
    """The product, with a home and a compiler cache in the lab instead of the user's own."""
    return Product(lab_folder() / "demo-home", {"CCACHE_DIR": str(lab_folder() / "ccache")})


def ensure_build(source: Path, *, again: bool = False) -> Path:
    """The finished build's folder."""
    product = demo_product()
    with locked("demo-build"):
        if NAME in [build["name"] for build in product.json("builds", "list")]:
            if not again:
                return Path(product.json("builds", "show", NAME)["path"])
            shutil.rmtree(product.home / "data")
        return Path(product.json("build", "--source", source, *_RECIPE, "--name", NAME)["path"])


def copy_programs(folder: Path, source: Path) -> None:
    try:
        shutil.copytree(ensure_build(source) / "bin", folder / "bin", symlinks=True)
    except ProductFailed as failure:
        raise Unavailable(str(failure)) from None
