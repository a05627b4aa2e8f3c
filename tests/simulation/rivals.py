"""Other ways to place the same trials, on the same clock, to measure the scheduler against."""

from tests.simulation.workloads import GIB
from tests.simulation.world import RESERVED, rate


def _run(workload, order, admits):
    """Returns the ticks taken, and how many trials ran out of memory."""
    room = [size * GIB - RESERVED for size in workload.sizes]
    truths = [[plan.truth(n) for n in range(plan.spec.run_cap)] for plan in workload.plans]
    waiting = sorted(((n / len(x), x[n]) for x in truths for n in range(len(x))), key=order)
    waiting = [truth for _, truth in waiting]
    cards, ticks, failed, changed = [[] for _ in room], 0, 0, True
    while waiting or any(cards):
        for truth in list(waiting) if changed else ():
            fits = [
                x for x, card in enumerate(cards) if admits([t for t, _ in card], truth, room[x])
            ]
            if fits:
                index = min(fits, key=lambda x: (sum(t.busy for t, _ in cards[x]), room[x]))
                waiting.remove(truth)
                if sum(t.peak for t, _ in cards[index]) + truth.peak > room[index]:
                    failed += 1
                else:
                    cards[index].append((truth, 0.0))
        ticks += 1
        before = sum(map(len, cards))
        for card in cards:
            speed = rate(t.busy for t, done in card if done >= t.loading and done)
            moved = [(t, done + (speed if done >= t.loading and done else 1)) for t, done in card]
            card[:] = [(t, done) for t, done in moved if done < t.ticks]
        changed = sum(map(len, cards)) < before
    return ticks, failed


def offline(workload):
    """Knows every trial that the search will make, as well as its needs. It may take them in any
    order, owes studies no fair share, and gets the best of three tries."""

    def admits(there, new, room):
        return sum(t.peak for t in there) + new.peak <= room and sum(t.busy for t in there) < 100

    orders = [lambda x: x[0], lambda x: -x[1].peak, lambda x: (-x[1].busy, -x[1].peak)]
    return min(_run(workload, order, admits) for order in orders)


def fixed(workload, per_card):
    """A fraction of a card for each trial, with no look at memory. A trial that doesn't fit is
    lost, at no cost in time."""
    return _run(workload, lambda x: x[0], lambda there, new, room: len(there) < per_card)
