import ast
import tomllib
from pathlib import Path
from typing import get_args

import pytest

import llamakiln
from devtools import troubleshooting
from llamakiln.diagnose import explain_text
from llamakiln.findings import CauseId
from llamakiln.findings.catalogue import cause_of, causes

PROMISED = """
    toolkit-not-found toolkit-incomplete toolkit-mixed toolkit-too-old toolkit-shadowed
    toolkit-miscompiles arch-unsupported-by-toolkit arch-native-without-gpu host-compiler-too-new
    host-compiler-incompatible glibc-too-new cmake-too-old dependency-missing build-out-of-memory
    disk-full stale-build-dir library-missing cpu-illegal-instruction host-out-of-memory
    flag-invalid port-in-use no-kernel-image ptx-too-new driver-too-old driver-mismatch
    no-gpu-visible gpu-out-of-memory gpu-kernel-fault gpu-hang gpu-lost model-file-missing
    model-file-bad model-arch-unknown model-quant-unknown mmproj-mismatch kv-type-unsupported
    draft-model-failed context-exceeded
"""
RAISERS = ("error", "warning", "Refused", "Verdict")
AT_A_BOUNDARY = (
    *("cuda/*", "machine/*", "models/*", "builder/*", "store/evidence", "store/verdicts"),
    *("server/launch", "llamacpp/help", "launch/gpu_checks", "verify/verification", "verify/trial"),
)
OUR_OWN_AFFAIRS = {"judge-failed", "server-failed", "source-unreachable", "result-not-kept"}
OUR_OWN_AFFAIRS |= {"download-failed", "download-damaged", "toolchain-unavailable", "source-stale"}
OUR_OWN_AFFAIRS |= {"web-ui-missing", "member-crashed", "flags-unread"}
READ_FROM_LOGS = [
    cause for cause in causes().values() if cause.signs or cause.unless_retried or cause.symptoms
]


def test_the_ids_that_scripts_rely_on_are_there():
    assert set(PROMISED.split()) <= causes().keys()


@pytest.mark.parametrize("cause", READ_FROM_LOGS, ids=lambda cause: cause.id)
def test_each_sample_is_explained_as_its_own_cause(cause):
    first = explain_text(cause.sample)[0]
    assert (first.cause, first.severity) == (cause.kind_of or cause.id, "error")
    assert cause_of(first) is cause
    assert first.evidence.splitlines()[0].strip("…") in cause.sample.splitlines()[first.line - 1]


def test_entries_refer_only_to_entries():
    for cause in causes().values():
        assert {cause.kind_of, cause.during_build, *cause.explains} - {""} <= causes().keys()
        assert not cause.named or "{name}" in cause.named


def test_the_troubleshooting_page_is_current():
    assert troubleshooting.PAGE.read_text() == troubleshooting.page(), "run scripts/troubleshooting"


def causes_raised_in(module):
    for node in ast.walk(ast.parse(module.read_text())):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in RAISERS:
            named = [keyword.value for keyword in node.keywords if keyword.arg == "cause"]
            constants = [one for one in (*node.args[:1], *named) if isinstance(one, ast.Constant)]
            yield from (constant.value for constant in constants)


@pytest.mark.parametrize("modules", AT_A_BOUNDARY)
def test_whatever_is_raised_at_a_boundary_is_in_the_catalogue(modules):
    found = list(Path(llamakiln.__file__).parent.glob(f"{modules}.py"))
    assert found
    raised = {cause for module in found for cause in causes_raised_in(module)}
    assert raised - OUR_OWN_AFFAIRS <= causes().keys()


def test_every_cause_id_is_in_the_manual_and_in_use():
    own = tomllib.loads(troubleshooting.OWN_CAUSES.read_text())
    own_ids = [cause for subject in own.values() for cause in subject]
    from_logs = {cause.reported_as for cause in causes().values()}
    assert sorted(get_args(CauseId)) == sorted([*own_ids, *from_logs])
    files = [one for one in Path(llamakiln.__file__).parent.rglob("*.py") if one.name != "ids.py"]
    source, manual = "".join(file.read_text() for file in files), troubleshooting.PAGE.read_text()
    assert [cause for cause in own_ids if f'"{cause}"' not in source] == []
    assert all(f"`{cause}`" in manual or f"### {cause}\n" in manual for cause in get_args(CauseId))
