"""A key works however its file was saved, and no secret shows where it was promised not to."""

import codecs
import re
import shutil
from pathlib import Path

import httpx
import pytest

from llamakiln.launch.run import launch
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Argument
from llamakiln.profiles import saved, secrets
from llamakiln.profiles.profile import Profile
from llamakiln.server import servers
from llamakiln.server.launch import spare_port
from llamakiln.store.adopt import adopt
from llamakiln.toolbox.text import is_secret
from llamakiln.transfer.exporting import FORMS
from support.builds import stored
from support.cli import ask, call
from support.failing import saved_profile
from support.lab import model_file, ready_server
from support.launches import GENERATIONS, HELP, flags

AS_SAVED = {
    "crlf": b"# mine\r\nfirst\r\n\r\nsecond\r\n",
    "bom": codecs.BOM_UTF8 + b"first\nsecond",
    "utf-16": "first\r\nsecond\r\n".encode("utf-16"),
    "blanks": b"  first \nsecond\t\n",
}


def written(text):
    path = saved.profile_path("p")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o644)
    return path


def statuses(server, *keys):
    url = f"{server.url}/props"
    return [httpx.get(url, headers={"Authorization": f"Bearer {key}"}).status_code for key in keys]


@pytest.mark.parametrize("way", AS_SAVED)
def test_a_real_server_accepts_the_keys_however_their_file_was_saved(way, tmp_path):
    (file := tmp_path / "keys.txt").write_bytes(AS_SAVED[way])
    adopt(ready_server(), "real")
    saved_profile(tmp_path, model=model_file(), context=512, threads=1, api_key_file=str(file))
    started = launch("chat")
    try:
        assert statuses(started.server, "first", "second", "third") == [200, 200, 401]
    finally:
        servers.stop(started.server)
    assert file.read_bytes() == AS_SAVED[way]
    assert "key-exposed" in [one["cause"] for one in ask("profile", "check", "chat")["findings"]]
    assert "would misread" in call("profile", "export", "chat").stderr


def test_a_clean_file_is_passed_as_it_is_and_a_typed_key_joins_an_untidy_one(tmp_path):
    (file := tmp_path / "keys.txt").write_text("first\n")
    stored("b")
    path = written(f'model = "{model_file()}"\napi_key_file = "{file}"\n')
    assert str(file) in ask("run", "p", "--dry-run", "--force")["argv"]
    file.write_bytes(b"first\r\n")
    path.write_text(f'{path.read_text()}api_key = "typed"\nport = {spare_port()}\n')
    server = launch("p", force=True).server
    servers.stop(server)
    assert secrets.read_keys(servers.launch_of(server).api_key_file) == ["typed", "first"]
    call("profile", "remove", "p", "--yes")
    assert (servers.launch_of(server).api_key_file.exists(), file.exists()) == (False, True)


@pytest.mark.parametrize("content", [b"\0" * 64, b"\0" * 63, b"key\0\0\0\n", b"a\x1bb\n"])
def test_a_file_that_holds_no_text_is_no_key(content, tmp_path):
    (file := tmp_path / "keys.txt").write_bytes(content)
    stored("b")
    saved_profile(tmp_path, api_key_file=str(file))
    first = ask("profile", "check", "chat", status=(1, 2))["findings"][0]
    assert (first["cause"], str(file) in first["message"]) == ("file-invalid", True)


TYPED = (
    '[env]\nHTTPS_PROXY = "http://me:hunter2hunter2@proxy:3128"',
    '[env]\nALL_PROXY = "socks5://me:hunter2hunter2@proxy"',
    '[env]\nhttp_proxy = "me:hunter2hunter2@proxy:3128"',
    '[env]\nMODEL_ENDPOINT = "https://hub.example/?token=hunter2hunter2"',
    '[env]\nOPENAI_KEY = "hunter2hunter2"',
    '[env]\nHF_TOKEN_READ = "hunter2hunter2"',
    '[env]\nMINE = "sk-hunter2hunter2hunter2"',
    'args = "--apikey hunter2hunter2"',
    'args = "-api-key=hunter2hunter2"',
    'args = "--api-keys hunter2hunter2"',
    'args = "--hftoken hunter2hunter2"',
    'args = "--password hunter2hunter2"',
    'args = "-mu https://me:hunter2hunter2@files.example/m.gguf"',
)


