"""Decides whether an attempt's end is the trial's end, or calls for another attempt.

Running out of memory with less than all there is, is the scheduler's mistake: the trial runs again
with twice the room, then with the most that there is, and only then fails.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from hpd.model.actions import Action, SaveTrial, Stop
from hpd.model.events import Lost
from hpd.model.records import (
    JOB,
    Cancelled,
    Completed,
    Failed,
    Outcome,
    Phase,
    Pruned,
    Running,
    Trial,
    Waiting,
)
from hpd.policies import pbt
from hpd.profiling.resource_request import need_of
from hpd.protocol.attempts import Exit
from hpd.protocol.machine import Machine
from hpd.protocol.units import format_size
from hpd.scheduler import accounting, exit_classification, objectives
from hpd.scheduler.placement import ALIKE, NEGLIGIBLE, is_largest, is_outdone, most_ram
from hpd.scheduler.state import State, Study

#: A trial that keeps taking its shim or its card down with it fails at this many lost attempts.
MOST_LOSSES = 3
#: Retries of a trial that never has a card to itself: where what is in its way may be its own, and
#: where that is another process, which may yet be one that it had a server start.
_MOST_OOMS, _MOST_OOMS_BESIDE_OTHERS = 4, 20
_NEVER_CALLED = (
    "the script ended without running this trial. Each trial runs it from the top, and must reach "
    "the same search: see that nothing above it depends on an earlier run, or use --no-intercept"
)
RAN_TWICE = (
    "the command ran as several ranks, but formed no process group and never read its rank, so "
    "each copy did the whole job, into the same files"
)
_ONE_RANK = "Set `ranks: 1` under `resources`, or submit with --ranks 1"
_FULL_LATELY = 60.0  # seconds before an exit. A script may delete what it could not finish


def on_out_of_memory(state: State, trial: Trial) -> list[Action]:
    """Even a script that catches the error is stopped, or packing would change its result."""
    attempt = trial.attempts[-1]
    attempt.use.ran_out = bool(attempt.lease.cards)
    if not attempt.lease.cards or trial.phase != Running():
        return []
    if attempt.use.alone and not (
        _is_beside_a_stranger(state, trial) and not _had_the_largest(state, trial)
    ):
        return []
    trial.phase = Running("oom")
    return [Stop(trial.attempt_id, attempt.lease.node)]


def on_lost_cards(state: State, machine: Machine) -> list[Action]:
    lost = {card.uuid for card in machine.gpus.cards if card.lost}
    actions: list[Action] = []
    for _, trial, lease in state.leases(machine.node) if lost else ():
        is_hit = any(share.uuid in lost for share in lease.cards)
        if trial and is_hit and trial.phase == Running():
            trial.phase = Running("lost card")
            actions += [SaveTrial(trial), Stop(trial.attempt_id, lease.node)]
    return actions


def after_loss(trial: Trial, event: Lost) -> tuple[Outcome, Phase]:
    if trial.phase == Running("cancel"):
        return "cancelled", Cancelled()
    if trial.phase == Running("oom"):
        return "oom", _with_more_gpu_memory(trial)
    if trial.phase == Running("prune"):
        return "pruned", Pruned(trial.attempts[-1].pruned_for or "")
    if trial.phase in (Running("makes room"), Running("script restarts")):
        return "interrupted", Waiting()
    return "interrupted", Waiting() if event.blameless else _count_loss(trial, event.why)


def after_exit(state: State, study: Study, trial: Trial, exit: Exit) -> tuple[Outcome, Phase]:
    assert isinstance(trial.phase, Running)
    stopping, was_cut_short = trial.phase.stopping, bool(exit.stopped_for or exit.status)
    attempt = trial.attempts[-1]
    if stopping == "cancel" and (
        was_cut_short or attempt.use.ran_out or attempt.paused or attempt.pruned_for
    ):
        return "cancelled", Cancelled()
    if stopping == "oom":
        return "oom", _with_more_gpu_memory(trial)
    if (fault := attempt.fault) and not (exit.status and fault.cause in ("crashed", "diverged")):
        return "failed", Failed(
            fault.text, exit_classification.last_output(exit), fault.cause != "setup", fault.cause
        )
    if stopping == "prune":  # even if it has run to its end meanwhile, or timing would decide
        return "pruned", Pruned(attempt.pruned_for or "")
    if attempt.paused:
        trial.setbacks.losses = trial.setbacks.stalls = 0
        if not attempt.paused.is_round or study.spec_of(trial).pbt is None:
            return "paused", Waiting()
        phase = pbt.on_arrival(study, trial, attempt.paused.step)
        if isinstance(phase, Completed):
            return "completed", phase
        return ("failed" if isinstance(phase, Failed) else "paused"), phase
    if has_run_twice(study, trial, exit):
        if trial.number == JOB or (study.progress.budget == 1 and not study.progress.driver):
            return "failed", Failed(f"{RAN_TWICE}. {_ONE_RANK}", own_fault=False, cause="setup")
        return "interrupted", Waiting()
    if (concluded := attempt.concluded) and concluded.state == "completed":
        return "completed", Completed(concluded.values)  # whatever became of the process since
    if concluded and concluded.state == "pruned":
        return "pruned", Pruned(concluded.reason or "pruned by the script")
    if stopping == "script restarts" or (stopping == "makes room" and was_cut_short):
        return "interrupted", Waiting()
    if stopping == "lost card" and was_cut_short:
        return "interrupted", _count_loss(trial, "its GPU was lost")
    if exit.stopped_for in ("signal", "request"):
        # `hpd stop --kill` and a shutdown both end the daemon first.
        if exit.stopped_for == "request" or exit.at < (state.watched_since or 0):
            return "interrupted", Waiting()
        return "interrupted", _count_loss(trial, "its shim was told to stop")

    crash = exit_classification.crash(study.spec_of(trial), exit)
    result = crash or objectives.result(study, trial, exit.unheard)
    if study.progress.driver and not study.is_driver(trial) and not was_cut_short:
        result = Failed(concluded.reason or "" if concluded else _NEVER_CALLED)
    if not isinstance(result, Failed):
        return "completed", result
    result = replace(result, output=exit_classification.last_output(exit))
    if exit.stopped_for == "stall":
        trial.setbacks.stalls += 1
        return "stalled", Waiting() if trial.setbacks.stalls < 2 else result
    was_disk_full = state.disk_full_at.get(attempt.lease.node, -1) >= exit.at - _FULL_LATELY
    was_disk_full |= exit.at < (state.watched_since or 0)  # for all that anyone saw
    if exit_classification.could_not_write(exit, was_disk_full):
        if was_disk_full:
            return "interrupted", _count_loss(trial, f"the disk was full; {result.reason}")
        result = replace(result, own_fault=False, cause="external")
    shortage = exit_classification.shortage(exit)
    if shortage == "host":
        return "host_oom", _with_more_ram(state, trial, result)
    if shortage and attempt.lease.cards:
        if _had_the_largest(state, trial):
            if shortage == "gpu":
                why = _why_it_cannot_fit(state, study, trial)
                return "oom", replace(result, reason=f"{why}; {result.reason}")
        elif obstacle := _why_retries_are_futile(state, trial):
            reason = f"ran out of GPU memory {trial.setbacks.ooms + 1} times, {obstacle}"
            return "oom", Failed(f"{reason}; {result.reason}", result.output, False, "external")
        else:
            attempt.use.ran_out = True
            return "oom", _with_more_gpu_memory(trial, _room_left_by_others(state, trial))
    return ("timeout" if exit.stopped_for else "failed"), result


def has_run_twice(study: Study, trial: Trial, exit: Exit) -> bool:
    """Only where it was hpd that chose to start several ranks."""
    is_ours = study.spec_of(trial).resources.are_ranks_assumed and not study.is_driver(trial)
    return exit.is_duplicated and is_ours and trial.phase == Running()


def _count_loss(trial: Trial, why: str) -> Phase:
    trial.setbacks.losses += 1
    if trial.setbacks.losses < MOST_LOSSES:
        return Waiting()
    reason = f"interrupted {trial.setbacks.losses} times: {why}"
    return Failed(reason, own_fault=False, cause="external")


def _is_beside_a_stranger(state: State, trial: Trial) -> bool:
    """Whether another study's driver waits on one of its cards."""
    lease = trial.attempts[-1].lease
    cards = accounting.account_of(state, lease.node).cards
    return any(cards[x.uuid].parked.keys() - {trial.study} for x in lease.cards if x.uuid in cards)


