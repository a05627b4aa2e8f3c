"""Follows an attempt from its journal's entries to its trial's next state."""

import math

from hpd.core import results, verdict
from hpd.core.actions import Action, DropReports, Release, SaveReport, SaveStudy, SaveTrial, Tell
from hpd.core.events import Journaled, Lost
from hpd.core.records import Cancelled, Failed, Outcome, Phase, Running, Series, Trial, Waiting
from hpd.core.state import Clearing, State, Study
from hpd.protocol.attempts import Checkpoint, Exit, Note, Report, Retract, Start

#: A trial that keeps taking its shim down with it fails at this many lost attempts.
MOST_LOSSES = 3
_MOST_NOTES = 50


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
        case Exit() as exit:
            attempt.ended, attempt.status = exit.at, exit.status
            return _close(state, study, trial, *_judge(study, trial, exit), now)
    return actions


def apply_loss(state: State, event: Lost, now: float) -> list[Action]:
    found = state.running_trial(event.attempt)
    if found is None:
        return []
    study, trial = found
    trial.attempts[-1].ended = now
    if trial.phase == Running(cancelling=True):
        return _close(state, study, trial, "cancelled", Cancelled(), now)
    phase = Waiting() if event.blameless else _after_loss(trial, event.why)
    return _close(state, study, trial, "interrupted", phase, now)


def add_note(study: Study, note: Note) -> list[Action]:
    notes = study.progress.notes
    if note.topic in notes or len(notes) >= _MOST_NOTES:
        return []
    notes[note.topic] = note.text
    return [SaveStudy(study)]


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


def _judge(study: Study, trial: Trial, exit: Exit) -> tuple[Outcome, Phase]:
    if trial.phase == Running(cancelling=True) and (exit.stopped_for or exit.status):
        return "cancelled", Cancelled()
    if exit.stopped_for in ("signal", "request"):  # a shutdown, say, which is not the trial's fault
        return "interrupted", _after_loss(trial, "its shim was told to stop")
    phase = verdict.judge(study.spec, trial.metrics, exit)
    if isinstance(phase, Failed):
        return ("timeout" if exit.stopped_for else "failed"), phase
    return "completed", phase


def _after_loss(trial: Trial, why: str) -> Phase:
    trial.losses += 1
    if trial.losses < MOST_LOSSES:
        return Waiting()
    return Failed(f"interrupted {trial.losses} times: {why}")


def _close(
    state: State, study: Study, trial: Trial, outcome: Outcome, phase: Phase, now: float
) -> list[Action]:
    attempt = trial.attempts[-1]
    attempt.outcome = outcome
    for share in attempt.lease.cards:
        state.clearing[attempt.lease.node, share.uuid] = Clearing(now, share.unexplained)
    study.move(trial, phase)
    results.count_in(study, trial)
    return [
        SaveTrial(trial),
        SaveStudy(study),
        Release(trial.attempt_id, attempt.lease),
        Tell(trial),
    ]
