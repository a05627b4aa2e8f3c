"""What is held and what is free on each machine, and by whom.

A card's free memory is its capacity, less other people's use, headroom, and for each of our
attempts the larger of its lease and its use.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from hpd.model.reasons import Obstacle
from hpd.model.records import JOB, Lease, Share, Trial, Use
from hpd.profiling.resource_request import MIB
from hpd.protocol.machine import AttemptId, Card, CardProcess, Machine
from hpd.scheduler.state import Build, Reservation, State, Study
from hpd.scheduler.timed_studies import timed_metric

#: Left free on a shared card, for what torch's cap doesn't cover.
HEADROOM = 128 * MIB


class Holder(Struct, frozen=True):
    """An attempt, or room that is held while a sampler chooses."""

    label: str
    attempt: AttemptId | None
    cpus: float = 0.0
    ram: int = 0
    ram_in_use: int = 0
    busy: float = 0.0
    is_timed: bool = False


class Tenant(Struct, frozen=True):
    holder: Holder
    memory: int
    share: Share | None = None  # None if it has strayed here


def unexplained(card: Card) -> int:
    """Memory in use that no living process accounts for."""
    return max(card.used - sum(p.memory or 0 for p in card.processes if p.alive), 0)


def held_by_others(card: Card, attempt: AttemptId) -> int:
    """By living processes that are sure not to be the attempt's, nor a desktop's or a driver's."""
    return sum(
        p.memory or 0
        for p in card.processes
        if p.alive
        and not p.graphics
        and p.attempt != attempt
        and not (p.attempt and p.attempt.study == attempt.study and p.attempt.trial == JOB)
    )


def use_by_attempt(card: Card) -> dict[AttemptId, int]:
    found: dict[AttemptId, int] = defaultdict(int)
    for process in card.processes:
        if process.attempt and process.memory is not None:
            found[process.attempt] += process.memory
    return dict(found)


class CardAccount(Struct, dict=True):
    """Its sums are asked for by every waiting trial, so they are kept until a tenant is added."""

    card: Card
    tenants: list[Tenant] = []
    foreign: int = 0
    others: list[CardProcess] = []
    computing: bool = False  # someone else is
    clearing: bool = False
    parked: dict[int, Tenant] = {}  # what waiting drivers keep, by study. It is not a lease

    @cached_property
    def usable(self) -> int:
        return max(self.card.capacity - self.foreign - self.kept_by_drivers, 0)

    @property
    def kept_by_drivers(self) -> int:
        return sum(tenant.memory for tenant in self.parked.values()) if self.parked else 0

    @property
    def is_idle(self) -> bool:
        return not self.tenants and not self.clearing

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
        return sum(tenant.holder.busy for tenant in self.tenants)

    @cached_property
    def described(self) -> dict[str, Obstacle]:
        """By kind, as far as `placement` has had to."""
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


