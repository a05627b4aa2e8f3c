"""Builds and arranges styled lines of text.

Every piece is made by `styled`, which escapes control characters, and none is parsed as markup.
"""

import textwrap
from collections.abc import Iterable

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from hpctl.top.styles import FAINT, PLAIN, STATES, state_style
from hpd.protocol.terminal_text import one_line

Line = list[Segment]
_MAX_LINE_LENGTH = 4000  # characters, which is more than any screen has room for


def styled(text: object, style: Style = PLAIN) -> Line:
    return [] if text is None else [Segment(one_line(str(text)[:_MAX_LINE_LENGTH]), style)]


def state_badge(state: str) -> Line:
    return styled(f"{STATES[state][0]} {state}", state_style(state))


def width_of(line: Line) -> int:
    return sum(cell_len(piece.text) for piece in line)


def fit(line: Line, width: int, right: bool = False) -> Line:
    """Padded or cut to exactly this width."""
    if width <= 0:
        return []
    if (room := width - width_of(line)) < 0:
        return Segment.adjust_line_length(line, width - 1) + styled("…", FAINT)
    gap = [Segment(" " * room, PLAIN)] if room else []
    return gap + line if right else line + gap


def join(parts: Iterable[Line], gap: str = "  ") -> Line:
    line: Line = []
    for part in filter(None, parts):
        line += [Segment(gap, FAINT), *part] if line else part
    return line


def justify(left: Line, right: Line, width: int, fill: str = " ") -> Line:
    """Puts the parts at either end of a line. The right one is dropped if both don't fit."""
    if width_of(left) + width_of(right) >= width:
        right = []
    gap = styled(fill * (width - width_of(left) - width_of(right)), FAINT)
    return fit(left + gap + right, width)


def rule(title: Line, note: Line, width: int) -> Line:
    left = styled("─ ", FAINT) + title + styled(" ")
    return justify(left, note and styled(" ") + note + styled(" ─", FAINT), width, "─")


def wrap(text: str, width: int, style: Style = PLAIN) -> list[Line]:
    parts = (one_line(part) for part in text[:_MAX_LINE_LENGTH].split("\n"))
    return [styled(x, style) for part in parts for x in textwrap.wrap(part, max(width, 1))]


def flow(parts: Iterable[Line], width: int) -> list[Line]:
    """Puts as many parts on each line as fit."""
    lines: list[Line] = []
    for part in parts:
        if lines and width_of(lines[-1]) + 2 + width_of(part) <= width:
            lines[-1] = lines[-1] + styled("  ") + part
        else:
            lines.append(part)
    return lines


def fit_height(lines: list[Line], height: int) -> list[Line]:
    height = max(height, 0)
    return lines[:height] + [[]] * (height - len(lines))


def beside(left: list[Line], width: int, right: list[Line]) -> list[Line]:
    height = max(len(left), len(right))
    pairs = zip(fit_height(left, height), fit_height(right, height), strict=True)
    return [fit(a, width) + b for a, b in pairs]


def text(line: Line) -> str:
    return "".join(piece.text for piece in line)
