"""Each way that the hub can say no has its own words, and the token is in none of them."""

import os
import subprocess
import sys

import pytest

from llamakiln.hub import client
from llamakiln.hub.listing import Reference
from llamakiln.hub.repositories import connect
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile
from support.cli import ask, call
from support.hosts import hosting, silent_port
from support.hub import TOKEN


@pytest.fixture(autouse=True)
def repositories(hub):
    for name, options in (
        ("org/open-GGUF", {}),
        ("org/gated", {"gated": True}),
        ("org/terms", {"gated": "not-accepted"}),
        ("org/private", {"private": True}),
    ):
        hub.add(name, **options).add_quants("tiny", ["Q4_K_M", "Q8_0"])
    (hub.add("maker/open").folder / "model.safetensors").write_text("weights")


def refusal(*arguments, status=1):
    finding = ask("hub", *arguments, status=status)["findings"][0]
    return finding["cause"], f"{finding['message']} {finding['fix']}"


@pytest.mark.parametrize("command", ["quants", "get"])
@pytest.mark.parametrize(
    ("name", "token", "status", "cause", "words"),
    [
        ("org/gated", "", 1, "repository-gated", "is gated. Accept its terms at http"),
        ("org/gated:Q8_0", "", 1, "repository-gated", "put a token in HF_TOKEN"),
        ("org/terms:Q8_0", TOKEN, 1, "repository-gated", "your token does not open it"),
        ("org/private", "", 2, "repository-missing", "or it is private"),
        ("org/absent", TOKEN, 2, "repository-missing", "or your token may not read it"),
        ("org/opne-GGUF", "", 2, "repository-missing", "Did you mean org/open-GGUF?"),
        ("gro/open-GGUF", "", 2, "repository-missing", "Did you mean org/open-GGUF?"),
        ("org/open-GGUF", "hf_old", 1, "hub-token-invalid", "does not accept your"),
        ("org/open-GGUF", "hf_…", 2, "hub-token-invalid", "characters that no token has"),
        ("org/open-GGUF:Q4_KM", "", 2, "quant-missing", "Did you mean Q4_K_M?"),
        ("org/open-GGUF@gone", "", 2, "repository-missing", "no such branch"),
        ("maker/open", "", 2, "repository-without-gguf", "Try a conversion: org/open-GGUF"),
        ("open", "", 2, "repository-invalid", "Write owner/name"),
        ("../open", "", 2, "repository-invalid", "Write owner/name"),
        ("https://example.invalid/org/open", "", 2, "repository-invalid", "or a link to one"),
        ("hf.co/datasets/org/open", "", 2, "repository-invalid", "is not a model"),
    ],
)
def test_a_refusal_names_its_cause(command, name, token, status, cause, words, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    found, said = refusal(command, name, status=status)
    assert (found, words in said) == (cause, True), said


@pytest.mark.parametrize("command", ["search open", "quants org/open-GGUF", "get org/open-GGUF"])
@pytest.mark.parametrize(
    ("answer", "cause", "words"),
    [
        ((429, {"RateLimit": '"api";r=0;t=150'}, b""), "hub-rate-limited", "again in 2:30."),
        ((429, {"Retry-After": "9"}, b""), "hub-rate-limited", "0:09. With a token"),
        ((429, {}, b""), "hub-rate-limited", "in a few minutes"),
        ((503, {}, b""), "hub-failed", "failed with status 503"),
        ((403, {}, b"No."), "hub-failed", "refused with status 403"),
        ((200, {}, b"<html>Sign in"), "hub-failed", "did not answer as the hub does"),
        ((200, {}, b"[7]"), "hub-failed", "did not answer as the hub does"),
        ((302, {"Location": "/api/models"}, b""), "hub-failed", "did not answer as the hub does"),
    ],
)
def test_a_hub_in_trouble_is_not_waited_for(hub, command, answer, cause, words):
    hub.answer = answer
    found, said = refusal(*command.split())
    assert (found, words in said) == (cause, True), said


@pytest.mark.parametrize("place", ["/tree/", "/resolve/"])
def test_a_rate_limit_later_on_ends_the_asking(hub, place):
    hub.answer, hub.faulty = (429, {"Retry-After": "300"}, b""), place
    assert refusal("quants", "org/open-GGUF")[0] == "hub-rate-limited"
    assert sum(place in request.path for request in hub.requests) == 1


def test_without_ranges_no_model_is_fetched_for_its_header(hub):
    hub.add("org/large").add_quants("70B", ["Q4_K_M", "Q8_0"])
    hub.ignores_ranges = True
    cause, said = refusal("quants", "org/large")
    assert (cause, "sends only whole files" in said) == ("hub-ignores-ranges", True)
    assert "Q4_K_M  41.5 GiB" in call("hub", "quants", "org/large", status=1).stdout
    assert hub.bytes_sent < 64 << 20


def test_a_range_from_the_wrong_place_is_not_believed(hub):
    hub.answer, hub.faulty = (206, {"Content-Range": "bytes 5-8/9"}, b"GGUF"), ".gguf"
    assert refusal("quants", "org/open-GGUF")[0] == "hub-failed"


def test_with_no_network_what_was_read_before_still_serves(hub):
    before = ask("hub", "quants", "org/open-GGUF")
    path = ask("hub", "get", "org/open-GGUF:Q8_0")["path"]
    hub.go_offline()
    after = call("hub", "quants", "org/open-GGUF", "--json")
    assert [one["speed"] for one in after.json] == [one["speed"] for one in before]
    assert "as they were last listed" in after.stderr
    assert ask("hub", "get", "org/open-GGUF:Q8_0")["path"] == path
    for command in ("search", "quants org/gated", "get org/open-GGUF:Q4_K_M"):
        cause, said = refusal(*command.split())
        assert (cause, f"{hub.url} cannot be reached" in said) == ("hub-unreachable", True)


def test_a_silent_hub_is_given_up_on(monkeypatch):
    monkeypatch.setattr(client, "SILENT_SECONDS", 0.1)
    monkeypatch.setattr(client.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    with silent_port() as port:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
        assert refusal("search")[0] == "hub-unreachable"


def test_offline_mode_asks_nothing(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE is set" in refusal("search")[1]
    assert hub.requests == []


@pytest.mark.parametrize("endpoint", ["mirror.invalid", "ftp://127.0.0.1", "http://[", " "])
def test_an_endpoint_that_is_no_address_is_named(endpoint, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    assert "HF_ENDPOINT" in refusal("quants", "org/open-GGUF", status=(1, 2))[1]


def test_a_proxy_is_obeyed(hub, kiln, tmp_path):
    with hosting(tmp_path) as proxy:
        kiln(
            "hub", "search", status=1, env={"HTTP_PROXY": proxy.url, "NO_PROXY": "", "no_proxy": ""}
        )
    assert (len(proxy.requests), hub.requests) == (1, [])


@pytest.mark.parametrize("saved", ["{}\n", "\ufeff{}\r\n", None])
def test_the_usual_token_opens_a_repository_and_is_nowhere_else(hub, home, kiln, saved):
    if saved:
        (hub.cache.parent / "token").write_text(saved.format(TOKEN))
    env = {} if saved else {"HF_TOKEN": TOKEN}
    said = kiln("hub", "get", "org/private", "--profile", "p", env=env)
    assert {(one.to_storage, one.authorization) for one in hub.requests} == {
        (False, f"Bearer {TOKEN}"),
        (True, None),
    }
    assert all("/org/private" in request.path for request in hub.requests)
    hub.answer = (400, {"X-Error-Message": f"Bad header: Bearer {TOKEN}"}, b"")
    echoed = kiln("hub", "search", "--json", status=1, env=env)
    assert "Bad header: Bearer [removed]" in echoed.stderr
    written = [path for top in (home, hub.cache) for path in top.rglob("*") if path.is_file()]
    texts = [said.stdout, said.stderr, echoed.stdout, echoed.stderr]
    assert not any(TOKEN in text for text in texts)
    assert not any(TOKEN.encode() in path.read_bytes() for path in written)


def test_a_profiles_own_mirror_gets_its_token_and_never_the_stored_one(hub, kiln):
    (hub.cache.parent / "token").write_text("hf_stored")
    env = {"MODEL_ENDPOINT": f"{hub.url.replace('127.0.0.1', 'localhost')}/"}
    create_profile("bare", Profile(hf="org/open-GGUF", env=env))
    create_profile("own", Profile(hf="org/private", env=env | {"HF_TOKEN": TOKEN}))
    kiln("fit", "bare")
    assert {request.authorization for request in hub.requests} == {None}
    kiln("fit", "own")


def test_a_password_in_the_endpoint_is_not_shown(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", hub.url.replace("//", "//me:hunter2@"))
    hub.answer = (500, {}, b"")
    answer = call("hub", "search", "--json", status=1)
    assert hub.url in answer.stderr
    assert "hunter2" not in answer.stdout + answer.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("org/m", ("org/m", "")),
        (' "org/m:UD-Q4_K_XL" ', ("org/m", "UD-Q4_K_XL")),
        ("org/m:old/a b.gguf", ("org/m", "old/a b.gguf")),
        ("hf.co/org/m:Q8_0", ("org/m", "Q8_0")),
        ("hf://org/m/a.gguf", ("org/m", "a.gguf")),
        ("https://www.huggingface.co/org/m/#usage", ("org/m", "")),
        ("https://huggingface.co/org/m/tree/main/Q6_K", ("org/m", "Q6_K")),
        (
            "https://huggingface.co/org/m/resolve/main/a%20b.gguf?download=true",
            ("org/m", "a b.gguf"),
        ),
        ("huggingface.co/org/m?show_file_info=x%2Fa.gguf", ("org/m", "x/a.gguf")),
        ("https://hf.co/org/m/blob/refs%2Fpr%2F3/a.gguf", ("org/m", "a.gguf", "refs/pr/3")),
        ("org/m@refs%2Fpr%2F3:Q8_0", ("org/m", "Q8_0", "refs/pr/3")),
    ],
)
def test_names_and_links_as_people_paste_them(hub, typed, meant):
    assert connect().reference(typed) == Reference(*meant)
    assert hub.requests == []


@pytest.mark.parametrize(
    "command", ["--help", "hub --help", "models", "fit --help", "profile list"]
)
def test_other_commands_do_not_load_the_hubs_library(command):
    argv = [sys.executable, "-X", "importtime", "-m", "llamakiln", *command.split()]
    done = subprocess.run(argv, capture_output=True, text=True, env=os.environ, check=True)
    assert "typer" in done.stderr
    assert "huggingface_hub" not in done.stderr
