"""Options that several commands share, and completion of names."""

import functools
import inspect
from collections.abc import Callable, Mapping
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from llamakiln.builder.choices import Choices


def complete_build(incomplete: str) -> list[str]:
    from llamakiln import paths

    names = ["current", *(path.name for path in (paths.data_dir() / "builds").glob("[!.]*"))]
    return sorted(name for name in names if name.startswith(incomplete))


def _saved_names(folder: str, incomplete: str) -> list[str]:
    from llamakiln import paths

    names = (path.stem for path in (paths.config_dir() / folder).glob("[!.]*.toml"))
    return sorted(name for name in names if name.startswith(incomplete))


def complete_group(incomplete: str) -> list[str]:
    return _saved_names("groups", incomplete)


def complete_profile(incomplete: str) -> list[str]:
    """Most commands that take a profile take a group too."""
    return _saved_names("profiles", incomplete) + complete_group(incomplete)


def _spelled_as_stored(complete: Callable[[str], list[str]]) -> Callable[[str | None], str | None]:
    """An accent may be typed in another way than when the name was given."""

    def find(typed: str | None) -> str | None:
        if typed is None or typed.isascii():
            return typed
        from llamakiln.toolbox.files import as_stored

        return as_stored(typed, complete(""))

    return find


_A_BUILD: dict[str, Any] = {
    "autocompletion": complete_build,
    "callback": _spelled_as_stored(complete_build),
}
_A_PROFILE: dict[str, Any] = {
    "autocompletion": complete_profile,
    "callback": _spelled_as_stored(complete_profile),
}


def examples(*lines: str) -> str:
    """An epilogue for --help whose lines are not re-wrapped."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def option(metavar: str, help: str, *names: str, **more: Any) -> Any:
    """One that takes a value. Where it has a default, its help says so in words."""
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, **more)


def switch(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help)


def profile_argument(help: str, metavar: str = "[PROFILE]") -> Any:
    return typer.Argument(metavar=metavar, help=help, **_A_PROFILE)


def build_option(help: str) -> Any:
    return option("NAME", help, **_A_BUILD)


Json = Annotated[bool, switch("Write only JSON to standard output.", "--json")]
Yes = Annotated[bool, switch("Do not ask first.", "--yes", "-y")]
MachineFile = Annotated[
    Path | None, option("FILE", "Answer for the machine in this machine file.", "--machine")
]
BuildName = Annotated[
    str, typer.Argument(metavar="BUILD", help="A build's name, or current.", **_A_BUILD)
]
ProfileName = Annotated[str, profile_argument("A profile's name.", "PROFILE")]
ServableName = Annotated[str, profile_argument("A profile's name, or a group's.", "NAME")]
GroupName = Annotated[
    str,
    typer.Argument(
        metavar="GROUP",
        help="A group's name.",
        autocompletion=complete_group,
        callback=_spelled_as_stored(complete_group),
    ),
]
Beside = Annotated[bool, switch("Leave running servers their memory and their ports.", "--beside")]


_Text, _Texts = str | None, list[str] | None
_PATCHES = "disable-pdl, glibc-math-headers, a diff file, pick:COMMIT, revert:COMMIT or pr:NUMBER."
_JUDGE = "Run with LLAMAKILN_URL set: 0 is good, 125 cannot tell, the rest bad."

# By name: the type, the option and its default.
_SHARED: dict[str, tuple[Any, Any, Any]] = {
    "source": (
        _Text,
        option(
            "URL|DIR|ARCHIVE", "Where llama.cpp comes from, or ik_llama.cpp. Default: upstream."
        ),
        None,
    ),
    "ref": (
        _Text,
        option(
            "REF",
            "A tag, branch or commit, or the line to follow from now on: stable or nightly. "
            "Default: the newest on your line, or a folder as it is.",
        ),
        None,
    ),
    "like": (_Text, build_option("Start from this build's recipe."), None),
    "toolkit": (_Text, option("VERSION|PATH", "The CUDA toolkit, as in 12.9."), None),
    "host_compiler": (_Text, option("PATH", "The host compiler, as in g++-12."), None),
    "arch": (_Text, option("LIST", 'As in "120;86", "12.0 8.6+PTX", sm_120a or native.'), None),
    "patch": (_Texts, option("PATCH", _PATCHES), None),
    "no_patch": (_Texts, option("PATCH", "Leave out a patch that was proposed."), None),
    "program": (_Texts, option("TARGET", "Build this beside llama-server, as in llama-cli."), None),
    "define": (_Texts, option("KEY=VALUE", "A CMake option.", "-D", "--define"), None),
    "gpu": (list[int] | None, option("INDEX", "Serve only this card. Default: all."), None),
    "target": (
        list[Path] | None,
        option("FILE", "Build for the cards, driver and CPU in this machine file."),
        None,
    ),
    "cpu": (bool, switch("Build without CUDA.", "--cpu"), False),
    "tailored_to": (
        _Texts,
        option(
            "PROFILE|MODEL",
            "Compile only the kernels that this can reach, in about a third of the time.",
            "--for",
            autocompletion=complete_profile,
        ),
        None,
    ),
    "all_kernels": (bool, switch("Drop the tailoring of the recipe.", "--all-kernels"), False),
    "force": (bool, switch("Go ahead although the plan says no.", "--force"), False),
    "request": (
        Path | None,
        option("FILE", "Send this instead: a prompt, or chat requests as JSON."),
        None,
    ),
    "judge": (_Text, option("COMMAND", _JUDGE), None),
    "rounds": (int, option("N", "Send the requests N times to each server.", min=1, max=10_000), 1),
    "hang_after": (
        float,
        option("SECONDS", "This much silence is a hang. Default: 300.", min=1),
        300,
    ),
    "stop_running": (
        bool,
        switch("Stop running servers for the trials, and bring them back.", "--stop-running"),
        False,
    ),
    "fresh": (bool, switch("Drop what an interrupted one has measured.", "--fresh"), False),
}
TOOLS = (
    "toolkit",
    "host_compiler",
    "arch",
    "patch",
    "no_patch",
    "define",
    "cpu",
    "tailored_to",
    "all_kernels",
)
RECIPE = ("source", "ref", "like", *TOOLS, "program", "gpu", "target", "force")
TRIAL = ("request", "judge", "hang_after", "stop_running", "fresh")
Jobs = Annotated[
    int | None, option("N", "Default: what cores and memory allow.", "--jobs", "-j", min=1)
]
Fetch = Annotated[bool, switch("Fetch what is missing, without asking.", "--fetch")]
Verbose = Annotated[bool, switch("Show every line of a build.", "--verbose", "-v")]


def taking(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these shared options as well. It finds their values in its context."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters
        shared = []
        for name in names:
            kind, declared, default = _SHARED[name]
            annotation = Annotated[kind, declared]  # type: ignore[valid-type]
            shared.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )

        @functools.wraps(command)
        def run(**given: Any) -> None:
            if given.get("cpu") and (given["toolkit"] or given["arch"]):
                raise typer.BadParameter(
                    "--cpu builds without CUDA, so it takes no --toolkit or --arch"
                )
            command(**{name: given[name] for name in own})

        parameters = [*own.values(), *shared]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def choices_given(given: Mapping[str, Any], base: "Choices | None" = None) -> "Choices":
    """From the shared options that make a recipe."""
    from llamakiln.builder.choices import choices_from
    from llamakiln.launch.tailoring import tailored

    return tailored(choices_from(given, base), given["tailored_to"], in_full=given["all_kernels"])
