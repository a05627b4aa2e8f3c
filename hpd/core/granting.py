"""Hands out room, one trial at a time.

Studies take turns by priority, then by who holds the least of the pool, then by who has waited the
longest. The first that is blocked by our own trials holds the reservation.
"""

import heapq
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from hpd.core import accounting, results
from hpd.core.actions import Action, Launch, SaveStudy, SaveTrial, Suggest
from hpd.core.admission import never_fits
from hpd.core.needs import Need, need_of, need_to_return
from hpd.core.placement import place, ram_for
from hpd.core.reasons import AtLimit, Closed, InLine, NeverFits, OnHold
from hpd.core.records import JOB, Attempt, Lease, Running, Trial, Use
from hpd.core.reserving import reserve
from hpd.core.state import State, Study

#: So many of a study's trials may wait with their parameters chosen, for small ones to fill gaps.
LOOKAHEAD = 4
#: So often may they pass its first in line, unless a reservation protects that.
MOST_PASSES = 8
#: With so many out of line, waiting for the largest card, the search itself waits too.
MOST_PARKED = 50


def fill(state: State) -> list[Action]:
    return _Round(state).run()


def use_held_room(state: State, study: Study, trial: Trial, held: Lease) -> list[Action]:
    """Starts a new trial in the room that was held for it, if that is enough."""
    need, account = need_of(study, trial), accounting.accounts(state)[held.node]
    if study.progress.paused or (need.gpus and need.mode != need_of(study, None).mode):
        return []
    # Asking again, for just those cards, since they may have changed while the sampler thought.
    account.cards = {x.uuid: account.cards[x.uuid] for x in held.cards if x.uuid in account.cards}
    lease = place([account], replace(need, firm=True))  # or they would pass for the roomiest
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
        self._last_holder = state.reservation.study if state.reservation else None
        self._actions: list[Action] = []
        machines = state.machines.values()
        self._cores = sum(machine.cpus for machine in machines)
        self._sizes = {(x.node, c.uuid): c.capacity for x in machines for c in x.gpus.cards}

    def run(self) -> list[Action]:
        state = self._state
        state.reservation = None
        for study in state.studies.values():
            study.blocked = None
            self._park(study)
        queue = [self._standing(study) for study in state.studies.values()]
        heapq.heapify(queue)
        while queue:
            study = state.studies[heapq.heappop(queue)[-1]]
            if self._grant_one(study):
                heapq.heappush(queue, self._standing(study))
        for study in state.studies.values():
            study.blocked = study.blocked or next(iter(study.reasons.values()), None)
        return self._actions

    def _park(self, study: Study) -> None:
        """Trials that wait for a lost or occupied largest card must not hold up the rest."""
        study.parked, study.reasons = set(), {}
        waiting = islice(study.waiting.values(), MOST_PARKED + LOOKAHEAD)
        largest = [trial for trial in waiting if trial.setbacks.needs_largest]
        if largest:
            need = need_of(study, largest[0])
            found = place(self._books.values(), need)
            if not isinstance(found, Lease) and not reserve(
                self._books.values(), study.id, "", need
            ):
                study.parked = {trial.number for trial in largest}
                study.reasons = dict.fromkeys(study.parked, found)

    def _standing(self, study: Study) -> tuple[int, float, bool, int, int]:
        leases = [trial.attempts[-1].lease for trial in study.running.values()]
        leases += [study.sampling] if study.sampling else []
        cards = sum(
            1 if share.whole else share.memory / (self._sizes.get((x.node, share.uuid)) or 2**62)
            for x in leases
            for share in x.cards
        )
        held = max(cards / max(len(self._sizes), 1), sum(x.cpus for x in leases) / self._cores)
        return (
            -study.spec.priority,
            round(held, 2),
            study.id != self._last_holder,
            study.turn,
            study.id,
        )

    def _grant_one(self, study: Study) -> bool:
        line: list[Trial | None] = list(islice(_in_line(study), LOOKAHEAD))
        driver = study.progress.driver
        if study.progress.paused:
            study.blocked = Closed(study.progress.paused)
            return False
        if driver and driver.stage == "returning":
            return self._bring_back(study)
        if driver and (pause := self._pause_of_driver(study)):
            study.blocked = pause
            return False
        if driver and JOB in study.waiting:
            line = [study.waiting[JOB]]
        has_places = len(line) < LOOKAHEAD and len(study.parked) < MOST_PARKED
        if has_places and not study.sampling and results.wants_new_trial(study):
            line.append(None)  # its parameters are chosen only once there is room
        if not line:
            if study.has_budget and results.is_hopeless(study):
                study.blocked = OnHold(study.progress.failures.count)
            return False
        held = len(study.running) + (study.sampling is not None) - bool(study.waiting_driver)
        if held >= (study.spec.max_concurrent or held + 1):
            study.blocked = study.blocked or AtLimit(held)
            return False

        first, *later = line
        if (
            study.blocked is None
        ):  # else it was tried earlier in this round, when there was more room
            need = need_of(study, first)
            found = place(self._books.values(), need)
            if isinstance(found, Lease):
                return self._grant(study, first, found)
            objections = [
                never_fits(x.machine, study.spec_of(first).resources) for x in self._books.values()
            ]
            study.blocked = NeverFits(str(objections[0])) if all(objections) else found
            if first is not None:
                study.reasons[first.number] = study.blocked
            self._try_to_reserve(study, first, need)
        if first is not None and self._must_keep_order(study, first):
            study.reasons |= {trial.number: InLine(first.number) for trial in later if trial}
            return False
        for trial in later:
            found = place(self._books.values(), need_of(study, trial))
            if isinstance(found, Lease):
                return self._grant(study, trial, found)
            if trial is not None:
                study.reasons[trial.number] = found
        return False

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
        lease = place([account], need)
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
        account.charge(attempt.lease, study.label(job), job.attempt_id, attempt.use)
        self._actions += [*_join(self._state, job, attempt.lease), SaveTrial(job), SaveStudy(study)]
        attempt.use.alone &= all(share.whole for share in shares)
        return False

    def _try_to_reserve(self, study: Study, trial: Trial | None, need: Need) -> None:
        # One trial that is being measured will soon tell; emptying a card for a second is waste.
        attempts = (x.attempts[-1] for x in study.running.values() if not study.is_driver(x))
        if need.mode != "measure" or all(x.use.measured is not None for x in attempts):
            self._reserve(study, trial, need)

    def _reserve(self, study: Study, trial: Trial | None, need: Need) -> None:
        if self._state.reservation is None:
            made = reserve(self._books.values(), study.id, study.label(trial), need)
            if made:
                self._state.reservation = self._books[made.node].reservation = made

    def _must_keep_order(self, study: Study, first: Trial) -> bool:
        reservation = self._state.reservation
        if study.passes < MOST_PASSES or (reservation and reservation.study == study.id):
            return False
        return reserve(self._books.values(), study.id, "", need_of(study, first)) is not None

    def _grant(self, study: Study, trial: Trial | None, lease: Lease) -> bool:
        use = Use(busy=study.progress.footprint.busy)
        self._books[lease.node].charge(lease, study.label(trial), None, use)
        if trial is None:
            study.sampling = lease
            self._actions.append(Suggest(study, study.progress.made))
        else:
            self._actions += _start(self._state, study, trial, lease)
        return True


