"""The one function that changes the scheduler's state."""

from hpd.model import events
from hpd.model.actions import Action, AskToPause, Stop
from hpd.model.study import Study
from hpd.model.study_record import Halt
from hpd.profiling import profiler
from hpd.protocol.hardware import LOCAL
from hpd.protocol.wire_structs import Exit, OfDriver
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
    search_controller_leases,
    shared_files,
    transitions,
)
from hpd.scheduler.state import State


def step(state: State, event: events.Event, now: float) -> list[Action]:
    """Raises Refusal, with the state untouched, for a request that cannot be met."""
    study = _study_of(state, event)
    if study:
        _apply_to_study(state, study, event, now)
        transitions.save(study)
    else:
        _apply_to_pool(state, event)
    changed = [x for x in state.outbox.studies.values() if x.id in state.studies]
    if isinstance(event, events.Seen):
        changed += (x for x, _, _ in state.leases(event.machine.node))
    for each in changed:
        transitions.unqueue(state, each)
        if each.sampling:  # the room held for it is charged with the study's latest load
            transitions.forget_account(state, each.sampling.node)
    if _may_free_room(event):
        _schedule(state, now)
    elif study:
        checkpoint_retention.discard(study)
    return transitions.flush(state)


def _may_free_room(event: events.Event) -> bool:
    """Reports and their like are by far the commonest events, and can wait for the next `Seen`."""
    if isinstance(event, events.Journaled):
        return isinstance(event.entry, Exit | OfDriver)
    is_loading = isinstance(event, events.Allotted) and event.is_loading
    return not (is_loading or isinstance(event, events.NodeExpected | events.NodeAttached))


def _schedule(state: State, now: float) -> None:
    _end_finished_studies(state, now)
    studies = list(state.unqueued.values())  # nothing is new to the others
    allocation.fill(state)
    if search_controller_leases.resolve_deadlock(state):
        allocation.fill(state)
    preemption.preempt(state)
    for study in studies:
        checkpoint_retention.discard(study)
        study.source.send_news(study)
    if advanced := [study for study in studies if study.policy.advance(study)]:
        for study in advanced:
            transitions.unqueue(state, study)
        _schedule(state, now)


def _end_finished_studies(state: State, now: float) -> None:
    for study in list(state.unqueued.values()):
        end = results.ending(study, now)
        if end and study.record.has_files_to_place:
            shared_files.place(study)
        elif end:
            if study.has_trials_left:
                study.record.halt = Halt(end.state, end.reason)
            transitions.end_study(state, study, end)


def _study_of(state: State, event: events.Event) -> Study | None:
    if isinstance(event, events.AboutAttempt):
        return state.studies.get(event.attempt.study)
    if isinstance(event, events.AboutStudy):
        return state.studies.get(event.study)
    if isinstance(event, events.Command):
        event.study.outbox = state.outbox
        return event.study
    return None


def _apply_to_study(state: State, study: Study, event: events.Event, now: float) -> None:
    match event:
        case events.Journaled() | events.InputsChanged() | events.Lost():
            attempts.apply(state, event, now)
        case events.Noted(note=note):
            transitions.take_note(study, note)
        case events.Suggested() | events.SamplerFailed():
            allocation.take_suggestion(state, study, event)
        case events.Discarded(paths=paths):
            checkpoint_retention.take_discarded(study, paths)
        case events.FilesPlaced():
            study.is_placing_files = study.record.has_files_to_place = False
        case events.Submitted():
            commands.submit(state, study, now)
        case events.CancelAsked(trial=trial):
            commands.cancel(study, trial)
        case events.RetryAsked():
            commands.retry(state, event, now)
        case events.ExtendAsked(trials=trials):
            commands.extend(state, study, trials, now)
        case events.PauseAsked():
            commands.pause(study)
        case events.ResumeAsked(max_size=max_size):
            commands.resume(study, max_size)
        case events.PriorityAsked(priority=priority):
            commands.prioritize(study, priority)
        case events.OnEndRan(fault=fault):
            study.record.notes.pop("on_end", None)  # which was about an earlier run
            study.record.notes |= {"on_end": fault} if fault else {}


def _apply_to_pool(state: State, event: events.Event) -> None:
    match event:
        case events.Seen(machine=machine):
            transitions.set_machine(state, machine)
            foreign_usage.take_reading(state, event)
            retry.on_lost_cards(state, machine)
            profiler.take_reading(state, event)
            changed_inputs.resume_if_undone(state)
            for id in machine.unfit.keys() & state.studies.keys() if machine.node != LOCAL else ():
                text = f"Node {machine.node} was passed over, as it {machine.unfit[id]}."
                transitions.add_note(state.studies[id], f"unfit {machine.node}", text)
        case events.NodeExpected(machine=machine):
            transitions.set_machine(state, machine)
        case events.NodeAttached(node=node):
            for study, trial in state.running(node):
                if not trial.runs_on:
                    transitions.emit(study, Stop(trial.attempt_id, node))
                is_asked = trial.attempt.pause_reason is not None
                transitions.emit(study, AskToPause(trial.attempt_id, node, is_asked))
                if study.is_controller(trial):
                    study.source.send_news(study, again=True)
        case events.Allotted():
            checkpoint_retention.take_allotments(state, event)
        case events.ClockSet(step=seconds):
            clock_changes.shift_dates(state, seconds)
        case events.DrainAsked(begins=begins):
            state.drains += 1 if begins else -1
            for node in state.machines:
                transitions.forget_account(state, node)
