"""Every request to the hub, and each way that one can fail."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qs

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import ModelInfo, RepoFile
from pydantic import ValidationError

from llamakiln import __version__
from llamakiln.findings import BadInput, KilnError, Refused
from llamakiln.hub.listing import (
    DIGEST,
    MAIN,
    Entry,
    Listing,
    Reference,
    RemoteFile,
    endpoint_in,
    is_link,
)
from llamakiln.models.gguf import ReadAt
from llamakiln.toolbox.downloading import SILENT_SECONDS
from llamakiln.toolbox.text import REMOVED, duration, first_line, plain, without_credentials

_LOG_IN = "log in with hf auth login, or put a token in HF_TOKEN."
_CONNECT_SECONDS = 10.0
_ENDING = ".gguf"
_NONSENSE = (ValueError, LookupError, TypeError, AttributeError, httpx2.DecodingError)


class Part(NamedTuple):
    """Some of a file, as it arrives."""

    is_ranged: bool
    """False where the whole file comes, whatever was asked for."""
    chunks: Iterator[bytes]


class _Failed(Exception):
    """Of a kind that the library would retry in silence for minutes, had it seen it."""

    def __init__(self, what: httpx2.Response | httpx2.TransportError) -> None:
        self.what = what


class _Session(httpx2.Client):
    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        silence = max(SILENT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        request.extensions["timeout"] = httpx2.Timeout(silence, connect=_CONNECT_SECONDS).as_dict()
        try:
            response = super().send(request, **options)
        except httpx2.TransportError as failure:
            raise _Failed(failure) from None
        if response.status_code in (408, 429) or response.is_server_error:
            response.close()
            raise _Failed(response)
        return response


hf.set_client_factory(lambda: _Session(follow_redirects=True))
constants.HF_HUB_DISABLE_TELEMETRY = True
logging.getLogger(hf.__name__).setLevel(logging.CRITICAL)  # it would write over the app


class Hub:
    """`environment` is the user's, or the one that a profile gives its server."""

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        self.environment = environment
        self._token = _token_in(environment)
        self._api = hf.HfApi(
            endpoint_in(environment) or None,
            token=self._token or False,
            library_name="llamakiln",
            library_version=__version__,
        )
        self._address = without_credentials(self._api.endpoint)

    def reference(self, typed: str) -> Reference:
        """From owner/name:QUANT, or from a link to the repository or to a file in it."""
        typed = typed.strip().strip("'\"")
        address, _, query = typed.partition("#")[0].partition("?")
        link = address.replace("www.huggingface", "huggingface", 1)
        link = link if is_link(link) else f"hf://{link}"
        tagged = re.fullmatch(r"(.*?/[^/:]+/[^/:]+):(.+)", link)
        link, quant = tagged.groups() if tagged else (link, "")
        shown = parse_qs(query).get("show_file_info", [""])[0]
        found = None
        with contextlib.suppress(ValueError):
            found = hf.parse_hf_uri(link, self._api.endpoint)
        if not found or found.type != "model":
            message = f"{without_credentials(typed)!r} is not a model on the hub, or a link to one."
            raise BadInput("repository-invalid", message, "Write owner/name, or owner/name:Q4_K_M.")
        return Reference(found.id, quant or shown or found.path_in_repo, found.revision or MAIN)

    def models(
        self, words: str, sort: Literal["downloads", "trending_score"], limit: int
    ) -> list[Entry]:
        with self._asking():
            found = self._api.list_models(
                search=words,
                filter="gguf",
                sort=sort,
                limit=limit,
                expand=["downloads", "gated", "gguf", "pipeline_tag"],
            )
            return list(map(_entry, found))

    def listing(self, reference: Reference) -> Listing:
        repository, _, revision = reference
        with self._asking(repository):
            named = None if revision == MAIN else revision
            commit = self._api.model_info(repository, revision=named).sha or ""
            listing = Listing(repository=repository, revision=revision, commit=commit, files=())
            tree = self._api.list_repo_tree(repository, recursive=True, revision=commit)
            return listing.replace(files=[file for one in tree if (file := _gguf_file(one))])

    def knock(self, repository: str) -> None:
        """Raises unless the hub answers, whatever it then says."""
        with self._asking():
            hf.get_session().head(f"{self._api.endpoint}/api/models/{repository}")

    def reader(self, listing: Listing, file: RemoteFile) -> ReadAt:
        """Its later requests go straight to where the first was sent on."""
        request: httpx2.Request | None = None

        def read_at(start: int, count: int) -> bytes:
            nonlocal request
            with self._asking(listing.repository):
                request = request or self._request_for(listing, file)
                with contextlib.closing(_send(request, start, count)) as response:
                    request = response.request
                    if response.status_code != 206 and count < file.size:
                        raise self._ignores_ranges()
                    return b"".join(_at_most(count, response))

        return read_at

    @contextlib.contextmanager
    def part(self, listing: Listing, file: RemoteFile, start: int, count: int) -> Iterator[Part]:
        with self._asking(listing.repository):
            response = _send(self._request_for(listing, file), start, count)

        def chunks() -> Iterator[bytes]:
            with self._asking(listing.repository):
                yield from _at_most(count if is_ranged else file.size, response)

        is_ranged = response.status_code == 206
        with contextlib.closing(response):
            yield Part(is_ranged, chunks())

    def _request_for(self, listing: Listing, file: RemoteFile) -> httpx2.Request:
        url = hf.hf_hub_url(listing.repository, file.name, revision=listing.commit)
        headers = {"Accept-Encoding": "identity", "User-Agent": f"llamakiln/{__version__}"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        url = self._api.endpoint + url.removeprefix(constants.ENDPOINT)
        return httpx2.Request("GET", url, headers=headers)

    @contextlib.contextmanager
    def _asking(self, repository: str = "") -> Iterator[None]:
        if self.environment.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES:
            message = "The hub is not asked while HF_HUB_OFFLINE is set."
            raise Refused("hub-unreachable", message, "Unset it.")
        try:
            yield
        except _Failed as failed:
            if isinstance(failed.what, httpx2.Response):
                raise self._busy(failed.what) from None
            raise self._unreachable(failed.what) from None
        except errors.HfHubHTTPError as failure:
            raise self._refusal(failure, repository) from None
        except (httpx2.TransportError, httpx2.InvalidURL, ImportError) as failure:
            raise self._unreachable(failure) from None
        except (*_NONSENSE, httpx2.TooManyRedirects) as failure:
            message = f"{self._address} did not answer as the hub does."
            fix = "Check HF_ENDPOINT, your proxy, and whether the network wants you to sign in."
            raise Refused("hub-failed", message, fix, self._evidence(failure)) from None

    def _evidence(self, said: object) -> str:
        text = without_credentials(plain(str(said)))
        return first_line(text.replace(self._token, REMOVED) if self._token else text)

    def _unreachable(self, failure: Exception) -> KilnError:
        fix = "Check the network, HTTPS_PROXY and HF_ENDPOINT, and try again."
        evidence = self._evidence(str(failure) or type(failure).__name__)
        message = f"The hub at {self._address} cannot be reached."
        return Refused("hub-unreachable", message, fix, evidence)

    def _ignores_ranges(self) -> KilnError:
        message = f"{self._address} sends only whole files, so a header cannot be read by itself."
        fix = "Use another mirror or proxy, or choose a quant by its size and download it."
        return Refused("hub-ignores-ranges", message, fix)

    def _busy(self, response: httpx2.Response) -> KilnError:
        if response.status_code != 429:
            message = f"The hub at {self._address} failed with status {response.status_code}."
            return Refused("hub-failed", message, "Try again later.")
        waits = f"t={response.headers.get('Retry-After')};{response.headers.get('RateLimit')}"
        seconds = int(told[1]) if (told := re.search(r"\bt=([0-9]{1,6})\b", waits)) else 0
        fix = f"Try again in {duration(seconds)}." if seconds else "Try again in a few minutes."
        if not self._token:
            fix += " With a token in HF_TOKEN, the limit is higher."
        return Refused("hub-rate-limited", "The hub has had too many requests from you.", fix)

    def _refusal(self, failure: errors.HfHubHTTPError, repository: str) -> KilnError:
        status, said = failure.response.status_code, self._evidence(failure.server_message or "")
        if isinstance(failure, errors.GatedRepoError):
            accept = f"Accept its terms at {self._address}/{repository}"
            if self._token:
                message = f"{repository} is gated, and your token does not open it."
                fix = f"{accept}, and let the token read gated repositories."
            else:
                message, fix = f"{repository} is gated.", f"{accept} and then {_LOG_IN}"
            return Refused("repository-gated", message, fix)
        if status == 401 and self._token and not failure.response.headers.get("X-Error-Code"):
            message = "The hub does not accept your Hugging Face token."
            return Refused("hub-token-invalid", message, "Make a new one, or remove it.", said)
        if isinstance(failure, errors.RevisionNotFoundError):
            message = f"{repository} has no such branch or commit."
            return BadInput("repository-missing", message, "Check the link.", said)
        is_about_it = repository and not isinstance(failure, errors.RemoteEntryNotFoundError)
        if is_about_it and status in (401, 404):
            closed = "your token may not read it" if self._token else "it is private"
            message = f"There is no repository {repository}, or {closed}."
            fix = "Check its name." + ("" if self._token else f" If it is private, {_LOG_IN}")
            return BadInput("repository-missing", message, fix)
        message = f"The hub at {self._address} refused with status {status}."
        return Refused("hub-failed", message, "Check HF_ENDPOINT, your proxy and your token.", said)


def _token_in(environment: Mapping[str, str]) -> str:
    """The one that `hf auth login` stored goes only to the hub that the user's tools ask."""
    is_usual = endpoint_in(environment) == os.environ.get("HF_ENDPOINT", "").rstrip("/")
    is_usual = is_usual and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN
    message = "Your Hugging Face token holds characters that no token has."
    damaged = BadInput("hub-token-invalid", message, "Copy it again, or log in again.")
    try:
        token = environment.get("HF_TOKEN") or (hf.get_token() if is_usual else None) or ""
    except UnicodeDecodeError:
        raise damaged from None
    token = token.strip("\ufeff \t\r\n")
    if not re.fullmatch(r"[!-~]*", token):
        raise damaged
    return token


def _entry(model: ModelInfo) -> Entry:
    facts = model.gguf or {}
    if facts.get("architecture") == "clip":  # the hub describes one file, at times the projector
        facts = {}
    return Entry(
        repository=model.id,
        parameters=facts.get("total"),
        architecture=facts.get("architecture"),
        task=model.pipeline_tag,
        downloads=model.downloads,
        gated=bool(model.gated),
    )


def _gguf_file(entry: object) -> RemoteFile | None:
    if not isinstance(entry, RepoFile) or not entry.path.endswith(_ENDING):
        return None
    checksum = entry.lfs.sha256 if entry.lfs else entry.blob_id
    try:
        known = checksum if re.fullmatch(DIGEST, checksum) else ""
        return RemoteFile(name=entry.path, size=entry.size, checksum=known)
    except ValidationError:
        return None


def _send(request: httpx2.Request, start: int, count: int) -> httpx2.Response:
    request.headers["Range"] = f"bytes={start}-{start + count - 1}"
    response = hf.get_session().send(request, stream=True)
    try:
        hf.hf_raise_for_status(response)
        sent = response.headers.get("Content-Range", "")
        if response.status_code == 206 and not sent.startswith(f"bytes {start}-"):
            raise ValueError(f"Asked for the bytes from {start}, it sent {sent!r}.")
    except Exception:
        response.close()
        raise
    return response


def _at_most(count: int, response: httpx2.Response) -> Iterator[bytes]:
    for chunk in response.iter_bytes():
        yield chunk[:count]
        count -= len(chunk)
        if count < 0:
            return
