"""Walk the whole road on this machine's cards, and print each prediction beside what happened.

It detects, plans, builds, inspects and verifies. Then it fits, launches, sends requests, monitors
and stops, on each card alone and on all together. It works in LLAMAKILN_HOME if that is set, and
otherwise in a home of its own. Arguments after -- go to `plan` and `build`.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import httpx

from devtools.gpu_check import kernels
from devtools.gpu_check.record import Record
from devtools.gpu_check.serving import PROFILE, Placement
from devtools.lab import Unavailable, fetch, lab_folder
from devtools.lab.components import MODEL_FILE
from devtools.product import Product, ProductFailed


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("--source", help="a llama.cpp folder, archive or git URL (default: the lab's source-dec)")
    add("--model", type=Path, help="a chat model's GGUF (default: the lab's model)")
    add("--build", help="compile nothing: a build's name, or the path of a llama-server to adopt")
    add("--context", type=int, default=8192, help="tokens of context (default: %(default)s)")
    add("--keep", type=Path, metavar="DIR", help="save every command's raw output here")
    add("recipe", nargs="*", metavar="-- ARGUMENT", help=argparse.SUPPRESS)
    return parser.parse_args()


def _compile(product: Product, record: Record, options: argparse.Namespace) -> dict:
    source = options.source or fetch("source-dec")
    recipe = ["--source", source, "-D", "LLAMA_USE_PREBUILT_UI=OFF", *options.recipe]
    plan = product.json("plan", *recipe)
    record.save("plan.json", plan)
    started = time.monotonic()
    build = product.json("build", *recipe, "--name", time.strftime("gpu-check-%Y%m%d-%H%M%S"))
    tools = f"CUDA {plan['toolkit']['version']}" if plan["toolkit"] else "the CPU"
    planned = f"{';'.join(plan['architectures'])} with {tools}"
    record.note("Build", planned, f"built in {time.monotonic() - started:.0f} s", True)
    return build


def _obtain_build(product: Product, record: Record, options: argparse.Namespace) -> dict:
    if options.build is None:
        return _compile(product, record, options)
    if os.sep in options.build:
        return product.json("builds", "adopt", options.build)
    return product.json("builds", "show", options.build)


def _verify(placement: Placement) -> None:
    placement.write_profile()
    result = placement.product.json("verify", placement.build, "--profile", PROFILE, allow=(0, 1))
    placement.record.save("verify.json", result)
    words = {True: "passes", False: "fails"}
    predicted, actual = words[placement.should_run], words[result["ok"]]
    placement.record.note("Verify", predicted, actual, predicted == actual)


def _walk(product: Product, record: Record, options: argparse.Namespace) -> None:
    machine = product.json("detect", allow=(0, 1))
    record.save("detect.json", machine)
    cards = [card for card in machine["gpus"] if card["visible"]]
    if not cards:
        raise ProductFailed("no card is visible here; `llamakiln detect` says why")
    for card in cards:
        about = f"capability {card['compute_capability']}, driver {machine['driver']['version']}"
        print(f"GPU {card['index']}: {card['name']}, {about}", flush=True)
    kernels.check(product, record, cards)
    model = (options.model or fetch("model") / MODEL_FILE).absolute()

    build = _obtain_build(product, record, options)
    record.save("build.json", build)
    inspection = product.json("inspect", build["path"], allow=(0, 1))
    record.save("inspect.json", inspection)
    verdicts = {gpu["uuid"]: gpu["verdict"] for gpu in inspection["gpus"]}
    cards = [{**card, "verdict": verdicts[card["uuid"]]} for card in cards]

    choices = [[card] for card in cards] + ([cards] if len(cards) > 1 else [])
    placements = [
        Placement(product, record, build["name"], model, options.context, chosen)
        for chosen in choices
    ]
    for placement in placements:
        placement.check()
    # Last, because a launch teaches the product the very figures that it is asked to predict.
    _verify(placements[-1])


def main() -> int:
    options = _options()
    product = Product(Path(os.environ.get("LLAMAKILN_HOME") or lab_folder() / "gpu-check-home"))
    record = Record(options.keep)
    try:
        _walk(product, record, options)
    except (Unavailable, ProductFailed, httpx.HTTPError) as failure:
        print(failure, file=sys.stderr)
        record.note("The check", "reaches its end", str(failure).splitlines()[0][:80], False)
    except KeyboardInterrupt:
        record.note("The check", "reaches its end", "interrupted", False)
    record.save("table.md", record.table())
    print(f"\n{record.table()}")
    return 0 if record.passed else 1


if __name__ == "__main__":
    sys.exit(main())
