"""The rule that Weights & Biases calls hyperband."""

from hpd.policies.pruners.base import Comparison, Pruner, count_ahead, is_sampled


class Hyperband(Pruner):
    def rung_at(self, report: int, bracket: int) -> int | None:
        """It goes on comparing a trial at its last rung, as other trials arrive there."""
        reached = [rung for rung in self.settings.rungs[bracket:] if rung <= report]
        return max(reached, default=None) if report in reached or is_sampled(report) else None

    def why_stop(self, trial: Comparison) -> str | None:
        is_strict, others = self.settings.strict, trial.finite_others
        cost = trial.cost if is_strict else trial.best_cost
        if count_ahead(cost, others) <= int(1 / self.settings.eta * (len(others) + 1)):
            return None
        return "its best " * (not is_strict) + trial.describe_place(cost, others)
