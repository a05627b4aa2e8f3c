"""Hands out room, one trial at a time.

Studies take turns by priority, then by who holds the least of the pool, then by who has waited the
longest. The first that is blocked by our own trials holds the reservation.
"""

import heapq

from msgspec.structs import replace

from hpd.model.actions import Launch, Supervision
from hpd.model.attempt import Attempt, ObservedUsage
from hpd.model.events import SamplerFailed, Suggested
from hpd.model.lease import Lease
from hpd.model.need import Need
from hpd.model.queue import TurnOrder
from hpd.model.reasons import InLine, NeverFits
from hpd.model.study import Study
from hpd.model.study_record import Halt
from hpd.model.trial import JOB, Trial
from hpd.profiling.resource_request import need_of, need_to_return
from hpd.scheduler import (
    changed_inputs,
    checkpoint_retention,
    node_accounting,
    results,
    run_queue,
    search_controller_leases,
    transitions,
)
from hpd.scheduler.node_selection import place, reserve
from hpd.scheduler.placement import place_on, ram_for
from hpd.scheduler.state import State
from hpd.scheduler.submit_checks import objection

#: What a study's earlier trials have shown of their load counts as so many readings.
_INHERITED_SAMPLES = 10


def fill(state: State) -> None:
    for study in list(state.unqueued.values()):
        run_queue.enqueue(state, study)
    _Round(state).run()


def take_suggestion(state: State, study: Study, event: Suggested | SamplerFailed) -> None:
    held = transitions.release_sampler_room(state, study)
    if not results.wants_new_trial(study):
        return
    if isinstance(event, SamplerFailed):
        study.record.halt = Halt("failed", f"the {study.spec.method} sampler failed: {event.error}")
        return
    trial = study.source.on_suggested(study, event.params, event.trial_memo, event.study_memo)
    _add(study, trial)
    if lease := _within_held_room(state, study, trial, held):
        _start(state, study, trial, lease)


def _within_held_room(state: State, study: Study, trial: Trial, held: Lease) -> Lease | None:
    need, account = need_of(study, trial), node_accounting.account_of(state, held.node)
    if study.record.paused or (need.gpus and need.mode != need_of(study, None).mode):
        return None
    # The cards may have changed while the sampler thought, so they are asked again. The size is
    # fixed, or they would pass for the roomiest.
    own = {x.uuid: account.cards[x.uuid] for x in held.cards if x.uuid in account.cards}
    account = replace(account, cards=own)
    lease = place_on(account, replace(need, is_gpu_memory_fixed=True))
    if not isinstance(lease, Lease) or ram_for(account, need) > held.memory * 1.25:
        return None
    pairs = list(zip(held.cards, lease.cards, strict=True))
    if any(new.memory > old.memory for old, new in pairs if not old.whole):
        return None
    cards = (old if old.whole and account.cards[old.uuid].is_idle else new for old, new in pairs)
    return replace(lease, cards=tuple(cards))


