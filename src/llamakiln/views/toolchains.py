"""Fetched toolchains, in rows and in JSON."""

from typing import Any

from llamakiln.builder.downloads import Download
from llamakiln.builder.on_request import Equipped
from llamakiln.machine.fetched import Toolchain
from llamakiln.toolbox.files import folder_size
from llamakiln.toolbox.text import listed, size

HEADERS = ("Name", "Holds", "Size", "Folder")


def contents(toolchain: Toolchain) -> str:
    runtime = None if toolchain.toolkit else toolchain.runtime
    held = Download(
        toolkit=toolchain.toolkit, runtime=runtime, gcc=toolchain.gcc, helpers=toolchain.helpers
    )
    return held.label


def document(toolchain: Toolchain) -> dict[str, Any]:
    facts = toolchain.model_dump(mode="json")
    return {"name": toolchain.name, **facts, "bytes": folder_size(toolchain.path)}


def row(toolchain: Toolchain) -> tuple[str, ...]:
    taken = size(folder_size(toolchain.path))
    return toolchain.name, contents(toolchain), taken, str(toolchain.path)


def outcome(done: Equipped) -> list[tuple[str, str]]:
    """Each line with its mark."""
    fetched, prepared = done.toolchain, done.prepared
    lines = [("ok", f"Fetched {contents(fetched)}." if fetched else "There is nothing to fetch.")]
    if prepared.test_compile_passed and (recipe := prepared.plan.recipe):
        tools = (one.label for one in (recipe.toolkit, recipe.host_compiler) if one)
        lines.append(("ok", f"{listed(tools)} pass the test compile."))
    return lines
