"""What a trial's result means for its study: the best so far, and whether to go on."""

from hpd.model.records import Completed, End, Failed, Failures, Halt, Leader, Paused, Pruned, Trial
from hpd.scheduler import exit_classification
from hpd.scheduler.state import Study

#: A study stops once this many trials have failed alike, if none has ever completed.
ALIKE_FAILURES = 5
#: Or once this many have ended without reporting the metric.
SILENT_FAILURES = 3
#: A study with no run_cap also stops after this many failures in a row, of any kind.
ENDLESS_FAILURES = 50
_WORKED = ("completed", "pruned", "paused")


def count_in(study: Study, trial: Trial) -> None:
    progress, concluded = study.progress, trial.attempts[-1].concluded
    if isinstance(trial.phase, Completed):
        progress.failures = Failures()
        _rank(study, trial.number, trial.phase.values)
    elif isinstance(trial.phase, Pruned | Paused):
        progress.failures = Failures()
    elif isinstance(trial.phase, Failed) and not (concluded and concluded.expected):
        failures, signature = progress.failures, exit_classification.signature(trial.phase)
        alike = failures.count == 0 or failures.signature == signature
        text = f"trial {trial.shown_number}: {trial.phase.reason}\n{trial.phase.output}".rstrip()
        is_silent = trial.phase.cause == "no metric"
        if failures.silent >= SILENT_FAILURES and not is_silent:
            text = failures.latest
        progress.failures = Failures(
            failures.count + 1, signature if alike else None, text, failures.silent + is_silent
        )


def is_hopeless(study: Study) -> bool:
    """Running trials are left to finish, since a success takes longer than a crash."""
    progress, failures = study.progress, study.progress.failures
    if progress.budget is None and failures.count >= ENDLESS_FAILURES:
        return True
    never_worked = not progress.round and not any(map(progress.counts.get, _WORKED))
    are_alike = failures.signature is not None and failures.count >= ALIKE_FAILURES
    return never_worked and (are_alike or failures.silent >= SILENT_FAILURES)


def why_hopeless(study: Study) -> str:
    failures = study.progress.failures
    how = "alike" if failures.signature else "in a row"
    return f"stopped early, as {failures.count} trials failed {how}; {failures.latest}"


def wants_new_trial(study: Study) -> bool:
    driver = study.progress.driver
    if driver and (driver.stage != "searching" or driver.unheard):
        return False  # a callback may yet stop the search
    return study.has_budget and study.progress.halt is None and not is_hopeless(study)


def ending(study: Study, now: float) -> End | None:
    is_busy = study.running or study.waiting or study.paused or study.sampling
    if is_busy or study.progress.doomed or wants_new_trial(study):
        return None
    progress, failures = study.progress, study.progress.failures
    now = max(now, progress.submitted)  # the clock may have been set back while no daemon ran
    if progress.halt:
        return End(progress.halt.state, progress.halt.reason, now)
    if study.has_budget:
        return End("failed", why_hopeless(study), now)
    if progress.counts.get("completed") or (progress.counts.get("pruned") and not study.spec.pbt):
        cause = failures.latest.partition("\n")[0]
        why = f"the last {failures.count} trials failed; {cause}"
        return End("completed", why if failures.count >= ALIKE_FAILURES else None, now)
    if progress.counts.get("failed"):
        why = "no trial completed; " * (progress.made > 1) + failures.latest
        return End("failed", why.removesuffix("; "), now)
    return End("cancelled", None, now)


def _rank(study: Study, number: int, values: list[float]) -> None:
    objectives, progress = study.spec.objectives, study.progress
    if not objectives:
        return
    signs = [1 if objective.goal == "minimize" else -1 for objective in objectives]
    new = Leader(number, [sign * value for sign, value in zip(signs, values, strict=True)])
    if not any(_beats(old, new) for old in progress.front):
        front = [old for old in progress.front if not _beats(new, old)] + [new]
        progress.front = sorted(front, key=lambda leader: leader.costs)
    first = objectives[0]
    if first.target is not None and new.costs[0] <= signs[0] * first.target and not progress.halt:
        progress.halt = Halt("completed", f"trial {number} reached the target for {first.name}")


def _beats(one: Leader, other: Leader) -> bool:
    """Of equals the earlier trial wins, so that the order of finishing doesn't matter."""
    if one.costs == other.costs:
        return one.trial < other.trial
    return all(a <= b for a, b in zip(one.costs, other.costs, strict=True))
