"""Chooses among the nodes of a pool. A trial's ranks all stay on one.

Each account remembers what it has refused, so only the nodes that have changed are asked again. A
node that is away remembers nothing, as no reading would ever renew its account.
"""

from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from hpd.model.lease import Lease
from hpd.model.need import Need
from hpd.model.node_account import Account, Reservation
from hpd.model.reasons import OnNodes, Reason
from hpd.protocol.hardware import LOCAL
from hpd.scheduler.placement import BUSY, place_on
from hpd.scheduler.reservation import reserve_on


def fits(accounts: Iterable[Account], need: Need) -> bool:
    return any(isinstance(place_on(account, need), Lease) for account in accounts)


def place(accounts: dict[str, Account], need: Need) -> Lease | Reason:
    """On the node that has the trial's checkpoint, or else on the emptiest."""
    key = _key(need)
    refusals = {node: why for node, x in accounts.items() if (why := x.refusals.get(key))}
    candidates = [account for node, account in accounts.items() if node not in refusals]
    if len(candidates) > 1:
        candidates.sort(key=lambda account: _score(account, need))
    tight = None
    for account in candidates:
        found, node = place_on(account, need), account.machine.node
        if not isinstance(found, Lease):
            refusals[node] = found
            if account.reservation is None and not account.machine.away:
                account.refusals[key] = found
        elif all(share.memory >= need.gpu_memory for share in found.cards):
            return found
        else:  # all that this node has, which is less than the estimate
            tight = tight or found
    return tight or (OnNodes(refusals) if len(accounts) != 1 else refusals.popitem()[1])


def reserve(accounts: dict[str, Account], study: int, label: str, need: Need) -> Reservation | None:
    """On the first node where that is possible."""
    key = _key(need)
    for account in accounts.values():
        if key not in account.refusals_if_empty and not account.machine.away:
            if made := reserve_on(account, study, label, need):
                return made
            account.refusals_if_empty.add(key)
    return None


def _key(need: Need) -> Need:
    """A load changes at every reading. Apart from a reservation, only whether it is high counts."""
    return _interned(replace(need, load=BUSY if need.load >= BUSY else 0, preferred_node=None))


@lru_cache(maxsize=4096)
def _interned(need: Need) -> Need:
    """The same object for equal needs, which spares comparing their fields at every node."""
    return need


def _score(account: Account, need: Need) -> tuple[bool, float, float, bool]:
    machine, cards = account.machine, account.cards.values()
    sharing = min([len(card.tenants) for card in cards], default=0) if need.gpus else 0
    load = account.cpus / machine.cpus if machine.cpus else 1
    return machine.node != need.preferred_node, sharing, load, machine.node != LOCAL
