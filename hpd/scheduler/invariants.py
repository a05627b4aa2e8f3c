"""What must hold after every event. The tests check it each time."""

from collections import defaultdict

from hpd.model.records import Lease, Running, Share, Waiting
from hpd.scheduler import accounting, results, run_queue
from hpd.scheduler.placement import place_on
from hpd.scheduler.reservation import reserve
from hpd.scheduler.state import State, Study
from hpd.scheduler.timed_studies import timed_metric


def violations(state: State) -> list[str]:
    found = [f"study {x.id} {text}" for x in state.studies.values() for text in _of_study(x)]
    for node, machine in state.machines.items():
        if machine.away and not machine.memory:  # what it has is not known
            continue
        leases: list[Lease] = [lease for _, _, lease in state.leases(node)]
        if sum(lease.cpus for lease in leases) > machine.cpus + 1e-6:
            found.append(f"cores are over-leased on {node}")
        if len([x for x in leases if x.cpus]) > 1 and any(
            timed_metric(study.spec_of(trial)) for study, trial, _ in state.leases(node)
        ):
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


def stale_caches(state: State) -> list[str]:
    """Works out afresh all that the state keeps to spare work."""
    return _of_nodes_caches(state) + _of_filing(state)


def _of_nodes_caches(state: State) -> list[str]:
    found = []
    listed = [(x.node, study.id, t.number if t else None) for study, t, x in state.leases()]
    held: set[tuple[str, int, int | None]] = set()
    for id, study in state.studies.items():
        held |= {(x.attempts[-1].lease.node, id, x.number) for x in study.running.values()}
        held |= {(study.sampling.node, id, None)} if study.sampling else set()
    if len(listed) != len(held) or set(listed) != held:
        found.append("the list of leases is stale")
    for node, book in state.books.items():
        if accounting.is_current(state, book) and not _is_fresh(state, book):
            found.append(f"the books of {node} are stale")
    for need, refused in state.refused.items():
        for node, (book, reason) in refused.now.items():
            if book is state.books.get(node) and place_on(book, need) != reason:
                found.append(f"a refusal by {node} is stale")
        for node, book in refused.even_if_empty.items():
            if book is state.books.get(node) and reserve([book], 0, "", need):
                found.append(f"a refusal to reserve on {node} is stale")
    return found


def _is_fresh(state: State, book: accounting.Account) -> bool:
    fresh = accounting.draw_up(state, book.machine.node)
    return book == fresh and all(
        (card.free, card.load) == (fresh.cards[uuid].free, fresh.cards[uuid].load)
        for uuid, card in book.cards.items()
    )


def _of_filing(state: State) -> list[str]:
    found = []
    for id, study in state.studies.items():
        if study.part not in (None, run_queue.part_of_pool(state, study)):
            found.append(f"study {id} has a stale part of the pool")
        for estimator in study.estimators.values():
            for number in study.waiting.keys() & estimator.predictions.keys():
                if estimator.predictions[number] != estimator.predict(study.waiting[number].params):
                    found.append(f"study {id} has a stale prediction")
        if not _is_filed_rightly(state, study):
            found.append(f"study {id} is filed wrongly")
    filed = sorted(x.rank for x in state.studies.values() if x.queue and x.rank)
    lists = [queue.ranks for queue in state.queues.values()]
    are_in_order = all(ranks and ranks == sorted(ranks) for ranks in lists)
    if not are_in_order or sorted(rank for ranks in lists for rank in ranks) != filed:
        found.append("the queues do not hold the studies that are filed there")
    return found + ["a loose study is over"] * bool(state.loose.keys() - state.studies.keys())


def _is_filed_rightly(state: State, study: Study) -> bool:
    if study.id in state.loose:
        return study.queue is None
    if run_queue.is_special(study):
        return False
    line = run_queue.line_of(study)
    if not isinstance(line, list):
        return study.queue is None and study.blocked == line
    is_in_its_queue = study.queue is state.queues.get(run_queue.ask_of(study, line), False)
    return is_in_its_queue and study.rank == run_queue.rank_of(state, study)


def _of_study(study: Study) -> list[str]:
    progress, limit = study.progress, study.spec.max_concurrent
    wants_room = study.waiting or (results.wants_new_trial(study) and not study.sampling)
    live = progress.counts.get("waiting", 0), progress.counts.get("running", 0)
    waiting, running = (
        sum(not study.is_driver(trial) for trial in trials.values())
        for trials in (study.waiting, study.running)
    )
    checks = {
        "has lost a trial": sum(progress.counts.values()) == progress.made
        and (waiting, running) == live
        and len(study.paused) == progress.counts.get("paused", 0),
        "files a trial wrongly": all(isinstance(t.phase, Waiting) for t in study.waiting.values())
        and all(isinstance(t.phase, Running) for t in study.running.values()),
        "is over its budget": progress.budget is None or progress.made <= progress.budget,
        "is over max_concurrent": limit is None or running + (study.sampling is not None) <= limit,
        "waits without a reason": not wants_room or study.blocked is not None,
        "has a round that nobody decides": not study.paused
        or bool(
            study.is_deciding
            or wants_room
            or study.waiting
            or running
            or study.sampling
            or progress.driver
        ),
        "is over but still held": study.is_placing_files or results.ending(study, 0) is None,
    }
    return [text for text, holds in checks.items() if not holds]
