import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys

import pytest
from hypothesis import settings

from devtools.lab import lab_folder
from llamakiln.toolbox.preferences import save_preferences
from support import lab as lab_support
from support.cli import fail_on_a_bug
from support.hosts import hosting
from support.hub import serving_hub
from support.nvml import LIBRARY, Driver
from support.serving import end_processes_of
from support.systemd import user_manager

# Seeded, and never timed: speed belongs to scripts/bench.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A run under nohup or in the background would pass its ignored signals on to every child.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

_OUTSIDE_INFLUENCES = (
    *("LLAMA_", "GGML_", "CUDA_VISIBLE_DEVICES", "NO_COLOR", "FORCE_COLOR"),
    *(
        "CONDA_PREFIX",
        "MAMBA_ROOT_PREFIX",
        "HF_",
        "HUGGINGFACE_",
        "HUGGING_FACE_",
        "MODEL_ENDPOINT",
    ),
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"),
)

# These outlive a test run, so they are settled before HOME moves.
os.environ["LLAMAKILN_LAB"] = str(lab_folder())
os.environ["CCACHE_DIR"] = str(lab_folder() / "ccache-tests")


@pytest.fixture(scope="session", autouse=True)
def _stranger(tmp_path_factory):
    """The developer's own conda environments, models and settings stay out of sight.

    So does the hub: its address is a port that nothing listens on.
    """
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("user")))
        for name in [name for name in os.environ if name.startswith(_OUTSIDE_INFLUENCES)]:
            patch.delenv(name)
        closed.bind(("127.0.0.1", 0))
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test has a LLAMAKILN_HOME of its own, whose default source is on this machine."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("LLAMAKILN_HOME", str(folder))
    (folder / "config").mkdir()
    (folder / "config/settings.toml").write_text(f'format = 1\nsource = "{folder}/no-source"\n')
    yield folder
    end_processes_of(folder)


@pytest.fixture
def kiln():
    """Runs the real command line. `status` is the exit status it must give."""

    def run(*arguments, status=0, env=None, timeout=200, **options):
        if "input" not in options:
            options["stdin"] = subprocess.DEVNULL
        result = subprocess.run(
            [sys.executable, "-m", "llamakiln", *map(str, arguments)],
            capture_output=True,
            text=True,
            env={**os.environ, **(env or {})},
            timeout=timeout,
            **options,
        )
        assert "Traceback" not in result.stderr, result.stderr
        fail_on_a_bug(result.stderr)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def host(tmp_path_factory):
    """A loopback web server for the files and the git repositories in `host.folder`."""
    with hosting(tmp_path_factory.mktemp("host")) as server:
        yield server


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A model hub on loopback, and an empty cache at `hub.cache`: see support.hub."""
    with serving_hub(tmp_path_factory.mktemp("hub")) as server:
        server.cache = tmp_path_factory.mktemp("hf") / "hub"
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(server.cache.parent))
        token = str(server.cache.parent / "token")  # the library reads HF_HOME only once
        monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", token)
        yield server


@pytest.fixture
def channel(host):
    """The folder of an empty conda channel on `host`, which the settings name as the mirror."""
    save_preferences(conda_mirror=f"{host.url}/channel")
    return host.folder / "channel"


@pytest.fixture(scope="session")
def lab():
    """The folder of a real component from scripts/lab: lab("server-apr")."""
    return lab_support.component


@pytest.fixture
def nvml(tmp_path_factory, monkeypatch):
    """nvml("two-cards") gives this test and its children that machine's cards: see support.nvml."""
    driver = Driver(tmp_path_factory.mktemp("nvml"))
    driver.install(monkeypatch)

    def present(machine):
        driver.load(machine)
        return driver

    yield present
    driver.load("no-gpu")  # releases any thread that still hangs in a call


@pytest.fixture(autouse=True)
def _no_real_cards(request):
    """On a machine with a driver, a test that asks for no cards still sees none."""
    if _has_real_driver():
        request.getfixturevalue("nvml")


@functools.cache
def _has_real_driver():
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return False
    return True


@pytest.fixture
def systemd(tmp_path_factory, monkeypatch):
    """A real user manager, already booted: see support.systemd."""
    with user_manager(tmp_path_factory.mktemp("login"), monkeypatch) as manager:
        yield manager
