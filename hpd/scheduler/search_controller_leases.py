"""Leases for scripts that run their own search, which must never leave the pool in a deadlock.

Such a controller holds no lease while its trials run, but keeps some memory. If controllers leave
no room for any trial, the youngest is queued again, behind the oldest. So the oldest always gets
on, unless it is in its own way, and then it fails.
"""

from msgspec.structs import replace

from hpd.model.lease import Lease
from hpd.model.need import Need
from hpd.model.node_account import Account
from hpd.model.reasons import Closed
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.profiling.resource_request import need_of, need_to_return
from hpd.protocol.units import format_size
from hpd.scheduler import node_accounting, results, submit_checks, transitions
from hpd.scheduler.node_selection import fits
from hpd.scheduler.state import State


def give_up_lease(state: State, study: Study, job: Trial, now: float) -> None:
    lease = job.attempt.lease
    # What it keeps on its cards is known only once they have been read again.
    for share in lease.cards:
        transitions.await_freeing(state, study, job, replace(share, unexplained=2**62), now)
    job.attempt.usage.gpu = None
    transitions.set_lease(state, study, job, Lease(lease.node, (), 0.0, 0))
    if why := submit_checks.objection(state, study.spec.resources):
        study.source.abort(study, f"its resources_per_trial can never be met: {why}")


def why_nothing_starts(state: State, study: Study) -> Closed | None:
    """Trials run only while their controller waits for them, and it starts only once they are
    gone."""
    controller, job = study.controller, study.running.get(JOB)
    assert controller is not None
    if job:
        is_searching = controller.stage != "outside" and job.runs_on and controller.has_fork_point
        has_work = study.waiting or results.wants_new_trial(study)
        return Closed("its script is not ready for it") if has_work and not is_searching else None
    ahead = state.studies.get(controller.behind) if controller.behind is not None else None
    if ahead and JOB in ahead.running and JOB in study.waiting:
        return Closed(f"its script has made room for that of {ahead.spec.name}, and runs after it")
    if controller.behind is not None:
        controller.behind = None
        transitions.save(study)
    may_start = JOB in study.waiting and not study.running
    return Closed("its trials are being stopped") if study.waiting and not may_start else None


def resolve_deadlock(state: State) -> bool:
    """Says whether it has changed anything."""
    idle = [study for study in state.unqueued.values() if study.idle_controller]  # never queued
    stranded = [study for study in idle if _is_stranded(state, study)]
    for study in stranded:
        _queue_again(study, behind=None)
    if stranded or not idle or not _is_at_a_standstill(state, idle):
        return bool(stranded)
    accounts = [account.emptied() for account in node_accounting.accounts(state).values()]
    needs = [_next_need(accounts, study) for study in idle]
    if any(need is None or fits(accounts, need) for need in needs):
        return False
    without = [_without_controllers(account) for account in accounts]
    if not any(need and fits(without, need) for need in needs):
        return False
    oldest, *others = sorted(idle, key=lambda study: (-study.spec.priority, study.id))
    if others:
        _queue_again(others[-1], behind=oldest.id)
        return True
    (need,) = needs
    assert need is not None
    if need.pinned_cards is not None or fits([_without_other_people(x) for x in accounts], need):
        return False
    oldest.source.abort(oldest, _in_its_own_way(oldest, accounts, need))
    return True


def _is_at_a_standstill(state: State, idle: list[Study]) -> bool:
    is_freeing = any(ended.attempt.trial == JOB for ended in state.unfreed)
    return not is_freeing and all(
        x.running[JOB].runs_on and len(x.running) == 1 and not x.sampling and x.blocked
        for x in idle
    )


def _next_need(accounts: list[Account], study: Study) -> Need | None:
    assert study.controller is not None
    if study.record.paused:
        return None
    if study.controller.stage == "returning":
        return need_to_return(study, node_accounting.kept_by_controller(accounts, study.id))
    trial = next(iter(study.waiting.values()), None)
    return need_of(study, trial) if trial or results.wants_new_trial(study) else None


def _without_controllers(account: Account) -> Account:
    available = account.machine.available + account.controllers_ram
    cards = {uuid: replace(card, controllers={}) for uuid, card in account.cards.items()}
    machine = replace(account.machine, available=available)
    return replace(account, machine=machine, cards=cards, controllers={})


def _without_other_people(account: Account) -> Account:
    machine = replace(account.machine, available=account.machine.memory - account.controllers_ram)
    cards = {
        uuid: replace(
            x, card=replace(x.card, fault=None), foreign=0, others=[], is_others_busy=False
        )
        for uuid, x in account.cards.items()
    }
    return replace(account, machine=machine, cards=cards)


def _is_stranded(state: State, study: Study) -> bool:
    """It has lost the cards that it would return to, or has nothing to fork trials from."""
    controller = study.controller
    assert controller is not None
    gpus = state.machines[controller.lease.node].gpus
    there = {card.uuid for card in gpus.cards if not card.lost and not card.disabled}
    is_gone = not gpus.fault and any(share.uuid not in there for share in controller.lease.cards)
    cannot_fork = not controller.has_fork_point and len(study.running) == 1
    is_stuck = is_gone if controller.stage == "returning" else cannot_fork
    return is_stuck and study.running[JOB].runs_on


def _queue_again(study: Study, behind: int | None) -> None:
    assert study.controller is not None
    study.controller.behind = behind
    transitions.stop(study, study.running[JOB], "makes room")


def _in_its_own_way(study: Study, accounts: list[Account], need: Need) -> str:
    cards = [card for account in accounts for card in account.cards.values() if card.controllers]
    card = max(cards, key=lambda card: card.controllers[study.id].memory, default=None)
    remedy = "Load the model inside the objective, ask for less, or submit with --no-intercept"
    if card is None or fits(accounts, replace(need, ram=0)):
        ram = format_size(study.running[JOB].attempt.usage.ram or 0)
        more = format_size(need.ram or 0)
        return f"the script holds {ram} of RAM, and a trial needs {more} more. {remedy}"
    wanted = "the card to itself" if card.card.single_process else format_size(need.gpu_memory)
    return (
        f"the script holds {format_size(card.controllers[study.id].memory)} of the "
        f"{format_size(card.card.capacity)} on GPU {card.card.index} while it waits, "
        f"and a trial needs {wanted}. {remedy}"
    )
