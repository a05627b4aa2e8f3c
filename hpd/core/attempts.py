"""Follows an attempt from its journal's entries to its trial's next state."""

import math

from msgspec.structs import replace

from hpd.core import drivers, keeping, measuring, results, retries, rounds, stopping
from hpd.core.actions import (
    Action,
    DropReports,
    Judge,
    Release,
    ReplaceReports,
    SaveReport,
    SaveRung,
    SaveStudy,
    SaveTrial,
    Tell,
)
from hpd.core.events import CodeChanged, Journaled, Lost
from hpd.core.notes import add_note
from hpd.core.records import Completed, Outcome, Paused, Phase, Pruned, Running, Series, Trial
from hpd.core.state import Clearing, State, Study
from hpd.protocol.attempts import (
    Asking,
    Checkpoint,
    Chosen,
    Concluded,
    Exit,
    Note,
    OutOfMemory,
    Pausing,
    Report,
    Resumed,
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
        case Report() as report if trial.phase != Running("prune"):
            _record(trial, report)
            keeping.take_report(study, trial, report.step)
            actions += [
                SaveReport(event.attempt, event.number, report),
                *_judge(study, trial, report),
            ]
        case Retract(name=name) if trial.phase != Running("prune"):
            earlier = trial.resume.metrics.get(name) if trial.resume and attempt.resumed else None
            trial.metrics.pop(name, None)
            trial.metrics |= {name: replace(earlier)} if earlier else {}
            actions.append(DropReports(event.attempt, name))
        case Asking():
            actions.append(
                Judge(event.attempt, attempt.lease.node, trial.phase == Running("prune"))
            )
        case Checkpoint() as checkpoint:
            actions += keeping.take_checkpoint(study, trial, checkpoint)
        case Resumed(step=step):
            attempt.resumed = True
            if trial.resume and trial.resume.step <= step:
                trial.metrics |= {name: replace(x) for name, x in trial.resume.metrics.items()}
                trial.step, trial.checkpoint = step, trial.resume.path
            actions.append(ReplaceReports(event.attempt, step))
        case Pausing() as pausing:
            attempt.paused = pausing
            if trial.resume and trial.step in (None, trial.resume.step):
                trial.resume = keeping.resumption(trial, trial.resume.path, trial.resume.step)
        case Stage(name="resumable" | "past resuming" as stage):
            attempt.is_resumable = stage == "resumable"
        case Note() as note:
            actions += add_note(study, note)
        case Usage() as usage:
            actions += measuring.take_usage(study, trial, usage, now)
            state.books.pop(attempt.lease.node, None)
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
        f"Trial {trial.shown_number} is the first to run other code; `hpctl trials` marks each."
    )
    return [SaveTrial(trial), *add_note(study, Note("changed", text))]


def _judge(study: Study, trial: Trial, report: Report) -> list[Action]:
    rule, objective = study.spec.early_terminate, study.spec.yardstick
    if not rule or not objective or objective.name not in report.values or study.is_driver(trial):
        return []
    attempt, series = trial.attempts[-1], trial.metrics[objective.name]
    if trial.phase != Running() or not stopping.is_rung(rule, trial.number, series.count):
        return []
    passed = trial.resume.metrics.get(objective.name) if trial.resume and attempt.number else None
    if passed and not attempt.resumed and series.count <= passed.count:
        return []  # a baseline, before it resumes
    attempt.pruned_for = stopping.objection(study, trial, series)
    save = SaveRung(study, stopping.rung_name(rule, trial.number, series.count))
    if attempt.pruned_for is None:
        return [save]
    trial.phase = Running("prune")
    return [save, Judge(trial.attempt_id, attempt.lease.node, is_pruned=True)]


def _record(trial: Trial, report: Report) -> None:
    if report.step is not None:
        trial.step = report.step
    for name, value in report.values.items():
        series = trial.metrics.setdefault(name, Series(value, value, value))
        series.last, series.count, series.total = value, series.count + 1, series.total + value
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
    state.release(study, trial)
    study.move(trial, phase)
    keeping.conclude(study, trial)
    if study.is_driver(trial):
        consequences = drivers.after_attempt(study, trial)
    else:
        has_shown_need = isinstance(phase, Completed | Pruned | Paused)
        measuring.conclude(study, trial, has_shown_need, state.watched_since or 0)
        results.count_in(study, trial)
        consequences = rounds.after_attempt(study, trial)
    if attempt.number and attempt.started and trial.metrics and not attempt.resumed:
        consequences.append(ReplaceReports(trial.attempt_id, None))
    consequences += keeping.tidy(study)
    return [
        SaveTrial(trial),
        SaveStudy(study),
        Release(trial.attempt_id, last),
        Tell(trial),
        *consequences,
    ]
