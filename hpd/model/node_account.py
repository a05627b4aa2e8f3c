"""What is held and what is free on one node, and by whom.

A card's free memory is its capacity, less other people's use, headroom, and for each of our
attempts the larger of its lease and its use.
"""

from collections.abc import Callable
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from hpd.model.lease import Share
from hpd.model.need import MIB, Need
from hpd.model.reasons import Obstacle, Reason
from hpd.protocol.hardware import AttemptId, Card, CardProcess, Hardware, Machine

#: Left free on a shared card, for what torch's cap doesn't cover.
HEADROOM = 128 * MIB


class NodeCapacity(Hardware, frozen=True):
    """What a node would offer if it were empty, or once it is back."""

    working_cards: tuple[int, ...] = ()  # those that a trial could have now


class CardLimit(Struct, frozen=True):
    """How far others may fill a reserved card without delaying whoever it is reserved for."""

    leased: int
    load: float


class Reservation(Struct, frozen=True):
    study: int
    label: str
    node: str
    cards: dict[str, CardLimit]  # by UUID
    cpus: float
    memory: int
    need: Need


class Holder(Struct, frozen=True):
    """An attempt, or room that is held while a sampler chooses."""

    label: str
    attempt: AttemptId | None
    cpus: float = 0.0
    ram: int = 0
    ram_in_use: int = 0
    load: float = 0.0
    is_timed: bool = False


class Tenant(Struct, frozen=True):
    """A holder's memory on one card."""

    holder: Holder
    memory: int
    share: Share | None = None  # None if it has no lease there


def unexplained(card: Card) -> int:
    """Memory in use that no living process accounts for."""
    return max(card.used - sum(p.memory or 0 for p in card.processes if p.alive), 0)


class CardAccount(Struct, dict=True):
    """Its sums are asked for by every waiting trial, so they are kept until a tenant is added."""

    card: Card
    tenants: list[Tenant] = []
    foreign: int = 0
    others: list[CardProcess] = []
    is_others_busy: bool = False  # someone else is computing on it
    is_freeing: bool = False  # the memory of an attempt that has ended is not yet seen to be free
    controllers: dict[int, Tenant] = {}  # what idle ones keep, by study. It is not a lease

    @cached_property
    def usable(self) -> int:
        return max(self.card.capacity - self.foreign - self.kept_by_controllers, 0)

    @property
    def kept_by_controllers(self) -> int:
        return sum(x.memory for x in self.controllers.values()) if self.controllers else 0

    @property
    def is_idle(self) -> bool:
        return not self.tenants and not self.is_freeing

    @cached_property
    def is_taken(self) -> bool:
        return any(tenant.share and tenant.share.whole for tenant in self.tenants)

    @cached_property
    def leased(self) -> int:
        return self.usable if self.is_taken else sum(tenant.memory for tenant in self.tenants)

    @cached_property
    def free(self) -> int:
        if self.card.fault:
            return 0
        return max(self.usable - self.leased - HEADROOM * bool(self.tenants), 0)

    @cached_property
    def load(self) -> float:
        return sum(tenant.holder.load for tenant in self.tenants)

    @cached_property
    def obstacles(self) -> dict[str, Obstacle]:
        """Those that `placement` has already described, by kind."""
        return {}

    def add(self, tenant: Tenant) -> None:
        self.tenants.append(tenant)
        self.__dict__.clear()

    @property
    def baseline(self) -> int:
        """What was unexplained before any of our attempts came."""
        return min(
            [unexplained(self.card), *(t.share.unexplained for t in self.tenants if t.share)]
        )


class Account(Struct, dict=True):
    machine: Machine
    cards: dict[str, CardAccount]
    holders: list[Holder] = []
    cpus: float = 0.0  # leased
    ram: int = 0
    promised: int = 0  # RAM that is leased, but not in use and so still counted as available
    reservation: Reservation | None = None
    is_draining: bool = False
    controllers: dict[int, Holder] = {}  # the RAM of idle ones, by study. It is not a lease
    capacities: dict[str, NodeCapacity] = {}  # of all nodes

    @cached_property
    def refusals(self) -> dict[Need, Reason]:
        """What `node_selection` has found no room for, since the last charge."""
        return {}

    @cached_property
    def refusals_if_empty(self) -> set[Need]:
        """Likewise, what could not even be reserved here."""
        return set()

    @property
    def free_cpus(self) -> float:
        return round(self.machine.cpus - self.cpus, 6)

    @property
    def controllers_ram(self) -> int:
        return sum(holder.ram for holder in self.controllers.values())

    @property
    def free_ram(self) -> int:
        held = self.ram + self.controllers_ram
        return min(self.machine.memory - held, self.machine.available - self.promised)

    def cards_for(self, need: Need) -> list[CardAccount]:
        cards = self.cards.values()
        return [x for x in cards if not need.card_indices or x.card.index in need.card_indices]

    def charge(self, holder: Holder, shares: tuple[Share, ...], gpu_in_use: int) -> None:
        self.__dict__.clear()
        self.holders.append(holder)
        self.cpus += holder.cpus
        self.ram += holder.ram
        self.promised += holder.ram - holder.ram_in_use
        for share in shares:
            if account := self.cards.get(share.uuid):  # a restarted daemon may not manage it
                memory = max(share.memory, gpu_in_use)
                account.add(Tenant(holder, memory, share))
                if account.card.unified and not share.whole:
                    self.promised += memory - gpu_in_use

    def without(self, is_gone: Callable[[Holder], bool]) -> "Account":
        """As it will be once those holders have gone."""
        staying = [holder for holder in self.holders if not is_gone(holder)]
        returned = sum(holder.ram_in_use for holder in self.holders if is_gone(holder))
        cards = {
            uuid: replace(
                x, tenants=[t for t in x.tenants if not is_gone(t.holder)], is_freeing=False
            )
            for uuid, x in self.cards.items()
        }
        return replace(
            self,
            machine=replace(self.machine, available=self.machine.available + returned),
            cards=cards,
            holders=staying,
            cpus=sum(holder.cpus for holder in staying),
            ram=sum(holder.ram for holder in staying),
            promised=sum(holder.ram - holder.ram_in_use for holder in staying),
        )

    def emptied(self) -> "Account":
        """As it will be once all our attempts have ended."""
        return replace(self.without(lambda _: True), reservation=None)
