import contextlib
import json
import os
import pwd
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamakiln.findings import BadInput
from llamakiln.profiles.saved import create_profile, load_profile
from llamakiln.transfer.importing import import_file, import_process, import_text, running_servers
from support import miniature
from support.builds import tiny_model
from support.launches import meaning

COMMANDS = Path(__file__).parents[1] / "data" / "commands"
EXPECTED = json.loads((COMMANDS / "expected.json").read_text())

UNIT = r"""[Unit]
Description=It's 100%% mine
[Service]
User=nobody-here
Environment="A=two words" B=%u
Environment='OPTS=-t 4 --jinja'
EnvironmentFile=-/nowhere
WorkingDirectory=%h/llm
ExecStartPre=/bin/sleep 5
ExecStart=/old/llama-server -m old.gguf
ExecStart=
ExecStart=-/usr/bin/env C=1 /opt/llama-server \
# --verbose \
  -m %h/m.gguf $OPTS -a ${A} --x '{"a": "$$5 50%%"}' -ot "blk\\.1\.=CPU"
Restart=on-failure
"""
SWAP = """startPort: 7000
macros:
  base: |
    /opt/llama-server
    --port ${PORT}
  fast: "${base} -fa on"
models:
  b-model:
    macros: {size: 4096}
    env: ["CUDA_VISIBLE_DEVICES=1"]
    cmd: |
      # the big one
      ${fast} -c ${size} \\
      -m '/m/${MODEL_ID} x.gguf'
  a-model: {cmd: "${base} -m a.gguf"}
  c-model: {cmd: "vllm serve x --port ${PORT}"}
"""
COMPOSE = """services:
  web: {image: nginx}
  llm:
    image: registry.example.com/llama.cpp:server-cuda
    restart: unless-stopped
    ports: ["127.0.0.1:9000:8080"]
    volumes: [{type: bind, source: /srv/gguf, target: /models}]
    environment: {LLAMA_ARG_CTX_SIZE: 4096}
    command: >
      -m /models/m.gguf --host 0.0.0.0 --port 8080 -ngl ${LAYERS_:-99}
"""
DOCKER = """docker run -d --restart always --gpus all -e LLAMA_ARG_CTX_SIZE=4096 \
-v /srv/gguf:/models:ro -p 127.0.0.1:9000:8080 example/llama.cpp:server \
-m /models/m.gguf --host 0.0.0.0 --port 8080 -ngl 99"""
BATCH = """@echo off\r
REM it's mine\r
set "DIR=D:\\my models"\r
set CTX=8\r
start "llm" /B llama-server.exe -m "%dir%\\m.gguf" ^\r
  -c %CTX% --x "{\\"a\\": 1}" > log.txt\r
pause\r
"""
POWERSHELL = """$env:DIR = "D:\\my models"; $env:CTX = 8  # it's mine
& '.\\llama-server.exe' -m "$env:DIR\\m.gguf" `
  -c $env:ctx --x '{"a": 1}' 2>&1
"""
PRESET = """version = 1
[*]
c = 8192 ; for all
jinja = true
[big]
model = /m/big.gguf
flash-attn = on
mmap = false
LLAMA_ARG_CACHE_RAM = 0
[org/Repo-GGUF:Q8_0]
c = 4096
"""


