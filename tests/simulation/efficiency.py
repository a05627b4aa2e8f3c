"""Total time on an everyday workload, beside that of schedulers that know more or less."""

from unittest import mock

from msgspec.structs import replace

from hpd.model import node_account
from hpd.profiling import profiler, resource_request
from hpd.scheduler import allocation, reservation
from tests.simulation import rivals, workloads
from tests.simulation.world import World


def with_foreknowledge(workload):
    """hpd's own rules, told each trial's exact peak in advance: no measuring, margin or retry."""

    def need_of(study, trial):
        plan = workload.plans[study.id]
        truth = plan.truth(trial.number if trial else study.record.created)
        study.record.footprint.load = plan.busy
        return replace(
            resource_request.need_of(study, None),
            mode="share",
            gpu_memory=truth.peak,
            load=plan.busy,
        )

    with (
        mock.patch.object(allocation, "need_of", need_of),
        mock.patch.object(profiler, "take_reading"),
        mock.patch.object(node_account, "HEADROOM", 0),
        mock.patch.object(reservation, "HEADROOM", 0),
    ):
        world = World(workload).run()
    assert not world.gpu_ticks["oom"]
    return world.ticks


def measure(seed, cards):
    """Times are multiples of that with foreknowledge."""
    workload = workloads.everyday(seed, cards)
    world = World(workload).run()
    trials = sum(plan.spec.run_cap for plan in workload.plans)
    assert sum(world.finished.values()) == trials
    known = with_foreknowledge(workload)
    found = {"hpd": world.ticks / known, "oom": world.gpu_ticks["oom"] / world.gpu_ticks.total()}
    found["offline"] = rivals.offline(workload)[0] / known
    for per_card in (1, 2, 4):
        ticks, lost = rivals.fixed(workload, per_card)
        found |= {per_card: ticks / known, f"{per_card} lost": lost / trials}
    return found
