"""The keys that work just now, for the key bar, the list of actions, help and the palette.

A binding's tooltip is its name in lists. Its description is the word or two in the key bar, where
one with `show=False` appears only if it has both and there is room. A letter's description starts
with the same verb wherever that letter is bound.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from textual.binding import Binding
from textual.content import Content
from textual.dom import DOMNode
from textual.screen import Screen
from textual.style import Style
from textual.widget import Widget

_KEY_WIDTH = 8

_GAP = 2
_ROOM_FOR_THE_PALETTE = 90
_WAYS_OUT = ("menu", "palette", "help", "app.help", "quit", "close", "hide")
"""These stand at the right, and are the last to go."""


@dataclass(frozen=True)
class Key:
    binding: Binding
    node: DOMNode
    shown: str

    @property
    def title(self) -> str:
        return title_of(self.binding)

    @property
    def line(self) -> Content:
        return key_line(self.shown, self.title)


def spare_key(key: str, action: str, word: str, title: str) -> Binding:
    """A binding for the key bar's spare room."""
    return Binding(key, action, word, show=False, tooltip=title)


def title_of(binding: Binding) -> str:
    return binding.tooltip or binding.description


def key_line(keys: str, title: str) -> Content:
    return Content.assemble((f"{keys:<{_KEY_WIDTH - 1}} ", "bold $text-accent"), title)


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("llamakiln")


def named_bindings(kind: type[DOMNode]) -> list[Binding]:
    """Those that we bind and name. Textual's own, for moving and scrolling, need no explaining."""
    declared = [one for base in kind.__mro__ if is_ours(base) for one in _declared_by(base)]
    return [binding for binding in declared if title_of(binding)]


def _declared_by(kind: type) -> Iterable[Binding]:
    return Binding.make_bindings(vars(kind).get("BINDINGS", ()))


def active_keys(screen: Screen[object]) -> list[Key]:
    """From the focused widget outwards, each action once."""
    active = screen.active_bindings
    keys: dict[tuple[DOMNode, str], Key] = {}
    for node in dict.fromkeys([*(screen.focused or screen).ancestors_with_self, screen.app]):
        for binding in named_bindings(type(node)):
            bound = active.get(binding.key)
            if bound and (bound.node, bound.binding.action) == (node, binding.action):
                key = Key(binding, node, screen.app.get_key_display(binding))
                keys.setdefault((node, binding.action), key)
    return list(keys.values())


class KeyBar(Widget):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self.auto_links = False

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.refresh())

    def render(self) -> Content:
        keys = _that_fit(active_keys(self.screen), self.size.width)
        left = _joined([key for key in keys if not _is_way_out(key)])
        right = _joined(sorted(filter(_is_way_out, keys), key=_place_at_the_right))
        return left + " " * (self.size.width - left.cell_length - right.cell_length) + right

    def action_press(self, key: str) -> None:
        self.app.simulate_key(key)


def _is_way_out(key: Key) -> bool:
    return key.binding.action in _WAYS_OUT


def _place_at_the_right(key: Key) -> int:
    return _WAYS_OUT.index(key.binding.action)


def _that_fit(keys: list[Key], width: int) -> list[Key]:
    def is_offered(key: Key) -> bool:
        if key.binding.action == "palette":
            return width >= _ROOM_FOR_THE_PALETTE
        return bool(key.binding.description and (key.binding.show or key.binding.tooltip))

    def need(key: Key) -> tuple[bool, ...]:
        return not key.binding.show, not _is_way_out(key), key.binding.action != "fix"

    kept, room = [], width + _GAP
    for key in sorted(filter(is_offered, keys), key=need):
        room -= _label(key).cell_length + _GAP
        if room < 0:
            break
        kept.append(key)
    return [key for key in keys if key in kept]


def _label(key: Key) -> Content:
    label = Content.assemble((key.shown, "bold $text-accent"), " ", key.binding.description)
    return label.stylize(Style.from_meta({"@click": f"press({key.binding.key!r})"}))


def _joined(keys: list[Key]) -> Content:
    return Content(" " * _GAP).join(map(_label, keys))
