"""Learns what trials need while they run, and shrinks their leases to it."""

from collections import defaultdict
from typing import Literal

from msgspec.structs import replace

from hpd.model.actions import Action, SaveStudy, SaveTrial, Vouch
from hpd.model.events import Seen
from hpd.model.records import Observation, Share, Trial, Use
from hpd.profiling.resource_request import LEAST_USEFUL, MIB, padded
from hpd.protocol.attempts import Note, Usage
from hpd.protocol.machine import Card, Machine
from hpd.protocol.spec import Constant
from hpd.scheduler.accounting import held_by_others, unexplained, use_by_attempt
from hpd.scheduler.notes import add_note
from hpd.scheduler.state import State, Study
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


def take_usage(study: Study, trial: Trial, usage: Usage, now: float) -> list[Action]:
    use = trial.attempts[-1].use
    use.ram = max(use.ram or 0, usage.ram or 0) or None
    if usage.torch and trial.attempts[-1].lease.cards:
        use.by_torch = True
        _raise_peak(use, usage.torch + CONTEXT, now)
    return [] if use.measured is None or study.is_driver(trial) else _learn(study, trial)


def take_in(state: State, seen: Seen) -> list[Action]:
    machine, now = seen.machine, seen.asked_at
    running = [(s, t) for s, t, _ in state.leases(machine.node) if t]
    tenants: dict[str, list[tuple[Study, Trial, Share]]] = defaultdict(list)
    for study, trial in running:
        for share in trial.attempts[-1].lease.cards:
            tenants[share.uuid].append((study, trial, share))
    clearing = {gone.share.uuid for gone in state.clearing if gone.node == machine.node}
    actions: list[Action] = []
    for card in machine.gpus.cards:
        here = [x for x in tenants[card.uuid] if _has_begun(x[1], now)]
        if not card.fault:
            by_total = len(tenants[card.uuid]) == 1 and card.uuid not in clearing
            _read_memory(card, here, by_total and machine.node not in state.sighted, now)
            _read_load(card, [trial.attempts[-1].use for _, trial, _ in here])
            _read_neighbours(card, [trial for _, trial, _ in here])
            actions += _flag_strays(state, machine, card)
        for study, trial, _ in here:
            actions += _vouch(study, trial, card, now)
    single = {card.uuid for card in machine.gpus.cards if card.single_process}
    for study, trial in running:
        attempt = trial.attempts[-1]
        if study.is_driver(trial):
            continue
        if attempt.use.measured is None and not machine.gpus.fault and _has_shown_need(trial, now):
            attempt.use.measured = attempt.use.gpu or 0
            _shrink(study, trial, single)
            state.hold(study, trial)
            actions += [SaveTrial(trial), SaveStudy(study)]
        if attempt.use.measured is not None:
            actions += _learn(study, trial)
    return actions


def conclude(study: Study, trial: Trial, completed: bool, watched_since: float) -> None:
    attempt, footprint = trial.attempts[-1], study.progress.footprint
    use = attempt.use
    was_watched = max(attempt.started or 0, (attempt.ended or 0) - _LONG_ENOUGH) >= watched_since
    if not (was_watched or use.by_torch or use.measured):
        use.gpu = None  # it ended while no daemon was looking, so its peak may have been missed
    if completed and use.measured and use.gpu:
        footprint.growth = min(max(footprint.growth, use.gpu / use.measured), 2)
    if completed:
        _learn(study, trial, final=True)
    elif use.ran_out and trial.number in footprint.gpu:  # it needs more than it showed
        del footprint.gpu[trial.number]
        study.estimators.pop("gpu", None)


def _has_begun(trial: Trial, now: float) -> bool:
    started = trial.attempts[-1].started
    return started is not None and started <= now


def _read_memory(
    card: Card, here: list[tuple[Study, Trial, Share]], by_total: bool, now: float
) -> None:
    uses = use_by_attempt(card)
    for _, trial, share in here:
        use = trial.attempts[-1].use
        if trial.attempt_id in uses:
            _raise_peak(use, uses[trial.attempt_id], now)
        elif by_total and not card.unified:
            _raise_peak(use, max(unexplained(card) - share.unexplained, 0), now)
        elif not card.processes:
            _raise_peak(use, 0, now)


def _raise_peak(use: Use, memory: int, now: float) -> None:
    if memory > (use.gpu or 0) * 1.01:
        use.grew_at = now
    use.gpu = max(use.gpu or 0, memory)


def _read_load(card: Card, uses: list[Use]) -> None:
    """Divides the card's utilisation among its attempts: the least known take most of a surprise.

    Processes on a card take turns, so below saturation their shares add up. At saturation all that
    is known is that together they want no less.
    """
    load = card.utilization
    uses = [use for use in uses if use.gpu != 0]
    if load is None or not (load or any(use.samples for use in uses)):
        return  # nothing has begun to train
    surprise = load - sum(use.busy for use in uses)
    if load >= _SATURATED and surprise < 0:
        return
    doubts = [max(1 / (use.samples + 1), 0.05) for use in uses]
    for use, doubt in zip(uses, doubts, strict=True):
        use.busy = min(max(use.busy + surprise * doubt * doubt / sum(doubts), 0), 100)
        use.samples += 1