@pytest.mark.parametrize("name", EXPECTED)
def test_each_sample_command_imports_whole(name, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    if (COMMANDS / name).read_text().startswith("docker"):
        assert EXPECTED[name]["may_refuse"]
        with pytest.raises(BadInput, match="docker run"):
            import_file(COMMANDS / name)
        return
    create_profile("p", import_file(COMMANDS / name).profile)
    assert meaning(load_profile("p").settings.argv) == meaning(EXPECTED[name]["argv"])
    assert load_profile("p").settings.env == EXPECTED[name]["env"]


def test_a_unit_is_read_by_systemds_rules():
    imported = import_text(UNIT)
    profile = imported.profile
    assert (profile.model, profile.cwd) == ("/home/nobody-here/m.gguf", "/home/nobody-here/llm")
    assert profile.args == (
        *("-t", "4", "--jinja", "-a", "two words"),
        *("--x", '{"a": "$5 50%"}', "-ot", r"blk\.1\.=CPU"),
    )
    assert profile.env == {"A": "two words", "B": "nobody-here", "OPTS": "-t 4 --jinja", "C": "1"}
    assert profile.restart
    assert "ExecStartPre" in imported.findings[0].message


def test_a_unit_may_go_through_a_shell_a_script_and_an_environment_file(tmp_path):
    (tmp_path / "env").write_text('# sizes\nCTX="8"\nNAME=a b\n')
    (tmp_path / "go.sh").write_text(
        '#!/bin/sh\nexec llama-server -m /m.gguf -c $CTX -a "$NAME" "$@"'
    )
    start = f"ExecStart=/bin/sh -c 'cd {tmp_path} && ./go.sh -t $$CTX'"
    unit = f"[Service]\nEnvironmentFile={tmp_path}/env\n{start}"
    profile = import_text(unit).profile
    assert (profile.context, profile.args, profile.cwd) == (
        8,
        ("-a", "a b", "-t", "8"),
        str(tmp_path),
    )


def test_a_llama_swap_entry_with_macros():
    assert [*import_text(SWAP).models] == ["a-model", "b-model"]  # the third is no llama-server
    profile = import_text(SWAP, entry="b-model").profile
    assert (profile.model, profile.port, profile.context) == ("/m/b-model x.gguf", 7001, 4096)
    assert (profile.args, profile.env) == (("-fa", "on"), {"CUDA_VISIBLE_DEVICES": "1"})


@pytest.mark.parametrize("text", [COMPOSE, DOCKER])
def test_a_container_is_translated_only_when_asked(text):
    with pytest.raises(BadInput, match="Docker"):
        import_text(text)
    profile = import_text(text, from_container=True).profile
    assert (
        " ".join(profile.settings.argv)
        == "-m /srv/gguf/m.gguf -ngl 99 --host 127.0.0.1 --port 9000"
    )
    assert (profile.env, profile.restart) == ({"LLAMA_ARG_CTX_SIZE": "4096"}, True)


@pytest.mark.parametrize("text", [BATCH, POWERSHELL])
def test_windows_commands_keep_their_paths_and_say_so(text):
    imported = import_text(text)
    profile = imported.profile
    assert (profile.model, profile.context) == ("D:\\my models\\m.gguf", 8)
    assert profile.args == ("--x", '{"a": 1}')
    assert profile.env == {"DIR": "D:\\my models", "CTX": "8"}
    assert imported.findings[0].cause == "import-windows"


@pytest.mark.parametrize("program", ["llama-server.exe", "bin\\Release\\llama-server"])
def test_backslashes_in_a_bare_windows_command_are_not_escapes(program):
    assert import_text(f"{program} -m models\\a.gguf -c 8").profile.model == "models\\a.gguf"


def test_a_router_presets_sections():
    big = import_text(PRESET, entry="big").profile
    assert (big.model, big.context, big.env) == ("/m/big.gguf", 8192, {"LLAMA_ARG_CACHE_RAM": "0"})
    assert big.args == ("--jinja", "--flash-attn", "on", "--no-mmap")
    other = import_text(PRESET, entry="org/Repo-GGUF:Q8_0").profile
    assert (other.hf, other.context) == ("org/Repo-GGUF:Q8_0", 4096)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('models:\n  a:\n    cmd: "llama-server -m ${nope}"', "macro ${nope} is not defined"),
        ("models:\n  a: [", "not valid YAML"),
        ("[Service]\nEnvironmentFile=/nowhere\nExecStart=llama-server -m m", "EnvironmentFile"),
        ("[Service]\nExecStart=llama-server -m /%i.gguf", "specifier %i"),
        ("[Service]\nUser=a", "no ExecStart"),
        ("@echo off\nif exist a set M=a\nllama-server.exe -m %M%", "batch file uses if"),
        ("@echo off\nllama-server.exe -m %USERPROFILE%\\m.gguf", "USERPROFILE"),
        ("$a = @('-m', 'm')\n.\\llama-server.exe @a", "PowerShell script uses @("),
        ("import subprocess\nsubprocess.run(['llama-server'])", "Python"),
        ("GGUF\0\0\0", "binary"),
        ("", "no llama-server command"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name(text, told):
    with pytest.raises(BadInput) as raised:
        import_text(text)
    assert told in raised.value.finding.message


def test_a_running_server_gives_its_arguments_folder_and_binary(tmp_path):
    server = miniature.ready_server(tmp_path, "never-ready")
    argv = [server, "-m", tiny_model(tmp_path).name, "--port", "0", "--api-key", "hush"]
    env = {"CUDA_VISIBLE_DEVICES": "1", "EDITOR": "vi"}
    with subprocess.Popen(argv, cwd=tmp_path, env=env, stderr=subprocess.PIPE) as process:
        try:
            process.stderr.readline()
            listed, imported = dict(running_servers()), import_process(process.pid)
        finally:
            process.kill()
    assert "hush" not in listed[process.pid]
    assert (imported.profile.model, imported.profile.cwd) == ("tiny.gguf", str(tmp_path))
    assert (imported.profile.env, imported.program) == ({"CUDA_VISIBLE_DEVICES": "1"}, server)
    with pytest.raises(BadInput, match="no process"):
        import_process(process.pid)


@settings(max_examples=300)
@given(st.sampled_from([UNIT, SWAP, COMPOSE, DOCKER, BATCH, POWERSHELL, PRESET]), st.data())
def test_a_damaged_file_is_imported_or_refused(text, data):
    start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 20))
    noise = data.draw(st.text("$(){}[]'\"`\\#;&:^=*%\n -aé0", max_size=3))
    with contextlib.suppress(BadInput):
        import_text(text[:start] + noise + text[start + length :], from_container=True)


