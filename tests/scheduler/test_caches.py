"""Many studies on several nodes: what the scheduler keeps to spare work changes no decision."""

import random

import pytest

from benchmarks.growth_pool import GIB, Pool, spec_of
from hpd.model import events
from hpd.protocol.spec import Resources
from hpd.scheduler import node_accounting, node_selection, run_queue, transitions
from tests.support.invariants import stale_caches, violations


class CheckedPool(Pool):
    def post(self, event):
        super().post(event)
        assert violations(self.state) + stale_caches(self.state) == []


def run(seed, kind=CheckedPool):
    """What runs where after each event, and what each study is told."""
    pool, chance, story = kind(3, 2, cpus=3), random.Random(seed), []
    pool.retry(12)
    for _ in range(80):
        studies = list(pool.state.studies.values())
        roll, study = chance.random(), chance.choice(studies or [None])
        if roll < 0.4 or not pool.running:
            size = chance.choice([14 * GIB, 20 * GIB, "auto"])
            ask = Resources(gpus=chance.choice([1, 1, 2]), gpu_memory=size)
            pool.submit(spec_of(run_cap=chance.choice([1, 1, 3]), resources=ask))
        elif roll < 0.5:
            pool.post(events.PriorityAsked(study, chance.randint(0, 2)))
        elif roll < 0.55 and not study.running:
            pool.post(events.CancelAsked(study, None))
        else:
            pool.end_one()
        told = {id: (x.blocked is None, list(x.reasons)) for id, x in pool.state.studies.items()}
        story.append(({at: x.lease for at, x in pool.running.items()}, told))
    return story


@pytest.mark.parametrize("seed", range(4))
def test_queues_and_remembered_refusals_change_no_decision(monkeypatch, seed):
    story = run(seed)
    monkeypatch.setattr(run_queue, "is_special", lambda study: True)
    monkeypatch.setattr(node_accounting, "account_of", node_accounting.new_account)
    assert run(seed, Pool) == story


def test_an_event_costs_the_same_work_however_many_studies_and_nodes_there_are(monkeypatch):
    def work(nodes, studies):
        pool, calls = Pool(nodes, 2), []
        pool.queue_jobs(4 * nodes + studies, 1)
        pool.end_one()
        with monkeypatch.context() as patch:
            for owner, name in (
                (node_accounting, "new_account"),
                (node_selection, "place_on"),
                (run_queue, "line_of"),
            ):
                real = getattr(owner, name)
                patch.setattr(owner, name, lambda *x, real=real: calls.append(real) or real(*x))
            pool.look("node-0")
        return len(calls)

    assert 0 < work(16, 500) == work(2, 10)


def test_those_behind_the_reservation_are_told_of_it():
    pool = CheckedPool(1, 2)
    pool.submit(spec_of(run_cap=1, resources=Resources(gpu_memory=20 * GIB)))
    ask = Resources(gpus=2, gpu_memory=20 * GIB)
    first, *others = (pool.submit(spec_of(run_cap=1, resources=ask)) for _ in range(5))
    assert pool.state.reservation.study == first.id
    assert "reserved" not in str(first.blocked)
    assert all("GPU 1 is reserved for study #0" in str(study.blocked) for study in others)


def _lower_one_that_waits(pool):
    pool.post(events.PriorityAsked(pool.state.studies[4], -1))


def _lose_one(pool):
    pool.post(events.PauseAsked(pool.state.studies[1]))
    pool.post(events.Lost(next(iter(pool.running)), "", blameless=True))


def _forget_a_lease(pool):
    pool.state.holders["node-0"].popitem()


@pytest.mark.parametrize(
    ("left_out", "act", "complaint"),
    [
        (["forget_account"], _lose_one, "account of"),
        ([], _forget_a_lease, "list of leases is stale"),
        (["save"], _lower_one_that_waits, "queued wrongly"),
    ],
)
def test_a_stale_cache_is_noticed(monkeypatch, left_out, act, complaint):
    pool = Pool(2, 1)
    pool.retry(9)
    pool.queue_jobs(3, 1)
    for name in left_out:
        monkeypatch.setattr(transitions, name, lambda *_: None)
    act(pool)
    assert complaint in "\n".join(stale_caches(pool.state))
