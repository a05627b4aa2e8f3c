"""Decides whether an attempt's end is the trial's end, or calls for another attempt."""

from msgspec.structs import replace

from hpd.model.attempt import Outcome
from hpd.model.events import Lost
from hpd.model.phase import Cancelled, Completed, Failed, Phase, Pruned, Running, Waiting
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.protocol.hardware import Machine
from hpd.protocol.wire_structs import Exit
from hpd.scheduler import exit_classification, objective_consistency, out_of_memory, transitions
from hpd.scheduler.state import State

#: A trial that keeps taking its shim or its card down with it fails at this many lost attempts.
MOST_LOSSES = 3
RAN_TWICE = (
    "the command ran as several ranks, but formed no process group and never read its rank, so "
    "each copy did the whole job, into the same files"
)
_ONE_RANK = "Set `ranks: 1` under `resources`, or submit with --ranks 1"
_FULL_LATELY = 60.0  # seconds before an exit. A script may delete what it could not finish

Result = tuple[Outcome, Phase]


def on_lost_cards(state: State, machine: Machine) -> None:
    lost = {card.uuid for card in machine.gpus.cards if card.lost}
    for study, trial in state.running(machine.node) if lost else ():
        if trial.runs_on and any(share.uuid in lost for share in trial.attempt.lease.cards):
            transitions.stop(study, trial, "lost card")


def after_loss(trial: Trial, event: Lost) -> Result:
    assert isinstance(trial.phase, Running)
    match trial.phase.stopping:
        case "cancel":
            return "cancelled", Cancelled()
        case "oom":
            return "oom", out_of_memory.with_more_gpu_memory(trial)
        case "prune":
            return "pruned", trial.attempt.pruned or Pruned("")
        case "makes room" | "script restarts":
            return "interrupted", Waiting()
    if event.is_final:
        return "failed", Failed(event.why)
    return "interrupted", Waiting() if event.blameless else _count_loss(trial, event.why)


def after_exit(state: State, study: Study, trial: Trial, exit: Exit) -> Result:
    if found := _decided_earlier(study, trial, exit) or _interruption(state, trial, exit):
        return found
    result = (
        exit_classification.crash(study.spec_of(trial), exit)
        or study.source.on_silent_exit(study, trial)
        or objective_consistency.result(study, trial, exit.unheard)
    )
    if not isinstance(result, Failed):
        return "completed", result
    failure = replace(result, output=exit_classification.last_output(exit))
    return _after_failure(state, study, trial, exit, failure)


def has_run_twice(study: Study, trial: Trial, exit: Exit) -> bool:
    """Only where it was hpd that chose to start several ranks."""
    is_ours = study.spec_of(trial).resources.are_ranks_assumed and not study.is_controller(trial)
    return exit.is_duplicated and is_ours and trial.runs_on


def _was_cut_short(exit: Exit) -> bool:
    return bool(exit.stopped_for or exit.status)


def _decided_earlier(study: Study, trial: Trial, exit: Exit) -> Result | None:
    """What the scheduler or the trial has said, which counts for more than its exit status."""
    assert isinstance(trial.phase, Running)
    stopping, attempt = trial.phase.stopping, trial.attempt
    is_incomplete = (
        _was_cut_short(exit) or attempt.usage.ran_out or attempt.paused or attempt.pruned
    )
    if stopping == "cancel" and is_incomplete:
        return "cancelled", Cancelled()
    if stopping == "oom":
        return "oom", out_of_memory.with_more_gpu_memory(trial)
    fault = attempt.fault
    # A crash that ends the process is better told by its exit.
    if fault and not (exit.status and fault.cause in ("crashed", "diverged")):
        output = exit_classification.last_output(exit)
        return "failed", Failed(fault.text, output, fault.cause != "setup", fault.cause)
    if stopping == "prune":  # even if it has run to its end meanwhile, or timing would decide
        return "pruned", attempt.pruned or Pruned("")
    if attempt.paused:
        trial.retries.losses = trial.retries.stalls = 0
        if not attempt.paused.is_round or study.is_controller(trial):
            return "paused", Waiting()
        phase = study.policy.on_interval(study, trial, attempt.paused.step)
        if isinstance(phase, Completed):
            return "completed", phase
        return ("failed" if isinstance(phase, Failed) else "paused"), phase
    if has_run_twice(study, trial, exit):
        if study.is_one_of_several(trial.number):
            return "interrupted", Waiting()
        return "failed", Failed(f"{RAN_TWICE}. {_ONE_RANK}", own_fault=False, cause="setup")
    if (concluded := attempt.concluded) and concluded.state == "completed":
        return "completed", Completed(concluded.values)  # whatever became of the process since
    if concluded and concluded.state == "pruned":
        return "pruned", Pruned(concluded.reason or "pruned by the script")
    return None


def _interruption(state: State, trial: Trial, exit: Exit) -> Result | None:
    assert isinstance(trial.phase, Running)
    stopping = trial.phase.stopping
    if stopping == "script restarts" or (stopping == "makes room" and _was_cut_short(exit)):
        return "interrupted", Waiting()
    if stopping == "lost card" and _was_cut_short(exit):
        return "interrupted", _count_loss(trial, "its GPU was lost")
    if exit.stopped_for not in ("signal", "request"):
        return None
    # `hpd stop --kill` and a shutdown both end the daemon first.
    if exit.stopped_for == "request" or _was_unwatched(state, exit):
        return "interrupted", Waiting()
    return "interrupted", _count_loss(trial, "its shim was told to stop")


def _after_failure(state: State, study: Study, trial: Trial, exit: Exit, failure: Failed) -> Result:
    if exit.stopped_for == "stall":
        trial.retries.stalls += 1
        return "stalled", Waiting() if trial.retries.stalls < 2 else failure
    was_seen_full = state.disk_full_at.get(trial.attempt.lease.node, -1) >= exit.at - _FULL_LATELY
    may_have_been_full = was_seen_full or _was_unwatched(state, exit)
    if exit_classification.could_not_write(exit, may_have_been_full):
        if may_have_been_full:
            return "interrupted", _count_loss(trial, f"the disk was full; {failure.reason}")
        failure = replace(failure, own_fault=False, cause="external")
    shortage = exit_classification.shortage(exit)
    if shortage == "host":
        return "host_oom", out_of_memory.after_host_oom(state, study, trial, failure)
    if shortage and trial.attempt.lease.cards:
        is_certain = shortage == "gpu"
        if phase := out_of_memory.after_gpu_oom(state, study, trial, failure, is_certain):
            return "oom", phase
    return ("timeout" if exit.stopped_for else "failed"), failure


def _was_unwatched(state: State, exit: Exit) -> bool:
    return exit.at < (state.watched_since or 0)


def _count_loss(trial: Trial, why: str) -> Phase:
    trial.retries.losses += 1
    if trial.retries.losses < MOST_LOSSES:
        return Waiting()
    reason = f"interrupted {trial.retries.losses} times: {why}"
    return Failed(reason, own_fault=False, cause="external")
