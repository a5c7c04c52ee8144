import errno
import os
import random
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llamakiln import paths
from llamakiln.findings import BadInput, Refused
from llamakiln.store import builds, results
from llamakiln.store.adopt import adopt
from llamakiln.store.archive import export_build, import_build
from llamakiln.store.evidence import alterations
from llamakiln.store.verdicts import judge_build
from llamakiln.views.builds import differences, overview
from support import miniature
from support.builds import WITH_BLACKWELL, WITHOUT_BLACKWELL, files_in, stored
from support.machines import described_machine

FORMATS = Path(__file__).parents[1] / "data" / "formats"


def test_only_the_first_build_becomes_current_unasked():
    stored("a"), stored("b")
    assert builds.current_name() == "a"


def test_rollback_retraces_the_choices_and_skips_removed_builds():
    for name in "abcd":
        stored(name)
        builds.use_build(name)
    builds.use_build("d")
    builds.remove_build("b")

    assert [builds.rollback().name, builds.rollback().name] == ["c", "a"]
    with pytest.raises(Refused, match="No other build"):
        builds.rollback()


def test_removing_the_current_build_falls_back_or_leaves_none():
    stored("a"), stored("b")
    builds.use_build("b")
    builds.remove_build("b")
    assert builds.current_name() == "a"
    builds.remove_build("a")
    assert files_in(builds.builds_dir()) == {}
    assert not builds.current_link().is_symlink()


def test_the_whole_store_can_be_moved(home, tmp_path, monkeypatch):
    stored("a")
    shutil.move(home / "data", tmp_path / "data")
    monkeypatch.setenv("LLAMAKILN_HOME", str(tmp_path))
    assert alterations(builds.get_build()) == []


def test_a_newer_or_damaged_manifest_is_listed_and_left_alone():
    newer, damaged = (stored(name).path / "manifest.json" for name in ("newer", "damaged"))
    newer.write_text('{"format": 2}')
    damaged.write_text("{")
    stored("sound")
    entries = {one.name: one.standing for one in overview(described_machine("no-gpu"))}
    assert entries == {"sound": "not tested", "newer": "newer format", "damaged": "unreadable"}
    with pytest.raises(BadInput, match="format 2"):
        builds.use_build("newer")


def test_files_in_the_first_format_still_open():
    for name in ("earlier", "b1"):
        folder = builds.builds_dir() / name
        folder.mkdir(parents=True)
        shutil.copy(FORMATS / "manifest-1.json", folder / "manifest.json")
        shutil.copy(FORMATS / "machines-1.json", folder / "machines.json")
    shutil.copy(FORMATS / "current-history-1.json", paths.data_dir() / "current-history.json")
    builds.current_link().symlink_to("builds/b1")

    build, machine = builds.get_build(), described_machine("two-cards")
    assert [one.verdict for one in judge_build(build, machine)] == ["native", "native"]
    assert results.result_for(build, machine).steps[0].status == "passed"
    assert builds.previous_name() == "earlier"


def test_each_machine_keeps_its_own_status():
    build, one, other = stored("a"), described_machine("rtx5090"), described_machine("gb10")
    results.mark(build, one, "planned")
    results.mark(build, other, "planned")
    results.mark(build, other, "excluded", "aarch64")
    assert [result.status for result in results.results_of(build)] == ["planned", "excluded"]
    assert alterations(build) == []


def test_differences_are_only_what_differs():
    old = stored("old", backend=WITHOUT_BLACKWELL).manifest
    new = stored("new", backend=WITH_BLACKWELL).manifest
    assert differences(old, old) == []
    old = old.replace(cmake_values={"GGML_RPC": "OFF", "GGML_GONE": "ON", "GGML_LTO": "ON"})
    new = new.replace(cmake_values={"GGML_RPC": "ON", "GGML_LTO": "ON"})
    assert [difference.row for difference in differences(old, new)] == [
        ("Emitted", "sm_86 sm_89 compute_89", "sm_86 sm_120a"),
        ("GGML_RPC", "OFF", "ON"),
    ]


def test_of_two_at_once_with_one_name_exactly_one_wins(tmp_path):
    server = miniature.ready_server(tmp_path)
    with ThreadPoolExecutor(6) as pool:
        attempts = [pool.submit(adopt, server, name) for name in ("same", "same", "same", *"abc")]
    failures = [one.exception().finding.cause for one in attempts if one.exception()]
    assert failures == ["name-taken", "name-taken"]
    assert builds.build_names() == ["a", "b", "c", "same"]
    assert_whole()


def assert_whole():
    listed, broken = builds.list_builds()
    assert broken == {}
    assert [alterations(build) for build in listed] == [[]] * len(listed)
    assert builds.current_name() in builds.build_names()


def interrupted(work, moment, interrupt):
    """Do the work in a child, which is interrupted at its nth dealing with the file system."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    seen = 0

    def watch(event, _arguments):
        nonlocal seen
        if event == "open" or event.startswith(("os.", "shutil.", "fcntl.")):
            seen += 1
            if seen == moment:
                interrupt()

    try:
        sys.addaudithook(watch)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("interrupt", [kill, fill_the_disk])
def test_the_store_stays_whole_whenever_its_work_is_cut_short(tmp_path, interrupt):
    archive = export_build(stored("base"), tmp_path)
    import_build(archive, "warm-up")
    chance, endings = random.Random(4), set()
    for round_number in range(40):
        name = f"b{round_number}"

        def work(name=name):
            import_build(archive, name)
            builds.use_build(name)
            builds.rollback()
            builds.remove_build(name)

        endings.add(interrupted(work, chance.randint(1, 160), interrupt))
        assert_whole()
        for left in set(builds.build_names()) - {"base"}:
            builds.use_build("base")
            builds.remove_build(left)
    assert endings - {0}
    stored("afterwards")
    assert not list(builds.builds_dir().glob(".staging*"))


def test_free_space_is_checked_before_anything_is_copied(tmp_path, monkeypatch):
    archive = export_build(stored("a"), tmp_path)
    usage = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for work in (
        lambda: stored("b"),
        lambda: import_build(archive, "b"),
        lambda: export_build(builds.get_build(), tmp_path / "again.tar.gz"),
    ):
        with pytest.raises(Refused, match="1 KiB free"):
            work()
    assert builds.build_names() == ["a"]
