"""The charts of the trials' results: the best so far, and the Pareto front."""

import math
from itertools import combinations

from hpctl.charts.colours import BLUE, GREY, ORANGE
from hpctl.charts.figures import Chart, Section, axis, counting_axis, dots, sample, trace
from hpctl.charts.ranking import Ranking
from hpctl.export.distributions import is_number
from hpd.protocol.units import counted

_MAX_DOTS = 3000
_MAX_PAIRS = 15


def draw_best_so_far(ranking: Ranking) -> Section | None:
    if not ranking.objectives or len(ranking.trials) < 2:
        return None
    section = Section("best", "Best so far", "No trial has completed.", has_log_switch=True)
    if not ranking.values:
        return section
    section.charts = [_history(ranking, i) for i in range(len(ranking.objectives))]
    section.caption = f"Each trial's result, and the best up to it.{_note_on_infinities(ranking)}"
    sampled = "The dots are a sample of {limit} of the {count} trials, with each that set a record."
    section.note_limit(len(ranking.trials), _MAX_DOTS, f"{sampled} The line takes in all.")
    return section


def _history(ranking: Ranking, i: int) -> Chart:
    objective = ranking.objectives[i]
    values = {n: x[i] for n, x in ranking.values.items() if is_number(x[i])}
    records: list[int] = []
    for number in values:
        if not records or ranking.costs[number][i] < ranking.costs[records[-1]][i]:
            records.append(number)
    shown = sorted({*sample(list(ranking.trials), _MAX_DOTS), *records})
    completed = [(n, values[n], n) for n in shown if n in values]
    stopped = (ranking.trials[n] for n in shown if ranking.trials[n].state == "pruned")
    last_reports = {x.number: x.metrics.get(objective.name, math.nan) for x in stopped}
    pruned = [(n, value, n) for n, value in last_reports.items() if is_number(value)]
    steps = [(n, values[n], n) for n in records]
    steps += [(max(ranking.trials), value, n) for _, value, n in steps[-1:]]
    line = {"color": ORANGE, "width": 2.5, "shape": "hv"}
    data = [
        dots("pruned, at its last report", pruned, color=GREY, symbol="circle-open"),
        dots("completed", completed, color=BLUE, opacity=0.8),
        trace("best so far", steps, mode="lines", line=line, hoverinfo="skip"),
    ]
    layout = {
        "xaxis": counting_axis("trial", len(ranking.trials)),
        "yaxis": axis(objective.name, [y for _, y, _ in (*completed, *pruned)]),
    }
    return Chart(f"{objective.name} ({objective.goal})", data, layout)


def draw_pareto_front(ranking: Ranking) -> Section | None:
    if len(ranking.objectives) < 2:
        return None
    section = Section("pareto", "Pareto front", "No trial has completed.", has_log_switch=True)
    if not ranking.values:
        return section
    pairs = list(combinations(range(len(ranking.objectives)), 2))
    section.charts = [_pair(ranking, *pair) for pair in pairs[:_MAX_PAIRS]]
    section.caption = (
        f"The front holds {counted(len(ranking.front), 'trial')} that no other beats on every "
        f"objective.{_note_on_infinities(ranking)}"
    )
    sampled = "At most {limit} trials on the front and as many off it are drawn."
    first_pairs = "Only the first {limit} pairs of objectives are drawn."
    beaten = len(ranking.values) - len(ranking.front)
    section.note_limit(max(len(ranking.front), beaten), _MAX_DOTS, sampled)
    section.note_limit(len(pairs), _MAX_PAIRS, first_pairs)
    return section


def _pair(ranking: Ranking, x_index: int, y_index: int) -> Chart:
    def points(numbers: list[int]) -> list[tuple[float, float, int]]:
        rows = [(ranking.values[n][x_index], ranking.values[n][y_index], n) for n in numbers]
        return sample([row for row in rows if all(map(is_number, row))], _MAX_DOTS)

    front = points(ranking.front)
    others = points(sorted(ranking.values.keys() - set(ranking.front)))
    leading = dots("on the front", front, color=ORANGE)
    if len(ranking.objectives) == 2:  # With more, the front doesn't form a line in any two.
        leading |= {"mode": "lines+markers", "line": {"width": 1.5, "shape": "hv", "dash": "dot"}}
    x, y = (ranking.objectives[i] for i in (x_index, y_index))
    layout = {
        "xaxis": axis(f"{x.name} ({x.goal})", [row[0] for row in front + others]),
        "yaxis": axis(f"{y.name} ({y.goal})", [row[1] for row in front + others]),
    }
    data = [dots("beaten", others, color=BLUE, opacity=0.55), leading]
    return Chart(f"{y.name} against {x.name}", data, layout, 440)


def _note_on_infinities(ranking: Ranking) -> str:
    count = sum(not all(map(is_number, values)) for values in ranking.values.values())
    return f" Not drawn: {counted(count, 'trial')} with an infinite value." if count else ""
