import json
import subprocess

import httpx

from support.builds import stored
from support.cli import ask, call
from support.failing import saved_profile
from support.groups import real_build, real_profile


def in_a_shell(script):
    return subprocess.check_output(["sh", "-c", script], text=True)


def test_each_line_works_as_it_is_pasted():
    real_build()
    real_profile("chat", '--api-key hush-1234 --alias "it\'s mine" --api-prefix /llm -n 4')
    ask("run", "chat", "--detach")
    how = ask("connect")
    assert how["model"] == "it's mine"
    assert "hush" not in json.dumps(how)
    assert json.loads(in_a_shell(f"{how['curl']} -s --noproxy '*'"))["choices"]

    exports = call("connect", "chat", "--only", "anthropic").stdout
    told = in_a_shell(f"{exports}printenv ANTHROPIC_BASE_URL ANTHROPIC_MODEL ANTHROPIC_AUTH_TOKEN")
    url, model, key = told.splitlines()
    body = {"model": model, "max_tokens": 2, "messages": [{"role": "user", "content": "Hi"}]}
    with httpx.Client(trust_env=False, timeout=60) as client:
        headers = {"Authorization": f"Bearer {key}"}
        assert client.post(f"{url}/v1/messages", json=body, headers=headers).json()["content"]
        assert (client.get(f"{url}/").status_code, how["web_ui"]) == (401, None)


def test_the_link_leads_to_the_web_ui():
    real_build()
    real_profile("chat", "--api-key hush-1234")
    link = ask("run", "chat", "--detach")["connect"]["web_ui"]
    assert "<html" in httpx.get(link, trust_env=False).text


def test_an_embedder_on_a_socket_gets_only_what_works_there(tmp_path):
    real_build()
    real_profile("embed", "--embeddings --pooling mean", host=str(tmp_path / "s.sock"))
    how = ask("run", "embed", "--detach")["connect"]
    assert (how["web_ui"], how["openai"], how["anthropic"]) == (None, None, None)
    assert json.loads(in_a_shell(f"{how['curl']} -s"))["data"][0]["embedding"]
    call("connect", "--only", "openai", status=1)


def test_with_nothing_running_it_says_what_to_start(tmp_path):
    stored("b")
    saved_profile(tmp_path)
    assert "llamakiln run chat" in call("connect", "chat", status=1).stderr
    assert "Did you mean chat" in call("connect", "caht", status=2).stderr
