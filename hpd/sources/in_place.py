"""Records the trials that a script runs in its own process, which have no lease of their own."""

from hpd.model.actions import SaveReport
from hpd.model.attempt import Attempt
from hpd.model.lease import Lease
from hpd.model.phase import Cancelled, Completed, Failed, Phase, Pruned
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.wire_structs import Concluded, InPlace
from hpd.scheduler import metric_series, results, transitions


def take(study: Study, running: dict[int, Trial], number: int, node: str, entry: InPlace) -> None:
    if number == study.record.created:
        transitions.add_trial(study, Trial(study.id, number, {}))
    if begun := study.waiting.get(number):  # perhaps in a fork, which has been ended
        lease = Lease(node, (), 0.0, 0)
        attempt = Attempt(len(begun.attempts), lease, started=entry.at, is_in_place=True)
        transitions.start_attempt(study, begun, attempt)
        running[number] = begun
    if (trial := running.get(number)) is None:
        return
    attempt = trial.attempt
    transitions.save(study, trial)
    if entry.chosen:
        trial.params = entry.chosen.params
    if entry.report:
        attempt.entries_applied += 1
        report = metric_series.record(study, trial, entry.report)
        transitions.emit(study, SaveReport(trial.attempt_id, attempt.entries_applied, report))
    if entry.concluded:
        attempt.concluded, attempt.outcome = entry.concluded, entry.concluded.state
        attempt.ended = max(entry.at, attempt.started or 0)
        transitions.move(study, running.pop(number), _phase_after(entry.concluded))
        results.count_in(study, trial)


def interrupt(study: Study, running: dict[int, Trial], at: float | None) -> None:
    """The script has left them unfinished."""
    while running:
        _, trial = running.popitem()
        trial.attempt.outcome, trial.attempt.ended = "cancelled", at or trial.attempt.started
        transitions.move(study, trial, Cancelled())


def _phase_after(concluded: Concluded) -> Phase:
    if concluded.state == "completed":
        return Completed(concluded.values)
    if concluded.state == "pruned":
        return Pruned(concluded.reason or "pruned by the script")
    return Failed(concluded.reason or "")
