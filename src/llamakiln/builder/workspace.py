"""Where a build happens: an empty folder, its environment, and a terminal for its tools."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import pexpect
import psutil
from filelock import FileLock, Timeout
from pexpect.fdpexpect import fdspawn

from llamakiln import paths
from llamakiln.builder.toolkit_view import ToolkitView
from llamakiln.findings import BadInput, Finding, error
from llamakiln.findings.errors import MAKE_ROOM
from llamakiln.machine.fetched import find_program
from llamakiln.store.manifest import Backend, Recipe
from llamakiln.toolbox.files import remove_tree
from llamakiln.toolbox.processes import raise_if_cancelled
from llamakiln.toolbox.text import MIB, is_secret_name, listed, plain, size

# CMake and Ninja cannot quote the first five; nvcc splits at commas and runs its steps in a shell.
_UNQUOTABLE = {"cpu": ';"|\\\n', "cuda": ';"|\\\n,$`'}

# Anything through which another toolkit, compiler or set of flags could slip into a recipe.
_STEERS_A_BUILD = re.compile(
    r"NVCC_\w+|CUDA\w*|CMAKE_\w+|CC|CXX|(C|CXX|CPP|LD|NVCC|PTXAS|MAKE)_?FLAGS|NINJA_\w+"
    r"|CPATH|(C|CPLUS)_INCLUDE_PATH|LIBRARY_PATH|LD_RUN_PATH|COMPILER_PATH|GCC_EXEC_PREFIX"
    r"|INCLUDES|LIBRARIES|CICC_PATH|GIT_DIR|GIT_WORK_TREE|SOURCE_DATE_EPOCH|CLICOLOR_FORCE"
    r"|\w*(TOKEN|SECRET|PASSWORD)\w*|\w+_KEY|SSH_AUTH_SOCK"
)

_COMPILER_CACHE = "20G"  # ccache's own 5 GB would be shared with all else that the user compiles

_ROOM_FOR_A_STEP = 512 * MIB  # a failed compiler gives back what it had written

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3
_LONGEST_LINE = 1 << 16

# Taking the terminal for the session's own means that, even if we are killed outright, the kernel
# hangs the build up and no compiler is left running. Under nohup, that signal would be ignored.
_ON_ITS_TERMINAL = """
import fcntl, os, signal, sys, termios
for inherited in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(inherited, signal.SIG_DFL)
fcntl.ioctl(1, termios.TIOCSCTTY, 0)
try:
    os.execvp(sys.argv[1], sys.argv[1:])
except OSError as failure:
    sys.exit(f"{sys.argv[1]}: {failure.strerror}")
