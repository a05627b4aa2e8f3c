"""Finds room for one trial on one node, or says why there is none.

A lease is granted whole or not at all.
"""

from collections.abc import Callable

from hpd.model import reasons
from hpd.model.lease import Lease, Share
from hpd.model.need import ALL_RAM, MIB, MIN_GPU_MEMORY, Need
from hpd.model.node_account import Account, CardAccount, unexplained
from hpd.model.reasons import Obstacle, ObstacleKind, Reason
from hpd.protocol.hardware import Card
from hpd.scheduler.largest_card import ALIKE, has_larger_elsewhere, is_largest, most_ram

#: Processes on a card take turns, so from this utilisation on, another gains nothing.
BUSY = 90
#: A trial can be measured beside others if they leave it this part of the card.
_ROOMY = 0.6
_UNKNOWN_RAM = 1024 * MIB
_LEAST_CONTEXT = 300 * MIB  # a lease covers the CUDA context, and the cap does not

#: Lower is better. The first part counts for more than a group's being alike and close.
CardScore = Callable[[CardAccount], tuple[float, ...]]


def place_on(account: Account, need: Need, score: CardScore | None = None) -> Lease | Reason:
    if reason := _why_node_is_closed(account, need):
        return reason
    cards = _choose_cards(account, need, score or (lambda card: _score(card, need)))
    if not isinstance(cards, list):
        return cards
    shares = tuple(_share(card, need) for card in cards)
    cpus = float(max(need.cpus, account.machine.cpus)) if need.is_timed else need.cpus
    ram = ram_for(account, need)
    pairs = zip(cards, shares, strict=True)
    unified = sum(share.memory for x, share in pairs if x.card.unified and not share.whole)
    reason = _lack_of_cores(account, need, cpus) or _lack_of_ram(account, need, ram + unified)
    return reason or Lease(account.machine.node, shares, cpus, ram)


def torch_cap(share: Share, card: Card) -> float:
    """The fraction of the card that torch may take, so that whoever overshoots fails alone."""
    if share.whole or not card.total:
        return 1.0
    return min(max(share.memory - _LEAST_CONTEXT, share.memory / 2) / card.total, 1.0)


def ram_for(account: Account, need: Need) -> int:
    machine = account.machine
    if need.ram is None:
        return min(_UNKNOWN_RAM, round(machine.memory * need.cpus / machine.cpus / 2))
    return need.ram if need.is_ram_fixed else min(need.ram, machine.memory)


def _why_node_is_closed(account: Account, need: Need) -> Reason | None:
    machine = account.machine
    if account.is_draining and not need.ignores_drain:
        return reasons.Closed("`hpd stop --drain` is waiting for running trials, so no more start")
    if why := machine.away or _why_node_is_unfit(account, need):
        return reasons.PassedOver(machine.node, why)
    if fault := machine.disk_fault or (machine.gpus.fault if need.gpus else None):
        return reasons.Closed(fault)
    timed = next((holder.label for holder in account.holders if holder.is_timed), None)
    return reasons.BeingTimed(timed) if timed else None


def _why_node_is_unfit(account: Account, need: Need) -> str | None:
    if not need.is_ram_fixed and account.machine.memory < need.min_ram:
        return "has less RAM than the study asks for"
    if need.ram == ALL_RAM and account.machine.memory < most_ram(account, need) * ALIKE:
        return "has less RAM than another, and the trial has run out of it"
    if need.only_node and need.only_node[0] != account.machine.node:
        return need.only_node[1]
    return dict(need.excluded_nodes).get(account.machine.node) if need.excluded_nodes else None


