"""A group as one whole llama-swap file or router preset."""

import shlex

from llamakiln.findings import BadInput, Finding, Fix, Refused, errors_in, note, worst_first
from llamakiln.llamacpp import options
from llamakiln.llamacpp.settings import Argument, shell_line
from llamakiln.profiles.groups import LoadedGroup, load_group
from llamakiln.server.router import routing_of
from llamakiln.store.builds import build_if_any
from llamakiln.transfer.exporting import (
    Export,
    key_left_out,
    secrets_left_out,
    start_of,
    swap_model,
    yaml_text,
)
from llamakiln.transfer.routers import SERVE_IT

_FORMS = ("preset", "llama-swap")


def export_group(name: str, form: str, build_name: str | None = None) -> Export:
    loaded = load_group(name)
    if form not in _FORMS:
        fix = Fix.by("autostart", "To start it at boot, have a unit installed.", name)
        message = f"A group is exported as a preset or for llama-swap, not as {form}."
        raise BadInput("export-unsupported", message, fix.after("Choose one of those."))
    write = _preset if form == "preset" else _swap_file
    text, findings = write(name, loaded, build_name)
    for profile in loaded.profiles.values():
        findings += secrets_left_out(profile)
    routers = (loaded.group.router, *loaded.profiles.values())
    if any(options.API_KEY_FILE in one.settings for one in routers):
        findings.append(key_left_out())
    return Export(text=text, findings=worst_first(findings))


def _preset(name: str, loaded: LoadedGroup, build_name: str | None) -> tuple[str, list[Finding]]:
    group, build = loaded.group, build_if_any(build_name or loaded.build)
    routing = routing_of(name, loaded, build, without_secrets=True)
    if errors := errors_in(routing.findings):
        raise Refused.of(errors)
    arguments = [
        Argument.of(options.MODELS_PRESET, "FILE"),
        Argument.of(options.MODELS_AT_ONCE, 1 if group.on_demand else len(group.members)),
        Argument.of(options.HOST, group.host),
        Argument.of(options.PORT, group.port),
    ]
    words = [word for argument in arguments for word in argument.words]
    usage = f"{SERVE_IT}{shell_line('llama-server', words, routing.env)}"
    if not usage.isprintable():
        message = "A router preset cannot hold a variable with a control character in it."
        raise Refused("export-unsupported", message, "Change that setting.")
    return f"; {usage}\n\n{routing.preset}", [*routing.findings, note("export-usage", usage)]


def _swap_file(name: str, loaded: LoadedGroup, build_name: str | None) -> tuple[str, list[Finding]]:
    """Each member keeps its own build and its own variables."""
    group, findings = loaded.group, []
    host = f"[{group.host}]" if ":" in group.host else group.host
    usage = f"{SERVE_IT}llama-swap --config FILE --listen {shlex.quote(f'{host}:{group.port}')}"
    text = f"# {usage}\nmodels:\n"
    for member, profile in loaded.profiles.items():
        start, remarks = start_of(member, profile, build_if_any(build_name or profile.build))
        text += swap_model(start)
        findings += remarks
    members = f"[{', '.join(map(yaml_text, group.members))}]"
    text += f"groups:\n  {yaml_text(name)}:\n    swap: {str(group.on_demand).lower()}\n"
    text += f"    members: {members}\n"
    if not group.on_demand:
        text += f"hooks:\n  on_startup:\n    preload: {members}\n"
    return text, [*findings, note("export-usage", usage)]
