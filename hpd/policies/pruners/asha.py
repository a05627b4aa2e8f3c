"""Asynchronous successive halving: at each rung, about the best one in `eta` goes on."""

from hpd.policies.pruners.base import Comparison, Pruner, count_ahead, is_worse, quantile


class Asha(Pruner):
    def why_stop(self, trial: Comparison) -> str | None:
        eta = self.settings.eta
        if self.settings.by_percentile:  # as Ray cuts
            others = trial.finite_others
            trails = bool(others) and is_worse(trial.cost, quantile(others, 1 / eta))
        else:  # as Optuna does
            others = trial.others
            trails = count_ahead(trial.cost, others) >= max(int((len(others) + 1) / eta), 1)
        return trial.describe_place(trial.cost, others) if trails else None
