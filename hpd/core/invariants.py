"""What must hold after every event. The tests check it each time."""

from collections import Counter

from hpd.core import accounting, results
from hpd.core.placement import place
from hpd.core.records import Lease, Running, Waiting
from hpd.core.state import State


def violations(state: State) -> list[str]:
    found = []
    books = accounting.accounts(state)
    for node, account in books.items():
        if account.cpus < 0 or account.memory < 0:
            found.append(f"cores or RAM are over-leased on {node}")
    holders = Counter((x.node, share.uuid) for _, _, x in state.leases() for share in x.cards)
    found += [
        f"card {card} is leased {count} times" for card, count in holders.items() if count > 1
    ]
    for study in state.studies.values():
        progress, limit = study.progress, study.spec.max_concurrent
        wants_room = study.waiting or (results.wants_new_trial(study) and not study.sampling)
        held = len(study.running) + (study.sampling is not None)
        has_room = isinstance(place(books.values(), study.spec.resources), Lease)
        checks = {
            "has lost a trial": sum(progress.counts.values()) == progress.made,
            "miscounts its live trials": (len(study.waiting), len(study.running))
            == (progress.counts.get("waiting", 0), progress.counts.get("running", 0)),
            "files a trial wrongly": all(
                isinstance(t.phase, Waiting) for t in study.waiting.values()
            )
            and all(isinstance(t.phase, Running) for t in study.running.values()),
            "is over its budget": progress.budget is None or progress.made <= progress.budget,
            "is over max_concurrent": limit is None or held <= limit,
            "waits without a reason": not wants_room or study.blocked is not None,
            "waits though there is room": not (wants_room and has_room and held != limit),
            "is over but still held": results.ending(study, 0) is None,
        }
        found += [f"study {study.id} {text}" for text, holds in checks.items() if not holds]
    return found
