"""What is held and what is free on each machine."""

from msgspec import Struct

from hpd.core.records import Lease, Share
from hpd.core.state import State
from hpd.protocol.machine import Card, Machine

#: Readings of an idle card differ by about this much.
_SLACK = 128 * 2**20
#: Memory that stays in use for this long after an attempt's end is taken to be someone else's.
CLEARING_TIME = 60.0


def unexplained(card: Card) -> int:
    """Memory in use that no living process accounts for."""
    return max(card.used - sum(p.memory or 0 for p in card.processes if p.alive), 0)


def note_cleared(state: State, machine: Machine, asked_at: float) -> None:
    for card in machine.gpus.cards:
        clearing = state.clearing.get((machine.node, card.uuid))
        if clearing is None or card.fault or 0 <= clearing.since - asked_at < CLEARING_TIME:
            continue
        is_free = unexplained(card) <= clearing.unexplained + _SLACK
        if is_free or abs(asked_at - clearing.since) >= CLEARING_TIME:
            del state.clearing[machine.node, card.uuid]


class CardAccount(Struct):
    card: Card
    clearing: bool
    share: Share | None = None
    holder: str | None = None

    @property
    def foreign(self) -> int:
        if self.share is None:
            return self.card.used
        # NVML may name our processes by pids that mean nothing here, so growth is taken as ours.
        theirs = sum(p.memory or 0 for p in self.card.processes if p.alive and not p.attempt)
        return theirs + min(unexplained(self.card), self.share.unexplained)

    @property
    def usable(self) -> int:
        return max(self.card.total - self.card.reserved - self.foreign, 0)

    @property
    def leased(self) -> int:
        return self.usable if self.share else 0

    @property
    def free(self) -> int:
        return 0 if self.card.fault else self.usable - self.leased


class Account:
    def __init__(self, machine: Machine, state: State) -> None:
        self.machine = machine
        self.cpus = float(machine.cpus)
        self.memory = machine.memory
        self.cards = {
            card.uuid: CardAccount(card, (machine.node, card.uuid) in state.clearing)
            for card in machine.gpus.cards
        }

    def charge(self, lease: Lease, holder: str) -> None:
        self.cpus = round(self.cpus - lease.cpus, 6)
        self.memory -= lease.memory
        for share in lease.cards:
            if card := self.cards.get(share.uuid):  # a restarted daemon may not manage it
                card.share, card.holder = share, holder


def accounts(state: State) -> dict[str, Account]:
    books = {node: Account(machine, state) for node, machine in state.machines.items()}
    for study, trial, lease in state.leases():
        number = trial.number if trial else study.progress.made
        books[lease.node].charge(lease, f"{study.spec.name} #{number}")
    return books
