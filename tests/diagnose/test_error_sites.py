"""llama.cpp's own errors: as its source words them, and as a real server logs them."""

import contextlib
import subprocess
import time
from collections import Counter

import httpx
import pytest

from devtools.error_sites.__main__ import outcome_of
from devtools.error_sites.calls import calls_in
from devtools.error_sites.sites import sites_in
from llamakiln.diagnose import explain_text
from llamakiln.server.launch import spare_port
from support.lab import model_file

SOURCE = r"""
#define SRV_ERR(fmt, ...) LOG_ERR("srv  %12.*s: " fmt, 12, __func__, __VA_ARGS__)
static void load(int n) {
    // throw std::runtime_error("commented out");
    if (n) {
        throw std::runtime_error(format("tensor '%s' has %" PRId64 " rows, not %d%%", name, n, 1));
    }
    LOG_ERR("%s: cannot open, (sorry)\n", __func__);
    SLT_ERR(slot, "%s", "no room\n");
    LOG_ERR("%s: %s\n", __func__, e.what());
    send_error(task, "id " + std::to_string(n) + " is \"wrong\"", ERROR_TYPE_SERVER);
    GGML_ABORT("fatal error");
}
"""
FILES = {
    "strict.jinja": "{% for m in messages %}{% if m.content == 'no' %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{{ m.content }}{% endfor %}",
    "broken.jinja": "{% fro m %}",
    "broken.ini": "[a\nx",
    "unknown.ini": "[a]\nmodel = m.gguf\nnonsense = 1\n",
    "two.ini": "".join(f"[{name}]\nmodel = m.gguf\nload-on-startup = true\n" for name in "ab"),
    "absent.ini": "[a]\nmodel = absent.gguf\n",
    "good.ini": "[a]\nmodel = m.gguf\nctx-size = 256\nthreads = 1\n",
}
MODEL = "-m m.gguf -c 256 -t 1"
CHAT, COMPLETE = "/v1/chat/completions", "/completion"
PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]


def says(content):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2}


# The flags, a request, and the cause.
IN_EVERY_GENERATION = {
    "healthy": (MODEL, (CHAT, says("hi")), None),
    "template raises": (
        f"{MODEL} --jinja --chat-template-file strict.jinja",
        (CHAT, says("no")),
        "chat-template-failed",
    ),
    "grammar": (MODEL, (COMPLETE, {"prompt": "a", "grammar": "root ::= ("}), "grammar-failed"),
    "no messages": (MODEL, (CHAT, {}), "request-failed"),
    "bad tokens": (MODEL, (COMPLETE, {"prompt": [99_999_999]}), "request-failed"),
    "picture": (MODEL, (CHAT, says(PICTURE)), "mmproj-mismatch"),
    "adapter": (f"{MODEL} --lora m.gguf", None, "model-file-bad"),
    "projector": (f"{MODEL} --mmproj m.gguf", None, "mmproj-mismatch"),
    "tensors": (f"{MODEL} --override-kv llama.block_count=int:29", None, "model-arch-unknown"),
    "pattern": (f"{MODEL} -ot (=CPU", None, "flag-invalid"),
}
SINCE_APRIL = {
    "template": (f"{MODEL} --chat-template-file broken.jinja", None, "chat-template-failed"),
    "preset": ("--models-preset broken.ini", None, "preset-invalid"),
    "preset option": ("--models-preset unknown.ini", None, "preset-invalid"),
    "too many": ("--models-max 1 --models-preset two.ini", None, "preset-invalid"),
    "folder": ("--models-dir absent", None, "preset-invalid"),
    "child": (
        "--models-preset absent.ini",
        (COMPLETE, {"model": "a", "prompt": "a"}),
        "model-file-missing",
    ),
    "healthy router": (
        "--models-preset good.ini",
        (COMPLETE, {"model": "a", "prompt": "a", "n_predict": 2}),
        None,
    ),
    "download": ("-mu http://127.0.0.1:{unused}/m.gguf", None, "model-file-missing"),
}
IN_DECEMBER = {"split": (f"{MODEL} -sm tensor", None, "split-mode-unsupported")}
PROVOKED = IN_EVERY_GENERATION | SINCE_APRIL | IN_DECEMBER


def test_a_call_is_read_as_the_text_that_it_would_print():
    assert [(call.kind, call.line, call.text) for call in calls_in(SOURCE)] == [
        ("thrown", 6, "tensor 'x' has 7 rows, not 7%"),
        ("logged", 8, "load: cannot open, (sorry)"),
        ("logged", 9, "slot          load: no room"),
        ("answered", 11, 'id 7 is "wrong"'),
        ("aborted", 12, "fatal error"),
    ]


@pytest.mark.parametrize("generation", ["aug", "apr", "dec"])
def test_most_error_sites_have_a_cause(generation, lab):
    outcomes = Counter(outcome_of(site)[0] for site in sites_in(lab(f"source-{generation}")))
    assert outcomes.total() > 600
    assert outcomes["cause"] + outcomes["quoted"] > 0.75 * outcomes.total()


def test_no_error_that_llama_cpp_marks_goes_unseen(lab):
    unseen = [site.log for site in sites_in(lab("source-dec")) if outcome_of(site)[0] == "unseen"]
    assert unseen
    assert all("this warning is normal" in log for log in unseen)


def log_of(program, flags, request, folder):
    """Until it ends by itself, or has answered.

    When its child dies at once, April's router can hang, and then it neither answers nor leaves.
    """
    (folder / "m.gguf").symlink_to(model_file())
    for name, text in FILES.items():
        (folder / name).write_text(text)
    port, log = spare_port(), folder / "server.log"
    argv = [program, "--port", str(port), *flags.format(unused=spare_port()).split()]
    env = {"HOME": str(folder), "GGML_NO_BACKTRACE": "1"}
    with (
        log.open("w") as file,
        subprocess.Popen(argv, cwd=folder, env=env, stdout=file, stderr=file) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as client,
    ):
        try:
            while server.poll() is None and not is_ready(client):
                time.sleep(0.1)
            if request:
                with contextlib.suppress(httpx.ReadTimeout):
                    client.post(request[0], json=request[1])
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(10)
            server.kill()
    return log.read_text(errors="replace")


def is_ready(client):
    with contextlib.suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


@pytest.mark.parametrize(
    ("generation", "case"),
    [
        *(("aug", case) for case in IN_EVERY_GENERATION),
        *(("apr", case) for case in IN_EVERY_GENERATION | SINCE_APRIL),
        *(pytest.param("dec", case, marks=pytest.mark.slow) for case in PROVOKED),
    ],
)
def test_an_error_provoked_on_a_real_server_is_named(generation, case, lab, tmp_path):
    flags, request, cause = PROVOKED[case]
    log = log_of(lab(f"server-{generation}") / "bin/llama-server", flags, request, tmp_path)
    found = [(finding.cause, finding.severity) for finding in explain_text(log)]
    assert found[:1] == ([(cause, "error")] if cause else [])
    assert cause or "total time" in log
