"""Chooses among the nodes of a pool. A trial's ranks all stay on one."""

from collections.abc import Callable, Iterable

from hpd.model.reasons import OnNodes, Reason
from hpd.model.records import Lease
from hpd.profiling.resource_request import Need
from hpd.protocol.machine import LOCAL
from hpd.scheduler.accounting import Account
from hpd.scheduler.placement import place_on


def place(books: Iterable[Account], need: Need) -> Lease | Reason:
    return choose(list(books), need, lambda account: place_on(account, need), {})


def choose(
    books: list[Account],
    need: Need,
    ask: Callable[[Account], Lease | Reason],
    refusals: dict[str, Reason],
) -> Lease | Reason:
    """On the node that has the trial's checkpoint, or else on the emptiest. Those whose `refusals`
    are known are not asked."""
    hopeful = [account for account in books if account.machine.node not in refusals]
    if len(hopeful) > 1:
        hopeful.sort(key=lambda account: _rank(account, need))
    tight = None
    for account in hopeful:
        found = ask(account)
        if not isinstance(found, Lease):
            refusals[account.machine.node] = found
        elif all(share.memory >= need.memory for share in found.cards):
            return found
        else:  # all that this node has, which is less than the estimate
            tight = tight or found
    if tight or len(books) == 1:
        return tight or refusals[books[0].machine.node]
    return OnNodes(refusals)


def _rank(account: Account, need: Need) -> tuple[bool, float, float, bool]:
    machine, cards = account.machine, account.cards.values()
    sharing = min([len(card.tenants) for card in cards], default=0) if need.gpus else 0
    load = account.cpus / machine.cpus if machine.cpus else 1
    return machine.node != need.near, sharing, load, machine.node != LOCAL
