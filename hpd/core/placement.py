"""Finds room for one trial, or says why there is none. A lease is granted whole or not at all."""

from collections.abc import Iterable

from hpd.core.accounting import Account, CardAccount, unexplained
from hpd.core.reasons import CardsUnreadable, NeedsCards, NeedsCores, NeedsMemory, Reason
from hpd.core.records import Lease, Share
from hpd.protocol.spec import Resources
from hpd.protocol.units import format_size

#: With less than this free, a card cannot even hold a CUDA context.
_LEAST_USEFUL = 512 * 2**20


def place(books: Iterable[Account], ask: Resources) -> Lease | Reason:
    results = [_place_on(account, ask) for account in books]
    return next((result for result in results if isinstance(result, Lease)), results[0])


def _place_on(account: Account, ask: Resources) -> Lease | Reason:
    gpus = ask.gpus or 0
    if gpus and account.machine.gpus.fault:
        return CardsUnreadable(account.machine.gpus.fault)
    need = ask.gpu_memory if isinstance(ask.gpu_memory, int) else _LEAST_USEFUL
    judged = [(card, _obstacle(card, need)) for card in account.cards.values()]
    usable = [card for card, obstacle in judged if obstacle is None]
    if len(usable) < gpus:
        obstacles = tuple(f"GPU {card.card.index} {why}" for card, why in judged if why)
        return NeedsCards(gpus, len(usable), obstacles)
    if ask.cpus > account.cpus:
        return NeedsCores(ask.cpus, max(account.cpus, 0))
    memory = ask.memory if isinstance(ask.memory, int) else 0
    if memory and memory > account.memory:
        return NeedsMemory(memory, max(account.memory, 0))
    usable.sort(key=lambda card: (-card.free, card.card.index))
    chosen = sorted(usable[:gpus], key=lambda card: card.card.index)
    shares = (Share(c.card.uuid, c.card.index, c.free, unexplained(c.card)) for c in chosen)
    return Lease(account.machine.node, tuple(shares), ask.cpus, memory)


def _obstacle(card: CardAccount, need: int) -> str | None:
    if card.card.fault:
        return f"is unusable: {card.card.fault}"
    if card.holder:
        return f"is held by {card.holder}"
    if card.clearing:
        return "has not yet freed the memory of its last trial"
    if card.free < need:
        return f"has only {format_size(card.free)} free"
    return None
