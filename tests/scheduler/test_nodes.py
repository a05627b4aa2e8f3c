"""The scheduler with several nodes, driven by hand."""

import pytest
from msgspec.structs import replace

from hpd.model import events
from hpd.protocol.errors import Refusal
from hpd.protocol.hardware import Card, Cards, Machine
from hpd.protocol.spec import FloatRange, Parameter, Resources, StudySpec
from hpd.protocol.wire_structs import Checkpoint, Exit, Start
from tests.simulation.fleet import Fleet
from tests.support.scheduling import Scheduler

GIB = 2**30
GPU_OOM = b"torch.OutOfMemoryError: CUDA out of memory."


def machine(name, *sizes, cpus=4, ram=64):
    cards = [Card(f"{name}{at}", at, "card", str(at), x * GIB) for at, x in enumerate(sizes)]
    return Machine(name, cpus, ram * GIB, Cards(tuple(cards)), ram * GIB)


def gone(was):
    return Machine(was.node, 0, 0, Cards(), 0, away="has left", expected=was.hardware)


class Pool(Scheduler):
    def submit(self, trials=1, **resources):
        space = [Parameter(("x",), FloatRange(0, 1))]
        spec = StudySpec(
            "s", [], parameters=space, run_cap=trials, resources=Resources(**resources)
        )
        return super().submit(spec)

    def write(self, *entries):
        """For the latest attempt. Its node is read afterwards."""
        launch = self.launches[-1]
        super().write(launch.attempt, Start(0, 1, None), *entries)
        self.see(self.state.machines[launch.lease.node])

    @property
    def nodes(self):
        return [launch.lease.node for launch in self.launches]


def test_trials_spread_over_nodes_before_they_share_a_card():
    pool = Pool(machine("a", 24, 24), machine("local", 24))
    pool.submit(4, gpu_memory=4 * GIB)
    assert pool.nodes[0] == "local"
    assert len({launch.lease.cards[0].uuid for launch in pool.launches[:3]}) == 3


def test_an_ask_that_no_single_node_can_meet_is_refused():
    pool = Pool(machine("a", 24), machine("b", 24, 24), machine("gone", 24, 24, 24, cpus=0))
    with pytest.raises(Refusal, match=r"stays on one node.*3 GPUs, and node b has 2"):
        pool.submit(gpus=3)
    pool.submit(gpus=2)
    assert pool.nodes == ["b"]


def test_a_node_that_is_away_or_lacks_a_file_is_passed_over_until_it_is_mended():
    a, b = machine("a", 24), machine("b", 24)
    pool = Pool(replace(a, away="does not answer"), replace(b, away="does not answer"))
    study = pool.submit(2)
    pool.see(replace(b, unfit={study.id: "lacks /data"}))
    assert str(study.blocked) == "node a does not answer. node b lacks /data"
    assert list(study.record.notes.values()) == ["Node b was passed over, as it lacks /data."]
    pool.see(b)
    assert pool.nodes == ["b"]
    assert "node b: needs 1 GPU" in str(study.blocked)


def test_a_pool_that_every_node_has_left_waits_and_takes_no_study():
    pool = Pool(machine("a", 24))
    study = pool.submit()
    pool.see(Machine("a", 0, 0, Cards(), 0, away="has left"))
    pool.post(events.Lost(pool.launches[0].attempt, "its node has left", blameless=True))
    assert str(study.blocked) == "node a has left"
    with pytest.raises(Refusal, match="No node"):
        pool.submit()
    pool.see(machine("b", 24))
    assert pool.nodes == ["a", "b"]


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_trial_that_needs_an_absent_nodes_card_waits_while_that_is_expected(comes_back):
    big = machine("big", 24)
    pool = Pool(machine("local", 8), gone(big))
    study = pool.submit()
    (trial,) = study.running.values()
    pool.write(Exit(0, 1, None, GPU_OOM))
    assert trial.state == "waiting"
    assert "node big has left" in str(study.reasons[0])
    pool.see(big if comes_back else replace(gone(big), expected=None))
    assert pool.nodes == ["local", "big" if comes_back else "local"]
    pool.write(Exit(0, 1, None, GPU_OOM))
    assert "largest card" in trial.phase.reason


