"""The parallel coordinates, drawn as plain lines on axes that all run from 0 to 1.

Plotly's own need WebGL, which a remote desktop often lacks, and can't say which trial a line is.
"""

import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from optuna.distributions import CategoricalDistribution

from hpctl.charts import figures
from hpctl.charts.colours import GREY, ORANGE
from hpctl.charts.figures import Chart, Json, Polyline, Section, label, lines, named_axis, sample
from hpctl.charts.ranking import Ranking
from hpctl.export.distributions import Dimension, is_number, looks_logarithmic
from hpctl.terminal import phrases

_MAX_LINES = 500
_ALWAYS_SHOWN = 50  # of the best
_MAX_PRUNED = 200
_MAX_AXES = 30
_MAX_TICKS = 12
_UNSET = -0.12  # where a missing value is drawn, below the axis
#: Each band's share of the ranking, its name, its colour and its opacity.
_BANDS = (
    (0.1, "best 10%", "#e0457b", 0.9),
    (0.25, "best 25%", "#9a6fd8", 0.75),
    (0.5, "better half", "#3b9fd6", 0.6),
    (1.0, "worse half", GREY, 0.55),
)


class Scale(Struct):
    """Where each trial's value lies on an axis from 0 to 1."""

    name: str
    positions: dict[int, float]
    ticks: list[tuple[float, str]]


def draw(ranking: Ranking) -> Section | None:
    if not ranking.objectives or not ranking.varying:
        return None
    section = Section("parallel", "Parallel coordinates", "No trial has completed.")
    ranked = ranking.ranked
    if not ranked:
        return section
    shown = ranked[:_ALWAYS_SHOWN] + sample(ranked[_ALWAYS_SHOWN:], _MAX_LINES - _ALWAYS_SHOWN)
    scales = [scale_of(x) for x in ranking.varying[:_MAX_AXES]]
    for i, objective in enumerate(ranking.objectives):
        values = {n: x[i] for n, x in ranking.values.items() if is_number(x[i])}
        scales.append(_numeric(objective.name, values, looks_logarithmic(list(values.values()))))
    pruned = [n for n, trial in ranking.trials.items() if trial.state == "pruned"]
    section.charts = [_chart(ranking, scales, shown, sample(pruned, _MAX_PRUNED))]
    section.caption = (
        "A line for each trial. Drag a box over part of an axis to pick out the trials "
        "that pass through it, and double-click to let go."
    )
    if len(ranking.objectives) > 1:
        section.caption += " The colours go by the first objective."
    which = f"the best {_ALWAYS_SHOWN}, and a sample of the rest."
    sampled = "Of {count} completed trials, {limit} are drawn: " + which
    first_axes = "Only the first {limit} parameters are drawn."
    section.note_limit(len(ranked), len(shown), sampled)
    section.note_limit(len(pruned), _MAX_PRUNED, "Of {count} pruned trials, {limit} are drawn.")
    section.note_limit(len(ranking.varying), _MAX_AXES, first_axes)
    return section


def scale_of(dimension: Dimension) -> Scale:
    distribution = dimension.distribution
    if not isinstance(distribution, CategoricalDistribution):
        return _numeric(dimension.name, dimension.values, distribution.log)
    choices: list[Any] = list(distribution.choices)
    if all(map(is_number, choices)):
        choices.sort()
    last = len(choices) - 1
    positions = {x: i / last if last else 0.5 for i, x in enumerate(choices)}
    ticks = [(positions[x], phrases.value(x)) for x in figures.evenly_spaced(choices, _MAX_TICKS)]
    return Scale(dimension.name, {n: positions[x] for n, x in dimension.values.items()}, ticks)


def _numeric(name: str, values: Mapping[int, float], is_log: bool) -> Scale:
    distinct = sorted(set(values.values()))
    if len(distinct) < 2:
        return Scale(name, dict.fromkeys(values, 0.5), [(0.5, phrases.value(x)) for x in distinct])
    low, high = distinct[0], distinct[-1]
    is_log = is_log and math.log(low) < math.log(high)
    start, end = (math.log(low), math.log(high)) if is_log else (low, high)

    def position(value: float) -> float:
        return round(((math.log(value) if is_log else value) - start) / (end - start), 4)

    marks = _round_values(low, high, is_log)
    if all(type(x) is int for x in distinct):
        marks = [x for x in marks if x == round(x)]
    # The ends stand in where no round value is near them.
    ends = [x for x in (low, high) if all(abs(position(x) - position(y)) > 0.1 for y in marks)]
    ticks = [(position(x), f"{x:.12g}") for x in marks]
    digits = 3 + max(int(math.log10(max(abs(low), abs(high)) / (high - low))), 0)
    ticks += [(position(x), str(x) if type(x) is int else f"{x:.{digits}g}") for x in ends]
    return Scale(name + " (log)" * is_log, {n: position(x) for n, x in values.items()}, ticks)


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


def _chart(ranking: Ranking, scales: list[Scale], shown: list[int], pruned: list[int]) -> Chart:
    first_objective = len(scales) - len(ranking.objectives)

    def paths(numbers: list[int], until: int | None = None) -> list[tuple[int, Polyline]]:
        axes = list(enumerate(scales[:until]))
        return [(n, [(i, x.positions.get(n, _UNSET)) for i, x in axes]) for n in numbers]

    best = ranking.best.number if ranking.best else shown[0]
    share = {n: i / len(ranking.ranked) for i, n in enumerate(ranking.ranked)}
    data: list[Json] = []
    rest = [n for n in shown if n != best]
    for limit, name, colour, opacity in _BANDS:
        own, rest = [n for n in rest if share[n] < limit], [n for n in rest if share[n] >= limit]
        line = {"color": colour, "width": 1.4 if len(shown) < 100 else 0.8}
        data.insert(0, lines(name, paths(own), line=line, opacity=opacity))
    data.append(lines(f"best: trial {best}", paths([best]), line={"color": ORANGE, "width": 3.5}))
    dotted = {"color": GREY, "width": 0.8, "dash": "dot"}
    data.insert(0, lines("pruned", paths(pruned, first_objective), line=dotted, opacity=0.55))
    for trace in data:  # Plotly can select only markers.
        trace |= {"mode": "lines+markers", "marker": {"size": 4}}

    ticks = [(i, *tick) for i, scale in enumerate(scales) for tick in scale.ticks]
    drawn = (point for trace in data for point in zip(trace["x"], trace["y"], strict=True))
    gaps = sorted({i for i, position in drawn if position == _UNSET})
    ticks += [(i, _UNSET, "not set" if i < first_objective else "infinite") for i in gaps]
    width = 20 if len(scales) > 5 else 32
    names = {i: label(x.name, 36) for i, x in enumerate(scales)}
    bottom = _UNSET if gaps else 0
    layout = {
        "xaxis": named_axis(names, range=[-0.15, len(scales) - 0.6], fixedrange=True),
        "yaxis": {"visible": False, "range": [bottom - 0.05, 1.05], "fixedrange": True},
        "shapes": [
            {"type": "line", "x0": i, "x1": i, "y0": 0, "y1": 1, "line": {"color": GREY}}
            for i in range(len(scales))
        ],
        "annotations": [{"x": x, "y": y, "text": label(text, width)} for x, y, text in ticks],
        "dragmode": "select",
        "meta": {"width": 110 * len(scales)},
    }
    return Chart("", data, layout, 480)
