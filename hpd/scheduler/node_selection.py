"""Chooses among the nodes of a pool. A trial's ranks all stay on one."""

from collections.abc import Callable, Iterable

from hpd.model.lease import Lease
from hpd.model.need import Need
from hpd.model.node_account import Account
from hpd.model.reasons import OnNodes, Reason
from hpd.protocol.machine import LOCAL
from hpd.scheduler.placement import place_on


def place(accounts: Iterable[Account], need: Need) -> Lease | Reason:
    return choose(list(accounts), need, lambda account: place_on(account, need), {})


def choose(
    accounts: list[Account],
    need: Need,
    ask: Callable[[Account], Lease | Reason],
    refusals: dict[str, Reason],
) -> Lease | Reason:
    """On the node that has the trial's checkpoint, or else on the emptiest. Those whose `refusals`
    are known are not asked."""
    candidates = [account for account in accounts if account.machine.node not in refusals]
    if len(candidates) > 1:
        candidates.sort(key=lambda account: _score(account, need))
    tight = None
    for account in candidates:
        found = ask(account)
        if not isinstance(found, Lease):
            refusals[account.machine.node] = found
        elif all(share.memory >= need.gpu_memory for share in found.cards):
            return found
        else:  # all that this node has, which is less than the estimate
            tight = tight or found
    if tight or len(accounts) == 1:
        return tight or refusals[accounts[0].machine.node]
    return OnNodes(refusals)


def _score(account: Account, need: Need) -> tuple[bool, float, float, bool]:
    machine, cards = account.machine, account.cards.values()
    sharing = min([len(card.tenants) for card in cards], default=0) if need.gpus else 0
    load = account.cpus / machine.cpus if machine.cpus else 1
    return machine.node != need.preferred_node, sharing, load, machine.node != LOCAL
