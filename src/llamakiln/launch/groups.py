"""Making a group, and fitting it."""

from collections.abc import Collection

from llamakiln.findings import Finding, Fix, KilnError, Refused
from llamakiln.fitting.choosing import Kept, given_settings
from llamakiln.fitting.holders import machine_alone, machine_to_fit, other_programs
from llamakiln.fitting.sharing import GroupFit, Sharing, kept_in_a_group
from llamakiln.fitting.together import estimate_together
from llamakiln.fitting.workload import with_workers
from llamakiln.launch.editing import check_group_exposure
from llamakiln.launch.fit import read_ahead_to_fit, with_command
from llamakiln.machine.model import Machine
from llamakiln.models.fit import Preference
from llamakiln.profiles.groups import LoadedGroup, load_group
from llamakiln.profiles.saved import edit_profile
from llamakiln.server.router import router_limits
from llamakiln.store.builds import build_if_any, readable_build


def fit_group(
    name: str,
    loaded: LoadedGroup,
    described: Machine | None = None,
    prefer: Preference | None = None,
    depth: int | None = None,
    keep: Collection[Kept] = (),
    *,
    afresh: bool = False,
    beside: bool = False,
    build_name: str | None = None,
) -> GroupFit:
    """`keep` adds to what each member keeps. Nothing is saved."""
    build, kept = build_if_any(build_name or loaded.build), {}
    machine, remarks = machine_to_fit(name, described, beside=beside)
    for member, profile in loaded.profiles.items():
        read_ahead_to_fit(profile)
        machine = with_workers(machine, profile.settings, build)
        kept[member] = kept_in_a_group(profile, afresh=afresh, prefers=prefer is not None)
        kept[member] |= given_settings(profile) & set(keep)
    sharing = Sharing(loaded.profiles, kept, machine, build, depth)
    fit = sharing.fit(prefer or "balanced", on_demand=loaded.group.on_demand)
    members = {member: with_command(one, machine, build) for member, one in fit.members.items()}
    if not fit.together.fits or any(one.gave_up for one in members.values()):
        remarks += other_programs(machine, [gpu.uuid for gpu in machine.gpus])
    shorter = Fix.by("fit", "Have the contexts chosen too.", name, prefer="balanced")
    has_contexts = any("context" in own for own in kept.values())
    fix = shorter if has_contexts else Fix(text="Take a member out, or a smaller quant of one.")
    if not loaded.group.on_demand and len(members) > 1:
        fix = Fix.by("edit-group", "Or load them on demand.", name, on_demand="true").after(fix)
    shortages = (one.replace(fix=fix) for one in fit.together.shortages)
    edits = {
        member: own
        for member, before in loaded.profiles.items()
        if (own := before.edits_to(members[member].profile))
    }
    return fit.replace(members=members, edits=edits, findings=(*shortages, *remarks))


def save_group_fit(fit: GroupFit) -> None:
    """Into the members' own profiles."""
    for member, edits in fit.edits.items():
        edit_profile(member, edits)


def first_look_at_group(name: str) -> list[Finding]:
    """Warnings about a group just saved. Its members' models or build may be yet to come."""
    try:
        loaded = load_group(name)
    except KilnError as failure:
        return [failure.finding.as_warning()]
    build = readable_build(loaded.build)
    findings = [*router_limits(name, loaded, build), *check_group_exposure(name, loaded)]
    together = estimate_together(name, loaded, machine_alone()[0], build)
    findings += [] if together.fits else together.findings(name)[: len(together.shortages)]
    return [finding.as_warning() for finding in findings]


def group_fit_choices(name: str, described: Machine | None) -> dict[str, GroupFit]:
    """By title, those that fit and differ. The first keeps each member's context."""
    loaded, choices = load_group(name), dict[str, GroupFit]()
    fits = {
        "with the contexts that they have": fit_group(name, loaded, described),
        "with their contexts chosen too": fit_group(name, loaded, described, "balanced"),
    }
    for title, fit in fits.items():
        if fit.together.fits and all(fit.together != one.together for one in choices.values()):
            choices[title] = fit
    if not choices:
        raise Refused.of(fit.findings)
    return choices
