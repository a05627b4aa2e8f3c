"""What a trial's result means for its study: the best so far, and whether to go on."""

import re

from hpd.model.phase import Completed, Failed, Paused, Pruned
from hpd.model.study import Study
from hpd.model.study_record import End, Failures, Halt, Leader
from hpd.model.trial import Trial
from hpd.scheduler import exit_classification
from hpd.trial.constants import CLAIMS, LOGGED

#: A study stops once this many trials have failed alike, if none has ever worked.
ALIKE_FAILURES = 5
#: Or once this many have ended without reporting the metric, or one that has plainly trained.
SILENT_FAILURES = 3
#: A study with no run_cap also stops after this many failures in a row, of any kind.
ENDLESS_FAILURES = 50
#: Words that make a name that of a score, and words that make it a setting's all the same.
_SCORE = re.compile(
    r"(?i)loss|score|reward|(?<![a-z])(e?val(id)?|test|acc(uracy)?|f1|auc|r?mse|mae|r2|err(or)?)"
    r"(?![a-z])"
)
_SETTING = re.compile(
    r"(?i)size|split|frac|ratio|every|freq|steps|weight|scale|samples|(\b|_)n(um)?_"
)


def count_in(study: Study, trial: Trial) -> None:
    record, phase, concluded = study.record, trial.phase, trial.attempt.concluded
    if isinstance(phase, Completed | Pruned | Paused):
        record.failures, record.has_worked = Failures(), True
    if isinstance(phase, Completed) and phase.values:
        _update_front(study, trial.number, phase.values)
    if isinstance(phase, Failed) and not (concluded and concluded.expected):
        failures, signature = record.failures, exit_classification.signature(phase)
        is_alike = failures.count == 0 or failures.signature == signature
        text = f"trial {trial.shown_number}: {phase.reason}\n{phase.output}".rstrip()
        is_silent = phase.cause == "no metric"
        has_trained = is_silent and _has_trained(trial)
        is_told_better = failures.has_trained and awaits_metric(study) and not has_trained
        if is_told_better or (failures.silent >= SILENT_FAILURES and not is_silent):
            text = failures.latest  # which is what stops the study
        has_trained |= failures.has_trained
        shared, silent = signature if is_alike else None, failures.silent + is_silent
        record.failures = Failures(failures.count + 1, shared, text, silent, has_trained)


def awaits_metric(study: Study) -> bool:
    """Whether a trial has ended well without an objective, and no other has reported that yet.

    Trials then start one at a time, if at all, as those that are running may show that it was an
    odd one.
    """
    record = study.record
    if not record.failures.silent or record.has_worked or study.controller:
        return False
    return any(objective.name not in record.origins for objective in study.spec.objectives)


def strands_trials(study: Study) -> bool:
    """Whether the metric will not come, and only trials that have never started are left."""
    if study.running or not (awaits_metric(study) and _is_silent_for_good(study)):
        return False
    return bool(study.waiting) and not any(trial.attempts for trial in study.waiting.values())


def _is_silent_for_good(study: Study) -> bool:
    failures = study.record.failures
    return failures.silent >= SILENT_FAILURES or (failures.has_trained and awaits_metric(study))


def _has_trained(trial: Trial) -> bool:
    """One that skips its parameters may still print them, or its settings. One that diverged may
    have left before it evaluated."""
    for name, series in trial.metrics.items() if trial.attempt.diverged is None else ():
        claim = series.origin.claim
        if name in trial.params or claim <= CLAIMS["baseline"] or _SETTING.search(name):
            continue
        is_measured = series.low < series.high or claim > CLAIMS["val"] or claim in LOGGED
        if _SCORE.search(name) or (is_measured and not series.last.is_integer()):
            return True
    return False


def is_hopeless(study: Study) -> bool:
    """Running trials are left to finish, since a success takes longer than a crash."""
    record, failures = study.record, study.record.failures
    if record.planned is None and failures.count >= ENDLESS_FAILURES:
        return True
    are_alike = failures.signature is not None and failures.count >= ALIKE_FAILURES
    return not record.has_worked and (are_alike or _is_silent_for_good(study))


def why_hopeless(study: Study) -> str:
    failures = study.record.failures
    if failures.count == 1:
        return f"stopped early, at {failures.latest}"
    how = "alike" if failures.signature else "in a row"
    return f"stopped early, as {failures.count} trials failed {how}; {failures.latest}"


def wants_new_trial(study: Study) -> bool:
    is_open = study.has_trials_left and study.record.halt is None
    return is_open and study.source.is_ready() and not is_hopeless(study)


def ending(study: Study, now: float) -> End | None:
    """None while it has something left to do."""
    record, failures = study.record, study.record.failures
    is_busy = study.running or study.waiting or study.paused or study.sampling
    if is_busy or record.disk.to_delete or wants_new_trial(study):
        return None
    now = max(now, record.submitted)  # the clock may have been set back while no daemon ran
    if record.halt:
        return End(record.halt.state, record.halt.reason, now)
    if study.has_trials_left:
        return End("failed", why_hopeless(study), now)
    has_pruned = record.counts.get("pruned") and not study.policy.makes_clones
    if record.counts.get("completed") or has_pruned:
        cause = failures.latest.partition("\n")[0]
        why = f"the last {failures.count} trials failed; {cause}"
        return End("completed", why if failures.count >= ALIKE_FAILURES else None, now)
    if record.counts.get("failed"):
        why = "no trial completed; " * (record.created > 1) + failures.latest
        return End("failed", why.removesuffix("; "), now)
    return End("cancelled", None, now)


def _update_front(study: Study, number: int, values: list[float]) -> None:
    objectives, record = study.spec.objectives, study.record
    new = Leader(number, [x.sign * value for x, value in zip(objectives, values, strict=True)])
    if not any(_dominates(old, new) for old in record.front):
        front = [old for old in record.front if not _dominates(new, old)] + [new]
        record.front = sorted(front, key=lambda leader: leader.costs)
    first = objectives[0]
    if first.target is not None and new.costs[0] <= first.sign * first.target and not record.halt:
        record.halt = Halt("completed", f"trial {number} reached the target for {first.name}")


def _dominates(one: Leader, other: Leader) -> bool:
    """Of equals the earlier trial wins, so that the order of finishing doesn't matter."""
    if one.costs == other.costs:
        return one.trial < other.trial
    return all(a <= b for a, b in zip(one.costs, other.costs, strict=True))
