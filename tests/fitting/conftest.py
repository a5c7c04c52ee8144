import pytest

from devtools.workers import started_workers
from llamakiln.store.adopt import adopt


@pytest.fixture
def workers(lab):
    with started_workers(lab("server-dec")) as addresses:
        yield addresses


@pytest.fixture
def build(lab):
    """The newest generation's."""
    return adopt(lab("server-dec") / "bin/llama-server")
