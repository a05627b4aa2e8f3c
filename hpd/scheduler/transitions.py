"""The only code that changes a trial's phase, marks a record for saving, or drops a cache."""

from bisect import bisect_left
from collections.abc import Iterable

from msgspec.structs import asdict

from hpd.model import actions
from hpd.model.attempt import Attempt, Outcome
from hpd.model.lease import Lease, Share
from hpd.model.node_account import NodeCapacity
from hpd.model.phase import Live, Phase, Pruned, Running, StopReason
from hpd.model.reasons import Closed
from hpd.model.study import Policy, Study
from hpd.model.study_record import End
from hpd.model.trial import Trial
from hpd.protocol.hardware import Machine
from hpd.protocol.spec import StudySpec
from hpd.protocol.wire_structs import Note, Verdict
from hpd.scheduler.state import State, UnfreedShare

_MOST_NOTES = 50

# Records.


def save(study: Study, trial: Trial | None = None) -> None:
    """`step` does this for whatever its event names, and so does each transition below."""
    study.outbox.studies[study.id] = study
    if trial:
        study.outbox.trials[study.id, trial.number] = trial


def emit(study: Study, action: actions.Action) -> None:
    study.outbox.actions.append(action)


def flush(state: State) -> list[actions.Action]:
    """All that the step has decided. It leaves the outbox empty."""
    outbox = state.outbox
    saves = [actions.SaveStudy(x.id, x.record, x.source, x.policy) for x in outbox.studies.values()]
    decided = [*saves, *map(actions.SaveTrial, outbox.trials.values()), *outbox.actions]
    outbox.studies, outbox.trials, outbox.actions = {}, {}, []
    return decided


def add_note(study: Study, topic: str, text: str) -> None:
    """Its owner hears only the first note on each topic."""
    notes = study.record.notes
    if topic not in notes and len(notes) < _MOST_NOTES:
        notes[topic] = text
        save(study)


def take_note(study: Study, note: Note | None) -> None:
    if note:
        add_note(study, note.topic, note.text)


def set_spec(study: Study, spec: StudySpec) -> None:
    study.spec = spec
    emit(study, actions.SaveSpec(study.id, spec))


def set_policy(study: Study, policy: Policy) -> None:
    clear_tables(study)
    study.policy = policy
    save(study)
    for trial in study.waiting.values():  # which are being retried, and are new to this policy
        policy.on_created(study, trial)
        save(study, trial)


def save_table(study: Study, name: str) -> None:
    emit(study, actions.SavePolicyTable(study.id, name, study.policy.tables.get(name)))


def clear_tables(study: Study) -> None:
    for name in list(study.policy.tables):
        del study.policy.tables[name]
        save_table(study, name)


def save_outputs(study: Study, trial: int) -> None:
    emit(study, actions.SaveOutputs(study.id, trial, study.outputs.by_trial.get(trial)))
    save(study)


# Studies.


def open_study(state: State, study: Study, now: float) -> None:
    """For one that is new, or has more to do."""
    study.record.end, study.record.opened = None, now
    if study.id not in state.studies:
        take_turn(state, study)
    state.studies[study.id] = study


def end_study(state: State, study: Study, end: End) -> None:
    study.record.end, study.position.blocked = end, None
    del state.studies[study.id], state.unqueued[study.id]
    save(study)
    emit(study, actions.Retire(study.id))
    if study.spec.on_end:
        emit(study, actions.SetOnEndOwed(study.id, True))
        emit(study, actions.RunOnEnd(study.id))


def suspended(studies: list[Study], machines: Iterable[Machine], why: str) -> State:
    """A state that is only to be shown, in which every study waits for this reason."""
    state = State(studies)
    for machine in machines:
        set_machine(state, machine)
    for study in studies:
        study.position.blocked = Closed(why)
    return state


def take_turn(state: State, study: Study) -> None:
    state.turns += 1
    study.position.last_turn, study.position.passes = state.turns, 0


def unqueue(state: State, study: Study) -> None:
    """Has the next round look at it afresh. Until then it keeps the reasons of its queue."""
    position = study.position
    if (queue := position.queue) and position.order:
        position.blocked, position.reasons = queue.blocked, dict(study.reasons)
        del queue.turns[bisect_left(queue.turns, position.order)]
        if not queue.turns:
            del state.queues[queue.demand]
    position.queue = None
    state.unqueued[study.id] = study


# Trials.


def add_trial(study: Study, trial: Trial) -> None:
    record = study.record
    record.created += 1
    record.counts[trial.state] = record.counts.get(trial.state, 0) + 1
    study.admit(trial)
    save(study, trial)