def _lack_of_cores(account: Account, need: Need, cpus: float) -> Reason | None:
    reservation, free = account.reservation, account.free_cpus
    if cpus <= round(free - (reservation.cpus if reservation else 0), 6):
        return None
    reserved_for = reservation.label if reservation and cpus <= free else None
    if need.is_timed and need.cpus <= account.machine.cpus:
        return reasons.NeedsMachine(tuple(x.label for x in account.holders), reserved_for)
    held = tuple((holder.label, holder.cpus) for holder in account.holders)
    return reasons.NeedsCores(cpus, max(free, 0), held, reserved_for)


def _lack_of_ram(account: Account, need: Need, ram: int) -> Reason | None:
    reservation, free = account.reservation, account.free_ram
    holders = account.holders + [x for id, x in account.controllers.items() if id != need.study]
    # An estimate never keeps a trial off a machine where nothing else of ours runs.
    is_first = not holders and not need.is_ram_fixed and not reservation
    if is_first or ram <= free - (reservation.memory if reservation else 0):
        return None
    reserved_for = reservation.label if reservation and ram <= free else None
    held = tuple((holder.label, holder.ram) for holder in holders)
    return reasons.NeedsRam(ram, max(free, 0), held, reserved_for)


def _choose_cards(account: Account, need: Need, score: CardScore) -> list[CardAccount] | Reason:
    if not need.gpus:
        return []
    cards = account.cards_for(need)
    if need.pinned_cards is not None:
        cards = [x for x in cards if x.card.uuid in need.pinned_cards]
    judged = [(card, obstacle(account, card, need)) for card in cards]
    fitting = [card for card, kind in judged if kind is None]
    if len(fitting) >= need.gpus:
        return _best_group(fitting, need.gpus, score)
    found = [x.obstacles.get(kind) or _describe(account, x, kind) for x, kind in judged if kind]
    most = max([card.capacity for card in account.machine.gpus.cards], default=0)
    memory = min(need.gpu_memory, most or need.gpu_memory)
    return reasons.NeedsCards(need.gpus, memory, need.mode, tuple(found))


def obstacle(account: Account, card: CardAccount, need: Need) -> ObstacleKind | None:
    kind, reservation = _obstacle_if_unreserved(account, card, need), account.reservation
    if kind or reservation is None or card.card.uuid not in reservation.cards:
        return kind
    # Others may pass a reservation only where they cannot delay it.
    limit, share = reservation.cards[card.card.uuid], _share(card, need)
    fits = card.leased + share.memory <= limit.leased and card.load + need.load < limit.load
    return None if fits and not share.whole else "reserved"


def _obstacle_if_unreserved(account: Account, card: CardAccount, need: Need) -> ObstacleKind | None:
    if card.card.fault:
        return "fault"
    if card.is_others_busy:
        return "computing"
    if card.card.single_process and _has_a_process(card, need):
        return "single"
    if card.is_taken:
        return "taken"
    may_share = need.mode == "share" and not card.card.single_process
    if may_share and need.gpu_memory <= card.free:
        return "busy" if card.load >= BUSY else None
    if need.mode == "measure" and _can_measure_beside_others(card):
        return None
    if not _would_fit_alone(account, card, need) or card.usable < need.min_gpu_memory:
        needs_more = need.mode == "largest" or need.gpu_memory > card.card.capacity
        is_nearly_empty = card.card.capacity - card.usable < 1024 * MIB
        return "small" if needs_more and is_nearly_empty else "full"
    if card.tenants:
        return "full" if may_share else "taken"
    return "freeing" if card.is_freeing else None


def _has_a_process(card: CardAccount, need: Need) -> bool:
    is_the_askers = need.pinned_cards is not None and need.study in card.controllers
    is_held = card.controllers or any(not x.graphics for x in card.others)
    return bool(card.tenants or (is_held and not is_the_askers))


