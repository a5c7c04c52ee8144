"""A group in the words that the app and the commands share."""

from llamakiln.fitting.choosing import Fit
from llamakiln.fitting.speed import Forecast
from llamakiln.fitting.together import Place, Together
from llamakiln.models.estimate import Estimate
from llamakiln.profiles.groups import Group
from llamakiln.toolbox.text import listed, size
from llamakiln.views.memory import tokens

MEMBER_HEADERS = ("Member", "On", "Context", "tok/s", "Gives up")


def loading(group: Group) -> str:
    return "on demand" if group.on_demand else "all resident"


def at_once(together: Together) -> str:
    if together.at_once >= len(together.members):
        return "all at once"
    return "one at a time" if together.at_once == 1 else f"any {together.at_once} at a time"


def where(estimate: Estimate) -> str:
    """As in "GPU 0, 1 and CPU"."""
    places = sorted(use.label.partition(" (")[0] for use in estimate.devices if use.layers)
    on_cpu = estimate.host.layers or estimate.moved_to_host or not places
    places[1:] = (place.removeprefix("GPU ") for place in places[1:])
    return listed([*places, "CPU"] if on_cpu else places)


def member_row(name: str, fit: Fit) -> tuple[str, ...]:
    speed = fit.forecast.speed(at_depth=False)
    return (
        name,
        where(fit.estimate),
        tokens(fit.estimate.context),
        f"~{speed.generation_tps:,.0f}" if speed else "",
        ", ".join(fit.gave_up_briefly),
    )


def member_words(estimate: Estimate, forecast: Forecast | None) -> str:
    speed = forecast.speed(at_depth=False) if forecast else None
    words = [where(estimate), f"{tokens(estimate.context)} context"]
    return " · ".join([*words, f"~{speed.generation_tps:,.0f} tok/s"] if speed else words)


def shares(place: Place) -> str:
    return ", ".join(f"{name} {size(count)}" for name, count in place.shares.items())
