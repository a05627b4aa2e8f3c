"""Builds the plotly.js figures of all charts. A point's `customdata` is its trial's number."""

import html
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from hpctl.export.distributions import looks_logarithmic
from hpd.protocol.terminal_text import one_line

Json = dict[str, Any]
Polyline = list[tuple[float, float | None]]  # None leaves a gap
_Row = tuple[float | None, float | None, int | None]  # x, y and the trial
_T = TypeVar("_T")


class Chart(Struct):
    name: str  # in the menu, where a section has several
    data: list[Json]
    layout: Json
    height: int = 400


class Section(Struct):
    id: str
    title: str
    caption: str  # how to read it, or why there is nothing to draw
    charts: list[Chart] = []
    omissions: list[str] = []  # sentences on what was left out to keep the page quick
    has_log_switch: bool = False  # the reader may switch its y axis between linear and log

    def note_limit(self, count: int, limit: int, text: str) -> None:
        """Says what is left out if `count` is over `limit`. The text may name both in braces."""
        if count > limit:
            self.omissions.append(text.format(count=f"{count:,}", limit=f"{limit:,}"))


def label(text: str, width: int = 40) -> str:
    """Shortens and escapes text, as Plotly reads tags, entities, `%{templates}` and `$TeX$`."""
    text = one_line(text)
    if len(text) > width:  # The middle goes, as names that share a prefix differ at the end.
        text = f"{text[: width // 2]}…{text[-((width - 1) // 2) :]}"
    return html.escape(text, quote=False).replace("%", "&#37;").replace("$", "&#36;")


def axis(title: str, values: Iterable[float | None] = ()) -> Json:
    """An axis that is logarithmic if the values call for that."""
    is_log = looks_logarithmic([x for x in values if x is not None])
    return {"title": {"text": label(title, 50)}, "type": "log" if is_log else "linear"}


def counting_axis(title: str, span: float) -> Json:
    """An axis with no tick between whole numbers."""
    return axis(title) | {"exponentformat": "none"} | ({"dtick": 1} if span < 10 else {})


def named_axis(names: Mapping[Any, str], **style: Any) -> Json:
    """An axis with these names, which must be escaped already, at these positions."""
    return {"tickvals": list(names), "ticktext": list(names.values()), "showgrid": False} | style


def trace(name: str, rows: Sequence[_Row], **style: Any) -> Json:
    x, y, trials = ([row[i] for row in rows] for i in range(3))
    return {"type": "scatter", "name": name, "x": x, "y": y, "customdata": trials} | style


def lines(name: str, paths: Iterable[tuple[int, Polyline]], **style: Any) -> Json:
    """Many trials' paths as one trace, which draws far faster than a trace for each."""
    rows: list[_Row] = []
    for trial, points in paths:
        rows += [*((x, y, trial) for x, y in points), (None, None, None)]
    return trace(name, rows, mode="lines") | style


def dots(name: str, rows: Sequence[_Row], **marker: Any) -> Json:
    return trace(name, rows, mode="markers", marker={"size": 8 if len(rows) < 300 else 4} | marker)


def sample(items: Sequence[_T], limit: int) -> list[_T]:
    """Up to `limit` items, in order. They are random, as even strides would alias with a grid."""
    chosen = random.Random(0).sample(range(len(items)), min(limit, len(items)))
    return [items[i] for i in sorted(chosen)]


def evenly_spaced(items: Sequence[_T], limit: int) -> list[_T]:
    """Up to `limit` items, evenly spaced, with the first and the last."""
    if len(items) <= limit:
        return list(items)
    return [items[round(i * (len(items) - 1) / (limit - 1))] for i in range(limit)]