"""


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """The first free one, emptied. Builds keep to the same few paths so that ccache hits."""
    home = paths.cache_dir() / "work"
    home.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        lock = FileLock(home / f"{number}.lock", timeout=0)
        with contextlib.suppress(Timeout):
            lock.acquire()
            break
    folder = (home / str(number)).resolve()
    try:
        remove_tree(folder)
        (folder / "tmp").mkdir(parents=True)
        yield folder
    finally:
        with contextlib.suppress(OSError):
            remove_tree(folder)
        lock.release()


def unquotable(path: Path, backend: Backend) -> str:
    """Why the build tools could not be given this path. Empty if they can."""
    signs = [repr(sign) for sign in _UNQUOTABLE[backend] if sign in str(path)]
    return f"The build tools cannot handle the {listed(signs)} in {path}." if signs else ""


def check_usable(folder: Path, backend: Backend) -> None:
    if reason := unquotable(folder, backend):
        fix = "Move LLAMAKILN_HOME, or make its cache folder a link to one with a plainer path."
        raise BadInput("name-invalid", reason, fix)


def blame_full_disk(folder: Path, found: Finding) -> Finding:
    """Tools word a full disk in many ways or not at all, and the folder is about to be emptied."""
    free = shutil.disk_usage(folder).free
    if found.cause not in ("unknown", "stale-build-dir") or free >= _ROOM_FOR_A_STEP:
        return found
    message = (
        f"The build failed with only {size(free)} free on its disk, which is the likely reason."
    )
    return error("disk-full", message, MAKE_ROOM, found.evidence).replace(line=found.line)


def build_environment(
    recipe: Recipe, folder: Path, inherited: Mapping[str, str] = os.environ
) -> dict[str, str]:
    kept = (name for name in inherited if not _STEERS_A_BUILD.fullmatch(name))
    env = {name: inherited[name] for name in kept if not is_secret_name(name)}
    # The linker searches this too, and must not meet another toolkit's runtime there.
    libraries = filter(None, env.pop("LD_LIBRARY_PATH", "").split(":"))
    if harmless := [one for one in libraries if not any(Path(one).glob("libcudart.so*"))]:
        env["LD_LIBRARY_PATH"] = ":".join(harmless)
    # The system's GCC takes the first ld on PATH, and conda's cannot find the system's libraries.
    programs = sorted(env.get("PATH", os.defpath).split(":"), key=_has_conda_linker)
    if recipe.toolkit:
        programs.insert(0, str(ToolkitView(recipe.toolkit).nvcc.parent))
    if ccache := find_program("ccache"):
        programs.append(str(ccache.parent))
    env["PATH"] = ":".join(programs)
    if "CCACHE_DIR" not in env:
        env = {"CCACHE_MAXSIZE": _COMPILER_CACHE} | env
        env["CCACHE_DIR"] = str(paths.cache_dir() / "ccache")
    return env | {
        "TERM": "dumb",  # or Ninja overwrites each line with the next
        "LC_ALL": "C.UTF-8",  # failures are recognised by their English wording
        "LANGUAGE": "",
        "NINJA_STATUS": "[%f/%t] ",
        "TMPDIR": str(folder / "tmp"),  # nvcc leaves its files behind when it is interrupted
        "CCACHE_BASEDIR": str(folder),
        "GIT_CEILING_DIRECTORIES": str(folder),
    }


def _has_conda_linker(folder: str) -> bool:
    return all(os.access(Path(folder, name), os.F_OK) for name in ("ld", "../conda-meta"))


def stream(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    on_lines: Callable[[list[str]], object],
    cancel: threading.Event | None = None,
) -> int:
    """The exit status. However this ends, nothing that it started is still running."""
    ours, theirs = os.openpty()
    try:
        # pexpect's own spawn forks, which can deadlock in a program that has threads.
        child = subprocess.Popen(
            [sys.executable, "-ISc", _ON_ITS_TERMINAL, *argv],
            stdin=subprocess.DEVNULL,
            stdout=theirs,
            stderr=theirs,
            cwd=cwd,
            env=env,
            start_new_session=True,
        )
    except BaseException:
        os.close(ours)
        raise
    finally:
        os.close(theirs)
    terminal = fdspawn(ours, encoding="utf-8", codec_errors="replace", use_poll=True)
    try:
        _relay(terminal, child, on_lines, cancel)
        return child.wait()
    finally:
        _end_session(child)
        terminal.close()


def _relay(
    terminal: "fdspawn[str]",
    child: subprocess.Popen[bytes],
    on_lines: Callable[[list[str]], object],
    cancel: threading.Event | None,
) -> None:
    unfinished = ""
    while True:
        raise_if_cancelled(cancel)
        exited = child.poll() is not None
        try:
            text = unfinished + terminal.read_nonblocking(_LONGEST_LINE, _POLL_SECONDS)
        except pexpect.TIMEOUT:
            if exited:
                break
            continue
        except pexpect.EOF:
            break
        *lines, unfinished = re.split(r"\r*\n|\r+(?=[^\r\n])", text)
        if len(unfinished) > _LONGEST_LINE:
            lines, unfinished = [*lines, unfinished], ""
        if lines:
            on_lines([plain(line) for line in lines])
    if unfinished:
        on_lines([plain(unfinished)])


def _end_session(leader: subprocess.Popen[bytes]) -> None:
    """Interrupt first: Ninja then stops its jobs, each of which has a process group of its own."""
    if leader.poll() is None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(leader.pid, signal.SIGINT)
            leader.wait(_GRACE_SECONDS)
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader.pid:
                os.killpg(os.getpgid(pid), signal.SIGKILL)
    leader.wait()
