"""Sees that drivers, which keep some memory while they wait, never leave the pool stuck."""

from msgspec.structs import replace

from hpd.model.actions import Action, SaveStudy, SaveTrial, Stop
from hpd.model.records import JOB, Lease, Running
from hpd.profiling.resource_request import Need, need_of, need_to_return
from hpd.protocol.units import format_size
from hpd.scheduler import accounting, results
from hpd.scheduler.accounting import Account
from hpd.scheduler.node_selection import place
from hpd.scheduler.state import State, Study
from hpd.sources import script


def relieve(state: State) -> list[Action]:
    """If they leave no room for any of their trials, the youngest is queued again, to wait for
    the oldest. So the oldest always gets on, unless it is in its own way, and then it fails."""
    waiting = [study for study in state.loose.values() if study.waiting_driver]  # never filed
    if not waiting:
        return []
    actions = [action for study in waiting for action in _if_its_cards_are_gone(state, study)]
    is_settled = all(study.running[JOB].phase == Running() for study in waiting)
    if not is_settled or any(gone.attempt.trial == JOB for gone in state.clearing):
        return actions
    if any(len(study.running) > 1 or study.sampling or not study.blocked for study in waiting):
        return []
    books = [account.emptied() for account in accounting.accounts(state).values()]
    needs = [_next_need(books, study) for study in waiting]
    if any(need is None or _fits(books, need) for need in needs):
        return []
    without = [_without_drivers(account) for account in books]
    if not any(need and _fits(without, need) for need in needs):
        return []
    oldest, *others = sorted(waiting, key=lambda study: (-study.spec.priority, study.id))
    if others:
        return _queue_again(others[-1], oldest.id)
    (need,) = needs
    assert need is not None
    if need.pins is not None or _fits([_without_other_people(x) for x in books], need):
        return []
    return script.give_up(oldest, _in_its_own_way(oldest, books, need))


def _next_need(books: list[Account], study: Study) -> Need | None:
    assert study.progress.driver is not None
    if study.progress.paused:
        return None
    if study.progress.driver.stage == "returning":
        return need_to_return(study, accounting.parked_by(books, study.id))
    trial = next(iter(study.waiting.values()), None)
    return need_of(study, trial) if trial or results.wants_new_trial(study) else None


def _fits(books: list[Account], need: Need) -> bool:
    return isinstance(place(books, need), Lease)


def _drivers_ram(account: Account) -> int:
    return sum(holder.ram for holder in account.parked.values())


def _without_drivers(account: Account) -> Account:
    machine = replace(account.machine, available=account.machine.available + _drivers_ram(account))
    cards = {uuid: replace(card, parked={}) for uuid, card in account.cards.items()}
    return replace(account, machine=machine, cards=cards, parked={})


def _without_other_people(account: Account) -> Account:
    machine = replace(account.machine, available=account.machine.memory - _drivers_ram(account))
    cards = {
        uuid: replace(x, card=replace(x.card, fault=None), foreign=0, others=[], computing=False)
        for uuid, x in account.cards.items()
    }
    return replace(account, machine=machine, cards=cards)


def _if_its_cards_are_gone(state: State, study: Study) -> list[Action]:
    driver = study.progress.driver
    assert driver is not None
    gpus = state.machines[driver.lease.node].gpus
    there = {card.uuid for card in gpus.cards if not card.lost and not card.disabled}
    is_gone = not gpus.fault and any(share.uuid not in there for share in driver.lease.cards)
    is_stuck = is_gone and driver.stage == "returning" and study.running[JOB].phase == Running()
    return _queue_again(study, None) if is_stuck else []


def _queue_again(study: Study, behind: int | None) -> list[Action]:
    job = study.running[JOB]
    assert study.progress.driver is not None
    job.phase, study.progress.driver.behind = Running("makes room"), behind
    return [SaveStudy(study), SaveTrial(job), Stop(job.attempt_id, job.attempts[-1].lease.node)]


def _in_its_own_way(study: Study, books: list[Account], need: Need) -> str:
    cards = [card for account in books for card in account.cards.values() if card.parked]
    card = max(cards, key=lambda card: card.parked[study.id].memory, default=None)
    remedy = "Load the model inside the objective, ask for less, or submit with --no-intercept"
    if card is None or _fits(books, replace(need, ram=0)):
        ram = format_size(study.running[JOB].attempts[-1].use.ram or 0)
        more = format_size(need.ram or 0)
        return f"the script holds {ram} of RAM, and a trial needs {more} more. {remedy}"
    wanted = "the card to itself" if card.card.single_process else format_size(need.memory)
    return (
        f"the script holds {format_size(card.parked[study.id].memory)} of the "
        f"{format_size(card.card.capacity)} on GPU {card.card.index} while it waits, "
        f"and a trial needs {wanted}. {remedy}"
    )
