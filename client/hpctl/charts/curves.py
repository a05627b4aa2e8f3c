"""The learning curves: a chart for each metric that was reported more than once."""

import math
from collections.abc import Iterable
from itertools import chain, groupby, islice, pairwise
from operator import itemgetter

from hpctl.charts import figures
from hpctl.charts.colours import ORANGE, STATE_COLOURS
from hpctl.charts.figures import Chart, Json, Polyline, Section, axis, lines
from hpctl.charts.ranking import Ranking
from hpctl.export import study_data
from hpctl.export.distributions import is_number
from hpctl.export.study_data import Point

_MAX_TRIALS = 200
_ALWAYS_SHOWN = 20  # of the best
_MAX_METRICS = 24
_MAX_POINTS = 40_000  # in one chart
_MAX_CURVE_POINTS = 2000


def draw(ranking: Ranking) -> Section:
    section = Section("curves", "Learning curves", "No trial has reported a metric.")
    section.has_log_switch = True
    reporting = [n for n, trial in ranking.trials.items() if trial.metrics]
    if not reporting:
        return section
    names, numbers = _metrics(ranking), _trials_to_draw(ranking, reporting)
    limit = min(max(_MAX_POINTS // len(numbers), 4), _MAX_CURVE_POINTS)
    longest = 0
    for name in names[:_MAX_METRICS]:
        curves = {}
        for number, points in study_data.curves(ranking.data.study.id, name, numbers):
            start = list(islice(points, limit + 1))
            curves[number] = thin(chain(start, points), limit) if len(start) > limit else start
            longest = max(longest, len(start))
        if any(len(curve) > 1 for curve in curves.values()):
            section.charts.append(_chart(ranking, name, curves))
    if not section.charts:
        section.caption = (
            "No metric was reported more than once in a trial, so there are no curves."
        )
        return section
    section.caption = "Each trial's reports. NaN and infinity leave gaps."
    sampled = "Of {count} trials, {limit} are drawn: the best, and a sample."
    thinned = "Long curves are cut to {limit} points, keeping their peaks and dips."
    offered = "Only the first {limit} of {count} metrics are offered."
    section.note_limit(len(reporting), len(numbers), sampled)
    section.note_limit(longest, limit, thinned)
    section.note_limit(len(names), _MAX_METRICS, offered)
    return section


def _metrics(ranking: Ranking) -> list[str]:
    """The names of all metrics, with those that the study optimises first."""
    first = [x.name for x in (ranking.data.spec.policy_objective, *ranking.objectives) if x]
    reported = (name for trial in ranking.trials.values() for name in trial.metrics)
    return list(dict.fromkeys([*first, *reported]))


def _trials_to_draw(ranking: Ranking, reporting: list[int]) -> list[int]:
    best = {*ranking.ranked[:_ALWAYS_SHOWN], *(stage.trial for stage in ranking.best_ancestry)}
    rest = [n for n in reporting if n not in best]
    return [*best, *figures.sample(rest, max(_MAX_TRIALS - len(best), _ALWAYS_SHOWN))]


def _chart(ranking: Ranking, name: str, curves: dict[int, list[Point]]) -> Chart:
    def path(number: int, until: float = math.inf) -> Polyline:
        points = curves.get(number, [])
        if parent := ranking.trials[number].parent:  # A clone goes on from its donor's last report.
            points = [x for x in curves.get(parent.trial, []) if x[0] <= parent.step][-1:] + points
        return [(x, y if is_number(y) else None) for x, y in points if x <= until]

    paths = {number: path(number) for number in curves}
    data: list[Json] = []
    for state, colour in reversed(STATE_COLOURS.items()):
        own = [x for x in paths.items() if ranking.trials[x[0]].state == state]
        opacity = 0.9 if len(paths) < 6 else 0.55 if len(paths) < 60 else 0.35
        data.append(lines(state, own, line={"color": colour, "width": 1.3}, opacity=opacity))
        # A point between two gaps would be invisible as a line.
        isolated = [(number, [x]) for number, points in own for x in _isolated(points)]
        marker = {"color": colour, "size": 5}
        data.append(lines(state, isolated, mode="markers", marker=marker, showlegend=False))
        data[-2]["legendgroup"] = data[-1]["legendgroup"] = state
    if ranking.best_ancestry and len(ranking.trials) > 1:
        *ancestors, last = ranking.best_ancestry
        best = [(x.trial, path(x.trial, x.to_step or 0)) for x in ancestors]
        best.append((last.trial, path(last.trial)))
        data.append(lines(ranking.ancestry_label, best, line={"color": ORANGE, "width": 3}))
    has_steps = any(ranking.trials[number].step is not None for number in curves)
    steps = [x for points in paths.values() for x, _ in points]
    layout = {
        "xaxis": figures.counting_axis("step" if has_steps else "report", max(steps) - min(steps)),
        "yaxis": axis(name, (y for points in paths.values() for _, y in points)),
        "meta": {"point": ["step" if has_steps else "report", name]},
    }
    return Chart(name, data, layout, 440)


def _isolated(points: Polyline) -> Polyline:
    values = [None, *(y for _, y in points), None]
    return [
        point
        for point, before, after in zip(points, values, values[2:], strict=False)
        if before is None and after is None and point[1] is not None
    ]


def thin(points: Iterable[Point], limit: int) -> list[Point]:
    """Keeps both ends, and the lowest and highest point of each stretch, so no spike is lost.

    The curve is never held whole, and its length is not known beforehand. So whenever there are
    too many stretches, neighbours are merged, and the stretches that follow are twice as long.
    """
    points = iter(points)
    first = last = next(points)
    stretches: list[list[Point]] = []
    length = 2
    while stretch := list(islice(points, length)):
        stretches.append(_extremes(stretch) if length > 2 else stretch)
        last = stretch[-1]
        if len(stretches) == 2 * limit:
            stretches, length = _merged(stretches, limit), 2 * length
    kept = chain([first], *_merged(stretches, limit // 2 - 1), [last])
    return [point for point, _ in groupby(kept)]  # The last point may be an extreme too.


def _merged(stretches: list[list[Point]], count: int) -> list[list[Point]]:
    edges = figures.evenly_spaced(range(len(stretches) + 1), count + 1)
    return [_extremes(list(chain(*stretches[start:stop]))) for start, stop in pairwise(edges)]


def _extremes(stretch: list[Point]) -> list[Point]:
    """Its lowest and highest point, in their order. Without a finite value, it stays a gap."""
    finite = [point for point in stretch if math.isfinite(point[1])] or stretch[:1]
    low, high = min(finite, key=itemgetter(1)), max(finite, key=itemgetter(1))
    return [low] if low is high else sorted([low, high], key=finite.index)
