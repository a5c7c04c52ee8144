"""The questions that lead to a new profile or group: from a model, or from what runs now."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from textual.content import Content

from llamakiln.findings import Finding, KilnError
from llamakiln.launch.editing import PROPOSED, model_edits
from llamakiln.launch.getting import Got, ModelOrder, proposal_for
from llamakiln.launch.making import propose, save_imported, save_imported_group
from llamakiln.models.model import Model
from llamakiln.profiles.groups import Group, create_group
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import Starter, check_new_name, create_profile, free_name, starters
from llamakiln.store.builds import CURRENT, readable_build
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import listed
from llamakiln.transfer import importing
from llamakiln.transfer.importing import Imported, ImportedGroup, SeveralServers
from llamakiln.tui.dialogs import Confirm, TextEditor
from llamakiln.tui.launch.downloads import Downloads
from llamakiln.tui.launch.group_form import MemberPicker
from llamakiln.tui.launch.hub import hub_dialog
from llamakiln.tui.launch.pickers import ModelPicker, Picked
from llamakiln.tui.tab import KilnTab
from llamakiln.tui.text import MUTED, literal

Made = Callable[[str, Profile, Sequence[Finding]], object]
"""Told the name, what was saved, and what there is to say about it."""
GroupMade = Callable[[str, Sequence[Finding]], object]

_SUMMARY_WIDTH = 58


def _starter_line(starter: Starter) -> Content:
    summary = Content("\n" + " " * 14).join(literal(starter.summary, MUTED).wrap(_SUMMARY_WIDTH))
    return Content.assemble(f"{starter.name:<14}", summary)


def ask_name(
    tab: KilnTab, wanted: str, then: Callable[[str], object], hint: str = "", what: str = "profile"
) -> None:
    name = free_name(wanted.lower())
    tab.ask(f"Name the {what}", then, value=name, hint=hint, check=check_new_name)


def from_a_model(tab: KilnTab, downloads: Downloads, made: Made, on_hub: str | None = None) -> None:
    """With `on_hub` it starts there: at that repository, or with nothing at the search."""

    def pick(build: Build | None) -> None:
        if on_hub is None:
            tab.open(ModelPicker("A model for the new profile", tab.machine, build), picked)
        else:
            tab.open(hub_dialog(on_hub, tab.machine, build), picked)

    def picked(choice: Picked) -> None:
        if isinstance(choice, ModelOrder):
            downloads.start(choice, None)
        else:
            choose_starter(choice)

    def choose_starter(model: Model | str) -> None:
        summary = "Fitted to this machine, for one person."
        proposal = Starter(name="proposed", summary=summary, profile=PROPOSED, text="")
        choices = [(_starter_line(starter), starter) for starter in (proposal, *starters())]
        tab.choose("Start from", choices, partial(fit, model))

    def fit(model: Model | str, starter: Starter) -> None:
        wanted = model.rpartition("/")[2] if isinstance(model, str) else model.stem
        tab.work(
            lambda: propose(starter.profile.changed(**model_edits(model)), tab.machine),
            lambda proposal: ask_name(
                tab, wanted, partial(_save, tab, made, *proposal, starter.text)
            ),
        )

    tab.work(lambda: readable_build(CURRENT), pick)


def _save(
    tab: KilnTab, made: Made, profile: Profile, findings: list[Finding], like: str, name: str
) -> None:
    """`like` is a starter's text, whose comments the file keeps."""
    tab.work(lambda: create_profile(name, profile, like), lambda saved: made(name, saved, findings))


def offer_profile(tab: KilnTab, made: Made, got: Got) -> None:
    def offer(proposal: tuple[Profile, list[Finding]]) -> None:
        hint = f"{got.order.name} is here. This profile is fitted to the machine."
        ask_name(tab, got.model.stem, partial(_save, tab, made, *proposal, ""), hint)

    tab.work(lambda: proposal_for(got, tab.machine), offer)


def as_a_group(tab: KilnTab, first: str, made: Callable[[str], object]) -> None:
    def save(members: tuple[str, ...], name: str) -> None:
        tab.work(lambda: create_group(name, Group.of(members=members)), lambda _: made(name))

    def picked(members: tuple[str, ...]) -> None:
        ask_name(tab, "group", partial(save, members), what="group")

    tab.open(MemberPicker("The members of the new group", [first]), picked)


def by_importing(tab: KilnTab, made: Made, group_made: GroupMade) -> None:
    def save(name: str, imported: Imported | ImportedGroup) -> None:
        if isinstance(imported, ImportedGroup):
            _save_imported_group(tab, imported, name, group_made)
        else:
            _save_imported(tab, imported, name, made)

    def take(read: Callable[..., Imported | ImportedGroup], name: str = "") -> None:
        def failed(failure: KilnError) -> None:
            if isinstance(failure, SeveralServers):
                entries = [(one, one) for one in failure.entries]
                title = "Which of its servers?"
                tab.choose(title, entries, lambda one: take(partial(read, entry=one), one))
            else:
                tab.report(failure)

        tab.work(read, partial(save, name), failed)

    def paste() -> None:
        hint = "Paste a command, a script or a unit, then press ctrl+s. None of it is run."
        editor = TextEditor("Import", "", hint, _check_pasted)
        tab.open(
            editor, lambda text: take(partial(importing.import_text, text, from_container=True))
        )

    def from_file(typed: str) -> None:
        path = user_path(typed)
        take(partial(importing.import_file, path, from_container=True), path.stem)

    def from_process(servers: list[tuple[int, str]]) -> None:
        if not servers:
            tab.tell("No llama-server of yours is running.")
            return
        choices = [(f"{pid}  {line}", pid) for pid, line in servers]
        tab.choose(
            "A running server", choices, lambda pid: take(partial(importing.import_process, pid))
        )

    sources: list[tuple[str, Callable[[], object]]] = [
        ("Pasted text", paste),
        ("A script or a systemd unit", lambda: tab.ask("File", from_file, value="~/", path=True)),
        ("A running llama-server", lambda: tab.work(importing.running_servers, from_process)),
    ]
    tab.choose("Import from", sources, lambda source: source())


def _check_pasted(text: str) -> None:
    with contextlib.suppress(SeveralServers):
        importing.import_text(text, from_container=True)


def _save_imported(tab: KilnTab, imported: Imported, wanted: str, made: Made) -> None:
    def save(name: str, adopting: bool) -> None:
        write = partial(save_imported, name, imported, adopt_binary=adopting)
        tab.work(write, lambda saved: made(name, *saved))

    model = imported.profile.value("model") or imported.profile.value("hf") or "imported"
    ask_name(tab, wanted or Path(model).stem, partial(_offer_adoption, tab, imported, save))


def _save_imported_group(
    tab: KilnTab, imported: ImportedGroup, wanted: str, made: GroupMade
) -> None:
    def save(name: str, adopting: bool) -> None:
        write = partial(save_imported_group, name, imported, adopt_binary=adopting)
        tab.work(write, partial(made, name))

    first = next(iter(imported.models.values()))
    hint = f"Its models become profiles: {listed(imported.models)}."
    ask_name(tab, wanted or "group", partial(_offer_adoption, tab, first, save), hint, "group")


def _offer_adoption(
    tab: KilnTab, imported: Imported, save: Callable[[str, bool], object], name: str
) -> None:
    question = f"It ran {imported.program}. Adopt that as a build, and keep {name} on it?"
    if imported.program:
        tab.open(Confirm(question, "Adopt it"), partial(save, name))
    else:
        save(name, False)
