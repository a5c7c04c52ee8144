"""Builds coming into the store and leaving it: the questions, then the work."""

from pathlib import Path
from typing import TYPE_CHECKING

from llamakiln.findings import BadInput
from llamakiln.housekeeping import removing as pruning
from llamakiln.store import adopt as adoption
from llamakiln.store import archive, builds
from llamakiln.store.manifest import Build
from llamakiln.toolbox.files import user_path
from llamakiln.toolbox.text import counted, size
from llamakiln.views.builds import BuildRow

if TYPE_CHECKING:
    from llamakiln.tui.builds.tab import BuildsTab


def adopt(tab: "BuildsTab") -> None:
    def name_it(typed: str) -> None:
        server = adoption.find_server(Path(typed))
        tab.ask(
            "Name this build",
            lambda name: tab.work(lambda: adoption.adopt(server, name), adopted),
            value=adoption.name_for(server),
            check=builds.check_new_name,
        )

    def adopted(build: Build) -> None:
        tab.changed(adoption.adoption_message(build), select=build.name)

    tab.ask(
        "Adopt a llama-server",
        name_it,
        hint="The program, or its build folder. Your own is copied; a package's stays in place.",
        check=lambda typed: adoption.find_server(Path(typed)),
        path=True,
    )


def export(tab: "BuildsTab", build: Build) -> None:
    def write(typed: str) -> None:
        tab.start(
            f"Exporting {build.name}",
            lambda cancel: archive.export_build(build, user_path(typed), cancel=cancel),
            lambda path: tab.kiln.tell(f"Wrote {path}. Import it on the other machine."),
        )

    tab.ask(f"Export {build.name} to", write, value=f"~/{build.name}{archive.SUFFIX}", path=True)


def import_archive(tab: "BuildsTab") -> None:
    def name_it(typed: str) -> None:
        path = user_path(typed)
        stem = path.name.removesuffix(archive.SUFFIX)
        tab.ask(
            "Name this build",
            lambda name: tab.start(
                f"Importing {name}",
                lambda cancel: archive.import_build(path, name, here, cancel),
                imported,
            ),
            value=builds.free_name(stem),
            check=builds.check_new_name,
        )

    def imported(build: Build) -> None:
        tab.changed(f"Imported {build.name}.", select=build.name)
        if here:
            tab.verify(build)

    here = None if tab.machine.from_file else tab.machine
    hint = "An archive made by Export. It is checked, then verified here, which runs its programs."
    tab.ask("Import a build", name_it, hint=hint, check=_must_be_a_file, path=True)


def _must_be_a_file(typed: str) -> None:
    if not user_path(typed).is_file():
        raise BadInput("file-missing", f"There is no file at {user_path(typed)}.")


def remove(tab: "BuildsTab", entry: BuildRow) -> None:
    def ask(consequences: list[str]) -> None:
        taken = f" ({entry.size})" if entry.size else ""
        tab.confirm(
            " ".join([f"Remove {entry.name}{taken}?", *consequences]),
            "Remove it",
            lambda: tab.work(
                lambda: pruning.remove(entry.name, force=True),
                lambda name: tab.changed(f"Removed {name}."),
            ),
        )

    tab.work(lambda: pruning.consequences_of_removing(entry.name), ask)


def prune(tab: "BuildsTab") -> None:
    def ask(plan: pruning.Pruning) -> None:
        if not plan.removed:
            tab.kiln.tell(
                "Nothing to prune: each build is current, in use, the newest, or a rollback's."
            )
            return
        names = "\n".join(f"  {name}  {size(taken)}" for name, taken in plan.removed.items())
        tab.confirm(
            f"Remove {counted(len(plan.removed), 'build')} that nothing uses?\n\n{names}",
            f"Free {size(plan.freed)}",
            lambda: tab.work(
                lambda: pruning.prune(plan), lambda done: tab.changed(f"Freed {size(done.freed)}.")
            ),
        )

    tab.work(pruning.plan_pruning, ask)
