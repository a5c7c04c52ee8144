"""The few questions before an experiment, on one screen, all answered already."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Button, Label, Static

from llamakiln.builder.git import checked_ref
from llamakiln.builder.lines import chosen_line
from llamakiln.builder.source import source_from
from llamakiln.experiments.bisect.commits import bisect_choices
from llamakiln.experiments.bisect.judging import BisectOrders
from llamakiln.experiments.compare import CompareOrders
from llamakiln.experiments.tune.procedure import Goal, TuneOrders
from llamakiln.experiments.upgrade import UpgradeOrders, upgrade_choices
from llamakiln.findings import BadInput
from llamakiln.profiles.groups import Servable, list_servables
from llamakiln.profiles.profile import Profile
from llamakiln.store import builds
from llamakiln.store.manifest import Tailoring
from llamakiln.toolbox.files import user_path
from llamakiln.tui.background import failures_to
from llamakiln.tui.dialogs import Dialog
from llamakiln.tui.text import literal
from llamakiln.tui.widgets.line import Line
from llamakiln.tui.widgets.lists import Picks
from llamakiln.verify.requests import TrialPlan, plan_from, seconds_from

T = TypeVar("T")

_GOALS: dict[str, Goal] = {
    "The quickest whole request": "balanced",
    "The fastest generation": "generation",
    "The fastest reading of prompts": "prompt",
}
_TAILORED = "Compile only those that this profile can reach"
_LOSSY = "Try quantised caches, which cost some quality"
_ABOUT = {
    "Ref": "The tag, branch or commit to go to. stable or nightly is followed from then on.",
    "Source": "A git URL or a checkout, if it is not where the build came from.",
    "Model": "A GGUF file that the current build cannot load, to find a tag that knows it.",
    "Try on": "The new build must load and answer with each of these, and be no slower.",
    "Good": "The older end, which works.",
    "Bad": "The newer end, which shows the fault.",
    "Kernels": "Each commit then compiles in much less time.",
    "Time": "How long to go on trying settings, as in 10m or 1h.",
    "Test with": "A file that holds a prompt, or a chat request as JSON. Give one if the fault or "
    "the speed that you care about shows only with your own.",
    "Check with": "A shell command that is run against each server, whose address is in "
    "$LLAMAKILN_URL. Exit status 0 means good.",
}

Fields = dict[str, Line | Picks]


class TrialFields:
    """The user's own request, and their own judge."""

    def __init__(self) -> None:
        self._request = Line(usual="llamakiln's own prompts; or a file with yours", path=True)
        self._judge = Line(usual="llamakiln's own checks; or a command of yours too")
        self.fields: Fields = {"Test with": self._request, "Check with": self._judge}

    def plan(self) -> TrialPlan:
        return plan_from(self._request.typed, self._judge.typed)


class Form(Dialog[T], Generic[T]):
    """`read` makes the answer from the fields. A KilnError that it raises is shown under them."""

    HELP = "Tab moves between the fields, Space ticks, and Enter starts."
    AUTO_FOCUS = "Line, Picks"
    BINDINGS = [Binding("tab", "app.focus_next", "Next field")]

    def __init__(self, title: str, hint: str, fields: Fields, read: Callable[[], T], verb: str):
        super().__init__(title)
        self._hint, self._fields, self._read, self._verb = hint, fields, read, verb

    def body(self) -> ComposeResult:
        yield Static(literal(self._hint), classes="hint")
        with VerticalScroll(classes="fields", can_focus=False):
            for label, field in self._fields.items():
                yield Horizontal(Label(label), field, classes="field")
        yield Static(id="about")
        yield Static(id="complaint")
        with Horizontal(classes="buttons"):
            yield Button(f"Enter  {self._verb}", compact=True)

    def on_descendant_focus(self, focused: events.DescendantFocus) -> None:
        about = ""
        for (name, field), label in zip(self._fields.items(), self.query(Label), strict=True):
            label.set_class(field is focused.widget, "-lit")
            about = _ABOUT.get(name, "") if field is focused.widget else about
        self.query_one("#about", Static).update(literal(about))

    def _submit(self) -> None:
        with failures_to(self.complain):
            self.dismiss(self._read())

    def on_input_submitted(self) -> None:
        self._submit()

    def on_tick_list_accepted(self) -> None:
        self._submit()

    def on_button_pressed(self) -> None:
        self._submit()


@dataclass(frozen=True)
class Choosable:
    """What there is to choose from, read away from the app's thread."""

    builds: list[str]
    current: str | None
    previous: str | None
    profiles: dict[str, Servable]
    """Groups too."""
    tailored: set[str]

    @classmethod
    def read(cls) -> "Choosable":
        stored = builds.list_builds()[0]
        names = [build.name for build in stored]
        tailored = {build.name for build in stored if build.manifest.kernels}
        return cls(names, builds.current_name(), builds.previous_name(), list_servables(), tailored)

    def pair(self, chosen: str | None) -> list[str]:
        """The chosen build and its likeliest rival, the older first."""
        rivals = dict.fromkeys(filter(None, [chosen, self.current, self.previous, *self.builds]))
        two = [name for name in rivals if name in self.builds][:2]
        return sorted(two, key=self.builds.index, reverse=True)


