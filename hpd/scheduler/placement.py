"""Finds room for one trial, or says why there is none. A lease is granted whole or not at all."""

from collections.abc import Callable, Iterator

from hpd.model.reasons import (
    BeingTimed,
    CardsUnreadable,
    Closed,
    NeedsCards,
    NeedsCores,
    NeedsMachine,
    NeedsRam,
    Obstacle,
    PassedOver,
    Reason,
)
from hpd.model.records import Lease, Share
from hpd.profiling.resource_request import ALL_RAM, LEAST_USEFUL, MIB, Need
from hpd.protocol.machine import Card
from hpd.scheduler.accounting import Account, CardAccount, unexplained
from hpd.scheduler.state import Build

#: Processes on a card take turns, so from this utilisation on, another gains nothing.
BUSY = 90
#: A card or a node with this part of another's memory counts as just as large.
ALIKE = 0.98
#: Others' memory on a card that is not worth waiting for, such as an idle notebook's.
NEGLIGIBLE = 1536 * MIB
_ROOMY = 0.6
_UNKNOWN_RAM = 1024 * MIB
_LEAST_CONTEXT = 300 * MIB  # a lease covers the CUDA context, and the cap does not

#: Lower is better. The first part counts for more than a group's being alike and close.
Rank = Callable[[CardAccount], tuple[float, ...]]


def place_on(account: Account, need: Need, rank: Rank | None = None) -> Lease | Reason:
    if account.draining and not need.finishes:
        return Closed("`hpd stop --drain` is waiting for running trials, so no more start")
    if why := account.machine.away or _unfitness(account, need):
        return PassedOver(account.machine.node, why)
    if account.machine.disk_fault:
        return Closed(account.machine.disk_fault)
    if need.gpus and account.machine.gpus.fault:
        return CardsUnreadable(account.machine.gpus.fault)
    if timed := next((holder.label for holder in account.holders if holder.is_timed), None):
        return BeingTimed(timed)
    cards = [x for x in _eligible(account, need) if need.pins is None or x.card.uuid in need.pins]
    kinds = [obstacle(account, card, need) for card in cards] if need.gpus else []
    judged = list(zip(cards, kinds, strict=False))
    fitting = [card for card, kind in judged if kind is None]
    if len(fitting) < need.gpus:
        obstacles = tuple(
            [x.described.get(kind) or _describe(account, x, kind) for x, kind in judged if kind]
        )
        most = max([card.capacity for card in account.machine.gpus.cards], default=0)
        return NeedsCards(need.gpus, min(need.memory, most or need.memory), need.mode, obstacles)
    chosen = _choose(fitting, need.gpus, rank or (lambda card: _rank(card, need)))
    shares = tuple(_share(card, need) for card in chosen)

    kept = account.reservation
    free_cpus = account.free_cpus
    cpus = float(max(need.cpus, account.machine.cpus)) if need.is_timed else need.cpus
    if cpus > round(free_cpus - (kept.cpus if kept else 0), 6):
        kept_for = kept.label if kept and cpus <= free_cpus else None
        cores = tuple((holder.label, holder.cpus) for holder in account.holders)
        if need.is_timed and need.cpus <= account.machine.cpus:
            return NeedsMachine(tuple(label for label, _ in cores), kept_for)
        return NeedsCores(cpus, max(free_cpus, 0), cores, kept_for)

    ram, free_ram = ram_for(account, need), account.free_ram
    on_cards = sum(
        s.memory for c, s in zip(chosen, shares, strict=True) if c.card.unified and not s.whole
    )
    # An estimate never keeps a trial off a machine where nothing else of ours runs.
    holders = account.holders + [x for id, x in account.parked.items() if id != need.study]
    is_first = not holders and not need.firm_ram and not kept
    if ram + on_cards > free_ram - (kept.memory if kept else 0) and not is_first:
        kept_for = kept.label if kept and ram + on_cards <= free_ram else None
        held = tuple((holder.label, holder.ram) for holder in holders)
        return NeedsRam(ram + on_cards, max(free_ram, 0), held, kept_for)
    return Lease(account.machine.node, shares, cpus, ram)


def torch_cap(share: Share, card: Card) -> float:
    """The fraction of the card that torch may take, so that whoever overshoots fails alone."""
    if share.whole or not card.total:
        return 1.0
    return min(max(share.memory - _LEAST_CONTEXT, share.memory / 2) / card.total, 1.0)


