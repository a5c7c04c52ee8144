import subprocess
import sys

import pytest

from llamakiln.findings import Refused
from llamakiln.housekeeping.removing import plan_pruning, prune, remove
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import profile_path
from llamakiln.store import builds
from llamakiln.store.adopt import adopt
from support.builds import compile_c, stored
from support.launches import save_profile


@pytest.fixture
def running(tmp_path):
    """A build that a script of the user's own is running from."""
    code = "#include <stdio.h>\nint main(void) { return getchar(); }"
    build = adopt(compile_c(tmp_path / "llama-server", code=code), "running")
    with subprocess.Popen([build.server], stdin=subprocess.PIPE, stdout=sys.stderr):
        yield build


def test_prune_takes_only_what_nothing_needs(running):
    for name in ("earlier", "chosen", "pinned", "mentioned", "unused", "newest"):
        stored(name)
    builds.use_build("earlier"), builds.use_build("chosen")
    save_profile("chat", Profile(model="m.gguf", build="pinned"))
    profile_path("broken").write_text('build = "mentioned"\nmodel = [')

    outcome = prune(plan_pruning())

    assert list(outcome.removed) == ["unused"]
    assert outcome.freed > 10_000
    assert set(outcome.kept) == set(builds.build_names())
    assert list(plan_pruning(keep=0).removed) == ["newest"]


def test_a_build_that_comes_into_use_while_the_user_decides_stays():
    stored("a"), stored("b")
    agreed = plan_pruning(keep=0)
    save_profile("chat", Profile(model="m.gguf", build="b"))
    assert (list(agreed.removed), prune(agreed, keep=0).removed) == (["b"], {})


def test_force_overrides_a_profile_but_never_a_running_server(running):
    stored("pinned")
    save_profile("chat", Profile(model="m.gguf", build="pinned"))
    with pytest.raises(Refused, match="the profile chat"):
        remove("pinned")
    remove("pinned", force=True)
    with pytest.raises(Refused, match="in use by process"):
        remove("running", force=True)
    assert builds.build_names() == ["running"]
