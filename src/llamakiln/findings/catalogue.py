"""Every known cause of a failure. The entries are data, in causes/STAGE.toml."""

import functools
import tomllib
from pathlib import Path
from typing import Literal, cast, get_args

from pydantic import ConfigDict

from llamakiln.findings.finding import Finding
from llamakiln.findings.fix import Fix
from llamakiln.findings.ids import CauseId
from llamakiln.values import Value

Stage = Literal["toolchain", "build", "host", "device", "model", "serving"]


class Cause(Value):
    """One entry. Its patterns are RE2 expressions that ignore case; a space also matches a wrap."""

    model_config = ConfigDict(extra="forbid")

    id: str
    kind_of: str = ""
    """The wider cause that findings name, when this entry only words one case of it better."""
    stage: Stage
    message: str
    named: str = ""
    """The message when a pattern captures (?P<name>…), with {name} in its place."""
    unsure: str = ""
    """The message when only a symptom or a warning points here."""
    why: str
    fix: Fix
    """A sentence, or a table with its `text` and the `action` that llamakiln can take."""
    sample: str = ""
    """A few lines of a log that show it. Absent where no log can."""

    signs: tuple[str, ...] = ()
    """Lines that prove it."""
    unless_retried: tuple[str, ...] = ()
    """Lines that prove it, unless the program recovers afterwards."""
    symptoms: tuple[str, ...] = ()
    """Lines that point to it when the program does not recover and nothing else is proved."""
    if_fatal: tuple[str, ...] = ()
    """Lines that are harmless, unless the program then fails with no better explanation."""
    if_aborted: tuple[str, ...] = ()
    """Lines that are harmless, unless one of the program's own checks then fails."""
    warnings: tuple[str, ...] = ()
    """Lines that are worth a warning even when all else goes well."""

    explains: tuple[str, ...] = ()
    """Causes that follow from this one, even when the log shows them first."""
    survivable: bool = False
    """The program carries on after it, so it is not why the program stopped."""
    last_resort: bool = False
    """Its lines accompany many other causes, so any of those comes first."""
    during_build: str = ""
    """The cause that the same lines mean in a build log."""
    not_in_builds: bool = False
    """Compilers and linkers write lines of the same shape."""

    @property
    def reported_as(self) -> CauseId:
        return cast(CauseId, self.kind_of or self.id)

    def wordings(self, name: str) -> tuple[str, ...]:
        return self.message, self.unsure, self.named.replace("{name}", name)


@functools.cache
def causes() -> dict[str, Cause]:
    """The catalogue by id, from the toolchain to a request."""
    found = {}
    for stage in get_args(Stage):
        path = Path(__file__).with_name("causes") / f"{stage}.toml"
        for name, entry in tomllib.loads(path.read_text(encoding="utf-8")).items():
            found[name] = Cause(id=name, stage=stage, **entry)
    return found


def cause_of(finding: Finding) -> Cause | None:
    """The entry that a finding came from, where there is one."""
    cases = (cause for cause in causes().values() if cause.kind_of == finding.cause)
    worded = (cause for cause in cases if finding.message in cause.wordings(finding.subject or ""))
    return next(worded, causes().get(finding.cause))