def _read_neighbours(card: Card, trials: list[Trial]) -> None:
    """Whoever made a trial run out may have gone by the time that it has ended."""
    for trial in trials:
        use = trial.attempts[-1].use
        use.beside = max(use.beside, held_by_others(card, trial.attempt_id))


def _flag_strays(state: State, machine: Machine, card: Card) -> list[Action]:
    actions: list[Action] = []
    for process in card.processes:
        found = state.running_trial(process.attempt) if process.attempt else None
        if found is None or found[1] is found[0].waiting_driver:
            continue
        study, trial = found
        attempt = trial.attempts[-1]
        if card.index not in [*attempt.strayed, *(share.index for share in attempt.lease.cards)]:
            attempt.strayed.append(card.index)
            text = (
                f"Trial {trial.shown_number} uses GPU {card.index}, which it was not leased. "
                "Its memory is counted there, and later trials wait for the cards that it took. "
                "To use all cards, remove what sets CUDA_VISIBLE_DEVICES, and submit again."
            )
            taken = [x.index for x in machine.gpus.cards if _is_on(x, trial)]
            if len(taken) == len(attempt.lease.cards):
                study.progress.footprint.cards = taken
            actions += [SaveTrial(trial), SaveStudy(study), *add_note(study, Note("stray", text))]
    return actions


def _is_on(card: Card, trial: Trial) -> bool:
    return any(process.attempt == trial.attempt_id for process in card.processes)


def _vouch(study: Study, trial: Trial, card: Card, now: float) -> list[Action]:
    attempt, patience = trial.attempts[-1], study.spec.stall_timeout
    if patience is None or abs(now - attempt.use.vouched_at) < patience / 8:
        return []
    own = [p.busy for p in card.processes if p.attempt == trial.attempt_id]
    someone_known = any(p.busy for p in card.processes if p.alive)
    # Where the driver can't say whose work it is, the attempt has the benefit of the doubt.
    if not (card.fault or any(own) or (card.utilization and not someone_known)):
        return []
    attempt.use.vouched_at = now
    return [Vouch(trial.attempt_id, attempt.lease.node)]


def _has_shown_need(trial: Trial, now: float) -> bool:
    attempt = trial.attempts[-1]
    use = attempt.use
    if attempt.started is None or (attempt.lease.cards and not use.gpu):
        return False
    if use.exercised_at is not None:
        return now - max(use.exercised_at, use.grew_at) >= _SETTLING
    has_more_than_a_context = not attempt.lease.cards or (use.gpu or 0) > 2 * CONTEXT
    stood = now - max(attempt.started, use.grew_at)
    return not use.trainer and has_more_than_a_context and stood >= PLATEAU


def _shrink(study: Study, trial: Trial, single_process: set[str]) -> None:
    attempt, ask, setbacks = trial.attempts[-1], study.spec.resources, trial.setbacks
    lease, use = attempt.lease, attempt.use
    # A retry keeps its room unless what it has now shown explains why it ran out before.
    is_explained = padded(use.gpu or 0) > setbacks.ran_out_with and setbacks.ooms < 2
    if ask.gpu_memory == "auto" and is_explained and not use.ran_out:
        memory = max(
            padded(_expected_peak(study, use), len(study.progress.footprint.gpu)), LEAST_USEFUL
        )
        shares = (
            replace(share, memory=memory, whole=False)
            if memory < share.memory and share.uuid not in single_process
            else share
            for share in lease.cards
        )
        lease = replace(lease, cards=tuple(shares))
    if ask.memory == "auto" and not setbacks.ram_floor and use.ram:
        lease = replace(lease, memory=min(lease.memory, padded(use.ram)))
    attempt.lease = lease


def _expected_peak(study: Study, use: Use) -> int:
    # With no evaluation seen, one may be yet to come.
    growth = max(study.progress.footprint.growth, 1.25 if use.exercised_at is None else 1)
    return max(use.gpu or 0, round((use.measured or 0) * growth))


def _learn(study: Study, trial: Trial, final: bool = False) -> list[Action]:
    use, footprint = trial.attempts[-1].use, study.progress.footprint
    if use.samples:
        footprint.busy = use.busy
    changed = use.ram is not None and _observe(study, trial, "ram", use.ram)
    # A trial that was never seen on its card says something only if no other was.
    if use.gpu or (use.gpu == 0 and not footprint.gpu):
        changed |= _observe(study, trial, "gpu", use.gpu if final else _expected_peak(study, use))
    return [SaveStudy(study)] if changed else []


def _observe(study: Study, trial: Trial, kind: Literal["gpu", "ram"], peak: int) -> bool:
    known: dict[int, Observation] = getattr(study.progress.footprint, kind)
    old, new = known.get(trial.number), max(peak, _LEAST_PEAK)
    if old and abs(new - old.peak) <= old.peak * 0.02:
        return False
    if kind == "gpu" and new > _LEAST_PEAK:
        for number in [number for number, x in known.items() if x.peak == _LEAST_PEAK]:
            del known[number]
    fixed = {x.name for x in study.spec.parameters if isinstance(x.domain, Constant)}
    params = {name: value for name, value in trial.params.items() if name not in fixed}
    params = {} if study.progress.driver else params  # they are not known before a trial starts
    known[trial.number] = Observation(params, new)
    if len(known) > _MOST_OBSERVATIONS:
        highest = max(known, key=lambda number: known[number].peak)
        del known[next(number for number in known if number != highest)]
    study.estimators.pop(kind, None)
    return True
