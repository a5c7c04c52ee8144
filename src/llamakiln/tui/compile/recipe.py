"""The recipe being edited, and what is known about it so far."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from llamakiln.builder.choices import Choices
from llamakiln.builder.lines import chosen_line
from llamakiln.builder.patches import PatchReport, conflicts_in
from llamakiln.builder.planner import Plan, plan
from llamakiln.builder.preparation import PreparedBuild
from llamakiln.builder.source import default_source
from llamakiln.builder.tree import Tree
from llamakiln.findings import KilnError, worst_first
from llamakiln.machine.model import Machine
from llamakiln.store.manifest import UPSTREAM, Source
from llamakiln.tui.widgets.findings import Entry

_ALIGNED_NAME = 16


def usual_ref(source: Source) -> str:
    """What is built when no ref is named."""
    if not source.is_remote:
        return "as it stands"
    return f"the newest {chosen_line()} tag" if source.location == UPSTREAM else "the newest"


def gpu_entries(proposed: Plan) -> list[Entry]:
    """Each card's verdict, in columns. Cards that are alike share a line."""
    alike = Counter((card.mark, *card.summary.rsplit("  ", 2)) for card in proposed.cards)
    rows = [
        (mark, f"{count} × {name}" if count > 1 else name, capability, verdict)
        for (mark, name, capability, verdict), count in alike.items()
    ]
    width = max((len(name) for _, name, _, _ in rows if len(name) <= _ALIGNED_NAME), default=0)
    return [
        (mark, f"{name:<{width}}  {number:>4}  {verdict}") for mark, name, number, verdict in rows
    ]


@dataclass(frozen=True)
class EditedRecipe:
    machine: Machine
    choices: Choices = field(default_factory=Choices)
    name: str | None = None
    checked: PreparedBuild | None = None
    """What fetching the source and trying the toolchain showed."""

    def changed(self, **changes: Any) -> Self:
        choices = self.choices.replace(**changes)
        same_source = (choices.source, choices.patches) == (
            self.choices.source,
            self.choices.patches,
        )
        return replace(self, choices=choices, checked=self.checked if same_source else None)

    @cached_property
    def source(self) -> Source:
        return self.choices.source or default_source()

    @property
    def patches(self) -> tuple[PatchReport, ...]:
        return self.checked.patches if self.checked else ()

    @property
    def tree(self) -> Tree:
        return self.checked.tree if self.checked else Tree()

    @cached_property
    def plan(self) -> Plan:
        failed = self.checked.failed_pairs if self.checked else {}
        try:
            proposed = plan(self.machine, self.choices, self.tree, failed)
        except KilnError as failure:
            return Plan(backend="cuda", findings=failure.findings)
        findings = worst_first((*conflicts_in(self.patches), *proposed.findings))
        return proposed.replace(findings=findings)

    def outlook(self) -> list[Entry]:
        """Will it run? Card by card, then everything else that is known."""
        proposed = self.plan
        entries = gpu_entries(proposed)
        if proposed.ok and not proposed.cards:
            entries.append(("ok", proposed.headline))
        entries += [(one.mark, one.summary) for one in self.patches if one.state != "conflicts"]
        if (
            self.checked
            and self.checked.test_compile_passed
            and self.checked.plan.recipe == proposed.recipe
        ):
            entries.append(("ok", "The test compile passed."))
        entries += proposed.findings
        if proposed.ok:
            entries.append(("note", proposed.outlook))
        return entries + [("note", f"Passed over: {reason}") for reason in proposed.passed_over]
