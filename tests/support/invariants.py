"""What must hold of the scheduler's state after every event."""

from collections import defaultdict

from hpd.model.checkpoint import OutputIndex
from hpd.model.lease import Share
from hpd.model.node_account import Account
from hpd.model.study import Study
from hpd.profiling.timed_metrics import timed_metric
from hpd.protocol.hardware import Machine
from hpd.scheduler import node_accounting, results, run_queue
from hpd.scheduler.placement import place_on
from hpd.scheduler.reservation import reserve_on
from hpd.scheduler.state import State


def violations(state: State) -> list[str]:
    found = [f"study {x.id} {text}" for x in state.studies.values() for text in _of_study(x)]
    for machine in state.machines.values():
        if machine.memory or not machine.away:  # else what it has is not known
            found += _of_machine(state, machine)
    return found


def stale_caches(state: State) -> list[str]:
    """Works out afresh all that the state keeps to spare work."""
    return _of_accounts(state) + _of_queues(state)


def _of_machine(state: State, machine: Machine) -> list[str]:
    found, node = [], machine.node
    leases = [lease for _, _, lease in state.leases(node)]
    if sum(lease.cpus for lease in leases) > machine.cpus + 1e-6:
        found.append(f"cores are over-leased on {node}")
    is_timed = any(timed_metric(study.spec_of(trial)) for study, trial, _ in state.leases(node))
    if is_timed and len([x for x in leases if x.cpus]) > 1:
        found.append(f"a timed trial has company on {node}")
    if sum(lease.memory for lease in leases) > machine.memory:
        found.append(f"RAM is over-leased on {node}")
    shares: dict[str, list[Share]] = defaultdict(list)
    for share in (share for lease in leases for share in lease.cards):
        shares[share.uuid].append(share)
    for card in machine.gpus.cards:
        here = shares[card.uuid]
        is_shared = len(here) > 1 and (card.single_process or any(x.whole for x in here))
        if is_shared or sum(share.memory for share in here) > card.capacity:
            found.append(f"GPU {card.index} is over-leased on {node}")
    return found


def _of_study(study: Study) -> list[str]:
    record, limit = study.record, study.spec.max_concurrent
    by_state = {"waiting": study.waiting, "running": study.running, "paused": study.paused}
    live = {
        state: sum(not study.is_controller(trial) for trial in trials.values())
        for state, trials in by_state.items()
    }
    wants_room = study.waiting or (results.wants_new_trial(study) and not study.sampling)
    is_active = wants_room or live["running"] or study.sampling or study.controller
    index, rebuilt = study.outputs, OutputIndex(study.outputs.by_trial)
    checks = {
        "has lost a trial": sum(record.counts.values()) == record.created
        and all(record.counts.get(state, 0) == count for state, count in live.items()),
        "lists a trial wrongly": all(x.state == s for s in by_state for x in by_state[s].values()),
        "has more trials than planned": record.planned is None or record.created <= record.planned,
        "is over max_concurrent": not limit or live["running"] + bool(study.sampling) <= limit,
        "waits without a reason": not wants_room or study.blocked is not None,
        "has paused trials that nothing resumes": is_active or not study.paused,
        "is over but still held": study.is_placing_files or results.ending(study, 0) is None,
        "has a stale index of outputs": (index.owners, index.ranking)
        == (rebuilt.owners, rebuilt.ranking)
        and index.by_trial.keys() & study.live.keys() <= index.unsettled,
    }
    return [text for text, holds in checks.items() if not holds]


def _of_accounts(state: State) -> list[str]:
    found = []
    listed = [(node, *key) for node, holders in state.holders.items() for key in holders]
    held: set[tuple[str, int, int | None]] = set()
    for id, study in state.studies.items():
        held |= {(x.attempt.lease.node, id, x.number) for x in study.running.values()}
        held |= {(study.sampling.node, id, None)} if study.sampling else set()
    if set(listed) != held:
        found.append("the list of leases is stale")
    for node, account in state.accounts.items():
        if not _is_fresh(state, account):
            found.append(f"the account of {node} is stale")
        if any(place_on(account, need) != why for need, why in account.refusals.items()):
            found.append(f"a refusal by {node} is stale")
        if any(reserve_on(account, 0, "", need) for need in account.refusals_if_empty):
            found.append(f"a refusal to reserve on {node} is stale")
    return found


def _is_fresh(state: State, account: Account) -> bool:
    fresh = node_accounting.new_account(state, account.machine.node)
    return account == fresh and all(
        (card.free, card.load) == (fresh.cards[uuid].free, fresh.cards[uuid].load)
        for uuid, card in account.cards.items()
    )


def _of_queues(state: State) -> list[str]:
    found = []
    for id, study in state.studies.items():
        if study.position.pool_share not in (None, run_queue.pool_share(state, study)):
            found.append(f"study {id} has a stale share of the pool")
        for model in study.record.footprint.models.values():
            for number in study.waiting.keys() & model.predictions.keys():
                if model.predictions[number] != model.predict(study.waiting[number].params):
                    found.append(f"study {id} has a stale prediction")
        if not _is_queued_rightly(state, study):
            found.append(f"study {id} is queued wrongly")
    positions = (study.position for study in state.studies.values())
    queued = sorted(x.order for x in positions if x.queue and x.order)
    lists = [queue.turns for queue in state.queues.values()]
    are_in_order = all(turns and turns == sorted(turns) for turns in lists)
    if not are_in_order or sorted(turn for turns in lists for turn in turns) != queued:
        found.append("the queues do not hold the studies that are queued there")
    if state.unqueued.keys() - state.studies.keys():
        found.append("a study that is over is still looked at")
    return found


def _is_queued_rightly(state: State, study: Study) -> bool:
    queue = study.position.queue
    if study.id in state.unqueued:
        return queue is None
    if run_queue.is_special(study):
        return False
    line = run_queue.line_of(study)
    if not isinstance(line, list):
        return queue is None and study.blocked == line
    is_in_its_queue = queue is state.queues.get(run_queue.demand_of(study, line), False)
    return is_in_its_queue and study.position.order == run_queue.turn_of(state, study)
