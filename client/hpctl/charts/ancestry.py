"""The charts of PBT: which trial was cloned from which, and the parameters over the steps."""

from optuna.distributions import CategoricalDistribution

from hpctl.charts import figures
from hpctl.charts.colours import BLUE, GREY, ORANGE
from hpctl.charts.figures import Chart, Polyline, Section, axis, dots, lines
from hpctl.charts.parallel_coordinates import scale_of
from hpctl.charts.ranking import Ranking
from hpctl.export.distributions import Dimension
from hpd.protocol.views import TrialView

_MAX_TRIALS = 2000
_MAX_PARAMETERS = 24
_SAMPLED = "A sample of {limit} of the {count} trials is drawn, and the whole line of the best."


def draw_family_tree(ranking: Ranking) -> Section | None:
    if not ranking.is_pbt:
        return None
    trials = _shown(ranking)
    segments = [(x.number, _segment(x, x.member or 0)) for x in trials]
    last_step = max(_span(x)[1] for x in trials)
    # The links are slanted, or those of one round would hide each other.
    pbt = ranking.data.spec.pbt
    slant = min(last_step / 40, pbt.interval / 3 if pbt else 0)
    links: list[tuple[int, Polyline]] = []
    for trial in trials:
        if trial.parent:
            step, donor = trial.parent.step, ranking.trials[trial.parent.trial]
            links.append((trial.number, [(step - slant, donor.member), (step, trial.member)]))
    starts = [(_span(x)[0], x.member or 0, x.number) for x in trials]
    data = [
        lines("a member trains", segments, line={"color": BLUE, "width": 2}, opacity=0.6),
        lines("takes a checkpoint", links, line={"color": GREY, "width": 1.2, "dash": "dot"}),
    ]
    if ranking.best_ancestry:
        best: Polyline = []
        for stage in ranking.best_ancestry:
            end = stage.from_step if stage.to_step is None else stage.to_step
            end_shown = end if stage is ranking.best_ancestry[-1] else end - slant
            best += [(stage.from_step, stage.member), (end_shown, stage.member)]
        line = {"color": ORANGE, "width": 4}
        data.append(lines(ranking.ancestry_label, [(0, best)], line=line, hoverinfo="skip"))
    data.append(dots("a trial begins", starts, color=BLUE))
    if len(trials) <= 80:
        numbers = [str(x.number) for x in trials]
        data[-1] |= {"mode": "markers+text", "text": numbers, "textposition": "top right"}
        data[-1]["cliponaxis"] = False
    members = 1 + max(x.member or 0 for x in trials)
    layout = {
        "xaxis": figures.counting_axis("step", last_step),
        "yaxis": axis("member")
        | {"range": [members - 0.5, -0.8], "dtick": 1 + members // 30, "showgrid": False},
    }
    caption = (
        "A row for each member. A clone is a new trial that goes on from its donor's checkpoint."
    )
    chart = Chart("", data, layout, min(150 + 36 * members, 800))
    section = Section("ancestry", "PBT ancestry", caption, [chart])
    section.note_limit(len(ranking.trials), _MAX_TRIALS, _SAMPLED)
    return section


def draw_schedule(ranking: Ranking) -> Section | None:
    if not ranking.is_pbt or not ranking.varying:
        return None
    charts = [_schedule(ranking, x) for x in ranking.varying[:_MAX_PARAMETERS]]
    caption = "The value that each trial trained with, from step to step."
    section = Section("schedule", "PBT schedule", caption, charts)
    offered = "Only the first {limit} parameters are offered."
    section.note_limit(len(ranking.trials), _MAX_TRIALS, _SAMPLED)
    section.note_limit(len(ranking.varying), _MAX_PARAMETERS, offered)
    return section


def _schedule(ranking: Ranking, dimension: Dimension) -> Chart:
    values, y_axis = dimension.values, axis(dimension.name)
    if isinstance(dimension.distribution, CategoricalDistribution):
        scale = scale_of(dimension)
        values = scale.positions
        y_axis["tickvals"] = [position for position, _ in scale.ticks]
        y_axis["ticktext"] = [figures.label(text) for _, text in scale.ticks]
    elif dimension.distribution.log:
        y_axis["type"] = "log"
    trials = [x for x in _shown(ranking) if x.number in values]
    segments = [(x.number, _segment(x, values[x.number])) for x in trials]
    data = [lines("other trials", segments, line={"color": BLUE, "width": 1.5}, opacity=0.5)]
    if ranking.best_ancestry:
        ends = [(x.trial, step) for x in ranking.best_ancestry for step in (x.from_step, x.to_step)]
        # None leaves a gap in the line, where a stage lacked the parameter.
        rows = [(step, values.get(n), n) for n, step in ends if step is not None]
        best = {"mode": "lines+markers", "line": {"color": ORANGE, "width": 3}}
        data.append(dots(ranking.ancestry_label, rows, size=5) | best)
    last_step = max((_span(x)[1] for x in trials), default=0)
    layout = {"xaxis": figures.counting_axis("step", last_step), "yaxis": y_axis}
    return Chart(dimension.name, data, layout, 360)


def _span(trial: TrialView) -> tuple[int, int]:
    start = trial.parent.step if trial.parent else 0
    return start, max(trial.step or 0, start)


def _segment(trial: TrialView, height: float) -> Polyline:
    return [(step, height) for step in _span(trial)]


def _shown(ranking: Ranking) -> list[TrialView]:
    return figures.sample([x for x in ranking.trials.values() if x.member is not None], _MAX_TRIALS)
