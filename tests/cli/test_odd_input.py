"""Input that is unusual but right works, and input that is wrong changes nothing."""

import unicodedata

import pytest

from llamakiln.findings.errors import from_os_error
from llamakiln.profiles.saved import load_profile, profile_names, profile_path
from support.builds import stored
from support.cli import ask, call
from support.failing import saved_profile
from support.lab import model_file


@pytest.mark.parametrize("name", ["हिन्दी", "น้ำ", "cafe\u0301", "می\u200cخواهم", "தமிழ்"])
def test_names_may_be_in_any_script(name):
    call("profile", "new", name, "--model", model_file())
    stored(name)
    for form in ("NFC", "NFD"):
        typed = unicodedata.normalize(form, name)
        assert ask("profile", "show", typed)["name"] == ask("builds", "show", typed)["name"] == name
        call("profile", "new", typed, "--model", model_file(), status=1)
    assert profile_names() == [name]


@pytest.mark.parametrize("name", ["\u0301a", "a\u202eb", "a b", "a/b"])
def test_a_name_starts_with_a_letter_and_hides_nothing(name):
    refusal = ask("profile", "new", name, "--model", model_file(), status=2)
    assert refusal["findings"][0]["cause"] == "name-invalid"


def test_a_profile_is_never_written_too_large_to_read_back(tmp_path):
    before = saved_profile(tmp_path)
    said = call("profile", "set", "chat", f"env.A={'x' * (1 << 20)}", status=2)
    assert "too large to read back" in said.stderr
    assert load_profile("chat") == before


@pytest.mark.parametrize(
    "command", ["profile export chat -o", "builds export b", "explain", "profile import"]
)
def test_a_link_that_loops_is_a_bad_path(tmp_path, command):
    saved_profile(tmp_path)
    stored("b")
    (loop := tmp_path / "loop").symlink_to(loop)
    said = call(*command.split(), loop, status=2)
    assert "symbolic links" in said.stderr
    assert loop.is_symlink()


def test_words_that_follow_no_flag_are_refused(tmp_path):
    before = saved_profile(tmp_path)
    said = call("fit", "chat", "b", "c", "--save", status=2)
    assert "'b' is one word too many" in said.stderr
    call("profile", "new", "my", "model", "--model", model_file(), status=2)
    assert (load_profile("chat"), profile_names()) == (before, ["chat"])


@pytest.mark.parametrize(("number", "words"), [(13, "LLAMAKILN_HOME"), (28, "llamakiln's folders")])
def test_only_trouble_with_our_own_folders_is_mended_by_moving_them(tmp_path, number, words):
    def advice(path):
        return from_os_error(OSError(number, "No", str(path))).finding.fix.text

    assert words in advice(profile_path("chat"))
    assert words not in advice(tmp_path / "someone else's.log")


def test_a_draft_is_shown_with_the_flag_that_turns_it_on(tmp_path):
    saved_profile(tmp_path, draft_model=str(model_file()))
    assert "--spec-type" in call("profile", "show", "chat").stdout
    assert "--spec-type" in call("profile", "export", "chat").stdout
