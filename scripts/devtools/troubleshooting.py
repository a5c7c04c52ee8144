"""The manual's troubleshooting page, made from the catalogue of causes."""

import re
import textwrap
import tomllib
from collections.abc import Iterator
from pathlib import Path

from llamakiln.cli.fixes import command_for
from llamakiln.findings import Fix
from llamakiln.findings.catalogue import Cause, causes

PAGE = Path(__file__).parents[2] / "docs" / "troubleshooting.md"
OWN_CAUSES = Path(__file__).parents[2] / "src/llamakiln/findings/causes/own.toml"

_STAGES = {
    "toolchain": "the CUDA toolkit and the host compiler",
    "build": "configuring, compiling and linking",
    "host": "starting the program on this computer",
    "device": "the driver and the cards",
    "model": "the model's files and settings",
    "serving": "requests, and llama.cpp's own checks",
}
_OPENING = """\
<!-- Written by scripts/troubleshooting from src/llamakiln/findings/causes. Edit those files. -->

# Troubleshooting

The last line of a log is rarely the cause. `explain` finds the first one, in any build, server or
kernel log:

```sh
llamakiln explain build.log
docker logs llama 2>&1 | llamakiln explain -
journalctl -k | llamakiln explain - --json
llamakiln explain --profile chat    # that profile's last failure, with fixes for this machine
llamakiln explain --profile chat --apply use-port-8081
```

It prints the root cause with its line, then any separate failures, warnings and consequences. When
it does not know, the cause is `unknown` and the evidence is the first error. It says nothing about
an allocation that was retried, `ctx_other` during memory fitting, `mlock` warnings, Xid 45, or the
prompts and answers in a verbose log. It exits with 0 whenever it could read the log.

A line that llama.cpp marks as an error always counts: as an error if nothing succeeds after it, and
otherwise as a warning. So does every request that the server logs as failed. A failed `GGML_ASSERT`
is `assertion-failed`, with the check and its place named. An error line from any other program is
only a warning while there is no sign that the program stopped.

Logs may carry prefixes from journald, Docker or a wrapper, colours, CRLF or UTF-16, and may be
packed with gzip, xz or bzip2. The limit is 8 GiB.

In the app, a failure opens on its finding, above the log at that line. Where llamakiln can make the
fix itself, `f` shows the change, for you to accept. `r` writes a report. On any tab, F2
explains a log file and F3 writes a report. At start-up the app also says which builds a new card, a
changed driver or a removed toolkit has left behind; the Builds tab marks them.

## Reporting a bug to llama.cpp

```sh
llamakiln report chat > report.md
llamakiln report chat --reproduce    # launch it again, to find requests that crash it
llamakiln report --log build.log > report.md
```

The report holds the cards, driver, toolkit, commit, patches, the exact CMake and server commands,
the model, a request, the first error, Xids, and any bisect or comparison. Home paths, the user and
host names, addresses, card UUIDs, keys and prompts are removed. Nothing is sent anywhere: read it,
then paste it yourself.

## Adding a cause

Add one entry, with its `sample`, to a file in `src/llamakiln/findings/causes/`; `catalogue.py`
beside it describes the keys. A cause that no log shows is one line in `own.toml`. Add its id to
`findings/ids.py`, where mypy checks every use, and run `scripts/troubleshooting`. The tests check
that every sample is explained as its own cause and that this page is current.

`scripts/error-sites TREE` counts the error messages of a llama.cpp tree that `explain` knows, and
`--list unknown unseen` shows the rest.
"""
# Flags, variables and commands in the catalogue's plain sentences.
_ARGUMENTS = r"""(?: (?:--?[A-Za-z][\w=/*-]*|[A-Z][A-Z_=-]+(?:\.json)?\b|\d+|"[^"]+"))*"""
_CODE = re.compile(
    r"(?<![\w-])(?:journalctl|ss(?= )|--?[A-Za-z][\w=/*-]*)"
    rf"{_ARGUMENTS}"
    r"|\b[A-Z]+_[A-Z_=*]{2,}(?!\w)|\bnvidia-\*"
)


def page() -> str:
    parts = [_OPENING.rstrip()]
    for stage, scope in _STAGES.items():
        parts.append(f"## {stage.title()}: {scope}")
        for cause in causes().values():
            if cause.stage == stage:
                parts += _entry(cause)
    parts += _own_causes()
    return "\n\n".join(parts) + "\n"


def _entry(cause: Cause) -> Iterator[str]:
    yield f"### {cause.id}"
    reported = f" Reported as `{cause.kind_of}`." if cause.kind_of else ""
    yield _paragraph(f"**{cause.message}** {_marked(cause.why)}{reported}")
    if cause.sample:
        yield f"```text\n{cause.sample}\n```"
    yield _paragraph(f"Fix: {_fix(cause.fix)}")


def _own_causes() -> Iterator[str]:
    yield "## llamakiln's own causes"
    yield "These come from llamakiln's own work, not from a log. Scripts can match on them too."
    for subject, meanings in tomllib.loads(OWN_CAUSES.read_text()).items():
        rows = (f"| `{cause}` | {meaning} |" for cause, meaning in meanings.items())
        yield "\n".join([f"| {subject.title()} | Means |", "|---|---|", *rows])


def _fix(fix: Fix) -> str:
    sentences = []
    for choice in fix.choices:
        text, command = _marked(choice.text), command_for(choice)
        sentences.append(f"{text.removesuffix('.')}: `{command}`." if command else text)
    return " ".join(sentences)


def _marked(sentence: str) -> str:
    return _CODE.sub(r"`\g<0>`", sentence)


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


if __name__ == "__main__":
    PAGE.write_text(page())
