"""Fetch real components for the tests, the demo and the benchmarks. With no name, list them."""

import argparse
import sys

from devtools.lab import COMPONENTS, Unavailable, fetch, is_fetched, lab_folder


def _list() -> None:
    print(f"Components in {lab_folder()}:\n")
    for name, component in COMPONENTS.items():
        state = "fetched" if is_fetched(name) else f"{component.megabytes} MB"
        print(f"  {name:17} {state:>8}  {component.summary}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/lab", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a component, or `all`")
    parser.add_argument(
        "--matrix", action="store_true", help="compare the planner with real test compiles"
    )
    options = parser.parse_args()
    if options.matrix:
        from devtools.lab import matrix

        return matrix.main()
    names = options.names
    if unknown := [name for name in names if name not in (*COMPONENTS, "all")]:
        parser.error(f"there is no component {unknown[0]!r}; scripts/lab lists them")
    if not names:
        _list()
    status = 0
    for name in COMPONENTS if "all" in names else names:
        if not is_fetched(name):
            print(f"Fetching {name}…", file=sys.stderr)
        try:
            print(fetch(name), flush=True)
        except Unavailable as reason:
            print(f"Cannot fetch {name}: {reason}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
