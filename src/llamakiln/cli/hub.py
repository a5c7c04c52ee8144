"""`hub`: models on Hugging Face, judged before they are downloaded."""

from typing import Annotated

import typer

from llamakiln.cli.options import Json, MachineFile, Yes, build_option, examples, option, switch

commands = typer.Typer()
hub = typer.Typer(
    no_args_is_help=True,
    epilog=examples("llamakiln hub search qwen coder", "llamakiln hub get OWNER/NAME"),
)
commands.add_typer(hub, name="hub", help="Find, compare and download models on Hugging Face.")


@hub.command(epilog=examples("llamakiln hub search", "llamakiln hub search gemma 12b --json"))
def search(
    words: Annotated[list[str] | None, typer.Argument(metavar="[WORDS]...")] = None,
    limit: Annotated[int, option("N", "At most so many. [default: 30]", min=1, max=1000)] = 30,
    machine: MachineFile = None,
    as_json: Json = False,
) -> None:
    """Search for GGUF repositories. With no words: what is popular now, and small enough."""
    from llamakiln.cli import hub_view, output
    from llamakiln.fitting.holders import machine_alone
    from llamakiln.hub.search import search
    from llamakiln.machine.model import read_machine

    here = machine_alone(read_machine(machine) if machine else None)[0]
    found = search(" ".join(words or ()), here, limit)
    if as_json:
        output.print_json(found)
    else:
        hub_view.show_found(found)


@hub.command(
    epilog=examples(
        "llamakiln hub quants ggml-org/gemma-3-4b-it-GGUF",
        "llamakiln hub quants OWNER/NAME --context 128k --machine server.json",
    )
)
def quants(
    repository: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="Or a link to it.")],
    context: Annotated[str | None, option("N", "Judge each at this many tokens.")] = None,
    build: Annotated[str | None, build_option("The build to judge by.")] = None,
    machine: MachineFile = None,
    as_json: Json = False,
) -> None:
    """Show each quant's size, fit and speed, from its header alone, and recommend one."""
    from llamakiln.cli import hub_view, output
    from llamakiln.hub.repositories import look_up
    from llamakiln.launch.prospects import conditions_for
    from llamakiln.launch.quants import recommend
    from llamakiln.machine.model import read_machine
    from llamakiln.store.builds import CURRENT, build_if_any

    described = read_machine(machine) if machine else None
    conditions = conditions_for(described, build_if_any(build or CURRENT), context)
    found = look_up(repository)
    output.show_findings(filter(None, [found.outage]), output.err)
    rows = hub_view.filled_in(found, conditions, as_json=as_json)
    choice = recommend(rows)
    if as_json:
        output.print_json([hub_view.quant_document(row, choice) for row in rows])
    else:
        hub_view.show_quants(found, rows, choice, conditions)


@hub.command(
    epilog=examples(
        "llamakiln hub get ggml-org/gemma-3-4b-it-GGUF --profile chat",
        "llamakiln hub get OWNER/NAME:Q5_K_M --json",
    )
)
def get(
    repository: Annotated[
        str, typer.Argument(metavar="OWNER/NAME[:QUANT]", help="Or a link to it, or to a file.")
    ],
    profile: Annotated[
        str | None, option("NAME", "Then make a profile of this name, fitted to the machine.")
    ] = None,
    draft: Annotated[bool, switch("Its draft model too, if it has one.", "--draft")] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Download a quant, or else the recommended one, into the Hugging Face cache.

    After a cut or Ctrl+C, the same command goes on from where it was.
    """
    from llamakiln.cli import hub_view, output
    from llamakiln.findings import BadInput, Cancelled
    from llamakiln.hub.repositories import look_up
    from llamakiln.launch import getting
    from llamakiln.launch.prospects import conditions_for
    from llamakiln.profiles.saved import check_new_name, create_profile, free_name
    from llamakiln.store.builds import CURRENT, readable_build
    from llamakiln.toolbox.text import size

    if profile:
        check_new_name(profile)
    asks = output.can_ask() and not (yes or as_json)
    found = look_up(repository)
    with output.err.status("Reading the headers…"):
        choice = getting.choose(found, conditions_for(None, readable_build(CURRENT)))
    if profile and choice.problem:
        raise BadInput.of([choice.problem])
    order = getting.ModelOrder(found, choice.quant, draft)
    hub_view.show_choice(choice)
    if asks and order.bytes_missing and (choice.doubts or not found.asked_for):
        question = f"Download {size(order.bytes_missing)}?"
        if not typer.confirm(question, default=True, err=True):
            raise Cancelled(message="Nothing was downloaded.")
    with hub_view.downloading(order) as on_progress:
        getting.get(order, on_progress)
    got = None if choice.problem else getting.as_it_is(order)
    if not as_json:
        hub_view.show_got(order, got)
    if not got:
        return output.print_json(hub_view.got_document(order)) if as_json else None
    suggested = free_name(got.model.stem.lower())
    if asks and not profile:
        question = f"Make the profile {suggested} for it, fitted to this machine?"
        profile = suggested if typer.confirm(question, default=True, err=True) else None
    made = None
    if profile:
        proposed, findings = getting.proposal_for(got)
        made = hub_view.Made(profile, create_profile(profile, proposed), findings)
    if as_json:
        return output.print_json(hub_view.got_document(order, got, made))
    return hub_view.show_ending(got, made, suggested)
