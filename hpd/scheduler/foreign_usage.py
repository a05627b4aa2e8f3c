"""Learns from a reading of the cards who else is at work, and whether memory has been freed."""

from hpd.model.events import Seen
from hpd.model.need import MIB
from hpd.model.node_account import unexplained
from hpd.protocol.hardware import Card
from hpd.scheduler.node_accounting import memory_by_attempt
from hpd.scheduler.state import ForeignActivity, State, UnfreedShare

#: Readings of an idle card differ by about this much.
_SLACK = 128 * MIB
#: Memory that stays in use for this long after an attempt's end is taken to be someone else's.
FREEING_TIME = 60.0
#: Per cent of a card's time from which someone is computing on it.
_COMPUTING = 20
#: They are done once quiet for a tenth of the time that they were busy, within these bounds. So a
#: notebook's one cell hardly holds a card, and a long run keeps it through a checkpoint.
_LEAST_QUIET, _MOST_QUIET = 1.0, 60.0


def take_reading(state: State, seen: Seen) -> None:
    machine, node, now = seen.machine, seen.machine.node, seen.asked_at
    if state.watched_since is None:
        state.watched_since = now
    if machine.disk_fault:
        state.disk_full_at[node] = now
    cards = {card.uuid: card for card in machine.gpus.cards}
    if any(memory_by_attempt(card) for card in cards.values()):
        state.traceable_nodes.add(node)
    leased = {x.uuid for _, trial in state.running(node) for x in trial.attempt.lease.cards}
    # Utilisation is an average over up to a second, so an attempt that has just ended is in it.
    ours = leased | {ended.share.uuid for ended in state.unfreed if ended.node == node}
    for uuid, card in cards.items():
        if uuid in ours:
            state.last_leased[node, uuid] = now
        is_ours = abs(now - state.last_leased.get((node, uuid), -1e9)) <= 1
        _follow_activity(state, node, card, now, is_ours)
    state.unfreed = [
        ended
        for ended in state.unfreed
        if ended.node != node
        or not _is_freed(state, ended, cards.get(ended.share.uuid), now, leased)
    ]


def _is_freed(
    state: State, ended: UnfreedShare, card: Card | None, now: float, leased: set[str]
) -> bool:
    if card is None:
        return True
    if abs(now - ended.since) >= FREEING_TIME:
        return not card.fault
    if now < ended.since or card.fault:
        return False
    ended.is_read = True
    is_mixed_up = ended.node not in state.traceable_nodes and card.uuid in leased
    return card.unified or is_mixed_up or unexplained(card) <= ended.share.unexplained + _SLACK


def _follow_activity(state: State, node: str, card: Card, now: float, is_ours: bool) -> None:
    key = node, card.uuid
    others = [p for p in card.processes if not p.attempt and not p.graphics]
    if is_ours and node not in state.traceable_nodes:
        others = [p for p in others if p.alive]  # the rest may be ours, under other pids
    # A container may see no process but its own.
    has_unseen_users = not card.processes and card.used > 2 * _SLACK
    if state.machines[node].share_busy or not (others or has_unseen_users):
        state.foreign_activity.pop(key, None)
        return
    if is_ours or any(p.attempt for p in card.processes):
        load = sum(p.busy or 0 for p in others)
    else:
        load = (card.utilization or 0) - sum(p.busy or 0 for p in card.processes if p.graphics)
    activity = state.foreign_activity.get(key)
    if load >= _COMPUTING:
        state.foreign_activity[key] = ForeignActivity(activity.began if activity else now, now)
    elif activity:
        quiet = min(max((activity.last - activity.began) / 10, _LEAST_QUIET), _MOST_QUIET)
        if abs(now - activity.last) >= quiet:
            del state.foreign_activity[key]
