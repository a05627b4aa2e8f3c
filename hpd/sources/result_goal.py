"""Finds whether lower or higher is better, for a function's result that comes with no goal."""

from hpd.model.trial import Trial
from hpd.protocol.metric_name_heuristics import goal_of
from hpd.protocol.spec import Goal

#: The topic of the note that nothing showed the goal.
ASSUMED = "assumed goal"
ASSUMED_TEXT = (
    "Nothing shows whether the function's result is to be low or high, so the lowest is best, as "
    "for Hydra's sweepers. If higher is better, submit with --goal maximize."
)


def find(names: list[str], trial: Trial, value: float) -> tuple[Goal, str] | None:
    """The goal and the name that shows it: one of the function's own `names` for its result, or
    that of a metric with the same value. None if there is none, or if they disagree."""
    if value not in (0, 0.5):  # which `-acc` and `1 - acc` may share with `acc`
        series = trial.metrics.items()
        names = names + [
            name for name, x in series if any(_shows(y, value) for y in (x.last, x.low, x.high))
        ]
    goals = {goal: name for name in names if (goal := goal_of(name))}
    return next(iter(goals.items())) if len(goals) == 1 else None


def _shows(reported: float, value: float) -> bool:
    """It may have been printed with fewer digits, or in percent."""
    rounded = (round(value * scale, digits) for scale in (1, 100) for digits in range(3, 9))
    return reported != 0 and reported in (value, round(value * 100, 2), *rounded)
