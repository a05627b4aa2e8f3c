"""Hands out room, one trial at a time.

Studies take turns by priority, then by who holds the least of the pool, then by who has waited the
longest. The first that is blocked by our own trials holds the reservation.
"""

import heapq

from msgspec.structs import replace

from hpd.model.actions import Action, Launch, SaveStudy, SaveTrial, Suggest
from hpd.model.reasons import Closed, InLine, NeverFits, Reason
from hpd.model.records import JOB, Attempt, Lease, Running, Trial, Use
from hpd.profiling.resource_request import Need, need_of, need_to_return
from hpd.scheduler import (
    accounting,
    changed_inputs,
    checkpoint_retention,
    results,
    run_queue,
    timed_studies,
)
from hpd.scheduler.admission import objection
from hpd.scheduler.notes import add_note
from hpd.scheduler.placement import place_on, ram_for
from hpd.scheduler.placement_cache import Refusals
from hpd.scheduler.state import Queue, Rank, State, Study


def fill(state: State) -> list[Action]:
    actions: list[Action] = []
    for study in list(state.loose.values()):
        if note := timed_studies.note(study.spec):  # a script's own search names its metric late
            actions += add_note(study, note)
        run_queue.file(state, study)
    return actions + _Round(state).run()


def use_held_room(state: State, study: Study, trial: Trial, held: Lease) -> list[Action]:
    """Starts a new trial in the room that was held for it, if that is enough."""
    need, account = need_of(study, trial), accounting.account_of(state, held.node)
    if study.progress.paused or (need.gpus and need.mode != need_of(study, None).mode):
        return []
    # Asking again, for just those cards, since they may have changed while the sampler thought.
    own = {x.uuid: account.cards[x.uuid] for x in held.cards if x.uuid in account.cards}
    account = replace(account, cards=own)
    lease = place_on(account, replace(need, firm=True))  # or they would pass for the roomiest
    if not isinstance(lease, Lease) or ram_for(account, need) > held.memory * 1.25:
        return []
    pairs = list(zip(held.cards, lease.cards, strict=True))
    if any(new.memory > old.memory for old, new in pairs if not old.whole):
        return []
    cards = tuple(
        old if old.whole and account.cards[old.uuid].is_idle else new for old, new in pairs
    )
    return _start(state, study, trial, replace(lease, cards=cards))


