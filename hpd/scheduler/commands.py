"""What people ask of a study. Each request is checked in full before anything changes."""

import math

from msgspec.structs import replace

from hpd.model.actions import Action, SaveSpec, SaveStudy, SaveTrial, Stop, Tell
from hpd.model.events import (
    CancelAsked,
    ExtendAsked,
    PauseAsked,
    PriorityAsked,
    ResumeAsked,
    RetryAsked,
    Submitted,
)
from hpd.model.records import (
    Cancelled,
    Failed,
    Failures,
    Halt,
    Progress,
    Running,
    Setbacks,
    Trial,
    Waiting,
)
from hpd.protocol.attempts import Note
from hpd.protocol.errors import Refusal
from hpd.protocol.space import grid_size
from hpd.protocol.units import counted, format_size
from hpd.scheduler import changed_inputs, checkpoint_retention, preemption
from hpd.scheduler.admission import MOST_TRIALS, budget_of
from hpd.scheduler.notes import add_note
from hpd.scheduler.state import State, Study


def submit(state: State, event: Submitted, now: float) -> list[Action]:
    notes = {f"file {number}": text for number, text in enumerate(event.notes)}
    study = Study(event.id, event.spec, Progress(now, budget_of(event.spec), notes=notes))
    study.progress.code, study.progress.intercepts = event.code, event.intercepts
    study.progress.max_size = event.spec.checkpoints.max_size or event.max_size
    study.progress.shares_disk = not event.spec.checkpoints.max_size
    study.progress.borrowed = event.borrowed
    return _reopen(state, study, now)


def cancel(state: State, event: CancelAsked) -> list[Action]:
    study = state.studies.get(event.study)
    if study is None:
        return []
    if event.trial is None:
        study.progress.halt = Halt("cancelled", None)
    actions: list[Action] = [SaveStudy(study)]
    live = study.live
    for number in list(live) if event.trial is None else [event.trial]:
        if number in live:
            actions += cancel_trial(study, live[number])
    return actions


def cancel_trial(study: Study, trial: Trial) -> list[Action]:
    if isinstance(trial.phase, Running):
        trial.phase = Running("cancel")
        return [Stop(trial.attempt_id, trial.attempts[-1].lease.node), SaveTrial(trial)]
    study.move(trial, Cancelled())
    checkpoint_retention.conclude(study, trial)
    return [Tell(trial), SaveTrial(trial)]


def pause(event: PauseAsked) -> list[Action]:
    study = event.study
    if study.progress.end:
        raise Refusal(f"{study.spec.name} is over, so there is nothing to pause.")
    why = f"paused by request. Go on with: hpctl resume {study.id}"
    if not changed_inputs.awaits_undoing(study):
        why = study.progress.paused or why
    return preemption.pause(study, why)


def resume(event: ResumeAsked) -> list[Action]:
    study, progress = event.study, event.study.progress
    if progress.end:
        raise Refusal(
            f"{study.spec.name} is over. To go on with it, use `hpctl retry` or `hpctl extend`."
        )
    budget = event.max_size or checkpoint_retention.budget_of(study)
    if budget is not None and (least := checkpoint_retention.least_budget(study)) > budget:
        raise Refusal(
            f"The checkpoints that must be kept take {format_size(least)}, over the budget of "
            f"{format_size(budget)}. Raise it: hpctl resume {study.id} --max-size SIZE"
        )
    if event.max_size:
        progress.max_size, progress.shares_disk = event.max_size, False
    progress.accepts_change |= progress.is_paused_by_change
    progress.is_paused_by_change = False
    return preemption.resume(study) + checkpoint_retention.tidy(study)


def prioritize(event: PriorityAsked) -> list[Action]:
    study, driver = event.study, event.study.progress.driver
    if study.progress.end:
        raise Refusal(f"{study.spec.name} is over, so its priority no longer matters.")
    if abs(event.priority) > 2**31:
        raise Refusal(f"A priority must lie between {-(2**31)} and {2**31}.")
    study.spec = replace(study.spec, priority=event.priority)
    if driver:
        driver.spec = replace(driver.spec, priority=event.priority)
    return [SaveSpec(study), SaveStudy(study)]


