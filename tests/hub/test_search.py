import pytest

from support.cli import ask, call
from support.machines import machine_file


@pytest.fixture(autouse=True)
def trending(hub):
    listed = [
        ("a/Flux-GGUF", 12e9, "flux", None),
        ("a/Voice-GGUF", 1e9, "llama", "text-to-speech"),
        ("a/Huge-GGUF", 670e9, "deepseek2", "text-generation"),
        ("a/Unsized-GGUF", None, None, None),
        ("a/Dense-GGUF", 70e9, "llama", "text-generation"),
        ("a/Sparse-80B-A3B-GGUF", 80e9, "qwen3next", "text-generation"),
        ("a/Seeing-120B-GGUF", 0.4e9, "clip", "image-text-to-text"),
        ("a/Coder-GGUF", 30e9, "qwen3moe", None),
        ("a/Small-0.6B-1M-GGUF", None, None, "text-generation"),
    ]
    for place, (name, total, architecture, task) in enumerate(listed):
        gguf = {"total": int(total), "architecture": architecture} if total else None
        facts = {"trendingScore": -place, "downloads": place, "pipeline_tag": task, "gguf": gguf}
        hub.add(name, facts=facts)


def found(*words, machine="two-cards"):
    answer = ask("hub", "search", *words, "--machine", machine_file(machine))
    return {one["repository"][2:-5]: one["room"] for one in answer}


def test_with_no_words_it_is_what_chats_is_popular_and_suits_the_machine():
    assert list(found().items()) == [
        ("Sparse-80B-A3B", "memory"),
        ("Coder", "cards"),
        ("Small-0.6B-1M", "cards"),
        ("Unsized", None),
    ]
    assert found(machine="gb10")["Dense"] == "cards"
    assert found(machine="no-gpu")["Small-0.6B-1M"] == "memory"
    assert list(found("--limit", "1")) == ["Sparse-80B-A3B"]


def test_words_find_everything_the_most_downloaded_first(hub):
    assert list(found("gguf", "E-").items()) == [
        ("Sparse-80B-A3B", "memory"),
        ("Dense", "memory"),
        ("Huge", "none"),
        ("Voice", "cards"),
    ]
    assert list(found(f"{hub.url}/a/Huge-GGUF/tree/main")) == ["Huge"]
    assert "No GGUF repository was found" in call("hub", "search", "zzz").stdout


def test_text_from_the_hub_stays_text(hub):
    hub.add("a/[bold]\x1b[2Jodd", facts={"downloads": 1234567}, gated=True)
    said = call("hub", "search", "odd").stdout
    assert said.splitlines()[1].split() == ["a/[bold]odd", "?", "1.2M", "gated"]
