"""A short form of `python -m tests.simulation`, and proof that each of its checks can fail."""

import re
import statistics

import pytest

from hpd.model.node_account import Account, CardAccount
from hpd.model.phase import Cancelled, Waiting
from hpd.policies.pbt import PopulationBasedTraining
from hpd.profiling import resource_request
from hpd.scheduler import (
    allocation,
    checkpoint_retention,
    out_of_memory,
    placement,
    retry,
    run_queue,
    search_controller_leases,
    transitions,
)
from tests.simulation.checks import simulate
from tests.simulation.efficiency import measure

#: Every workload here ends well within this, and a broken scheduler's may run until then.
MOST_TICKS = 700


@pytest.mark.parametrize("first", range(0, 100, 50))
def test_random_workloads_with_faults_pass_every_check(first):
    worlds = (simulate(seed, MOST_TICKS) for seed in range(first, first + 50))
    assert sum(len(world.launched) for world in worlds) > 500


@pytest.mark.long
def test_time_is_near_that_with_foreknowledge_and_little_goes_to_retries():
    runs = [measure(seed, cards) for cards in (1, 2, 4) for seed in range(4)]
    assert statistics.mean(run["hpd"] for run in runs) < 1.15
    assert statistics.mean(run["oom"] for run in runs) < 0.05
    assert statistics.mean(run[1] for run in runs) > 1.5


def _refuse_to_share(account, card, need):
    return "full" if card.tenants or card.card.fault else None


def _always(outcome, phase):
    return lambda *_: (outcome, phase)


BREAKS = {
    "GPU . is over-leased": [(CardAccount, "leased", 0)],
    "cores are over-leased": [(Account, "free_cpus", 99)],
    "RAM is over-leased": [(Account, "free_ram", 2**60)],
    "a timed trial has company": [(resource_request, "timed_metric", lambda spec: None)],
    "a trial is lost": [(retry, "after_loss", _always("cancelled", Cancelled()))],
    "a trial runs twice": [(retry, "after_exit", _always("interrupted", Waiting()))],
    "waits needlessly": [
        (placement, "obstacle", _refuse_to_share),
        (allocation, "reserve", lambda *_: None),
    ],
    "waits without a reason": [(run_queue, "AtLimit", lambda held: None)],
    "never ends": [(allocation, "reserve", lambda *_: None)],
    "a reservation waits for someone else": [
        (Account, "emptied", lambda self: _without_other_people(self))
    ],
    "that was accepted never": [
        (search_controller_leases, "resolve_deadlock", lambda state: False)
    ],
    "a script that fits has failed": [
        (
            search_controller_leases,
            "fits",
            lambda accounts, need: (
                not any(x.controllers for account in accounts for x in account.cards.values())
            ),
        )
    ],
    "a needed checkpoint is gone": [(checkpoint_retention, "_is_protected", lambda *_: False)],
    "checkpoints pile up": [(checkpoint_retention, "enforce_budget", lambda study: None)],
    "paused trials that nothing resumes": [(PopulationBasedTraining, "advance", lambda *_: False)],
    "a change is not saved": [(transitions, "save_outputs", lambda *_: None)],
    "packing changed a result": [(out_of_memory, "while_running", lambda *_: None)],
    "a trial that fits has failed": [(out_of_memory, "_had_the_largest", lambda *_: True)],
}
#: Earlier seeds do not show these breaks, so no time is spent on them.
FIRST_SEEDS = {
    "cores are over-leased": 1,
    "a timed trial has company": 11,
    "a trial is lost": 1,
    "waits without a reason": 4,
    "never ends": 4,
    "that was accepted never": 2,
    "a script that fits has failed": 2,
    "a needed checkpoint is gone": 3,
    "checkpoints pile up": 3,
    "paused trials that nothing resumes": 3,
    "a change is not saved": 3,
}


def _without_other_people(account):
    cards = {uuid: CardAccount(x.card) for uuid, x in account.cards.items()}
    return Account(account.machine, cards)


@pytest.mark.parametrize("complaint", BREAKS)
def test_a_broken_scheduler_is_caught(monkeypatch, complaint):
    for owner, name, broken in BREAKS[complaint]:
        monkeypatch.setattr(owner, name, broken)
    for seed in range(FIRST_SEEDS.get(complaint, 0), 100):  # which a sound scheduler passes
        try:
            simulate(seed, MOST_TICKS)
        except AssertionError as error:
            if re.search(complaint, str(error)):
                return
    pytest.fail("no check noticed")
