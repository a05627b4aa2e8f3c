"""Learns what trials need while they run, and shrinks their leases to it."""

from collections import defaultdict
from typing import Literal

from msgspec.structs import replace

from hpd.model.actions import Send
from hpd.model.attempt import ObservedUsage
from hpd.model.events import Seen
from hpd.model.footprint import Observation
from hpd.model.lease import Lease, Share
from hpd.model.need import MIB, MIN_GPU_MEMORY
from hpd.model.node_account import unexplained
from hpd.model.study import Study
from hpd.model.trial import Trial
from hpd.profiling.resource_request import padded
from hpd.protocol.hardware import Card, Machine
from hpd.protocol.spec import Constant
from hpd.protocol.wire_structs import Busy, Usage
from hpd.scheduler import transitions
from hpd.scheduler.node_accounting import held_by_others, memory_by_attempt
from hpd.scheduler.state import State
from hpd.trial.constants import CONTEXT

#: Seconds for which a peak must stand after an evaluation. One that comes before any training, as
#: a baseline, is followed at once by growth.
_SETTLING = 1.0
#: A script that reports nothing is taken to have shown its need once its peak has stood this long.
PLATEAU = 120.0
_LONG_ENOUGH = 2.0  # seconds of watching the end of an attempt that was adopted
_SATURATED = 95
_MOST_OBSERVATIONS = 40
_LEAST_PEAK = 256 * MIB


def take_usage(study: Study, trial: Trial, entry: Usage, now: float) -> None:
    usage = trial.attempt.usage
    usage.ram = max(usage.ram or 0, entry.ram or 0) or None
    if entry.torch and trial.attempt.lease.cards:
        usage.is_from_torch = True
        _raise_peak(usage, entry.torch + CONTEXT, now)
    if usage.measured is not None and not study.is_controller(trial):
        _learn(study, trial)


def take_reading(state: State, seen: Seen) -> None:
    machine, now = seen.machine, seen.asked_at
    running = state.running(machine.node)
    tenants: dict[str, list[tuple[Study, Trial, Share]]] = defaultdict(list)
    for study, trial in running:
        for share in trial.attempt.lease.cards:
            tenants[share.uuid].append((study, trial, share))
    freeing = {ended.share.uuid for ended in state.unfreed if ended.node == machine.node}
    is_traceable = machine.node in state.traceable_nodes
    for card in machine.gpus.cards:
        here = [x for x in tenants[card.uuid] if _has_begun(x[1], now)]
        if not card.fault:
            has_one_user = len(tenants[card.uuid]) == 1 and card.uuid not in freeing
            for _, trial, share in here:
                _read_memory(card, trial, share, has_one_user and not is_traceable, now)
            _read_load(card, [trial.attempt.usage for _, trial, _ in here])
            _flag_strays(state, machine, card)
        for study, trial, _ in here:
            _tell_shim_if_busy(study, trial, card, now)
    single_process = {card.uuid for card in machine.gpus.cards if card.single_process}
    for study, trial in running:
        usage = trial.attempt.usage
        if study.is_controller(trial):
            continue
        if usage.measured is None and not machine.gpus.fault and _has_shown_need(trial, now):
            usage.measured = usage.gpu or 0
            transitions.set_lease(state, study, trial, _shrunk_lease(study, trial, single_process))
        if usage.measured is not None:
            _learn(study, trial)


def conclude(study: Study, trial: Trial, completed: bool, watched_since: float) -> None:
    attempt, footprint = trial.attempt, study.record.footprint
    usage = attempt.usage
    was_watched = max(attempt.started or 0, (attempt.ended or 0) - _LONG_ENOUGH) >= watched_since
    if not (was_watched or usage.is_from_torch or usage.measured):
        usage.gpu = None  # it ended while no daemon was looking, so its peak may have been missed
    if completed and usage.measured and usage.gpu:
        footprint.growth = min(max(footprint.growth, usage.gpu / usage.measured), 2)
    if completed:
        _learn(study, trial, final=True)
    elif usage.ran_out and trial.number in footprint.gpu:  # it needs more than it showed
        del footprint.gpu[trial.number]
        footprint.models.pop("gpu", None)


def _read_memory(card: Card, trial: Trial, share: Share, by_total: bool, now: float) -> None:
    usage, own = trial.attempt.usage, memory_by_attempt(card).get(trial.attempt_id)
    if own is not None:
        _raise_peak(usage, own, now)
    elif by_total and not card.unified:
        _raise_peak(usage, max(unexplained(card) - share.unexplained, 0), now)
    elif not card.processes:
        _raise_peak(usage, 0, now)
    # Whoever makes a trial run out may have gone by the time that it has ended.
    usage.foreign_peak = max(usage.foreign_peak, held_by_others(card, trial.attempt_id))


def _has_begun(trial: Trial, now: float) -> bool:
    started = trial.attempt.started
    return started is not None and started <= now


def _raise_peak(usage: ObservedUsage, memory: int, now: float) -> None:
    if memory > (usage.gpu or 0) * 1.01:
        usage.grew_at = now
    usage.gpu = max(usage.gpu or 0, memory)


def _read_load(card: Card, usages: list[ObservedUsage]) -> None:
    """Divides the card's utilisation among its attempts: the least known take most of a surprise.

    Processes on a card take turns, so below saturation their shares add up. At saturation all that
    is known is that together they want no less.
    """
    load = card.utilization
    usages = [usage for usage in usages if usage.gpu != 0]
    if load is None or not (load or any(usage.load_samples for usage in usages)):
        return  # nothing has begun to train
    surprise = load - sum(usage.load for usage in usages)
    if load >= _SATURATED and surprise < 0:
        return
    doubts = [max(1 / (usage.load_samples + 1), 0.05) for usage in usages]
    for usage, doubt in zip(usages, doubts, strict=True):
        usage.load = min(max(usage.load + surprise * doubt * doubt / sum(doubts), 0), 100)
        usage.load_samples += 1


