"""Sets room aside for a blocked trial, so that a stream of smaller ones cannot starve it."""

from hpd.model.lease import Lease
from hpd.model.need import Need
from hpd.model.node_account import HEADROOM, Account, CardAccount, CardLimit, Holder, Reservation
from hpd.scheduler.placement import BUSY, obstacle, place_on

#: Every subset of a card's attempts is weighed. With more than this, little is ever spare.
_MOST_WEIGHED = 10


def reserve_on(account: Account, study: int, label: str, need: Need) -> Reservation | None:
    """None unless the end of our own trials would make room: no card idles for someone else's."""

    def nearness(emptied: CardAccount) -> tuple[float, ...]:
        """Never grows for a card that is reserved, so a reservation moves only to a nearer one."""
        card = account.cards[emptied.card.uuid]
        shortfall = max(need.gpu_memory - card.free, 0) / need.gpu_memory
        distance = shortfall if need.mode == "share" else len(card.tenants)
        return obstacle(account, card, need) is not None, distance, card.load, card.card.index

    lease = place_on(account.emptied(), need, nearness)
    if not isinstance(lease, Lease):
        return None
    limits = {share.uuid: _limit(account.cards[share.uuid], need) for share in lease.cards}
    leaving = _sure_to_leave(account, lease, need)
    cpus = max(lease.cpus - sum(holder.cpus for holder in leaving), 0)
    ram = max(lease.memory - sum(holder.ram for holder in leaving), 0)
    return Reservation(study, label, lease.node, limits, cpus, ram, need)


def _limit(card: CardAccount, need: Need) -> CardLimit:
    """Whichever of the card's attempts end first, once they make room they must still do so."""
    room = card.usable - HEADROOM - need.gpu_memory
    if need.mode != "share" or room < 0 or len(card.tenants) > _MOST_WEIGHED:
        return CardLimit(0, 0)
    staying = {0}
    for tenant in card.tenants:
        staying |= {total + tenant.memory for total in staying if total + tenant.memory <= room}
    leaving = min(tenant.holder.load for tenant in card.tenants) if card.leased > room else 0
    return CardLimit(card.leased + room - max(staying), BUSY + leaving)


def _sure_to_leave(account: Account, lease: Lease, need: Need) -> set[Holder]:
    """Those who must end before the cards are free. Their cores and RAM need not be set aside."""
    leaving: set[Holder] = set()
    for share in lease.cards:
        card = account.cards[share.uuid]
        holders = [tenant.holder for tenant in card.tenants if tenant.share]
        if not holders or obstacle(account, card, need) is None:
            continue
        if need.mode != "share":
            leaving.update(holders)
        elif not leaving:  # at least one must, and it may be the smallest
            cpus, ram = min(x.cpus for x in holders), min(x.ram for x in holders)
            return {Holder("", None, cpus, ram)}
    return leaving
