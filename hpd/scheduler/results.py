"""What a trial's result means for its study: the best so far, and whether to go on."""

from hpd.model.phase import Completed, Failed, Paused, Pruned
from hpd.model.study import Study
from hpd.model.study_record import End, Failures, Halt, Leader
from hpd.model.trial import Trial
from hpd.scheduler import exit_classification

#: A study stops once this many trials have failed alike, if none has ever worked.
ALIKE_FAILURES = 5
#: Or once this many have ended without reporting the metric.
SILENT_FAILURES = 3
#: A study with no run_cap also stops after this many failures in a row, of any kind.
ENDLESS_FAILURES = 50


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
        if failures.silent >= SILENT_FAILURES and not is_silent:
            text = failures.latest  # which is what stops the study
        record.failures = Failures(
            failures.count + 1, signature if is_alike else None, text, failures.silent + is_silent
        )


def is_hopeless(study: Study) -> bool:
    """Running trials are left to finish, since a success takes longer than a crash."""
    record, failures = study.record, study.record.failures
    if record.planned is None and failures.count >= ENDLESS_FAILURES:
        return True
    are_alike = failures.signature is not None and failures.count >= ALIKE_FAILURES
    return not record.has_worked and (are_alike or failures.silent >= SILENT_FAILURES)


def why_hopeless(study: Study) -> str:
    failures = study.record.failures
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
