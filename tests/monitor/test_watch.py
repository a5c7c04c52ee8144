"""Watching servers that these tests start: miniature, real, and some that talk nonsense."""

import contextlib
import http.server
import json
import os
import signal
import subprocess
import threading
import time
from dataclasses import replace

import pytest

from llamakiln.findings import BadInput, Cancelled, Refused
from llamakiln.monitor import attachment as concerns
from llamakiln.monitor.endpoints import _named_endpoint, endpoint_at, other_endpoints
from llamakiln.monitor.local import WITHHELD
from llamakiln.monitor.watch import Watch
from llamakiln.server import servers
from llamakiln.server.client import Client
from llamakiln.server.supervisor.health import is_ready
from support import lab as lab_support
from support.serving import (
    eventually,
    generate,
    kept_busy,
    launch_for,
    miniature_launch,
    running,
    script_launch,
    spare_port,
)

SLEEPY = ["apr", pytest.param("dec", marks=pytest.mark.slow)]


def sample_where(watch, condition, seconds=120):
    deadline = time.monotonic() + seconds
    for sample in watch.samples():
        if condition(sample):
            return sample
        assert time.monotonic() < deadline, sample
    raise AssertionError


def in_state(watch, state):
    return sample_where(watch, lambda sample: sample.state == state)


def with_cause(watch, cause):
    return sample_where(watch, lambda sample: cause in [each.cause for each in sample.findings])


def real(lab, generation, *args):
    program = lab(f"server-{generation}") / "bin/llama-server"
    return launch_for(program, lab_support.model_file(), *args)


@contextlib.contextmanager
def by_hand(launch, **options):
    """A server that no supervisor knows of."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    with subprocess.Popen([launch.program, *launch.argv], **options) as process:
        try:
            eventually(lambda: is_ready(launch.url))
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("generation", SLEEPY)
@pytest.mark.parametrize("metrics", [(), ("--metrics",)])
def test_watching_lets_a_server_sleep_and_still_sees_its_work(lab, generation, metrics):
    launch = real(lab, generation, "--sleep-idle-seconds", 2, *metrics)
    with by_hand(launch), Watch(_named_endpoint(launch.url)) as watch:
        in_state(watch, "sleeping")
        assert {sample.state for sample, _ in zip(watch.samples(), range(3), strict=False)} == {
            "sleeping"
        }
        with kept_busy(Client(launch.url)):
            sample_where(watch, lambda sample: sample.generation_tps)
        in_state(watch, "sleeping")


@pytest.mark.parametrize("generation", SLEEPY)
def test_a_router_is_watched_without_loading_a_model(lab, generation, tmp_path):
    for name in ("first", "second"):
        (tmp_path / f"{name}.gguf").symlink_to(lab_support.model_file())
    launch = real(lab, generation)
    launch = launch.replace(
        argv=("--models-dir", str(tmp_path), *launch.argv[2:]), env={"LLAMA_CACHE": str(tmp_path)}
    )
    with running(launch) as server, Watch(_named_endpoint("glimmer")) as watch:
        with Watch(replace(watch.endpoint, model="first")) as other:
            with_cause(other, "router-idle")
        with_cause(watch, "router-idle")
        with kept_busy(Client(server.url, model="second")):
            busy = sample_where(watch, lambda sample: sample.generation_tps)
        assert busy.model == "second"
        statuses = {model.name: model.status for model in watch.models}
        assert (statuses["first"], statuses["second"]) == ("unloaded", "loaded")


def test_with_slots_off_it_uses_what_is_left_and_says_so(lab):
    with running(real(lab, "aug")) as server, Watch(_named_endpoint("glimmer")) as watch:
        assert "the log" in with_cause(watch, "slots-off").findings[0].message
        own = generate(servers.client_for(server), 5)
        seen = sample_where(watch, lambda sample: sample.generation_tps)
        assert seen.generation_tps == pytest.approx(own.predicted_per_second, rel=0.01)
    assert "GET /" not in server.log.read_text()


def test_a_verbose_logs_prompts_are_not_shown(lab):
    shown = []
    with (
        running(real(lab, "apr", "-v")) as server,
        Watch(_named_endpoint("glimmer"), shown.extend) as watch,
    ):
        generate(servers.client_for(server), 2, "The glaze is\nmy secret")
        sample = sample_where(watch, lambda sample: sample.requests)
    assert "secret" in server.log.read_text()
    assert WITHHELD in shown
    assert "secret" not in repr((shown, sample))


def test_another_server_is_found_with_its_key_and_log_and_again_after_a_restart(tmp_path):
    launch = miniature_launch(tmp_path, "none", "--api-key", "sesame", "--host", "0.0.0.0")
    log = tmp_path / "own.log"
    with log.open("w") as output, by_hand(launch, stderr=output) as first:
        [found] = [endpoint for endpoint in other_endpoints() if endpoint.url == launch.url]
        assert (found.process.pid, found.api_key, found.log) == (first.pid, "sesame", log)
        assert "sesame" not in repr(found)
        watch = Watch(_named_endpoint(f"localhost:{launch.port}"))
        in_state(watch, "idle")
    with watch:
        assert in_state(watch, "down").generation_tps is None
        with by_hand(launch) as second:
            sample_where(
                watch,
                lambda _: (
                    watch.endpoint.process.pid == second.pid if watch.endpoint.process else False
                ),
            )


def test_an_address_is_followed_from_one_profile_to_the_next(tmp_path):
    launch = miniature_launch(tmp_path)
    with running(launch):
        watch = Watch(_named_endpoint(launch.url))
        in_state(watch, "idle")
    with watch:
        in_state(watch, "down")
        with running(launch.replace(profile="next")):
            sample_where(watch, lambda s: s.state == "idle" and watch.endpoint.name == "next")


def test_loading_shows_how_far_the_dots_have_come(tmp_path):
    server = servers.start(script_launch(tmp_path, "printf 'loading\\n.....'; sleep 600"))
    with Watch(_named_endpoint("glimmer")) as watch:
        sample = sample_where(watch, lambda sample: sample.loading_progress)
    servers.stop(server)
    assert (sample.state, sample.loading_progress, sample.generation_tps) == ("loading", 0.05, None)


def test_a_missing_key_is_named(tmp_path):
    with running(miniature_launch(tmp_path, "none", "--api-key", "sesame")) as server:
        with Watch(endpoint_at(server.url)) as watch:
            assert with_cause(watch, "key-needed").state == "down"
        with Watch(endpoint_at(server.url, "sesame")) as watch:
            in_state(watch, "idle")


def test_busy_slots_without_progress_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(concerns, "STALLED_SECONDS", 1)
    monkeypatch.setattr(concerns, "STALLED_GENERATING_SECONDS", 1)
    with running(miniature_launch(tmp_path, "hang")) as server:
        client = servers.client_for(server)
        generate(client, 4)
        with kept_busy(client), Watch(_named_endpoint("glimmer")) as watch:
            stalled = with_cause(watch, "server-stalled")
    assert stalled.state == "busy"
    assert not stalled.generation_tps


def test_the_cards_are_shown_with_their_troubles(tmp_path, nvml):
    driver = nvml("two-cards")
    with running(miniature_launch(tmp_path, expects_gpu=True)) as server:
        with Watch(_named_endpoint("glimmer")) as watch, kept_busy(servers.client_for(server)):
            with_cause(watch, "cpu-fallback")
            driver.set(
                0, processes={server.pid: 15000}, free_mib=100, power_w=100, throttle_reasons=0x40
            )
            sample = sample_where(watch, lambda s: s.cards[0].memory_server and s.tokens_per_joule)
            assert {each.cause for each in sample.findings} == {"gpu-memory-low", "gpu-throttled"}
            assert sample.tokens_per_joule == pytest.approx(sample.generation_tps / 100)
            driver.hang("TemperatureV")
            sample_where(watch, lambda s: s.cards[0].watts is None and s.generation_tps)
            driver.heal()
        assert servers.stop(server).run.peak_gpu_bytes == {driver.cards[0].uuid: 15000 << 20}


@contextlib.contextmanager
def answering(reply):
    """A web server that is no llama-server. `reply` is given each request's handler."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(OSError):
                reply(self)

        def do_POST(self):
            self.do_GET()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def saying(data):
    return lambda handler: handler.wfile.write(data)


