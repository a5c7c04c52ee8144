"""How groups are printed."""

from collections.abc import Mapping, Sequence
from typing import Any

from llamakiln.cli import output
from llamakiln.cli.memory_view import fit_document
from llamakiln.cli.profile_view import say_how_to_start
from llamakiln.findings import Finding, worst_first
from llamakiln.fitting.sharing import GroupFit
from llamakiln.launch.groups import first_look_at_group
from llamakiln.llamacpp.values import spelled
from llamakiln.profiles.groups import Group, read_group
from llamakiln.profiles.saved import group_path
from llamakiln.views import groups as describe
from llamakiln.views.memory import taken


def _document(name: str, group: Group) -> dict[str, Any]:
    return {"name": name, "path": group_path(name), **group.model_dump()}


def show_group(name: str, group: Group, as_json: bool) -> None:
    if as_json:
        return output.print_json(_document(name, group))
    values = group.model_dump(exclude={"format"}, exclude_none=True)
    output.show(f"{name}  {group_path(name)}", "bold")
    rows = ((key, spelled(value)) for key, value in values.items())
    return output.show_table(("", ""), rows, indent=2)


def show_saved(
    verb: str,
    name: str,
    as_json: bool,
    findings: Sequence[Finding] = (),
    extra: Mapping[str, Any] = {},
) -> None:
    found = worst_first([*findings, *first_look_at_group(name)])
    if as_json:
        document = _document(name, read_group(name))
        return output.print_json({"ok": True, **document, **extra, "findings": found})
    output.show(output.marked("ok", f"{verb} {name}: {group_path(name)}"))
    output.show_findings(found, output.err)
    return say_how_to_start(name, found)


def show_list(groups: Mapping[str, Group], broken: Mapping[str, Finding], as_json: bool) -> None:
    if as_json:
        rows = [{**_document(name, group), "ok": True} for name, group in groups.items()]
        rows += [{"name": name, "ok": False, "findings": [why]} for name, why in broken.items()]
        return output.print_json(sorted(rows, key=lambda row: str(row["name"])))
    if groups:
        output.show_table(
            ("Group", "Members", "Loaded", "Address"),
            (
                (name, ", ".join(one.members), describe.loading(one), f"{one.host}:{one.port}")
                for name, one in groups.items()
            ),
        )
    elif not broken:
        output.show("No groups yet. Make one with: llamakiln group new NAME PROFILE PROFILE…")
    return output.show_findings(broken.values())


def group_fit_document(fit: GroupFit, *, at_depth: bool) -> dict[str, Any]:
    together = fit.together
    *devices, host = ({**one.use.model_dump(), "shares": one.shares} for one in together.places)
    return {
        "fits": together.fits,
        "members": [
            {"profile": name, **fit_document(one, name, at_depth=at_depth)}
            for name, one in fit.members.items()
        ],
        "at_once": together.at_once,
        "devices": devices,
        "host": host,
        "findings": fit.findings,
    }


def show_fit(fit: GroupFit) -> None:
    together = fit.together
    if together.fits:
        output.show(output.marked("ok", f"They fit, {describe.at_once(together)}."))
    else:
        output.show(output.marked("error", "They do not fit."))
    output.show()
    rows = (describe.member_row(name, one) for name, one in fit.members.items())
    output.show_table(describe.MEMBER_HEADERS, rows, indent=2)
    output.show("  Speeds are forecast for one request at a time, with an empty cache.", "dim")
    output.show()
    places = (
        (
            output.marked("error" if one.use.shortfall else "ok", one.use.label),
            taken(one.use),
            describe.shares(one),
        )
        for one in together.places
    )
    output.show_table(("", "", ""), places, indent=2)
    output.show()
    output.show_findings(fit.findings)
