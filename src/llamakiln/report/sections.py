"""A report's sections, as Markdown. Whatever text they hold stays text."""

import contextlib
import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from llamakiln import __version__
from llamakiln.builder.cmake import commands_by_hand
from llamakiln.builder.logs import failed_logs
from llamakiln.diagnose.patterns import without_prompts
from llamakiln.diagnose.reader import excerpt
from llamakiln.experiments.compare import stored_cells
from llamakiln.findings import Finding, KilnError, errors_in
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import shell_line
from llamakiln.machine.xids import describe_xids, recent_xids
from llamakiln.models.model import read_model
from llamakiln.profiles.secrets import api_keys_of, secret_variables_of
from llamakiln.report.privacy import Scrubber, without_private_values
from llamakiln.report.subject import STAND_INS, Subject, last_bisection, refused_upgrade
from llamakiln.store.model_support import fork_of
from llamakiln.store.verdicts import judge_build
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.text import counted, plain, size
from llamakiln.views import experiments
from llamakiln.views.builds import recipe_facts
from llamakiln.views.experiments import Page, Table
from llamakiln.views.machine import GPU_HEADERS, driver_line, gpu_row, system_line

Scrub = Callable[[str], str]

# Also what GitHub would turn into a mention, a link to an issue, or a formula.
_SPECIAL = re.compile(r"[\\`*\[\]<>|~$&]|(?<!\w)_|_(?!\w)")
_REFERENCE = re.compile(r"([@#])(?=\w)")

_NEWEST_CELLS = 40

_LINES_BEFORE, _LINES_AFTER = 25, 25
_OPENING_OF_A_BUILD_LOG = 2000
_VERSION_SECONDS, _LONGEST_VERSION = 30, 4000
_ABOUT_THE_RUN = ("server-ended", "crash-loop", "last-good-build")


def _inline(text: str, scrub: Scrub) -> str:
    escaped = _SPECIAL.sub(r"\\\g<0>", " ".join(scrub(plain(text)).split()))
    return _REFERENCE.sub("\\1\N{WORD JOINER}", escaped)


@dataclass(frozen=True)
class Paragraph:
    text: str

    def markdown(self, scrub: Scrub) -> str:
        return re.sub(r"^[#+=-]", r"\\\g<0>", _inline(self.text, scrub))


@dataclass(frozen=True)
class Code:
    text: str
    language: str = "text"

    def markdown(self, scrub: Scrub) -> str:
        text = scrub(plain(self.text)).strip("\n")
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
        return f"{fence}{self.language}\n{text}\n{fence}"


@dataclass(frozen=True)
class MarkdownTable:
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]

    def markdown(self, scrub: Scrub) -> str:
        cells = [[_inline(str(cell), scrub) for cell in row] for row in (self.headers, *self.rows)]
        cells.insert(1, ["---"] * len(self.headers))
        return "\n".join(f"| {' | '.join(row)} |" for row in cells)


@dataclass(frozen=True)
class Facts:
    """Named values as a list. Empty ones are left out."""

    values: dict[str, str]

    def markdown(self, scrub: Scrub) -> str:
        named = ((name, value) for name, value in self.values.items() if value)
        return "\n".join(f"- **{name}:** {_inline(value, scrub)}" for name, value in named)


Part = Paragraph | Code | MarkdownTable | Facts


def section(title: str, parts: Iterable[Part], scrub: Scrub) -> str:
    """Nothing at all when there are no parts."""
    body = list(filter(None, (part.markdown(scrub) for part in parts)))
    return "\n\n".join([f"### {title}", *body]) if body else ""


def _parts(page: Page) -> Iterator[Part]:
    for part in page:
        if isinstance(part, Table):
            yield MarkdownTable(part.headers, part.rows)
        else:
            # A finding's evidence may be an answer to the user's own prompt.
            yield Paragraph(part.message if isinstance(part, Finding) else part[1])


def upgrade_section(profile: str | None) -> Iterator[Part]:
    if upgrade := refused_upgrade(profile):
        yield Paragraph(f"Tried on {upgrade.when:%F}. {experiments.news_summary(upgrade.news)}")
        yield from _parts(experiments.upgrade_page(upgrade))