def move(study: Study, trial: Trial, phase: Phase) -> None:
    """To another state."""
    counts = {} if study.is_controller(trial) else study.record.counts
    if not (isinstance(trial.phase, Live) and isinstance(phase, Live)):
        emit(study, actions.TellSampler(trial))
    for trials in (study.waiting, study.running, study.paused):
        trials.pop(trial.number, None)
    counts[trial.state] = counts.get(trial.state, 0) - 1
    trial.phase = phase
    counts[trial.state] = counts.get(trial.state, 0) + 1
    study.admit(trial)
    study.source.on_moved(study, trial)
    save(study, trial)


def stop(study: Study, trial: Trial, why: StopReason) -> None:
    trial.phase = Running(why)
    save(study, trial)
    emit(study, actions.Stop(trial.attempt_id, trial.attempt.lease.node))


def prune(study: Study, trial: Trial, result: Pruned) -> None:
    trial.phase, trial.attempt.pruned = Running("prune"), result
    save(study, trial)
    emit(study, actions.Send(trial.attempt_id, trial.attempt.lease.node, Verdict(is_pruned=True)))


def start_attempt(study: Study, trial: Trial, attempt: Attempt) -> None:
    if trial.attempts:
        emit(study, actions.SaveAttempt(trial.attempt_id, trial.attempt))
    trial.attempts.append(attempt)
    trial.metrics, trial.step = {}, None
    move(study, trial, Running())


def end_attempt(
    state: State, study: Study, trial: Trial, outcome: Outcome, phase: Phase, now: float
) -> None:
    trial.attempt.outcome, lease = outcome, trial.attempt.lease
    del state.holders[lease.node][study.id, trial.number]
    _forget_holdings(state, study, lease.node)
    if study.controller and trial is study.idle_controller:
        lease = study.controller.lease  # it has kept memory on those cards
    for share in lease.cards:
        await_freeing(state, study, trial, share, now)
    move(study, trial, phase)
    emit(study, actions.Release(trial.attempt_id, lease))


# Leases and machines.


def set_lease(state: State, study: Study, trial: Trial, lease: Lease) -> None:
    trial.attempt.lease = lease
    state.holders[lease.node][study.id, trial.number] = study, trial
    _forget_holdings(state, study, lease.node)
    save(study, trial)


def hold_for_sampler(state: State, study: Study, lease: Lease) -> None:
    study.sampling = lease
    state.holders[lease.node][study.id, None] = study, None
    _forget_holdings(state, study, lease.node)


def release_sampler_room(state: State, study: Study) -> Lease:
    lease, study.sampling = study.sampling, None
    assert lease is not None
    del state.holders[lease.node][study.id, None]
    _forget_holdings(state, study, lease.node)
    return lease


def await_freeing(state: State, study: Study, trial: Trial, share: Share, now: float) -> None:
    node = trial.attempt.lease.node
    state.unfreed.append(UnfreedShare(node, trial.attempt_id, study.label(trial), share, now))


def forget_account(state: State, node: str) -> None:
    state.accounts.pop(node, None)


def _forget_holdings(state: State, study: Study, node: str) -> None:
    forget_account(state, node)
    study.position.pool_share = None


def set_machine(state: State, machine: Machine) -> None:
    node, before = machine.node, state.machines.get(machine.node)
    sizes = {card.uuid: card.capacity for card in machine.gpus.cards}
    if before is None or before.cpus != machine.cpus or sizes != state.card_sizes.get(node):
        for study, _, _ in state.leases():  # the pool has another size
            study.position.pool_share = None
            unqueue(state, study)
    state.machines[node], state.card_sizes[node] = machine, sizes
    forget_account(state, node)  # even the same figures say more at a later time

    is_open = not (machine.away or machine.disk_fault or machine.gpus.fault)
    working = sorted(x.capacity for x in machine.gpus.cards if is_open and not x.fault)
    capacity = NodeCapacity(**asdict(machine.hardware), working_cards=tuple(working))
    if capacity != state.capacities.get(node):
        state.capacities[node] = capacity
        state.accounts.clear()  # which card is the largest depends on all nodes

    for id in {*machine.unfit, *(before.unfit if before else ())} & state.studies.keys():
        study, why = state.studies[id], machine.unfit.get(id)
        if why != study.unfit_nodes.get(node):
            unqueue(state, study)
            others = {name: x for name, x in study.unfit_nodes.items() if name != node}
            study.unfit_nodes = others | ({node: why} if why else {})
