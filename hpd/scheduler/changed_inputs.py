"""Pauses a study when something that its trials use, and that no snapshot holds, has changed.

Each state of those inputs has a version. A node starts no attempt whose inputs differ from its
record of that version, so a change is accepted by raising the version.
"""

from hpd.model.study import Study
from hpd.model.study_record import Pause
from hpd.model.trial import Trial
from hpd.protocol.snapshot import Change
from hpd.scheduler import checkpoint_retention, transitions
from hpd.scheduler.state import State

#: One that changes this often is probably written by trials, in a way that hpd does not see.
_MOST_PAUSES = 2
_MOST_LISTED, _MOST_NAMED = 10, 3


def on_refusal(study: Study, trial: Trial, changes: list[Change]) -> None:
    """The trial's node has not started it."""
    record, inputs = study.record, study.record.inputs
    if trial.attempt.inputs_version != inputs.version:
        return  # another attempt has told of it
    what = "; ".join(change.text for change in changes[:_MOST_NAMED])
    what += f"; and {len(changes) - _MOST_NAMED} more" * (len(changes) > _MOST_NAMED)
    keeps_changing = all(inputs.changes.get(x.path, 0) >= _MOST_PAUSES for x in changes)
    if not (inputs.accepts_change or keeps_changing):
        inputs.has_unaccepted_change = True
        why = (
            f"{what}, so further trials would not run the same experiment. Undo that, and it goes "
            f"on by itself, or accept it with: hpctl resume {study.id}"
        )
        record.paused = record.paused or Pause(why, until_undone=True)
        return
    inputs.version, inputs.accepts_change = inputs.version + 1, False
    for change in changes[:_MOST_LISTED]:
        inputs.changes[change.path] = inputs.changes.get(change.path, 0) + 1
    if keeps_changing:
        text = f"Once more, {what}. That no longer pauses the study."
        transitions.add_note(study, "changing", text)
    else:
        text = f"The study went on although {what}. `hpctl trials` marks the trials since."
        transitions.add_note(study, f"inputs {inputs.version}", text)


def resume_if_undone(state: State) -> None:
    """When no node sees the change any more, the next attempt looks for itself. A node that has
    just been started sees none."""
    for study in state.studies.values():
        if (paused := study.record.paused) and paused.until_undone:
            seen = (machine.changed.get(study.id) for machine in state.machines.values())
            if study.record.inputs.version not in seen:
                study.record.paused = None
                transitions.save(study)


def retry_afresh(study: Study, trial: Trial) -> None:
    trial.resume = trial.checkpoint = None
    if not study.is_controller(trial) and any(x.started for x in trial.attempts):
        checkpoint_retention.drop_progress(study, trial)
        text = (
            "Retried trials start afresh after divergence, or a change of code or data. Their "
            "progress is dropped, with the checkpoints that hpd keeps. What else they could have "
            "resumed from is moved to folders named `*.before-attempt-N`."
        )
        transitions.add_note(study, "afresh", text)


def on_late_read(study: Study, trial: Trial, path: str) -> None:
    """It changed after the attempt had begun, and before the attempt read it."""
    attempt = trial.attempt
    attempt.changed_inputs = list(dict.fromkeys([path, *attempt.changed_inputs]))[:_MOST_LISTED]
    text = (
        f"Trial {trial.shown_number} read {path} after that had changed, so it did not run the "
        "same experiment as earlier trials. `hpctl trials` marks it."
    )
    transitions.add_note(study, "changed", text)


def on_launch(study: Study, trial: Trial) -> None:
    """A retry does not go on from what was learnt from other inputs."""
    record, attempt = study.record, trial.attempt
    attempt.inputs_version = record.inputs.version
    attempt.code = record.code.digest if record.code else ""
    if trial.is_retried and not study.policy.makes_clones:
        versions = [x.inputs_version for x in trial.attempts if x.started]
        if versions and versions[-1] != record.inputs.version:
            retry_afresh(study, trial)


def on_start(study: Study, trial: Trial) -> None:
    """Its node has found the inputs as they should be."""
    inputs = study.record.inputs
    trial.is_retried = trial.is_fresh = False
    if trial.attempt.inputs_version == inputs.version:
        trial.attempt.changed_inputs = list(inputs.changes)[-_MOST_LISTED:]
    inputs.accepts_change = False
    inputs.has_unaccepted_change &= study.record.paused is not None
