"""Patterns over a log, and the parts of one that only look like failures."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import re2

# CMake wraps a message anywhere and indents the rest, behind whatever prefix a wrapper adds.
_SPACE_OR_WRAP = r"(?:[\x20\t]+|[\x20\t]*\n(?:.*\x20\x20)?)"
_MEMORY = 24 << 20
_BLANKS = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))


def _options(pattern: str = "") -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # any byte is a character
    options.never_capture = "(?P<" not in pattern  # far quicker
    options.max_mem = _MEMORY
    options.log_errors = False
    return options


def _spelled_out(pattern: str, *, loose: bool) -> bytes:
    """A loose pattern ignores case, which wrappers change, and its spaces match line wraps."""
    if not loose:
        return f"(?m){pattern}".encode()
    return f"(?im){pattern.replace(' ', _SPACE_OR_WRAP)}".encode()


@functools.cache
def compiled(pattern: str, *, loose: bool = False) -> Any:
    return re2.compile(_spelled_out(pattern, loose=loose), _options(pattern))


def any_of(*patterns: str) -> str:
    return "|".join(f"(?:{pattern})" for pattern in patterns)


class PatternSet:
    """Says which of many patterns occur in a text, though not where."""

    def __init__(self, patterns: Iterable[tuple[str, bool]]) -> None:
        self._set = re2.Set.SearchSet(_options())
        for pattern, loose in patterns:
            self._set.Add(_spelled_out(pattern, loose=loose))
        self._set.Compile()

    def occurring(self, text: bytes) -> list[int]:
        return sorted(self._set.Match(text) or ())


_RESPONSE = r"\b(response|to_send|streamed chunk):\s+(data: )?"
# Prompts and answers, which verbose servers repeat and which may talk about any error.
_ECHO_TO_LINE_END = any_of(
    r'"(content|prompt|text|input|reasoning_content|arguments|generated_text|query)"\s?:',
    r"\b(request|launching slot ):\s+(data: )?[{\[]",
    rf'{_RESPONSE}(\[|\{{(\s|$|"[^e]|"e[^r]))',  # any but an error
    r"\b(Parsed message|Parsed partial JSON|Cleaned up JSON|Partial parse|Generation prompt)\b",
    r"\b(prompt token|cache token|next token:) +\d+",
    r'\bprompt(=| = )["\[]',
    r"\| (old|new): \.\.\. ",
    r' params=\{"',
    r" at pos \d+: |last read: '",
)
_ECHO_OF_MANY_LINES = any_of(
    r"Parsing (PEG )?input with format ",
    r"Parsing chat message: ",
    r"\b(chat_template|example_format): ",
    r"\bunparsed [\w -]+ output: |output triggering error:",
    r"\b(Prompt|Grammar( \(\w*\))?|Converted grammar|JSON schema): ",
    r"(?m:^(cache |prompt)): ",
    r"\[LM STUDIO SERVER\] (Accumulated|Generated prediction)",
)
_NEXT_LOG_LINE = any_of(
    r"\b(srv|slot|que|res|cmn|spc) +[\w()~]+: ",
    r"\d\.\d\d\.\d{3}\.\d{3} [DIWE] ",
    r'"level":|\blevel=[A-Z]',
    r"\bmain: ",
    r"\] [^|\n]* \| tid=",
    r"Pars(ed message|ing (PEG )?input|ing chat message)",
    r"terminate called after",
)
_HARMLESS = any_of(
    r"fatal: (not a git repository|detected dubious ownership|No names found)",
    r"warning: (failed to (mlock|munlock|VirtualLock)|(posix_)?madvise|munmap failed)",
    r"failed to (allocate|register) [\d.]+ Mi?B of pinned memory",
    r"failed to fit params|Free memory \d+ MiB on device \d+ is less the",
    r"failed to find (free space in the KV cache|a memory slot|ggml_backend_(init|score))",
    r"failed to (set (process|thread) priority|set affinity|truncate tokens)",
    r"- kv +\d+: ",  # the model's own metadata
    r"ccache: error|Warning: ccache not found",
    r"ERROR: pip's dependency resolver",
    r"(inotify|Failed to (add|allocate|create)).*watch",
    r"ptrace: (Operation not permitted|Inappropriate ioctl)",
    r"failed to load \S*ggml-(hip|vulkan|sycl|opencl|blas|rpc|musa|cann|cpu-)",  # optional backends
    r"NCCL INFO |ERROR: ld\.so: object |wrong ELF class: ELFCLASS32",
    r"error: failed to get manifest at |measure process for model name=\S+ exited",
    r"Xid( \([^)\n]*\))?:? (63|92)\b",  # memory errors that the card corrected
    r"Connection handling canceled",  # the router's words for a client that hung up
    r"failed to (allocate graph, reserving|load prompt from cache)",
    r"Failed to (generate|infer a) tool call example|Error executing caps",  # probes of a template
    r"possible training context overflow",
    r"if you're running out of VRAM",  # said on any failure
    r"HEAD invalid http status|truncating input|Warning! Request max_context_length",
    r"insufficient VRAM to load any|model requires more .*evicting a model",
    r"(^|[^d \n])  +\d+ \| ",  # a compiler quoting the source, but not a slot's "id  0 | "
)
# llama.cpp marks some of those as errors, so the mark goes with them.
_MARK = r"(?:(\d |^|\] )E .{0,80}?)?"


def without_noise(text: bytes, *, complete: bool) -> bytes:
    """The text with its noise turned to spaces, so that every position stays as it was."""
    quiet = bytearray(text)
    single = _single_lines(text, any_of(_ECHO_TO_LINE_END, f"{_MARK}(?:{_HARMLESS})"))
    for start, end in itertools.chain(single, _long_echoes(text, complete=complete)):
        quiet[start:end] = text[start:end].translate(_BLANKS)
    return bytes(quiet)


def without_prompts(data: bytes) -> bytes:
    """The text with every echoed prompt and answer cut out. Its lines keep their numbers."""
    kept, position = [], 0
    echoes = any_of(_ECHO_TO_LINE_END, rf"{_RESPONSE}\{{")  # an error may quote the request
    spans = [*_single_lines(data, echoes), *_long_echoes(data, complete=False)]
    for start, end in sorted(spans):
        if start >= position:
            kept += [data[position:start], b"[removed]"]
        kept.append(b"\n" * data.count(b"\n", max(start, position), end))
        position = max(position, end)
    return b"".join([*kept, data[position:]])


def _single_lines(text: bytes, opening: str) -> Iterator[tuple[int, int]]:
    return (found.span() for found in compiled(f"(?:{opening}).*").finditer(text))


def _long_echoes(text: bytes, *, complete: bool) -> Iterator[tuple[int, int]]:
    """Each runs up to the server's next line of its own."""
    opening, own_line = compiled(f"(?:{_ECHO_OF_MANY_LINES}).*"), compiled(_NEXT_LOG_LINE)
    position, more_own_lines = 0, True
    while found := opening.search(text, position):
        start, position = found.span()
        if more_own_lines and (following := own_line.search(text, position)):
            position = max(position, text.rfind(b"\n", position, following.start()))
        elif complete:
            more_own_lines = False  # what follows is the crash, not more of the echo
        else:
            position = len(text)
        yield start, position