def _had_the_largest(state: State, trial: Trial) -> bool:
    attempt = trial.attempts[-1]
    lease = attempt.lease
    account = accounting.account_of(state, lease.node)
    if not attempt.use.alone or any(share.uuid not in account.cards for share in lease.cards):
        return False
    if attempt.strayed or attempt.use.beside > NEGLIGIBLE:
        return False
    need = need_of(state.studies[trial.study], trial)
    for share in lease.cards:
        card = account.cards[share.uuid]
        need = replace(need, gpus=len(lease.cards), mode="largest", tried=card.card.capacity)
        theirs = card.card.used - accounting.use_by_attempt(card.card).get(trial.attempt_id, 0)
        had = min(share.memory if share.whole else card.usable, card.card.capacity - theirs)
        if not is_largest(account, card, need, had):
            return False
    return True


def _why_it_cannot_fit(state: State, study: Study, trial: Trial) -> str:
    beside = []
    if held := accounting.parked_by(accounting.accounts(state).values(), study.id):
        beside.append(f"the {format_size(held)} that the waiting script holds")
    where = "on the cards that it takes" if need_of(study, trial).only else "on the largest card"
    if held := trial.attempts[-1].use.beside:
        beside.append(f"the {format_size(held)} that other programs held")
    else:
        where = f"even alone {where}"
    return f"cannot fit in GPU memory, {where}" + ", beside " * bool(beside) + " and ".join(beside)


