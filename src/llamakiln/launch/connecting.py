"""How to use a running server. Its key is referred to, and never shown."""

import contextlib
import json
import shlex
import socket
from pathlib import Path
from urllib.parse import unquote, urlsplit

from llamakiln.findings import BadInput, Fix, KilnError, Refused
from llamakiln.llamacpp import options
from llamakiln.models.setup import AUGUST_2025
from llamakiln.profiles.groups import load_servable
from llamakiln.server import servers
from llamakiln.server.launch import Launch
from llamakiln.server.router import aliases_in
from llamakiln.server.supervisor.health import UNIX_SCHEME
from llamakiln.server.supervisor.records import Server
from llamakiln.store.abilities import rules_of
from llamakiln.store.builds import readable_build
from llamakiln.store.features import has_feature
from llamakiln.toolbox.text import plain
from llamakiln.values import Value

_NO_KEY = "none"
"""Clients insist on some key."""


class Connection(Value):
    name: str
    web_ui: str | None
    base_url: str
    network_url: str | None
    """The base URL for other machines, where it listens to them."""
    model: str
    """The one in the examples."""
    models: tuple[str, ...]
    api_key_file: Path | None
    curl: str
    openai: str | None
    anthropic: str | None
    """Lines for a shell. None where such a client could not use this server."""


def server_to_use(name: str | None) -> Server:
    """Without a name, the latest of those that run."""
    if name is None:
        if running := servers.list_servers():
            return max(running, key=lambda server: server.run.started)
        raise BadInput("server-missing", "No server is running.", Fix.by("run", "Start one."))
    server = servers.server_for(name)
    if not (server and server.alive):
        load_servable(name)
        raise Refused("server-stopped", f"{name} is not running.", Fix.by("run", "Start it.", name))
    return server


def connection_to(server: Server, member: str | None = None) -> Connection:
    """`member` is the one of a group's to use in the examples."""
    launch, settings = servers.launch_of(server), servers.settings_of(server)
    embedding = {one.name: one.embeds for one in launch.members}
    embedding = embedding or {_model_name(server): bool(settings[options.EMBEDDINGS])}
    model = member if member in embedding else min(embedding, key=embedding.__getitem__)
    build, url = readable_build(server.build), urlsplit(server.url)
    by_socket = url.scheme == UNIX_SCHEME
    has_page = settings[options.WEB_UI] is not False and not by_socket
    has_page &= not (launch.api_key_file and url.path)  # the page itself would need the key
    has_page &= not build or has_feature(build, "web_ui") is not False
    key = _key_reference(launch.api_key_file)
    openai = {"BASE_URL": f"{server.url}/v1", "MODEL": model}
    anthropic = {"BASE_URL": server.url, "MODEL": model}
    # That API came shortly before llama.cpp's own fit, and the help does not mention it.
    has_messages = rules_of(build) != AUGUST_2025 and not embedding[model]
    return Connection(
        name=server.profile,
        web_ui=f"{server.url}/" if has_page else None,
        base_url=f"{server.url}/v1",
        network_url=_network_url(launch, server.url),
        model=model,
        models=tuple(embedding),
        api_key_file=launch.api_key_file,
        curl=_curl(server.url, model, key, embeds=embedding[model]),
        openai=None if by_socket else _exports("OPENAI", openai, "API_KEY", key),
        anthropic=_exports("ANTHROPIC", anthropic, "AUTH_TOKEN", key)
        if has_messages and not by_socket
        else None,
    )


def _model_name(server: Server) -> str:
    """It answers to any, but some clients insist on the one that it lists."""
    with (
        contextlib.suppress(KilnError, LookupError, TypeError),
        servers.client_for(server) as client,
    ):
        return plain(client.get("/v1/models", timeout=3)["data"][0]["id"])
    return next(iter(aliases_in(servers.settings_of(server))), server.profile)


def _network_url(launch: Launch, url: str) -> str | None:
    if launch.host not in servers.EVERY_ADDRESS:
        return None
    parts = urlsplit(url)
    return f"{parts.scheme}://{socket.gethostname()}:{launch.port}{parts.path}/v1"


def _key_reference(file: Path | None) -> str | None:
    """For a shell, inside double quotes."""
    return f"$(grep -m1 '^[^#]' {shlex.quote(str(file))})" if file else None


def _exports(prefix: str, values: dict[str, str], key_name: str, key: str | None) -> str:
    lines = [f"export {prefix}_{name}={shlex.quote(value)}" for name, value in values.items()]
    secret = f'"{key}"' if key else _NO_KEY
    return "\n".join([*lines, f"export {prefix}_{key_name}={secret}"])


def _curl(url: str, model: str, key: str | None, *, embeds: bool) -> str:
    parts, words = urlsplit(url), ["curl"]
    if parts.scheme == UNIX_SCHEME:
        words += ["--unix-socket", unquote(parts.netloc)]
        url = f"http://localhost{parts.path}"
    words += [f"{url}/v1/{'embeddings' if embeds else 'chat/completions'}"]
    asked = {"input": "Hello"} if embeds else {"messages": [{"role": "user", "content": "Hello"}]}
    body = json.dumps({"model": model, **asked}, ensure_ascii=False)
    words += ["-H", "Content-Type: application/json", "-d", body]
    return shlex.join(words) + (f' -H "Authorization: Bearer {key}"' if key else "")
