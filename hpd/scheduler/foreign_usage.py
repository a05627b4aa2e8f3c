"""What a look says of the cards themselves: which are clear, and who else is at work."""

from hpd.model.events import Seen
from hpd.profiling.resource_request import MIB
from hpd.protocol.machine import Card
from hpd.scheduler.accounting import unexplained, use_by_attempt
from hpd.scheduler.state import Clearing, Spell, State

#: Readings of an idle card differ by about this much.
_SLACK = 128 * MIB
#: Memory that stays in use for this long after an attempt's end is taken to be someone else's.
CLEARING_TIME = 60.0
#: Per cent of a card's time from which someone is computing on it.
_COMPUTING = 20
#: They are done once quiet for a tenth of the time that they were busy, within these bounds. So a
#: notebook's one cell hardly holds a card, and a long run keeps it through a checkpoint.
_LEAST_QUIET, _MOST_QUIET = 1.0, 60.0


def take_in(state: State, seen: Seen) -> None:
    machine, node = seen.machine, seen.machine.node
    if state.watched_since is None:
        state.watched_since = seen.asked_at
    if machine.disk_fault:
        state.disk_full_at[node] = seen.asked_at
    cards = {card.uuid: card for card in machine.gpus.cards}
    if any(use_by_attempt(card) for card in cards.values()):
        state.sighted.add(node)
    leased = {x.uuid for _, trial, lease in state.leases(node) if trial for x in lease.cards}
    # Utilisation is an average over up to a second, so an attempt that has just ended is in it.
    ours = leased | {gone.share.uuid for gone in state.clearing if gone.node == node}
    for uuid, card in cards.items():
        if uuid in ours:
            state.ours_at[node, uuid] = seen.asked_at
        is_ours = abs(seen.asked_at - state.ours_at.get((node, uuid), -1e9)) <= 1
        _follow_spell(state, node, card, seen.asked_at, is_ours)
    state.clearing = [
        gone
        for gone in state.clearing
        if gone.node != node
        or not _is_clear(state, gone, cards.get(gone.share.uuid), seen.asked_at, leased)
    ]


def _is_clear(state: State, gone: Clearing, card: Card | None, at: float, leased: set[str]) -> bool:
    if abs(at - gone.since) >= CLEARING_TIME or card is None:
        return card is None or not card.fault
    if at < gone.since or card.fault:
        return False
    gone.looked = True
    cannot_tell = card.unified or (gone.node not in state.sighted and card.uuid in leased)
    return cannot_tell or unexplained(card) <= gone.share.unexplained + _SLACK


def _follow_spell(state: State, node: str, card: Card, at: float, is_ours: bool) -> None:
    key = node, card.uuid
    others = [p for p in card.processes if not p.attempt and not p.graphics]
    if is_ours and node not in state.sighted:
        others = [p for p in others if p.alive]  # the rest may be ours, under other pids
    # A container may see no process but its own.
    unseen = not card.processes and card.used > 2 * _SLACK
    if state.machines[node].share_busy or not (others or unseen):
        state.spells.pop(key, None)
        return
    if is_ours or any(p.attempt for p in card.processes):
        load = sum(p.busy or 0 for p in others)
    else:
        load = (card.utilization or 0) - sum(p.busy or 0 for p in card.processes if p.graphics)
    spell = state.spells.get(key)
    if load >= _COMPUTING:
        state.spells[key] = Spell(spell.began if spell else at, at)
    elif spell:
        quiet = min(max((spell.last - spell.began) / 10, _LEAST_QUIET), _MOST_QUIET)
        if abs(at - spell.last) >= quiet:
            del state.spells[key]