def test_a_trial_tries_all_of_the_card_that_is_here_before_it_waits_for_an_absent_one():
    pool = Pool(machine("local", 24), gone(machine("big", 80)))
    study = pool.submit(gpu_memory=2 * GIB)
    (trial,) = study.running.values()
    while trial.state == "running":
        pool.write(Exit(0, 1, None, GPU_OOM))
    assert [launch.lease.cards[0].whole for launch in pool.launches] == [False, False, True]
    assert "node big has left" in str(study.reasons[0])


def test_a_small_card_that_keeps_getting_emptier_is_never_taken_for_the_largest():
    def local(used):
        (card,) = machine("local", 24).gpus.cards
        return replace(machine("local"), gpus=Cards((replace(card, used=used * 2**20),)))

    pool = Pool(local(2100), gone(machine("big", 80)))
    study = pool.submit(gpu_memory=2 * GIB)
    (trial,) = study.running.values()
    for used in (2100, 1400, 700, 0):
        pool.see(local(used))
        while trial.state == "running":
            pool.write(Exit(0, 1, None, GPU_OOM))
    assert (len(pool.launches), trial.state) == (6, "waiting")


def test_a_study_gets_the_card_of_a_node_that_was_away_at_submit():
    head, far = replace(machine("local"), gpus=Cards(absent="no driver")), machine("far", 24)
    with pytest.raises(Refusal, match="Node far is not counted: it has left"):
        Pool(head, replace(gone(far), expected=None)).submit(gpus=1)
    pool = Pool(head, gone(far))
    with pytest.raises(Refusal, match="2 GPUs, and node far has 1"):
        pool.submit(gpus=2)
    study = pool.submit(2)
    pool.see(far)
    assert [len(launch.lease.cards) for launch in pool.launches] == [1]
    assert str(study.blocked).startswith("node far: needs 1 GPU")
    pool = Pool(replace(head, node="a"), far)
    assert str(pool.submit(2).blocked).startswith("node far: needs 1 GPU")


def test_a_trial_resumes_on_the_node_that_has_its_checkpoint():
    pool = Pool(machine("a", 24))
    pool.submit(gpus=0)
    pool.see(machine("local", 24))
    pool.write(Checkpoint("/step-1", 1, resumable=True), Exit(0, -15, "request", b""))
    assert pool.nodes == ["a", "a"]


@pytest.mark.parametrize(
    ("big", "ending", "cause"),
    [
        (machine("big", 80), Exit(0, 1, None, GPU_OOM), "largest card"),
        (machine("big", 24, ram=256), Exit(0, -9, None, b"", oom_killed=True), "256 GiB"),
    ],
)
def test_a_trial_fails_for_lack_of_memory_only_on_the_largest_node(big, ending, cause):
    pool = Pool(machine("local", 24), big)
    study = pool.submit()
    (trial,) = study.running.values()
    while study.running:
        pool.write(ending)
    assert (pool.nodes[0], pool.nodes[-1]) == ("local", "big")
    assert cause in trial.phase.reason


@pytest.mark.parametrize(("ask", "host_ooms"), [(40 * GIB, 9), ("auto", 2)])
def test_no_trial_waits_for_a_node_that_is_larger_in_one_way_and_smaller_in_another(ask, host_ooms):
    pool = Pool(machine("local", 80), machine("roomy", 24, ram=256))
    study = pool.submit(gpu_memory=ask)
    endings = [Exit(0, -9, None, b"", oom_killed=True)] * host_ooms
    while study.running:
        pool.write(endings.pop() if endings else Exit(0, 1, None, GPU_OOM))
    assert study.record.counts["failed"] == 1


def test_a_simulated_fleet_keeps_its_cards_leased():
    fleet = Fleet(nodes=8, cards=8, seconds=20, gpu_memory="exclusive", timed=False)
    fleet.run(10)
    assert fleet.run(20)[0] >= 0.95
    assert fleet.completed > 64
