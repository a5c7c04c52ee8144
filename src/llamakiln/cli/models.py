"""`models` and `fit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from llamakiln.cli.options import (
    Beside,
    Json,
    MachineFile,
    build_option,
    examples,
    option,
    profile_argument,
    switch,
)

if TYPE_CHECKING:
    from llamakiln.launch.prospects import Prospect
    from llamakiln.models.library import Library
    from llamakiln.models.model import Model
    from llamakiln.store.manifest import Build

commands = typer.Typer()


_Build = Annotated[str | None, build_option("The build to judge by.")]


@commands.command(
    epilog=examples(
        "llamakiln models",
        "llamakiln models /mnt/big/gguf --json",
        "llamakiln models --add-folder /mnt/big/gguf",
    )
)
def models(
    folders: Annotated[
        list[Path] | None, typer.Argument(metavar="[FOLDER]...", help="Search only these.")
    ] = None,
    build: _Build = None,
    add_folder: Annotated[Path | None, option("DIR", "Always search this folder too.")] = None,
    remove_folder: Annotated[Path | None, option("DIR", "Stop searching this folder.")] = None,
    with_fit: Annotated[
        bool, switch("Add each one's balanced context and speed.", "--fit")
    ] = False,
    as_json: Json = False,
) -> None:
    """List the models in your folders and the Hugging Face, llama.cpp and LM Studio caches."""
    from llamakiln.cli import output
    from llamakiln.models import library
    from llamakiln.store.builds import CURRENT, build_if_any
    from llamakiln.store.model_support import known_to

    judge = build_if_any(build or CURRENT)
    if add_folder:
        output.say(f"Added {library.add_folder(add_folder)} to your model folders.")
    if remove_folder:
        output.say(f"Removed {library.remove_folder(remove_folder)} from your model folders.")
    found = library.find_models([library.checked_folder(folder) for folder in folders or ()])
    known = known_to(judge, found.models)
    prospects = _prospects(found, judge) if with_fit else {}
    if as_json:
        documents = (_document(one, known, prospects.get(one.path)) for one in found.models)
        output.print_json(list(documents))
    else:
        _show_library(found, known, judge.name if judge else None, prospects)
    unreadable = (finding.as_warning() for finding in found.broken.values())
    output.show_findings(unreadable, output.err)


def _prospects(library: "Library", build: "Build | None") -> "dict[Path, Prospect]":
    from llamakiln.launch.prospects import conditions_for

    conditions = conditions_for(None, build)
    return {one.path: conditions.prospect(one.path, one.projector) for one in library.models}


def _document(
    model: "Model", known: dict[str, bool | None], prospect: "Prospect | None"
) -> dict[str, object]:
    document = model.model_dump(exclude={"projection_widths"})
    document["known_to_build"] = known[model.architecture]
    if prospect:
        from llamakiln.views.hub import prospect_document

        document |= prospect_document(prospect)
    return document


def _show_library(
    library: "Library",
    known: dict[str, bool | None],
    build: str | None,
    prospects: "dict[Path, Prospect]",
) -> None:
    from llamakiln.cli import output
    from llamakiln.toolbox.text import listed, size
    from llamakiln.views.memory import tokens

    if not library.models:
        output.show(f"No models in {listed(library.folders, 'or')}.")
        output.show("Add your own folder with: llamakiln models --add-folder DIR")
        output.show("Or find one to download with: llamakiln hub search")
        return
    rows = []
    for model in library.models:
        mark = {True: "ok", False: "error", None: None}[known[model.architecture]]
        kind = output.marked(mark, model.architecture) if mark else model.architecture
        figures = [tokens(model.trained_context) if model.trained_context else "?"]
        if prospects:
            from llamakiln.views.hub import prospect_cells

            figures += prospect_cells(prospects[model.path])
        extras = [f"{len(model.files)} shards"] if len(model.files) > 1 else []
        extras += ["projector"] if model.projector else []
        rows.append(
            (
                model.path,
                kind,
                model.quantisation,
                size(model.size_bytes),
                *figures,
                ", ".join(extras),
            )
        )
    contexts = ("Trained for", "Fits with", "tok/s") if prospects else ("Context",)
    output.show_table(("Model", "Architecture", "Quantisation", "Size", *contexts, ""), rows)
    if unknown := sorted(name for name, verdict in known.items() if verdict is False):
        output.show(output.marked("error", f"Build {build} does not know {listed(unknown, 'or')}."))


@commands.command(
    epilog=examples(
        "llamakiln fit ~/models/model.gguf",
        "llamakiln fit ggml-org/gemma-3-4b-it-GGUF:Q4_K_M",
        "llamakiln fit model.gguf --context 32k --parallel 2 --machine server.json",
        "llamakiln fit model.gguf --tensor-split 3,2 -- -ot 'ffn_up_exps=CPU' -ub 2048",
        "llamakiln fit chat --refit --prefer balanced --keep cache_type --save",
    )
)
def fit(
    target: Annotated[
        str,
        profile_argument(
            "A GGUF file, a Hugging Face OWNER/NAME:QUANT, a profile or a group.", "MODEL"
        ),
    ],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="More llama-server flags.")
    ] = None,
    build: _Build = None,
    context: Annotated[str | None, option("N", "Tokens for all slots: 32768 or 32k.")] = None,
    parallel: Annotated[int | None, typer.Option(min=1, metavar="N", help="Slots.")] = None,
    gpu_layers: Annotated[str | None, option("N|all", "Layers on the cards.")] = None,
    tensor_split: Annotated[str | None, option("3,2", "Each card's share of them.")] = None,
    cache_type: Annotated[str | None, option("T", "Of keys and values: f16, q8_0…")] = None,
    cpu_moe_layers: Annotated[
        int | None, option("N", "Layers whose experts stay on the CPU.")
    ] = None,
    ubatch: Annotated[str | None, option("N", "The micro-batch.")] = None,
    flash_attention: Annotated[str | None, option("on|off", "Flash attention.")] = None,
    gpus: Annotated[
        str | None, option("LIST|any", "Pin these cards, by nvidia-smi's numbers or by UUID.")
    ] = None,
    margin: Annotated[str | None, option("SIZE", "To leave free on each card, as in 2G.")] = None,
    prefer: Annotated[
        Literal["speed", "balanced", "context"] | None,
        typer.Option(
            help="Choose the context and the placement again, for this.",
            metavar="speed|balanced|context",
        ),
    ] = None,
    depth: Annotated[str | None, option("N", "Tokens already in the cache, for the speed.")] = None,
    mmproj: Annotated[str | None, option("FILE", "A projector to make room for.")] = None,
    draft_model: Annotated[str | None, option("FILE", "A draft model to make room for.")] = None,
    afresh: Annotated[
        bool, switch("Choose again what the profile already sets.", "--afresh", "--refit")
    ] = False,
    keep: Annotated[
        list[str] | None,
        option("SETTING", "With --refit, keep this: context, cache_type, gpus… Repeatable."),
    ] = None,
    save: Annotated[bool, switch("Keep the result in the profile.", "--save")] = False,
    beside: Beside = False,
    machine: MachineFile = None,
    as_json: Json = False,
) -> None:
    """Show a model's memory and speed. Values given are kept; the rest are chosen to fit."""
    from llamakiln.cli import memory_view, output
    from llamakiln.findings import BadInput
    from llamakiln.fitting.choosing import kept_from, kept_in
    from llamakiln.launch import editing
    from llamakiln.launch.fit import depth_from, fit_now, profile_or_model
    from llamakiln.machine.model import read_machine
    from llamakiln.profiles.groups import is_group
    from llamakiln.profiles.profile import Profile
    from llamakiln.profiles.saved import edit_profile

    typed = {
        "context": context,
        "parallel": parallel,
        "gpu_layers": gpu_layers,
        "tensor_split": tensor_split,
        "cache_type_k": cache_type,
        "cache_type_v": cache_type,
        "cpu_moe_layers": cpu_moe_layers,
        "ubatch": ubatch,
        "flash_attention": flash_attention,
        "margin_mib": margin,
        "mmproj": editing.readable_model(mmproj),
        "draft_model": editing.readable_model(draft_model),
        "build": build,
    }
    given: dict[str, object] = {key: value for key, value in typed.items() if value is not None}
    described = read_machine(machine) if machine else None
    if is_group(target) and not Path(target).is_file():
        if given.keys() - {"build"} or gpus or args:
            message = f"{target} is a group, and such values belong to one of its members."
            raise BadInput("usage", message, "Set them with: llamakiln profile set NAME KEY=VALUE")
        return _fit_group(
            target,
            save,
            as_json,
            described=described,
            prefer=prefer,
            depth=depth_from(depth),
            keep=kept_from(keep or ()),
            afresh=afresh,
            beside=beside,
            build_name=build,
        )
    name, saved = profile_or_model(target)
    if save and not name:
        fix = f"First run: llamakiln profile new NAME --model {target}"
        raise BadInput("usage", "--save needs a profile's name, not a model.", fix)
    if gpus == "any":
        given |= {"gpus": (), "pin_gpus": False}
    elif gpus:
        given |= editing.edits_from({"gpus": gpus}, described)
    profile = editing.with_arguments(saved, args or ()).changed(**given)
    asked_for = editing.with_arguments(Profile(), args or ()).changed(**given)
    kept = kept_in(profile, asked_for, afresh=afresh, prefers=prefer is not None)
    kept |= kept_from(keep or ())
    with output.err.status("Weighing the placements…"):
        result = fit_now(name, profile, kept, described, prefer, depth_from(depth), beside=beside)
    at_depth = depth is not None
    if as_json:
        output.print_json(memory_view.fit_document(result, target, at_depth=at_depth))
    else:
        memory_view.show_fit(result, target, at_depth=at_depth)
    if not result.estimate.fits:
        raise typer.Exit(1)
    if save:
        edit_profile(target, saved.edits_to(result.profile))
        output.say(f"Saved to profile {target}.")
    return None


def _fit_group(name: str, save: bool, as_json: bool, **asked: Any) -> None:
    from llamakiln.cli import group_view, output
    from llamakiln.launch.groups import fit_group, save_group_fit
    from llamakiln.profiles.groups import load_group

    loaded = load_group(name)
    with output.err.status("Weighing the placements…"):
        result = fit_group(name, loaded, **asked)
    if as_json:
        at_depth = asked["depth"] is not None
        output.print_json(group_view.group_fit_document(result, at_depth=at_depth))
    else:
        group_view.show_fit(result)
    if not result.together.fits:
        raise typer.Exit(1)
    if save:
        save_group_fit(result)
        output.say("Saved to its members' profiles.")
    elif any(one.profile != loaded.profiles[member] for member, one in result.members.items()):
        output.say("Their profiles say otherwise. To keep this, add --save.", "dim")
