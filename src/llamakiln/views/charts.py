"""Values over time as rows of bars."""

import functools

_LEVELS = "▁▂▃▄▅▆▇█"


def bar_rows(values: list[float | None], top: float, height: int = 1) -> list[str]:
    """Rows of bars from zero to `top`, the highest first. Zero is a line, and unknown is blank."""
    eighths = len(_LEVELS) * height
    columns = []
    for value in values:
        if value is None:
            columns.append(" " * height)
        else:
            level = round(min(value / (top or 1), 1) * eighths)
            columns.append(_column(max(level, value > 0), height))
    return ["".join(row) for row in zip(*columns, strict=True)]


@functools.cache
def _column(eighths: int, height: int) -> str:
    full, part = divmod(eighths, len(_LEVELS))
    bar = (_LEVELS[part - 1] if part else "") + _LEVELS[-1] * full
    return (bar or "_").rjust(height)
