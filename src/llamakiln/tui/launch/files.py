"""Making, copying, removing, importing and exporting profiles."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from textual.content import Content

from llamakiln.findings import KilnError
from llamakiln.launch.editing import PROPOSED, propose
from llamakiln.launch.fit import build_for
from llamakiln.models.model import Model
from llamakiln.profiles import saved as profiles
from llamakiln.profiles.profile import Profile, effective
from llamakiln.profiles.saved import Starter
from llamakiln.store.adopt import adopt, adoption_message
from llamakiln.store.builds import current_name, get_build
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import user_path
from llamakiln.transfer.exporting import Export, export_profile
from llamakiln.transfer.importing import (
    Imported,
    SeveralServers,
    import_file,
    import_process,
    import_text,
    running_servers,
)
from llamakiln.tui.dialogs import Choose, ShowText, TextEditor
from llamakiln.tui.launch.pickers import ModelPicker
from llamakiln.tui.text import MUTED, finding_text, lines, literal, with_tilde

if TYPE_CHECKING:
    from llamakiln.tui.launch.tab import LaunchTab

_EXPORTS = (
    ("A shell script", "script"),
    ("A systemd user unit", "systemd"),
    ("A llama-swap entry", "llama-swap"),
    ("A llama.cpp router preset", "preset"),
)
_SUMMARY_WIDTH = 58


def _starter_line(starter: Starter) -> Content:
    summary = Content("\n" + " " * 14).join(literal(starter.summary, MUTED).wrap(_SUMMARY_WIDTH))
    return Content.assemble(f"{starter.name:<14}", summary)


def _create(
    tab: "LaunchTab", wanted: str, profile: Profile, like: str, then: Callable[[], object]
) -> None:
    def created(name: str, saved: Profile) -> None:
        tab.saved(name, saved)
        then()

    tab.ask(
        "Name the profile",
        lambda name: tab.work(
            lambda: profiles.create_profile(name, profile, like), lambda saved: created(name, saved)
        ),
        value=profiles.free_name(wanted.lower()),
        check=profiles.check_new_name,
    )


def new(tab: "LaunchTab") -> None:
    def picked(model: Model | str | None) -> None:
        if not model:
            return
        summary = "Fitted to this machine, for one person."
        proposal = Starter(name="proposed", summary=summary, profile=PROPOSED, text="")
        starters = [proposal, *profiles.starters()]
        choices = [(_starter_line(starter), starter) for starter in starters]
        tab.app.push_screen(Choose("Start from", choices), partial(started, model))

    def started(model: Model | str, starter: Starter | None) -> None:
        if not starter:
            return
        name = model.rpartition("/")[2] if isinstance(model, str) else model.stem
        tab.work(
            lambda: propose(model, tab.machine_now(""), starter.profile),
            lambda made: _create(
                tab, name, made[0], starter.text, lambda: tab.say_gave_up(made[1])
            ),
        )

    def pick(build: Build | None) -> None:
        tab.app.push_screen(ModelPicker("A model for the new profile", build), picked)

    tab.work(lambda: get_build() if current_name() else None, pick, lambda _: pick(None))


def duplicate(tab: "LaunchTab", name: str, profile: Profile) -> None:
    tab.work(
        lambda: profiles.profile_text(name),
        lambda text: _create(tab, name, profile, text, lambda: None),
    )


def remove(tab: "LaunchTab", name: str) -> None:
    def removed(_: None) -> None:
        tab.drafts.discard(name)
        tab.reload()

    if name in tab.running:
        tab.kiln.tell(f"{name} is running. Press x to stop it first.", "warning")
    else:
        question = f"Remove the profile {name}, and its key if it has one? The model stays."
        tab.confirm(
            question, "Remove it", lambda: tab.work(lambda: profiles.remove_profile(name), removed)
        )


def edit_text(tab: "LaunchTab", name: str) -> None:
    def opened(text: str) -> None:
        hint = f"{with_tilde(profiles.profile_path(name))}\nctrl+s saves it."
        editor = TextEditor(name, text, hint, lambda new: profiles.save_text(name, new))
        tab.app.push_screen(editor, lambda _: tab.reload())

    tab.work(lambda: profiles.profile_text(name), opened)


def export(tab: "LaunchTab", name: str, profile: Profile) -> None:
    def show(result: Export) -> None:
        shown = lines([*map(finding_text, result.findings), literal(result.text)])
        tab.app.push_screen(ShowText(f"{name}, exported", result.text, shown))

    tab.choose(
        f"Export {name} as",
        _EXPORTS,
        lambda form: tab.work(
            lambda: export_profile(name, profile, form, build_for(profile)), show
        ),
    )


def import_(tab: "LaunchTab") -> None:
    def take(read: Callable[..., Imported], name: str = "") -> None:
        def failed(failure: KilnError) -> None:
            def again(entry: str) -> None:
                take(partial(read, entry=entry), entry)

            if isinstance(failure, SeveralServers):
                tab.choose("Which of its servers?", [(one, one) for one in failure.entries], again)
            else:
                tab.report(failure)

        tab.work(read, lambda imported: _imported(tab, imported, name), failed)

    def pasted(text: str | None) -> None:
        if text:
            take(partial(import_text, text, from_container=True))

    def paste() -> None:
        hint = "Paste a command, a script or a unit, then press ctrl+s. None of it is run."
        tab.app.push_screen(TextEditor("Import", "", hint, _check_pasted), pasted)

    def from_file(typed: str) -> None:
        take(partial(import_file, user_path(typed), from_container=True), Path(typed).stem)

    def from_process(servers: list[tuple[int, str]]) -> None:
        if not servers:
            tab.kiln.tell("No llama-server of yours is running.")
            return
        choices = [(f"{pid}  {line}", pid) for pid, line in servers]
        tab.choose("A running server", choices, lambda pid: take(partial(import_process, pid)))

    sources: list[tuple[str, Callable[[], object]]] = [
        ("Pasted text", paste),
        ("A script or a systemd unit", lambda: tab.ask("File", from_file, value="~/", path=True)),
        ("A running llama-server", lambda: tab.work(running_servers, from_process)),
    ]
    tab.choose("Import from", sources, lambda source: source())


def _check_pasted(text: str) -> None:
    with contextlib.suppress(SeveralServers):
        import_text(text, from_container=True)


def _imported(tab: "LaunchTab", imported: Imported, name: str) -> None:
    def created() -> None:
        for finding in imported.findings:
            words = f"{finding.message} {finding.fix}"
            tab.kiln.tell(words, "information" if finding.severity == "note" else "warning")
        if program := imported.program:
            _offer_adoption(tab, tab.name_shown, program)

    settled = effective(imported.profile)
    name = name or Path(settled.model or settled.hf or "imported").stem
    _create(tab, name, imported.profile, "", created)


def _offer_adoption(tab: "LaunchTab", name: str, program: Path) -> None:
    def adopt_for_profile() -> tuple[Build, Profile]:
        build = adopt(program)
        profile = profiles.load_profile(name).replace(build=build.name)
        return build, profiles.save_profile(name, profile)

    def adopted(result: tuple[Build, Profile]) -> None:
        tab.kiln.tell(adoption_message(result[0]))
        tab.saved(name, result[1])

    question = f"It ran {program}. Adopt that as a build, and keep this profile on it?"
    tab.confirm(question, "Adopt it", lambda: tab.work(adopt_for_profile, adopted))