class _Round:
    def __init__(self, state: State) -> None:
        self._state = state
        self._accounts = node_accounting.accounts(state)
        self._last_reserver = state.reservation.study if state.reservation else None

    def run(self) -> None:
        state = self._state
        state.reservation = None
        for study in state.unqueued.values():
            self._set_aside_those_without_a_card(study)
        turns = [self._turn_of(study) for study in state.unqueued.values()]
        turns += [queue.turns[0] for queue in state.queues.values()]
        heapq.heapify(turns)
        while turns:
            study = state.studies[heapq.heappop(turns)[-1]]
            queue, reservation = study.position.queue, state.reservation
            if queue:
                transitions.unqueue(state, study)
                study.position.blocked, study.position.reasons = None, {}
            if is_granted := self._grant_one(study):
                heapq.heappush(turns, self._turn_of(study))
            if queue and queue.turns and (is_granted or state.reservation is not reservation):
                heapq.heappush(turns, queue.turns[0])
            elif queue:  # those behind it would be told the same
                queue.blocked, queue.reasons = study.blocked, list(study.reasons.values())
        for study in state.unqueued.values():
            study.position.blocked = study.blocked or next(iter(study.reasons.values()), None)

    def _turn_of(self, study: Study) -> TurnOrder:
        return run_queue.turn_of(self._state, study, study.id == self._last_reserver)

    def _could_reserve(self, study: Study, need: Need) -> bool:
        return reserve(self._accounts, study.id, "", need) is not None

    def _set_aside_those_without_a_card(self, study: Study) -> None:
        """Trials that wait for a lost or occupied largest card must not hold up the rest."""
        if trials := run_queue.in_need_of_largest(study):
            need = need_of(study, trials[0])
            found = place(self._accounts, need)
            if not isinstance(found, Lease) and not self._could_reserve(study, need):
                study.position.set_aside = {trial.number for trial in trials}
                study.position.reasons = dict.fromkeys(study.position.set_aside, found)

    def _grant_one(self, study: Study) -> bool:
        """Says whether the study has got on, and so should have another turn."""
        position = study.position
        if study.controller and not study.record.paused:
            if study.controller.stage == "returning":
                self._grant_to_controller(study)
                return False
            if closed := search_controller_leases.why_nothing_starts(self._state, study):
                position.blocked = closed
                return False
        line = run_queue.line_of(study)
        if not isinstance(line, list):
            position.blocked = position.blocked or line
            return False

        first, *later = line
        # If it is blocked, it was tried earlier in this round, when there was more room.
        if position.blocked is None and self._grant_to_first(study, first):
            return True
        if first is not None and self._must_keep_order(study, first):
            position.reasons |= {trial.number: InLine(first.number) for trial in later if trial}
            return False
        for trial in later:
            need = need_of(study, trial)
            found = place(self._accounts, need)
            if isinstance(found, Lease):
                self._grant(study, trial, need, found)
                return True
            if trial is not None:
                position.reasons[trial.number] = found
        return False

    def _grant_to_first(self, study: Study, first: Trial | None) -> bool:
        need = need_of(study, first)
        found = place(self._accounts, need)
        if isinstance(found, Lease):
            self._grant(study, first, need, found)
            return True
        never = objection(self._state, study.spec_of(first).resources)
        study.position.blocked = reason = NeverFits(never) if never else found
        if first is not None:
            study.position.reasons[first.number] = reason
        if run_queue.may_reserve(study, need):
            self._reserve(study, first, need)
        return False

    def _grant_to_controller(self, study: Study) -> None:
        """Gives it a lease again, on the cards that it has open."""
        controller, job = study.controller, study.running[JOB]
        assert controller is not None
        if len(study.running) > 1 or not job.runs_on:
            return
        account = self._accounts[controller.lease.node]
        need = need_to_return(study, node_accounting.kept_by_controller([account], study.id))
        lease = place_on(account, need)
        if not isinstance(lease, Lease):
            study.position.blocked = lease
            self._reserve(study, job, need)
            return
        shares = []
        for share in lease.cards:
            kept = account.cards[share.uuid].controllers.pop(study.id, None)
            shares.append(replace(share, memory=share.memory + (kept.memory if kept else 0)))
        lease, controller.stage = replace(lease, cards=tuple(shares)), "outside"
        node_accounting.charge(account, lease, study, job)
        transitions.set_lease(self._state, study, job, lease)
        _tell_neighbours(self._state, job, lease)
        job.attempt.usage.is_alone &= all(share.whole for share in shares)

    def _reserve(self, study: Study, trial: Trial | None, need: Need) -> None:
        if self._state.reservation:
            return
        if made := reserve(self._accounts, study.id, study.label(trial), need):
            self._state.reservation = made
            self._accounts[made.node] = replace(self._accounts[made.node], reservation=made)

    def _must_keep_order(self, study: Study, first: Trial) -> bool:
        reservation = self._state.reservation
        is_protected = reservation is not None and reservation.study == study.id
        if is_protected or study.position.passes < run_queue.MOST_PASSES:
            return False
        return self._could_reserve(study, need_of(study, first))

    def _grant(self, study: Study, trial: Trial | None, need: Need, lease: Lease) -> None:
        """With no trial, there is room for the least that a new one could need."""
        if trial is None and (trial := study.source.next_trial(study)):
            _add(study, trial)
            if need_of(study, trial) != need:
                return  # its next turn places it by what it really needs
        node_accounting.charge(self._accounts[lease.node], lease, study, trial)
        if trial is None:
            transitions.hold_for_sampler(self._state, study, lease)
        else:
            _start(self._state, study, trial, lease)


def _add(study: Study, trial: Trial) -> None:
    study.policy.on_created(study, trial)
    transitions.add_trial(study, trial)


def _start(state: State, study: Study, trial: Trial, lease: Lease) -> None:
    record = study.record
    if study.is_controller(trial) or trial is next(run_queue.in_line(study)):
        transitions.take_turn(state, study)
    else:
        study.position.passes += 1
    load = record.footprint.load
    usage = ObservedUsage(load=load, load_samples=_INHERITED_SAMPLES if load else 0)
    usage.is_alone = bool(lease.cards) and all(share.whole for share in lease.cards)
    _tell_neighbours(state, trial, lease)
    transitions.start_attempt(study, trial, Attempt(len(trial.attempts), lease, usage=usage))
    transitions.set_lease(state, study, trial, lease)
    changed_inputs.on_launch(study, trial)
    record.has_files_to_place |= study.is_one_of_several(trial.number)
    checkpoint_retention.discard(study)  # before a fresh start moves the trial's folder
    transitions.emit(study, launch_of(study, trial))


def launch_of(study: Study, trial: Trial) -> Launch:
    """All that a node must know of the trial's latest attempt."""
    record, is_controller = study.record, study.is_controller(trial)
    return Launch(
        trial.attempt_id,
        trial.attempt.lease,
        spec=study.spec_of(trial),
        params=trial.params,
        supervision=Supervision() if is_controller else study.policy.supervision(study),
        resume=trial.resume.path if trial.resume else None,
        founder=trial.founder,
        is_fresh=trial.is_fresh,
        is_one_of_several=study.is_one_of_several(trial.number),
        may_search=trial.number == JOB or study.controller is not None,
        opened=record.opened,
        code=trial.attempt.code,
        inputs_version=record.inputs.version,
        borrowed=record.borrowed,
    )


def _tell_neighbours(state: State, trial: Trial, lease: Lease) -> None:
    """Those who are on its cards are no longer alone."""
    joined = {share.uuid for share in lease.cards}
    for study, other in state.running(lease.node) if joined else ():
        attempt = other.attempt
        is_joined = any(share.uuid in joined for share in attempt.lease.cards)
        if other is not trial and is_joined and attempt.usage.is_alone:
            attempt.usage.is_alone = False
            transitions.save(study, other)
