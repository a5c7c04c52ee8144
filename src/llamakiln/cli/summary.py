"""The machine in a few tables, and the report that stands in for the app without a terminal."""

from collections.abc import Sequence

from llamakiln.cli import output
from llamakiln.machine.detect import detect
from llamakiln.machine.model import Machine
from llamakiln.toolbox.text import counted, listed
from llamakiln.views import machine as describe


def show_machine(machine: Machine) -> None:
    output.show(describe.system_line(machine))
    cards = [describe.gpu_row(gpu) for gpu in machine.gpus]
    title = describe.driver_line(machine) if machine.driver else "Cards"
    _section(title, describe.GPU_HEADERS, cards, describe.no_gpus_line(machine))
    toolkits = [describe.toolkit_row(toolkit) for toolkit in machine.toolkits]
    _section("CUDA toolkits", describe.TOOLKIT_HEADERS, toolkits, "None found.")
    compilers = [describe.compiler_row(compiler, machine) for compiler in machine.compilers]
    _section("Host compilers", describe.COMPILER_HEADERS, compilers, "None found.")
    if remarks := describe.remarks(machine):
        output.show()
        output.show_findings(remarks)


def _section(title: str, headers: Sequence[str], rows: list[tuple[str, ...]], empty: str) -> None:
    output.show()
    output.show(title, "bold")
    if rows:
        output.show_table(headers, rows, indent=2)
    else:
        output.show(f"  {empty}")


def print_summary(described: Machine | None) -> None:
    from llamakiln.builder.choices import Choices
    from llamakiln.builder.planner import plan
    from llamakiln.housekeeping.changes import builds_left_behind
    from llamakiln.profiles.saved import profile_names
    from llamakiln.server.servers import list_servers
    from llamakiln.store.builds import build_names, current_name

    machine = described or detect()
    show_machine(machine)
    proposed = plan(machine, Choices())
    output.show()
    output.show(output.marked("ok" if proposed.ok else "error", proposed.headline))
    current = f" (current: {current_name()})" if current_name() else ""
    running = listed(server.profile for server in list_servers()) or "nothing"
    counts = f"{counted(len(build_names()), 'build')}{current}"
    output.show(f"{counts}, {counted(len(profile_names()), 'profile')}. Running: {running}.")
    if not described and (behind := builds_left_behind(machine)):
        output.show_findings([behind])
    output.show("The app needs a terminal. For the commands, see: llamakiln --help", "dim")
