import hashlib
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
from filelock import FileLock

from llamakiln import paths
from llamakiln.findings import Cancelled
from llamakiln.hub import download
from llamakiln.hub.repositories import look_up
from llamakiln.launch.getting import ModelOrder, get
from support.cli import ask, call
from support.hub import MIB, checksum, write_quant
from support.models import write_projector, write_shards
from support.serving import eventually


def filled(path):
    """Holes would hide bytes that land in the wrong place."""
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.seek(16384)
        file.write(random.Random(path.name).randbytes(size - 16384))
    return path


@pytest.fixture
def model(hub, monkeypatch):
    monkeypatch.setattr(download, "_PAUSES", (0, 0))
    path = filled(write_quant(hub.add("org/m").folder / "m-Q8_0.gguf", "Q8_0", "tiny"))
    judged(hub, "org/m")
    return path


def judged(hub, name):
    """So that the requests and the faults that follow are the download's."""
    call("hub", "quants", name)
    hub.requests.clear()


def starts(hub):
    return [int(one.range[6:].partition("-")[0]) for one in hub.file_requests()]


def unfinished(hub):
    return [path.stat().st_size for path in hub.cache.glob("*/blobs/*.downloadInProgress")]


def got(*arguments):
    return Path(ask("hub", "get", *arguments)["path"])


def failure(*arguments, status=1):
    return ask("hub", "get", *arguments, status=status)["findings"][0]


def order():
    repository = look_up("org/m:Q8_0")
    return ModelOrder(repository, repository.asked_for)


def test_it_lands_where_other_tools_find_it(hub, model):
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    path = got("org/m:q8_0")
    assert path.read_bytes() == model.read_bytes()
    assert try_to_load_from_cache("org/m", model.name, hub.cache) == str(path)
    scanned = scan_cache_dir(hub.cache)
    assert (scanned.size_on_disk, scanned.warnings) == (model.stat().st_size, [])
    assert [one["path"] for one in ask("models")] == [str(path)]


def test_progress_has_bytes_a_rate_and_the_time_left(hub, model):
    hub.faults, seen = [("stall", MIB)], []

    def on_progress(transfer):
        seen.append(transfer)
        if "left" in transfer.detail:
            hub.released.set()

    hub.latency = 0.3  # so that there is a moment before the first byte, to measure from
    get(order(), on_progress)
    during = next(one for one in seen if "left" in one.detail)
    assert during.detail.startswith("1 MiB of 3 MiB, ")
    assert "iB/s, 0:0" in during.detail
    assert (round(during.fraction, 1), seen[-1].fraction) == (0.3, 1)


def test_cuts_are_bridged_for_as_long_as_something_arrives(hub, model):
    hub.faults = [("cut", 1000)] * 5
    assert got("org/m").read_bytes() == model.read_bytes()
    assert starts(hub) == [0, 1000, 2000, 3000, 4000, 5000]


def test_a_file_is_asked_for_in_pieces(hub, model, monkeypatch):
    monkeypatch.setattr(download, "_LARGEST_REQUEST", MIB)
    assert got("org/m").read_bytes() == model.read_bytes()
    assert starts(hub) == list(range(0, model.stat().st_size, MIB))


