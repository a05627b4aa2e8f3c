"""Moves the dates of all that is under way when the wall clock is set, so that durations hold."""

from hpd.model.actions import Action, SaveStudy, SaveTrial
from hpd.scheduler.state import State


def follow(state: State, step: float) -> list[Action]:
    """What is over keeps its dates, which agree with each other. So does `opened`, which names a
    run of the study."""
    actions: list[Action] = []
    for study in state.studies.values():
        study.progress.submitted += step
        actions.append(SaveStudy(study))
        for trial in study.running.values():
            attempt = trial.attempts[-1]
            use = attempt.use
            attempt.started = attempt.started and attempt.started + step
            use.exercised_at = use.exercised_at and use.exercised_at + step
            use.grew_at = use.grew_at and use.grew_at + step
            actions.append(SaveTrial(trial))
    state.watched_since = state.watched_since and state.watched_since + step
    state.disk_full_at = {node: at + step for node, at in state.disk_full_at.items()}
    for gone in state.clearing:
        gone.since += step
    for spell in state.spells.values():
        spell.began, spell.last = spell.began + step, spell.last + step
    return actions
