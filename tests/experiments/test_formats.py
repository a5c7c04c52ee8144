import json
from pathlib import Path

import pytest

from llamakiln.experiments import records
from llamakiln.experiments.upgrade import UpgradeOrders
from llamakiln.server.pausing import restore_abandoned
from support.builds import stored
from support.failing import saved_profile
from support.upstream import answer, said

FORMATS = Path(__file__).parents[1] / "data" / "formats"


def place(sample, path, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(json.loads((FORMATS / f"{sample}-1.json").read_text()) | changes))
    return path


@pytest.mark.parametrize(
    ("kind", "status", "words"),
    [("upgrade", 1, "is refused"), ("bisect", 0, "first bad commit"), ("tune", 0, "20% faster")],
)
def test_an_outcome_in_format_1_opens_and_a_newer_one_is_refused(home, kind, status, words):
    place(kind, home / f"data/outcomes/{kind}.json")
    assert words in said(kind, "--last", status=status)
    place(kind, home / f"data/outcomes/{kind}.json", format=2)
    assert answer(kind, "--last", status=2)["findings"][0]["cause"] == "format-too-new"


def test_the_matrix_reads_format_1_and_passes_over_what_it_cannot_read(home):
    place("comparison", home / "data/comparisons/a.json")
    place("comparison", home / "data/comparisons/b.json", format=2)
    (home / "data/comparisons/c.json").write_text("{")
    assert len(answer("compare", "--matrix")["cells"]) == 1


def test_a_journal_in_format_1_opens_and_a_newer_one_is_left_alone(home, tmp_path):
    place("journal", records.folder() / "upgrade.json")
    orders = records.orders_to_resume(UpgradeOrders)
    assert orders.stop_running
    # Its key covers the choices, so a new one would drop what it has measured.
    assert (
        orders.recorded()["choices"].keys()
        == records.read_journal("upgrade").orders["choices"].keys()
    )
    stored("sound")
    saved_profile(tmp_path)
    newer = place("journal", records.folder() / "compare.json", format=2)
    before = newer.read_bytes()
    assert answer("compare", status=2)["findings"][0]["cause"] == "format-too-new"
    assert newer.read_bytes() == before


def test_a_stopped_server_that_cannot_come_back_is_reported():
    note = place("paused", records.folder() / "paused.json")
    assert [finding.cause for finding in restore_abandoned()] == ["server-not-restored"]
    assert not note.exists()
