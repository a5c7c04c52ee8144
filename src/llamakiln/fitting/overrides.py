"""Whether tensor overrides can be read, name a device in use, and match anything."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from llamakiln.findings import Finding, Fix, KilnError, error, warning
from llamakiln.llamacpp import options
from llamakiln.llamacpp.files import files_of
from llamakiln.llamacpp.patterns import common_form
from llamakiln.llamacpp.settings import Settings
from llamakiln.models.placement import Device
from llamakiln.models.reports import place_name
from llamakiln.models.shape import read_shape
from llamakiln.models.spill import is_spill
from llamakiln.toolbox.text import listed

_CPU = "CPU"
_OTHER_BACKEND = re.compile(r"(Vulkan|ROCm|SYCL|MUSA|CANN|OpenCL)\d*")


def check_overrides(settings: Settings, devices: Sequence[Device]) -> Iterator[Finding]:
    for argument in settings.in_order:
        if argument.option not in (options.TENSOR_OVERRIDE, options.DRAFT_OVERRIDE):
            continue
        for_draft = argument.option is options.DRAFT_OVERRIDE
        for pair in argument.value.split(",") if argument.values else ():
            pattern, equals, buffer = pair.partition("=")
            said = f"{argument.flag} {pair}"
            if not equals:
                fix = "Write PATTERN=CPU or PATTERN=CUDA0. A comma starts the next such pair."
                yield error("flag-invalid", f"{said} does not say where the tensors go.", fix)
                continue
            # A draft may have devices of its own.
            if not (for_draft and options.DRAFT_DEVICES in settings):
                yield from _check_buffer(said, buffer, devices)
            yield from _check_pattern(said, pattern, _model(settings, for_draft=for_draft))


def _model(settings: Settings, *, for_draft: bool) -> Path | None:
    try:
        return settings.file(options.DRAFT_MODEL) if for_draft else files_of(settings).model
    except KilnError:
        return None


def _check_buffer(said: str, buffer: str, devices: Sequence[Device]) -> Iterator[Finding]:
    """llama.cpp refuses a name that it lacks, and aborts on a device that the model leaves out."""
    usable = [_CPU, *(device.buffer or device.name for device in devices)]
    name = place_name(buffer) if buffer.startswith("RPC") else buffer
    if name not in usable and not _OTHER_BACKEND.fullmatch(buffer):
        message = f"{said} names {buffer or 'nothing'}, which is not a device of this server."
        yield error("flag-invalid", message, f"Use {listed(usable, 'or')}.")


def _check_pattern(said: str, pattern: str, model: Path | None) -> Iterator[Finding]:
    try:
        expression = re.compile(common_form(pattern))
        tensors = read_shape(model).tensors if model else ()
    except ValueError as failure:
        message = f"The pattern of {said} is not a regular expression: {failure}."
        yield error("flag-invalid", message, "Correct it. For any text write .* and not *.")
        return
    except KilnError:
        return  # the model's own check says so
    if model and not any(expression.search(tensor.name) for tensor in tensors):
        message = f"{said} matches no tensor of {model.name}, so it does nothing."
        fix: Fix | str = "Correct the pattern, or take it out."
        if is_spill(pattern):
            fix = Fix.by("fit", "A fit wrote it for another model. Fit this one.", refit="")
        yield warning("override-unused", message, fix)
