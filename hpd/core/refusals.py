"""Remembers which nodes had no room for a need, so that only those that changed are asked again.

A node's account is a new object after every change, so a refusal holds for as long as it is of the
very same account.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from hpd.core.accounting import Account
from hpd.core.needs import Need
from hpd.core.placement import BUSY, place_on
from hpd.core.reasons import Reason
from hpd.core.records import Lease
from hpd.core.reserving import reserve
from hpd.core.state import Refused, Reservation, State


class Refusals:
    """For one round. What it is not asked is forgotten."""

    def __init__(self, state: State) -> None:
        self._earlier = state.refused
        self._known = state.refused = {}

    def place(self, books: Iterable[Account], need: Need) -> Lease | Reason:
        """As `placement.place`."""
        known, reasons = self._of(need).now, []
        for account in books:
            refusal = known.get(account.machine.node)
            if refusal is None or refusal[0] is not account:
                found = place_on(account, need)
                if isinstance(found, Lease):
                    return found
                refusal = account, found
                if account.reservation is None:
                    known[account.machine.node] = refusal
            reasons.append(refusal[1])
        return reasons[0]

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
        need = replace(need, busy=BUSY if need.busy >= BUSY else 0)
        if need not in self._known:
            self._known[need] = self._earlier.get(need) or Refused()
        return self._known[need]
