"""Memory figures in the words that the app and the commands share."""

from collections.abc import Sequence

from llamakiln.models.estimate import Estimate, Use
from llamakiln.toolbox.text import GIB, MIB, size

COMPARISON_HEADERS = ("MiB, predicted / actual", "weights", "context", "compute")

_BASES = {
    "formulas": "Weights and context are exact; compute is an estimate.",
    "llama-fit-params": "Weights and context come from the build's llama-fit-params.",
    "measured": "These figures were measured at a launch with the same settings.",
}


def tokens(count: int) -> str:
    """A context as people name it: 32k, or 50,000."""
    if count and count % 1024 == 0:
        return f"{count >> 20}M" if count % (1 << 20) == 0 else f"{count >> 10}k"
    return f"{count:,}"


def taken(use: Use) -> str:
    """10.4 of 15.6 GiB, where the second is what is free for this server."""
    room = "?" if use.free is None else f"{use.free / GIB:.1f}"
    return f"{use.total / GIB:.1f} of {room} GiB"


def summary(estimate: Estimate) -> str:
    parts = [f"context {estimate.context:,} ({estimate.slots})"]
    if estimate.devices:
        layers = "1 layer" if estimate.gpu_layers == 1 else f"{estimate.gpu_layers} layers"
        but = f" but for {size(estimate.moved_to_host)}" if estimate.moved_to_host else ""
        parts.append(f"{layers} offloaded{but}")
    if len(estimate.devices) > 1 and estimate.tensor_split:
        parts.append(f"split {','.join(map(str, estimate.tensor_split))}")
    kinds = dict.fromkeys((estimate.cache_type_k, estimate.cache_type_v))
    return ", ".join([*parts, f"{'/'.join(kinds)} cache"])


def trust(estimate: Estimate) -> str:
    return _BASES[estimate.basis] if estimate.exact else "These figures are not exact."


def basis(estimate: Estimate) -> str:
    """`trust` in a word or two."""
    if not estimate.exact:
        return "not exact"
    return {"formulas": "predicted", "measured": "measured"}.get(estimate.basis, "from the build")


def comparison_rows(predicted: Sequence[Use], actual: Sequence[Use]) -> list[tuple[str, ...]]:
    rows = []
    for before, after in zip(predicted, actual, strict=False):
        pairs = ((getattr(before, part), getattr(after, part)) for part in COMPARISON_HEADERS[1:])
        figures = [f"{one / MIB:,.0f} / {other / MIB:,.0f}" for one, other in pairs]
        rows.append((before.label or before.name, *figures))
    return rows
