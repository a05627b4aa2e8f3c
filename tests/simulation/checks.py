"""What a simulated run must satisfy, worked out apart from the placement code."""

from hpd.model.trial import JOB
from hpd.profiling.resource_request import need_of
from hpd.scheduler import results
from hpd.scheduler.run_queue import MOST_SET_ASIDE
from tests.simulation import workloads
from tests.simulation.scripts import ScriptWorld, with_scripts
from tests.simulation.training import TrainingWorld, check_training, with_checkpoints
from tests.simulation.workloads import GIB
from tests.simulation.world import RESERVED, World
from tests.support import invariants


def simulate(seed, most_ticks=3000):
    """Of every four workloads, one has scripts that search, and one has checkpoints."""
    kinds = {2: (ScriptWorld, with_scripts), 3: (TrainingWorld, with_checkpoints)}
    kind, workload = kinds.get(seed % 4, (World, workloads.rough))
    world = kind(workload(seed), after_each_event).run(most_ticks)
    at_the_end(world)
    return world


def after_each_event(world):
    state = world.state
    assert not invariants.violations(state), invariants.violations(state)
    assert {t.attempt_id for _, t, _ in state.leases() if t} == set(world.processes), (
        "a trial is lost"
    )
    # A run that lasts longer than this is stuck, and only repeats itself.
    for study in state.studies.values() if world.ticks < 500 else ():
        assert not (lost := world.store.differences(study)), f"a change is not saved: {lost}"
    if world.scheduled:  # which is when the caches are used
        assert not invariants.stale_caches(state), invariants.stale_caches(state)
        if state.reservation:
            assert state.unfreed or any(state.leases()), "a reservation waits for someone else"
        else:
            for study in state.studies.values():
                assert not _could_start(world, study), f"{study.spec.name} waits needlessly"


def _could_start(world, study):
    """True only where there is plainly room, with a gigabyte to spare."""
    state, machine = world.state, world.state.machines["n"]
    held = len(study.running.keys() - {JOB}) + (study.sampling is not None)
    job, controller = study.running.get(JOB), study.controller
    if study.record.paused or (
        controller and not (controller.stage == "searching" and job.runs_on)
    ):
        return False
    # One that needs the largest card may have to wait for it, but must not hold up the others.
    waiting = sorted(study.waiting.values(), key=lambda trial: trial.retries.needs_largest)
    first = waiting[0] if waiting else None
    wants_new = results.wants_new_trial(study) and not study.sampling
    if first and first.retries.needs_largest and wants_new and len(waiting) < MOST_SET_ASIDE:
        first = None
    wants = first or wants_new
    if not wants or held == study.spec.max_concurrent:
        return False
    need = need_of(study, first)
    leases = [(lease, t.attempt.usage if t else None, s) for s, t, lease in state.leases()]
    ram = sum(max(lease.memory, (use and use.ram) or 0) for lease, use, _ in leases)
    cores = sum(lease.cpus for lease, _, _ in leases)
    if cores + need.cpus > machine.cpus or (cores and need.is_timed):
        return False
    if leases and ram + (need.ram or GIB) + GIB > machine.available:
        return False
    if not leases and need.is_ram_fixed and need.ram > machine.available:
        return False
    largest = sorted(card.total for card in machine.gpus.cards)[-need.gpus]
    fitting = 0
    for card in machine.gpus.cards:
        here = [(x, use, s) for lease, use, s in leases for x in lease.cards if x.uuid == card.uuid]
        is_unsettled = any(gone.share.uuid == card.uuid for gone in state.unfreed)
        if card.fault or is_unsettled or ("n", card.uuid) in state.foreign_activity:
            continue
        if need.mode == "share" and not card.single_process:
            taken = sum(max(x.memory, (use and use.gpu) or 0) for x, use, _ in here)
            ours = sum(p.memory for p in card.processes if p.attempt and p.attempt.trial != JOB)
            load = sum(use.load if use else s.record.footprint.load for _, use, s in here)
            has_room = taken + card.used - ours + need.gpu_memory + GIB <= card.capacity
            fitting += has_room and load < 80 and not any(x.whole for x, _, _ in here)
        elif not here and not card.used:
            fitting += card.total >= largest or (
                need.mode != "largest" and need.gpu_memory <= card.capacity
            )
    return fitting >= need.gpus


def at_the_end(world):
    assert not world.processes
    for id, plan in world.plans.items():
        study = world.store.study(id)
        spec, record = study.spec, study.record
        if isinstance(world, TrainingWorld):
            check_training(world, id, record)
            continue
        if not world.cancelled & {(id, None), (id, JOB)} and record.end.state != "failed":
            assert record.created == plan.spec.run_cap, "a trial is lost"
        gpus = spec.resources.gpus
        most = sorted(world.workload.sizes)[-gpus] * GIB - RESERVED
        most *= 0.8  # A trial does not wait for others to free a small part of its card.
        if world.is_driven(id):
            most -= _check_script(world, id, record)
        for number in range(record.created if study.controller or not world.is_driven(id) else 0):
            trial, truth = world.trial(id, number), plan.truth(number)
            short = [x for x in trial.attempts if x.outcome in ("oom", "host_oom")]
            # Beside someone else's memory it is not the trial's fault, and it gets more tries.
            assert len(short) <= (28 if any(x.usage.foreign_peak for x in short) else 8)
            if trial.state == "completed":
                assert (trial.params, trial.phase.values) == (truth.params, [truth.value])
                is_alone = trial.attempt_id not in world.crowded
                assert world.finished[id, number] or is_alone, "packing changed a result"
            elif trial.state == "cancelled":
                has_no_script = study.controller and record.end.state != "completed"
                is_asked = world.cancelled & {(id, None), (id, number)}
                assert is_asked or has_no_script, "a trial is lost"
            elif "cannot fit in RAM" in trial.phase.reason and world.is_driven(id):
                is_too_much = truth.ram + plan.trials[JOB].ram > world.workload.ram
                assert is_too_much, "a trial that fits has failed"
            elif "cannot fit" in trial.phase.reason or "never alone" in trial.phase.reason:
                assert bool(gpus) * truth.peak > most, "a trial that fits has failed"
            else:
                assert truth.crashes or "interrupted" in trial.phase.reason, trial.phase.reason


def _check_script(world, id, record):
    """Returns what it held on a card."""
    plan, job = world.plans[id], world.trial(id, JOB)
    holds, ask = plan.trials[JOB].peak, plan.spec.resources
    assert len(job.attempts) < 25, "a script is sent back without end"
    if "the script holds" in world.faults.get(id, "") and "RAM" not in world.faults[id]:
        room = sorted(world.workload.sizes)[-ask.gpus] * GIB - RESERVED - holds
        wanted = ask.gpu_memory if isinstance(ask.gpu_memory, int) else GIB
        assert room < wanted or world.workload.single_process, "a script that fits has failed"
    return holds
