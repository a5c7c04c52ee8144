"""The process that carries out one task, and writes its journal."""

import itertools
import json
import signal
import sys
import threading
from functools import partial

from llamakiln.builder.fetching import Consent, Quote
from llamakiln.detached.journal import Done, Entry, Failed, Question, as_line
from llamakiln.detached.tasks import LOOK_SECONDS, Task
from llamakiln.findings import Cancelled
from llamakiln.toolbox.background import in_background
from llamakiln.toolbox.crashes import as_kiln_error


def main() -> None:
    cancel, numbers = threading.Event(), itertools.count()
    signal.signal(signal.SIGTERM, lambda *_: cancel.set())
    task = Task.model_validate(json.load(sys.stdin))

    def tell(entry: Entry) -> None:
        journal.write(as_line(entry))

    def ask(quote: Quote) -> bool:
        question = Question(next(numbers), (quote.question, *quote.terms))
        tell(question)
        while not task.answer_to(question).exists():
            if cancel.wait(LOOK_SECONDS):
                raise Cancelled
        return bool(json.loads(task.answer_to(question).read_text()))

    with task.journal.open("ab", buffering=0) as journal:
        # On this thread, the signal could come while the work holds the event's lock.
        work = in_background(partial(task.order.carry_out, tell, Consent(ask), cancel))
        try:
            tell(Done(work.result()))
        except Exception as failure:
            tell(Failed.of(as_kiln_error(failure)))


if __name__ == "__main__":
    main()
