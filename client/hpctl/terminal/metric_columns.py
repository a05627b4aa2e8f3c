"""Chooses the metrics that a table shows beside a trial's result."""

from collections.abc import Iterable, Sequence

from hpd.protocol.metric_name_heuristics import bare
from hpd.protocol.spec import Objective
from hpd.protocol.views import TrialView


def last_report(trial: TrialView, name: str) -> float | None:
    """A failed trial has none, as a broken run may report the best of all."""
    return None if trial.state == "failed" else trial.metrics.get(name)


def result_or_last_report(trial: TrialView, objectives: Sequence[Objective]) -> list[float | None]:
    """One for each objective, even if a script's earlier search had more or fewer of them."""
    if trial.values:
        return [*trial.values, *[None] * len(objectives)][: len(objectives)]
    return [last_report(trial, objective.name) for objective in objectives]


def other_series(objectives: Sequence[Objective], trials: Iterable[TrialView]) -> list[str]:
    """Metrics that share an objective's name but rank nothing, as `eval_loss [test set]`. Or all,
    where trials complete with no result, as those of a Hydra function that returns no number."""
    trials, ranking = list(trials), {objective.name for objective in objectives}
    names = set(map(bare, ranking))
    reported = dict.fromkeys(name for trial in trials for name in trial.metrics)
    has_values = {bool(trial.values) for trial in trials if trial.state == "completed"}
    names |= set(map(bare, reported)) if objectives and has_values == {False} else set()
    return [name for name in reported if bare(name) in names and name not in ranking]
