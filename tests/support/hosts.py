"""Remote hosts on loopback: a folder of files, or of git repositories, served well or badly."""

import base64
import contextlib
import os
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Host(ThreadingHTTPServer):
    """Also a proxy, which answers for any host from its own folder."""

    daemon_threads = True

    def __init__(self, folder, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.requests = folder, []
        self.login = None
        """As in "user:password". Without it, nothing is served."""
        self.fault, self.faulty = None, ""
        """For a path that holds `faulty`: "silent", "stall", "wait", "cut", "damage"."""
        self.is_stalling, self.released = threading.Event(), threading.Event()
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def go_offline(self):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that hangs up is part of many tests."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host, address = self.server, urlsplit(self.path)
        host.requests.append(self.path)
        fault = host.fault if host.faulty in address.path else None
        if host.login and self.headers["Authorization"] != _basic(host.login):
            return self._begin(401, {"WWW-Authenticate": 'Basic realm="tests"'}, 0)
        if fault == "silent":
            return self._stall()
        if fault == "wait":
            self._stall()
        status, headers, body = self._answer(unquote(address.path), address.query)
        self._begin(status, headers, len(body))
        if self.command != "HEAD":
            body = body[:-40] + bytes(4) + body[-36:] if fault == "damage" else body
            self.wfile.write(body[: len(body) // 2] if fault in ("stall", "cut") else body)
        return self._stall() if fault == "stall" else None

    do_POST = do_HEAD = do_GET  # noqa: N815

    def _stall(self):
        self.server.is_stalling.set()
        self.server.released.wait()

    def _begin(self, status, headers, length):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()

    def _answer(self, path, query):
        if path.endswith(("/info/refs", "/git-upload-pack")):
            return self._from_git(path, query)
        file = self.server.folder / path.lstrip("/")
        return (200, {}, file.read_bytes()) if file.is_file() else (404, {}, b"")

    def _from_git(self, path, query):
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_CONFIG_PARAMETERS": "'uploadpack.allowFilter=1' 'uploadpack.allowAnySHA1InWant=1'",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
        }
        asked = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        said = subprocess.run(["git", "http-backend"], input=asked, env=env, capture_output=True)
        head, _, body = said.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, body

    def log_message(self, *arguments):
        pass


def _basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


@contextlib.contextmanager
def hosting(folder, certificate=None):
    host = Host(folder, certificate)
    threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield host
    finally:
        host.go_offline()


@contextlib.contextmanager
def silent_port():
    """One that takes connections, and never says a word."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def make_certificate(folder):
    """An authority, and the certificate with its key that it gave to loopback."""
    authority, own = folder / "authority.pem", folder / "host.pem"
    new = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-keyout", "-"]
    authority.write_bytes(_output(*new, "-subj", "/CN=Tests"))
    uses = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    own.write_bytes(_output(*new, "-subj", "/CN=loopback", "-CA", authority, *uses))
    return authority, own


def _output(*argv):
    return subprocess.run(argv, capture_output=True, check=True).stdout
