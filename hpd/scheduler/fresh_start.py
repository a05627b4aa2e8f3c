"""Drops all that a trial's earlier attempts have left, when it must not go on from them."""

from hpd.model.actions import Action, SaveTrial
from hpd.model.records import Trial
from hpd.policies import rungs
from hpd.scheduler import checkpoint_retention
from hpd.scheduler.state import Study


def drop_progress(study: Study, trial: Trial) -> list[Action]:
    """The caller saves the trial and the study."""
    actions = rungs.forget(study, trial.number)
    for clone in _waiting_clones(study, trial):
        actions += [*drop_progress(study, clone), SaveTrial(clone)]
    trial.is_fresh = True
    trial.resume = trial.checkpoint = trial.saved = trial.needed = trial.parent = None
    trial.judged_at = trial.judged_reports = 0
    checkpoint_retention.start_afresh(study, trial)
    return actions


def _waiting_clones(study: Study, donor: Trial) -> list[Trial]:
    """Those that were to start from one of its checkpoints."""
    kept = study.progress.kept
    return [
        trial
        for trial in (study.waiting.values() if study.spec.pbt else ())
        if trial is not donor and trial.resume and trial.resume.path in kept
        if kept[trial.resume.path].trial == donor.number
    ]
