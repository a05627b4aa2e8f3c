"""Follows what trials say of the files that they share: turns, void attempts, and the winner's."""

from msgspec.structs import replace

from hpd.model.actions import Action, PlaceFiles, ReplaceReports, SaveStudy
from hpd.model.reasons import TakesTurns
from hpd.model.records import Failed, Outcome, Phase, Running, Trial, Waiting
from hpd.protocol.attempts import Exit, Note
from hpd.scheduler import fresh_start
from hpd.scheduler.notes import add_note
from hpd.scheduler.state import Study

#: Each comes of another path, and a script has few.
_MOST_VOIDS = 10


def take_exit(study: Study, trial: Trial, exit: Exit) -> list[Action]:
    if study.is_driver(trial):
        return []
    study.progress.turns = exit.turns
    notes = [Note("turns", f"The {TakesTurns(path)}.") for path in exit.turns[:1]]
    actions = [action for note in notes for action in add_note(study, note)]
    if exit.void:
        actions += fresh_start.drop_progress(study, trial)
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
    front = study.progress.front
    return [PlaceFiles(study.id, front[0].trial if front else None)]


def take_placement(study: Study) -> list[Action]:
    study.is_placing_files = study.progress.has_files_to_place = False
    return [SaveStudy(study)]
