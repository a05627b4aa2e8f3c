"""Asks trials to end at their next checkpoint: for a person, or for a study of higher priority."""

from hpd.model.actions import Action, AskToPause, SaveStudy, SaveTrial
from hpd.model.records import Lease, Running, Trial
from hpd.protocol.machine import AttemptId
from hpd.scheduler import accounting
from hpd.scheduler.node_selection import place
from hpd.scheduler.state import State, Study


def pause(study: Study, why: str) -> list[Action]:
    study.progress.paused = why
    trials = (trial for trial in study.running.values() if trial is not study.waiting_driver)
    return [SaveStudy(study), *(action for trial in trials for action in _ask(trial, why))]


def resume(study: Study) -> list[Action]:
    study.progress.paused = None
    trials = study.running.values()
    return [SaveStudy(study), *(action for trial in trials for action in _ask(trial, None))]


def preempt(state: State) -> list[Action]:
    """Makes room for the study that holds the reservation, with as few trials as will do."""
    reservation = state.reservation
    if reservation is None or reservation.need is None:
        return []
    owner = state.studies[reservation.study]
    candidates = [
        (study, trial)
        for study, trial, _ in state.leases()
        if study.spec.priority < owner.spec.priority
        and trial
        and trial.attempts[-1].is_resumable
        and trial is not study.waiting_driver
        and not _is_leaving(trial)
    ]
    if not candidates:
        return []
    books, need = accounting.accounts(state).values(), reservation.need
    leaving = {trial.attempt_id for _, trial, _ in state.leases() if trial and _is_leaving(trial)}
    leaving |= {gone.attempt for gone in state.clearing}

    def is_enough(gone: set[AttemptId]) -> bool:
        return isinstance(place((account.without(gone) for account in books), need), Lease)

    chosen = {trial.attempt_id: trial for _, trial in candidates}
    if not is_enough(leaving | chosen.keys()):
        return []
    for _, trial in sorted(candidates, key=lambda x: (-x[0].spec.priority, x[1].attempt_id)):
        if is_enough(leaving | (chosen.keys() - {trial.attempt_id})):
            del chosen[trial.attempt_id]
    why = f"making room for {owner.spec.name}, which has a higher priority"
    return [action for trial in chosen.values() for action in _ask(trial, why)]


def _is_leaving(trial: Trial) -> bool:
    attempt = trial.attempts[-1]
    return trial.phase != Running() or bool(attempt.pausing and attempt.is_resumable)


def _ask(trial: Trial, why: str | None) -> list[Action]:
    attempt = trial.attempts[-1]
    if attempt.pausing == why:
        return []
    attempt.pausing = why
    return [SaveTrial(trial), AskToPause(trial.attempt_id, attempt.lease.node, why is not None)]
