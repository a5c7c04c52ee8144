from llamakiln.profiles.groups import read_group
from llamakiln.profiles.saved import load_profile, profile_names, profile_path
from llamakiln.profiles.secrets import api_keys_of, key_path
from llamakiln.server import history
from support.builds import stored
from support.cli import ask, call
from support.failing import saved_profile, serve_requests


def test_a_profile_takes_its_comments_its_key_its_runs_and_its_places_along(tmp_path):
    stored("b")
    saved_profile(tmp_path, args=("--api-key", "hush-1234"))
    profile_path("chat").write_text(f"# Mine\n{profile_path('chat').read_text()}")
    ask("group", "new", "desk", "chat")
    serve_requests("chat", 1)
    ask("profile", "rename", "chat", "coder")
    assert profile_path("coder").read_text().startswith("# Mine\n")
    assert (api_keys_of(load_profile("coder")), key_path("chat").exists()) == (["hush-1234"], False)
    assert (profile_names(), read_group("desk").members) == (["coder"], ("coder",))
    assert [run.profile for run in history.runs()] == ["coder"]
    assert "listening" in call("logs", "coder").stdout


def test_a_group_takes_its_key_along(tmp_path):
    saved_profile(tmp_path)
    ask("group", "new", "desk", "chat")
    ask("group", "key", "desk", "--stdin", stdin=b"hush\n")
    ask("group", "rename", "desk", "office")
    assert api_keys_of(read_group("office").router) == ["hush"]


def test_a_running_one_a_taken_name_and_a_bad_name_change_nothing(tmp_path):
    stored("b")
    for name in ("chat", "other"):
        saved_profile(tmp_path, name)
    ask("run", "other", "--detach")
    for old, new, cause in (
        ("other", "third", "profile-running"),
        ("chat", "other", "name-taken"),
        ("chat", "../x", "name-invalid"),
    ):
        assert ask("profile", "rename", old, new, status=(1, 2))["findings"][0]["cause"] == cause
    assert profile_names() == ["chat", "other"]
