import gzip
import json
import signal
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamakiln.diagnose import explain_file, explain_text, reader
from llamakiln.diagnose.reader import excerpt
from llamakiln.findings import BadInput, errors_in
from llamakiln.findings.catalogue import causes

READY = "main: server is listening on http://127.0.0.1:8080"
STARTED = "build: 8685 (1a2b3c4) with GNU 13.3.0 for Linux x86_64"
NO_MEMORY = "alloc_buffer: allocating 900.00 MiB on device 1: cudaMalloc failed: out of memory"
EXITING = "main: exiting due to model loading error"
CTX_OTHER = "dflash requires ctx_other to be set (this warning is normal during memory fitting)"
FAULT = "CUDA error: an illegal memory access was encountered"
FILLER = "slot update_slots: id  0 | task 1 | prompt processing progress, n_tokens = 512\n"


def gist(*lines, **known):
    findings = explain_text("\n".join(lines), **known)
    return [(finding.cause, finding.severity, finding.line) for finding in findings]


@pytest.mark.parametrize(
    "lines",
    [
        [],
        [NO_MEMORY, "compute buffer allocation failed, retrying without pipeline parallelism"],
        [NO_MEMORY, READY],
        [CTX_OTHER],
        [CTX_OTHER, "failed to measure the memory of the extra model, fitting without it", READY],
        ["warning: failed to mlock 4096-byte buffer (after locking 0): Cannot allocate memory"],
        ["ggml_cuda_host_malloc: failed to allocate 9.00 MiB of pinned memory: out of memory"],
        ["^C", "NVRM: Xid (PCI:0000:01:00): 45, pid=7, name=llama-server, Ch 00000008"],
        ["fatal: not a git repository (or any of the parent directories): .git"],
        ["-- Could NOT find OpenSSL (missing: OPENSSL_LIBRARY)", "-- Could NOT find NCCL"],
        ["a.cu:9: warning: unused", '    9 |   printf("CUDA error: out of memory");'],
        ["[0.4] ACPI Error: AE_NOT_FOUND", "[9.1] usb 1-1: device descriptor read/64, error -71"],
        ["[9.1] chrome[77]: segfault at 0 ip 00007f sp 00007f error 4 in libc.so.6"],
        [READY, "Main process exited, code=killed, status=15/TERM", "exited with code 143"],
        [f'srv  log_server_r: request: {{"prompt": "{FAULT}"}}'],
        ["srv  log_server_r: request: {", f'    "content": "{FAULT}"', "}"],
        ["Parsing chat message: Such as", FAULT, "Killed", "que  start_loop: update slots"],
    ],
)
def test_what_is_harmless_gives_nothing(lines):
    assert gist(*lines) == []


def test_an_allocation_counts_when_its_retry_fails_too():
    retry = "retrying without pipeline parallelism"
    assert gist(NO_MEMORY, retry, NO_MEMORY, EXITING)[0] == ("gpu-out-of-memory", "error", 3)


def test_ctx_other_is_blamed_only_when_nothing_else_explains_a_failure():
    assert gist(CTX_OTHER, EXITING)[0] == ("draft-model-failed", "error", 1)
    assert [cause for cause, _, _ in gist(CTX_OTHER, NO_MEMORY, EXITING)] == [
        "gpu-out-of-memory",
        "consequence",
    ]


def test_later_errors_are_consequences_until_the_program_starts_again():
    draft = "srv  load_model: failed to load draft model, 'd.gguf'"
    assert gist(NO_MEMORY, draft, EXITING, STARTED, READY, FAULT) == [
        ("gpu-out-of-memory", "error", 1),
        ("gpu-kernel-fault", "error", 6),
        ("draft-model-failed", "note", 2),
        ("consequence", "note", 3),
    ]


def test_a_new_failure_is_found_in_the_middle_of_a_crash_loop():
    loop = f"{STARTED}\n{READY}\n{FAULT}\n" * 3000
    assert gist(loop + STARTED, NO_MEMORY, EXITING, loop)[:2] == [
        ("gpu-kernel-fault", "error", 3),
        ("gpu-out-of-memory", "error", 9002),
    ]
    restarts = f"{STARTED}\n{READY}\n" * 3000
    assert gist(restarts + "Segmentation fault", restarts) == [("unknown", "error", 6001)]


def test_a_deeper_cause_comes_first_even_when_it_is_printed_later():
    late = "mmq.cuh:9: ERROR: CUDA kernel mul has no device code compatible with CUDA arch 1200."
    assert gist("CUDA error: unspecified launch failure", late)[0][::2] == ("no-kernel-image", 2)


def test_what_the_server_survived_is_not_why_it_stopped():
    too_long = "error: the request exceeds the available context size"
    no_card = "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected"
    assert gist(READY, too_long, FAULT)[0][0] == "gpu-kernel-fault"
    assert gist(no_card, READY, FILLER * 50, "Segmentation fault")[0][0] == "unknown"
    refusal = 'error while handling argument "--device": invalid device: CUDA0'
    assert gist(no_card, refusal)[0][0] == "no-gpu-visible"


