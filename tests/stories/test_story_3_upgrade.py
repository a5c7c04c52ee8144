"""An upgrade that answers /health, and dies on its second request."""

import contextlib
import re
import shlex

import pytest

from llamakiln.findings import KilnError
from llamakiln.server import servers
from llamakiln.server.endings import failure_of
from llamakiln.server.preparing import prepare_launch
from llamakiln.server.supervisor.records import RestartPolicy
from llamakiln.store import builds
from support import miniature
from support.builds import files_in
from support.failing import saved_profile
from support.serving import eventually
from support.upstream import CUDA, DOCS, answer, said, temporary_builds, upstream


def crash_loop(profile, build, on_start):
    launch = prepare_launch("chat", profile.replace(restart=True), build).replace(expects_gpu=True)
    server, asked = servers.start(launch, restarts=RestartPolicy(delays=(0, 0))), set()

    def given_up():
        now = servers.refresh(server)
        if now.state == "ready" and now.pid not in asked:
            asked.add(now.pid)
            with contextlib.suppress(KilnError), servers.client_for(now) as client:
                client.chat("Hello", max_tokens=2)
                on_start()
                client.chat("Hello again", max_tokens=2)
        return not now.alive and now

    return eventually(given_up)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def test_it_is_refused_stopped_found_and_reported(backend, tmp_path, nvml):
    driver, source = nvml("rtx5090"), tmp_path / "llama.cpp"
    # Only the CUDA build has other compiled changes for the CUDA one to stand out from.
    other = "src/llama-arch.cpp" if backend == "cuda" else "ggml/src/ggml-sycl/mmq.cpp"
    changes = [(other, None), (DOCS, None), (other, None), (CUDA, "crash"), (other, None)]
    hashes = upstream(source, *changes, ("tools/llama-bench/bench.cpp", None))
    toolchain = ["--cpu"] if backend == "cpu" else []
    answer("build", "--source", source, "--ref", "b1", "--name", "stable", *toolchain)
    long_context = {"context": 131072, "cache_type_k": "q4_0", "cache_type_v": "q4_0"}
    profile = saved_profile(tmp_path, flash_attention="on", **long_context)
    answer("run", "chat", "--detach")
    checkout = files_in(source)

    upgrade = answer("upgrade", "--stop-running", status=1)
    assert upgrade["verdict"] == "failed"
    assert [c["hash"] for c in upgrade["news"]["commits"] if "cuda" in c["areas"]] == [hashes[4]]
    assert upgrade["hearings"][0]["new"]["finding"]["cause"] == "gpu-kernel-fault"
    assert builds.current_name() == "stable"
    assert [(one.build, one.state) for one in servers.list_servers()] == [("stable", "ready")]
    assert "illegal memory access" in said("report", "chat")

    servers.stop_named("chat")
    ended = crash_loop(profile, builds.get_build(upgrade["new"]), lambda: driver.xid(0, 43))
    assert ended.gave_up
    told = " ".join(finding.message for finding in failure_of(ended).findings)
    assert "last worked on build stable" in told
    assert re.search(r"Xids: \D*43", told)

    found = answer(*shlex.split(upgrade["bisect_command"])[1:])
    assert found["first_bad"] == hashes[4]
    assert [step["commit"] for step in found["steps"] if step["built"]] == [hashes[4], hashes[3]]
    assert builds.build_names() == sorted(["stable", upgrade["new"]])
    assert (builds.current_name(), temporary_builds()) == ("stable", [])

    report = said("report", "chat")
    for needed in ("illegal memory access", "-fa on", "-c 131072", hashes[4], "### Comparison"):
        assert needed in report
    assert "crashed 3 times" in report
    assert "stable stays current" in report
    assert answer("detect")["driver"]["version"] in report.partition("### Comparison")[2]

    reverted = answer("bisect", "--last", "--revert")["reverted"]
    assert reverted["verdict"] == "upgraded"
    manifest = builds.get_build().manifest
    assert (manifest.revision.commit, manifest.recipe.patches[-1]) == (
        hashes[-1],
        f"revert:{hashes[4]}",
    )
    assert files_in(source) == checkout
    assert not miniature.git(source, "status", "--porcelain")
