"""The command palette: every action of every tab, by name."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol, cast

from textual.actions import parse
from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.widget import Widget

from llamakiln.tui.background import in_thread
from llamakiln.tui.keys import active_keys, key_line, named_bindings, title_of
from llamakiln.tui.tab import KilnTab, tab_class
from llamakiln.tui.tab_bar import TABS


class _Tabs(Protocol):
    """What the palette needs of the app."""

    active: str
    tabs: dict[str, KilnTab]

    async def show_tab(self, name: str) -> KilnTab: ...

    async def action_tab(self, name: str) -> None: ...


class _Entry(NamedTuple):
    title: str
    key: str
    run: Callable[[], Awaitable[object]]


def _possible(tab: KilnTab, action: str) -> bool:
    _, name, parameters = parse(action)
    return bool(tab.check_action(name, parameters))


class Actions(Provider):
    @property
    def _tabs(self) -> _Tabs:
        return cast(_Tabs, self.app)

    async def startup(self) -> None:
        if self.screen is not self.app.screen_stack[0]:  # a dialog hides the tabs
            self._entries = list(self._of_the_screen())
            return
        extras = await in_thread(lambda: {one: tab_class(one).palette_entries() for one in TABS})
        names = sorted(TABS, key=lambda name: name != self._tabs.active)
        self._entries = [entry for name in names for entry in self._of_a_tab(name)]
        self._entries += [
            _Entry(title, "", partial(self._run_on_tab, name, action, title))
            for name in names
            for title, action in extras[name]
        ]
        self._entries += self._of_the_screen(only=self.app)

    async def discover(self) -> Hits:
        for title, key, run in self._entries:
            yield DiscoveryHit(key_line(key, title), run, title)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for title, key, run in self._entries:
            if score := matcher.match(title):
                # Words typed out in full outrank letters that are merely scattered over a title.
                whole = all(word in title.casefold() for word in query.casefold().split())
                yield Hit(score + 1000 * whole, key_line(key, title), run, title)

    def _of_the_screen(self, only: object = None) -> Iterator[_Entry]:
        for key in active_keys(self.screen):
            if only in (None, key.node) and key.binding.action != "command_palette":
                run = partial(self.app.run_action, key.binding.action, key.node)
                yield _Entry(key.title, key.shown, run)

    def _of_a_tab(self, name: str) -> Iterator[_Entry]:
        entries: dict[str, _Entry] = {}
        in_view = self._tabs.tabs.get(name) if name == self._tabs.active else None
        for binding in named_bindings(tab_class(name)):
            if binding.action != "menu" and (not in_view or _possible(in_view, binding.action)):
                title = f"{name.title()}: {title_of(binding)}"
                run = partial(self._run_on_tab, name, binding.action, title)
                entries.setdefault(title, _Entry(title, self.app.get_key_display(binding), run))
        for widget in self._panes_in_view(name):
            for binding in named_bindings(type(widget)):
                title = f"{name.title()}: {title_of(binding)}"
                run = partial(self._run_on_pane, widget, binding.action)
                entries.setdefault(title, _Entry(title, self.app.get_key_display(binding), run))
        number = str(TABS.index(name) + 1)
        yield from entries.values()
        yield _Entry(f"Go to {name.title()}", number, partial(self._tabs.action_tab, name))

    def _panes_in_view(self, name: str) -> list[Widget]:
        tab = self._tabs.tabs.get(name)
        return [widget for widget in self.screen.focus_chain if tab in widget.ancestors]

    async def _run_on_tab(self, name: str, action: str, title: str) -> None:
        tab = await self._tabs.show_tab(name)
        self.app.run_worker(self._run_once_loaded(tab, action, title))

    async def _run_once_loaded(self, tab: KilnTab, action: str, title: str) -> None:
        await tab.loaded()
        if not await self.app.run_action(action, tab):
            tab.tell(f"{title} is not possible just now.")

    async def _run_on_pane(self, widget: Widget, action: str) -> None:
        widget.focus()
        await self.app.run_action(action, widget)
