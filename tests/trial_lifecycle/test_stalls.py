"""A stalled trial is ended with its stacks saved. A busy one is left alone."""

from pathlib import Path

import pytest

from tests.support.bench import until
from tests.support.reports import outcomes

BUSY = """
    import time
    def spin(seconds):
        end = time.time() + seconds
        while time.time() < end:
            pass
"""


@pytest.mark.parametrize("warm", [True, False], ids=["warm", "cold"])
def test_a_stalled_trial_is_retried_once_and_the_search_moves_on(bench, install_gpus, warm):
    install_gpus(8)
    bench.start()
    stalled, good = bench.study(
        """
        import threading, card, hpd
        def deadlock():
            threading.Event().wait()
        card.hold(6000)
        hpd.params()["stalls"] and deadlock()
        """,
        method="grid",
        parameters={"stalls": [True, False]},
        stall_timeout=1,
        warm_start=warm,
    )
    assert (outcomes(stalled), good["state"]) == (["stalled", "stalled"], "completed")
    assert stalled["reason"].startswith("stalled: no output")
    assert "in deadlock" in Path(stalled["dir"], "stacks-0.txt").read_text()
    assert "in deadlock" in stalled["output_tail"]


def test_any_one_sign_of_life_is_enough(bench, install_gpus):
    install_gpus(8, 8, 8, 8)
    bench.start()
    trials = bench.study(
        BUSY
        + """
    import card, hpd
    sign = hpd.params()["sign"]
    card.hold(1000, busy=50 * (sign == "gpu"))
    for _ in range(25):
        spin(0.2) if sign == "cpu" else time.sleep(0.2)
        sign == "output" and print(".")
        sign == "report" and hpd.report(x=1)
    """,
        method="grid",
        parameters={"sign": ["cpu", "gpu", "output", "report"]},
        stall_timeout=2.5,
    )
    assert list(map(outcomes, trials)) == [["completed"]] * 4


def test_ranks_that_spin_while_one_is_stuck_have_stalled(hpd):
    (trial,) = hpd.study(
        BUSY
        + """
    import os
    def stuck_on_a_file():
        time.sleep(600)
    stuck_on_a_file() if os.environ["RANK"] == "1" else spin(600)
    """,
        status=1,
        resources={"ranks": 2},
        stall_timeout=1,
    )
    assert outcomes(trial) == ["stalled", "stalled"]
    assert "rank 1 did nothing" in trial["reason"]
    assert "in stuck_on_a_file" in Path(trial["dir"], "stacks-1.txt").read_text()


@pytest.mark.long
def test_a_rank_that_is_stuck_inside_torchs_wrappers_is_noticed(hpd):
    study = hpd.submit(
        """
        import time, torch, torch.distributed as dist
        class Stuck(torch.nn.Linear):
            def forward(self, x):
                while dist.get_rank():
                    time.sleep(0.5)
                work = dist.all_reduce(x, async_op=True)
                while not work.is_completed():
                    pass
        dist.init_process_group("gloo")
        torch.nn.parallel.DistributedDataParallel(Stuck(1, 1))(torch.ones(1))
        """,
        resources={"ranks": 2},
        stall_timeout=2,
    )
    until(lambda: "stalled" in outcomes(hpd.trials(study)[0]))


def test_a_rank_that_polls_for_a_busy_ones_file_has_not_stalled(hpd):
    (trial,) = hpd.study(
        BUSY
        + """
    import os
    if os.environ["RANK"] == "0":
        spin(5)
        open("data", "w").close()
    while not os.path.exists("data"):
        time.sleep(0.2)
    """,
        resources={"ranks": 2},
        stall_timeout=1,
    )
    assert outcomes(trial) == ["completed"]


def test_a_heartbeat_thread_hides_no_stall(hpd):
    script = "    while True:\n        spin(0.06); time.sleep(3)"
    study = hpd.submit(BUSY + script, stall_timeout=4)
    until(lambda: "stalled" in outcomes(hpd.trials(study)[0]))


@pytest.mark.long
def test_ranks_that_wait_in_a_barrier_for_a_busy_one_have_not(hpd):
    (trial,) = hpd.study(
        BUSY
        + """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.get_rank() or spin(6)
    dist.barrier()
    dist.destroy_process_group()
    """,
        resources={"ranks": 2},
        stall_timeout=2,
    )
    assert outcomes(trial) == ["completed"]
