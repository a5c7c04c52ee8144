"""How wrappers, older versions and other tools word each cause, and what only sounds like one."""

import pytest

from llamakiln.cli.fixes import in_words
from llamakiln.diagnose import explain_text
from llamakiln.findings import errors_in

READY = "main: server is listening on http://127.0.0.1:8080"
EXITING = "main: exiting due to model loading error"
NO_CARD = "warning: no usable GPU found, --gpu-layers option will be ignored"
CHECK = "/src/ggml/src/ggml.c:3101: GGML_ASSERT(ggml_can_mul_mat(a, b)) failed"

WORDINGS = {
    "toolkit-not-found": [
        "Compiler: /opt/cuda/bin/nvcc\nBuild flags:\n\nThe output was:\nNo such file or directory",
    ],
    "toolkit-too-old": [
        "ptxas k.ptx, line 7; error   : Feature 'movmatrix' requires PTX ISA .version 7.8 or later",
        "nvcc fatal   : 'avx2': expected a number",
    ],
    "arch-native-without-gpu": [
        "nvcc warning : Cannot find valid GPU for '-arch=native', default arch is used\n"
        'k.cu(4): error: identifier "__dp4a" is undefined\nmake: *** [k.o] Error 1',
    ],
    "host-compiler-too-new": [
        "-- The CUDA compiler identification is NVIDIA 12.9.86 with host compiler GNU 15.2.0\n"
        "CMake Error at CMakeTestCUDACompiler.cmake:59 (message):",
    ],
    "compiler-not-found": [
        "Could not find the compiler specified in the variable\n  CMAKE_CUDA_HOST_COMPILER:",
    ],
    "build-out-of-memory": ["/usr/include/c++/12/tuple(9): catastrophic error: out of memory"],
    "disk-full": ["fatbinary fatal   : Could not write file '/tmp/tmpxft_01_k.fatbin.c'"],
    "stale-build-dir": ["*** No rule to make target '/opt/cuda/libcudart.so', needed by 'a.so'."],
    "library-missing": [
        "Error: llama runner process has terminated: exit status 0xc0000139",
        "error loading model: make_cpu_buft_list: no CPU backend found",
    ],
    "cpu-illegal-instruction": ["Server process\n    terminated unexpectedly with exit code: -4"],
    "flag-invalid": [
        "Unknown argument: --rpc-cache",
        "error loading model: regex_error",
    ],
    "chat-template-failed": [
        "Error code: 500 - {'error': {'message': 'Value is not callable at row 3, column 9:'}}",
        "error: the supplied chat template is not supported: nonsense",
        'got exception: {"code":500,"message":"Failed to parse input at pos 12: <tool_call>"}',
        "terminate called after throwing an instance of 'std::runtime_error'\n  what():  \n"
        "------------\nWhile executing CallExpression at line 85, column 32 in source:",
    ],
    "grammar-failed": [
        "srv  send_error: task id = 4, error: Failed to parse grammar",
        "terminate called after throwing an instance of 'std::runtime_error'\n"
        "  what():  Unexpected empty grammar stack after accepting piece: <x>\nAborted",
    ],
    "driver-stub-missing": ["/usr/bin/ld: cannot find -lcuda: No such file or directory"],
    "conda-toolchain": [
        "/opt/miniforge3/envs/a/bin/ld: libggml.so: undefined reference to `dlopen@GLIBC_2.34'",
    ],
    "split-mode-unsupported": [
        "ggml-cuda.cu:1499: GGML_ASSERT(!(split && ne02 > 1)) failed",
        f"load_tensors:  CUDA0_Split model buffer size =  900.00 MiB\n{READY}\n{CHECK}",
        f"$ llama-server -m m.gguf -sm tensor\n{READY}\n{CHECK}",
    ],
    "request-failed": [
        'srv  log_server_r: response: {"error":{"code":500,"message":"no key"}}',
        "srv  log_server_r: done request: POST /v1/chat/completions 127.0.0.1 500",
        "openai.BadRequestError: Error code: 400 - {'error': {'message': 'no'}}",
        'srv  operator(): got exception: {"error":{"code":400,"message":"x is required"}}',
        "decode: failed to initialize batch\nllama_decode: failed to decode, ret = -1",
    ],
    "port-in-use": ["ERROR: error while attempting to bind on address ('127.0.0.1', 8000)"],
    "gpu-lost": ["nvidia 0000:01:00.0: AER: can't recover (no error_detected callback)"],
    "model-file-bad": [
        "error loading model: invalid unordered_map<K, T> key",
        "gguf_init_from_file_impl: key 'a' has invalid GGUF type 77",
    ],
    "mmproj-mismatch": [
        "tools/mtmd/clip.cpp:910: Unknown projector type",
        "mmproj embedding mismatch (2048 and 4096)!",
    ],
    "kv-type-unsupported": ['ops.cpp:9: GGML_ASSERT(dot && "fattn: unsupported K-type") failed'],
    "draft-model-failed": [
        "E llama_decode: failed to decode, ret = -1\nW draft: llama_decode returned -1",
        "/src/models/a-mtp.cpp:9: GGML_ASSERT(hparams.n_layers > 0) failed",
        "error loading model: invalid vector subscript\nload_model: failed to load draft model",
        '{"code":"model_load_failed","message":"dflash requires ctx_other to be set"}',
    ],
    "context-exceeded": [
        "llama_decode failed: 'NoKvSlot'",
        "slot update_slots: id  0 | task 3 | the request exceeds the available context size",
        "Error: the input of 9000 tokens exceeds this model's context",
    ],
}


