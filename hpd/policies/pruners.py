"""Decides at each report whether a trial trails the others by enough to be stopped.

A decision depends only on what is stored, so a restart changes none.
"""

import math
from bisect import bisect_right
from itertools import accumulate

from hpd.model.actions import Action, Judge
from hpd.model.records import Running, Series, Trial
from hpd.policies.rungs import Rungs, is_sampled
from hpd.protocol.attempts import Report
from hpd.protocol.spec import EarlyTerminate, Objective
from hpd.scheduler.state import Study

_GOLDEN = (math.sqrt(5) - 1) / 2


def cost(objective: Objective, value: float) -> float:
    """Lower is better."""
    return math.inf if math.isnan(value) else _signed(objective, value)


def judge(study: Study, trial: Trial, report: Report) -> list[Action]:
    """For a report of the series that ranks trials."""
    rule, objective = study.spec.early_terminate, study.spec.policy_objective
    assert rule is not None
    assert objective is not None
    attempt, series = trial.attempts[-1], trial.metrics[objective.name]
    if trial.phase != Running():
        return []
    passed = trial.resume.metrics.get(objective.name) if trial.resume and attempt.number else None
    if passed and not attempt.resumed and series.count <= passed.count:
        return []  # a baseline, before it resumes
    count, bracket = series.count, bracket_of(rule, trial.number)
    rungs, rung = Rungs(study, trial.number, bracket), _rung_for(rule, bracket, count)
    if rule.type == "median" and count < rule.min_iter:
        if count == rule.min_iter - 1:
            rungs.keep_warm_up(series.total)
        return rungs.saves
    # Between its own rungs, a trial may be at the progress of another trial's.
    if rung == count or (report.progress is not None and is_sampled(count)):
        rungs.enter(count, cost(objective, _entry(rule, series, rungs)), report.progress)
    if rung is None or (standing := _objection(rule, objective, series, rungs, rung)) is None:
        return rungs.saves
    rungs.keep_stop(report.progress)
    attempt.pruned_for = f"stopped by {rule.type} at report {count}: {standing}"
    trial.phase = Running("prune")
    return [*rungs.saves, Judge(trial.attempt_id, attempt.lease.node, is_pruned=True)]


def bracket_of(rule: EarlyTerminate, trial: int) -> int:
    """Ray draws each bracket e times as often as the next. This deals them in those shares."""
    edges = list(accumulate(math.exp(-bracket) for bracket in range(rule.brackets)))
    return bisect_right(edges, trial * _GOLDEN % 1 * edges[-1])


def _rung_for(rule: EarlyTerminate, bracket: int, count: int) -> int | None:
    """The rung at which a trial is compared when it makes this report, if any."""
    if rule.type == "median":
        return count if count == rule.min_iter or is_sampled(count) else None
    reached = [rung for rung in rule.rungs[bracket:] if rung <= count]
    # W&B goes on comparing a trial at its last rung, as other trials arrive there.
    if count in reached or (rule.type == "hyperband" and is_sampled(count)):
        return max(reached, default=None)
    return None


def _entry(rule: EarlyTerminate, series: Series, rungs: Rungs) -> float:
    """What other trials are compared with: the latest value, or the mean from `min_iter` on."""
    if rule.type != "median":
        return series.last
    if (warm_up := rungs.warm_up()) is None:
        return series.total / series.count
    return (series.total - warm_up) / (series.count - rule.min_iter + 1)


def _objection(
    rule: EarlyTerminate, objective: Objective, series: Series, rungs: Rungs, rung: int
) -> str | None:
    """Why the trial stops, if it does."""
    own, others = rungs.costs_at(rung)
    if own is None:
        return None  # so many have come since that the rung has forgotten it
    if rule.type != "asha" or rule.by_percentile:
        others = [x for x in others if math.isfinite(x)]  # as W&B and Ray do
    by_best = rule.type == "median" or (rule.type == "hyperband" and not rule.strict)
    if by_best:
        own = min(cost(objective, series.low), cost(objective, series.high))
    value = _signed(objective, own) if math.isfinite(own) else math.nan
    subject = f"{'its best ' * by_best}{objective.name} {value:.5g}"
    if rule.type == "median":
        if len(others) < rule.least_others or not _is_worse(own, median := _quantile(others, 0.5)):
            return None
        shown = f"{_signed(objective, median):.5g}"
        return f"{subject} is worse than {shown}, the median of {len(others)} other trials' means"
    ahead, total = sum(other < own for other in others), len(others) + 1
    if rule.type == "hyperband":
        trails = ahead > int(1 / rule.eta * total)
    elif rule.by_percentile:
        trails = bool(others) and _is_worse(own, _quantile(others, 1 / rule.eta))
    else:
        trails = ahead >= max(int(total / rule.eta), 1)
    where = f" at report {rung}" * (rung != series.count)
    return f"{subject} ranks {_ordinal(ahead + 1)} of {total}{where}" if trails else None


def _signed(objective: Objective, value: float) -> float:
    return value if objective.goal == "minimize" else -value


def _is_worse(own: float, limit: float) -> bool:
    """Rounding in a mean must not break a tie."""
    return own > limit and not math.isclose(own, limit, rel_tol=1e-12)


def _quantile(ordered: list[float], share: float) -> float:
    """Interpolated, as NumPy's is."""
    position = share * (len(ordered) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def _ordinal(number: int) -> str:
    last = 0 if 11 <= number % 100 <= 13 else number % 10
    return f"{number}{ {1: 'st', 2: 'nd', 3: 'rd'}.get(last, 'th') }"
