"""Remembers which nodes had no room for a need, so that only those that changed are asked again.

A node's account is a new object after every change, so a refusal holds for as long as it is of the
very same account.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from hpd.model.reasons import Reason
from hpd.model.records import Lease
from hpd.profiling.resource_request import Need
from hpd.scheduler.accounting import Account
from hpd.scheduler.node_selection import choose
from hpd.scheduler.placement import BUSY, place_on
from hpd.scheduler.reservation import reserve
from hpd.scheduler.state import Refused, Reservation, State


class Refusals:
    """For one round. What it is not asked is forgotten."""

    def __init__(self, state: State) -> None:
        self._earlier = state.refused
        self._known = state.refused = {}

    def place(self, books: Iterable[Account], need: Need) -> Lease | Reason:
        """As `nodes.place`."""
        known, accounts = self._of(need).now, list(books)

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
        self, books: Iterable[Account], study: int, label: str, need: Need
    ) -> Reservation | None:
        """As `reserving.reserve`."""
        known = self._of(need).even_if_empty
        for account in books:
            if known.get(account.machine.node) is not account:
                if made := reserve([account], study, label, need):
                    return made
                known[account.machine.node] = account
        return None

    def _of(self, need: Need) -> Refused:
        # A load changes at every look, but only beside a reservation does more than this matter.
        need = replace(need, busy=BUSY if need.busy >= BUSY else 0, near=None)
        if need not in self._known:
            self._known[need] = self._earlier.get(need) or Refused()
        return self._known[need]