def retry(state: State, event: RetryAsked, now: float) -> list[Action]:
    study, progress = event.study, event.study.progress
    if progress.driver:
        event = _for_a_driver(event)
    for trial in event.trials:
        if not isinstance(trial.phase, Failed | Cancelled):
            raise Refusal(
                f"Trial {trial.shown_number} is {trial.state}. "
                "Only a failed or cancelled trial can be retried."
            )
    was_cut_short = progress.halt is not None and progress.halt.state != "completed"
    if not event.trials and not (was_cut_short and study.has_budget):
        raise Refusal(
            f"{study.spec.name} has no failed or cancelled trial to retry. "
            f"For more trials: hpctl extend {study.id} --trials N"
        )
    # Retrying one trial of a stopped study doesn't bring back the rest of its search.
    if was_cut_short and (event.whole or not study.has_budget):
        progress.halt = None
    progress.accepts_change |= progress.end is not None
    actions = _reopen(state, study, now)
    progress.code = event.code or progress.code
    if event.code and event.is_mended:
        progress.origins, progress.unit = {}, ""
        text = "The code has changed, and from this retry on trials run it as it is now."
        add_note(study, Note(f"code {event.code.digest}", text))
    for trial in event.trials:
        trial.setbacks, trial.is_retried = Setbacks(), True
        # What other code has saved, or what led to NaN, is nothing to go on from.
        is_spoilt = isinstance(trial.phase, Failed) and (
            trial.phase.cause in ("diverged", "setup", "overruled") or _has_nan(study, trial)
        )
        if ((event.code and event.is_mended) or is_spoilt) and not study.spec.pbt:
            actions += changed_inputs.retry_afresh(study, trial)
        if trial.member in progress.vacant:
            progress.vacant.remove(trial.member)
        study.move(trial, Waiting())
        actions += [SaveTrial(trial), Tell(trial)]
    return actions


def _has_nan(study: Study, trial: Trial) -> bool:
    found = (trial.metrics.get(objective.name) for objective in study.spec.objectives)
    return any(math.isnan(series.last) for series in found if series)


def _for_a_driver(event: RetryAsked) -> RetryAsked:
    """What the script's study has been told is final."""
    study, driver = event.study, event.study.progress.driver
    assert driver is not None
    if not event.whole or not study.progress.end or not any(map(study.is_driver, event.trials)):
        raise Refusal(
            f"The script of {study.spec.name} runs its own search, whose trials are final. If "
            f"it has failed or been cancelled, `hpctl retry {study.id}` takes the search up again."
        )
    trials = [x for x in event.trials if study.is_driver(x) or x.number in driver.unheard]
    return replace(event, trials=trials)


def extend(state: State, event: ExtendAsked, now: float) -> list[Action]:
    study, progress = event.study, event.study.progress
    if progress.driver:
        raise Refusal(
            f"The script of {study.spec.name} decides how many trials it runs. "
            "Raise its n_trials, and submit it again."
        )
    if study.spec.pbt:
        raise Refusal(
            f"{study.spec.name} has a fixed population. Submit it again with a larger one."
        )
    if not 0 < event.trials < MOST_TRIALS:
        raise Refusal("The number of trials to add must be a whole number from 1 up.")
    if progress.end or progress.halt:
        planned = progress.made
    elif progress.budget is None:
        raise Refusal(f"{study.spec.name} has no run_cap, so it goes on until it is cancelled.")
    else:
        planned = progress.budget
    if study.spec.method == "grid":
        size = grid_size(study.spec.parameters)
        if planned + event.trials > size:
            remedy = f"Add at most {size - planned}" if planned < size else "Submit a wider grid"
            raise Refusal(
                f"The grid has {counted(size, 'point')}, of which {planned} are already covered, "
                f"and each runs once. {remedy}."
            )
    progress.accepts_change &= not progress.end
    progress.budget, progress.halt = min(planned + event.trials, MOST_TRIALS), None
    return _reopen(state, study, now)


def _reopen(state: State, study: Study, now: float) -> list[Action]:
    if study.progress.end:
        study.progress.paused, study.progress.is_paused_by_change = None, False
    study.progress.end, study.progress.opened = None, now
    if study.id not in state.studies:
        study.turn = state.next_turn()
    study.progress.failures = Failures(latest=study.progress.failures.latest)
    state.studies[study.id] = study
    return [SaveStudy(study)]
