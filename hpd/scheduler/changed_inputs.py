"""Pauses a study when something that its trials use, and that can't be frozen, has changed.

Each state of those inputs has a number. A node starts no attempt whose inputs differ from its
record for that number, so going on knowingly is to count up.
"""

from hpd.model.actions import Action, SaveStudy
from hpd.model.records import Trial
from hpd.protocol.attempts import Note
from hpd.protocol.snapshot import Change
from hpd.scheduler import fresh_start
from hpd.scheduler.notes import add_note
from hpd.scheduler.state import State, Study

#: One that changes this often is probably written by trials, in a way that hpd does not see.
_MOST_PAUSES = 2
_MOST_LISTED, _MOST_NAMED = 10, 3
_CONSEQUENCE = "so further trials would not run the same experiment"


def on_refusal(study: Study, trial: Trial, changes: list[Change]) -> list[Action]:
    progress = study.progress
    if trial.attempts[-1].inputs != progress.inputs:
        return []  # another attempt has told of it
    what = "; ".join(change.text for change in changes[:_MOST_NAMED])
    what += f"; and {len(changes) - _MOST_NAMED} more" * (len(changes) > _MOST_NAMED)
    is_habit = all(progress.changed.get(x.path, 0) >= _MOST_PAUSES for x in changes)
    if not (progress.accepts_change or is_habit):
        progress.is_paused_by_change = True
        progress.paused = progress.paused or (
            f"{what}, {_CONSEQUENCE}. Undo that, and it goes on by itself, or accept it with: "
            f"hpctl resume {study.id}"
        )
        return [SaveStudy(study)]
    progress.inputs += 1
    progress.accepts_change = False
    for change in changes[:_MOST_LISTED]:
        progress.changed[change.path] = progress.changed.get(change.path, 0) + 1
    if is_habit:
        note = Note("changing", f"Once more, {what}. That no longer pauses the study.")
    else:
        text = f"The study went on although {what}. `hpctl trials` marks the trials since."
        note = Note(f"inputs {progress.inputs}", text)
    return [SaveStudy(study), *add_note(study, note)]


def awaits_undoing(study: Study) -> bool:
    """Whether a change is all that keeps it paused."""
    return study.progress.is_paused_by_change and _CONSEQUENCE in (study.progress.paused or "")


def on_look(state: State) -> list[Action]:
    """When no node sees the change any more, the next attempt looks for itself. A node that has
    just been started sees none."""
    actions: list[Action] = []
    for study in [x for x in state.studies.values() if x.progress.is_paused_by_change]:
        seen = (machine.changed.get(study.id) for machine in state.machines.values())
        if awaits_undoing(study) and study.progress.inputs not in seen:
            study.progress.paused = None
            state.loosen(study)
            actions.append(SaveStudy(study))
    return actions


def retry_afresh(study: Study, trial: Trial) -> list[Action]:
    trial.resume = trial.checkpoint = None
    if study.is_driver(trial) or not any(x.started for x in trial.attempts):
        return []
    text = (
        "Retried trials start afresh after divergence, or a change of code or data. Their "
        "progress is dropped, with the checkpoints that hpd keeps. What else they could have "
        "resumed from is moved to folders named `*.before-attempt-N`."
    )
    return fresh_start.drop_progress(study, trial) + add_note(study, Note("afresh", text))


def on_late_read(study: Study, trial: Trial, path: str) -> list[Action]:
    """It changed after the attempt had begun, and before the attempt read it."""
    attempt = trial.attempts[-1]
    attempt.changed = list(dict.fromkeys([path, *attempt.changed]))[:_MOST_LISTED]
    text = (
        f"Trial {trial.shown_number} read {path} after that had changed, so it did not run the "
        "same experiment as earlier trials. `hpctl trials` marks it."
    )
    return add_note(study, Note("changed", text))


def on_launch(study: Study, trial: Trial) -> list[Action]:
    """A retry does not go on from what was learnt from other inputs."""
    progress, attempt = study.progress, trial.attempts[-1]
    attempt.inputs, attempt.code = progress.inputs, progress.code.digest if progress.code else ""
    if trial.is_retried and not study.spec.pbt:
        ran_with = [x.inputs for x in trial.attempts if x.started]
        if ran_with and ran_with[-1] != progress.inputs:
            return retry_afresh(study, trial)
    return []


def on_start(study: Study, trial: Trial) -> list[Action]:
    progress, attempt = study.progress, trial.attempts[-1]
    trial.is_retried = trial.is_fresh = False
    if attempt.inputs == progress.inputs:
        attempt.changed = list(progress.changed)[-_MOST_LISTED:]
    is_undone = progress.is_paused_by_change and not progress.paused
    if not (progress.accepts_change or is_undone):
        return []
    progress.accepts_change = False  # the change has been undone
    progress.is_paused_by_change &= not is_undone
    return [SaveStudy(study)]
