"""Asks trials to end at their next checkpoint: for a person, or for a study of higher priority."""

from hpd.model.actions import AskToPause
from hpd.model.study import Study
from hpd.model.study_record import Pause
from hpd.model.trial import Trial
from hpd.protocol.hardware import AttemptId
from hpd.scheduler import node_accounting, transitions
from hpd.scheduler.node_selection import fits
from hpd.scheduler.state import State


def pause(study: Study, why: str) -> None:
    study.record.paused = Pause(why)
    for trial in study.running.values():
        if trial is not study.idle_controller:
            _ask(study, trial, why)


def resume(study: Study) -> None:
    study.record.paused = None
    for trial in study.running.values():
        _ask(study, trial, None)


def preempt(state: State) -> None:
    """Makes room for the study that holds the reservation, with as few trials as will do."""
    if (reservation := state.reservation) is None:
        return
    owner, running = state.studies[reservation.study], state.running()
    chosen = {
        trial.attempt_id: (study, trial)
        for study, trial in running
        if study.spec.priority < owner.spec.priority and _could_pause(study, trial)
    }
    if not chosen:
        return
    accounts = node_accounting.accounts(state).values()
    leaving = {trial.attempt_id for _, trial in running if _is_leaving(trial)}
    leaving |= {ended.attempt for ended in state.unfreed}

    def is_enough(paused: set[AttemptId]) -> bool:
        gone = leaving | paused
        later = (account.without(lambda holder: holder.attempt in gone) for account in accounts)
        return fits(later, reservation.need)

    if not is_enough(set(chosen)):
        return
    for attempt in sorted(chosen, key=lambda x: (-chosen[x][0].spec.priority, x)):
        if is_enough(chosen.keys() - {attempt}):
            del chosen[attempt]
    for study, trial in chosen.values():
        _ask(study, trial, f"making room for {owner.spec.name}, which has a higher priority")


def _could_pause(study: Study, trial: Trial) -> bool:
    has_lease = trial is not study.idle_controller
    return has_lease and trial.attempt.is_resumable and not _is_leaving(trial)


def _is_leaving(trial: Trial) -> bool:
    return not trial.runs_on or bool(trial.attempt.pause_reason and trial.attempt.is_resumable)


def _ask(study: Study, trial: Trial, why: str | None) -> None:
    attempt = trial.attempt
    if attempt.pause_reason != why:
        attempt.pause_reason = why
        transitions.save(study, trial)
        transitions.emit(study, AskToPause(trial.attempt_id, attempt.lease.node, why is not None))
