"""The charts of a population: who was cloned from whom, and the parameters over the steps."""

from optuna.distributions import CategoricalDistribution

from hpctl.charts.drawing import (
    BLUE,
    GREY,
    ORANGE,
    Chart,
    Path,
    Section,
    axis,
    counting_axis,
    dots,
    label,
    lines,
    sample,
)
from hpctl.charts.parallel import scale_of
from hpctl.charts.ranking import Standings
from hpctl.export.space import Dimension
from hpd.protocol.views import TrialView

_MOST_TRIALS = 2000
_MOST_PARAMETERS = 24


def family(standings: Standings) -> Section | None:
    if not standings.is_pbt:
        return None
    trials = _shown(standings)
    lives: list[tuple[int, Path]] = [(x.number, _life(x, x.member or 0)) for x in trials]
    clones = [(x, x.parent) for x in trials if x.parent]
    reach = max(_span(x)[1] for x in trials)
    # Slanted, or the clones of one round would hide each other's.
    lean = min(reach / 40, standings.taken.spec.pbt.interval / 3 if standings.taken.spec.pbt else 0)
    links: list[tuple[int, Path]] = [
        (x.number, [(at.step - lean, standings.trials[at.trial].member), (at.step, x.member)])
        for x, at in clones
    ]
    starts = [(_span(x)[0], x.member or 0, x.number) for x in trials]
    data = [
        lines("a member trains", lives, line={"color": BLUE, "width": 2}, opacity=0.6),
        lines("takes a checkpoint", links, line={"color": GREY, "width": 1.2, "dash": "dot"}),
    ]
    if standings.line:
        best: Path = []
        for stage in standings.line:
            end = stage.from_step if stage.to_step is None else stage.to_step
            end_shown = end if stage is standings.line[-1] else end - lean
            best += [(stage.from_step, stage.member), (end_shown, stage.member)]
        line = {"color": ORANGE, "width": 4}
        data.append(lines(standings.line_name, [(0, best)], line=line, hoverinfo="skip"))
    data.append(dots("a trial begins", starts, color=BLUE))
    if len(trials) <= 80:
        numbers = [str(x.number) for x in trials]
        data[-1] |= {"mode": "markers+text", "text": numbers, "textposition": "top right"}
        data[-1]["cliponaxis"] = False
    members = 1 + max(x.member or 0 for x in trials)
    layout = {
        "xaxis": counting_axis("step", reach),
        "yaxis": axis("member")
        | {"range": [members - 0.5, -0.8], "dtick": 1 + members // 30, "showgrid": False},
    }
    caption = (
        "A row for each member. A clone is a new trial that goes on from its donor's checkpoint."
    )
    chart = Chart("", data, layout, min(150 + 36 * members, 800))
    return Section("ancestry", "PBT ancestry", caption, [chart], _thinned(standings))


def schedule(standings: Standings) -> Section | None:
    if not standings.is_pbt or not standings.varying:
        return None
    charts = [_schedule(standings, x) for x in standings.varying[:_MOST_PARAMETERS]]
    thinned = [_thinned(standings)]
    if len(standings.varying) > _MOST_PARAMETERS:
        thinned.append(f"Only the first {_MOST_PARAMETERS} parameters are offered.")
    caption = "The value that each trial trained with, from step to step."
    return Section(
        "schedule", "PBT schedule", caption, charts, " ".join(filter(None, thinned)) or None
    )


def _schedule(standings: Standings, dimension: Dimension) -> Chart:
    values, up = dimension.values, axis(dimension.name)
    if isinstance(dimension.distribution, CategoricalDistribution):
        scale = scale_of(dimension)
        values = scale.places
        up["tickvals"] = [place for place, _ in scale.ticks]
        up["ticktext"] = [label(text) for _, text in scale.ticks]
    elif dimension.distribution.log:
        up["type"] = "log"
    trials = [x for x in _shown(standings) if x.number in values]
    lives = [(x.number, _life(x, values[x.number])) for x in trials]
    data = [lines("other trials", lives, line={"color": BLUE, "width": 1.5}, opacity=0.5)]
    if standings.line:
        stages = [(x.trial, at) for x in standings.line for at in (x.from_step, x.to_step)]
        rows = [(at, values[n], n) for n, at in stages if at is not None and n in values]
        best = {"mode": "lines+markers", "line": {"color": ORANGE, "width": 3}}
        data.append(dots(standings.line_name, rows, size=5) | best)
    reach = max((_span(x)[1] for x in trials), default=0)
    return Chart(dimension.name, data, {"xaxis": counting_axis("step", reach), "yaxis": up}, 360)


def _span(trial: TrialView) -> tuple[int, int]:
    start = trial.parent.step if trial.parent else 0
    return start, max(trial.step or 0, start)


def _life(trial: TrialView, height: float) -> Path:
    return [(step, height) for step in _span(trial)]


def _shown(standings: Standings) -> list[TrialView]:
    return sample([x for x in standings.trials.values() if x.member is not None], _MOST_TRIALS)


def _thinned(standings: Standings) -> str | None:
    if len(standings.trials) <= _MOST_TRIALS:
        return None
    return (
        f"A sample of {_MOST_TRIALS:,} of the {len(standings.trials):,} trials is drawn, "
        "and the whole line of the best."
    )
