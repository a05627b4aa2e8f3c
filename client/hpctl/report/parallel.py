"""Parallel coordinates. Plotly's own need WebGL, which a remote desktop often lacks, and can't
say which trial a line is. So they are drawn as plain lines, on axes that all run from 0 to 1."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from optuna.distributions import CategoricalDistribution

from hpctl import phrases
from hpctl.export.space import Dimension, is_number, looks_logarithmic
from hpctl.report.drawing import GREY, ORANGE, Chart, Json, Section, label, lines, spread
from hpctl.report.standings import Standings

_MOST_LINES = 500
_SURELY_SHOWN = 50  # of the best
_MOST_AXES = 30
_MOST_TICKS = 12
_UNSET = -0.12  # below the axis
#: Up to which share of the ranking, and how it is named and drawn.
_BANDS = (
    (0.1, "best 10%", "#e0457b", 0.9),
    (0.25, "best 25%", "#9a6fd8", 0.65),
    (0.5, "better half", "#3b9fd6", 0.45),
    (1.0, "worse half", GREY, 0.3),
)


class Scale(Struct):
    """Where each trial's value lies on an axis from 0 to 1."""

    name: str
    places: dict[int, float]
    ticks: list[tuple[float, str]]


def section(standings: Standings) -> Section | None:
    if not standings.objectives or not standings.varying:
        return None
    found = Section("parallel", "Parallel coordinates", "No trial has completed.")
    ranked = standings.ranked
    if not ranked:
        return found
    shown = ranked[:_SURELY_SHOWN] + spread(ranked[_SURELY_SHOWN:], _MOST_LINES - _SURELY_SHOWN)
    scales = [scale_of(x) for x in standings.varying[:_MOST_AXES]]
    for at, objective in enumerate(standings.objectives):
        values = {n: x[at] for n, x in standings.values.items() if is_number(x[at])}
        scales.append(_numeric(objective.name, values, looks_logarithmic(list(values.values()))))
    found.charts = [_chart(standings, scales, shown)]
    found.caption = (
        "A line for each completed trial. Drag a box over part of an axis to pick out the trials "
        "that pass through it, and double-click to let go."
    )
    if standings.is_pbt:
        found.caption += " These are the parameters that each member ended with."
    thinned = []
    if len(shown) < len(ranked):
        thinned.append(
            f"Of {len(ranked):,} trials, {len(shown)} are drawn: the best {_SURELY_SHOWN}, and an "
            "even sample of the rest."
        )
    if len(standings.varying) > _MOST_AXES:
        thinned.append(f"Only the first {_MOST_AXES} parameters are drawn.")
    found.thinned = " ".join(thinned) or None
    return found


def scale_of(dimension: Dimension) -> Scale:
    distribution = dimension.distribution
    if not isinstance(distribution, CategoricalDistribution):
        return _numeric(dimension.name, dimension.values, distribution.log)
    choices: list[Any] = list(distribution.choices)
    if all(map(is_number, choices)):
        choices.sort()
    places = {
        x: at / (len(choices) - 1) if len(choices) > 1 else 0.5 for at, x in enumerate(choices)
    }
    ticks = [(places[x], phrases.value(x)) for x in spread(choices, _MOST_TICKS)]
    return Scale(dimension.name, {n: places[x] for n, x in dimension.values.items()}, ticks)


def _numeric(name: str, values: Mapping[int, float], is_log: bool) -> Scale:
    distinct = sorted(set(values.values()))
    if len(distinct) < 2:
        return Scale(name, dict.fromkeys(values, 0.5), [(0.5, phrases.value(x)) for x in distinct])
    low, high = distinct[0], distinct[-1]
    is_log = is_log and math.log(low) < math.log(high)
    start, end = (math.log(low), math.log(high)) if is_log else (low, high)

    def place(value: float) -> float:
        return round(((math.log(value) if is_log else value) - start) / (end - start), 4)

    inner = [start + (end - start) * at / 4 for at in (1, 2, 3)]
    inner = [math.exp(x) for x in inner] if is_log else inner
    if all(type(x) is int for x in distinct):
        ticks = [(place(x), str(x)) for x in sorted({low, high, *map(round, inner)})]
    else:
        marks = [low, *inner, high]
        digits = next((n for n in range(3, 17) if len({f"{x:.{n}g}" for x in marks}) == 5), 17)
        ticks = [(place(x), f"{float(f'{x:.{digits}g}'):.{max(digits, 6)}g}") for x in marks]
    return Scale(name + " (log)" * is_log, {n: place(x) for n, x in values.items()}, ticks)


def _chart(standings: Standings, scales: list[Scale], shown: list[int]) -> Chart:
    def paths(numbers: list[int]) -> list[tuple[int, list[tuple[float, float | None]]]]:
        return [
            (n, [(at, x.places.get(n, _UNSET)) for at, x in enumerate(scales)]) for n in numbers
        ]

    best = standings.best.number if standings.best else shown[0]
    share = {n: at / len(standings.ranked) for at, n in enumerate(standings.ranked)}
    data: list[Json] = []
    rest = [n for n in shown if n != best]
    for limit, name, colour, opacity in _BANDS:
        own, rest = [n for n in rest if share[n] < limit], [n for n in rest if share[n] >= limit]
        line = {"color": colour, "width": 1.4 if len(shown) < 100 else 0.8}
        data.insert(0, lines(name, paths(own), line=line, opacity=opacity))
    data.append(lines(f"best: trial {best}", paths([best]), line={"color": ORANGE, "width": 3.5}))
    for trace in data:  # only markers can be selected
        trace |= {"mode": "lines+markers", "marker": {"size": 4}}

    ticks = [(at, *tick) for at, scale in enumerate(scales) for tick in scale.ticks]
    first_objective = len(scales) - len(standings.objectives)
    gaps = [at for at, x in enumerate(scales) if any(n not in x.places for n in shown)]
    ticks += [(at, _UNSET, "not set" if at < first_objective else "infinite") for at in gaps]
    width = 20 if len(scales) > 5 else 32
    layout = {
        "xaxis": {
            "tickvals": list(range(len(scales))),
            "ticktext": [label(x.name, 36) for x in scales],
            "range": [-0.15, len(scales) - 0.45],
            "showgrid": False,
            "fixedrange": True,
        },
        "yaxis": {
            "visible": False,
            "range": [_UNSET * bool(gaps) - 0.05, 1.05],
            "fixedrange": True,
        },
        "shapes": [
            {"type": "line", "x0": at, "x1": at, "y0": 0, "y1": 1, "line": {"color": GREY}}
            for at in range(len(scales))
        ],
        "annotations": [{"x": x, "y": y, "text": label(text, width)} for x, y, text in ticks],
        "dragmode": "select",
        "meta": {"width": 110 * len(scales)},
    }
    return Chart("", data, layout, 480)
