"""monitor and runs."""

import contextlib
import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from llamakiln.cli.options import Json, examples, option, profile_argument, switch

commands = typer.Typer()


@commands.command(
    epilog=examples(
        "llamakiln monitor glimmer",
        "llamakiln monitor http://gpu-box:8080 --api-key-file ~/keys/gpu-box",
        "llamakiln monitor glimmer --json --samples 20",
        "llamakiln monitor glimmer --test",
    )
)
def monitor(
    target: Annotated[
        str | None,
        profile_argument("By default, the server that runs on this machine.", "[PROFILE|URL]"),
    ] = None,
    api_key: Annotated[
        str | None, option("KEY", "Its API key. LLAMA_API_KEY keeps it out of ps.")
    ] = None,
    api_key_file: Annotated[Path | None, option("FILE", "A file that holds its API key.")] = None,
    model: Annotated[str | None, option("NAME", "Which of a router's models to watch.")] = None,
    let_sleep: Annotated[
        bool, switch("A server on another machine is set to sleep when idle.", "--let-sleep")
    ] = False,
    samples: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Leave after N samples (two a second).")
    ] = None,
    test: Annotated[
        bool, switch("Send one test prompt, stream its answer, and leave.", "--test")
    ] = False,
    as_json: Json = False,
) -> None:
    """Watch a server's rates, slots and cards, live."""

    from llamakiln.cli import live_view, output
    from llamakiln.monitor.endpoints import find_endpoint
    from llamakiln.monitor.watch import Watch
    from llamakiln.profiles.secrets import read_keys
    from llamakiln.toolbox.files import user_path

    if api_key_file and not api_key:
        api_key = next(iter(read_keys(user_path(api_key_file))), None)
    found = find_endpoint(target, api_key, model, sleeps=let_sleep)
    with Watch(found) as watch:
        if test:
            return live_view.send_test_prompt(watch, as_json)
        stream = itertools.islice(watch.samples(), samples)
        with contextlib.suppress(KeyboardInterrupt):
            if as_json:
                for sample in stream:
                    output.print_json(sample, one_line=True)
            elif sys.stdout.isatty() and not output.out.is_dumb_terminal:
                live_view.show_live(watch, stream)
            else:
                live_view.show_lines(stream)
    return None


@commands.command(epilog=examples("llamakiln runs", "llamakiln runs glimmer --limit 100 --json"))
def runs(
    profile: Annotated[str | None, profile_argument("Only this one's.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Only the latest N.")] = 20,
    as_json: Json = False,
) -> None:
    """List past runs: build, rates, peak memory, and how each ended."""
    from dataclasses import asdict

    from llamakiln.cli import output
    from llamakiln.profiles.groups import load_servable
    from llamakiln.server import history
    from llamakiln.views.monitor import RUN_HEADERS, run_row

    found = history.runs(profile, limit)
    if profile and not found:
        load_servable(profile)  # tells a misspelt name from a profile that has never run
    if as_json:
        rates = ({"generation_tps": r.generation_tps, "prompt_tps": r.prompt_tps} for r in found)
        output.print_json([asdict(run) | extra for run, extra in zip(found, rates, strict=True)])
    elif found:
        output.show_table(RUN_HEADERS, map(run_row, found))
    else:
        output.show("Nothing has run yet. Start a server with: llamakiln run PROFILE")
