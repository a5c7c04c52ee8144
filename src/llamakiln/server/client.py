"""Talking to a llama-server. Whatever it answers, the caller gets a value or a KilnError."""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import httpx
from pydantic import ValidationError

from llamakiln.findings import BadInput, Fix, KilnError, Refused
from llamakiln.llamacpp import options
from llamakiln.server.supervisor.health import UNIX_SCHEME
from llamakiln.toolbox.background import in_background
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.text import MIB, plain, size, without_credentials
from llamakiln.values import Value

REPLY_LIMIT = 16 * MIB
_CONNECT_SECONDS = 3


class Timings(Value):
    """The server's own account of a request, under its own names."""

    prompt_n: int | None = None
    prompt_ms: float | None = None
    prompt_per_second: float | None = None
    predicted_n: int | None = None
    predicted_ms: float | None = None
    predicted_per_second: float | None = None
    cache_n: int | None = None
    draft_n: int | None = None
    draft_n_accepted: int | None = None


class Answer(Value):
    text: str
    first_token_seconds: float | None
    seconds: float
    timings: Timings = Timings()


class RequestFailed(Refused):
    """The server answered, with an error."""

    status = 0


class Client:
    def __init__(
        self, url: str, api_key: str | None = None, *, verify: bool = True, model: str | None = None
    ) -> None:
        """`model` names one of a router's models. Asking about it never causes it to load."""
        self.url, self.model = without_credentials(url), model
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise BadInput("key-invalid", "An API key can hold only printable ASCII characters.")
        parts = urlsplit(url)
        local = unquote(parts.netloc) if parts.scheme == UNIX_SCHEME else None

        def connections(kept: int) -> httpx.Client:
            # Servers hang up after five idle seconds, so ours expire sooner.
            pool = httpx.Limits(max_keepalive_connections=kept, keepalive_expiry=2)
            # Loading the certificate authorities costs more than a minute of polling.
            checked = verify and parts.scheme == "https"
            return httpx.Client(
                base_url=f"http://localhost{parts.path}" if local else url,
                headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else {},
                transport=httpx.HTTPTransport(uds=local, limits=pool, verify=checked),
                trust_env=False,
            )

        try:
            # Each open connection holds one of the server's few threads. Older servers hang up
            # after a stream without saying so, and so every stream gets a new one.
            self._http, self._streams = connections(kept=1), connections(kept=0)
        except (httpx.InvalidURL, UnicodeError):
            raise BadInput("url-invalid", f"{self.url!r} is not a server's address.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()
        self._streams.close()

    def text(self, path: str, timeout: float | None = 10) -> str:
        query = {"model": self.model, "autoload": "false"} if self.model else None
        with self._request(self._http, "GET", path, timeout, params=query) as response:
            return _body(response)

    def get(self, path: str, timeout: float | None = 10) -> Any:
        return _json(self.text(path, timeout))

    def chat(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        max_tokens: int = 128,
        on_text: Callable[[str], None] | None = None,
        cancel: threading.Event | None = None,
        timeout: float = 600,
        **options: Any,
    ) -> Answer:
        """Stream an answer to a prompt or to messages. `timeout` bounds each silence."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body = {"messages": messages, "max_tokens": max_tokens, "stream": True, **options}
        body |= {"model": self.model} if self.model else {}
        began, first, pieces, timings, finished = time.monotonic(), None, [], Timings(), False
        for event in self.events("/v1/chat/completions", body, timeout=timeout, cancel=cancel):
            if "error" in event:
                raise _refusal(500, event)
            piece, last = _piece(event)
            finished |= last
            if piece:
                first = first or time.monotonic() - began
                pieces.append(piece)
                if on_text:
                    on_text(piece)
            with contextlib.suppress(KeyError, ValidationError):
                timings = Timings.model_validate(event["timings"])
        if not finished:
            raise self._unreachable("The answer broke off before its end.")
        seconds = time.monotonic() - began
        return Answer(
            text="".join(pieces), first_token_seconds=first, seconds=seconds, timings=timings
        )

    def embed(self, text: str, timeout: float) -> Any:
        body = {"input": text} | ({"model": self.model} if self.model else {})
        with self._request(self._streams, "POST", "/v1/embeddings", timeout, json=body) as response:
            return _json(_body(response))

    def events(
        self,
        path: str,
        body: Mapping[str, Any] | None = None,
        *,
        timeout: float | None = 10,
        cancel: threading.Event | None = None,
    ) -> Iterator[dict[str, Any]]:
        """The objects in a stream of server-sent events."""
        method = "GET" if body is None else "POST"
        try:
            with (
                _hanging_up(cancel) as trace,
                self._request(
                    self._streams, method, path, timeout, json=body, extensions={"trace": trace}
                ) as response,
            ):
                for line in _lines(response):
                    field, _, data = line.partition(":")
                    if field in ("data", "error") and data.strip() != "[DONE]":
                        event = _json(data)
                        if isinstance(event, dict):
                            yield {"error": event} if field == "error" else event
        except KilnError:
            raise_if_cancelled(cancel)
            raise
        raise_if_cancelled(cancel)

    def reported_memory(self) -> dict[str, Any] | None:
        """The bytes on each device by the server's own account, which only the newest give."""
        with contextlib.suppress(KilnError):
            for event in self.events("/models/sse", timeout=2):
                data = event.get("data")
                memory = data.get("memory") if isinstance(data, dict) else None
                return memory if isinstance(memory, dict) else None
        return None

    @contextlib.contextmanager
    def _request(
        self, http: httpx.Client, method: str, path: str, timeout: float | None, **options: Any
    ) -> Iterator[httpx.Response]:
        limits = httpx.Timeout(timeout, connect=_CONNECT_SECONDS)
        try:
            with http.stream(method, path, timeout=limits, **options) as response:
                if response.status_code != httpx.codes.OK:
                    raise _refusal(response.status_code, _body(response))
                yield response
        except httpx.TimeoutException:
            message = f"The server at {self.url} did not answer in time."
            raise Refused("server-timeout", message, "See its log.") from None
        # A closed client raises RuntimeError, and a socket closed under a reader OSError.
        except (httpx.HTTPError, httpx.InvalidURL, RuntimeError, OSError, UnicodeError) as failure:
            raise self._unreachable(str(failure)) from None

    def _unreachable(self, evidence: str) -> KilnError:
        message = f"The server at {self.url} does not answer."
        fix = Fix.by("list-servers", "See what runs.")
        return Refused("server-unreachable", message, fix, plain(evidence))


@contextlib.contextmanager
def _hanging_up(cancel: threading.Event | None) -> Iterator[Callable[[str, Any], None]]:
    """Ends a blocked read on cancellation. Hanging up also makes the server drop the request.

    The socket is learnt by tracing, since not even the headers come before the first token.
    """
    over, sockets = threading.Event(), []

    def trace(step: str, details: Any) -> None:
        if step.startswith("connection.") and (stream := details.get("return_value")):
            sockets.append(stream.get_extra_info("socket"))

    def wait(cancel: threading.Event) -> None:
        while not over.wait(0.1):
            if cancel.is_set() and sockets:
                with contextlib.suppress(OSError):
                    sockets[-1].shutdown(socket.SHUT_RDWR)

    if cancel is not None:
        in_background(partial(wait, cancel))
    try:
        yield trace
    finally:
        over.set()


def _nonsense(evidence: str) -> KilnError:
    message = "The answer is not one that llama-server gives."
    return Refused("server-nonsense", message, "Check the address and the port.", evidence)


def _body(response: httpx.Response) -> str:
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > REPLY_LIMIT:
            raise _nonsense(f"It is longer than {size(REPLY_LIMIT)}.")
    return body.decode(errors="replace")


def _lines(response: httpx.Response) -> Iterator[str]:
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)
        if len(rest) > REPLY_LIMIT:
            raise _nonsense(f"A line is longer than {size(REPLY_LIMIT)}.")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise _nonsense("It is not JSON.") from None


def _refusal(status: int, reply: str | Mapping[str, Any]) -> RequestFailed:
    try:
        said = (json.loads(reply) if isinstance(reply, str) else reply)["error"]["message"]
    except (ValueError, LookupError, TypeError, RecursionError):
        said = httpx.codes.get_reason_phrase(status)
    evidence = plain(f"HTTP {status}: {said}")[:300]
    if status == httpx.codes.UNAUTHORIZED:
        fix = Fix.by("retry", "Or name a file that holds it.", api_key_file="FILE").after(
            f"Give its key, or set {options.KEY_VARIABLE}."
        )
        failure = RequestFailed("key-needed", "The server wants a valid API key.", fix, evidence)
    else:
        failure = RequestFailed("request-failed", "The server refused the request.", "", evidence)
    failure.status = status
    return failure


def _piece(event: Mapping[str, Any]) -> tuple[str, bool]:
    """The text in one event of a chat, thinking included, and whether the answer is over."""
    try:
        choice = event["choices"][0]
        delta = choice.get("delta") or {}
        text = delta.get("content") or delta.get("reasoning_content")
        return plain(text) if isinstance(text, str) else "", bool(choice.get("finish_reason"))
    except (LookupError, TypeError, AttributeError):
        return "", False
