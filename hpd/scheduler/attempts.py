"""Follows an attempt from its journal's entries to its trial's next state."""

from msgspec.structs import replace

from hpd.model.actions import (
    Action,
    Judge,
    Release,
    ReplaceReports,
    SaveReport,
    SaveSpec,
    SaveStudy,
    SaveTrial,
    Tell,
)
from hpd.model.events import InputsChanged, Journaled, Lost
from hpd.model.records import (
    Completed,
    Failed,
    Halt,
    Outcome,
    Paused,
    Phase,
    Pruned,
    Running,
    Trial,
)
from hpd.policies import pbt, pruners
from hpd.profiling import profiler
from hpd.protocol.attempts import (
    Asking,
    Checkpoint,
    Chosen,
    Concluded,
    Exit,
    Fault,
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
    Summary,
    Usage,
    Wanted,
)
from hpd.scheduler import (
    changed_inputs,
    checkpoint_retention,
    commands,
    divergence,
    fresh_start,
    objectives,
    results,
    retry,
    series,
    shared_files,
)
from hpd.scheduler.notes import add_note
from hpd.scheduler.state import Clearing, State, Study
from hpd.sources import script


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
            actions += changed_inputs.on_start(study, trial)
        case Report() as report if trial.phase != Running("prune"):
            actions += _take_report(study, trial, report, event.number)
        case Summary() as summary if trial.phase != Running("prune"):
            series.summarize(study.spec, trial, summary)
            if summary.weights == "changed" and trial.saved:
                trial.saved.is_current = False
            elif summary.weights == "restored":
                attempt.diverged = None
                checkpoint_retention.take_restored(study, trial, summary.origin)
        case Retract(name=name) if trial.phase != Running("prune"):
            actions += series.retract(trial, name)
        case Fault() as fault:
            attempt.fault = attempt.fault or fault
        case Asking():
            actions.append(
                Judge(event.attempt, attempt.lease.node, trial.phase == Running("prune"))
            )
        case Checkpoint() as checkpoint:
            actions += checkpoint_retention.take_checkpoint(study, trial, checkpoint)
        case Resumed(step=step):
            attempt.resumed = True
            if trial.resume and trial.resume.step <= step:
                trial.metrics |= {name: replace(x) for name, x in trial.resume.metrics.items()}
                trial.step, trial.checkpoint = step, trial.resume.path
                checkpoint_retention.take_resumption(study, trial, trial.resume)
            actions.append(ReplaceReports(event.attempt, step))
        case Pausing() as pausing:
            attempt.paused = pausing
            if trial.resume and trial.step in (None, trial.resume.step):
                trial.resume = checkpoint_retention.resumption(
                    trial, trial.resume.path, trial.resume.step
                )
        case Stage(name="resumable" | "past resuming" as stage):
            attempt.is_resumable = stage == "resumable"
        case Note(topic="read a changed input", text=path):
            actions += changed_inputs.on_late_read(study, trial, path)
        case Note() as note:
            actions += add_note(study, note)
        case Usage() as usage:
            actions += profiler.take_usage(study, trial, usage, now)
            state.books.pop(attempt.lease.node, None)
        case Stage(name="training"):
            attempt.use.trainer = True
        case Stage():
            attempt.use.exercised_at = now
        case OutOfMemory():
            actions += retry.on_out_of_memory(state, trial)
        case Searching() | Wanted() | Returning():
            actions += script.apply(state, study, trial, event.entry, now)
        case Chosen(params=params) if study.progress.driver:
            trial.params = params
        case Concluded() if study.progress.driver:
            attempt.concluded = event.entry
        case Exit() as exit:
            return _take_exit(state, study, trial, exit, now)
    return actions


def apply_loss(state: State, event: Lost, now: float) -> list[Action]:
    found = state.running_trial(event.attempt)
    if found is None:
        return []
    study, trial = found
    trial.attempts[-1].ended = max(now, trial.attempts[-1].started or now)
    return _close(state, study, trial, *retry.after_loss(trial, event), now)


def apply_refusal(state: State, event: InputsChanged, now: float) -> list[Action]:
    found = state.running_trial(event.attempt)
    actions = changed_inputs.on_refusal(*found, event.changes) if found else []
    return actions + apply_loss(state, Lost(event.attempt, "", blameless=True), now)


def _take_report(study: Study, trial: Trial, report: Report, number: int) -> list[Action]:
    divergence.watch(study.spec, trial, report)
    report, actions = series.record(study.spec, trial, report)
    actions.append(SaveReport(trial.attempt_id, number, report))
    checkpoint_retention.take_report(study, trial, report)
    if study.is_driver(trial):
        return actions
    actions += objectives.take_report(study, trial, report)
    if study.spec.early_terminate and objectives.may_prune(study, report):
        actions += pruners.judge(study, trial, report)
    return actions


def _take_exit(state: State, study: Study, trial: Trial, exit: Exit, now: float) -> list[Action]:
    attempt = trial.attempts[-1]
    attempt.ended, attempt.status = exit.at, exit.status
    if attempt.started:  # the clock may have been set since
        took = max(exit.at - attempt.started, 0) if exit.seconds is None else exit.seconds
        attempt.started = exit.at - took
    checkpoint_retention.take_files(study, trial, exit.files)
    actions = shared_files.take_exit(study, trial, exit)
    void = shared_files.after_void(trial, exit)
    outcome, phase = void or retry.after_exit(state, study, trial, exit)
    if outcome == "interrupted" and not void and retry.has_run_twice(study, trial, exit):
        actions += fresh_start.drop_progress(study, trial)
        study.spec = replace(study.spec, resources=replace(study.spec.resources, ranks=1))
        text = f"Trials now run as one process, as {retry.RAN_TWICE}. Those runs do not count."
        actions += [SaveSpec(study), *add_note(study, Note("ranks", text))]
    elif exit.is_duplicated and outcome == "completed":
        actions += add_note(study, Note("ranks", f"{retry.RAN_TWICE.capitalize()}."))
    return actions + _close(state, study, trial, outcome, phase, now)


def _stop_study(study: Study, trial: Trial, why: str) -> list[Action]:
    """Every other trial would fail in the same way, or give a result that means nothing."""
    why = f"stopped at trial {trial.shown_number}: {why}" if study.progress.budget != 1 else why
    if study.progress.driver:
        return script.give_up(study, why)
    study.progress.halt = study.progress.halt or Halt("failed", why)
    return [x for other in list(study.live.values()) for x in commands.cancel_trial(study, other)]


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
    checkpoint_retention.conclude(study, trial)
    if study.is_driver(trial):
        consequences = script.after_attempt(study, trial)
    else:
        has_shown_need = isinstance(phase, Completed | Pruned | Paused)
        profiler.conclude(study, trial, has_shown_need, state.watched_since or 0)
        results.count_in(study, trial)
        consequences = pbt.after_attempt(study, trial)
        if isinstance(phase, Completed):
            consequences += objectives.note_choice(study, trial)
        elif isinstance(phase, Failed) and phase.cause == "setup":
            consequences += _stop_study(study, trial, phase.reason)
    if attempt.number and attempt.started and trial.metrics and not attempt.resumed:
        consequences.append(ReplaceReports(trial.attempt_id, None))
    consequences += checkpoint_retention.tidy(study)
    return [
        SaveTrial(trial),
        SaveStudy(study),
        Release(trial.attempt_id, last),
        Tell(trial),
        *consequences,
    ]
