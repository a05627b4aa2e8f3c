"""Which numbers stand beside a trial in a table, apart from its result."""

from collections.abc import Iterable, Sequence

from hpd.protocol.metric_names import bare
from hpd.protocol.spec import Objective
from hpd.protocol.views import TrialView


def so_far(trial: TrialView, name: str) -> float | None:
    """Its last report. A failed trial has none, as a broken run may report the best of all."""
    return None if trial.state == "failed" else trial.metrics.get(name)


def other_series(objectives: Sequence[Objective], trials: Iterable[TrialView]) -> list[str]:
    """Those that share an objective's name but rank nothing, such as `eval_loss [test set]`."""
    ranking = {objective.name for objective in objectives}
    names = set(map(bare, ranking))
    reported = dict.fromkeys(name for trial in trials for name in trial.metrics)
    return [name for name in reported if bare(name) in names and name not in ranking]
