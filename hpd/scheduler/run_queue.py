"""Files the studies that wait, so that a round needn't look at each.

Studies that ask for the very same stand in one queue, in the order of their turns. If the first of
them gets nothing, nor would the rest. A study that asks for nothing is filed nowhere, until an
event concerns it.
"""

from bisect import insort
from collections.abc import Iterator
from itertools import islice

from hpd.model.reasons import AtLimit, Closed, OnHold, Reason, TakesTurns
from hpd.model.records import JOB, Trial
from hpd.profiling.resource_request import Need, need_of
from hpd.scheduler import results
from hpd.scheduler.state import Ask, Queue, Rank, State, Study

#: So many of a study's trials may wait with their parameters chosen, for small ones to fill gaps.
LOOKAHEAD = 4
#: So often may they pass its first in line, unless a reservation protects that.
MOST_PASSES = 8
#: With so many out of line, waiting for the largest card, the search itself waits too.
MOST_PARKED = 50

#: The trials that a study would start. None is a new one, to be drawn only once there is room.
Line = list[Trial | None]


def file(state: State, study: Study) -> None:
    """Takes a loose study to where it belongs, unless it is like no other."""
    study.blocked, study.own_reasons, study.parked = None, {}, set()
    is_reserving = state.reservation is not None and state.reservation.study == study.id
    if is_reserving or is_special(study):
        return
    del state.loose[study.id]
    line = line_of(study)
    if not isinstance(line, list):
        study.blocked = line
        return
    ask = ask_of(study, line)
    study.queue = state.queues.get(ask) or state.queues.setdefault(ask, Queue(ask))
    study.rank = rank_of(state, study)
    insort(study.queue.ranks, study.rank)


def is_special(study: Study) -> bool:
    """Whether more than its needs decides what it is granted."""
    return bool(study.progress.driver or study.passes >= MOST_PASSES or in_need_of_largest(study))


def in_need_of_largest(study: Study) -> list[Trial]:
    waiting = islice(study.waiting.values(), MOST_PARKED + LOOKAHEAD)
    return [trial for trial in waiting if trial.setbacks.needs_largest]


def in_line(study: Study) -> Iterator[Trial]:
    return (trial for trial in study.waiting.values() if trial.number not in study.parked)


def line_of(study: Study) -> Line | Reason | None:
    """Or why it may start nothing, however much room there is. None if it has nothing to start."""
    if study.progress.paused:
        return Closed(study.progress.paused)
    line: Line = list(islice(in_line(study), LOOKAHEAD))
    if study.progress.driver and JOB in study.waiting:
        line = [study.waiting[JOB]]
    has_places = len(line) < LOOKAHEAD and len(study.parked) < MOST_PARKED
    if has_places and not study.sampling and results.wants_new_trial(study):
        line.append(None)
    if not line:
        is_on_hold = study.has_budget and results.is_hopeless(study)
        return OnHold(study.progress.failures.count) if is_on_hold else None
    if study.is_placing_files:
        return Closed("the best trial's files are being put at their paths")
    held = len(study.running) + (study.sampling is not None) - bool(study.waiting_driver)
    if held and study.progress.turns:
        return TakesTurns(study.progress.turns[0])
    return AtLimit(held) if held >= (study.spec.max_concurrent or held + 1) else line


def ask_of(study: Study, line: Line) -> Ask:
    needs = tuple([need_of(study, trial) for trial in line])
    return Ask(needs, line[-1] is None, study.spec.resources, may_reserve(study, needs[0]))


def may_reserve(study: Study, need: Need) -> bool:
    """One trial that is being measured will soon tell; emptying a card for a second is waste."""
    attempts = (x.attempts[-1] for x in study.running.values() if not study.is_driver(x))
    return need.mode != "measure" or all(x.use.measured is not None for x in attempts)


def rank_of(state: State, study: Study, is_reserving: bool = False) -> Rank:
    if study.part is None:
        study.part = part_of_pool(state, study)
    return -study.spec.priority, study.part, not is_reserving, study.turn, study.id


def part_of_pool(state: State, study: Study) -> float:
    """Of its cards or of its cores, whichever is more."""
    leases = [trial.attempts[-1].lease for trial in study.running.values()]
    leases += [study.sampling] if study.sampling else []
    if not leases:
        return 0.0
    cards = cores = 0.0
    for lease in leases:
        cores += lease.cpus
        for share in lease.cards:
            size = state.sizes.get(lease.node, {}).get(share.uuid) or 2**62
            cards += 1 if share.whole else share.memory / size
    all_cards = max(sum(map(len, state.sizes.values())), 1)
    all_cores = max(sum(machine.cpus for machine in state.machines.values()), 1)
    return round(max(cards / all_cards, cores / all_cores), 2)
