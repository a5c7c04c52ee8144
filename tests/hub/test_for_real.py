"""With real servers, and with the real hub."""

import hashlib
import os
import shutil
import threading
from unittest import mock

import pytest

from devtools.lab.components import MODEL
from llamakiln.findings import Cancelled
from llamakiln.hub import client
from llamakiln.hub.download import RepositoryCache, download
from llamakiln.hub.repositories import Repository, connect, look_up
from llamakiln.server.servers import client_for, require_server
from llamakiln.store.adopt import adopt
from support.cli import ask, call
from support.hub import MIB
from support.lab import USERS_SETTINGS, model_file
from support.serving import generate, spare_port

GENERATIONS = ["apr", pytest.param("dec", marks=pytest.mark.slow)]


@pytest.fixture
def smol(hub):
    shutil.copy(model_file(), hub.add("org/smol").folder / "smol-Q8_0.gguf")
    hub.repositories["org/smol"].add_quants("tiny", ["Q4_K_M"], stem="smol")


def serves(name):
    """What the launch said."""
    said = call("run", name, "--detach").stderr
    with client_for(require_server(name)) as server:
        timings = generate(server, 4)
    call("stop", name)
    assert timings.predicted_n == 4
    return said


def new_profile(name, *how):
    call("profile", "new", name, "--port", spare_port(), "--context", "512", *how)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_download_serves_by_its_path_and_by_its_name_with_no_network(hub, smol, lab, generation):
    adopt(lab(f"server-{generation}") / "bin/llama-server", "b")
    path = ask("hub", "get", "org/smol:Q8_0")["path"]
    hub.go_offline()
    new_profile("path", "--model", path)
    new_profile("name", "--hf", "org/smol:Q8_0")
    assert "hub" not in serves("path")
    assert "The copy that is here will serve" in serves("name")


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_server_takes_the_file_that_was_judged_and_goes_on_with_ours(
    hub, smol, lab, generation
):
    adopt(lab(f"server-{generation}") / "bin/llama-server", "b")
    repository, cancel = look_up("org/smol:Q8_0"), threading.Event()
    hub.faults = [("stall", 9 * MIB)]
    files = repository.asked_for.files
    with pytest.raises(Cancelled):
        download(
            repository, "", files, lambda now: "9 MiB of" in now.detail and cancel.set(), cancel
        )
    new_profile("p", "--hf", "org/smol:Q8_0")
    before = ask("fit", "p")["host"]["weights"]
    assert "The server will download org/smol:Q8_0 first: 138 MiB" in serves("p")
    assert hub.file_requests()[-1].range == f"bytes={9 * MIB}-"
    assert ask("fit", "p")["host"]["weights"] == pytest.approx(before, rel=0.01)
    hub.requests.clear()
    call("hub", "get", "org/smol:Q8_0")
    assert hub.file_requests() == []


@pytest.mark.slow
def test_the_real_hub_lists_reads_ranges_and_resumes(tmp_path):
    """The lab's repository has no GGUF, so its safetensors file stands for one."""
    name, checksum = MODEL
    with mock.patch.dict(os.environ, USERS_SETTINGS | {"HF_HOME": str(tmp_path)}):
        hub = connect(dict(os.environ))
        assert hub.listing(hub.reference(name)).files == ()
        with mock.patch.object(client, "_ENDING", ".safetensors"):
            listing = hub.listing(hub.reference(name))
    file = listing.by_name["model.safetensors"]
    assert file.checksum == checksum
    read_at = hub.reader(listing, file)
    start, middle = read_at(0, 16), read_at(100 * MIB, 4096)
    assert start[8:10] == b'{"'

    repository, cancel = Repository(hub, listing), threading.Event()
    cache = RepositoryCache(repository)
    with pytest.raises(Cancelled), mock.patch("llamakiln.hub.download._TICK_SECONDS", 0.001):
        download(repository, name, (file,), lambda now: now.fraction > 0.1 and cancel.set(), cancel)
    kept = cache.bytes_here((file,))
    assert 0 < kept < file.size
    with mock.patch.object(hub, "part", wraps=hub.part) as asked:
        download(repository, name, (file,), lambda _: None)
    assert asked.call_args_list[0].args[2] == kept
    data = cache.path(file).read_bytes()
    assert hashlib.sha256(data).hexdigest() == checksum
    assert data[100 * MIB :][:4096] == middle
