"""A model hub on loopback, which speaks the part of Hugging Face's API that we and llama.cpp use.

As on the real one, a file's address redirects to another host, a stranger cannot tell a private
repository from a missing one, and a gated one can be listed. Here its checksums are hidden too.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import struct
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from support.models import transformer, write_gguf

TOKEN = "hf_" + "s3cret" * 6
MIB = 1 << 20
_LARGEST_SUMMED = 512 * MIB
_PAGE = 25

# Each quant's type for most of its tensors, and for the down projections.
QUANTS = {
    "IQ1_S": "IQ1_S IQ1_S", "IQ1_M": "IQ1_M IQ1_M", "IQ2_XXS": "IQ2_XXS IQ2_XXS",
    "IQ2_M": "IQ2_S IQ3_S", "Q2_K": "Q2_K Q3_K", "IQ3_XXS": "IQ3_XXS IQ3_XXS",
    "Q3_K_S": "Q3_K Q3_K", "Q3_K_M": "Q3_K Q4_K", "IQ4_XS": "IQ4_XS IQ4_XS",
    "IQ4_NL": "IQ4_NL IQ4_NL", "Q4_0": "Q4_0 Q4_1", "Q4_K_S": "Q4_K Q4_K", "Q4_K_M": "Q4_K Q6_K",
    "UD-Q4_K_XL": "Q4_K Q8_0", "Q4_1": "Q4_1 Q4_1", "Q5_K_S": "Q5_K Q5_K", "Q5_K_M": "Q5_K Q6_K",
    "Q6_K": "Q6_K Q6_K", "Q8_0": "Q8_0 Q8_0", "BF16": "BF16 BF16",
}  # fmt: skip
SHAPES = {
    "8B": {"layers": 32, "width": 4096, "heads": 32, "kv_heads": 8, "head": 128, "ff": 14336},
    "32B": {"layers": 64, "width": 5120, "heads": 64, "kv_heads": 8, "head": 128, "ff": 25600},
    "70B": {"layers": 80, "width": 8192, "heads": 64, "kv_heads": 8, "head": 128, "ff": 28672},
    "tiny": {"layers": 2, "width": 256, "heads": 4, "ff": 512},
}


class Request(NamedTuple):
    path: str
    range: str | None
    authorization: str | None
    to_storage: bool


@dataclass
class Repository:
    folder: Path
    gated: bool = False
    private: bool = False
    facts: dict = field(default_factory=dict)
    """For a search: downloads, trendingScore, pipeline_tag, gguf."""
    more_entries: list = field(default_factory=list)
    """For its listing, each with the path of its bytes under `file`."""

    def files(self):
        found = (path for path in sorted(self.folder.rglob("*")) if path.is_file())
        own = {str(path.relative_to(self.folder)): path for path in found}
        return own | {entry["path"]: entry["file"] for entry in self.more_entries}

    @property
    def commit(self):
        return hashlib.sha1(repr([*map(checksum, self.files().values())]).encode()).hexdigest()

    def add_quants(self, shape, names=QUANTS, stem="model", **more):
        for name in names:
            write_quant(self.folder / f"{stem}-{name}.gguf", name, shape, **more)
        return self


def checksum(path):
    return _checksum(path, path.stat().st_size, path.stat().st_mtime_ns)


@functools.cache
def _checksum(path, size, _):
    """That of a huge sparse file is made up: it is there to be judged, not downloaded."""
    with path.open("rb") as file:
        if size <= _LARGEST_SUMMED:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(f"{path}{size}".encode()).hexdigest()


class Hub:
    def __init__(self, folder):
        self.folder, self.repositories, self.requests = folder, {}, []
        self.bytes_sent = 0
        self.latency = 0
        self.ignores_ranges = False
        self.answer = None
        """A status, headers and a body for every path that holds `faulty`."""
        self.faulty = ""
        self.faults = []
        """For the next answers with a faulty file: ("cut" or "stall", bytes), or "damage"."""
        self.is_stalling, self.released = threading.Event(), threading.Event()
        self._servers = [_Server(self, is_storage) for is_storage in (False, True)]
        self.url, self.storage_url = (f"http://127.0.0.1:{s.server_port}" for s in self._servers)

    def add(self, name, **options):
        self.repositories[name] = Repository(self.folder / name, **options)
        (self.folder / name).mkdir(parents=True)
        return self.repositories[name]

    def file_requests(self):
        return [request for request in self.requests if request.to_storage]

    def go_offline(self):
        self.released.set()
        for server in self._servers:
            server.is_off = True
            server.shutdown()
            server.server_close()


class _Server(ThreadingHTTPServer):
    daemon_threads, request_queue_size = True, 64

    def __init__(self, hub, is_storage):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.is_storage, self.is_off = hub, is_storage, False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that hangs up is part of many tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        if self.server.is_off:
            raise ConnectionAbortedError
        hub, address = self.server.hub, urlsplit(self.path)
        path, query = unquote(address.path), parse_qs(address.query)
        asked = (self.headers["Range"], self.headers["Authorization"], self.server.is_storage)
        hub.requests.append(Request(self.path, *asked))
        time.sleep(hub.latency)
        if hub.answer and hub.faulty in path:
            return self._send(*hub.answer)
        if self.server.is_storage:
            owner, name, file = path.lstrip("/").split("/", 2)
            return self._send_file(hub.repositories[f"{owner}/{name}"].files()[file])
        if self.headers["Authorization"] not in (None, f"Bearer {TOKEN}"):
            return self._refuse(401, "", "Invalid credentials in Authorization header")
        if path == "/api/models":
            return self._send_json(self._search(query))
        found = re.fullmatch(
            r"(/api/models)?/([^/]+/[^/]+)(?:/(\w+)(?:/([^/]+)(?:/(.*))?)?)?", path
        )
        return self._about(query, *found.groups()[1:]) if found else self._refuse(404, "", "No")

    do_HEAD = do_GET  # noqa: N815

    def _about(self, query, name, route, revision, file):
        repository, is_member = self.server.hub.repositories.get(name), self._is_member()
        if not repository or (repository.private and not is_member):
            if is_member:
                return self._refuse(404, "RepoNotFound", "Repository not found")
            return self._refuse(401, "", "Invalid username or password.")
        if revision not in (None, "main", "other", repository.commit):
            return self._refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        if route == "refs":
            return self._send_json(
                {"branches": [{"name": "main", "targetCommit": repository.commit}]}
            )
        if route == "tree":
            return self._send_tree(repository, int(query.get("cursor", [0])[0]))
        if route != "resolve":
            return self._send_json({"id": name, "sha": repository.commit})
        if repository.gated == "not-accepted" or (repository.gated and not is_member):
            return self._refuse(403 if is_member else 401, "GatedRepo", "Access is restricted.")
        if file not in repository.files():
            return self._refuse(404, "EntryNotFound", "Entry not found")
        place = f"{self.server.hub.storage_url}/{name}/{quote(file)}?Signature=signed"
        return self._send(302, {"Location": place, "X-Repo-Commit": repository.commit}, b"")

    def _is_member(self):
        return bool(self.headers["Authorization"])

    def _search(self, query):
        words = query.get("search", [""])[0].lower().split()
        found = [
            {"id": name, "gated": bool(one.gated) and "manual", "downloads": 0, **one.facts}
            for name, one in self.server.hub.repositories.items()
            if all(word in name.lower() for word in words)
            and (one.facts or any(file.endswith(".gguf") for file in one.files()))
            and query["filter"] == ["gguf"]
            and not one.private
        ]
        found.sort(key=lambda one: -one.get(query["sort"][0], 0))
        return found[: int(query["limit"][0])]

    def _send_tree(self, repository, start):
        is_hidden = repository.gated and not self._is_member()
        entries = {}
        for name, path in repository.files().items():
            size, oid = path.stat().st_size, "*" * 64 if is_hidden else checksum(path)
            lfs = {"oid": oid, "size": size, "pointerSize": 134}
            entries[name] = {
                "type": "file",
                "path": name,
                "oid": "0" * 40,
                "size": size,
                "lfs": lfs,
            }
        for entry in repository.more_entries:
            entries[entry["path"]] |= {key: entry[key] for key in entry.keys() - {"file"}}
        more = (
            f'<{self.server.hub.url}{urlsplit(self.path).path}?cursor={start + _PAGE}>; rel="next"'
        )
        page = list(entries.values())[start : start + _PAGE]
        self._send_json(page, {"Link": more} if start + _PAGE < len(entries) else {})

    def _send_file(self, path):
        hub, size = self.server.hub, path.stat().st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        start, end, headers = 0, size, {"ETag": f'"{checksum(path)}"'}
        if not hub.ignores_ranges:
            headers["Accept-Ranges"] = "bytes"
            if asked:
                start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self._begin(206 if "Content-Range" in headers else 200, headers, end - start)
        if self.command == "HEAD":
            return
        fault = hub.faults.pop(0) if hub.faults and hub.faulty in path.name else None
        if isinstance(fault, tuple):
            end, self.close_connection = min(start + fault[1], end), True
        with path.open("rb") as file:
            for at in range(start, end, MIB):
                data = os.pread(file.fileno(), min(MIB, end - at), at)
                hub.bytes_sent += len(data)
                self.wfile.write(data[:-1] + bytes([data[-1] ^ 1]) if fault == "damage" else data)
        if isinstance(fault, tuple) and fault[0] == "stall":
            hub.is_stalling.set()
            hub.released.wait()

    def _refuse(self, status, code, message):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self._send(status, headers, json.dumps({"error": message}).encode())

    def _send_json(self, value, headers=None):
        self._send(
            200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(value).encode()
        )

    def _send(self, status, headers, body):
        self._begin(status, headers, len(body))
        if self.command != "HEAD":
            self.wfile.write(body)

    def _begin(self, status, headers, length):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving_hub(folder):
    hub = Hub(folder)
    try:
        yield hub
    finally:
        hub.go_offline()


def write_quant(path, quant, shape, architecture="llama", tokens=0, context=131072, **more):
    """A sparse model of one of SHAPES. With `tokens`, its header holds so large a vocabulary."""
    sizes = {"vocabulary": 4096 if shape == "tiny" else 128256, **SHAPES[shape], **more}
    metadata, tensors = transformer(context=context, **sizes)
    most, down = QUANTS[quant].split()
    for name, (dimensions, kind) in tensors.items():
        if kind != "F32":
            tensors[name] = dimensions, down if "ffn_down" in name else most
    write_gguf(path, architecture, metadata | {"general.name": path.stem}, tensors)
    return with_vocabulary(path, vocabulary(tokens)) if tokens else path


def _string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def strings_entry(key, strings):
    return _string(key) + struct.pack("<IIQ", 9, 8, len(strings)) + b"".join(map(_string, strings))


@functools.cache
def vocabulary(count):
    """Tokens, their types and their merges, in the proportions of Gemma 4's."""
    words = [f"{n * 2654435761 % 16 ** (3 + n % 11):x}" for n in range(count)]
    merges = [f"{one} {other[:4]}" for one, other in zip(words * 2, words[::-1] * 2, strict=True)]
    types = (
        _string("tokenizer.ggml.token_type") + struct.pack("<IIQ", 9, 5, count) + bytes(4 * count)
    )
    tokens = strings_entry("tokenizer.ggml.tokens", words)
    return [tokens, types, strings_entry("tokenizer.ggml.merges", merges)]


def with_vocabulary(path, entries):
    """The gguf package takes seconds to write one."""
    size, added = path.stat().st_size, b"".join(entries)
    with path.open("r+b") as file:
        start, rest = file.read(24), file.read(MIB).rstrip(b"\0")
        file.seek(16)
        file.write(struct.pack("<Q", struct.unpack("<Q", start[16:])[0] + len(entries)))
        file.write(added + rest + bytes(64))
        file.truncate(size + len(added) + 32)
    return path
