import json
import socket
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from llamakiln.report.privacy import Scrubber
from llamakiln.report.sections import Code, MarkdownTable, Paragraph, write_report
from llamakiln.report.subject import gather
from support.failing import build_for, miniature_build, saved_profile, serve_requests
from support.machines import described_machine

TWO_CARDS = described_machine("two-cards")


def test_it_holds_what_a_maintainer_asks_for(tmp_path):
    build_for(tmp_path, "ada", TWO_CARDS, "86;89")
    saved_profile(tmp_path, context=8192, gpus=[TWO_CARDS.gpus[1].uuid])
    report = write_report(gather(TWO_CARDS, "chat"))
    for wanted in (
        "| 0 | RTX 5060 Ti | 12.0 |",
        "595.84, up to CUDA 13.2",
        "CUDA 13.3.73",
        "$ llama-server --version\nversion: ",
        "**Patches:** none",
        "cmake --build build --target llama-server",
        "model.gguf (llama, ",
        "CUDA_VISIBLE_DEVICES=GPU-1 ",
        " -c 8192 ",
        "/v1/chat/completions",
        "**Xids:** could not check",
    ):
        assert wanted in report


def test_a_real_crash_is_reported_and_reproduced_with_nothing_private(tmp_path, kiln, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    miniature_build(tmp_path, "bad", "crash")
    saved_profile(tmp_path, args=["--api-key", "open-sesame"], env={"HF_TOKEN": "hush-hush"})
    serve_requests("chat", 2)
    plain = kiln("report").stdout
    tried = json.loads(kiln("report", "chat", "--reproduce", "--json").stdout)["markdown"]
    assert "have not been shown to reproduce it" in plain
    assert "2 requests reproduced it just now (crash)" in tried
    assert tried.count("\ncurl ") == 2
    for report in (plain, tried):
        assert "CUDA error: an illegal memory access was encountered" in report
        assert "-m ~/model.gguf" in report
        for private in (str(tmp_path), "open-sesame", "hush-hush", "A private question"):
            assert private not in report


def test_a_logs_prompts_are_removed_and_its_fences_stay_inside(tmp_path):
    (tmp_path / "server.log").write_text(
        'srv  log_server_r: request: {"messages":[{"content":"my diagnosis"}]}\n'
        "Parsing chat message: Dear\nNeighbour\n"
        "que  start_loop: update slots\n"
        "````\n# Not a heading\n"
        "CUDA error: out of memory\n"
    )
    report = write_report(gather(TWO_CARDS, log=tmp_path / "server.log"))
    assert "diagnosis" not in report
    assert "Neighbour" not in report
    assert "the first error is on line 7" in report
    fences = [token.content for token in MarkdownIt().parse(report) if token.type == "fence"]
    assert "````\n# Not a heading\nCUDA error" in fences[-1]


def test_with_nothing_at_all_it_still_describes_the_machine(kiln):
    assert "### Machine" in kiln("report").stdout
    assert "There is no profile" in kiln("report", "absent", status=2).stderr


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("-m /home/someone/models/a.gguf", "-m ~/models/a.gguf"),
        ("-I/home/someone/src -L/home/someone", "-I~/src -L~"),
        (f"-I{Path.home()}/src", "-I~/src"),
        (r"C:\Users\Some One\a.gguf", r"~\a.gguf"),
        ("/mnt/c/Users/someone/a.gguf", "/mnt/c/Users/USER/a.gguf"),
        ("/run/media/someone/disk", "/run/media/USER/disk"),
        ("Dec 25 10:00:00 attic llama[7]: x", "Dec 25 10:00:00 HOST llama[7]: x"),
        ("someone@attic:~$ ls", "USER@HOST:~$ ls"),
        ("POST /completion 192.168.1.20 200", "POST /completion ADDRESS 200"),
        ("from fe80::1c2d:3e4f:5a6b:7c8d ok", "from ADDRESS ok"),
        ("https://me:pw@git.example.com/a.git", "https://HOST/a.git"),
        ("--api-key 'a b' --port 1", "--api-key [removed] --port 1"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer [removed]"),
        ("LLAMA_API_KEY=abc A=b", "LLAMA_API_KEY=[removed] A=b"),
        ('llama-cli -p "my secret" -n 9', "llama-cli -p [removed] -n 9"),
        ("worker.lan:50052 has s3cret", "HOST:50052 has [removed]"),
    ],
)
def test_what_is_private_is_removed(text, public):
    assert Scrubber(["s3cret"], ["worker.lan"])(text) == public


def test_this_machines_name_is_removed(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "attic.example.net")
    assert Scrubber()("on attic, attic.example.net") == "on HOST, HOST"


@pytest.mark.parametrize(
    "text",
    [
        "libcublas.so.12.8.4.1 driver 580.65.06 at 0.00.951.571 on 127.0.0.1 and 0.0.0.0",
        "NVRM: Xid (PCI:0000:01:00): 43 at 10:00:00 on 0000:01:00.0",
        "undefined reference to cudaMalloc@libcudart.so.12 in std::vector",
        "https://github.com/ggml-org/llama.cpp --api-key-file keys.txt --max-tokens=4",
    ],
)
def test_what_a_maintainer_needs_stays(text):
    assert Scrubber()(text) == text


@given(st.text("`~#<>[]()|*_\\!@-+=.1a \n\r"))
def test_no_text_becomes_markup(text):
    def kinds(part):
        tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(part.markdown(str))
        inner = {child.type for token in tokens for child in token.children or ()}
        return [token.type for token in tokens], inner - {"text"}

    assert kinds(Code(text)) == (["fence"], set())
    assert kinds(MarkdownTable(["a"], [[text]])) == kinds(MarkdownTable(["a"], [["b"]]))
    assert kinds(Paragraph(f"a{text}")) == kinds(Paragraph("a"))
