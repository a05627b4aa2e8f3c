"""Follows an attempt from its journal's entries to its trial's next state."""

from msgspec.structs import replace

from hpd.model.actions import SaveReport, Send, TruncateReports
from hpd.model.attempt import Outcome
from hpd.model.events import InputsChanged, Journaled, Lost
from hpd.model.phase import Completed, Failed, Paused, Phase, Pruned, Running
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.profiling import profiler
from hpd.protocol import wire_structs as entries
from hpd.protocol.wire_structs import Verdict
from hpd.scheduler import (
    changed_inputs,
    checkpoint_retention,
    checkpoint_scores,
    divergence,
    metric_series,
    objective_consistency,
    out_of_memory,
    results,
    retry,
    search_controller_leases,
    shared_files,
    transitions,
)
from hpd.scheduler.state import State


def apply(state: State, event: Journaled | InputsChanged | Lost, now: float) -> None:
    found = state.running_trial(event.attempt)
    if found is None:
        return
    study, trial = found
    attempt = trial.attempt
    if isinstance(event, Journaled):
        # After a restart a journal is read from its start.
        if event.number >= attempt.entries_applied:
            attempt.entries_applied = event.number + 1
            transitions.save(study, trial)
            _take_entry(state, study, trial, event, now)
        return
    if isinstance(event, InputsChanged):
        changed_inputs.on_refusal(study, trial, event.changes)
        event = Lost(event.attempt, "", blameless=True)
    attempt.ended = max(now, attempt.started or now)
    _close(state, study, trial, *retry.after_loss(trial, event), now)


def _take_entry(state: State, study: Study, trial: Trial, event: Journaled, now: float) -> None:
    attempt, is_pruned = trial.attempt, trial.phase == Running("prune")
    match entry := event.entry:
        case entries.Report() | entries.Summary() | entries.Retract() if is_pruned:
            pass  # what it says after that point does not count
        case entries.Checkpoint() if is_pruned or trial.phase == Running("oom"):
            pass  # nor does what it saves
        case entries.Report():
            _take_report(study, trial, entry, event.number)
        case entries.Start(at=at, cold=cold):
            attempt.started, attempt.cold_reason = at, cold
            changed_inputs.on_start(study, trial)
        case entries.Exit():
            _take_exit(state, study, trial, entry, now)
        case entries.Usage():
            profiler.take_usage(study, trial, entry, now)
            transitions.forget_account(state, attempt.lease.node)
        case entries.Summary():
            metric_series.summarize(study.spec, trial, entry)
            checkpoint_scores.take_summary(study, trial, entry)
            if entry.weights == "restored":
                attempt.diverged = None
        case entries.Retract(name=name, origin=origin):
            metric_series.retract(study, trial, name, origin)
        case entries.Fault():
            attempt.fault = attempt.fault or entry
        case entries.Asking():
            transitions.emit(study, Send(event.attempt, attempt.lease.node, Verdict(is_pruned)))
        case entries.Checkpoint():
            checkpoint_scores.take_checkpoint(study, trial, entry)
            checkpoint_retention.take_checkpoint(study, trial, entry)
        case entries.Resumed(step=step):
            _take_resume(study, trial, step)
        case entries.Pausing():
            attempt.paused = entry
            if trial.resume and trial.step in (None, trial.resume.step):
                checkpoint_scores.set_resume_point(trial, trial.resume.path, trial.resume.step)
        case entries.Stage(name="resumable" | "past resuming" as stage):
            attempt.is_resumable = stage == "resumable"
        case entries.Stage(name="training"):
            attempt.usage.has_trainer = True
        case entries.Stage():
            attempt.usage.evaluated_at = now
        case entries.Note(topic="read a changed input", text=path):
            changed_inputs.on_late_read(study, trial, path)
        case entries.Note():
            transitions.take_note(study, entry)
        case entries.OutOfMemory():
            out_of_memory.while_running(state, study, trial)
        case _:
            was_idle = trial is study.idle_controller
            study.source.on_entry(study, trial, entry)
            if trial is study.idle_controller and not was_idle:
                search_controller_leases.give_up_lease(state, study, trial, now)


