import threading
from pathlib import Path

import pytest

from llamakiln import paths
from llamakiln.findings import Cancelled, Finding
from llamakiln.hub.headers import read_headers
from llamakiln.hub.listing import Listing
from llamakiln.hub.repositories import look_up
from llamakiln.models.gguf import Skipped
from llamakiln.models.library import find_models
from llamakiln.models.model import read_model, whole_header
from llamakiln.toolbox.documents import try_read
from support.hub import MIB, strings_entry, with_vocabulary, write_quant
from support.models import SAMPLES, sample_model, write_shards


def headers_of(name, cancel=None):
    repository = look_up(name)
    models = [quant.files for quant in repository.listing.quants]
    return {files[0].name: one for files, one in read_headers(repository, models, cancel)}


def same(header_file, model):
    kept, real = whole_header(header_file), whole_header(model)
    return (kept.metadata, kept.tensors, kept.file_bytes) == (
        real.metadata,
        real.tensors,
        real.file_bytes,
    )


def test_a_remote_header_is_the_files_own(hub):
    folder = hub.add("org/many").folder
    models = [*(sample_model(folder, name) for name in SAMPLES), write_shards(folder, "parts")[0]]
    headers = headers_of("org/many")
    assert len(headers) == len(models)
    assert all(same(headers[model.name], model) for model in models)


def test_a_real_vocabulary_is_stepped_over(hub, lab):
    real = lab("source-dec") / "models/ggml-vocab-gemma-4.gguf"
    folder = hub.add("org/real").folder
    for name, padding in (("a.gguf", b""), ("b.gguf", bytes(64))):
        (folder / name).write_bytes(real.read_bytes() + padding)
    headers = headers_of("org/real")
    kept = [whole_header(one).metadata for one in headers.values()]
    assert kept[0] == kept[1]
    assert kept[1]["tokenizer.ggml.tokens"] == Skipped(262_144)
    assert hub.bytes_sent < real.stat().st_size + 2 * MIB


def test_only_the_first_quants_vocabulary_is_fetched_and_nothing_twice(hub):
    repository = hub.add("org/m").add_quants("8B", tokens=100_000)
    headers = headers_of("org/m")
    assert all(same(path, repository.folder / name) for name, path in headers.items())
    assert hub.bytes_sent < 7 * MIB + 20 * 0.6 * MIB
    redirected = [one for one in hub.requests if "/resolve/" in one.path]
    assert len(redirected) == len(headers) == 20

    write_quant(repository.folder / "model-Q6_K.gguf", "Q6_K", "32B")
    hub.requests.clear()
    assert same(headers_of("org/m")["model-Q6_K.gguf"], repository.folder / "model-Q6_K.gguf")
    assert {one.path for one in hub.file_requests()} == {"/org/m/model-Q6_K.gguf?Signature=signed"}


@pytest.mark.parametrize("change", [-3, 1, 5000])
def test_a_vocabulary_that_only_starts_alike_is_read_through(hub, change):
    folder, words = hub.add("org/m").folder, [f"word{number}" for number in range(3000)]
    for quant, middle in (("Q4_K_M", 9), ("Q8_0", 9 + change)):
        tokens = strings_entry("tokenizer.ggml.tokens", [*words, "x" * middle, *words])
        with_vocabulary(write_quant(folder / f"{quant}.gguf", quant, "tiny"), [tokens])
    assert all(same(path, folder / name) for name, path in headers_of("org/m").items())


def test_a_bad_file_spoils_only_its_own_row(hub):
    folder = hub.add("org/m").add_quants("tiny", ["Q8_0"]).folder
    (folder / "empty.gguf").touch()
    (folder / "page.gguf").write_text("<html>")
    (folder / "short.gguf").write_bytes((folder / "model-Q8_0.gguf").read_bytes()[:20000])
    shards = write_shards(folder, "mixed", 2)
    shards[1].write_bytes(shards[0].read_bytes())
    said = {k: v.message for k, v in headers_of("org/m").items() if isinstance(v, Finding)}
    assert said == {
        "empty.gguf": "empty.gguf is an empty file, not a GGUF model.",
        "page.gguf": "page.gguf is a web page, not a GGUF model.",
        "short.gguf": "short.gguf is truncated.",
        shards[0].name: f"The shards of {shards[0].name} do not belong together.",
    }


def test_a_damaged_header_file_is_read_again_and_none_is_taken_for_a_model(hub):
    model = hub.add("org/m").add_quants("tiny", ["Q8_0"]).folder / "model-Q8_0.gguf"
    headers_of("org/m")[model.name].write_text("{")
    assert same(headers_of("org/m")[model.name], model)
    found = find_models([paths.cache_dir()])
    assert (found.models, found.broken) == ((), {})


def test_reading_is_cancelled_while_the_hub_is_silent(hub):
    hub.add("org/m").add_quants("tiny")
    hub.faults, cancel = [("stall", 10)], threading.Event()
    threading.Thread(target=lambda: hub.is_stalling.wait() and cancel.set(), daemon=True).start()
    with pytest.raises(Cancelled):
        headers_of("org/m", cancel)
    assert len(hub.file_requests()) == 1


def test_the_first_formats_of_a_listing_and_of_a_header_file_open():
    formats = Path(__file__).parents[1] / "data/formats"
    (quant,) = try_read(formats / "listing-1.json", Listing).quants
    model = read_model(formats / "header-1.gguf-header")
    assert (quant.name, quant.size, model.layers) == ("Q8_0", model.size_bytes, 1)
