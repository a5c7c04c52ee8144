"""Servers under our supervisor, and ways to keep them busy."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from llamakiln.findings import KilnError
from llamakiln.server import servers
from llamakiln.server.launch import Launch, spare_port
from support import miniature


def launch_for(program, model, *args, name="glimmer", build="b1", port=None, **fields):
    port = port or spare_port()
    argv = ("-m", model, "-t", 1, "-c", 4096, "--port", port, *args)
    values = {"env": {}, **fields}
    return Launch(
        profile=name, build=build, program=program, argv=tuple(map(str, argv)), port=port, **values
    )


def miniature_launch(folder, fault="none", *args, **fields):
    model = folder / "tiny.gguf"
    model.write_bytes(b"GGUF")
    return launch_for(miniature.ready_server(folder / fault, fault), model, *args, **fields)


def script_launch(folder, script, **fields):
    program = folder / "script"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return launch_for(program, "none", **fields)


@contextlib.contextmanager
def running(launch, **options):
    server = servers.start(launch, **options)
    try:
        yield servers.wait_ready(server, timeout=200)
    finally:
        servers.stop_named(launch.profile)


def eventually(condition, seconds=120):
    """The condition's value, once it is true."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"never came true: {condition}"
        time.sleep(0.05)
    return value


def generate(client, tokens, prompt="Tell me a story.", **options):
    return client.chat(prompt, max_tokens=tokens, ignore_eos=True, **options).timings


def together(count, request):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: request(), range(count)))


@contextlib.contextmanager
def kept_busy(client, clients=1):
    """Long requests are in flight until the block ends, or the server does."""
    done = threading.Event()

    def ask():
        with contextlib.suppress(KilnError):
            while not done.is_set():
                generate(client, 900, cancel=done)

    threads = [threading.Thread(target=ask, daemon=True) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join(30)


def processes_of(home):
    """Every live process that came from this home, but the test's own."""
    found = []
    for process in psutil.process_iter():
        try:
            if process.pid != os.getpid() and process.environ().get("LLAMAKILN_HOME") == str(home):
                found.append(process)
        except psutil.Error:
            continue
    return found


def end_processes_of(home):
    """A failed test must not leave its servers behind. They carry its home in their environment."""
    for process in processes_of(home) if (home / "state").exists() else ():
        with contextlib.suppress(psutil.Error):
            process.kill()