class _Round:
    def __init__(self, state: State) -> None:
        self._state = state
        self._books = accounting.accounts(state)
        self._refusals = Refusals(state)
        self._last_holder = state.reservation.study if state.reservation else None
        self._actions: list[Action] = []

    def run(self) -> list[Action]:
        state = self._state
        state.reservation = None
        for study in state.loose.values():
            self._park(study)
        turns = [self._rank(study) for study in state.loose.values()]
        turns += [queue.ranks[0] for queue in state.queues.values()]
        heapq.heapify(turns)
        while turns:
            study = state.studies[heapq.heappop(turns)[-1]]
            queue, reservation = study.queue, state.reservation
            if queue:
                state.loosen(study)
                study.blocked, study.own_reasons = None, {}
            if is_granted := self._grant_one(study):
                heapq.heappush(turns, self._rank(study))
            if queue and queue.ranks and (is_granted or state.reservation is not reservation):
                heapq.heappush(turns, queue.ranks[0])
            elif queue:
                _speak_for(queue, study)
        for study in state.loose.values():
            study.blocked = study.blocked or next(iter(study.reasons.values()), None)
        return self._actions

    def _rank(self, study: Study) -> Rank:
        return run_queue.rank_of(self._state, study, study.id == self._last_holder)

    def _place(self, need: Need) -> Lease | Reason:
        return self._refusals.place(self._books.values(), need)

    def _could_reserve(self, study: Study, need: Need) -> bool:
        return self._refusals.reserve(self._books.values(), study.id, "", need) is not None

    def _park(self, study: Study) -> None:
        """Trials that wait for a lost or occupied largest card must not hold up the rest."""
        if largest := run_queue.in_need_of_largest(study):
            need = need_of(study, largest[0])
            found = self._place(need)
            if not isinstance(found, Lease) and not self._could_reserve(study, need):
                study.parked = {trial.number for trial in largest}
                study.own_reasons = dict.fromkeys(study.parked, found)

    def _grant_one(self, study: Study) -> bool:
        if (driver := study.progress.driver) and not study.progress.paused:
            if driver.stage == "returning":
                return self._bring_back(study)
            if pause := self._pause_of_driver(study):
                study.blocked = pause
                return False
        line = run_queue.line_of(study)
        if not isinstance(line, list):
            study.blocked = study.blocked or line
            return False

        first, *later = line
        # Else it was tried earlier in this round, when there was more room.
        if study.blocked is None:
            need = need_of(study, first)
            found = self._place(need)
            if isinstance(found, Lease):
                return self._grant(study, first, found)
            study.blocked = reason = self._never_fits(study, first) or found
            if first is not None:
                study.own_reasons[first.number] = reason
            if run_queue.may_reserve(study, need):
                self._reserve(study, first, need)
        if first is not None and self._must_keep_order(study, first):
            study.own_reasons |= {trial.number: InLine(first.number) for trial in later if trial}
            return False
        for trial in later:
            found = self._place(need_of(study, trial))
            if isinstance(found, Lease):
                return self._grant(study, trial, found)
            if trial is not None:
                study.own_reasons[trial.number] = found
        return False

    def _never_fits(self, study: Study, trial: Trial | None) -> NeverFits | None:
        why = objection(self._state, study.spec_of(trial).resources)
        return NeverFits(why) if why else None

    def _pause_of_driver(self, study: Study) -> Closed | None:
        driver, job = study.progress.driver, study.running.get(JOB)
        assert driver is not None
        if job and (driver.stage == "outside" or job.phase != Running()):
            is_needed = study.waiting or results.wants_new_trial(study)
            return Closed("its script is being run again") if is_needed else None
        if job:
            return None
        older = self._state.studies.get(driver.behind) if driver.behind is not None else None
        if older and JOB in older.running and JOB in study.waiting:
            return Closed(
                f"its script has made room for that of {older.spec.name}, and runs after it"
            )
        driver.behind = None
        is_ready = JOB in study.waiting and not study.running
        return Closed("its trials are being stopped") if study.waiting and not is_ready else None

    def _bring_back(self, study: Study) -> bool:
        """Gives a driver a lease again, on the cards that it has open."""
        driver, job = study.progress.driver, study.running[JOB]
        assert driver is not None
        if len(study.running) > 1 or job.phase != Running():
            return False
        account = self._books[driver.lease.node]
        need = need_to_return(study, accounting.parked_by([account], study.id))
        lease = place_on(account, need)
        if not isinstance(lease, Lease):
            study.blocked = lease
            self._reserve(study, job, need)
            return False
        shares = []
        for share in lease.cards:
            own = account.cards[share.uuid].parked.pop(study.id, None)
            shares.append(replace(share, memory=share.memory + (own.memory if own else 0)))
        attempt = job.attempts[-1]
        attempt.lease, driver.stage = replace(lease, cards=tuple(shares)), "outside"
        account.charge(attempt.lease, study, job, job.attempt_id, attempt.use)
        self._books[lease.node] = replace(account)
        self._state.hold(study, job)
        self._actions += [*_join(self._state, job, attempt.lease), SaveTrial(job), SaveStudy(study)]
        attempt.use.alone &= all(share.whole for share in shares)
        return False

    def _reserve(self, study: Study, trial: Trial | None, need: Need) -> None:
        if self._state.reservation is None:
            made = self._refusals.reserve(self._books.values(), study.id, study.label(trial), need)
            if made:
                self._state.reservation = made
                self._books[made.node] = replace(self._books[made.node], reservation=made)

    def _must_keep_order(self, study: Study, first: Trial) -> bool:
        reservation = self._state.reservation
        if study.passes < run_queue.MOST_PASSES or (reservation and reservation.study == study.id):
            return False
        return self._could_reserve(study, need_of(study, first))

    def _grant(self, study: Study, trial: Trial | None, lease: Lease) -> bool:
        account = self._books[lease.node] = replace(self._books[lease.node])  # see `refusals`
        account.charge(lease, study, trial, None, Use(busy=study.progress.footprint.busy))
        if trial is None:
            study.sampling = lease
            self._state.hold(study, None)
            self._actions.append(Suggest(study, study.progress.made))
        else:
            self._actions += _start(self._state, study, trial, lease)
        return True


def _speak_for(queue: Queue, study: Study) -> None:
    """It has been granted nothing, and those behind it would be told the same."""
    queue.blocked, queue.reasons = study.blocked, list(study.reasons.values())


def _start(state: State, study: Study, trial: Trial, lease: Lease) -> list[Action]:
    if study.is_driver(trial) or trial is next(run_queue.in_line(study)):
        study.turn, study.passes = state.next_turn(), 0
    else:
        study.passes += 1
    busy = study.progress.footprint.busy
    use = Use(busy=busy, samples=10 * bool(busy))  # what the study has shown counts for something
    use.alone = bool(lease.cards) and all(share.whole for share in lease.cards)
    actions = _join(state, trial, lease)
    trial.attempts.append(Attempt(len(trial.attempts), lease, use=use))
    trial.metrics, trial.step = {}, None
    actions += changed_inputs.on_launch(study, trial)
    study.progress.has_files_to_place |= study.is_one_of_several(trial.number)
    study.move(trial, Running())
    state.hold(study, trial)
    return [
        *actions,
        SaveTrial(trial),
        SaveStudy(study),
        *checkpoint_retention.discard([study]),  # before a fresh start moves them
        Launch(
            trial.attempt_id,
            study,
            trial.params,
            lease,
            trial.resume.path if trial.resume else None,
            trial.founder,
            trial.is_fresh,
        ),
    ]


def _join(state: State, trial: Trial, lease: Lease) -> list[Action]:
    """Those who are on its cards are no longer alone."""
    joined = {share.uuid for share in lease.cards}
    actions: list[Action] = []
    for _, other, held in state.leases(lease.node) if joined else ():
        is_joined = any(share.uuid in joined for share in held.cards)
        if other and other is not trial and is_joined and other.attempts[-1].use.alone:
            other.attempts[-1].use.alone = False
            actions.append(SaveTrial(other))
    return actions
