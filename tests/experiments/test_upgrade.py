import pytest

from llamakiln.experiments.results import Summary
from llamakiln.experiments.upgrade import ProfileResult, decide
from llamakiln.findings import error
from llamakiln.server import servers
from llamakiln.server.history import get_server
from llamakiln.store import builds
from support import miniature
from support.building import build
from support.builds import stored
from support.failing import saved_profile
from support.models import write_model
from support.upstream import CODE, CUDA, DOCS, answer, quick_request, said, upstream

ARCHITECTURES = "src/llama-arch.cpp"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "llama.cpp"


def upgrade(source, *more, status=0):
    quick = ("--repeats", 2, "--request", quick_request(source.parent))
    return answer("upgrade", *quick, *more, status=status)


def test_a_sound_upgrade_becomes_current_and_takes_the_server_along(source, tmp_path):
    hashes = upstream(source, (CODE, None), (CUDA, None), ("tools/server/server.h", None))
    diff = tmp_path / "mine.diff"
    diff.write_text(miniature.git(source, "diff", "b2", "b3") + "\n")
    checkout = tmp_path / "checkout"
    miniature.git(tmp_path, "clone", "--quiet", source, checkout)
    build(checkout, "old", ref="b1", cpu=True, patches=(f"pick:{hashes[1]}", str(diff)))
    text = (source / ARCHITECTURES).read_text().replace('"qwen2" ', '"kiln9" ')
    newest = miniature.commit(source, "Add kiln9", files={ARCHITECTURES: text}, tag="b5")
    models = [write_model(tmp_path / f"{name}.gguf", name) for name in ("kiln9", "kiln10")]

    news = said("upgrade", "--check", "--model", models[0], "--model", models[1])
    assert "4 new commits up to b5: 1 in CUDA, 1 in the server." in news
    assert "knows kiln9" in news
    assert "does not know kiln10" in news
    assert upgrade(source, status=1)["findings"][0]["cause"] == "profile-missing"
    assert builds.build_names() == ["old"]

    saved_profile(tmp_path)
    answer("run", "chat", "--detach", "--restart")
    outcome = upgrade(source, "--stop-running")
    assert servers.launch_of(get_server("chat")).restart
    assert outcome["absorbed"] == [str(diff), f"pick:{hashes[1]}"]
    assert builds.get_build().manifest.revision.commit == newest
    assert [(one.build, one.state) for one in servers.list_servers()] == [(outcome["new"], "ready")]
    assert miniature.git(checkout, "tag", "--list", "b5") == ""
    assert upgrade(source)["verdict"] == "up-to-date"
    assert builds.rollback().name == "old"


def test_no_room_is_not_tested_and_a_slowdown_is_refused_unless_tolerated(source, tmp_path):
    upstream(source, (CODE, "slow"), (DOCS, None))
    build(source, "old", ref="b1", cpu=True)
    saved_profile(tmp_path, context=2_000_000_000)
    outcome = upgrade(source, status=1)
    assert (outcome["verdict"], outcome["bisect_command"]) == ("not-tested", None)

    saved_profile(tmp_path)
    outcome = answer("upgrade", "--resume", status=1)
    assert (outcome["verdict"], builds.current_name()) == ("slower", "old")
    assert outcome["hearings"][0]["changes"]["generation"]["change"] == pytest.approx(-0.75)
    assert "llamakiln bisect --good old --bad b3-cpu" in said("upgrade", "--last", status=1)
    assert upgrade(source, "--tolerance", 80)["verdict"] == "upgraded"
    assert builds.build_names() == ["b3-cpu", "old"]


def test_a_judge_that_cannot_run_is_refused_before_the_build(source, tmp_path):
    upstream(source, (CODE, None))
    stored("old")
    saved_profile(tmp_path)
    refusal = answer("upgrade", "--source", source, "--judge", tmp_path / "absent", status=2)
    assert (refusal["findings"][0]["cause"], builds.build_names()) == ("judge-failed", ["old"])


def test_a_profile_that_takes_no_chats_does_not_stand_in_the_way_but_proves_nothing():
    def result(verdict, cause="unknown"):
        result = Summary(verdict=verdict, finding=error(cause, ""))
        return ProfileResult(profile="one", old=result, new=result)

    sound, embedding = result("passed"), result("not-tested", "request-failed")
    assert decide([sound, embedding]) == "upgraded"
    assert decide([embedding]) == "not-tested"
    assert decide([sound, result("not-tested", "gpu-out-of-memory")]) == "not-tested"