def _take_report(study: Study, trial: Trial, report: entries.Report, number: int) -> None:
    divergence.watch(study.spec, trial, report)
    report = metric_series.record(study, trial, report)
    transitions.emit(study, SaveReport(trial.attempt_id, number, report))
    if not metric_series.is_aside(study.spec, trial, report):
        checkpoint_scores.take_report(study, trial, report)
    if not study.is_controller(trial):
        objective_consistency.take_report(study, trial, report)
        if objective_consistency.ranks_trials(study, report):
            study.policy.on_report(study, trial, report)


def _take_resume(study: Study, trial: Trial, step: int) -> None:
    attempt = trial.attempt
    attempt.resumed = True
    if trial.resume and trial.resume.step <= step:
        trial.metrics |= {name: replace(x) for name, x in trial.resume.metrics.items()}
        trial.step, trial.checkpoint = step, trial.resume.path
        checkpoint_scores.take_resume(study, trial, trial.resume)
    # An attempt that resumed has already dropped whatever earlier ones reported beyond its pause.
    pause = trial.attempts[-2].paused if attempt.number and trial.attempts[-2].resumed else None
    first = attempt.number - 1 if pause and pause.step <= step else 0
    earlier = range(first, attempt.number)
    transitions.emit(study, TruncateReports(study.id, trial.number, earlier, step))


def _take_exit(state: State, study: Study, trial: Trial, exit: entries.Exit, now: float) -> None:
    attempt = trial.attempt
    attempt.ended, attempt.status = exit.at, exit.status
    if attempt.started:  # the clock may have been set since
        took = max(exit.at - attempt.started, 0) if exit.seconds is None else exit.seconds
        attempt.started = exit.at - took
    checkpoint_retention.take_files(study, trial, exit.files)
    shared_files.take_exit(study, trial, exit)
    void = shared_files.after_void(trial, exit)
    outcome, phase = void or retry.after_exit(state, study, trial, exit)
    if outcome == "interrupted" and not void and retry.has_run_twice(study, trial, exit):
        checkpoint_retention.drop_progress(study, trial)
        one_rank = replace(study.spec.resources, ranks=1)
        transitions.set_spec(study, replace(study.spec, resources=one_rank))
        text = f"Trials now run as one process, as {retry.RAN_TWICE}. Those runs do not count."
        transitions.add_note(study, "ranks", text)
    elif exit.is_duplicated and outcome == "completed" and not study.is_controller(trial):
        transitions.add_note(study, "ranks", f"{retry.RAN_TWICE.capitalize()}.")
    _close(state, study, trial, outcome, phase, now)


def _close(
    state: State, study: Study, trial: Trial, outcome: Outcome, phase: Phase, now: float
) -> None:
    transitions.end_attempt(state, study, trial, outcome, phase, now)
    checkpoint_retention.conclude(study, trial)
    study.source.after_attempt(study, trial)
    if not study.is_controller(trial):
        has_shown_need = isinstance(phase, Completed | Pruned | Paused)
        profiler.conclude(study, trial, has_shown_need, state.watched_since or 0)
        results.count_in(study, trial)
        study.policy.after_attempt(study, trial)
        if isinstance(phase, Completed):
            objective_consistency.note_choice(study, trial)
        elif isinstance(phase, Failed) and phase.cause == "setup":
            # Every other trial would fail in the same way, or give a result that means nothing.
            where = f"stopped at trial {trial.shown_number}: " * (study.record.planned != 1)
            study.source.abort(study, where + phase.reason)
        if results.strands_trials(study):
            study.source.abort(study, results.why_hopeless(study))
    attempt = trial.attempt
    has_started_over = attempt.number and attempt.started and not attempt.resumed
    if has_started_over and trial.metrics:
        earlier = range(attempt.number)
        transitions.emit(study, TruncateReports(study.id, trial.number, earlier, None))
    checkpoint_retention.enforce_budget(study)
