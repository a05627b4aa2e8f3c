"""The charts of results: the best so far, and the Pareto front."""

import math
from itertools import combinations, islice

from hpctl.charts.drawing import (
    BLUE,
    GREY,
    ORANGE,
    Chart,
    Section,
    axis,
    counting_axis,
    dots,
    sample,
)
from hpctl.charts.ranking import Standings
from hpctl.export.space import is_number
from hpd.protocol.units import counted

_MOST_DOTS = 3000
_MOST_PAIRS = 15


def best_so_far(standings: Standings) -> Section | None:
    if not standings.objectives or len(standings.trials) < 2:
        return None
    section = Section("best", "Best so far", "No trial has completed.", has_scale=True)
    if not standings.values:
        return section
    section.charts = [_history(standings, at) for at in range(len(standings.objectives))]
    section.caption = f"Each trial's result, and the best up to it.{_infinities(standings)}"
    if len(standings.trials) > _MOST_DOTS:
        section.thinned = (
            f"The dots are a sample of {_MOST_DOTS:,} of the {len(standings.trials):,} "
            "trials, with each that set a record. The line takes in all."
        )
    return section


def _history(standings: Standings, at: int) -> Chart:
    objective = standings.objectives[at]
    values = {n: x[at] for n, x in standings.values.items() if is_number(x[at])}
    records: list[int] = []
    for number in values:
        if not records or standings.costs[number][at] < standings.costs[records[-1]][at]:
            records.append(number)
    shown = sorted({*sample(list(standings.trials), _MOST_DOTS), *records})
    completed = [(n, values[n], n) for n in shown if n in values]
    pruned = [
        (n, last, n)
        for n in shown
        if standings.trials[n].state == "pruned"
        and is_number(last := standings.trials[n].metrics.get(objective.name, math.nan))
    ]
    line = {
        "type": "scatter",
        "name": "best so far",
        "mode": "lines",
        "x": [*records, max(standings.trials)],
        "y": [values[n] for n in (*records, *records[-1:])],
        "line": {"color": ORANGE, "width": 2.5, "shape": "hv"},
        "hoverinfo": "skip",
    }
    data = [
        dots("pruned, at its last report", pruned, color=GREY, symbol="circle-open"),
        dots("completed", completed, color=BLUE, opacity=0.8),
        line,
    ]
    layout = {
        "xaxis": counting_axis("trial", len(standings.trials)),
        "yaxis": axis(objective.name, [y for _, y, _ in (*completed, *pruned)]),
    }
    return Chart(f"{objective.name} ({objective.goal})", data, layout)


def pareto_front(standings: Standings) -> Section | None:
    if len(standings.objectives) < 2:
        return None
    section = Section("pareto", "Pareto front", "No trial has completed.", has_scale=True)
    if not standings.values:
        return section
    pairs = combinations(range(len(standings.objectives)), 2)
    section.charts = [_pair(standings, *pair) for pair in islice(pairs, _MOST_PAIRS)]
    section.caption = (
        f"The front holds {counted(len(standings.front), 'trial')} that no other beats on every "
        f"objective.{_infinities(standings)}"
    )
    thinned = []
    if max(len(standings.front), len(standings.values) - len(standings.front)) > _MOST_DOTS:
        thinned.append(f"At most {_MOST_DOTS:,} trials on the front and as many off it are drawn.")
    if next(pairs, None):
        thinned.append(f"Only the first {_MOST_PAIRS} pairs of objectives are drawn.")
    section.thinned = " ".join(thinned) or None
    return section


def _pair(standings: Standings, across: int, up: int) -> Chart:
    def points(numbers: list[int]) -> list[tuple[float, float, int]]:
        rows = [(standings.values[n][across], standings.values[n][up], n) for n in numbers]
        return sample([row for row in rows if all(map(is_number, row))], _MOST_DOTS)

    front = points(standings.front)
    others = points(sorted(standings.values.keys() - set(standings.front)))
    leading = dots("on the front", front, color=ORANGE)
    if len(standings.objectives) == 2:  # with more, a front is no line in any two
        leading |= {"mode": "lines+markers", "line": {"width": 1.5, "shape": "hv", "dash": "dot"}}
    x, y = (standings.objectives[at] for at in (across, up))
    layout = {
        "xaxis": axis(f"{x.name} ({x.goal})", [row[0] for row in front + others]),
        "yaxis": axis(f"{y.name} ({y.goal})", [row[1] for row in front + others]),
    }
    data = [dots("beaten", others, color=BLUE, opacity=0.55), leading]
    return Chart(f"{y.name} against {x.name}", data, layout, 440)


def _infinities(standings: Standings) -> str:
    count = sum(not all(map(is_number, values)) for values in standings.values.values())
    return f" Not drawn: {counted(count, 'trial')} with an infinite value." if count else ""
