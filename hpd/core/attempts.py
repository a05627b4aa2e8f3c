"""Follows an attempt from its journal's entries to its trial's next state."""

import math

from hpd.core import drivers, measuring, results, retries
from hpd.core.actions import (
    Action,
    DropReports,
    Release,
    SaveReport,
    SaveStudy,
    SaveTrial,
    Tell,
)
from hpd.core.events import CodeChanged, Journaled, Lost
from hpd.core.notes import add_note
from hpd.core.records import Completed, Outcome, Phase, Pruned, Series, Trial
from hpd.core.state import Clearing, State, Study
from hpd.protocol.attempts import (
    Checkpoint,
    Chosen,
    Concluded,
    Exit,
    Note,
    OutOfMemory,
    Report,
    Retract,
    Returning,
    Searching,
    Stage,
    Start,
    Usage,
    Wanted,
)


def apply_entry(state: State, event: Journaled, now: float) -> list[Action]:
    found = state.running_trial(event.attempt)
    if found is None:
        return []
    study, trial = found
    attempt = trial.attempts[-1]
    if event.number < attempt.entries:
        return []  # a journal is read from its start after a restart
    attempt.entries = event.number + 1
    actions: list[Action] = [SaveTrial(trial)]
    match event.entry:
        case Start(at=at, cold=cold):
            attempt.started, attempt.cold = at, cold
        case Report() as report:
            _record(trial, report)
            actions.append(SaveReport(event.attempt, event.number, report))
        case Retract(name=name):
            trial.metrics.pop(name, None)
            actions.append(DropReports(event.attempt, name))
        case Checkpoint(path=path):
            trial.checkpoint = path
        case Note() as note:
            actions += add_note(study, note)
        case Usage() as usage:
            actions += measuring.take_usage(study, trial, usage, now)
        case Stage(name="training"):
            attempt.use.trainer = True
        case Stage():
            attempt.use.exercised_at = now
        case OutOfMemory():
            actions += retries.on_out_of_memory(state, trial)
        case Searching() | Wanted() | Returning():
            actions += drivers.apply(state, study, trial, event.entry, now)
        case Chosen(params=params) if study.progress.driver:
            trial.params = params
        case Concluded() if study.progress.driver:
            attempt.concluded = event.entry
        case Exit() as exit:
            attempt.ended, attempt.status = exit.at, exit.status
            return _close(state, study, trial, *retries.after_exit(state, study, trial, exit), now)
    return actions


def apply_loss(state: State, event: Lost, now: float) -> list[Action]:
    found = state.running_trial(event.attempt)
    if found is None:
        return []
    study, trial = found
    trial.attempts[-1].ended = now
    return _close(state, study, trial, *retries.after_loss(trial, event), now)


def flag_change(state: State, event: CodeChanged) -> list[Action]:
    found = state.running_trial(event.attempt)
    if found is None:
        return []
    study, trial = found
    trial.attempts[-1].changed = event.files[:10]
    text = (
        f"{event.files[0]} has changed since the study was submitted, and hpd could not freeze it. "
        f"Trial {max(trial.number, 0)} is the first to run other code; `hpctl trials` marks each."
    )
    return [SaveTrial(trial), *add_note(study, Note("changed", text))]


def _record(trial: Trial, report: Report) -> None:
    if report.step is not None:
        trial.step = report.step
    for name, value in report.values.items():
        series = trial.metrics.setdefault(name, Series(value, value, value))
        series.last = value
        if value < series.low or math.isnan(series.low):
            series.low = value
        if value > series.high or math.isnan(series.high):
            series.high = value


def _close(
    state: State, study: Study, trial: Trial, outcome: Outcome, phase: Phase, now: float
) -> list[Action]:
    attempt = trial.attempts[-1]
    attempt.outcome = outcome
    driver = study.progress.driver
    last = driver.lease if driver and trial is study.waiting_driver else attempt.lease
    state.clearing += [
        Clearing(last.node, trial.attempt_id, study.label(trial), share, now)
        for share in last.cards
    ]
    study.move(trial, phase)
    if study.is_driver(trial):
        consequences = drivers.after_attempt(study, trial)
    else:
        consequences = []
        measuring.conclude(
            study, trial, isinstance(phase, Completed | Pruned), state.watched_since or 0
        )
        results.count_in(study, trial)
    return [
        SaveTrial(trial),
        SaveStudy(study),
        Release(trial.attempt_id, last),
        Tell(trial),
        *consequences,
    ]
