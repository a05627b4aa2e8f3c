"""Traces a PBT trial back through its donors, which gives the schedule that it was trained on."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from msgspec import Struct

from hpctl.export import csv_file
from hpctl.terminal import phrases
from hpd.protocol.connection import ask, collect
from hpd.protocol.errors import Refusal
from hpd.protocol.messages import GetStudy, ListTrials, Studies, Trials
from hpd.protocol.params import leaves
from hpd.protocol.views import StudyView, TrialView

_COLUMNS = ("trial", "member", "from_step", "to_step")


class Stage(Struct):
    """The steps that one trial added to a model, and the parameters that it trained with."""

    trial: int
    member: int | None
    from_step: int
    to_step: int | None  # None until it has reported a step
    params: dict[str, Any]


def trace(study: str, number: int | None) -> tuple[StudyView, list[Stage]]:
    """Oldest first. The default is the best trial, or the leader while none has completed."""
    (view,) = ask(GetStudy(study), Studies).studies
    pages = collect(ListTrials(str(view.id)), Trials)
    trials = {trial.number: trial for page in pages for trial in page.trials}
    if number is None:
        number = (view.best or leader(view, list(trials.values()))).number
    if number not in trials:
        raise Refusal(
            f"There is no trial {number} in {phrases.title(view)}. See: hpctl trials {view.id}"
        )
    return view, schedule(trials, number)


def schedule(trials: Mapping[int, TrialView], number: int) -> list[Stage]:
    trial = trials[number]
    stages = [_stage(trial, trial.step)]
    while parent := trial.parent:
        trial = trials[parent.trial]
        stages.append(_stage(trial, parent.step))
    return stages[::-1]


def _stage(trial: TrialView, to_step: int | None) -> Stage:
    from_step = trial.parent.step if trial.parent else 0
    return Stage(trial.number, trial.member, from_step, to_step, trial.params)


def leader(study: StudyView, trials: Sequence[TrialView]) -> TrialView:
    """By the latest reports. One that was replaced leads only if no other can."""
    for metric in study.metrics[:1]:
        sign = -1 if metric.goal == "maximize" else 1
        sound = (x for x in trials if x.state != "failed")
        if scored := [x for x in sound if math.isfinite(x.metrics.get(metric.name, math.nan))]:
            return min(
                scored,
                key=lambda x: (x.state == "pruned", sign * x.metrics[metric.name]),
            )
    raise Refusal(
        f"No trial of {phrases.title(study)} has a value to rank it by. "
        f"Wait for one, or name a trial: hpctl ancestry {study.id} TRIAL"
    )


def is_schedule(start: bytes) -> bool:
    return start.startswith(",".join(f'"{column}"' for column in _COLUMNS).encode())


def write_csv(stages: Sequence[Stage], file: TextIO) -> None:
    rows = [dict(leaves(stage.params)) for stage in stages]
    paths = list(dict.fromkeys(path for row in rows for path in row))
    header = list(_COLUMNS)
    for name in map(".".join, paths):
        while name in header:
            name = f"params.{name}"
        header.append(name)
    cells = (
        [*(getattr(stage, column) for column in _COLUMNS), *map(row.get, paths)]
        for stage, row in zip(stages, rows, strict=True)
    )
    csv_file.write(file, header, cells)
