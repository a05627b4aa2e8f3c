"""Remembers which nodes had no room for a need, so that only those that changed are asked again.

A node's account is a new object after every change, so a refusal holds for as long as it is of the
very same account.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from hpd.model.lease import Lease
from hpd.model.need import Need
from hpd.model.node_account import Account, Reservation
from hpd.model.reasons import Reason
from hpd.scheduler.node_selection import choose
from hpd.scheduler.placement import BUSY, place_on
from hpd.scheduler.reservation import reserve
from hpd.scheduler.state import Refusals, State


class PlacementCache:
    """For one round. What it is not asked is forgotten."""

    def __init__(self, state: State) -> None:
        self._earlier = state.refusals
        self._known = state.refusals = {}

    def place(self, accounts: Iterable[Account], need: Need) -> Lease | Reason:
        """As `node_selection.place`."""
        known, accounts = self._of(need).now, list(accounts)

        def ask(account: Account) -> Lease | Reason:
            found = place_on(account, need)
            if not isinstance(found, Lease) and account.reservation is None:
                known[account.machine.node] = account, found
            return found

        holding = {
            node: refusal[1]
            for account in accounts
            if (refusal := known.get(node := account.machine.node)) and refusal[0] is account
        }
        return choose(accounts, need, ask, holding)

    def reserve(
        self, accounts: Iterable[Account], study: int, label: str, need: Need
    ) -> Reservation | None:
        """As `reservation.reserve`."""
        known = self._of(need).even_if_empty
        for account in accounts:
            if known.get(account.machine.node) is not account:
                if made := reserve([account], study, label, need):
                    return made
                known[account.machine.node] = account
        return None

    def _of(self, need: Need) -> Refusals:
        # A load changes at every reading. Apart from a reservation, only whether it is high counts.
        need = replace(need, load=BUSY if need.load >= BUSY else 0, preferred_node=None)
        if need not in self._known:
            self._known[need] = self._earlier.get(need) or Refusals()
        return self._known[need]
