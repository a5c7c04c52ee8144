import pytest

from llamakiln.findings import BadInput
from llamakiln.toolbox.files import checked_name, decode, remove_tree, write_atomically
from llamakiln.toolbox.preferences import load_preferences, preferences_path, save_preferences
from llamakiln.toolbox.text import plain, without_credentials


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_text_reads_the_same_however_it_was_saved(encoding):
    assert decode("café = 1\r\nb = 2\r\n".encode(encoding)) == "café = 1\nb = 2\n"


@pytest.mark.parametrize("name", ["", "-rf", "..", "a/b", ".hidden", "a b", "[/]", "x" * 81, "a\n"])
def test_names_that_could_be_paths_or_options_are_refused(name):
    with pytest.raises(BadInput):
        checked_name(name, "build")


def test_names_may_be_in_any_script():
    assert checked_name("模型-1.5", "profile") == "模型-1.5"


def test_saving_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_atomically(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"


def test_removing_a_folder_never_follows_its_links(tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/file").touch()
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/link").symlink_to(tmp_path / "theirs")
    remove_tree(tmp_path / "ours")
    assert [path.name for path in tmp_path.rglob("*")] == ["theirs", "file"]


def test_control_sequences_are_stripped_and_brackets_kept():
    assert plain("\x1b[31m[/]\x1b[0m \x1b]8;;http://x\x07link\x1b]8;;\x07\x00") == "[/] link"


def test_credentials_leave_addresses():
    assert without_credentials("https://me:secret@host/x.git") == "https://host/x.git"


def test_settings_keep_their_comments():
    preferences_path().write_text('# mine\nformat = 1\ntheme = "nord"  # cool\n')
    save_preferences(toolkit_folders=("/opt/x",))
    assert "# cool" in preferences_path().read_text()
    assert (load_preferences().theme, load_preferences().toolkit_folders) == ("nord", ("/opt/x",))


def test_settings_from_a_later_release_are_left_alone():
    preferences_path().write_text("format = 2\n")
    with pytest.raises(BadInput, match="format 2"):
        save_preferences(theme="nord")
    assert preferences_path().read_text() == "format = 2\n"
