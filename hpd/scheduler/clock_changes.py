"""Moves the dates of all that is under way when the wall clock is set, so that durations hold."""

from hpd.scheduler import transitions
from hpd.scheduler.state import State


def shift_dates(state: State, seconds: float) -> None:
    """What is over keeps its dates, which agree with each other. So does `opened`, which names a
    run of the study."""
    for study in state.studies.values():
        study.record.submitted += seconds
        transitions.save(study)
    for study, trial in state.running():
        attempt, usage = trial.attempt, trial.attempt.usage
        attempt.started = attempt.started and attempt.started + seconds
        usage.evaluated_at = usage.evaluated_at and usage.evaluated_at + seconds
        usage.grew_at = usage.grew_at and usage.grew_at + seconds
        transitions.save(study, trial)
    state.watched_since = state.watched_since and state.watched_since + seconds
    state.disk_full_at = {node: at + seconds for node, at in state.disk_full_at.items()}
    for ended in state.unfreed:
        ended.since += seconds
    for activity in state.foreign_activity.values():
        activity.began, activity.last = activity.began + seconds, activity.last + seconds
