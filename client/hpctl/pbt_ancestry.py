"""Traces a PBT trial back through its donors, which gives the schedule that it was trained on."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from hpctl import queries
from hpctl.terminal import phrases
from hpd.protocol.errors import Refusal
from hpd.protocol.views import StudyView, TrialView


class Stage(Struct):
    """The steps that one trial added to a model, and the parameters that it trained with."""

    trial: int
    member: int | None
    from_step: int
    to_step: int | None  # None until it has reported a step
    params: dict[str, Any]


def trace(study: str, number: int | None) -> tuple[StudyView, list[Stage]]:
    """Fetches a trial's schedule: by default the best's, or the leader's if none has completed."""
    view = queries.study(study)
    trials = {trial.number: trial for trial in queries.trials(view.id)}
    if number is None:
        number = (view.best or leader(view, list(trials.values()))).number
    if number not in trials:
        raise Refusal(
            f"There is no trial {number} in {phrases.title(view)}. See: hpctl trials {view.id}"
        )
    return view, schedule(trials, number)


def schedule(trials: Mapping[int, TrialView], number: int) -> list[Stage]:
    """The stages of the trial's ancestors, oldest first, and then its own."""
    stages, trial, to_step = [], trials[number], trials[number].step
    while parent := trial.parent:
        stages.append(Stage(trial.number, trial.member, parent.step, to_step, trial.params))
        trial, to_step = trials[parent.trial], parent.step
    return [Stage(trial.number, trial.member, 0, to_step, trial.params), *stages[::-1]]


def leader(study: StudyView, trials: Sequence[TrialView]) -> TrialView:
    """The trial whose last report is best. A replaced (pruned) one leads only if no other can."""
    if study.metrics:
        name, sign = study.metrics[0].name, study.metrics[0].sign
        reported = [x for x in trials if math.isfinite(x.metrics.get(name, math.nan))]
        if candidates := [x for x in reported if x.state != "failed"]:
            return min(candidates, key=lambda x: (x.state == "pruned", sign * x.metrics[name]))
    raise Refusal(
        f"No trial of {phrases.title(study)} has a value to rank it by. "
        f"Wait for one, or name a trial: hpctl ancestry {study.id} TRIAL"
    )
