"""Remembers which nodes had no room for a need, so that only those that changed are asked again.

A node's account is a new object after every change, so a refusal holds for as long as it is of the
very same account.
"""

from msgspec.structs import replace

from hpd.model.lease import Lease
from hpd.model.need import Need
from hpd.model.node_account import Account, Reservation
from hpd.model.reasons import Reason
from hpd.scheduler.node_selection import place
from hpd.scheduler.placement import BUSY
from hpd.scheduler.reservation import reserve
from hpd.scheduler.state import Refusals, State


class PlacementCache:
    """For one round. What it is not asked is forgotten."""

    def __init__(self, state: State, accounts: dict[str, Account]) -> None:
        self._accounts, self._earlier = accounts, state.refusals
        self._known = state.refusals = {}

    def place(self, need: Need) -> Lease | Reason:
        return place(self._accounts, need, self._of(need).now)

    def reserve(self, study: int, label: str, need: Need) -> Reservation | None:
        """On the first node where that is possible."""
        known = self._of(need).even_if_empty
        for node, account in self._accounts.items():
            if known.get(node) is not account:
                if made := reserve(account, study, label, need):
                    return made
                known[node] = account
        return None

    def _of(self, need: Need) -> Refusals:
        # A load changes at every reading. Apart from a reservation, only whether it is high counts.
        need = replace(need, load=BUSY if need.load >= BUSY else 0, preferred_node=None)
        if need not in self._known:
            self._known[need] = self._earlier.get(need) or Refusals()
        return self._known[need]