def bisect_section(profile: str | None) -> Iterator[Part]:
    if found := last_bisection(profile):
        driver = f", on driver {found.driver}" if found.driver else ""
        yield Paragraph(f"Bisected on {found.when:%F}{driver}.")
        yield from _parts(experiments.bisect_page(found))


def comparison_section(profile: str | None) -> Iterator[Part]:
    if cells := stored_cells([profile] if profile else ())[-_NEWEST_CELLS:]:
        yield from _parts([experiments.matrix_table(cells)])
        yield Paragraph("A rate is the mean of separate launches, ± their standard deviation.")


def _what_happened(subject: Subject) -> Iterator[Part]:
    errors = errors_in(subject.findings)
    if not errors:
        yield Paragraph(
            "No failure was recorded. Describe here what you expected, and what you saw."
        )
        return
    yield Paragraph(f"{errors[0].message} ({errors[0].cause})")
    if errors[0].evidence:
        yield Code(without_prompts(errors[0].evidence.encode(errors="replace")).decode())
    for finding in subject.findings:
        if finding.cause in _ABOUT_THE_RUN or finding in errors[1:]:
            yield Paragraph(finding.message)


def _machine(subject: Subject) -> Iterator[Part]:
    machine = subject.machine
    toolkits = (f"{one.version}{' (on PATH)' if one.on_path else ''}" for one in machine.toolkits)
    yield Facts(
        {
            "System": system_line(machine),
            "Driver": driver_line(machine).removeprefix("Driver "),
            "Cards": "" if machine.gpus else "none found",
            "Toolkits installed": ", ".join(toolkits) or "none",
            "Compilers installed": ", ".join(one.label for one in machine.compilers),
            "Xids": _xids(subject),
        }
    )
    if machine.gpus:
        verdicts = judge_build(subject.build, machine) if subject.build else ()
        runs = {one.uuid: one.headline for one in verdicts}
        rows = [(*gpu_row(gpu)[:-1], runs.get(gpu.uuid, "")) for gpu in machine.gpus]
        yield MarkdownTable((*GPU_HEADERS[:-1], "This build"), rows)


def _xids(subject: Subject) -> str:
    if subject.server and (runs := subject.server.crashes or (subject.server.run,))[0].ended:
        seen = [xid for one in runs for xid in one.xids or ()]
        return describe_xids(seen or runs[0].xids)
    recent = None if subject.machine.from_file else recent_xids()
    return describe_xids(recent) + (" (since the machine started)" if recent else "")


def _build(subject: Subject) -> Iterator[Part]:
    if subject.log and subject.log in failed_logs():
        lines = excerpt(subject.log, 1, 0, _OPENING_OF_A_BUILD_LOG, longest=20_000)[1]
        first_command = next((n for n, line in enumerate(lines) if line.startswith("$ ")), 0)
        steps = [*lines[:first_command][:_LINES_BEFORE], *(x for x in lines if x.startswith("$ "))]
        yield Code("\n".join(steps))
        return
    if not subject.build:
        return
    manifest = subject.build.manifest
    fork = {"Fork": named.name} if (named := fork_of(subject.build)) else {}
    yield Facts(fork | {"Revision": "unknown", "Patches": "none"} | recipe_facts(manifest))
    env = subject.build.environment()
    version = run([subject.build.server, options.VERSION.flag], timeout=_VERSION_SECONDS, env=env)
    yield Code(f"$ llama-server {options.VERSION.flag}\n{version.output[-_LONGEST_VERSION:]}")
    if manifest.origin == "built" and manifest.recipe:
        yield Code(commands_by_hand(manifest.recipe, manifest.cmake_args), "sh")
    elif manifest.cmake_values:
        yield Paragraph("It was built by hand. Its CMake cache holds:")
        yield Code("\n".join(f"{name}={value}" for name, value in manifest.cmake_values.items()))
    else:
        yield Paragraph("It was built elsewhere, and its CMake command is not known.")


