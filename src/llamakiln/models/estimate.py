"""What a server will take, or did take, on each device and on the host."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, computed_field

from llamakiln.findings import Finding, Fix, error, warning
from llamakiln.toolbox.text import size
from llamakiln.values import Value

Basis = Literal["formulas", "llama-fit-params", "measured"]


class Use(Value):
    """Bytes in one place."""

    name: str
    """As the server calls it: CUDA0, RPC1 or Host."""
    label: str = ""
    uuid: str | None = None
    layers: int = 0
    weights: int = 0
    context: int = 0
    compute: int = 0
    overhead: int = 0
    """Kept clear for the driver, its libraries, and error in `compute`."""
    memory: int | None = None
    free: int | None = None
    """What there is for this server. None where that is not known."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total(self) -> int:
        return self.weights + self.context + self.compute + self.overhead

    @property
    def shortfall(self) -> int:
        return 0 if self.free is None else max(self.total - self.free, 0)


class Estimate(Value):
    exact: bool
    """Whether weights and context are llama.cpp's own figures. The rest is always estimated."""
    basis: Basis = "formulas"
    context: int
    slot_context: int
    parallel: int
    unified: bool
    gpu_layers: int | Literal["all"]
    tensor_split: tuple[int | float, ...]
    cpu_moe_layers: int
    cache_type_k: str
    cache_type_v: str
    devices: tuple[Use, ...]
    host: Use
    moved_to_host: int = 0
    """Bytes of weights that `cpu_moe_layers` and overrides take from their layers."""
    may_spill: bool = False
    """CUDA's unified memory is on, so what a card cannot hold goes to system memory."""
    remarks: tuple[Finding, ...] = ()
    """What was assumed, and why the figures are not exact."""
    too_large: Finding | None = Field(default=None, exclude=True)
    """Given by a fit that has tried everything, so that no finding advises another."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fits(self) -> bool:
        return not any(use.shortfall for use in (*self.devices, self.host))

    @property
    def findings(self) -> tuple[Finding, ...]:
        short = shortages(self.devices, self.host, exact=self.exact, may_spill=self.may_spill)
        if self.too_large:
            short = [self.too_large, *(finding.replace(fix="") for finding in short)]
        return (*short, *self.remarks)

    @property
    def slots(self) -> str:
        """The context as the slots get it: "2 slots of 16,384"."""
        if self.parallel == 1:
            return f"1 slot of {self.slot_context:,}"
        return f"{self.parallel} slots {'sharing' if self.unified else 'of'} {self.slot_context:,}"


def shortages(devices: Sequence[Use], host: Use, *, exact: bool, may_spill: bool) -> list[Finding]:
    over = [use for use in devices if use.shortfall]
    spills = may_spill and sum(use.shortfall for use in over) <= (host.free or 0) - host.total
    short = [
        _spilling(use) if spills and use.uuid else _short_device(use, exact=exact) for use in over
    ]
    return [*short, _short_host(host)] if host.shortfall else short


def _breakdown(use: Use) -> str:
    return (
        f"It needs {size(use.total)} (weights {size(use.weights)}, context {size(use.context)}, "
        f"compute and reserve {size(use.compute + use.overhead)}); {size(use.free or 0)} is free."
    )


def _short_device(use: Use, *, exact: bool) -> Finding:
    """An error only when the exact parts alone are too large: an estimate never bars a launch."""
    fix = Fix.by("fit", "Have the context and the other settings chosen to fit.", refit="")
    if exact and use.weights + use.context > (use.free or 0):
        message = f"This does not fit on {use.label}: it is {size(use.shortfall)} over."
        return error("gpu-out-of-memory", message, fix, _breakdown(use))
    message = f"This may not fit on {use.label}: it is about {size(use.shortfall)} over."
    return warning("gpu-out-of-memory", message, fix, _breakdown(use))


def _spilling(use: Use) -> Finding:
    message = (
        f"This is {size(use.shortfall)} too large for {use.label}. Unified memory is on, "
        "so that much goes to system memory, which is far slower."
    )
    fix = Fix.by("fit", "For speed, have the settings chosen to fit.", refit="")
    return warning("gpu-out-of-memory", message, fix, _breakdown(use))


def _short_host(use: Use) -> Finding:
    fix = "Lower the context, or use a smaller quantisation of the model."
    message = f"This needs {size(use.shortfall)} more system memory than is free."
    if use.context > (use.memory or 0):
        return error("host-out-of-memory", message, fix, _breakdown(use))
    # Weights are mapped from their file, so a server that lacks room for them crawls but runs.
    return warning("host-out-of-memory", message, fix, _breakdown(use))
