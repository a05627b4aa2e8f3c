"""Decides at each report whether a trial trails the others by enough to be stopped.

A decision depends only on what is stored, so a restart changes none.
"""

import math

from hpd.core.actions import Action, Judge, SaveRung
from hpd.core.records import Running, Series, Trial
from hpd.core.state import Study
from hpd.protocol.attempts import Report
from hpd.protocol.spec import EarlyTerminate, Objective

#: Trials that are remembered at each rung. The median rule has many rungs.
_MOST_KEPT, _MOST_KEPT_FOR_MEDIAN = 500, 100
_EVERY_REPORT_UNTIL = 32


def cost(objective: Objective, value: float) -> float:
    """Lower is better."""
    return math.inf if math.isnan(value) else value * (1 if objective.goal == "minimize" else -1)


def is_rung(rule: EarlyTerminate, trial: int, count: int) -> bool:
    if rule.type != "median":
        return count in rule.rungs[trial % rule.brackets :]
    # Later on, 16 times as the count doubles.
    gap = 1 if count <= _EVERY_REPORT_UNTIL else 2 ** (count.bit_length() - 5)
    return count == rule.min_iter or (count > rule.min_iter and count % gap == 0)


def rung_name(rule: EarlyTerminate, trial: int, count: int) -> str:
    return f"{trial % rule.brackets} {count}"


def judge(study: Study, trial: Trial, report: Report) -> list[Action]:
    """For a report of the series that ranks trials."""
    rule, objective = study.spec.early_terminate, study.spec.yardstick
    assert rule is not None
    assert objective is not None
    attempt, series = trial.attempts[-1], trial.metrics[objective.name]
    if trial.phase != Running() or not is_rung(rule, trial.number, series.count):
        return []
    passed = trial.resume.metrics.get(objective.name) if trial.resume and attempt.number else None
    if passed and not attempt.resumed and series.count <= passed.count:
        return []  # a baseline, before it resumes
    attempt.pruned_for = objection(study, trial, series)
    save = SaveRung(study, rung_name(rule, trial.number, series.count))
    if attempt.pruned_for is None:
        return [save]
    trial.phase = Running("prune")
    return [save, Judge(trial.attempt_id, attempt.lease.node, is_pruned=True)]


def objection(study: Study, trial: Trial, series: Series) -> str | None:
    """Enters the trial at the rung that it has reached, and says why it stops there, if it does."""
    rule, objective = study.spec.early_terminate, study.spec.yardstick
    assert rule is not None
    assert objective is not None
    last = cost(objective, series.last)
    best = min(cost(objective, series.low), cost(objective, series.high))
    rung = study.rungs.setdefault(rung_name(rule, trial.number, series.count), {})
    rung.pop(trial.number, None)
    others = sorted(rung.values())
    if rule.type == "median":
        rung[trial.number] = cost(objective, series.total / series.count)
        trails = len(others) >= rule.least_others and best > _median(others)
        standing = f"its best is behind the median of {len(others)} other trials' means"
    else:
        own = rung[trial.number] = best if rule.type == "hyperband" and not rule.strict else last
        ahead = sum(other < own for other in others)
        trails = ahead >= max(int(len(rung) / rule.eta), 1)
        standing = f"it is behind {ahead} of the {len(others)} other trials that got there"
    if len(rung) > (_MOST_KEPT_FOR_MEDIAN if rule.type == "median" else _MOST_KEPT):
        del rung[next(iter(rung))]
    where = f"at report {series.count} of {objective.name} ({series.last:.5g})"
    return f"stopped by {rule.type} {where}: {standing}" if trails else None


def _median(ordered: list[float]) -> float:
    """Importing `statistics` would slow the daemon's start."""
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2
