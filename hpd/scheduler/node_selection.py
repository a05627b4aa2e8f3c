"""Chooses among the nodes of a pool. A trial's ranks all stay on one."""

from collections.abc import Iterable

from hpd.model.lease import Lease
from hpd.model.need import Need
from hpd.model.node_account import Account
from hpd.model.reasons import OnNodes, Reason
from hpd.protocol.machine import LOCAL
from hpd.scheduler.placement import place_on


def fits(accounts: Iterable[Account], need: Need) -> bool:
    return any(isinstance(place_on(account, need), Lease) for account in accounts)


def place(
    accounts: dict[str, Account], need: Need, known: dict[str, tuple[Account, Reason]]
) -> Lease | Reason:
    """On the node that has the trial's checkpoint, or else on the emptiest. An account that is
    `known` to have no room is not asked, and one that refuses is added there."""
    refusals = {node: why for node, (account, why) in known.items() if account is accounts[node]}
    candidates = [account for node, account in accounts.items() if node not in refusals]
    if len(candidates) > 1:
        candidates.sort(key=lambda account: _score(account, need))
    tight = None
    for account in candidates:
        found, node = place_on(account, need), account.machine.node
        if not isinstance(found, Lease):
            refusals[node] = found
            if account.reservation is None:
                known[node] = account, found
        elif all(share.memory >= need.gpu_memory for share in found.cards):
            return found
        else:  # all that this node has, which is less than the estimate
            tight = tight or found
    return tight or (OnNodes(refusals) if len(accounts) != 1 else refusals.popitem()[1])


def _score(account: Account, need: Need) -> tuple[bool, float, float, bool]:
    machine, cards = account.machine, account.cards.values()
    sharing = min([len(card.tenants) for card in cards], default=0) if need.gpus else 0
    load = account.cpus / machine.cpus if machine.cpus else 1
    return machine.node != need.preferred_node, sharing, load, machine.node != LOCAL
