"""Asking before a download, from the thread that would make it."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from textual.app import App

from llamakiln.builder.fetching import Consent
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.tui.dialogs import Confirm
from llamakiln.tui.text import with_tilde


def agrees(app: App[None], cancel: threading.Event, paragraphs: Sequence[str]) -> bool:
    answer: Future[bool | None] = Future()

    def show() -> None:
        app.push_screen(Confirm(with_tilde("\n\n".join(paragraphs)), "Fetch"), answer.set_result)

    app.call_later(show)
    while True:
        raise_if_cancelled(cancel)
        with contextlib.suppress(TimeoutError):
            return bool(answer.result(0.1))


def consent_in(app: App[None], cancel: threading.Event) -> Consent:
    return Consent(lambda quote: agrees(app, cancel, [quote.question, *quote.terms]))
