"""A trial whose objective is a time has its machine to itself."""

import pytest

from hpd.model import events
from hpd.protocol.hardware import Cards, Machine
from tests.scheduler.test_turns_and_endings import Desk
from tests.support.bench import until

TIMED = """
    import os
    wait_for("go")
    print("latency_ms=" + os.environ["OMP_NUM_THREADS"])
"""


def test_a_timed_trial_shares_neither_card_nor_cores_and_why_says_so(bench):
    bench.start("--simulate-gpus=2x24GiB")
    before = bench.submit(command=["sh", "-c", "until [ -e end ]; do sleep .02; done"], name="a")
    timed = bench.submit(TIMED, name="t", metric="latency_ms", run_cap=2, resources={"cpus": 2})
    assert "set `max_concurrent` above 1" in timed["notes"][-1]
    after = bench.submit(command=["true"], resources={"gpus": 0})
    assert timed["reason"].endswith("is a time or a speed; it is in use by a #0")
    assert "reserved for t #0" in after["reason"]
    bench.touch("end")
    until(lambda: "t #0 has the machine to itself" in bench.json("why", after["id"])["reason"])
    bench.touch("go")
    bench.ctl("wait", timed["id"])
    trials = [trial for study in (before, timed, after) for trial in bench.trials(study)]
    assert [trial["value"] for trial in trials] == [None, 2, 2, None]
    spans = sorted((x["started"], x["ended"]) for trial in trials for x in trial["attempts"])
    moments = [moment for span in spans for moment in span]
    assert moments == sorted(moments)


def test_timed_and_other_studies_take_turns():
    desk = Desk(cpus=4)
    desk.submit()
    desk.submit("fps")
    ended = [desk.finish().study for _ in range(8)]
    assert ended == [1, 1, 1, 1, 2, 1, 2, 1]


@pytest.mark.parametrize(("max_concurrent", "running"), [(None, 1), (3, 3)])
def test_max_concurrent_lets_timed_trials_share(max_concurrent, running):
    desk = Desk(cpus=4)
    study = desk.submit("fps", max_concurrent=max_concurrent)
    assert (len(study.running), bool(study.record.notes)) == (running, running == 1)


def test_each_node_times_a_trial_of_its_own():
    desk = Desk(cpus=4)
    desk.post(events.Seen(Machine("m", 2, 2**40, Cards(absent="none"), 2**40), 0))
    leases = [trial.attempt.lease for trial in desk.submit("fps").running.values()]
    assert {lease.node: lease.cpus for lease in leases} == {"n": 4, "m": 2}