def _would_fit_alone(account: Account, card: CardAccount, need: Need) -> bool:
    has_room = need.gpu_memory <= card.usable
    if need.pinned_cards is not None and not need.is_gpu_memory_fixed:
        return has_room or card.controllers.keys() <= {need.study}  # it can take no other card
    if need.mode == "largest":
        return is_largest(account, card, need)
    if has_room or need.is_gpu_memory_fixed:
        return has_room
    # A guess keeps no trial off the roomiest card: only running out shows that it can't fit.
    return _is_roomiest(account, card, need) and not has_larger_elsewhere(account, card, need)


def _is_roomiest(account: Account, card: CardAccount, need: Need) -> bool:
    # On a card that we use, memory that no process owns is likely an attempt's that is just ending.
    rooms = [
        x.usable + (0 if x.is_idle or x.card.unified else unexplained(x.card) - x.baseline)
        for x in account.cards_for(need)
        if not x.card.fault and not x.is_others_busy
    ]
    return card.usable >= max(min(sorted(rooms)[-need.gpus :]) * ALIKE, MIN_GPU_MEMORY)


def _can_measure_beside_others(card: CardAccount) -> bool:
    """A trial that is to be measured may take all the rest of a card, if that is most of it."""
    is_roomy = card.free >= card.card.capacity * _ROOMY and card.load < BUSY
    return is_roomy and bool(card.tenants) and not card.card.single_process


def _share(card: CardAccount, need: Need) -> Share:
    if need.mode == "measure" and card.tenants:
        return Share(card.card.uuid, card.card.index, card.free, card.baseline, whole=False)
    must_be_whole = need.mode != "share" or card.card.single_process
    # Where no other trial could gain from the rest, a cap would only risk a needless retry.
    is_rest_useless = need.load >= BUSY or card.usable - need.gpu_memory < 2 * MIN_GPU_MEMORY
    whole = must_be_whole or (card.is_idle and is_rest_useless and not need.is_gpu_memory_fixed)
    memory = card.usable if whole else need.gpu_memory
    return Share(card.card.uuid, card.card.index, memory, card.baseline, whole)


def _score(card: CardAccount, need: Need) -> tuple[float, ...]:
    """Spread before sharing. Then the tightest fit, which keeps large cards for large needs."""
    fit = card.free if need.mode == "share" else -card.free
    return bool(card.tenants), round(card.load / 20), len(card.tenants), fit, card.card.index


def _best_group(cards: list[CardAccount], count: int, score: CardScore) -> list[CardAccount]:
    """For several cards, it tries each with those that are most like it and closest to it."""
    scores = {card.card.uuid: score(card) for card in cards}

    def mismatch(one: CardAccount, other: CardAccount) -> tuple[float, ...]:
        is_unlike = (one.card.name, one.card.total) != (other.card.name, other.card.total)
        distance = 0 if one is other else one.card.distances.get(other.card.uuid, 100)
        return scores[other.card.uuid][0], is_unlike, distance

    def group_score(group: list[CardAccount]) -> tuple[object, ...]:
        worst = max(mismatch(one, other)[1:] for one in group for other in group)
        own = sorted((scores[card.card.uuid] for card in group), reverse=True)
        return sum(each[0] for each in own), worst, own

    if count == 1:
        return [min(cards, key=lambda card: scores[card.card.uuid])]
    groups = [
        sorted(cards, key=lambda other: (mismatch(seed, other), scores[other.card.uuid]))[:count]
        for seed in cards
    ]
    return sorted(min(groups, key=group_score), key=lambda card: card.card.index)


def _describe(account: Account, card: CardAccount, kind: ObstacleKind) -> Obstacle:
    reservation, tenants = account.reservation, (*card.tenants, *card.controllers.values())
    described = Obstacle(
        index=card.card.index,
        kind=kind,
        free=card.free,
        ours=tuple((tenant.holder.label, tenant.memory) for tenant in tenants),
        others=tuple(card.others),
        foreign=card.foreign,
        detail=reservation.label if reservation and kind == "reserved" else card.card.fault,
    )
    if kind != "reserved":  # which lasts only for a round
        card.obstacles[kind] = described
    return described