class Account(Struct):
    machine: Machine
    cards: dict[str, CardAccount]
    holders: list[Holder] = []
    cpus: float = 0.0  # leased
    ram: int = 0
    promised: int = 0  # RAM that is leased, but not in use and so still counted as available
    reservation: Reservation | None = None
    draining: bool = False
    parked: dict[int, Holder] = {}  # the RAM of waiting drivers, by study. It is in use, not leased
    builds: dict[str, Build] = {}  # of all nodes

    @property
    def free_cpus(self) -> float:
        return round(self.machine.cpus - self.cpus, 6)

    @property
    def free_ram(self) -> int:
        held = self.ram + sum(holder.ram for holder in self.parked.values())
        return min(self.machine.memory - held, self.machine.available - self.promised)

    def charge(
        self, lease: Lease, study: Study, trial: Trial | None, attempt: AttemptId | None, use: Use
    ) -> None:
        ram, label = max(lease.memory, use.ram or 0), study.label(trial)
        is_timed = timed_metric(study.spec_of(trial)) is not None
        holder = Holder(label, attempt, lease.cpus, ram, use.ram or 0, use.busy, is_timed)
        self.holders.append(holder)
        self.cpus += lease.cpus
        self.ram += ram
        self.promised += ram - holder.ram_in_use
        for share in lease.cards:
            if account := self.cards.get(share.uuid):  # a restarted daemon may not manage it
                memory = max(share.memory, use.gpu or 0)
                account.add(Tenant(holder, memory, share))
                if account.card.unified and not share.whole:
                    self.promised += memory - (use.gpu or 0)

    def without(self, gone: set[AttemptId]) -> "Account":
        """As it will be once these attempts have ended."""
        staying = [holder for holder in self.holders if holder.attempt not in gone]
        returned = sum(x.ram_in_use for x in self.holders if x.attempt in gone)
        cards = {
            uuid: replace(
                x, tenants=[t for t in x.tenants if t.holder.attempt not in gone], clearing=False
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
        machine = self.machine
        returned = sum(holder.ram_in_use for holder in self.holders)
        cards = {uuid: replace(x, tenants=[], clearing=False) for uuid, x in self.cards.items()}
        machine = replace(machine, available=machine.available + returned)
        return Account(
            machine, cards, draining=self.draining, parked=self.parked, builds=self.builds
        )


def accounts(state: State) -> dict[str, Account]:
    """They are kept for the next caller, so only whoever grants a lease may write in them."""
    return {node: account_of(state, node) for node in state.machines}


def account_of(state: State, node: str) -> Account:
    book = state.books.get(node)
    if book is None or not is_current(state, book):
        book = state.books[node] = draw_up(state, node)
    return book


def is_current(state: State, book: Account) -> bool:
    """Any other change drops it from `state.books`."""
    is_as_seen = book.machine is state.machines.get(book.machine.node)
    return is_as_seen and book.draining == bool(state.drains)


def draw_up(state: State, node: str) -> Account:
    machine, is_sighted = state.machines[node], node in state.sighted
    cards = {card.uuid: CardAccount(card) for card in machine.gpus.cards}
    book = Account(machine, cards, draining=bool(state.drains), builds=state.builds)
    labels, waiting = {}, []
    for study, trial, lease in state.leases(node):
        if trial is None:
            book.charge(lease, study, None, None, Use(busy=study.progress.footprint.busy))
            continue
        attempt, label, use = trial.attempt_id, study.label(trial), trial.attempts[-1].use
        if trial is study.waiting_driver:
            waiting.append(study)
            book.parked[study.id] = Holder(label, attempt, ram=use.ram or 0)
        else:
            labels[attempt] = label
            book.charge(lease, study, trial, attempt, use)
    for gone in state.clearing:
        if gone.node == node and (account := cards.get(gone.share.uuid)):
            account.clearing = True
            if not gone.looked:
                holder = Holder(f"{gone.label} (just ended)", gone.attempt)
                account.tenants.append(Tenant(holder, gone.share.memory, gone.share))
    waiting.sort(key=lambda study: study.id)
    for uuid, account in cards.items():
        uses = use_by_attempt(account.card)
        _park(account, uses, waiting, is_sighted)
        _take_in_use(account, uses, labels, is_sighted)
        account.computing = (node, uuid) in state.spells
    return book


def parked_by(books: Iterable[Account], study: int) -> int:
    cards = (card for account in books for card in account.cards.values())
    return min((card.parked[study].memory for card in cards if study in card.parked), default=0)


def _park(
    account: CardAccount, uses: dict[AttemptId, int], waiting: list[Study], sighted: bool
) -> None:
    for study in waiting:
        job, driver = study.running[JOB], study.progress.driver
        assert driver is not None
        memory = uses.pop(job.attempt_id, 0)
        if not sighted and any(x.uuid == account.card.uuid for x in driver.lease.cards):
            memory = min(driver.held, account.card.used - account.kept_by_drivers)
        if memory > 0:
            account.parked[study.id] = Tenant(Holder(study.label(job), job.attempt_id), memory)


def _take_in_use(
    account: CardAccount, uses: dict[AttemptId, int], labels: dict[AttemptId, str], sighted: bool
) -> None:
    card = account.card
    account.others = [process for process in card.processes if not process.attempt]
    account.foreign = card.used - sum(uses.values()) - account.kept_by_drivers
    if not sighted and not uses and account.tenants and not card.unified:
        # Under WSL or in a container our processes can't be told from others. What has come since
        # our first attempt did is taken as ours.
        ours = unexplained(card) - account.baseline
        account.foreign -= ours
        account.others = [process for process in account.others if process.alive]
        if (excess := ours - sum(tenant.memory for tenant in account.tenants)) > 0:
            account.tenants.append(Tenant(Holder("use beyond their leases", None), excess))
    for at, tenant in enumerate(account.tenants):
        if tenant.holder.attempt and (use := uses.pop(tenant.holder.attempt, 0)) > tenant.memory:
            account.tenants[at] = replace(tenant, memory=use)
    for attempt, use in uses.items():
        label = labels.get(attempt, f"attempt {attempt}")
        account.tenants.append(Tenant(Holder(f"{label} (without a lease)", attempt), use))
    account.foreign = max(account.foreign, 0)
