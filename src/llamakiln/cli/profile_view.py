"""How profiles are printed."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from llamakiln.cli import output
from llamakiln.findings import Finding, errors_in, worst_first
from llamakiln.llamacpp.settings import arguments_in, as_written
from llamakiln.llamacpp.translation import command_for_no_build
from llamakiln.llamacpp.values import spelled
from llamakiln.profiles.profile import Profile
from llamakiln.profiles.saved import profile_path


def _document(name: str, profile: Profile) -> dict[str, Any]:
    return {
        "name": name,
        "path": profile_path(name),
        **profile.model_dump(),
        "argv": profile.settings.argv,
        "env": profile.settings.env,
    }


def show_profile(name: str, profile: Profile, as_json: bool) -> None:
    if as_json:
        return output.print_json(_document(name, profile))
    args = as_written(argument.without_secret for argument in arguments_in(profile.args))
    rows = [
        (key, shlex.join(args) if key == "args" else spelled(value))
        for key, value in profile.model_dump().items()
        if key not in ("format", "env") and (profile.is_set(key) or key in ("build", "port"))
    ]
    output.show(f"{name}  {profile_path(name)}", "bold")
    output.show_table(
        ("", ""), [*rows, *((f"env.{k}", v) for k, v in profile.env.items())], indent=2
    )
    output.show()
    return output.show(command_for_no_build(profile.settings))


def show_saved(
    verb: str,
    name: str,
    profile: Profile,
    as_json: bool,
    findings: Sequence[Finding] = (),
    extra: Mapping[str, Any] = {},
) -> None:
    from llamakiln.launch.editing import first_look

    found = worst_first([*findings, *first_look(name, profile)])
    if as_json:
        return output.print_json(
            {"ok": True, **_document(name, profile), **extra, "findings": found}
        )
    output.show(output.marked("ok", f"{verb} {name}: {profile_path(name)}"))
    output.show_findings(found, output.err)
    return say_how_to_start(name, found)


def show_list(
    profiles: Mapping[str, Profile], broken: Mapping[str, Finding], as_json: bool
) -> None:
    keys = ("model", "hf", "build", "context", "host", "port")
    listed = {name: {key: profile.value(key) for key in keys} for name, profile in profiles.items()}
    if as_json:
        rows = [{"name": name, "ok": True, **values} for name, values in listed.items()]
        rows += [{"name": name, "ok": False, "findings": [why]} for name, why in broken.items()]
        return output.print_json(sorted(rows, key=lambda row: str(row["name"])))
    if not profiles and not broken:
        output.show("No profiles yet. Make one with: llamakiln profile new NAME --model PATH")
        output.show("Or bring your own script: llamakiln profile import FILE")
    if profiles:
        output.show_table(
            ("Profile", "Model", "Context", "Build", "Address"),
            (_row(name, values) for name, values in listed.items()),
        )
    return output.show_findings(broken.values())


def _row(name: str, values: Mapping[str, Any]) -> tuple[str, ...]:
    model = values["hf"] or PurePath(values["model"] or "").name
    context = f"{values['context']:,}" if values["context"] else ""
    return name, model, context, values["build"], f"{values['host']}:{values['port']}"


def say_how_to_start(name: str, findings: Sequence[Finding]) -> None:
    from llamakiln.server.servers import server_for

    if (server := server_for(name)) and server.alive:
        output.say(f"It is running. For edits to take effect: llamakiln restart {name}", "dim")
    elif not errors_in(findings):
        output.say(f"Start it with: llamakiln run {name}", "dim")