def ram_for(account: Account, need: Need) -> int:
    machine = account.machine
    if need.ram is None:
        return min(_UNKNOWN_RAM, round(machine.memory * need.cpus / machine.cpus / 2))
    return need.ram if need.firm_ram else min(need.ram, machine.memory)


def most_ram(account: Account, need: Need) -> int:
    return max([account.machine.memory, *(build.memory for build in _rivals(account, need))])


def _eligible(account: Account, need: Need) -> list[CardAccount]:
    return [x for x in account.cards.values() if not need.only or x.card.index in need.only]


def _unfitness(account: Account, need: Need) -> str | None:
    if not need.firm_ram and account.machine.memory < need.least_ram:
        return "has less RAM than the study asks for"
    if need.ram == ALL_RAM and account.machine.memory < most_ram(account, need) * ALIKE:
        return "has less RAM than another, and the trial has run out of it"
    return dict(need.shuns).get(account.machine.node) if need.shuns else None


def _rivals(account: Account, need: Need) -> Iterator[Build]:
    """The other nodes that could take such a trial."""
    passed_over = {account.machine.node, *(node for node, _ in need.shuns)}
    for node, build in account.builds.items():
        has_ram = build.memory >= need.least_ram
        is_able = build.cpus >= need.cpus and len(build.cards) >= need.gpus and has_ram
        if is_able and need.gpus:
            is_able = build.cards[-need.gpus] >= (need.memory if need.firm else need.least)
        if is_able and node not in passed_over:
            yield build


def is_outdone(account: Account, card: CardAccount, need: Need) -> bool:
    rivals = (
        _rivals(account, need) if need.gpus and len(account.builds) > 1 and not need.only else ()
    )
    # One that is passed over for its RAM is no better place.
    least_ram = most_ram(account, need) * ALIKE if need.ram == ALL_RAM else 0
    # A trial waits for a larger card to come back only once this one is known to be too small.
    is_too_small = need.mode == "largest" and card.usable * ALIKE <= need.tried
    sizes = (x.cards if is_too_small else x.working for x in rivals if x.memory >= least_ram)
    return any(len(x) >= need.gpus and card.card.capacity < x[-need.gpus] * ALIKE for x in sizes)


def is_largest(account: Account, card: CardAccount, need: Need, had: int | None = None) -> bool:
    """Whether alone on this card, such a trial has all that it could ever have."""
    count, study = need.gpus, need.study
    sizes = sorted(x.card.capacity for x in _eligible(account, need) if not x.card.disabled)
    if is_outdone(account, card, need):
        return False
    if len(sizes) < count:
        return True
    if card.parked.keys() - {study}:  # another study's driver will end, or be made to
        return False
    # A desktop will not give its memory back, nor will the system where memory is unified.
    lasting = sum(process.memory or 0 for process in card.others if process.graphics)
    lasting += unexplained(card.card) if card.card.unified else 0
    lasting += card.parked[study].memory if study in card.parked else 0  # nor will its own driver
    usable = min(card.usable, card.usable if had is None else had)
    missing = card.card.capacity - usable - lasting
    # A little more is put up with, unless the trial has run out beside as much.
    is_clear = missing <= NEGLIGIBLE or (
        missing <= card.card.capacity // 10 and usable * ALIKE > need.tried
    )
    return card.card.capacity >= sizes[-count] * ALIKE and is_clear


def obstacle(account: Account, card: CardAccount, need: Need) -> str | None:
    kind = _obstacle_apart_from_reservation(account, card, need)
    kept = account.reservation
    if kind or kept is None or card.card.uuid not in kept.cards:
        return kind
    # Others may pass a reservation only where they cannot delay it.
    limit, share = kept.cards[card.card.uuid], _share(card, need)
    fits = card.leased + share.memory <= limit.leased and card.load + need.busy < limit.load
    return None if fits and not share.whole else "kept"


