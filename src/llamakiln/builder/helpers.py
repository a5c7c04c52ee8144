"""git, ccache and OpenSSL, which come along with a download, and the words that offer one."""

from collections.abc import Iterator, Sequence

from llamakiln.builder.choices import Choices
from llamakiln.builder.conda import subdir_of
from llamakiln.builder.downloads import Download
from llamakiln.builder.installing import install, with_command
from llamakiln.builder.linking import lacks_https
from llamakiln.builder.patches import BUILTIN_PATCHES
from llamakiln.builder.source import is_repository
from llamakiln.builder.tree import Tree
from llamakiln.findings import Finding, Fix, error, note
from llamakiln.machine.model import Machine
from llamakiln.store.manifest import Recipe

_MENDED_BY = {"dependency-missing": "git", "ccache-missing": "ccache", "https-missing": "openssl"}


def about_helpers(recipe: Recipe, machine: Machine) -> Iterator[Finding]:
    system = machine.system
    has_diffs = any(patch not in BUILTIN_PATCHES for patch in recipe.patches)
    if not machine.has_git and (has_diffs or is_repository(recipe.source)):
        fix = with_command("Install it", install(system, "git"))
        yield error("dependency-missing", "git is not installed.", fix)
    if not machine.ccache and not machine.from_file:
        message = "ccache is not installed, so every rebuild will take as long as the first."
        yield note("ccache-missing", message, with_command("Install it", install(system, "ccache")))


def with_helpers(
    downloads: Sequence[Download], recipe: Recipe, machine: Machine, tree: Tree
) -> list[Download]:
    lacking = {
        "git": not machine.has_git,
        "ccache": not machine.ccache and not machine.from_file,
        "openssl": "openssl" in lacks_https(recipe, machine, tree),
    }
    helpers = [name for name, lacks in lacking.items() if lacks]
    alone = [Download()] if helpers and subdir_of(machine.system.arch) else []
    return [download.replace(helpers=helpers) for download in downloads or alone]


def with_offer(
    findings: Sequence[Finding],
    about_tools: Sequence[Finding],
    downloads: Sequence[Download],
    choices: Choices,
) -> Iterator[Finding]:
    """The first finding that the download would mend offers it. Each keeps its own way too."""
    offer = downloads[0] if downloads else Download()
    by_download = Fix(text=offer.offer, action="fetch", details=choices.as_details())
    for finding in findings:
        is_grave = finding.severity == "error" or finding.cause == "toolkit-miscompiles"
        by_compilers = offer.has_compilers and is_grave and finding in about_tools
        if by_compilers or _MENDED_BY.get(finding.cause) in offer.helpers:
            own = _otherwise(finding.fix) or None
            yield finding.replace(fix=by_download.replace(otherwise=own))
            by_download = Fix(text="The same download mends this.")
        else:
            yield finding


def _otherwise(fix: Fix) -> Fix:
    is_an_order = fix.text.startswith(("Install", "Choose", "Prefer", "Use", "Select"))
    return fix.replace(text=f"Or {fix.text[0].lower()}{fix.text[1:]}") if is_an_order else fix
