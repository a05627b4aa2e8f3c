"""What people ask of a study. Each request is checked in full before anything changes."""

import math
import re

from msgspec.structs import replace

from hpd.model.events import RetryAsked
from hpd.model.phase import Cancelled, Failed, Running, Waiting
from hpd.model.study import Study
from hpd.model.study_record import Failures, Halt
from hpd.model.trial import Retries, Trial
from hpd.profiling import timed_metrics
from hpd.protocol.errors import Refusal
from hpd.protocol.units import format_size
from hpd.scheduler import changed_inputs, checkpoint_retention, preemption, transitions
from hpd.scheduler.state import State

MOST_TRIALS = 2**62


def submit(state: State, study: Study, now: float) -> None:
    study.record.submitted = now
    transitions.take_note(study, timed_metrics.note(study.spec))
    transitions.open_study(state, study, now)


def cancel(study: Study, number: int | None) -> None:
    """One trial, or else the study."""
    if number is None and not study.record.end:
        study.record.halt = Halt("cancelled", None)
        cancel_trials(study, list(study.live.values()))
    elif number is not None and number in study.live:
        cancel_trials(study, [study.live[number]])


def cancel_trials(study: Study, trials: list[Trial]) -> None:
    for trial in trials:
        if isinstance(trial.phase, Running):
            transitions.stop(study, trial, "cancel")
        else:
            transitions.move(study, trial, Cancelled())
            checkpoint_retention.conclude(study, trial)


def pause(study: Study) -> None:
    if study.record.end:
        raise Refusal(f"{study.spec.name} is over, so there is nothing to pause.")
    paused = study.record.paused
    if paused and not paused.until_undone:
        preemption.pause(study, paused.reason)
    else:
        preemption.pause(study, f"paused by request. Go on with: hpctl resume {study.id}")


def resume(study: Study, max_size: int | None) -> None:
    record = study.record
    if record.end:
        raise Refusal(
            f"{study.spec.name} is over. To go on with it, use `hpctl retry` or `hpctl extend`."
        )
    budget = max_size or checkpoint_retention.budget_of(study)
    if budget is not None and (least := checkpoint_retention.least_budget(study)) > budget:
        raise Refusal(
            f"The checkpoints that must be kept take {format_size(least)}, over the budget of "
            f"{format_size(budget)}. Raise it: hpctl resume {study.id} --max-size SIZE"
        )
    if max_size:
        record.disk.budget, record.disk.is_shared = max_size, False
    record.inputs.accepts_change |= record.inputs.has_unaccepted_change
    record.inputs.has_unaccepted_change = False
    preemption.resume(study)
    checkpoint_retention.enforce_budget(study)


def prioritize(study: Study, priority: int) -> None:
    if study.record.end:
        raise Refusal(f"{study.spec.name} is over, so its priority no longer matters.")
    if abs(priority) > 2**31:
        raise Refusal(f"A priority must lie between {-(2**31)} and {2**31}.")
    transitions.set_spec(study, replace(study.spec, priority=priority))
    if controller := study.controller:
        controller.spec = replace(controller.spec, priority=priority)


def retry(state: State, event: RetryAsked, now: float) -> None:
    study, record = event.study, event.study.record
    trials = study.source.trials_to_retry(study, event.trials, event.whole)
    for trial in trials:
        if not isinstance(trial.phase, Failed | Cancelled):
            raise Refusal(
                f"Trial {trial.shown_number} is {trial.state}. "
                "Only a failed or cancelled trial can be retried."
            )
    was_cut_short = record.halt is not None and record.halt.state != "completed"
    if not trials and not (was_cut_short and study.has_trials_left):
        raise Refusal(
            f"{study.spec.name} has no failed or cancelled trial to retry. "
            f"For more trials: hpctl extend {study.id} --trials N"
        )
    has_new_code = event.code is not None and event.is_mended
    unsound = [x for x in trials if has_new_code or _has_unsound_progress(study, x)]
    afresh = set() if study.policy.makes_clones else {x.number for x in unsound}
    for path in study.outputs.lent:
        if (named := re.match(r"trials/(\d+)/", path)) and int(named[1]) in afresh:
            raise Refusal(
                f"Trial {named[1]} would start afresh, and lose {path}, which an unfinished study "
                "names. Wait for that study, or cancel it first."
            )
    # Retrying one trial of a stopped study doesn't bring back the rest of its search.
    if was_cut_short and (event.whole or not study.has_trials_left):
        record.halt = None
    record.inputs.accepts_change |= record.end is not None
    _reopen(state, study, now)
    record.code = event.code or record.code
    if event.code and has_new_code:
        record.origins, record.unit = {}, ""
        text = "The code has changed, and from this retry on trials run it as it is now."
        transitions.add_note(study, f"code {event.code.digest}", text)
    for trial in trials:
        trial.retries, trial.is_retried = Retries(), True
        if trial.number in afresh:
            changed_inputs.retry_afresh(study, trial)
        study.policy.on_retry(study, trial)
        transitions.move(study, trial, Waiting())
        checkpoint_retention.reopen(study, trial)


def _has_unsound_progress(study: Study, trial: Trial) -> bool:
    """What led to NaN, or was trained with the wrong settings, is nothing to go on from."""
    if not isinstance(trial.phase, Failed):
        return False
    found = (trial.metrics.get(objective.name) for objective in study.spec.objectives)
    has_nan = any(math.isnan(series.last) for series in found if series)
    return has_nan or trial.phase.cause in ("diverged", "setup", "overruled")


def extend(state: State, study: Study, trials: int, now: float) -> None:
    record = study.record
    planned = record.created if record.end or record.halt else record.planned
    study.source.check_extension(study, planned or 0, trials)
    study.policy.check_extension(study)
    if not 0 < trials < MOST_TRIALS:
        raise Refusal("The number of trials to add must be a whole number from 1 up.")
    if planned is None:
        raise Refusal(f"{study.spec.name} has no run_cap, so it goes on until it is cancelled.")
    record.inputs.accepts_change &= not record.end
    record.planned, record.halt = min(planned + trials, MOST_TRIALS), None
    _reopen(state, study, now)


def _reopen(state: State, study: Study, now: float) -> None:
    record = study.record
    if record.end:
        record.paused, record.inputs.has_unaccepted_change = None, False
    record.failures = Failures(latest=record.failures.latest)
    transitions.open_study(state, study, now)