def _why_retries_are_futile(state: State, trial: Trial) -> str | None:
    attempt = trial.attempts[-1]
    if trial.setbacks.ooms < _MOST_OOMS:
        return None
    if attempt.strayed:
        return f"last on GPU {attempt.strayed[0]}, which it was not leased"
    account = accounting.account_of(state, attempt.lease.node)
    cards = [account.cards[x.uuid] for x in attempt.lease.cards if x.uuid in account.cards]
    need = replace(need_of(state.studies[trial.study], trial), tried=2**62)
    if not attempt.use.alone or any(is_outdone(account, card, need) for card in cards):
        return None
    if attempt.use.beside > NEGLIGIBLE:
        why = f"never alone: other programs took {format_size(attempt.use.beside)} of its card"
        return why if trial.setbacks.ooms >= _MOST_OOMS_BESIDE_OTHERS else None
    if unknown := max((accounting.unexplained(card.card) for card in cards), default=0):
        return f"last with {format_size(unknown)} left in use, which may be someone else's"
    return None


def _room_left_by_others(state: State, trial: Trial) -> list[int]:
    """On each card that it was leased whole. They may have come since."""
    attempt = trial.attempts[-1]
    whole = {share.uuid for share in attempt.lease.cards if share.whole}
    cards = state.machines[attempt.lease.node].gpus.cards
    return [max(card.capacity - attempt.use.beside, 0) for card in cards if card.uuid in whole]


def _with_more_gpu_memory(trial: Trial, rooms: Iterable[int] = ()) -> Phase:
    setbacks, attempt = trial.setbacks, trial.attempts[-1]
    setbacks.ooms += 1
    setbacks.needs_largest = attempt.use.alone or setbacks.ooms > 1
    setbacks.ran_out_with = min([*rooms, *(share.memory for share in attempt.lease.cards)])
    return Waiting()


def _with_more_ram(state: State, trial: Trial, failure: Failed) -> Phase:
    setbacks, attempt = trial.setbacks, trial.attempts[-1]
    machine = state.machines[attempt.lease.node]
    total = machine.memory
    need = need_of(state.studies[trial.study], trial)
    is_most = total >= most_ram(accounting.account_of(state, attempt.lease.node), need) * ALIKE
    if attempt.lease.memory >= total and is_most:
        why = f"cannot fit in RAM, even alone on the machine ({format_size(total)})"
        # At the least, since the last look may have come before the attempt ended.
        theirs = total - machine.available - (attempt.use.ram or 0)
        if theirs > total / 4:
            why = f"cannot fit in RAM, beside the {format_size(theirs)} that other programs hold"
        return replace(failure, reason=f"{why}; {failure.reason}")
    setbacks.needs_all_ram = setbacks.ram_floor > 0
    setbacks.ram_floor = 2 * max(attempt.lease.memory, attempt.use.ram or 0, 1)
    return Waiting()