def _in_line(study: Study) -> Iterator[Trial]:
    return (trial for trial in study.waiting.values() if trial.number not in study.parked)


def _start(state: State, study: Study, trial: Trial, lease: Lease) -> list[Action]:
    if study.is_driver(trial) or trial is next(_in_line(study)):
        study.turn, study.passes = state.next_turn(), 0
    else:
        study.passes += 1
    busy = study.progress.footprint.busy
    use = Use(busy=busy, samples=10 * bool(busy))  # what the study has shown counts for something
    use.alone = bool(lease.cards) and all(share.whole for share in lease.cards)
    actions = _join(state, trial, lease)
    trial.attempts.append(Attempt(len(trial.attempts), lease, use=use))
    trial.metrics, trial.step = {}, None
    study.move(trial, Running())
    return [
        *actions,
        SaveTrial(trial),
        SaveStudy(study),
        Launch(
            trial.attempt_id,
            study,
            trial.params,
            lease,
            trial.resume.path if trial.resume else None,
            trial.parent.founder if trial.parent else trial.number,
        ),
    ]


def _join(state: State, trial: Trial, lease: Lease) -> list[Action]:
    """Those who are on its cards are no longer alone."""
    joined = {share.uuid for share in lease.cards}
    actions: list[Action] = []
    for _, other, held in state.leases() if joined else ():
        is_joined = held.node == lease.node and any(share.uuid in joined for share in held.cards)
        if other and other is not trial and is_joined and other.attempts[-1].use.alone:
            other.attempts[-1].use.alone = False
            actions.append(SaveTrial(other))
    return actions