MARKED = "0.02.100.200 E srv  new_feature: something that no catalogue knows"


def test_what_llama_cpp_marks_as_an_error_is_never_a_clean_bill():
    assert gist(MARKED) == [("unknown", "error", 1)]
    assert gist("E srv  new_feature: without a time") == [("unknown", "error", 1)]
    assert gist(READY, MARKED) == [("unknown", "error", 2)]
    assert gist(MARKED, READY) == [("unknown", "warning", 1)]
    as_json = '{"type":"log","time":1,"level":"error","msg":"something new"}'
    assert gist(as_json, READY) == [("unknown", "warning", 1)]
    assert gist(f"0.02.100.200 E {NO_MEMORY}", "retrying without pipeline parallelism", READY) == []


@pytest.mark.parametrize("cause", ["request-failed", "chat-template-refused", "context-exceeded"])
def test_a_failed_request_counts_but_does_not_explain_a_crash_after_it(cause):
    refusal, reported = causes()[cause].sample, causes()[cause].reported_as
    assert gist(READY, refusal, "all slots are idle")[0] == (reported, "error", 2)
    assert gist(READY, refusal, "Segmentation fault")[:2] == [
        ("unknown", "error", 3),
        (reported, "error", 2),
    ]


def test_a_kill_means_what_its_surroundings_say():
    assert gist(STARTED, "Killed")[0][0] == "host-out-of-memory"
    assert gist("[9/90] Building CUDA object mmq.cu.o", "Killed")[0][0] == "build-out-of-memory"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("CUDA error 1 at ggml-cuda.cu:1920: invalid argument", "gpu-kernel-fault"),
        ("CUDA error 2 at ggml-cuda.cu:359: out of memory", "gpu-out-of-memory"),
        ("CUDA error: device kernel image is invalid", "driver-too-old"),
        ("CUDA error: initialization error", "no-gpu-visible"),
        ("CUDA error: a PTX JIT compilation failed", "ptx-too-new"),
        ("CUDA error: the library was not initialized", "gpu-out-of-memory"),
        ("CUDA error: uncorrectable ECC error encountered", "gpu-lost"),
        ("invalid value for main_gpu: 0 (available devices: 0)", "no-gpu-visible"),
    ],
)
def test_a_failed_cuda_call_is_named_by_its_reason(text, cause):
    found = gist(text, "ggml-cuda.cu:97: CUDA error")
    assert [(name, line) for name, severity, line in found if severity == "error"] == [(cause, 1)]


def test_a_cards_illegal_instruction_is_not_the_cpus():
    xid = "NVRM: Xid (PCI:0000:01:00): 13, Graphics SM Warp Exception: Illegal Instruction Encoding"
    assert [cause for cause, _, _ in gist(xid)] == ["gpu-kernel-fault"]


def test_an_unknown_failure_shows_its_first_error_and_no_guess():
    (only,) = explain_text(
        "fatal: not a git repository\n"
        "FAILED: [code=1] ggml.c.o\n"
        "ggml.c:3:1: error: expected ';' before 'int'\n"
        "ggml.c:9:1: error: unknown type name\n"
        "ninja: build stopped: subcommand failed.\n"
    )
    assert (only.cause, only.line) == ("unknown", 3)
    assert only.evidence == "ggml.c:3:1: error: expected ';' before 'int'"


def test_a_message_is_found_wherever_cmake_wraps_it():
    message = "error: #error -- unsupported GNU version! gcc versions later than 13 are"
    words = message.split()
    for cut in range(1, len(words)):
        wrapped = f"#9 1.2   {' '.join(words[:cut])}", f"#9 1.2   {' '.join(words[cut:])}"
        assert gist(*wrapped)[0][0] == "host-compiler-too-new"


@pytest.mark.parametrize(
    ("known", "cause"),
    [
        ({"status": -signal.SIGILL}, "cpu-illegal-instruction"),
        ({"status": -signal.SIGKILL}, "host-out-of-memory"),
        ({"status": -signal.SIGABRT, "xids": [45, 79]}, "gpu-lost"),
        ({"status": 1}, "unknown"),
    ],
)
def test_the_exit_status_and_xids_count_but_have_no_line(known, cause):
    assert gist(READY, **known)[0] == (cause, "error", None)


def test_being_asked_to_stop_is_no_failure():
    assert gist(READY, status=-signal.SIGINT, xids=[45]) == []


def test_the_subject_and_the_crashing_function_are_kept():
    assert explain_text("error: invalid argument: --no-mmap")[0].subject == "--no-mmap"
    assert "can_use_pdl" in explain_text(causes()["ptx-too-new"].sample)[0].evidence


