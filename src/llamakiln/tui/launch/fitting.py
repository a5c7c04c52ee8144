"""Fit for me: the choices side by side, each with what it gives and what it gives up."""

from collections.abc import Callable, Mapping, Sequence

from textual.content import Content

from llamakiln.fitting.choosing import Fit
from llamakiln.fitting.sharing import GroupFit
from llamakiln.launch.fit import FitChoice
from llamakiln.tui.dialogs import Asking
from llamakiln.tui.text import MUTED, STYLES, lines, literal
from llamakiln.views.groups import member_words
from llamakiln.views.speed import choice_words


def offer(asker: Asking, choices: Sequence[FitChoice], then: Callable[[Fit], object]) -> None:
    forecast = choices[0].fit.forecast
    hint = forecast.why_not and f"Speed is not forecast. {forecast.why_not}"
    hint = hint or "Speeds are forecast for one request, with an empty cache."
    asker.choose("Fit for me", [(_label(choice), choice.fit) for choice in choices], then, hint)


def offer_for_group(
    asker: Asking, choices: Mapping[str, GroupFit], then: Callable[[GroupFit], object]
) -> None:
    hint = "Enter saves it in the members' profiles. Speeds are for one request."
    labelled = [(_group_label(title, fit), fit) for title, fit in choices.items()]
    asker.choose("Share the cards", labelled, then, hint)


def _group_label(title: str, fit: GroupFit) -> Content:
    width = max(map(len, fit.members))
    rows = [literal(title.capitalize(), "bold")]
    for name, one in fit.members.items():
        rows.append(literal(f"  {name:<{width}}  {member_words(one.estimate, one.forecast)}"))
        if gave_up := ", ".join(one.gave_up_briefly):
            rows.append(literal(f"  {'':<{width}}  {gave_up}", STYLES["warning"]))
    return lines(rows)


def _label(choice: FitChoice) -> Content:
    title, fit = choice
    gave_up = ", ".join(fit.gave_up_briefly)
    return lines(
        [
            literal(title[0].upper() + title[1:], "bold"),
            literal(f"  {choice_words(fit)}"),
            literal(f"  {gave_up or 'gives up nothing'}", STYLES["warning"] if gave_up else MUTED),
        ]
    )