@pytest.mark.parametrize("user", ["%U", "%u", str(os.getuid()), "%i"])
def test_a_units_user_may_be_a_specifier_or_a_number(user, tmp_path, monkeypatch):
    account = pwd.getpwuid(os.getuid())
    monkeypatch.setenv("HOME", account.pw_dir)
    unit = tmp_path / f"llama@{account.pw_name}.service"
    unit.write_text((COMMANDS / "19.service").read_text().replace("%U", user))
    assert import_file(unit).profile.cwd == f"{account.pw_dir}/code/llama.cpp"


def test_a_quadlet_is_a_container_by_its_own_name():
    text = (COMMANDS / "20.container").read_text()
    with pytest.raises(BadInput, match="Podman quadlet"):
        import_text(text)
    profile = import_text(f"{text}\n[Service]\nRestart=always\n", from_container=True).profile
    assert profile.args == ("--models-preset", "/etc/router/all.ini")
    assert (profile.host, profile.port, profile.restart) == ("0.0.0.0", 8085, True)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("[Unit]\nDescription=x\n[Timer]\nOnBootSec=1\n", "systemd unit that starts no"),
        ("[program:llama]\ncommand=llama-server -m /m.gguf\n", "supervisord"),
        ("[Desktop Entry]\nExec=llama-server -m /m.gguf\n", "desktop entry"),
    ],
)
def test_not_every_file_with_sections_is_a_router_preset(text, kind):
    with pytest.raises(BadInput, match=kind):
        import_text(text)


def test_a_refusal_names_the_source_that_could_not_be_followed(monkeypatch):
    monkeypatch.delenv("SERVER", raising=False)
    with pytest.raises(BadInput, match="source on line 3"):
        import_file(COMMANDS / "21.sh")
    with pytest.raises(BadInput, match=r"\$WEIGHTS is not set.*gone.env, sourced on line 2"):
        import_text("#!/bin/sh\n. ./gone.env\nllama-server -m $WEIGHTS")


def test_what_only_a_router_does_is_not_dropped_in_silence():
    def dropped(text, entry):
        findings = import_text(text, entry=entry).findings
        return [one.message for one in findings if one.cause == "import-dropped"]

    swap = """
models:
  a: {cmd: llama-server -m /a.gguf, aliases: [gpt], ttl: 300, name: A}
  b: {cmd: llama-server -m /b.gguf, ttl: 0}
groups:
  pair: {members: [a]}
"""
    assert dropped(swap, "a") == [
        "A profile has no place for llama-swap's aliases, ttl and groups."
    ]
    assert dropped(swap, "b") == []
    assert "apiKeys" in dropped(f"{swap}apiKeys: [hush]", "b")[0]
    assert "load-on-startup" in dropped("[a]\nmodel = /a.gguf\nload-on-startup = true", "a")[0]
