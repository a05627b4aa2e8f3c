"""Follows what trials say of the files that they share: turns, void attempts, and the winner's."""

from msgspec.structs import replace

from hpd.core.actions import Action, PlaceFiles, ReplaceReports, SaveStudy
from hpd.core.notes import add_note
from hpd.core.reasons import TakesTurns
from hpd.core.records import Running, Trial
from hpd.core.state import Study
from hpd.protocol.attempts import Exit, Note


def take_exit(study: Study, trial: Trial, exit: Exit) -> list[Action]:
    progress = study.progress
    progress.has_files_to_place |= exit.has_written
    if study.is_driver(trial):
        return []
    progress.turns = exit.turns[0] if exit.turns else None
    actions = (
        add_note(study, Note("turns", f"The {TakesTurns(x)}.")) if (x := progress.turns) else []
    )
    if is_void(trial, exit):
        trial.resume = trial.checkpoint = trial.saved = None
        actions.append(ReplaceReports(replace(trial.attempt_id, number=len(trial.attempts)), None))
    return actions


def is_void(trial: Trial, exit: Exit) -> bool:
    """Whether the trial is to run again from its start."""
    return exit.void is not None and trial.phase != Running("cancel")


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
