"""The learning curves: a chart for each metric that was reported more than once."""

import math
from itertools import pairwise

from hpctl.charts.drawing import (
    ORANGE,
    STATE_COLOURS,
    Chart,
    Json,
    Path,
    Section,
    axis,
    counting_axis,
    drawable,
    lines,
    sample,
    spread,
)
from hpctl.charts.ranking import Standings
from hpctl.export import snapshot
from hpctl.export.snapshot import Points

_MOST_TRIALS = 200
_SURELY_SHOWN = 20  # of the best
_MOST_METRICS = 24
_MOST_POINTS = 40_000  # in one chart
_MOST_IN_A_CURVE = 2000


def section(standings: Standings) -> Section:
    found = Section("curves", "Learning curves", "No trial has reported a metric.", has_scale=True)
    reporting = [n for n, trial in standings.trials.items() if trial.metrics]
    if not reporting:
        return found
    names, numbers = _metrics(standings), _chosen(standings, reporting)
    curves = snapshot.curves(standings.taken.study.id, names[:_MOST_METRICS], numbers)
    curves = {name: x for name, x in curves.items() if any(len(y) > 1 for y in x.values())}
    if not curves:
        found.caption = "No metric was reported more than once in a trial, so there are no curves."
        return found
    most = min(_MOST_POINTS // len(numbers), _MOST_IN_A_CURVE)
    found.charts = [_chart(standings, name, x, most) for name, x in curves.items()]
    found.caption = "Each trial's reports. NaN and infinity leave gaps."
    thinned = []
    if len(numbers) < len(reporting):
        thinned.append(
            f"Of {len(reporting):,} trials, {len(numbers)} are drawn: the best, and a sample."
        )
    if any(len(points) > most for x in curves.values() for points in x.values()):
        thinned.append(f"Long curves are cut to {most:,} points, keeping their peaks and dips.")
    if len(names) > _MOST_METRICS:
        thinned.append(f"Only the first {_MOST_METRICS} of {len(names):,} metrics are offered.")
    found.thinned = " ".join(thinned) or None
    return found


def _metrics(standings: Standings) -> list[str]:
    """Those that the study goes by come first."""
    first = [x.name for x in (standings.taken.spec.policy_objective, *standings.objectives) if x]
    reported = (name for trial in standings.trials.values() for name in trial.metrics)
    return list(dict.fromkeys([*first, *reported]))


def _chosen(standings: Standings, reporting: list[int]) -> list[int]:
    best = {*standings.ranked[:_SURELY_SHOWN], *(stage.trial for stage in standings.line)}
    rest = [n for n in reporting if n not in best]
    return [*best, *sample(rest, max(_MOST_TRIALS - len(best), _SURELY_SHOWN))]


def _chart(standings: Standings, name: str, curves: dict[int, Points], most: int) -> Chart:
    def path(number: int, until: float = math.inf) -> Path:
        points = curves.get(number, [])
        if parent := standings.trials[number].parent:  # it goes on from its donor's last report
            points = [x for x in curves.get(parent.trial, []) if x[0] <= parent.step][-1:] + points
        return [(x, drawable(y)) for x, y in thin([x for x in points if x[0] <= until], most)]

    paths = {number: path(number) for number in curves}
    data: list[Json] = []
    for state, colour in reversed(STATE_COLOURS.items()):
        own = [x for x in paths.items() if standings.trials[x[0]].state == state]
        opacity = 0.9 if len(paths) < 6 else 0.55 if len(paths) < 60 else 0.35
        data.append(lines(state, own, line={"color": colour, "width": 1.3}, opacity=opacity))
        # A line needs two points in a row.
        lone = [(number, [x]) for number, points in own for x in _lone(points)]
        marker = {"color": colour, "size": 5}
        data.append(lines(state, lone, mode="markers", marker=marker, showlegend=False))
        data[-2]["legendgroup"] = data[-1]["legendgroup"] = state
    if standings.line and len(standings.trials) > 1:
        *ancestors, last = standings.line
        best = [(x.trial, path(x.trial, x.to_step or 0)) for x in ancestors]
        best.append((last.trial, path(last.trial)))
        data.append(lines(standings.line_name, best, line={"color": ORANGE, "width": 3}))
    has_steps = any(standings.trials[number].step is not None for number in curves)
    steps = [x for points in paths.values() for x, _ in points]
    layout = {
        "xaxis": counting_axis("step" if has_steps else "report", max(steps) - min(steps)),
        "yaxis": axis(name, (y for points in paths.values() for _, y in points)),
        "meta": {"point": ["step" if has_steps else "report", name]},
    }
    return Chart(name, data, layout, 440)


def _lone(points: Path) -> Path:
    values = [None, *(y for _, y in points), None]
    return [
        point
        for point, before, after in zip(points, values, values[2:], strict=False)
        if before is None and after is None and point[1] is not None
    ]


def thin(points: Points, most: int) -> Points:
    """Keeps both ends, and the lowest and highest of each stretch, so that no spike is lost."""
    if len(points) <= most:
        return points
    kept = {0, len(points) - 1}
    for start, stop in pairwise(spread(range(len(points) + 1), most // 2)):
        stretch = [at for at in range(start, stop) if math.isfinite(points[at][1])] or [start]
        kept |= {pick(stretch, key=lambda at: points[at][1]) for pick in (min, max)}
    return [points[at] for at in sorted(kept)]