def test_a_download_that_fails_says_what_is_kept_and_goes_on_from_there(hub, model):
    hub.faults = [("cut", MIB), *[("cut", 0)] * 3]
    finding = failure("org/m")
    assert finding["cause"] == "hub-unreachable"
    assert "1 MiB of org/m:Q8_0 is kept" in finding["message"]
    assert "llamakiln hub get org/m:Q8_0" in finding["fix"]
    assert ask("models") == []
    assert "% here" in call("hub", "quants", "org/m").stdout
    hub.requests.clear()
    assert got("org/m").read_bytes() == model.read_bytes()
    assert starts(hub) == [MIB]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_it_goes_on_after_a_kill(hub, model, ending):
    hub.faults = [("stall", MIB)]
    command = [sys.executable, "-m", "llamakiln", "hub", "get", "org/m"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        assert eventually(lambda: sum(unfinished(hub)) > MIB // 2)
        child.send_signal(ending)
        said = child.communicate()[1].decode()
    if ending == signal.SIGINT:
        assert (child.returncode, "llamakiln hub get org/m:Q8_0" in said) == (130, True)
    (kept,), _ = unfinished(hub), hub.requests.clear()
    assert ask("models") == []
    assert got("org/m").read_bytes() == model.read_bytes()
    assert (starts(hub), unfinished(hub)) == ([kept], [])


def test_cancelling_does_not_wait_for_a_silent_hub(hub, model):
    hub.faults, cancel = [("stall", MIB)], threading.Event()
    with pytest.raises(Cancelled, match="1 MiB of org/m:Q8_0 is kept"):
        get(order(), lambda now: now.detail.startswith("1 MiB") and cancel.set(), cancel)
    assert not hub.released.is_set()
    assert got("org/m").read_bytes() == model.read_bytes()


def test_a_server_that_ignores_ranges_starts_each_try_afresh(hub, model):
    hub.ignores_ranges, hub.faults = True, [("cut", MIB)] * 4
    assert failure("org/m")["cause"] == "hub-unreachable"
    shutil.rmtree(paths.cache_dir())
    assert "Whether it fits is not known" in call("hub", "get", "org/m").stderr
    assert got("org/m").read_bytes() == model.read_bytes()


def test_damage_on_the_way_is_thrown_away(hub, model):
    hub.faults = ["damage"]
    assert failure("org/m")["cause"] == "download-damaged"
    assert (ask("models"), list(hub.cache.glob("*/blobs/*"))) == ([], [])
    assert got("org/m").read_bytes() == model.read_bytes()


@pytest.mark.parametrize("harm", ["a bit", "its end"])
def test_a_file_that_is_here_is_checked_and_replaced_only_if_it_is_damaged(hub, model, harm):
    path = got("org/m")
    assert (got("org/m"), len(starts(hub))) == (path, 1)
    with path.open("r+b") as file:
        file.write(b"X") if harm == "a bit" else file.truncate(MIB)
    assert got("org/m").read_bytes() == model.read_bytes()


def test_a_small_file_is_checked_by_gits_sum(hub):
    repository = hub.add("org/m")
    model = write_quant(repository.folder.parent / "loose.gguf", "Q8_0", "tiny")
    blob = hashlib.sha1(b"blob %d\0%s" % (model.stat().st_size, model.read_bytes())).hexdigest()
    repository.more_entries = [{"path": "m.gguf", "file": model, "lfs": None, "oid": blob}]
    assert got("org/m").resolve().name == blob


def test_shards_and_a_projector_appear_together_or_not_at_all(hub, model):
    folder = hub.add("org/big").folder
    shards = list(map(filled, write_shards(folder / "Q5_0", "big-Q5_0")))
    write_projector(folder / "mmproj-F16.gguf")
    judged(hub, "org/big")
    for last in ("00003-of", "mmproj"):
        hub.faulty, hub.faults = last, [("cut", 0)] * 3
        failure("org/big")
        assert list(hub.cache.glob("*/snapshots/**/*.gguf")) == []
    answer = ask("hub", "get", "org/big")
    (listed,) = ask("models")
    assert (listed["path"], listed["projector"]) == (answer["path"], answer["projector"])
    assert [Path(one).read_bytes() for one in listed["files"]] == [s.read_bytes() for s in shards]
    assert sum("00001-of" in one.path for one in hub.file_requests()) == 1


def test_the_disk_is_checked_first_for_what_is_missing(hub, model, monkeypatch):
    hub.add("org/huge").add_quants("70B", ["Q8_0"])
    judged(hub, "org/huge")
    usage = shutil.disk_usage(".")._replace(free=20 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    finding = failure("org/huge:Q8_0")
    assert finding["message"].endswith("needs 69.8 GiB, and the disk has 20.0 GiB free.")
    assert (finding["cause"], "HF_HOME" in finding["fix"]) == ("disk-full", True)
    assert (hub.file_requests(), hub.cache.exists()) == ([], False)


def test_a_disk_that_fills_up_keeps_what_has_arrived(hub, model, kiln):
    import resource

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))

    said = kiln("hub", "get", "org/m", status=1, preexec_fn=limit).stderr
    assert f"The disk filled up while writing {hub.cache}" in said
    assert unfinished(hub) == [MIB]
    assert got("org/m").read_bytes() == model.read_bytes()


def test_it_waits_for_another_program_that_has_the_file(hub, model):
    lock = FileLock(hub.cache / f".locks/models--org--m/{checksum(model)}.lock")
    lock.acquire()

    def on_progress(transfer):
        if "waiting for another program" in transfer.detail and lock.is_locked:
            blobs = hub.cache / "models--org--m/blobs"
            blobs.mkdir(parents=True)
            shutil.copy(model, blobs / checksum(model))
            lock.release()

    get(wanted := order(), on_progress)
    assert wanted.path.read_bytes() == model.read_bytes()
    assert hub.file_requests() == []


def test_a_later_commit_does_not_hide_an_earlier_download_from_llama_cpp(hub, model):
    first = got("org/m")
    hub.repositories["org/m"].add_quants("tiny", ["Q4_K_M"])
    second = got("org/m:Q4_K_M")
    assert (second.parents[2] / "refs/main").read_text() == second.parent.name != first.parent.name
    assert (second.parent / first.name).resolve() == first.resolve()
    assert len(ask("models")) == 2


def test_a_link_to_another_branch_leaves_main_alone(hub, model):
    path = got(f"{hub.url}/org/m/blob/other/{model.name}")
    assert [ref.name for ref in (path.parents[2] / "refs").iterdir()] == ["other"]


def test_a_disk_without_links_holds_the_file_itself(hub, model):
    with mock.patch.object(os, "symlink", side_effect=PermissionError):
        path = got("org/m")
        assert (got("org/m"), len(starts(hub))) == (path, 1)
    assert (path.is_symlink(), path.read_bytes()) == (False, model.read_bytes())


def test_llama_cpps_own_variable_comes_first_as_it_does_for_the_server(
    model, tmp_path, monkeypatch
):
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path))
    assert got("org/m").is_relative_to(tmp_path)