def _flag_strays(state: State, machine: Machine, card: Card) -> None:
    for process in card.processes:
        found = state.running_trial(process.attempt) if process.attempt else None
        if found is None or found[1] is found[0].idle_controller:
            continue
        study, trial = found
        attempt = trial.attempt
        if card.index not in [*attempt.strayed_to, *(share.index for share in attempt.lease.cards)]:
            attempt.strayed_to.append(card.index)
            text = (
                f"Trial {trial.shown_number} uses GPU {card.index}, which it was not leased. "
                "Its memory is counted there, and later trials wait for the cards that it took. "
                "To use all cards, remove what sets CUDA_VISIBLE_DEVICES, and submit again."
            )
            users = {x.index: [p.attempt for p in x.processes] for x in machine.gpus.cards}
            taken = [index for index in users if trial.attempt_id in users[index]]
            if len(taken) == len(attempt.lease.cards):
                study.record.footprint.cards = taken
            transitions.save(study, trial)
            transitions.add_note(study, "stray", text)


def _tell_shim_if_busy(study: Study, trial: Trial, card: Card, now: float) -> None:
    attempt, patience = trial.attempt, study.spec.stall_timeout
    if patience is None or abs(now - attempt.usage.seen_busy_at) < patience / 8:
        return
    own = [p.busy for p in card.processes if p.attempt == trial.attempt_id]
    someone_known = any(p.busy for p in card.processes if p.alive)
    # Where the driver can't say whose work it is, the attempt has the benefit of the doubt.
    may_be_its_work = card.fault or (card.utilization and not someone_known)
    if any(own) or may_be_its_work:
        attempt.usage.seen_busy_at = now
        transitions.emit(study, Send(trial.attempt_id, attempt.lease.node, Busy()))


def _has_shown_need(trial: Trial, now: float) -> bool:
    attempt = trial.attempt
    usage = attempt.usage
    if attempt.started is None or (attempt.lease.cards and not usage.gpu):
        return False
    if usage.evaluated_at is not None:
        return now - max(usage.evaluated_at, usage.grew_at) >= _SETTLING
    has_more_than_a_context = not attempt.lease.cards or (usage.gpu or 0) > 2 * CONTEXT
    stood = now - max(attempt.started, usage.grew_at)
    return not usage.has_trainer and has_more_than_a_context and stood >= PLATEAU


def _shrunk_lease(study: Study, trial: Trial, single_process: set[str]) -> Lease:
    attempt, ask, retries = trial.attempt, study.spec.resources, trial.retries
    lease, usage = attempt.lease, attempt.usage
    # A retry keeps its room unless what it has now shown explains why it ran out before.
    is_explained = padded(usage.gpu or 0) > retries.ran_out_with and retries.ooms < 2
    if ask.gpu_memory == "auto" and is_explained and not usage.ran_out:
        evidence = len(study.record.footprint.gpu)
        memory = max(padded(_expected_peak(study, usage), evidence), MIN_GPU_MEMORY)
        shares = (
            replace(share, memory=memory, whole=False)
            if memory < share.memory and share.uuid not in single_process
            else share
            for share in lease.cards
        )
        lease = replace(lease, cards=tuple(shares))
    if ask.memory == "auto" and not retries.ram_floor and usage.ram:
        lease = replace(lease, memory=min(lease.memory, padded(usage.ram)))
    return lease


def _expected_peak(study: Study, usage: ObservedUsage) -> int:
    # With no evaluation seen, one may be yet to come.
    growth = max(study.record.footprint.growth, 1.25 if usage.evaluated_at is None else 1)
    return max(usage.gpu or 0, round((usage.measured or 0) * growth))


def _learn(study: Study, trial: Trial, final: bool = False) -> None:
    usage, footprint = trial.attempt.usage, study.record.footprint
    if usage.load_samples:
        footprint.load = usage.load
    if usage.ram is not None:
        _observe(study, trial, "ram", usage.ram)
    # A trial that was never seen on its card says something only if no other was.
    if usage.gpu or (usage.gpu == 0 and not footprint.gpu):
        _observe(study, trial, "gpu", usage.gpu if final else _expected_peak(study, usage))


def _observe(study: Study, trial: Trial, kind: Literal["gpu", "ram"], peak: int) -> None:
    known: dict[int, Observation] = getattr(study.record.footprint, kind)
    old, new = known.get(trial.number), max(peak, _LEAST_PEAK)
    if old and abs(new - old.peak) <= old.peak * 0.02:
        return
    if kind == "gpu" and new > _LEAST_PEAK:
        for number in [number for number, x in known.items() if x.peak == _LEAST_PEAK]:
            del known[number]
    fixed = {x.name for x in study.spec.parameters if isinstance(x.domain, Constant)}
    params = {name: value for name, value in trial.params.items() if name not in fixed}
    known[trial.number] = Observation(params if study.source.chooses_params else {}, new)
    if len(known) > _MOST_OBSERVATIONS:
        oldest, next_oldest, *_ = known
        peaks = [x.peak for x in known.values()]
        del known[next_oldest if peaks[0] == max(peaks) else oldest]  # the highest stays
    study.record.footprint.models.pop(kind, None)
    transitions.save(study)
