"""A group as one whole file, there and back."""

import shlex

import pytest
import yaml

from llamakiln.profiles.groups import load_group
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import create_profile, profile_names
from llamakiln.profiles.secrets import key_path
from support.cli import ask, call
from support.groups import real_build, real_group, streamed
from support.launches import meaning
from support.serving import launch_for, running

SWAP_FILE = """
apiKeys: [hush-1234]
macros:
  server: llama-server --port ${PORT}
models:
  "org/chat":
    cmd: ${server} -m /chat.gguf -c 4096
    aliases: [gpt-4o]
  embed:
    cmd: ${server} -m /embed.gguf --embeddings
"""


def made(*options):
    create_profile("coder", Profile(model="/my models/c.gguf").changed(args="-c 8192 --top-k 3"))
    create_profile("embed", Profile(model="/e.gguf").changed(args="--embeddings --api-key hush"))
    ask("group", "new", "desk", "coder", "embed", "--port", 8090, *options)


def essence(name):
    loaded = load_group(name)
    options = {
        member: [
            one
            for one in meaning(profile.settings.argv)
            if "key" not in one[0] and one[0] != "--port"
        ]
        for member, profile in loaded.profiles.items()
    }
    return loaded.group, options


@pytest.mark.parametrize("form", ["preset", "llama-swap"])
@pytest.mark.parametrize("options", [(), ("--on-demand",)])
def test_an_export_imports_as_the_same_group(form, options, tmp_path, monkeypatch):
    made(*options)
    before, text = essence("desk"), call("profile", "export", "desk", "--format", form).stdout
    assert "hush" not in text
    ask("profile", "import", "-", "--name", "again", stdin=text.encode())
    assert profile_names() == ["coder", "embed"]
    monkeypatch.setenv("LLAMAKILN_HOME", str(tmp_path))
    ask("profile", "import", "-", "--name", "desk", stdin=text.encode())
    assert essence("desk") == before


def test_resident_members_stay_together_in_llama_swap():
    made()
    document = yaml.safe_load(call("profile", "export", "desk", "--format", "llama-swap").stdout)
    assert document["groups"]["desk"] == {"swap": False, "members": ["coder", "embed"]}
    assert document["hooks"]["on_startup"]["preload"] == ["coder", "embed"]
    assert "/my models/c.gguf" in shlex.split(document["models"]["coder"]["cmd"])


def test_an_imported_files_clients_keep_their_names_and_their_key():
    ask("profile", "import", "-", "--name", "desk", stdin=SWAP_FILE.encode())
    loaded = load_group("desk")
    assert (loaded.group.members, loaded.group.on_demand) == (("embed", "org-chat"), True)
    assert loaded.profiles["org-chat"].value("alias") == "org/chat,gpt-4o"
    assert key_path("desk").read_text().split() == ["hush-1234"]


def test_a_mangled_comment_is_no_obstacle():
    text = "; Serve it with: it's broken\n[a]\nmodel = /a.gguf\n[b]\nmodel = /b.gguf\n"
    assert ask("profile", "import", "-", "--name", "desk", stdin=text.encode())["members"] == [
        "a",
        "b",
    ]


def test_a_real_router_serves_the_exported_preset_as_its_comment_says(tmp_path):
    build, group = real_build(), real_group()
    call("profile", "export", "desk", "-o", tmp_path / "desk.ini")
    usage = (tmp_path / "desk.ini").read_text().splitlines()[0].partition("llama-server ")[2]
    argv = usage.replace("FILE", str(tmp_path / "desk.ini")).split()
    with running(launch_for(build.server, "", port=group.port).replace(argv=argv)) as server:
        assert "Paris" in "".join(streamed(f"{server.url}/v1", "writer"))
