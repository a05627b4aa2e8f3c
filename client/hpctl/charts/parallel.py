"""Parallel coordinates. Plotly's own need WebGL, which a remote desktop often lacks, and can't
say which trial a line is. So they are drawn as plain lines, on axes that all run from 0 to 1."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from optuna.distributions import CategoricalDistribution

from hpctl.charts.drawing import (
    GREY,
    ORANGE,
    Chart,
    Json,
    Path,
    Section,
    label,
    lines,
    sample,
    spread,
)
from hpctl.charts.ranking import Standings
from hpctl.export.space import Dimension, is_number, looks_logarithmic
from hpctl.terminal import phrases

_MOST_LINES = 500
_SURELY_SHOWN = 50  # of the best
_MOST_PRUNED = 200
_MOST_AXES = 30
_MOST_TICKS = 12
_UNSET = -0.12  # below the axis
#: Up to which share of the ranking, and how it is named and drawn.
_BANDS = (
    (0.1, "best 10%", "#e0457b", 0.9),
    (0.25, "best 25%", "#9a6fd8", 0.75),
    (0.5, "better half", "#3b9fd6", 0.6),
    (1.0, "worse half", GREY, 0.55),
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
    shown = ranked[:_SURELY_SHOWN] + sample(ranked[_SURELY_SHOWN:], _MOST_LINES - _SURELY_SHOWN)
    scales = [scale_of(x) for x in standings.varying[:_MOST_AXES]]
    for at, objective in enumerate(standings.objectives):
        values = {n: x[at] for n, x in standings.values.items() if is_number(x[at])}
        scales.append(_numeric(objective.name, values, looks_logarithmic(list(values.values()))))
    pruned = [n for n, trial in standings.trials.items() if trial.state == "pruned"]
    found.charts = [_chart(standings, scales, shown, sample(pruned, _MOST_PRUNED))]
    found.caption = (
        "A line for each trial. Drag a box over part of an axis to pick out the trials "
        "that pass through it, and double-click to let go."
    )
    if len(standings.objectives) > 1:
        found.caption += " The colours go by the first objective."
    thinned = []
    if len(shown) < len(ranked):
        thinned.append(
            f"Of {len(ranked):,} completed trials, {len(shown)} are drawn: the best "
            f"{_SURELY_SHOWN}, and a sample of the rest."
        )
    if len(pruned) > _MOST_PRUNED:
        thinned.append(f"Of {len(pruned):,} pruned trials, {_MOST_PRUNED} are drawn.")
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

    marks = _round_values(low, high, is_log)
    if all(type(x) is int for x in distinct):
        marks = [x for x in marks if x == round(x)]
    # The ends stand in where no round value is near them.
    ends = [x for x in (low, high) if all(abs(place(x) - place(y)) > 0.1 for y in marks)]
    ticks = [(place(x), f"{x:.12g}") for x in marks]
    digits = 3 + max(int(math.log10(max(abs(low), abs(high)) / (high - low))), 0)
    ticks += [(place(x), str(x) if type(x) is int else f"{x:.{digits}g}") for x in ends]
    return Scale(name + " (log)" * is_log, {n: place(x) for n, x in values.items()}, ticks)


def _round_values(low: float, high: float, is_log: bool) -> list[float]:
    if is_log and high > 10 * low:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        leads = (1, 2, 5) if len(powers) < 5 else (1,)
        marks = [float(f"{x}e{power}") for power in powers[:: 1 + len(powers) // 10] for x in leads]
    else:
        unit = 10.0 ** max(math.floor(math.log10(high - low)) - 1, -300)
        step = next(x * unit for x in (1, 2, 5, 10, 20) if (high - low) / (x * unit) <= 7)
        marks = [k * step for k in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return [x for x in marks if low <= x <= high]


def _chart(standings: Standings, scales: list[Scale], shown: list[int], pruned: list[int]) -> Chart:
    first_objective = len(scales) - len(standings.objectives)

    def paths(numbers: list[int], until: int | None = None) -> list[tuple[int, Path]]:
        axes = list(enumerate(scales[:until]))
        return [(n, [(at, x.places.get(n, _UNSET)) for at, x in axes]) for n in numbers]

    best = standings.best.number if standings.best else shown[0]
    share = {n: at / len(standings.ranked) for at, n in enumerate(standings.ranked)}
    data: list[Json] = []
    rest = [n for n in shown if n != best]
    for limit, name, colour, opacity in _BANDS:
        own, rest = [n for n in rest if share[n] < limit], [n for n in rest if share[n] >= limit]
        line = {"color": colour, "width": 1.4 if len(shown) < 100 else 0.8}
        data.insert(0, lines(name, paths(own), line=line, opacity=opacity))
    data.append(lines(f"best: trial {best}", paths([best]), line={"color": ORANGE, "width": 3.5}))
    dotted = {"color": GREY, "width": 0.8, "dash": "dot"}
    data.insert(0, lines("pruned", paths(pruned, first_objective), line=dotted, opacity=0.55))
    for trace in data:  # only markers can be selected
        trace |= {"mode": "lines+markers", "marker": {"size": 4}}

    ticks = [(at, *tick) for at, scale in enumerate(scales) for tick in scale.ticks]
    drawn = (point for trace in data for point in zip(trace["x"], trace["y"], strict=True))
    gaps = sorted({at for at, place in drawn if place == _UNSET})
    ticks += [(at, _UNSET, "not set" if at < first_objective else "infinite") for at in gaps]
    width = 20 if len(scales) > 5 else 32
    layout = {
        "xaxis": {
            "tickvals": list(range(len(scales))),
            "ticktext": [label(x.name, 36) for x in scales],
            "range": [-0.15, len(scales) - 0.6],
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
