"""The steps to tokens, with the next one lit."""

from textual.content import Content
from textual.style import Style
from textual.widgets import Static

from llamakiln.launch.steps import Standing, StepName
from llamakiln.toolbox.text import counted, listed
from llamakiln.tui.text import MUTED, STYLES, lines, literal

_TITLES: dict[StepName, str] = {
    "toolchain": "Toolchain",
    "build": "Build",
    "model": "Model",
    "launch": "Tokens",
}


class Steps(Static):
    def on_mount(self) -> None:
        self.auto_links = False

    def show(self, standing: Standing) -> None:
        self.update(lines(_line(standing, step) for step in standing.done))


def _line(standing: Standing, step: StepName) -> Content:
    title = f" {_TITLES[step]:<10} "
    if standing.done[step]:
        return Content.assemble(("✓", STYLES["ok"]), title, literal(_done(standing, step)))
    if step != standing.next_step:
        return literal(f" {title}{_to_do(standing, step)}", MUTED)
    lit = literal(f"▶{title}Enter: {_to_do(standing, step)}", "bold $text-accent")
    return lit.stylize(Style.from_meta({"@click": "app.simulate_key('enter')"}))


def _done(standing: Standing, step: StepName) -> str:
    return {
        "toolchain": standing.plan.headline if standing.plan.ok else "none needed for this build",
        "build": standing.build or "",
        "model": f"{counted(len(standing.profiles), 'profile')}: {listed(standing.profiles)}",
        "launch": f"{listed(standing.running)} running. Enter opens the Monitor",
    }[step]


def _to_do(standing: Standing, step: StepName) -> str:
    downloads = standing.plan.downloads
    return {
        "toolchain": f"fetch {downloads[0].label}, and build"
        if downloads
        else "see what is missing",
        "build": "compile llama.cpp, from a recipe that is ready",
        "model": "pick one of yours, or get one that fits",
        "launch": "launch it, and watch its speed",
    }[step]
