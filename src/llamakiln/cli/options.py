"""Options that several commands share, and completion of names."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from llamakiln.builder.choices import Choices
Cpu = Annotated[bool, typer.Option("--cpu", help="Build without CUDA.")]
Force = Annotated[bool, typer.Option("--force", help="Go ahead although the plan says no.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show every line of a build.")]


def complete_build(incomplete: str) -> list[str]:
    from llamakiln import paths

    names = ["current", *(path.name for path in (paths.data_dir() / "builds").glob("[!.]*"))]
    return sorted(name for name in names if name.startswith(incomplete))


def complete_profile(incomplete: str) -> list[str]:
    from llamakiln import paths

    names = (path.stem for path in (paths.config_dir() / "profiles").glob("[!.]*.toml"))
    return sorted(name for name in names if name.startswith(incomplete))


def examples(*lines: str) -> str:
    """An epilogue for --help whose lines are not re-wrapped."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def option(metavar: str, help: str, *names: str, **more: Any) -> Any:
    """One that takes a value. Where it has a default, its help says so in words."""
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, **more)


Json = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
MachineFile = Annotated[
    Path | None,
    typer.Option("--machine", metavar="FILE", help="Answer for the machine in this machine file."),
]
BuildName = Annotated[
    str,
    typer.Argument(
        metavar="BUILD", help="A build's name, or current.", autocompletion=complete_build
    ),
]
ProfileName = Annotated[
    str,
    typer.Argument(metavar="PROFILE", help="A profile's name.", autocompletion=complete_profile),
]

SourceName = Annotated[
    str | None, option("URL|DIR|ARCHIVE", "Where llama.cpp comes from. Default: upstream.")
]
Ref = Annotated[
    str | None,
    option("REF", "A tag, branch or commit. Default: the latest release, or a folder as it is."),
]
Like = Annotated[
    str | None, option("BUILD", "Start from this build's recipe.", autocompletion=complete_build)
]
ToolkitName = Annotated[str | None, option("VERSION|PATH", "The CUDA toolkit, as in 12.9.")]
CompilerName = Annotated[str | None, option("PATH", "The host compiler, as in g++-12.")]
Arch = Annotated[str | None, option("LIST", 'As in "120;86", "12.0 8.6+PTX", sm_120a or native.')]
Patches = Annotated[
    list[str] | None,
    option(
        "PATCH",
        "disable-pdl, glibc-math-headers, a diff file, pick:COMMIT, revert:COMMIT or pr:NUMBER.",
    ),
]
NoPatches = Annotated[list[str] | None, option("PATCH", "Leave out a patch that was proposed.")]
Programs = Annotated[
    list[str] | None, option("TARGET", "Build this beside llama-server, as in llama-cli.")
]
Defines = Annotated[list[str] | None, option("KEY=VALUE", "A CMake option.", "-D", "--define")]
Gpus = Annotated[list[int] | None, option("INDEX", "Serve only this card. Default: all.")]
Targets = Annotated[
    list[Path] | None, option("FILE", "Build for the cards, driver and CPU in this machine file.")
]
Jobs = Annotated[
    int | None, option("N", "Default: what cores and memory allow.", "--jobs", "-j", min=1)
]


def choices_from(given: dict[str, Any], base: "Choices | None" = None) -> "Choices":
    """A command's options on top of `base`. One that the command lacks counts as not given."""
    from llamakiln.builder.choices import Choices, parse_options
    from llamakiln.builder.patches import patch_id
    from llamakiln.builder.source import source_from
    from llamakiln.machine.model import read_machine
    from llamakiln.store.builds import get_build

    given = defaultdict(lambda: None, given)
    if given["cpu"] and (given["toolkit"] or given["arch"]):
        raise typer.BadParameter("--cpu builds without CUDA, so it takes no --toolkit or --arch")
    if given["like"]:
        base = Choices.like_build(get_build(given["like"]), given["ref"])
    base = base or Choices()
    named = given["source"] or (given["ref"] and not given["like"])
    without = [patch_id(typed) for typed in given["no_patch"] or ()]
    patches = (*base.patches, *map(patch_id, given["patch"] or ()))
    programs = [
        name for typed in given["program"] or () for name in typed.replace(",", " ").split()
    ]
    return base.replace(
        source=source_from(given["source"], given["ref"]) if named else base.source,
        cpu=given["cpu"] or (base.cpu and not (given["toolkit"] or given["arch"])),
        toolkit=given["toolkit"] or base.toolkit,
        host_compiler=given["host_compiler"] or base.host_compiler,
        architectures=base.architectures if given["arch"] is None else given["arch"],
        patches=[one for one in patches if one not in without],
        without_patches=without,
        programs=(*base.programs, *programs),
        options=base.options | parse_options(given["define"] or ()),
        gpus=given["gpu"] or (),
        machines=[read_machine(Path(path)) for path in given["target"] or ()],
        force=bool(given["force"]),
    )
