"""A miniature upstream with faults in its history, and the commands that hunt them."""

import contextlib
import io
import json
from unittest import mock

import pytest

from llamakiln import paths
from llamakiln.cli.entry import main
from support import miniature

CODE, CUDA, DOCS = "common/common.h", "ggml/src/ggml-cuda/scale.cu", "docs/build.md"


def upstream(folder, *changes):
    """A commit tagged b1, and one more for each (path, fault). Returns their hashes.

    A fault stays until the next is planted. Planting one changes a CMake file.
    """
    hashes = miniature.history(folder)
    for number, (path, fault) in enumerate(changes, 2):
        before = (folder / path).read_text() if (folder / path).exists() else ""
        files, subject = {path: f"{before}// {number}\n"}, f"Change [/] {path} (#{number})"
        hashes.append(miniature.commit(folder, subject, fault=fault, files=files, tag=f"b{number}"))
    return hashes


def said(*arguments, status=0):
    """What a command prints, without the cost of starting Python."""
    printed = io.StringIO()
    with (
        contextlib.redirect_stdout(printed),
        mock.patch("signal.signal"),
        pytest.raises(SystemExit) as ended,
    ):
        main(list(map(str, arguments)))
    assert (ended.value.code or 0) == status, printed.getvalue()
    return printed.getvalue()


def answer(*arguments, status=0):
    return json.loads(said(*arguments, "--json", status=status))


def temporary_builds():
    return list(paths.data_dir().glob("temporary-builds/*/*"))


def quick_request(folder):
    """Two short requests: enough for a fault on the second."""
    path = folder / "requests.json"
    path.write_text(json.dumps([{"prompt": "A private question", "max_tokens": 4}] * 2))
    return path


def with_both_lines(folder):
    """v1.0.0, then b11800, then b11801, which knows kiln9, and last a commit with no tag."""
    miniature.history(folder)
    miniature.commit(folder, "Get ready (#2)", tag="b11700")
    miniature.git(folder, "tag", "--annotate", "--message", "Release", "v1.0.0")
    miniature.commit(folder, "A fix (#3)", tag="b11800")
    name = "src/llama-arch.cpp"
    text = (folder / name).read_text().replace('"gemma3" ', '"kiln9" ')
    miniature.commit(folder, "Add kiln9 (#4)", files={name: text}, tag="b11801")
    miniature.commit(folder, "Mend a link (#5)", files={DOCS: "A link\n"})
    return folder
