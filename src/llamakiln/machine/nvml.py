"""Calling NVML, where any query may fail on its own."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import pynvml

_WSL_LIBRARY = "/usr/lib/wsl/lib/libnvidia-ml.so.1"


@contextlib.contextmanager
def nvml_session() -> Iterator[None]:
    """NVML, started. Raises pynvml.NVMLError where there is no working driver."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(_WSL_LIBRARY)  # not every distribution puts it on the loader's path
    call("nvmlInit")
    try:
        yield
    finally:
        ask("nvmlShutdown")


def call(function: str, *arguments: Any) -> Any:
    """By name, because the binding drops old functions and gains new ones, as drivers do."""
    if not hasattr(pynvml, function):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    return getattr(pynvml, function)(*arguments)


def ask(function: str, *arguments: Any) -> Any | None:
    """The answer, or None where this card, driver or binding has none."""
    try:
        return call(function, *arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def ask_first(functions: tuple[str, ...], *arguments: Any) -> Any | None:
    """The first answer from the forms of one query, which are given newest first."""
    answers = (ask(function, *arguments) for function in functions)
    return next((answer for answer in answers if answer is not None), None)


def ask_memory(card: Any) -> Any | None:
    """Only the second form leaves the driver's reserve out of `used`. Both do out of `free`."""
    second_form = ask("nvmlDeviceGetMemoryInfo", card, pynvml.nvmlMemory_v2)
    return second_form or ask("nvmlDeviceGetMemoryInfo", card)
