"""Draws an emulated terminal's screen as SVG. Blocks, rules and Braille are drawn as shapes, as
terminals draw them, so the picture doesn't depend on the reader's fonts."""

from itertools import groupby
from xml.sax.saxutils import escape

W, H, MARGIN = 8, 17, 14
DARK, LIGHT = ("#d8dee6", "#11151c"), ("#1f2328", "#ffffff")
FONTS = "'DejaVu Sans Mono',ui-monospace,Menlo,Consolas,monospace"
#: Width, top, height and opacity, as parts of a cell.
SHAPES = {
    **{x: (1, 0.92 - 0.105 * at, 0.105 * at, 1) for at, x in enumerate("▁▂▃▄▅▆▇█", 1)},
    "▊": (0.75, 0.08, 0.84, 1),
    "░": (1, 0.08, 0.84, 0.28),
    "▒": (1, 0.08, 0.84, 0.55),
    "─": (1, 0.47, 0.06, 0.6),
    "━": (1, 0.41, 0.18, 1),
}
DOTS = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]


def render(screen, colours=DARK):
    width, height = screen.columns * W + 2 * MARGIN, screen.lines * H + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="{FONTS}" font-size="13.3">',
        f'<rect width="{width}" height="{height}" rx="8" fill="{colours[1]}"/>',
    ]
    for y in range(screen.lines):
        cells, x = [screen.buffer[y][x] for x in range(screen.columns)], 0
        for _, run in groupby(cells, _look):
            run = list(run)
            parts += _run(run, MARGIN + x * W, MARGIN + y * H, colours)
            x += len(run)
    return "\n".join([*parts, "</svg>\n"])


def _look(cell):
    kind = "text" if cell.data.isascii() and cell.data.strip() else cell.data
    return cell._replace(data=kind)


def _run(run, x, y, colours):
    cell, width = run[0], len(run) * W
    ink, paper = (
        default if colour == "default" else f"#{colour}" if len(colour) == 6 else colour
        for colour, default in zip((cell.fg, cell.bg), colours, strict=True)
    )
    if cell.reverse:
        ink, paper = paper, ink
    if paper != colours[1]:
        yield _rect(x, y + 0.08 * H, width, 0.84 * H, paper, 1)
    if cell.data in SHAPES:
        part, top, height, opacity = SHAPES[cell.data]
        spans = [(x, width)] if part == 1 else [(x + n * W, part * W) for n in range(len(run))]
        for left, span in spans:
            yield _rect(left, y + top * H, span, height * H, ink, opacity)
    elif "\u2800" <= cell.data <= "\u28ff":
        dots = [dot for bit, dot in enumerate(DOTS) if ord(cell.data) >> bit & 1]
        path = "".join(
            f"M{x + n * W + 2 + a * 4} {y + 2 + b * H / 4:g}h.1"
            for n in range(len(run))
            for a, b in dots
        )
        yield f'<path d="{path}" stroke="{ink}" stroke-width="2.2" stroke-linecap="round"/>'
    elif cell.data.strip():
        text = escape("".join(x.data for x in run))
        weight = ' font-weight="bold"' * cell.bold
        yield f'<text x="{x}" y="{y + 13}" textLength="{width}" fill="{ink}"{weight}>{text}</text>'


def _rect(x, y, width, height, colour, opacity):
    return (
        f'<path d="M{x} {y:g}h{width:g}v{height:g}h-{width:g}z" fill="{colour}" '
        f'opacity="{opacity}" shape-rendering="crispEdges"/>'
    )