def for_ever(handler):
    handler.wfile.write(OK)
    while True:
        handler.wfile.write(b"[" * 65536)


OK = b"HTTP/1.0 200 OK\r\n\r\n"
NONSENSE = {
    "not HTTP": saying(b"\x00\xffSSH-2.0\r\n"),
    "a web page": saying(OK + b"<html>[/]</html>"),
    "the wrong JSON": saying(OK + b'{"default_generation_settings": {}}'),
    "nested too deep": saying(OK + b"[" * 100_000),
    "an error": saying(b'HTTP/1.0 500 Oops\r\n\r\n{"error": {"message": "\x1b[2J"}}'),
    "endless": for_ever,
}


@pytest.mark.parametrize("kind", NONSENSE)
def test_nonsense_is_down_with_a_reason(kind, monkeypatch):
    monkeypatch.setattr("llamakiln.server.client.REPLY_LIMIT", 200_000)
    with answering(NONSENSE[kind]) as url, Watch(endpoint_at(url)) as watch:
        sample = in_state(watch, "down")
        with pytest.raises(Refused):
            Client(url).chat("Hello")
    assert sample.generation_tps is None
    assert sample.findings[0].severity == "error"
    assert "\x1b" not in json.dumps(sample.findings[0].model_dump(), ensure_ascii=False)


def test_samples_keep_coming_from_a_paused_server_known_only_by_its_address(tmp_path):
    with running(miniature_launch(tmp_path)) as server, Watch(endpoint_at(server.url)) as watch:
        in_state(watch, "idle")
        os.kill(server.pid, signal.SIGSTOP)
        in_state(watch, "down")
        os.kill(server.pid, signal.SIGCONT)
        in_state(watch, "idle")


def test_an_answer_streams_and_a_silent_one_can_be_cancelled(tmp_path):
    with running(miniature_launch(tmp_path, "hang")) as server:
        client, pieces, cancel = servers.client_for(server), [], threading.Event()
        answer = client.chat("Hello", on_text=pieces.append)
        assert len(pieces) > 1
        assert answer.text == "".join(pieces)
        assert 0 < answer.first_token_seconds < answer.seconds
        threading.Timer(0.3, cancel.set).start()
        with pytest.raises(Cancelled):
            client.chat("Hello", cancel=cancel)


def test_proxy_variables_are_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{spare_port()}")
    with answering(saying(OK + b"1")) as url:
        assert Client(url).get("/") == 1


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("8082", "http://127.0.0.1:8082"),
        (" :8082 ", "http://127.0.0.1:8082"),
        ("box:8082/v1/chat/completions", "http://box:8082"),
        ("https://box/llm/v1/", "https://box/llm"),
        ("http://[::1]:8082/?model=a#/chat", "http://[::1]:8082"),
    ],
)
def test_addresses_are_read_as_people_type_them(typed, url):
    assert endpoint_at(typed).url == url


@pytest.mark.parametrize("typed", ["", "ftp://box", "box:99999", "http://[", "a b", "http://"])
def test_what_is_no_address_is_refused(typed):
    with pytest.raises(BadInput):
        endpoint_at(typed)
