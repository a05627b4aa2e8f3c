"""The one function that changes the scheduler's state."""

from hpd.model import events
from hpd.model.actions import Action, Notify, OweNotice, Retire, SaveStudy, SaveTrial
from hpd.model.records import JOB, Halt, Trial
from hpd.policies import pbt
from hpd.profiling import profiler
from hpd.protocol.attempts import Exit, OfDriver
from hpd.scheduler import (
    allocation,
    attempts,
    changed_inputs,
    checkpoint_retention,
    clock_changes,
    commands,
    foreign_usage,
    preemption,
    results,
    retry,
    shared_files,
)
from hpd.scheduler.notes import add_note, note_unfitness
from hpd.scheduler.state import State, Study
from hpd.sources import script, script_deadlock


def step(state: State, event: events.Event, now: float) -> list[Action]:
    """Raises Refusal, with the state untouched, for a request that cannot be met."""
    actions = _apply(state, event, now)
    concerned = _concerned(state, event)
    for study in concerned:
        state.loosen(study)
        if study.sampling:  # what is held for it is entered with the study's latest load
            state.books.pop(study.sampling.node, None)
    if isinstance(event, events.Journaled) and not isinstance(event.entry, Exit | OfDriver):
        # By far the commonest event, and what it changes can wait for the next look.
        return actions + checkpoint_retention.discard(concerned)
    actions += _retire(state, now)
    studies = list(state.loose.values())  # no other can have anything new to it
    actions += allocation.fill(state)
    if relief := script_deadlock.relieve(state):
        actions += relief + allocation.fill(state)
    actions += checkpoint_retention.discard(studies) + preemption.preempt(state)
    return actions + pbt.call(studies) + script.inform(studies)


def _concerned(state: State, event: events.Event) -> list[Study]:
    """The studies that the event may have changed."""
    if isinstance(event, events.Journaled | events.Lost | events.InputsChanged):
        id = event.attempt.study
    elif isinstance(event, events.Seen):
        return list({x.id: x for x, _, _ in state.leases(event.machine.node)}.values())
    elif isinstance(event, events.DrainAsked | events.ClockSet):
        return []
    elif isinstance(event, events.Submitted):
        id = event.id
    else:
        id = event.study if isinstance(event.study, int) else event.study.id
    return [state.studies[id]] if id in state.studies else []


def _apply(state: State, event: events.Event, now: float) -> list[Action]:
    match event:
        case events.Seen():
            state.see(event.machine)
            foreign_usage.take_in(state, event)
            actions = retry.on_lost_cards(state, event.machine) + profiler.take_in(state, event)
            return actions + note_unfitness(state, event.machine) + changed_inputs.on_look(state)
        case events.Journaled():
            return attempts.apply_entry(state, event, now)
        case events.InputsChanged():
            return attempts.apply_refusal(state, event, now)
        case events.Lost():
            return attempts.apply_loss(state, event, now)
        case events.Noted():
            study = state.studies.get(event.study)
            return add_note(study, event.note) if study else []
        case events.Suggested() | events.SamplerFailed():
            return _take_suggestion(state, state.studies[event.study], event)
        case events.Submitted():
            return commands.submit(state, event, now)
        case events.CancelAsked():
            return commands.cancel(state, event)
        case events.RetryAsked():
            return commands.retry(state, event, now)
        case events.ExtendAsked():
            return commands.extend(state, event, now)
        case events.PauseAsked():
            return commands.pause(event)
        case events.ResumeAsked():
            return commands.resume(event)
        case events.PriorityAsked():
            return commands.prioritize(event)
        case events.Decided():
            study = state.studies.get(event.study)
            return pbt.apply(study, event) if study else []
        case events.Allotted():
            study = state.studies.get(event.study)
            return checkpoint_retention.take_allotment(study, event) if study else []
        case events.Discarded():
            study = state.studies[event.study]
            study.progress.doomed = [x for x in study.progress.doomed if x not in event.paths]
            study.discarding -= set(event.paths)
            return [SaveStudy(study)]
        case events.FilesPlaced():
            return shared_files.take_placement(state.studies[event.study])
        case events.ClockSet():
            return clock_changes.follow(state, event.step)
        case events.DrainAsked():
            state.drains += 1 if event.begins else -1
            return []


def _take_suggestion(
    state: State, study: Study, event: events.Suggested | events.SamplerFailed
) -> list[Action]:
    state.release(study, None)
    held, study.sampling = study.sampling, None
    assert held is not None
    progress = study.progress
    if not results.wants_new_trial(study):
        return []
    if isinstance(event, events.SamplerFailed):
        progress.halt = Halt("failed", f"the {study.spec.method} sampler failed: {event.error}")
        return [SaveStudy(study)]
    number = (
        JOB if progress.intercepts and not progress.made and not progress.driver else progress.made
    )
    trial = Trial(study.id, number, event.params, event.trial_memo)
    if study.spec.pbt:
        trial.member = number - (progress.driver.first if progress.driver else 0)
    progress.made += 1
    progress.memo = event.study_memo
    progress.counts["waiting"] = progress.counts.get("waiting", 0) + 1
    study.admit(trial)
    return [
        SaveStudy(study),
        SaveTrial(trial),
        *allocation.use_held_room(state, study, trial, held),
    ]


def _retire(state: State, now: float) -> list[Action]:
    actions: list[Action] = []
    for study in list(state.loose.values()):
        end = results.ending(study, now)
        if end and study.progress.has_files_to_place:
            actions += shared_files.place(study)
        elif end:
            study.progress.end = end
            if study.has_budget:
                study.progress.halt = Halt(end.state, end.reason)
            study.blocked = None
            del state.studies[study.id], state.loose[study.id]
            actions += [SaveStudy(study), Retire(study.id)]
            if study.spec.on_end:
                actions += [OweNotice(study.id, True), Notify(study.id)]
    return actions
