"""Tells whether a card or a node is the most that the pool could ever give a trial."""

from collections.abc import Iterator

from hpd.model.need import ALL_RAM, MIB, Need
from hpd.model.node_account import Account, CardAccount, NodeCapacity, unexplained

#: A card or a node with this part of another's memory counts as just as large.
ALIKE = 0.98
#: Others' memory on a card that is not worth waiting for, such as an idle notebook's.
NEGLIGIBLE = 1536 * MIB


def most_ram(account: Account, need: Need) -> int:
    return max([account.machine.memory, *(x.memory for x in _other_nodes(account, need))])


def is_largest(account: Account, card: CardAccount, need: Need, had: int | None = None) -> bool:
    """Whether alone on this card, such a trial has all that it could ever have."""
    sizes = sorted(x.card.capacity for x in account.cards_for(need) if not x.card.disabled)
    if has_larger_elsewhere(account, card, need):
        return False
    if len(sizes) < need.gpus:
        return True
    if card.controllers.keys() - {need.study}:  # another study's will end, or be made to
        return False
    usable = card.usable if had is None else min(card.usable, had)
    missing = card.card.capacity - usable - _never_freed(card, need)
    # A little more is put up with, unless the trial has run out beside as much.
    is_tolerable = missing <= card.card.capacity // 10 and usable * ALIKE > need.ran_out_with
    is_among_the_largest = card.card.capacity >= sizes[-need.gpus] * ALIKE
    return is_among_the_largest and (missing <= NEGLIGIBLE or is_tolerable)


def has_larger_elsewhere(account: Account, card: CardAccount, need: Need) -> bool:
    if not need.gpus or len(account.capacities) < 2 or need.card_indices:
        return False
    # A node that is passed over for its RAM is no better place.
    least_ram = most_ram(account, need) * ALIKE if need.ram == ALL_RAM else 0
    # A trial waits for a larger card to come back only once this one is known to be too small.
    is_too_small = need.mode == "largest" and card.usable * ALIKE <= need.ran_out_with
    nodes = (x for x in _other_nodes(account, need) if x.memory >= least_ram)
    offers = (node.cards if is_too_small else node.working_cards for node in nodes)
    return any(len(x) >= need.gpus and card.card.capacity < x[-need.gpus] * ALIKE for x in offers)


def _never_freed(card: CardAccount, need: Need) -> int:
    """What a desktop holds, the system where memory is unified, and the trial's own controller."""
    desktop = sum(process.memory or 0 for process in card.others if process.graphics)
    system = unexplained(card.card) if card.card.unified else 0
    own = card.controllers.get(need.study)
    return desktop + system + (own.memory if own else 0)


def _other_nodes(account: Account, need: Need) -> Iterator[NodeCapacity]:
    """Those that could take such a trial."""
    if need.only_node:
        return
    passed_over = {account.machine.node, *(node for node, _ in need.excluded_nodes)}
    least = need.gpu_memory if need.is_gpu_memory_fixed else need.min_gpu_memory
    for name, node in account.capacities.items():
        has_cards = len(node.cards) >= need.gpus and (
            not need.gpus or node.cards[-need.gpus] >= least
        )
        has_the_rest = node.cpus >= need.cpus and node.memory >= need.min_ram
        if has_cards and has_the_rest and name not in passed_over:
            yield node