def _obstacle_apart_from_reservation(account: Account, card: CardAccount, need: Need) -> str | None:
    if card.card.fault:
        return "fault"
    if card.computing:
        return "computing"
    if card.card.single_process:
        is_its_own = need.pins is not None and need.study in card.parked
        is_held = card.parked or any(not x.graphics for x in card.others)
        if card.tenants or (is_held and not is_its_own):
            return "single"
    if card.is_taken:
        return "taken"
    shares = need.mode == "share" and not card.card.single_process
    if shares and need.memory <= card.free:
        return "busy" if card.load >= BUSY else None
    if need.mode == "measure" and _can_measure_beside(card):
        return None
    if need.pins is not None and not need.firm:  # it has no other card to wait for
        fits_alone = need.memory <= card.usable or card.parked.keys() <= {need.study}
    elif need.mode == "largest":
        fits_alone = is_largest(account, card, need)
    else:  # a guess keeps no trial off the roomiest card: only running out shows that it can't fit
        fits_alone = need.memory <= card.usable or (
            not need.firm
            and _is_roomiest(account, card, need)
            and not is_outdone(account, card, need)
        )
    if not fits_alone or card.usable < need.least:
        is_small = need.mode == "largest" or need.memory > card.card.capacity
        return "small" if is_small and card.card.capacity - card.usable < 1024 * MIB else "full"
    if card.tenants:
        return "full" if shares else "taken"
    return "clearing" if card.clearing else None


def _is_roomiest(account: Account, card: CardAccount, need: Need) -> bool:
    # On a card that we use, memory that no process owns is likely an attempt's that is just ending.
    rooms = [
        x.usable + (0 if x.is_idle or x.card.unified else unexplained(x.card) - x.baseline)
        for x in _eligible(account, need)
        if not x.card.fault and not x.computing
    ]
    return card.usable >= max(min(sorted(rooms)[-need.gpus :]) * ALIKE, LEAST_USEFUL)


def _can_measure_beside(card: CardAccount) -> bool:
    """A trial that is to be measured may take all the rest of a card, if that is most of it."""
    is_roomy = card.free >= card.card.capacity * _ROOMY and card.load < BUSY
    return is_roomy and bool(card.tenants) and not card.card.single_process


def _share(card: CardAccount, need: Need) -> Share:
    if need.mode == "measure" and card.tenants:
        return Share(card.card.uuid, card.card.index, card.free, card.baseline, whole=False)
    # Where no other trial could gain from the rest, a cap would only risk a needless retry.
    is_rest_useless = need.busy >= BUSY or card.usable - need.memory < 2 * LEAST_USEFUL
    whole = need.mode != "share" or card.card.single_process
    whole = whole or (card.is_idle and is_rest_useless and not need.firm)
    memory = card.usable if whole else need.memory
    return Share(card.card.uuid, card.card.index, memory, card.baseline, whole)


def _rank(card: CardAccount, need: Need) -> tuple[float, ...]:
    """Spread before sharing. Then the tightest fit, which keeps large cards for large needs."""
    fit = card.free if need.mode == "share" else -card.free
    return bool(card.tenants), round(card.load / 20), len(card.tenants), fit, card.card.index


def _choose(cards: list[CardAccount], count: int, rank: Rank) -> list[CardAccount]:
    ranks = {card.card.uuid: rank(card) for card in cards}

    def kinship(one: CardAccount, other: CardAccount) -> tuple[float, ...]:
        is_unlike = (one.card.name, one.card.total) != (other.card.name, other.card.total)
        distance = 0 if one is other else one.card.distances.get(other.card.uuid, 100)
        return ranks[other.card.uuid][0], is_unlike, distance

    def merit(group: list[CardAccount]) -> tuple[object, ...]:
        worst = max(kinship(one, other)[1:] for one in group for other in group)
        own = sorted((ranks[card.card.uuid] for card in group), reverse=True)
        return sum(rank[0] for rank in own), worst, own

    if count <= 1:
        return sorted(cards, key=lambda card: ranks[card.card.uuid])[:count]
    groups = [
        sorted(cards, key=lambda other: (kinship(seed, other), ranks[other.card.uuid]))[:count]
        for seed in cards
    ]
    return sorted(min(groups, key=merit), key=lambda card: card.card.index)


def _describe(account: Account, card: CardAccount, kind: str) -> Obstacle:
    kept = account.reservation
    described = Obstacle(
        index=card.card.index,
        kind=kind,  # type: ignore[arg-type]
        free=card.free,
        ours=tuple(
            (tenant.holder.label, tenant.memory)
            for tenant in (*card.tenants, *card.parked.values())
        ),
        others=tuple(card.others),
        foreign=card.foreign,
        detail=kept.label if kept and kind == "kept" else card.card.fault,
    )
    if kind != "kept":  # which lasts only for a round
        card.described[kind] = described
    return described
