"""The key that takes a fix, on whatever tab or dialog shows one."""

from collections.abc import Iterable

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widget import Widget

from llamakiln.findings import Fix
from llamakiln.tui.dialogs import Asking, Dialog
from llamakiln.tui.fixes import place_of
from llamakiln.tui.messages import StoreChanged, TakeFix
from llamakiln.tui.text import MUTED, lines, literal
from llamakiln.tui.widgets.findings import Entry, FindingsView

FIX_KEY = Binding("f", "fix", "Fix", tooltip="Take a fix that is shown with an f")


class Fixing(Asking):
    @property
    def fixes(self) -> list[Fix]:
        """Those in view."""
        views = (view for view in self.query(FindingsView) if view.is_shown_in(self))
        return list(dict.fromkeys(fix for view in views for fix in view.fixes))

    def action_fix(self) -> None:
        if len(fixes := self.fixes) > 1:
            choices = [(_in_full(fix), fix) for fix in fixes]
            self.choose("Which fix? Enter takes it", choices, self.take_fix)
        elif fixes and fixes[0].changes:
            verb = "Build" if fixes[0].action == "build" else "Apply"
            self.confirm(_in_full(fixes[0]), verb, lambda: self.take_fix(fixes[0]))
        elif fixes:
            self.take_fix(fixes[0])

    def take_fix(self, fix: Fix) -> None:
        from llamakiln.advice.fixes import EditProfile, RollBack

        def applied(done: str) -> None:
            self.tell(f"{done} Its next launch has the change.")
            self.tell_app(StoreChanged())
            self.make_way()

        if isinstance(fix, EditProfile | RollBack):
            self.work(fix.apply, applied, lambda failure: self.warn_of(failure.findings))
        elif place_of(fix):
            self.make_way()
            self.tell_app(TakeFix(fix))
        else:
            self.copy(fix.command, "Copied the command")

    def make_way(self) -> None:
        """A dialog closes, since the fix is made elsewhere."""


class FixingDialog(Dialog[None], Fixing):
    def make_way(self) -> None:
        self.dismiss()


class FindingsScreen(FixingDialog):
    """Findings to read in full, under whatever introduces them."""

    DEFAULT_CLASSES = "wide"
    BINDINGS = [FIX_KEY, Binding("c", "copy", "Copy"), Binding("q", "close", show=False)]

    def __init__(self, title: str, entries: Iterable[Entry], *above: Widget) -> None:
        super().__init__(title)
        self._view, self._above = FindingsView(entries), above

    def body(self) -> ComposeResult:
        yield VerticalScroll(*self._above, self._view, classes="reading")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "fix" or bool(self.fixes)

    def action_copy(self) -> None:
        self.copy(self._view.render().plain)


def _in_full(fix: Fix) -> Content:
    changes = (literal(f"  {change}") for change in fix.changes)
    remarks = (literal(f"  {text}", MUTED) for text in (fix.caveat, fix.command) if text)
    return lines([literal(fix.text, "bold"), *changes, *remarks])
