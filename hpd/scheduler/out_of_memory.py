"""Decides what follows when a trial runs out of memory.

Running out with less than all there is, is the scheduler's mistake: the trial runs again with twice
the room, then with the most that there is, and only then fails.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from hpd.model.node_account import CardAccount, unexplained
from hpd.model.phase import Failed, Phase, Waiting
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.profiling.resource_request import need_of
from hpd.protocol.units import format_size
from hpd.scheduler import node_accounting, transitions
from hpd.scheduler.largest_card import ALIKE, NEGLIGIBLE, has_larger_elsewhere, is_largest, most_ram
from hpd.scheduler.node_accounting import account_of, accounts, memory_by_attempt
from hpd.scheduler.state import State

#: Retries of a trial that never has a card to itself: where what is in its way may be its own, and
#: where that is another process, which may yet be one that it had a server start.
_MOST_OOMS, _MOST_OOMS_BESIDE_OTHERS = 4, 20


def while_running(state: State, study: Study, trial: Trial) -> None:
    """Even a script that catches the error is stopped, or packing would change its result."""
    attempt = trial.attempt
    attempt.usage.ran_out = bool(attempt.lease.cards)
    if not attempt.lease.cards or not trial.runs_on:
        return
    is_beside_a_script = any(x.controllers.keys() - {study.id} for x in _cards_of(state, trial))
    had_company = not attempt.usage.is_alone
    if had_company or (is_beside_a_script and not _had_the_largest(state, study, trial)):
        transitions.stop(study, trial, "oom")


def after_gpu_oom(
    state: State, study: Study, trial: Trial, failure: Failed, is_certain: bool
) -> Phase | None:
    """None if the failure was of another kind after all."""
    if _had_the_largest(state, study, trial):
        why = _why_it_cannot_fit(state, study, trial)
        return replace(failure, reason=f"{why}; {failure.reason}") if is_certain else None
    if obstacle := _why_retries_are_futile(state, study, trial):
        reason = f"ran out of GPU memory {trial.retries.ooms + 1} times, {obstacle}"
        return Failed(f"{reason}; {failure.reason}", failure.output, False, "external")
    trial.attempt.usage.ran_out = True
    return with_more_gpu_memory(trial, _room_left_by_others(state, trial))


def with_more_gpu_memory(trial: Trial, rooms: Iterable[int] = ()) -> Phase:
    retries, attempt = trial.retries, trial.attempt
    retries.ooms += 1
    retries.needs_largest = attempt.usage.is_alone or retries.ooms > 1
    retries.ran_out_with = min([*rooms, *(share.memory for share in attempt.lease.cards)])
    return Waiting()


def after_host_oom(state: State, study: Study, trial: Trial, failure: Failed) -> Phase:
    retries, attempt = trial.retries, trial.attempt
    account = account_of(state, attempt.lease.node)
    total = account.machine.memory
    is_largest_node = total >= most_ram(account, need_of(study, trial)) * ALIKE
    if attempt.lease.memory >= total and is_largest_node:
        why = f"cannot fit in RAM, even alone on the machine ({format_size(total)})"
        # This is a lower bound, since the last reading may have come before the attempt ended.
        theirs = total - account.machine.available - (attempt.usage.ram or 0)
        if theirs > total / 4:
            why = f"cannot fit in RAM, beside the {format_size(theirs)} that other programs hold"
        return replace(failure, reason=f"{why}; {failure.reason}")
    retries.needs_all_ram = retries.ram_floor > 0
    retries.ram_floor = 2 * max(attempt.lease.memory, attempt.usage.ram or 0, 1)
    return Waiting()


def _cards_of(state: State, trial: Trial) -> list[CardAccount]:
    lease = trial.attempt.lease
    cards = account_of(state, lease.node).cards
    return [cards[share.uuid] for share in lease.cards if share.uuid in cards]


def _had_the_largest(state: State, study: Study, trial: Trial) -> bool:
    attempt, lease = trial.attempt, trial.attempt.lease
    account = account_of(state, lease.node)
    had_company = not attempt.usage.is_alone or attempt.usage.foreign_peak > NEGLIGIBLE
    if had_company or attempt.strayed_to or any(x.uuid not in account.cards for x in lease.cards):
        return False
    need = replace(need_of(study, trial), gpus=len(lease.cards), mode="largest")
    for share in lease.cards:
        card = account.cards[share.uuid]
        theirs = card.card.used - memory_by_attempt(card.card).get(trial.attempt_id, 0)
        had = min(share.memory if share.whole else card.usable, card.card.capacity - theirs)
        if not is_largest(account, card, replace(need, ran_out_with=card.card.capacity), had):
            return False
    return True


def _why_it_cannot_fit(state: State, study: Study, trial: Trial) -> str:
    beside = []
    if held := node_accounting.kept_by_controller(accounts(state).values(), study.id):
        beside.append(f"the {format_size(held)} that the waiting script holds")
    takes_its_own = need_of(study, trial).card_indices
    where = "on the cards that it takes" if takes_its_own else "on the largest card"
    if held := trial.attempt.usage.foreign_peak:
        beside.append(f"the {format_size(held)} that other programs held")
    else:
        where = f"even alone {where}"
    return f"cannot fit in GPU memory, {where}" + ", beside " * bool(beside) + " and ".join(beside)


def _why_retries_are_futile(state: State, study: Study, trial: Trial) -> str | None:
    attempt, usage = trial.attempt, trial.attempt.usage
    if trial.retries.ooms < _MOST_OOMS:
        return None
    if attempt.strayed_to:
        return f"last on GPU {attempt.strayed_to[0]}, which it was not leased"
    account, cards = account_of(state, attempt.lease.node), _cards_of(state, trial)
    need = replace(need_of(study, trial), ran_out_with=2**62)
    if not usage.is_alone or any(has_larger_elsewhere(account, card, need) for card in cards):
        return None
    if usage.foreign_peak > NEGLIGIBLE:
        why = f"never alone: other programs took {format_size(usage.foreign_peak)} of its card"
        return why if trial.retries.ooms >= _MOST_OOMS_BESIDE_OTHERS else None
    if unknown := max((unexplained(card.card) for card in cards), default=0):
        return f"last with {format_size(unknown)} left in use, which may be someone else's"
    return None


def _room_left_by_others(state: State, trial: Trial) -> list[int]:
    """On each card that it was leased whole. They may have come since."""
    attempt = trial.attempt
    whole = {share.uuid for share in attempt.lease.cards if share.whole}
    cards = state.machines[attempt.lease.node].gpus.cards
    return [max(x.capacity - attempt.usage.foreign_peak, 0) for x in cards if x.uuid in whole]
