"""Give `explain` each error message of a llama.cpp tree alone, and count what it says.

  cause    It names a cause.
  quoted   It names a refused request or a failed check, and quotes the message.
  unknown  It shows the message as an error that it does not know.
  unseen   It does not take the message for an error.

The share covered is the first two. GGML_ASSERT is not counted, since every one is quoted. Sites
that no user can reach are counted, since the source does not mark them.
"""

import argparse
from collections import Counter
from pathlib import Path

from devtools.error_sites.sites import AREAS, Site, sites_in
from devtools.table import table
from llamakiln.diagnose import explain_text

OUTCOMES = ("cause", "quoted", "unknown", "unseen")


def outcome_of(site: Site) -> tuple[str, str]:
    """With the cause's id."""
    findings = explain_text(site.log)
    if not findings:
        return "unseen", ""
    cause = findings[0].cause
    if cause in ("request-failed", "assertion-failed"):
        return "quoted", cause
    return "unknown" if cause == "unknown" else "cause", cause


def _row(name: str, counts: Counter[str]) -> list[str]:
    covered = (counts["cause"] + counts["quoted"]) / max(counts.total(), 1)
    return [name, str(counts.total()), *(str(counts[one]) for one in OUTCOMES), f"{covered:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/error-sites", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("source", type=Path, help="a llama.cpp tree")
    parser.add_argument("--list", nargs="+", choices=OUTCOMES, default=(), help="show these sites")
    asked = parser.parse_args()
    if not (asked.source / "common/common.cpp").is_file():
        parser.error(f"{asked.source} is not a llama.cpp tree")
    counts: dict[str, Counter[str]] = {area: Counter() for area in AREAS}
    for site in sites_in(asked.source):
        outcome, cause = outcome_of(site)
        counts[site.area][outcome] += 1
        if outcome in asked.list:
            print(f"{site.place}: {cause or outcome}: {site.log!r}")
    rows = [_row(*area) for area in counts.items()]
    rows.append(_row("all", sum(counts.values(), Counter())))
    print(table(("Area", "Sites", *(one.title() for one in OUTCOMES), "Covered"), rows))


if __name__ == "__main__":
    main()