@pytest.mark.parametrize("shift", [-70, -30, -1, 0, 30])
def test_a_message_is_found_across_the_end_of_a_block(shift):
    padding = FILLER * (reader.BLOCK // len(FILLER) - 2)
    padding += "x" * (reader.BLOCK - len(padding) + shift - 1) + "\n"
    first = explain_text(padding + causes()["toolkit-incomplete"].sample + "\n" + FILLER * 20000)[0]
    assert (first.cause, first.line) == ("toolkit-incomplete", padding.count("\n") + 2)


def test_an_enormous_line_needs_little_memory_and_keeps_its_number(tmp_path):
    log = tmp_path / "long.log"
    log.write_text(f"one\n{'. ' * 10_000_000}{FAULT}{' .' * 1_000_000}\nthree\n")
    tracemalloc.start()
    first = explain_file(log)[0]
    start, lines = excerpt(log, 2, before=1, after=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first.cause, first.line) == ("gpu-kernel-fault", 2)
    assert FAULT in first.evidence
    assert len(first.evidence) < 1000
    assert (start, lines[0], lines[2]) == (1, "one", "three")
    assert peak < 16 << 20


def test_a_prompt_longer_than_a_block_is_still_a_prompt():
    assert gist(f'srv  log: request: {{"prompt": "{"word " * 500_000}{FAULT}"}}', READY) == []


def test_an_excerpt_is_numbered_like_the_log(tmp_path):
    log = tmp_path / "numbers.log"
    log.write_text("".join(f"{number}\n" for number in range(1, 400_001)), encoding="utf-16")
    assert excerpt(log, 300_000, before=1, after=1) == (299_999, ["299999", "300000", "300001"])
    assert excerpt(log, 1, before=5, after=1) == (1, ["1", "2"])
    assert excerpt(log, None, before=1, after=0) == (399_999, ["399999", "400000"])


@pytest.mark.parametrize(
    "content",
    [b"GGUF\x03\0\0\0", b"\x7fELF\x02", gzip.compress(FILLER.encode() * 999, mtime=0)[:-30]],
)
def test_what_is_not_a_whole_log_is_refused(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(BadInput):
        explain_file(tmp_path / "file")


def test_a_log_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(reader.LARGEST_LOG + 1)
    with pytest.raises(BadInput, match="GiB"):
        explain_file(tmp_path / "huge")


SAMPLES = [cause.sample for cause in causes().values()]


@given(st.lists(st.sampled_from([*SAMPLES, READY, "\n", "\r", "\x1b["]) | st.text(), max_size=8))
def test_any_text_gives_findings_that_point_into_it(parts):
    text = "start\n\n" + "".join(parts)
    for finding in explain_text(text):
        assert 1 <= finding.line <= text.count("\n") + 1
        assert "\x1b" not in finding.evidence + finding.message
    assert errors_in(explain_text(text, status=1))


def test_the_command_reads_a_file_or_a_pipe(kiln, tmp_path):
    (tmp_path / "server.log").write_text(f"{STARTED}\n{NO_MEMORY} [/]\n{EXITING}\n")
    shown = kiln("explain", tmp_path / "server.log").stdout
    assert "Device 1 ran out of memory" in shown
    assert f"line 2: {NO_MEMORY} [/]" in shown
    piped = json.loads(kiln("explain", "-", "--json", input=FAULT).stdout)["findings"][0]
    assert (piped["cause"], piped["severity"], piped["line"]) == ("gpu-kernel-fault", "error", 1)
    assert "There is no log" in kiln("explain", tmp_path / "absent", status=2).stderr


@pytest.mark.parametrize(
    "content",
    [b"", b" \r\n\n", "".encode("utf-8-sig"), "\n".encode("utf-16"), gzip.compress(b"", mtime=0)],
)
def test_an_empty_log_gets_no_clean_bill(content, kiln, tmp_path):
    (tmp_path / "empty.log").write_bytes(content)
    shown = kiln("explain", tmp_path / "empty.log").stdout
    assert "2>&1" in shown
    assert "✓" not in shown


def test_only_a_log_with_nothing_to_report_gets_a_tick(kiln):
    assert "✓ No failure" in kiln("explain", "-", input=READY).stdout
    assert "✓" not in kiln("explain", "-", input=f"{MARKED}\n{READY}").stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#3  0x00007f01 in ggml_abort () from libggml-base.so", "assertion-failed"),
        (
            "#3  0x7f in ggml_abort ()\n#4  0x7f in ggml_backend_rpc_synchronize ()",
            "rpc-worker-failed",
        ),
        ("  Could not find GIT_EXE using the following names: git", "dependency-missing"),
        ("     Active: failed (Result: exit-code) since Tue", "unknown"),
        ("mold: error: undefined symbol: frobnicate", "unknown"),
        (
            "/a/compiler_compat/ld: a.so: undefined reference to `cudaFree@libcudart.so.12'",
            "conda-toolchain",
        ),
        ("allocating 900.00 MiB on device 0: cudaMalloc failed: ou", "gpu-out-of-memory"),
        ("/src/ggml-cuda/fattn.cu:412: fatal error", "assertion-failed"),
    ],
)
def test_a_fragment_of_a_failure_is_a_failure(text, cause):
    assert gist(text)[0][:2] == (cause, "error")