@pytest.mark.parametrize(
    "entry",
    [
        {"path": "../../../../out-Q2_K.gguf"},
        {"path": "a/../../../../../out-Q2_K.gguf"},
        {"path": "/tmp/out-Q2_K.gguf"},
        {"path": "..\\out-Q2_K.gguf"},
        {"path": "\x1b[31mout-Q2_K.gguf"},
        {"path": "out-Q2_K.gguf", "lfs": {"oid": "../../../out", "size": 1, "pointerSize": 1}},
    ],
)
def test_no_name_leads_out_of_the_cache(hub, model, entry):
    hub.repositories["org/m"].more_entries = [{**entry, "file": model}]
    assert failure("org/m:Q2_K", status=(1, 2))["cause"] in ("quant-missing", "hub-failed")
    got("org/m:Q8_0")
    assert list(hub.cache.parent.rglob("*out*")) == []
    assert not Path("/", entry["path"]).exists()


def test_no_commit_leads_out_of_the_cache(hub):
    hub.answer = (200, {}, b'{"id": "org/m", "sha": "../../../out"}')
    assert failure("org/m")["cause"] == "hub-failed"
    assert not hub.cache.exists()


def test_the_way_to_go_on_keeps_the_branch_and_the_draft(hub, model):
    write_quant(model.with_name("mtp-m.gguf"), "Q8_0", "tiny")
    hub.faults = ["damage"]
    assert failure("org/m@other:Q8_0", "--draft")["fix"].endswith("get org/m@other:Q8_0 --draft")
