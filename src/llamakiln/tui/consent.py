"""Asking before a download, from the thread that would make it."""

import contextlib
import threading
from concurrent.futures import Future

from textual.app import App

from llamakiln.builder.fetching import Consent, Quote
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.tui.dialogs import Confirm
from llamakiln.tui.text import with_tilde


def consent_in(
    app: App[None], cancel: threading.Event, *, for_helpers_alone: bool = True
) -> Consent:
    def ask(quote: Quote) -> bool:
        answer: Future[bool | None] = Future()
        question = with_tilde("\n\n".join([quote.question, *quote.terms]))

        def show() -> None:
            app.push_screen(Confirm(question, "Fetch"), answer.set_result)

        app.call_later(show)
        while True:
            raise_if_cancelled(cancel)
            with contextlib.suppress(TimeoutError):
                return bool(answer.result(0.1))

    return Consent(ask, for_helpers_alone)
