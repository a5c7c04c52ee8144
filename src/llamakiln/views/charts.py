"""Values over time as rows of bars."""

import functools

_LEVELS = "▁▂▃▄▅▆▇█"


def bar_rows(values: list[float | None], top: float, height: int = 1) -> list[str]:
    """Rows of bars from zero to `top`, the highest first. Zero is a line, and unknown is blank."""
    eighths = len(_LEVELS) * height
    columns = [
        " " * height
        if value is None
        else _column(max(round(min(value / (top or 1), 1) * eighths), value > 0), height)
        for value in values
    ]
    return ["".join(row) for row in zip(*columns, strict=True)]


@functools.cache
def _column(eighths: int, height: int) -> str:
    full, part = divmod(eighths, len(_LEVELS))
    bar = (_LEVELS[part - 1] if part else "") + _LEVELS[-1] * full
    return (bar or "_").rjust(height)
