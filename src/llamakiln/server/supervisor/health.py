"""Asking a server whether it is ready, without the weight of an HTTP library."""

import contextlib
import socket
from urllib.parse import unquote, urlsplit

UNIX_SCHEME = "http+unix"
"""As in http+unix://%2Ftmp%2Fllama.sock, where the host is the socket's path."""

_TIMEOUT_SECONDS = 0.5


def is_ready(url: str) -> bool:
    try:
        with _connect(url) as connection:
            request = f"GET {urlsplit(url).path}/health HTTP/1.1\r\nHost: localhost\r\n"
            connection.sendall(f"{request}Connection: close\r\n\r\n".encode())
            # Behind an API prefix even this needs the key, which is checked once it has loaded.
            return connection.recv(64).split()[1:2] in ([b"200"], [b"401"])
    except (OSError, ValueError):
        return False


def post(url: str, path: str, body: str, api_key: str | None) -> None:
    """Whatever comes of it."""
    head = [f"POST {urlsplit(url).path}{path} HTTP/1.1", "Host: localhost", "Connection: close"]
    head += [f"Content-Length: {len(body.encode())}", f"Authorization: Bearer {api_key}"]
    with contextlib.suppress(OSError, ValueError), _connect(url) as connection:
        connection.sendall("\r\n".join([*head, "", body]).encode())
        connection.recv(64)


def _connect(url: str) -> socket.socket:
    parts = urlsplit(url)
    if parts.scheme == UNIX_SCHEME:
        local = socket.socket(socket.AF_UNIX)
        local.settimeout(_TIMEOUT_SECONDS)
        if local.connect_ex(unquote(parts.netloc)):
            local.close()
            raise ConnectionRefusedError
        return local
    connection = socket.create_connection((parts.hostname, parts.port or 80), _TIMEOUT_SECONDS)
    if parts.scheme != "https":
        return connection
    import ssl

    # It is our own child and nothing secret is sent, so its certificate need not be trusted.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(connection)
