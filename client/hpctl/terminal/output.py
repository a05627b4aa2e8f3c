"""Prints JSON and tables. Users' text is made harmless on the way."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec

from hpd.protocol.terminal_text import lines, one_line

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")


def print_json(value: object) -> None:
    import json

    plain = msgspec.to_builtins(value)
    try:  # ASCII only, so that no control character reaches a terminal
        text = json.dumps(plain, allow_nan=False)
    except ValueError:
        text = json.dumps(_finite(plain))
    click.echo(msgspec.json.format(text, indent=2))  # json's own indenting is several times slower


def say(text: str) -> None:
    click.echo(lines(text))


def remark(text: str) -> None:
    """For what goes beside the result."""
    click.echo(lines(text), file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns that are empty throughout are left out."""
    body = [["" if cell is None else one_line(str(cell)) for cell in row] for row in rows]
    kept = [at for at in range(len(header)) if any(row[at] for row in body)]
    table = [[row[at] for at in kept] for row in [list(map(one_line, header)), *body]]
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (x + " " * (width - _width(x)) for x, width in zip(row, widths, strict=True))
        click.echo("  ".join(cells).rstrip())


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    shown = [(name, str(value)) for name, value in fields if value not in (None, "")]
    indent = max(len(name) for name, _ in shown) + 2
    for name, value in shown:
        say(name.ljust(indent) + value.replace("\n", "\n" + " " * indent))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    import unicodedata

    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that `float` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list | tuple) else value
