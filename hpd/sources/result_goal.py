"""Finds whether lower or higher is better, for a function's result that comes with no goal."""

from msgspec import Struct
from msgspec.structs import replace

from hpd.model.study import Study
from hpd.model.study_record import Leader
from hpd.model.trial import Trial
from hpd.protocol.metric_name_heuristics import goal_of
from hpd.protocol.spec import Goal
from hpd.scheduler import transitions

#: The topic of the note that nothing has shown the goal.
ASSUMED = "assumed goal"
#: `-acc` and `1 - acc` may have these values in common with `acc`.
_TELLING_NOTHING = (0, 0.5)


class ResultGoal(Struct):
    """The first result that can tell decides. Until then the lowest leads."""

    names: list[str]  # the function's own, for what it returns
    goal: Goal | None = None
    highest: tuple[float, int] | None = None  # of the results so far, with its trial negated

    def take(self, study: Study, trial: Trial, value: float) -> None:
        """Called before the result is ranked."""
        if self.goal:
            return
        # Any of its `return` statements may have run, so each must name a metric.
        goals = {goal: name for name in self.names if (goal := goal_of(name))}
        goals = goals if all(map(goal_of, self.names)) else {}
        if value not in _TELLING_NOTHING:
            goals |= _goals_of_equal_metrics(trial, value)
        elif not goals:
            self.highest = max(self.highest or (value, -trial.number), (value, -trial.number))
            return
        if len(goals) != 1:
            self.assume(study)
            return
        ((self.goal, name),) = goals.items()
        text = f"The function's result is its `{name}`, and so is {self.goal}d."
        transitions.add_note(study, "goal", f"{text} If that is wrong, submit with --goal.")
        if self.highest and self.goal == "maximize":
            study.record.front = [Leader(-self.highest[1], [-self.highest[0]])]
        self.apply(study)

    def assume(self, study: Study) -> None:
        if self.goal is None:
            self.goal = "minimize"
            text = (
                "Nothing shows whether the function's result is to be low or high, so the lowest "
                "is best, as in Hydra's sweepers. If higher is better, submit with --goal maximize."
            )
            transitions.add_note(study, ASSUMED, text)

    def apply(self, study: Study) -> None:
        if self.goal:
            objectives = [replace(x, goal=self.goal) for x in study.spec.objectives]
            transitions.set_spec(study, replace(study.spec, objectives=objectives))


def _goals_of_equal_metrics(trial: Trial, value: float) -> dict[Goal, str]:
    """A function returns a metric's last or best value. That may be printed rounded, or in %."""
    shown = {round(value * scale, digits) for scale in (1, 100) for digits in range(3, 9)}
    shown = {value, round(value * 100, 2), *shown} - {0}
    return {
        goal: name
        for name, series in trial.metrics.items()
        if (goal := goal_of(name))
        if shown & {series.last, series.high if goal == "maximize" else series.low}
    }
