"""Which parameters set the best trials apart, by Optuna's PED-ANOVA, which needs only NumPy."""

import math
from bisect import bisect_left

import optuna
from optuna.importance import PedAnovaImportanceEvaluator

from hpctl.charts.drawing import BLUE, Chart, Section, label, sample
from hpctl.charts.ranking import Standings
from hpctl.export.optuna_database import quietly

_FEWEST = 6
_SOUND = 50  # trials, below which chance has a large say
#: Optuna's default of a tenth leaves too few trials in a small study, and often ranks noise first.
_BEST = 0.4
_MOST_TRIALS = 2000
_MOST_BARS = 30


def section(standings: Standings) -> Section | None:
    if not standings.objectives or len(standings.varying) < 2:
        return None
    found = Section("importance", "Parameter importance", "")
    if standings.is_pbt:
        found.caption = "Under PBT a result comes from a whole schedule, so there is no ranking."
        return found
    judged = [
        n for n, x in standings.trials.items() if n in standings.values or x.state == "pruned"
    ]
    if len(judged) < _FEWEST or len(standings.values) < 2:
        found.caption = (
            f"This needs {_FEWEST} results. Pruned trials count, once two have completed."
        )
        return found
    numbers = sample(judged, _MOST_TRIALS)
    for at, objective in enumerate(standings.objectives):
        if shares := importances(standings, numbers, at):
            found.charts.append(_chart(objective.name, shares))
    if not found.charts:
        found.caption = "The results are too much alike to tell the parameters apart."
        return found
    found.caption = (
        "How much each parameter sets the better trials apart from the rest (PED-ANOVA)."
    )
    if len(judged) > len(standings.values):
        found.caption += " Pruned trials count by their last report."
    if len(judged) < _SOUND:
        found.caption += f" With only {len(judged)} trials, take it as a hint."
    thinned = []
    if len(numbers) < len(judged):
        thinned.append(f"It rests on a sample of {len(numbers):,} of {len(judged):,} trials.")
    if len(standings.varying) > _MOST_BARS:
        thinned.append(f"Only the {_MOST_BARS} parameters that matter most are drawn.")
    found.thinned = " ".join(thinned) or None
    return found


def importances(standings: Standings, numbers: list[int], objective: int) -> dict[str, float]:
    """Shares of 1, the largest first. Empty if the results don't single out any trials."""
    costs = {n: _cost(standings, n, objective) for n in numbers}
    order = sorted(costs.values())
    # Only the order matters, and ranks have room for infinities.
    ranks = {n: bisect_left(order, cost) for n, cost in costs.items()}
    worst = max(ranks.values())
    ahead = sum(rank < worst for rank in ranks.values())
    if not ahead:
        return {}
    best = min(round(len(numbers) * _BEST), ahead)
    with quietly():
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
        for number, rank in ranks.items():
            own = [x for x in standings.varying if number in x.values]
            study.add_trial(
                optuna.trial.create_trial(
                    params={x.name: x.values[number] for x in own},
                    distributions={x.name: x.distribution for x in own},
                    value=rank,
                )
            )
        # Half a trial less, so that rounding up gives exactly that many.
        evaluator = PedAnovaImportanceEvaluator(target_quantile=(best - 0.5) / len(numbers))
        weights = evaluator.evaluate(study)
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()} if total > 1e-12 else {}


def _cost(standings: Standings, number: int, at: int) -> float:
    """A pruned trial goes by its last report: a poor one may complete just by being early."""
    if number in standings.costs:
        return standings.costs[number][at]
    objective = standings.objectives[at]
    last = standings.trials[number].metrics.get(objective.name, math.nan)
    return math.inf if math.isnan(last) else last if objective.goal == "minimize" else -last


def _chart(objective: str, shares: dict[str, float]) -> Chart:
    names = list(shares)[:_MOST_BARS]
    rows = list(range(len(names)))
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [shares[name] for name in names],
        "y": rows,
        "text": [f"{shares[name]:.0%}" for name in names],
        "textposition": "outside",
        "cliponaxis": False,
        "marker": {"color": BLUE},
        "hoverinfo": "skip",
    }
    layout = {
        "xaxis": {"title": {"text": f"importance for {label(objective)}"}, "tickformat": ".0%"},
        "yaxis": {
            "tickvals": rows,
            "ticktext": [label(name) for name in names],
            "autorange": "reversed",
            "showgrid": False,
        },
        "showlegend": False,
    }
    return Chart(objective, [bars], layout, 100 + 32 * len(names))