@pytest.mark.parametrize("typed", TYPED)
def test_no_secret_is_shown_exported_or_reported(typed):
    stored("b")
    path = written(f'model = "{model_file()}"\n{typed}\n')
    commands = [("profile", "export", "p", "--format", form) for form in FORMS]
    for command in (("profile", "show", "p"), ("report", "p"), *commands):
        said = call(*command)
        assert "hunter2" not in said.stdout + said.stderr, command
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_server_still_gets_a_variable_that_was_put_away():
    proxy = "http://me:hunter2@proxy:3128"
    profile = saved.create_profile("p", Profile(model="m.gguf", env={"HTTPS_PROXY": proxy}))
    assert (profile.env, secrets.secret_variables_of(profile)) == ({}, {"HTTPS_PROXY": proxy})


@pytest.mark.parametrize("generation", GENERATIONS)
def test_nothing_else_of_llama_cpps_is_taken_for_a_secret(generation):
    variables = set(re.findall(r"env: (\w+)", (HELP / f"{generation}.txt").read_text()))
    variables |= {"PWD", "TOKENIZERS_PARALLELISM", "HF_TOKEN_PATH", "SSH_AUTH_SOCK"}
    assert not is_secret("LLAMA_ARG_CORS_CREDENTIALS", "true")
    hidden = {name for name in variables - {"LLAMA_ARG_CORS_CREDENTIALS"} if is_secret(name, "x")}
    assert hidden == {"HF_TOKEN", "LLAMA_API_KEY"}
    others = [flag for flag in flags(generation).by_name if flag not in options.BY_FLAG]
    assert len(others) > 50
    assert not [one for one in others if options.meant_by(one) or Argument(one).is_named_secret]


@pytest.mark.parametrize(
    "mistake", ["context = lots", "contxt = 1", 'context = "lots"', 'build = "gone"']
)
@pytest.mark.parametrize("key", ['api_key = "hush"', 'args = ["--api-key", "hush"]'])
def test_a_profile_with_a_key_is_made_private_whatever_else_is_wrong(key, mistake):
    path = written(f'model = "m.gguf"\n{key}\n{mistake}\n')
    said = call("profile", "check", "p", status=(1, 2))
    assert (path.stat().st_mode & 0o777, "hush" in said.stderr) == (0o600, False)


def test_a_profile_without_one_keeps_its_mode():
    path = written('# The key is elsewhere.\nmodel = "m"\napi_key_file = "k"\nargs = "--top-k 4"\n')
    call("profile", "check", "p", status=(1, 2))
    assert path.stat().st_mode & 0o777 == 0o644


def test_keys_and_builds_move_with_the_home(tmp_path, home, monkeypatch):
    stored("b")
    saved_profile(tmp_path, args=["--api-key", "hush"], env={"HF_TOKEN": "shh"})
    servers.stop(launch("chat").server)
    moved = Path(shutil.move(home, tmp_path / "larger disk"))
    monkeypatch.setenv("LLAMAKILN_HOME", str(moved))
    profile = saved.load_profile("chat")
    assert secrets.secret_variables_of(profile) == {"HF_TOKEN": "shh"}
    server = launch("chat").server
    servers.stop(server)
    assert servers.launch_of(server).api_key_file == moved / "config/keys/chat.key"
    assert len(ask("runs", "chat")) == 2
    assert not home.exists()
    assert secrets.api_keys_of(saved.duplicate_profile("chat", "copy")) == ["hush"]
