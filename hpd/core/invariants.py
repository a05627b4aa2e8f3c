"""What must hold after every event. The tests check it each time."""

from collections import defaultdict

from hpd.core import results
from hpd.core.records import Lease, Running, Share, Waiting
from hpd.core.state import State, Study


def violations(state: State) -> list[str]:
    found = [f"study {x.id} {text}" for x in state.studies.values() for text in _of_study(x)]
    for node, machine in state.machines.items():
        leases: list[Lease] = [lease for _, _, lease in state.leases() if lease.node == node]
        if sum(lease.cpus for lease in leases) > machine.cpus + 1e-6:
            found.append(f"cores are over-leased on {node}")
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
        "is over but still held": results.ending(study, 0) is None,
    }
    return [text for text, holds in checks.items() if not holds]
