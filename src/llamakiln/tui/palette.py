"""The palette: every action of every tab, by name."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Protocol, cast

from textual.actions import parse
from textual.binding import Binding
from textual.content import Content
from textual.screen import Screen
from textual.widget import Widget

from llamakiln.tui.dialogs import Find
from llamakiln.tui.keys import active_keys, key_line, named_bindings, title_of
from llamakiln.tui.tab import KilnTab, tab_class
from llamakiln.tui.tab_bar import TABS

Run = Callable[[], Awaitable[object]]
_Entry = tuple[Content, Run]


class _Tabs(Protocol):
    """What the palette needs of the app."""

    active: str
    tabs: dict[str, KilnTab]

    async def show_tab(self, name: str) -> KilnTab: ...

    async def action_tab(self, name: str) -> None: ...


class Palette(Find[Run]):
    """It opens before it has read the other tabs, so that nothing typed for it reaches a tab."""

    def __init__(self, below: Screen[object]) -> None:
        super().__init__("Find an action", ())
        self._below, self._tabs = below, cast(_Tabs, self.app)
        self._keys = [key for key in active_keys(below) if key.binding.action != "palette"]
        self._is_read = self._was_submitted = False

    def on_mount(self) -> None:
        self.work(lambda: {one: [*tab_class(one).palette_entries()] for one in TABS}, self._fill)

    def submit(self) -> None:
        self._was_submitted = True
        if self._is_read:
            super().submit()

    def _fill(self, extras: Mapping[str, Iterable[tuple[str, str]]]) -> None:
        entries: list[_Entry] = []
        keys = self._keys
        if self._below is self.app.screen_stack[0]:  # a dialog hides the tabs
            names = sorted(TABS, key=lambda name: name != self._tabs.active)
            entries += (entry for name in names for entry in self._of_a_tab(name))
            entries += (
                (key_line("", title), partial(_run_on_tab, self._tabs, name, action, title))
                for name in names
                for title, action in extras[name]
            )
            keys = [key for key in keys if key.node is self.app]
        run = self.app.run_action
        entries += ((key.line, partial(run, key.binding.action, key.node)) for key in keys)
        self.offer(entries)
        self._is_read = True
        if self._was_submitted:
            self.submit()

    def _of_a_tab(self, name: str) -> Iterator[_Entry]:
        entries: dict[str, _Entry] = {}
        tab = self._tabs.tabs.get(name)

        def add(binding: Binding, run: Run) -> None:
            title = f"{name.title()}: {title_of(binding)}"
            entries.setdefault(title, (key_line(self.app.get_key_display(binding), title), run))

        for binding in named_bindings(tab_class(name)):
            _, action, parameters = parse(binding.action)
            if action != "menu" and not (
                tab and tab.display and not tab.check_action(action, parameters)
            ):
                add(
                    binding,
                    partial(_run_on_tab, self._tabs, name, binding.action, title_of(binding)),
                )
        for pane in (one for one in self._below.focus_chain if tab in one.ancestors):
            for binding in named_bindings(type(pane)):
                add(binding, partial(_run_on_pane, pane, binding.action))
        yield from entries.values()
        going = key_line(str(TABS.index(name) + 1), f"Go to {name.title()}")
        yield going, partial(self._tabs.action_tab, name)


async def _run_on_tab(tabs: _Tabs, name: str, action: str, title: str) -> None:
    tab = await tabs.show_tab(name)
    await tab.loaded()
    if not await tab.app.run_action(action, tab):
        tab.tell(f"Not possible just now: {title}.")


async def _run_on_pane(pane: Widget, action: str) -> None:
    pane.focus()
    await pane.app.run_action(action, pane)
