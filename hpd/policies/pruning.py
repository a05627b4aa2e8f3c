"""Early stopping: at each report, the study's pruner says whether the trial trails too far.

A decision depends only on what is stored, so a restart changes none.
"""

import math
from bisect import bisect_right
from itertools import accumulate

from hpd.model.actions import Supervision
from hpd.model.phase import Pruned
from hpd.model.study import Policy, Study
from hpd.model.trial import Trial
from hpd.policies.pruners import PRUNERS
from hpd.policies.pruners.base import Comparison, is_sampled
from hpd.policies.rung_scores import Rungs
from hpd.protocol.wire_structs import Report
from hpd.scheduler import transitions
from hpd.scheduler.metric_series import cost
from hpd.scheduler.objective_consistency import may_prune

_GOLDEN = (math.sqrt(5) - 1) / 2


class Pruning(Policy, tag="pruning"):
    def supervision(self, study: Study) -> Supervision:
        return Supervision(is_judged=True)

    def on_report(self, study: Study, trial: Trial, report: Report) -> None:
        settings, objective = study.spec.early_terminate, study.spec.policy_objective
        assert settings is not None
        assert objective is not None
        if not trial.runs_on or _is_before_resuming(trial, objective.name):
            return
        pruner, series = PRUNERS[settings.type](settings), trial.metrics[objective.name]
        count, bracket = series.count, bracket_of(settings.brackets, trial.number)
        rungs = Rungs(study, trial.number, bracket, pruner.remembers)
        if count <= (warm_up := pruner.warm_up()):
            if count == warm_up:
                rungs.keep_warm_up(series.total)
            return
        rung = pruner.rung_at(count, bracket)
        # Between its own rungs, a trial may be at the progress of another trial's.
        if rung == count or (report.progress is not None and is_sampled(count)):
            skipped = rungs.warm_up()
            mean = (series.total - (skipped or 0)) / (count - (0 if skipped is None else warm_up))
            rungs.enter(count, cost(objective, pruner.score(series.last, mean)), report.progress)
        if rung is None or not may_prune(study, objective.name, report.origin):
            return
        own, others = rungs.costs_at(rung)
        if own is None:
            return  # so many have come since that the rung has forgotten it
        best = min(cost(objective, series.low), cost(objective, series.high))
        if why := pruner.why_stop(Comparison(objective, count, rung, own, best, others)):
            reason = f"stopped by {settings.type} at report {count}: {why}"
            transitions.prune(study, trial, Pruned(reason, report.progress))

    def forget(self, study: Study, trial: Trial) -> None:
        for name, table in self.tables.items():
            if table.pop(trial.number, None) is not None:
                transitions.save_table(study, name)


def bracket_of(brackets: int, trial: int) -> int:
    """Ray draws each bracket e times as often as the next. This deals them in those shares."""
    edges = list(accumulate(math.exp(-bracket) for bracket in range(brackets)))
    return bisect_right(edges, trial * _GOLDEN % 1 * edges[-1])


def _is_before_resuming(trial: Trial, metric: str) -> bool:
    """A script may evaluate a baseline before it loads the checkpoint that it was offered."""
    resume, attempt = trial.resume, trial.attempt
    if resume is None or resume.attempt == attempt.number or attempt.resumed:
        return False
    return metric in resume.metrics and trial.metrics[metric].count <= resume.metrics[metric].count