def _some(picks: Picks, what: str) -> tuple[str, ...]:
    if not picks.ticked:
        raise BadInput("option-invalid", f"No {what} is ticked.", "Space ticks one.")
    return tuple(picks.ticked)


def upgrade_form(choosable: Choosable, typed: dict[str, str]) -> Form[UpgradeOrders]:
    build = typed.get("build", builds.CURRENT)
    following = [name for name, one in choosable.profiles.items() if one.build == build]
    profiles, trial = Picks(list(choosable.profiles), following), TrialFields()
    ref = Line(typed.get("ref", ""), f"the newest {chosen_line()} tag; or any ref")
    source = Line(usual="that of the build", path=True)
    model = Line(typed.get("model", ""), "none; or a file, to see which tag knows it", path=True)

    def read() -> UpgradeOrders:
        named = source_from(source.typed) if source.typed else None
        return UpgradeOrders(
            choices=upgrade_choices(build).replace(source=named),
            build=build,
            ref=checked_ref(ref.typed) if ref.typed else None,
            profiles=() if profiles.ticked == following else _some(profiles, "profile"),
            models=(user_path(model.typed),) if model.typed else (),
            plan=trial.plan(),
        )

    fields: Fields = {"Ref": ref, "Source": source, "Model": model}
    fields |= ({"Try on": profiles} if choosable.profiles else {}) | trial.fields
    stays = "stays current" if build == builds.CURRENT else "stays in its profiles"
    old = choosable.current if build == builds.CURRENT else build
    hint = f"First see what is new. {old} {stays} unless the new build passes."
    return Form("Upgrade", hint, fields, read, "See what is new")


def bisect_form(choosable: Choosable, chosen: str | None) -> Form[BisectOrders]:
    older, newer = [*choosable.pair(chosen), "", ""][:2]
    good, bad = (Line(name, "a build, a tag or a commit") for name in (older, newer))
    source, trial = (
        Line(usual="that of those builds, or of the current one", path=True),
        TrialFields(),
    )
    profile = Picks(list(choosable.profiles), list(choosable.profiles)[:1], one=True)
    quick = Picks([_TAILORED], [_TAILORED] if older in choosable.tailored else [])

    def read() -> BisectOrders:
        if not good.typed or not bad.typed:
            raise BadInput("ref-invalid", "A bisect needs both ends.", "Name a good and a bad one.")
        choices = bisect_choices(good.typed, bad.typed)
        tailoring = choices.tailoring or Tailoring()  # a bisect adds its own profile
        choices = choices.replace(tailoring=tailoring if quick.ticked else None)
        return BisectOrders(
            good=good.typed,
            bad=bad.typed,
            profile=_some(profile, "profile")[0],
            choices=choices.replace(source=source_from(source.typed)) if source.typed else choices,
            plan=trial.plan(),
        )

    fields: Fields = {"Good": good, "Bad": bad, "Source": source, "Profile": profile}
    fields["Kernels"] = quick
    hint = "Finds the first commit that crashes, hangs, answers with garbage or is slower."
    return Form("Bisect", hint, fields | trial.fields, read, "Start")


def compare_form(choosable: Choosable, chosen: str | None) -> Form[CompareOrders]:
    among, trial = Picks(choosable.builds, choosable.pair(chosen)), TrialFields()
    profiles = Picks(list(choosable.profiles), list(choosable.profiles)[:1])

    def read() -> CompareOrders:
        names = _some(among, "build")
        return CompareOrders(builds=names, profiles=_some(profiles, "profile"), plan=trial.plan())

    fields: Fields = {"Builds": among, "Profiles": profiles}
    hint = "Launches each profile on each build three times, turn by turn."
    return Form("Compare", hint, fields | trial.fields, read, "Start")


def tune_form(name: str, edited: Profile | None) -> Form[TuneOrders]:
    budget, lossy, trial = Line("10m"), Picks([_LOSSY]), TrialFields()
    goal = Picks(list(_GOALS), list(_GOALS)[:1], one=True)

    def read() -> TuneOrders:
        return TuneOrders(
            profile=name,
            edited=edited,
            seconds=seconds_from(budget.typed),
            goal=_GOALS[goal.ticked[0]],
            lossy=bool(lossy.ticked),
            plan=trial.plan(),
        )

    fields: Fields = {"Time": budget, "Goal": goal, "Quality": lossy}
    hint = "Tries the split, micro-batch, flash attention, threads and experts. The profile stays."
    return Form(f"Tune {name}", hint, fields | trial.fields, read, "Start")
