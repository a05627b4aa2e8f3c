"""Groups studies with equal demands, so that one failed placement rules out all of them.

A study that asks for nothing is in no queue, and is not looked at until an event concerns it.
"""

from bisect import insort
from collections.abc import Iterator
from itertools import islice

from hpd.model.need import Need
from hpd.model.queue import Demand, Queue, TurnOrder
from hpd.model.reasons import AtLimit, Closed, MetricMissing, OnHold, Reason, TakesTurns
from hpd.model.study import Study
from hpd.model.trial import JOB, Trial
from hpd.profiling.resource_request import need_of
from hpd.scheduler import results
from hpd.scheduler.state import State

#: So many of a study's trials may wait with their parameters chosen, for small ones to fill gaps.
LOOKAHEAD = 4
#: So often may they pass its first in line, unless a reservation protects that.
MOST_PASSES = 8
#: With so many set aside, waiting for the largest card, the search itself waits too.
MOST_SET_ASIDE = 50

#: The trials that a study would start. None is a new one, to be drawn only once there is room.
Line = list[Trial | None]


def enqueue(state: State, study: Study) -> None:
    """Puts it in the queue for its demand, unless it must be looked at by itself."""
    position = study.position
    position.blocked, position.reasons, position.set_aside = None, {}, set()
    is_reserving = state.reservation is not None and state.reservation.study == study.id
    if is_reserving or is_special(study):
        return
    del state.unqueued[study.id]
    line = line_of(study)
    if not isinstance(line, list):
        position.blocked = line
        return
    demand = demand_of(study, line)
    position.queue = state.queues.get(demand) or state.queues.setdefault(demand, Queue(demand))
    position.order = turn_of(state, study)
    insort(position.queue.turns, position.order)


def is_special(study: Study) -> bool:
    """Whether more than its needs decides what it is granted."""
    has_been_passed = study.position.passes >= MOST_PASSES
    return bool(study.controller or has_been_passed or in_need_of_largest(study))


def in_need_of_largest(study: Study) -> list[Trial]:
    waiting = islice(study.waiting.values(), MOST_SET_ASIDE + LOOKAHEAD)
    return [trial for trial in waiting if trial.retries.needs_largest]


def in_line(study: Study) -> Iterator[Trial]:
    return (x for x in study.waiting.values() if x.number not in study.position.set_aside)


def line_of(study: Study) -> Line | Reason | None:
    """Or why it may start nothing, however much room there is. None if it has nothing to start."""
    record = study.record
    if record.paused:
        return Closed(record.paused.reason)
    line: Line = list(islice(in_line(study), LOOKAHEAD))
    if study.controller and JOB in study.waiting:
        line = [study.waiting[JOB]]
    has_places = len(line) < LOOKAHEAD and len(study.position.set_aside) < MOST_SET_ASIDE
    if has_places and not study.sampling and results.wants_new_trial(study):
        line.append(None)
    if results.awaits_metric(study) and (study.running or study.sampling):
        line = [trial for trial in line if trial and trial.attempts]
        if not line and (study.waiting or study.has_trials_left):
            return MetricMissing(record.failures.latest.partition("\n")[0])
    if not line:
        is_on_hold = study.has_trials_left and results.is_hopeless(study)
        return OnHold(record.failures.count) if is_on_hold else None
    if study.is_placing_files:
        return Closed("the best trial's files are being put at their paths")
    held = len(study.running) + (study.sampling is not None) - bool(study.idle_controller)
    if held and record.contested_paths:
        return TakesTurns(record.contested_paths[0])
    limit = study.spec.max_concurrent
    return AtLimit(held) if limit and held >= limit else line


def demand_of(study: Study, line: Line) -> Demand:
    needs = tuple([need_of(study, trial) for trial in line])
    return Demand(needs, line[-1] is None, study.spec.resources, may_reserve(study, needs[0]))


def may_reserve(study: Study, need: Need) -> bool:
    """One trial that is being measured will soon tell; emptying a card for a second is waste."""
    attempts = (x.attempt for x in study.running.values() if not study.is_controller(x))
    return need.mode != "measure" or all(x.usage.measured is not None for x in attempts)


def turn_of(state: State, study: Study, is_reserving: bool = False) -> TurnOrder:
    position = study.position
    if position.pool_share is None:
        position.pool_share = pool_share(state, study)
    return -study.spec.priority, position.pool_share, not is_reserving, position.last_turn, study.id


def pool_share(state: State, study: Study) -> float:
    """Of the pool's cards or of its cores, whichever is more."""
    leases = [trial.attempt.lease for trial in study.running.values()]
    leases += [study.sampling] if study.sampling else []
    if not leases:
        return 0.0
    cards = cores = 0.0
    for lease in leases:
        cores += lease.cpus
        for share in lease.cards:
            size = state.card_sizes.get(lease.node, {}).get(share.uuid) or 2**62
            cards += 1 if share.whole else share.memory / size
    all_cards = max(sum(map(len, state.card_sizes.values())), 1)
    all_cores = max(sum(machine.cpus for machine in state.machines.values()), 1)
    return round(max(cards / all_cards, cores / all_cores), 2)
