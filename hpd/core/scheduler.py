"""The one function that changes the scheduler's state."""

import heapq

from hpd.core import accounting, attempts, events, requests, results
from hpd.core.actions import Action, Launch, Retire, SaveStudy, SaveTrial, Suggest
from hpd.core.placement import place
from hpd.core.reasons import AtLimit, OnHold
from hpd.core.records import Attempt, Halt, Lease, Running, Trial
from hpd.core.state import State, Study
from hpd.protocol.attempts import Exit


def step(state: State, event: events.Event, now: float) -> list[Action]:
    """Raises Refusal, with the state untouched, for a request that cannot be met."""
    actions = _apply(state, event, now)
    if isinstance(event, events.Journaled) and not isinstance(event.entry, Exit):
        return actions  # by far the commonest event, and it frees nothing
    return actions + _retire(state, now) + _fill(state)


def _apply(state: State, event: events.Event, now: float) -> list[Action]:
    match event:
        case events.Seen():
            state.machines[event.machine.node] = event.machine
            accounting.note_cleared(state, event.machine, event.asked_at)
            return []
        case events.Journaled():
            return attempts.apply_entry(state, event, now)
        case events.Lost():
            return attempts.apply_loss(state, event, now)
        case events.Noted():
            study = state.studies.get(event.study)
            return attempts.add_note(study, event.note) if study else []
        case events.Suggested() | events.SamplerFailed():
            return _take_suggestion(state.studies[event.study], event)
        case events.Submitted():
            return requests.submit(state, event, now)
        case events.CancelAsked():
            return requests.cancel(state, event)
        case events.RetryAsked():
            return requests.retry(state, event, now)
        case events.ExtendAsked():
            return requests.extend(state, event, now)


def _take_suggestion(study: Study, event: events.Suggested | events.SamplerFailed) -> list[Action]:
    study.sampling = None
    progress = study.progress
    if not results.wants_new_trial(study):
        return []
    if isinstance(event, events.SamplerFailed):
        progress.halt = Halt("failed", f"the {study.spec.method} sampler failed: {event.error}")
        return [SaveStudy(study)]
    trial = Trial(study.id, progress.made, event.params, event.trial_memo)
    progress.made += 1
    progress.memo = event.study_memo
    progress.counts["waiting"] = progress.counts.get("waiting", 0) + 1
    study.admit(trial)
    study.turn = -1  # the room that was held is this trial's
    return [SaveStudy(study), SaveTrial(trial)]


def _retire(state: State, now: float) -> list[Action]:
    actions: list[Action] = []
    for study in list(state.studies.values()):
        end = study.progress.end = results.ending(study, now)
        if end:
            if study.has_budget:
                study.progress.halt = Halt(end.state, end.reason)
            study.blocked = None
            del state.studies[study.id]
            actions += [SaveStudy(study), Retire(study.id)]
    return actions


def _fill(state: State) -> list[Action]:
    """Hands out room one trial at a time: by priority, then to the study that holds least."""
    books = accounting.accounts(state)
    queue = [_standing(study) for study in state.studies.values()]
    heapq.heapify(queue)
    actions: list[Action] = []
    while queue:
        study = state.studies[heapq.heappop(queue)[-1]]
        study.blocked = None
        if not study.waiting and (study.sampling or not results.wants_new_trial(study)):
            if study.has_budget and results.is_hopeless(study):
                study.blocked = OnHold(study.progress.failures.count)
            continue
        held = len(study.running) + (study.sampling is not None)
        if held >= (study.spec.max_concurrent or held + 1):
            study.blocked = AtLimit(held)
            continue
        lease = place(books.values(), study.spec.resources)
        if not isinstance(lease, Lease):
            study.blocked = lease
            continue
        state.grants += 1
        study.turn = state.grants
        if study.waiting:
            trial = next(iter(study.waiting.values()))
            number = trial.number
            actions += _start(study, trial, lease)
        else:
            # Parameters are chosen only now, so that they draw on the newest results.
            number, study.sampling = study.progress.made, lease
            actions.append(Suggest(study, number))
        books[lease.node].charge(lease, f"{study.spec.name} #{number}")
        heapq.heappush(queue, _standing(study))
    return actions


def _standing(study: Study) -> tuple[int, int, int, int]:
    held = len(study.running) + (study.sampling is not None)
    return -study.spec.priority, held, study.turn, study.id


def _start(study: Study, trial: Trial, lease: Lease) -> list[Action]:
    trial.attempts.append(Attempt(len(trial.attempts), lease))
    trial.metrics, trial.step = {}, None
    study.move(trial, Running())
    return [
        SaveTrial(trial),
        SaveStudy(study),
        Launch(trial.attempt_id, study, trial.params, lease),
    ]
