"""Drops all that a trial's earlier attempts have left, when it must not go on from them."""

from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.scheduler import checkpoint_retention, transitions


def drop_progress(study: Study, trial: Trial) -> None:
    study.policy.forget(study, trial)
    trial.is_fresh = True
    trial.resume = trial.checkpoint = trial.latest = trial.needed_checkpoint = None
    checkpoint_retention.start_afresh(study, trial)
    transitions.save(study, trial)
