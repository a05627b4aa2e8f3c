"""Follows what trials say of the files that they share, and has the winner's put in place."""

from hpd.model.actions import PlaceFiles, TruncateReports
from hpd.model.attempt import Outcome
from hpd.model.phase import Failed, Phase, Running, Waiting
from hpd.model.reasons import TakesTurns
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.wire_structs import Exit
from hpd.scheduler import checkpoint_retention, transitions

#: An attempt is void if it had another trial's file. Each comes of another path, and a script has
#: few.
_MOST_VOIDS = 10


def take_exit(study: Study, trial: Trial, exit: Exit) -> None:
    if study.is_controller(trial):
        return
    study.record.contested_paths = exit.turns
    if exit.turns:
        transitions.add_note(study, "turns", f"The {TakesTurns(exit.turns[0])}.")
    if exit.void:
        checkpoint_retention.drop_progress(study, trial)
        attempts = range(len(trial.attempts))
        transitions.emit(study, TruncateReports(study.id, trial.number, attempts, None))


def after_void(trial: Trial, exit: Exit) -> tuple[Outcome, Phase] | None:
    """None if the attempt counts."""
    if exit.void is None or trial.phase == Running("cancel"):
        return None
    trial.retries.voids += 1
    if trial.retries.voids < _MOST_VOIDS:
        return "interrupted", Waiting()
    reason = f"in each of {_MOST_VOIDS} attempts, {exit.void}. Keep that file in $HPD_TRIAL_DIR"
    return "failed", Failed(reason, own_fault=False, cause="external")


def place(study: Study) -> None:
    """The study ends only once its paths hold the winner's files."""
    if not study.is_placing_files:
        study.is_placing_files, front = True, study.record.front
        transitions.emit(study, PlaceFiles(study.id, front[0].trial if front else None))
