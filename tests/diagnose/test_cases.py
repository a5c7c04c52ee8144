"""Real logs with model-labelled causes, as they were saved and as other tools pass them on."""

import gzip
import json
from pathlib import Path

import pytest

from llamakiln.diagnose import explain_file
from llamakiln.findings import errors_in

LOGS = Path(__file__).parents[1] / "data" / "logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text())


def each_line(form):
    return lambda text: "".join(form(line) + "\n" for line in text.splitlines()).encode()


def docker_json(line):
    return json.dumps(
        {"log": line + "\n", "stream": "stderr", "time": "2026-01-01T00:00:00Z"},
        separators=(",", ":"),
        ensure_ascii=False,
    ).replace("<", "\\u003c")


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252", errors="replace"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "journald": each_line(lambda line: f"Dec 25 10:00:00 host start.sh[812]: {line}"),
    "compose": each_line(lambda line: f"llama-1  | 2026-01-01T00:00:00.000Z {line}"),
    "buildkit": each_line(lambda line: f"#12 41.07 {line}"),
    "pip": each_line(lambda line: f"      {line}"),
    "docker's own file": each_line(docker_json),
    "colours": each_line(lambda line: "\x1b[1;31m" + line.replace(": ", ":\x1b[0m\x1b[K ")),
    "colours in syslog": each_line(lambda line: "#033[31m" + line.replace(": ", ":#033[0m ")),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_root_cause_comes_first(name):
    findings = explain_file(LOGS / name)
    if EXPECTED[name]:
        assert findings[0].cause in EXPECTED[name]
        assert findings[0].severity == "error"
        line = (LOGS / name).read_text().splitlines()[findings[0].line - 1]
        assert findings[0].evidence[:10].strip("…") in line
    else:
        assert not errors_in(findings)


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_changes_neither_cause_nor_line(form, tmp_path):
    def gist(path):
        return [(finding.cause, finding.line) for finding in errors_in(explain_file(path))]

    for name in EXPECTED:
        (tmp_path / name).write_bytes(FORMS[form]((LOGS / name).read_text()))
        assert gist(tmp_path / name) == gist(LOGS / name), name


# What really solved each report.
SOLVED_BY = {
    "chat-template-failed-1.log": ["another chat template", "one system message at the start"],
    "compiler-not-found-1.log": ["Install a GCC", "fetch one"],
    "conda-toolchain-1.log": ["outside the conda environment"],
    "library-missing-2.log": ["Remove the older copies", "/usr/local/lib"],
    "model-arch-unknown-2.log": ["Update llama.cpp"],
    "model-file-missing-2.log": ["rename the preset's section"],
    "split-mode-unsupported-1.log": ["--split-mode layer"],
    "split-mode-unsupported-2.log": ["--split-mode layer"],
    "toolkit-too-old-2.log": ["another revision of the source"],
    "web-ui-failed-1.log": ["without the web UI", "again online"],
}


@pytest.mark.parametrize("name", SOLVED_BY)
def test_the_fix_is_the_one_that_worked(name):
    fix = str(explain_file(LOGS / name)[0].fix)
    assert [words for words in SOLVED_BY[name] if words not in fix] == []
    assert "download" not in fix
