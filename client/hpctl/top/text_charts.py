"""Draws sparklines, meters and plots with characters, and shortens sizes and durations."""

import math
from collections.abc import Iterator, Sequence

from rich.style import Style

from hpctl.terminal import phrases
from hpctl.top.styled_text import Line, fit, styled
from hpctl.top.styles import FAINT
from hpd.protocol.units import format_duration

_LEVELS = "▁▂▃▄▅▆▇"  # a full block would run into the row above
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # Braille, by row and column


def size(amount: float) -> str:
    """`512M`, `4.9G`, `24G`."""
    for unit in "KMGT":
        amount /= 1024
        if amount < 999.5 or unit == "T":
            break
    return f"{amount:.{int(amount < 9.95 and unit in 'GT')}f}{unit}" if amount else "0G"


def duration(seconds: float) -> str:
    if seconds >= 1000 * 86400:
        return "years"
    if seconds >= 2 * 86400:
        return f"{seconds / 86400:.0f}d"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    return format_duration(max(round(seconds) if seconds >= 10 else seconds, 0))


def _heights(values: Sequence[float]) -> list[float | None]:
    """From 0 at the lowest to 1 at the highest, and None for NaN and infinity."""
    finite = [x / 2 for x in values if math.isfinite(x)]  # halved, so the span can't overflow
    low, high = min(finite, default=0), max(finite, default=0)
    return [
        None if not math.isfinite(x) else (x / 2 - low) / (high - low) if high > low else 0.5
        for x in values
    ]


def sparkline(values: Sequence[float], width: int) -> str:
    if len(values) < 2:
        return ""
    if len(values) > width:
        values = [values[i * (len(values) - 1) // (width - 1)] for i in range(width)]
    return "".join("!" if x is None else _LEVELS[round(x * 6)] for x in _heights(values))


def gauge(percents: Sequence[int], width: int) -> str:
    """A sparkline of the latest percentages, on a fixed scale."""
    return "".join(_LEVELS[min(round(x * 0.06), 6)] for x in list(percents)[-width:])


def meter(parts: Sequence[tuple[float, Style]], width: int) -> Line:
    """A bar of several parts, each a fraction of the whole."""
    line, total, drawn = Line(), 0.0, 0
    for fraction, style in parts:
        total += fraction
        cells = min(max(int(total * width + 1e-9), drawn + bool(fraction)), width) - drawn
        line += styled("━" * cells, style)
        drawn += cells
    return line + styled("─" * (width - drawn), FAINT)


def plot(
    values: Sequence[float], width: int, height: int, style: Style, is_line: bool = True
) -> list[Line]:
    """A line or a scatter, with its highest and lowest values on the axis."""
    finite = [x for x in values if math.isfinite(x)]
    if len(finite) < 2 or height < 2:
        return []
    labels = {0: phrases.value(max(finite)), height - 1: phrases.value(min(finite))}
    margin = max(map(len, labels.values()))
    columns = max(width - margin - 2, 2)
    cells = [[" "] * columns for _ in range(height)]
    heights = _heights(values)
    if is_line:
        for x, y in _trace(heights, columns * 2, height * 4):
            dots = ord(cells[y // 4][x // 2]) & 0xFF if cells[y // 4][x // 2] != " " else 0
            cells[y // 4][x // 2] = chr(0x2800 | dots | _DOTS[y % 4][x % 2])
    else:
        for i, level in enumerate(heights):
            if level is not None:
                x = round(i * (columns - 2) / (len(heights) - 1)) + 1
                cells[round((1 - level) * (height - 1))][x] = "•"
    return [
        fit(styled(labels.get(i, ""), FAINT), margin, right=True)
        + styled(" ┤" if i in labels else " │", FAINT)
        + styled("".join(row), style)
        for i, row in enumerate(cells)
    ]


def _trace(heights: list[float | None], width: int, height: int) -> Iterator[tuple[int, int]]:
    before: int | None = None
    for x in range(width):
        i, part = divmod(x * (len(heights) - 1) / (width - 1), 1)
        a, b = heights[int(i)], heights[min(int(i) + 1, len(heights) - 1)]
        if a is None or b is None:
            before = None
            continue
        y = round((1 - a - (b - a) * part) * (height - 1))
        start = y if before is None else before + (y > before) - (y < before)
        yield from ((x, row) for row in range(min(start, y), max(start, y) + 1))
        before = y