def gist(*lines):
    return [(one.cause, one.severity) for one in explain_text("\n".join(lines))]


@pytest.mark.parametrize(
    ("cause", "text"), [(cause, text) for cause, texts in WORDINGS.items() for text in texts]
)
def test_another_wording_is_the_same_cause(cause, text):
    assert gist(text)[0] == (cause, "error")


@pytest.mark.parametrize(
    "text",
    [
        "n_ctx_seq (8192) > n_ctx_train (2048) -- possible training context overflow",
        "the target and draft vocabs are not compatible - tokens will be translated between",
        "Chat template parsing error: bad\nnot yet supported, falling back to chatml",
        "failed to load libggml-vulkan.so: libvulkan.so.1: cannot open shared object file",
        "NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file",
        'level=DEBUG msg="truncating input messages which exceed context length"',
        'msg="model requires more system memory than is available, evicting a model to make space"',
        "NVRM: Xid (PCI:0000:01:00): 63, Row Remapper: New row marked for remapping",
        "0.09.100.200 E srv  operator(): http client error: Connection handling canceled",
        "0.00.100.200 E llama_init_from_model: dflash requires ctx_other to be set",
        "Failed to generate tool call example: Value is not callable: null at row 1, column 7",
        f"$ llama-server -m m.gguf -sm tensor\n{READY}",
        "srv  log_server_r: request: POST /v1/chat/completions 127.0.0.1 503",
        'srv  log_server_r: response: {"choices":[{"delta":"CUDA error: out of memory"}]}',
        "[error] Error in signal handler: Error: task not found",
    ],
)
def test_what_only_sounds_alarming_is_no_error(text):
    assert not errors_in(explain_text(text))


def test_the_hint_that_follows_every_failed_load_is_not_evidence():
    hint = "failed to load model 'm', try reducing --n-gpu-layers if you're running out of VRAM"
    assert gist(hint, EXITING)[0] == ("unknown", "error")


def test_going_without_a_card_is_a_warning_once_the_server_runs():
    assert gist(NO_CARD) == [("no-gpu-visible", "error")]
    assert gist(NO_CARD, READY) == [("no-gpu-visible", "warning")]


@pytest.mark.parametrize(
    "vague",
    [
        "Remote RPC server crashed or returned malformed response",
        "srv  init: chat template parsing error: Unknown statement",
        "llama_model_loader: failed to load model from m.gguf",
    ],
)
def test_a_last_resort_gives_way_to_any_other_cause(vague):
    specific = "llama_init_from_model: failed to allocate compute pp buffers"
    assert gist(vague, specific, EXITING)[0] == ("gpu-out-of-memory", "error")


@pytest.mark.parametrize(
    "line", [CHECK, r"GGML_ASSERT: C:\src\ggml.c:3101: ggml_can_mul_mat(a, b)"]
)
def test_an_assertion_is_named_with_its_place_and_no_guess(line):
    first = explain_text(f"{READY}\n{line}\nAborted (core dumped)")[0]
    assert (first.cause, first.severity, first.line) == ("assertion-failed", "error", 2)
    assert "ggml.c:3101" in first.message
    assert "ggml_can_mul_mat(a, b)" in first.message
    assert "bisect" in in_words(first.fix)


def test_an_error_before_an_assertion_is_still_shown():
    first, second = explain_text(f"0.01.002.003 E init: invalid token[0] = -1\n{CHECK}")
    assert (first.cause, first.line) == ("assertion-failed", 2)
    assert (second.line, second.severity) == (1, "note")


def test_a_linkers_line_is_not_taken_for_an_abort():
    log = "/usr/bin/ld: a.o: in function `f':\n/src/a.cpp:9: undefined reference to `g'\n"
    assert gist(log + "collect2: error: ld returned 1 exit status") == [("unknown", "error")]


@pytest.mark.parametrize(
    ("text", "said", "not_said"),
    [
        ("error loading model: missing tensor 'output_norm.weight'", "Update", "download it again"),
        ("error loading model: key not found in model: a.b", "Update", "download it again"),
        ("error loading model: mmap failed: Invalid argument", "local disk", "Update"),
        ("fork: Cannot allocate memory", "seems to have run out", "killed from outside"),
        ("make: *** [a.o] Error 1", "df -h", "bisect"),
    ],
)
def test_causes_that_share_an_id_keep_their_own_words(text, said, not_said):
    first = explain_text(text)[0]
    assert said in f"{first.message} {first.fix}"
    assert not_said not in f"{first.message} {first.fix}"


@pytest.mark.parametrize(
    "error",
    [
        "/src/k.cu(12): error: expected a declaration",
        "a.cpp:3:1: error: 'x' does not name a type",
        "ptxas fatal   : Unresolved extern function 'f'",
        "/usr/bin/ld: a.o: undefined reference to `f'",
    ],
)
@pytest.mark.parametrize("failed", ["FAILED: k.o", "FAILED: [code=2] k.o"])
def test_an_unknown_build_failure_shows_the_tools_own_error(failed, error):
    log = (
        f"[1/2] Building CUDA object k.o\n{failed}\nnvcc -c k.cu\n{error}\nninja: build stopped: x"
    )
    first = explain_text(log)[0]
    assert (first.cause, first.line, first.evidence) == ("unknown", 4, error)