def _model(subject: Subject) -> Iterator[Part]:
    if not subject.profile:
        return
    settings = subject.profile.settings
    files = {"Model": options.MODEL, "Projector": options.PROJECTOR, "Draft": options.DRAFT_MODEL}
    facts = {"Repository": settings[options.REPOSITORY] or ""}
    for role, option in files.items():
        if path := settings.file(option):
            facts[role] = f"{path.name} (unreadable)"
            with contextlib.suppress(KilnError):
                model = read_model(path)
                details = f"{model.architecture}, {model.quantisation}, {size(model.size_bytes)}"
                facts[role] = f"{path.name} ({details})"
    yield Facts(facts)


def _command(subject: Subject) -> Iterator[Part]:
    if launch := subject.launch:
        yield Code(
            shell_line(launch.program, without_private_values(launch.argv), launch.env), "sh"
        )
    elif profile := subject.profile:
        argv = without_private_values(profile.settings.argv)
        yield Code(shell_line("llama-server", argv, profile.settings.env), "sh")


def _request(subject: Subject) -> Iterator[Part]:
    if not subject.profile:
        return
    trial, crashes = subject.trial, subject.server.crashes if subject.server else ()
    reproduced = trial if trial and trial.is_bad else None
    if not (reproduced.loaded if reproduced else not crashes or crashes[0].ready):
        yield Paragraph("None is needed: the server fails before it is ready.")
        return
    requests = STAND_INS
    if reproduced:
        requests = requests[: len(reproduced.answers) + 1]
        yield Paragraph(
            f"Sent to a freshly started server, {counted(len(requests), 'request')} "
            f"reproduced it just now ({reproduced.verdict})."
        )
    elif trial:
        yield Paragraph("These requests did not reproduce it. The original prompts are private.")
    else:
        yield Paragraph(
            "These stand in for the original requests, which are private. They have not been "
            "shown to reproduce it."
        )
    local = f"http://127.0.0.1:{subject.profile.settings.port}"
    url = subject.launch.url if subject.launch else local
    curl = f"curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d"
    bodies = map(json.dumps, requests)
    yield Code("\n".join(f"{curl} {shlex.quote(body)}" for body in bodies), "sh")


def _log(subject: Subject) -> Iterator[Part]:
    if not (subject.log and subject.log.is_file()):
        return
    line = next((finding.line for finding in errors_in(subject.findings)), None)
    first, lines = excerpt(subject.log, line, _LINES_BEFORE, _LINES_AFTER, prompts=False)
    if lines:
        where = f"; the first error is on line {line}" if line else ", at its end"
        yield Paragraph(f"Lines {first} to {first + len(lines) - 1}{where}.")
        yield Code("\n".join(lines))


SECTIONS: dict[str, Callable[[Subject], Iterable[Part]]] = {
    "What happened": _what_happened,
    "Machine": _machine,
    "Build": _build,
    "Model": _model,
    "Server command": _command,
    "Request": _request,
    "Log": _log,
    "Upgrade": lambda subject: upgrade_section(subject.name),
    "Bisect": lambda subject: bisect_section(subject.name),
    "Comparison": lambda subject: comparison_section(subject.name),
}


def write_report(subject: Subject) -> str:
    scrub = _scrubber(subject)
    sections = (section(title, parts(subject), scrub) for title, parts in SECTIONS.items())
    closing = (
        f"<sub>Written by llamakiln {__version__}, which removed home paths, host names, "
        "keys and prompts.</sub>"
    )
    return "\n\n".join([*filter(None, sections), closing]) + "\n"


def _scrubber(subject: Subject) -> Scrubber:
    secrets, hosts = [], [subject.machine.name]
    if profile := subject.profile:
        hosts += profile.settings.host.split(",")
        hosts += [worker.rpartition(":")[0] for worker in profile.settings.workers]
        with contextlib.suppress(KilnError):
            secrets += api_keys_of(profile)
        with contextlib.suppress(KilnError):
            secrets += secret_variables_of(profile).values()
    return Scrubber(secrets, hosts, [gpu.uuid for gpu in subject.machine.gpus])
