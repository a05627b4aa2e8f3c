"""Follows what trials say of the files that they share: turns, void attempts, and the winner's."""

from msgspec.structs import replace

from hpd.core.actions import Action, PlaceFiles, ReplaceReports, SaveStudy
from hpd.core.notes import add_note
from hpd.core.reasons import TakesTurns
from hpd.core.records import Failed, Outcome, Phase, Running, Trial, Waiting
from hpd.core.state import Study
from hpd.protocol.attempts import Exit, Note

#: Each comes of another path, and a script has few.
_MOST_VOIDS = 10


def take_exit(study: Study, trial: Trial, exit: Exit) -> list[Action]:
    progress = study.progress
    progress.has_files_to_place |= exit.has_written
    if study.is_driver(trial):
        return []
    progress.turns = exit.turns
    notes = [Note("turns", f"The {TakesTurns(path)}.") for path in exit.turns[:1]]
    actions = [action for note in notes for action in add_note(study, note)]
    if exit.void:
        trial.resume = trial.checkpoint = trial.saved = None
        trial.is_fresh = True
        actions.append(ReplaceReports(replace(trial.attempt_id, number=len(trial.attempts)), None))
    return actions


def after_void(trial: Trial, exit: Exit) -> tuple[Outcome, Phase] | None:
    """None if the attempt counts."""
    if exit.void is None or trial.phase == Running("cancel"):
        return None
    trial.setbacks.voids += 1
    if trial.setbacks.voids < _MOST_VOIDS:
        return "interrupted", Waiting()
    reason = f"in each of {_MOST_VOIDS} attempts, {exit.void}. Keep that file in $HPD_TRIAL_DIR"
    return "failed", Failed(reason, own_fault=False, cause="external")


def place(study: Study) -> list[Action]:
    """The study ends only once its paths hold the winner's files."""
    if study.is_placing_files:
        return []
    study.is_placing_files = True
    return [PlaceFiles(study.id, _winner(study))]


def take_placement(study: Study, winner: int | None) -> list[Action]:
    """It may have been extended or retried meanwhile."""
    study.is_placing_files = False
    study.progress.has_files_to_place = winner != _winner(study)
    return [SaveStudy(study)]


def _winner(study: Study) -> int | None:
    return study.progress.front[0].trial if study.progress.front else None
