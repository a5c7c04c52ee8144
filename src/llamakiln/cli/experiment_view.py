"""An experiment as it happens, and its outcome."""

import contextlib
from collections.abc import Iterator

from rich.progress_bar import ProgressBar
from rich.table import Table

from llamakiln.builder.progress import Output
from llamakiln.cli import output
from llamakiln.experiments.experiment import ExperimentEvent, Said, Status, Watcher
from llamakiln.findings import Finding
from llamakiln.views import experiments


class _ExperimentView:
    def __init__(self, *, verbose: bool) -> None:
        self._verbose = verbose
        self._status = Status("Starting")

    def __call__(self, event: ExperimentEvent) -> None:
        match event:
            case Status(doing):
                if doing != self._status.doing and not output.err.is_terminal:
                    output.say(f"{doing}…  {event.left}".rstrip())
                self._status = event
            case Said(mark, text):
                output.say(output.marked(mark, text))
            case Output(lines) if lines and self._verbose:
                output.say("\n".join(lines))
            case Finding():
                output.show_findings([event], output.err)

    def status(self) -> Table:
        status, row = self._status, Table.grid(padding=(0, 1))
        bar = [ProgressBar(1, status.fraction, width=16)] if status.fraction is not None else []
        row.add_row(*bar, output.text(status.doing), output.text(status.detail, "dim"), status.left)
        return row


@contextlib.contextmanager
def watching(*, verbose: bool = False) -> Iterator[Watcher]:
    view = _ExperimentView(verbose=verbose)
    with output.live(view.status):
        yield Watcher(view)


def show_page(page: experiments.Page) -> None:
    for part in page:
        if isinstance(part, experiments.Table):
            output.show()
            output.show_table(part.headers, part.rows, indent=2)
            output.show()
        elif isinstance(part, Finding):
            output.show_findings([part])
        else:
            output.show(output.marked(*part))
