"""Reading never writes, and a save loses nothing."""

import pytest

from llamakiln.llamacpp.translation import command_for_no_build
from llamakiln.profiles.saved import load_profile, profile_path
from support.cli import call
from support.models import sample_model

MODEL = "/models/café.gguf"
TEXT = f'format = 1\n# € für später\nmodel = "{MODEL}"\n'


def written(data):
    path = profile_path("chat")
    path.parent.mkdir(parents=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_in_one_encoding_is_rewritten_whole(encoding):
    path = written(TEXT.encode(encoding))
    call("profile", "set", "chat", "context=4096")
    assert (load_profile("chat").model, load_profile("chat").context) == (MODEL, 4096)
    assert "# € für später" in path.read_text()


def test_a_file_in_two_encodings_is_refused_by_name_and_left_alone():
    data = TEXT.encode() + b"# caf\xe9\n"
    path = written(data)
    said = call("profile", "set", "chat", "context=4096", status=2).stderr
    assert f"{path} mixes encodings: line 4" in " ".join(said.split())
    assert path.read_bytes() == data
    assert load_profile("chat").model == MODEL


@pytest.mark.parametrize("command", [("profile", "list"), ("profile", "show", "chat")])
def test_looking_at_a_profile_writes_nothing(home, tmp_path, command):
    model = sample_model(tmp_path, "llama")
    written(f'format = 1\nmodel = "{model}"\nargs = "--api-key hunter2"\n'.encode())

    def files():
        return {path: path.stat().st_ctime_ns for path in (home / "config").rglob("*")}

    before = files()
    assert "hunter2" not in call(*command).stdout
    assert files() == before


def test_batch_and_alias_are_keys():
    written(TEXT.encode())
    call("profile", "set", "chat", "batch=1024", "alias=coder")
    command = command_for_no_build(load_profile("chat").settings)
    assert "-b 1024" in command
    assert "--alias coder" in command
