"""A GB10, and a build system that reports success after building for another card."""

import pytest

from llamakiln.builder.choices import Choices
from llamakiln.builder.planner import plan
from llamakiln.findings import Refused
from llamakiln.store.builds import build_names
from support import miniature
from support.building import build
from support.machines import described_machine


@pytest.mark.parametrize(
    ("typed", "serves"),
    [
        ("12.1", True),
        ("120f", True),
        ("-gencode arch=compute_120f,code=sm_121", True),
        ("-gencode arch=compute_121,code=sm_120a", False),
        ("75-real", False),
    ],
)
def test_a_list_is_judged_before_the_build(typed, serves):
    assert plan(described_machine("gb10"), Choices(architectures=typed)).ok == serves


def test_a_tree_that_ignores_its_list_fails_whatever_the_compiler_said(nvml, tmp_path):
    nvml("gb10")
    with pytest.raises(Refused) as failure:
        build(miniature.source_tree(tmp_path / "tree", "wrong-arch"))
    finding = failure.value.finding
    assert finding.cause == "emitted-code-mismatch"
    assert "sm_75" in finding.message + finding.evidence
    assert "Linking C executable" in failure.value.log.read_text()
    assert build_names() == []
