"""Which parameters set the best trials apart, by Optuna's PED-ANOVA, which needs only NumPy."""

import math
from bisect import bisect_left

import optuna
from optuna.distributions import BaseDistribution
from optuna.importance import PedAnovaImportanceEvaluator
from optuna.trial import create_trial

from hpctl.charts.colours import BLUE
from hpctl.charts.figures import Chart, Section, label, named_axis, sample
from hpctl.charts.ranking import Ranking
from hpctl.export.optuna_database import silenced

_MIN_TRIALS = 6
_RELIABLE_TRIALS = 50  # With fewer, the ranking is largely noise.
#: Optuna's default of a tenth leaves too few trials in a small study, and often ranks noise first.
_BEST_SHARE = 0.4
_MAX_TRIALS = 2000
_MAX_BARS = 30


def draw(ranking: Ranking) -> Section | None:
    if not ranking.objectives or len(ranking.chosen) < 2:
        return None
    section = Section("importance", "Parameter importance", "")
    if ranking.is_pbt:
        section.caption = "Under PBT a result comes from a whole schedule, so there is no ranking."
        return section
    judged = [n for n, x in ranking.trials.items() if n in ranking.values or x.state == "pruned"]
    if len(judged) < _MIN_TRIALS or len(ranking.values) < 2:
        section.caption = (
            f"This needs {_MIN_TRIALS} results. Pruned trials count, once two have completed."
        )
        return section
    numbers = sample(judged, _MAX_TRIALS)
    for i, objective in enumerate(ranking.objectives):
        if shares := importances(ranking, numbers, i):
            section.charts.append(_chart(objective.name, shares))
    if not section.charts:
        section.caption = "The results are too much alike to tell the parameters apart."
        return section
    section.caption = (
        "How much each parameter sets the better trials apart from the rest (PED-ANOVA)."
    )
    if len(judged) > len(ranking.values):
        section.caption += " Pruned trials count by their last report."
    if len(judged) < _RELIABLE_TRIALS:
        section.caption += f" With only {len(judged)} trials, take it as a hint."
    first_bars = "Only the {limit} parameters that matter most are drawn."
    sampled = "It rests on a sample of {limit} of {count} trials."
    section.note_limit(len(judged), _MAX_TRIALS, sampled)
    section.note_limit(len(ranking.chosen), _MAX_BARS, first_bars)
    return section


def importances(ranking: Ranking, numbers: list[int], objective: int) -> dict[str, float]:
    """Shares of 1, the largest first. Empty if the results don't single out any trials."""
    costs = {n: _cost(ranking, n, objective) for n in numbers}
    order = sorted(costs.values())
    # Only the order matters, and ranks have room for infinities.
    ranks = {n: bisect_left(order, cost) for n, cost in costs.items()}
    worst = max(ranks.values())
    ahead = sum(rank < worst for rank in ranks.values())
    if not ahead:
        return {}
    best = min(round(len(numbers) * _BEST_SHARE), ahead)
    with silenced():
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
        for number, rank in ranks.items():
            own = [x for x in ranking.chosen if number in x.values]
            params = {x.name: x.values[number] for x in own}
            distributions: dict[str, BaseDistribution] = {x.name: x.distribution for x in own}
            study.add_trial(create_trial(params=params, distributions=distributions, value=rank))
        # It is half a trial less, so that rounding up gives exactly that many.
        evaluator = PedAnovaImportanceEvaluator(target_quantile=(best - 0.5) / len(numbers))
        weights = evaluator.evaluate(study)
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()} if total > 1e-12 else {}


def _cost(ranking: Ranking, number: int, i: int) -> float:
    """A pruned trial goes by its last report: a poor one may complete just by being early."""
    if number in ranking.costs:
        return ranking.costs[number][i]
    objective = ranking.objectives[i]
    last = ranking.trials[number].metrics.get(objective.name, math.nan)
    return math.inf if math.isnan(last) else objective.sign * last


def _chart(objective: str, shares: dict[str, float]) -> Chart:
    names = list(shares)[:_MAX_BARS]
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [shares[name] for name in names],
        "y": list(range(len(names))),
        "text": [f"{shares[name]:.0%}" for name in names],
        "textposition": "outside",
        "cliponaxis": False,
        "marker": {"color": BLUE},
        "hoverinfo": "skip",
    }
    layout = {
        "xaxis": {"title": {"text": f"importance for {label(objective)}"}, "tickformat": ".0%"},
        "yaxis": named_axis({i: label(x) for i, x in enumerate(names)}, autorange="reversed"),
        "showlegend": False,
    }
    return Chart(objective, [bars], layout, 100 + 32 * len(names))
