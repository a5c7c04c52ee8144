"""One group's members and settings, a row each. A change is saved at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from textual.app import ComposeResult
from textual.message import Message
from textual.widgets import Static

from llamakiln.launch.editing import group_edits_from
from llamakiln.launch.preview import GroupOutlook
from llamakiln.llamacpp import options
from llamakiln.profiles.groups import Group, edit_group, set_group_keys
from llamakiln.profiles.profile import Edits
from llamakiln.profiles.saved import profile_names
from llamakiln.tui.dialogs import Asking, Dialog
from llamakiln.tui.launch.api_key import choose_key
from llamakiln.tui.launch.row_list import SettingList
from llamakiln.tui.launch.rows import Row, restart_row
from llamakiln.tui.widgets.lists import Picks
from llamakiln.views import groups as describe


class MemberPicker(Dialog[tuple[str, ...]]):
    def __init__(self, title: str, ticked: Sequence[str]) -> None:
        super().__init__(title)
        self._picks = Picks(profile_names(), ticked)

    def body(self) -> ComposeResult:
        yield Static("They answer at one address. A request's model names one.", classes="hint")
        yield self._picks

    def on_tick_list_accepted(self) -> None:
        if self._picks.ticked:
            self.dismiss(tuple(self._picks.ticked))
        else:
            self.tell("Tick at least one profile.", "warning")


class GroupForm(SettingList, Asking):
    HELP = """
        A group serves several profiles at one address, through llama-server's router. Each member
        has the cards and the settings of its profile, which Enter on its row opens. Its members
        are all resident, or each is loaded by its first request and may take another's place.
        """

    class Saved(Message):
        pass

    @dataclass
    class MemberChosen(Message):
        name: str

    def __init__(self, id: str) -> None:
        super().__init__(id)
        self._group_name, self._group = "", Group(members=("none",))
        self._outlook = GroupOutlook()

    def show(self, name: str, group: Group) -> None:
        if name != self._group_name:
            self._outlook, self.highlighted = GroupOutlook(), 0 if self.rows else None
        self._group_name, self._group = name, group
        self.show_outlook(self._outlook)

    def show_outlook(self, outlook: GroupOutlook) -> None:
        self._outlook = outlook
        self.show_rows(_rows_for(self._group, outlook))

    def change(self, edits: Edits) -> None:
        self._group = self._group.changed(**edits)  # keys may outrun the file
        self._save(partial(edit_group, self._group_name, edits))

    def _save(self, write: Callable[[], object], then: Callable[[], object] | None = None) -> None:
        def written(_: object) -> None:
            self.post_message(self.Saved())
            if then:
                then()

        self.work(write, written)

    def step_row(self, place: int, by: int) -> None:
        if (row := self.rows[place]).steps:
            self.change({row.key: not getattr(self._group, row.key)})

    def reset_row(self, place: int) -> None:
        row, members = self.rows[place], self._group.members
        if row.key == "member" and len(members) > 1:
            self.change({"members": [name for name in members if name != row.value]})
        elif row.key not in ("member", "members"):
            self.change({row.key: None})

    def edit_row(self, place: int) -> None:
        match (row := self.rows[place]).key:
            case "members":
                picker = MemberPicker(f"The members of {self._group_name}", self._group.members)
                self.open(picker, lambda members: self.change({"members": members}))
            case "member":
                self.post_message(self.MemberChosen(row.value))
            case "api_key_file":
                self.choose_key()
            case "host" | "port":
                self._type(row.key)
            case _:
                self.step_row(place, 1)

    def _type(self, key: str) -> None:
        option, group = options.BY_KEY[key], self._group
        self.ask(
            option.label,
            lambda text: self.change(group_edits_from({key: text})),
            value=str(getattr(group, key) or ""),
            hint=f"{option.help}\nEmpty resets it.",
            check=lambda text: group.changed(**group_edits_from({key: text})),
            path=option.is_path,
        )

    def choose_key(self) -> None:
        def given(key: str, made: bool) -> None:
            copy = partial(self.copy, key, "Copied the new key") if made else None
            write = partial(
                self._save, partial(set_group_keys, self._group_name, key.split()), copy
            )
            if self._group.api_key_file:
                self.confirm("Replace this group's key? The old one is lost.", "Replace it", write)
            else:
                write()

        choose_key(self, self._group.router, given, partial(self._type, "api_key_file"))


def _rows_for(group: Group, outlook: GroupOutlook) -> list[Row]:
    together, members, width = outlook.together, [], max(map(len, group.members))
    for place, name in enumerate(group.members):
        estimate = together.members.get(name) if together else None
        words = describe.member_words(estimate, outlook.forecasts.get(name)) if estimate else ""
        members.append(Row("member", "", name, " " * (width - len(name)) + words, device=place))
    room = f"room for {describe.at_once(together)}" if together and group.on_demand else ""
    has_key = bool(group.api_key_file)
    return [
        Row("members", "Members", str(len(group.members)), "Enter picks them"),
        *members,
        Row("on_demand", "Loaded", describe.loading(group), room, steps=True),
        Row("port", options.PORT.label, str(group.port)),
        Row("host", options.HOST.label, group.host),
        Row("api_key_file", "API key", "set" * has_key, "" if has_key else "none of its own"),
        restart_row(group.restart),
    ]
