"""Works out each node's account from its leases and the last reading of its cards."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from hpd.model.attempt import ObservedUsage
from hpd.model.lease import Lease
from hpd.model.node_account import Account, CardAccount, Holder, Tenant, unexplained
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.profiling.timed_metrics import timed_metric
from hpd.protocol.hardware import AttemptId, Card
from hpd.scheduler.state import State


def held_by_others(card: Card, attempt: AttemptId) -> int:
    """By living processes that surely are not the attempt's, its controller's or a desktop's."""

    def is_own(owner: AttemptId) -> bool:
        return owner == attempt or (owner.study, owner.trial) == (attempt.study, JOB)

    living = (p for p in card.processes if p.alive and not p.graphics)
    return sum(p.memory or 0 for p in living if not (p.attempt and is_own(p.attempt)))


def memory_by_attempt(card: Card) -> dict[AttemptId, int]:
    found: dict[AttemptId, int] = defaultdict(int)
    for process in card.processes:
        if process.attempt and process.memory is not None:
            found[process.attempt] += process.memory
    return dict(found)


def kept_by_controller(accounts: Iterable[Account], study: int) -> int:
    """The least that it keeps on any of its cards."""
    cards = (card for account in accounts for card in account.cards.values())
    return min((x.controllers[study].memory for x in cards if study in x.controllers), default=0)


def accounts(state: State) -> dict[str, Account]:
    """They are kept for the next caller, so only whoever grants a lease may write in them."""
    return {node: account_of(state, node) for node in state.machines}


def account_of(state: State, node: str) -> Account:
    if node not in state.accounts:
        state.accounts[node] = new_account(state, node)
    return state.accounts[node]


def charge(account: Account, lease: Lease, study: Study, trial: Trial | None) -> None:
    """One that has yet to start is expected to have its study's load."""
    attempt, usage = None, ObservedUsage(load=study.record.footprint.load)
    if trial and trial.number in study.running:
        attempt, usage = trial.attempt_id, trial.attempt.usage
    ram_in_use, is_timed = usage.ram or 0, timed_metric(study.spec_of(trial)) is not None
    ram = max(lease.memory, ram_in_use)
    holder = Holder(study.label(trial), attempt, lease.cpus, ram, ram_in_use, usage.load, is_timed)
    account.charge(holder, lease.cards, usage.gpu or 0)


def new_account(state: State, node: str) -> Account:
    machine, is_traceable = state.machines[node], node in state.traceable_nodes
    cards = {card.uuid: CardAccount(card) for card in machine.gpus.cards}
    account = Account(machine, cards, is_draining=bool(state.drains), capacities=state.capacities)
    idle = []
    for study, trial, lease in state.leases(node):
        if trial and trial is study.idle_controller:
            idle.append(study)
            ram = trial.attempt.usage.ram or 0
            account.controllers[study.id] = Holder(study.label(trial), trial.attempt_id, ram=ram)
        else:
            charge(account, lease, study, trial)
    labels = {holder.attempt: holder.label for holder in account.holders if holder.attempt}
    for ended in state.unfreed:
        if ended.node == node and (card := cards.get(ended.share.uuid)):
            card.is_freeing = True
            if not ended.is_read:
                holder = Holder(f"{ended.label} (just ended)", ended.attempt)
                card.tenants.append(Tenant(holder, ended.share.memory, ended.share))
    idle.sort(key=lambda study: study.id)
    for uuid, card in cards.items():
        in_use = memory_by_attempt(card.card)
        _add_controllers(card, in_use, idle, is_traceable)
        _add_memory_in_use(card, in_use, labels, is_traceable)
        card.is_others_busy = (node, uuid) in state.foreign_activity
    return account


def _add_controllers(
    account: CardAccount, in_use: dict[AttemptId, int], idle: list[Study], is_traceable: bool
) -> None:
    for study in idle:
        job, controller = study.running[JOB], study.controller
        assert controller is not None
        memory = in_use.pop(job.attempt_id, 0)
        if not is_traceable and any(x.uuid == account.card.uuid for x in controller.lease.cards):
            memory = min(controller.held, account.card.used - account.kept_by_controllers)
        if memory > 0:
            account.controllers[study.id] = Tenant(Holder(study.label(job), job.attempt_id), memory)


def _add_memory_in_use(
    account: CardAccount,
    in_use: dict[AttemptId, int],
    labels: dict[AttemptId, str],
    is_traceable: bool,
) -> None:
    card = account.card
    account.others = [process for process in card.processes if not process.attempt]
    account.foreign = card.used - sum(in_use.values()) - account.kept_by_controllers
    if not is_traceable and not in_use and account.tenants and not card.unified:
        # Under WSL or in a container our processes can't be told from others. What has come since
        # our first attempt did is taken as ours.
        ours = unexplained(card) - account.baseline
        account.foreign -= ours
        account.others = [process for process in account.others if process.alive]
        if (excess := ours - sum(tenant.memory for tenant in account.tenants)) > 0:
            account.tenants.append(Tenant(Holder("use beyond their leases", None), excess))
    for at, tenant in enumerate(account.tenants):
        used = in_use.pop(tenant.holder.attempt, 0) if tenant.holder.attempt else 0
        if used > tenant.memory:
            account.tenants[at] = replace(tenant, memory=used)
    for attempt, used in in_use.items():
        label = labels.get(attempt, f"attempt {attempt}")
        account.tenants.append(Tenant(Holder(f"{label} (without a lease)", attempt), used))
    account.foreign = max(account.foreign, 0)
