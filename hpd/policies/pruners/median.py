"""The median rule: a trial stops if its best is worse than the median of the others' means."""

from hpd.policies.pruners.base import Comparison, Pruner, is_worse, quantile


class Median(Pruner):
    uses_rungs = False
    remembers = 100  # since nearly every report is a rung

    def warm_up(self) -> int:
        return self.settings.min_iter - 1

    def score(self, last: float, mean: float) -> float:
        return mean

    def why_stop(self, trial: Comparison) -> str | None:
        others = trial.finite_others
        if len(others) < self.settings.least_others:
            return None
        if not is_worse(trial.best_cost, median := quantile(others, 0.5)):
            return None
        return (
            f"its best {trial.describe(trial.best_cost)} is worse than "
            f"{trial.objective.sign * median:.5g}, the median of {len(others)} other trials' means"
        )
