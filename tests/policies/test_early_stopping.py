"""Trials that trail the others are stopped early."""

import pytest

from tests.script_searches.test_trainer import script
from tests.support.bench import is_alive, until

CURVE = """
import hpd, os, time
level = hpd.params()["level"]
try:
    for step in range(1, 10):
        REPORT
        print(os.environ["HPD_TRIAL"], file=open("steps", "a"), flush=True)
finally:
    open("cleaned", "a").write("x")
"""
BY_API = CURVE.replace("REPORT", "hpd.report(step=step, loss=level + 1 / step)")
PRINTED = CURVE.replace("REPORT", "print(f'step={step} loss={level + 1 / step}')")
LEVELS = {"method": "grid", "metric": "loss", "max_concurrent": 1}
LEVELS["parameters"] = {"level": [5, 6, 3, 7, 4, 1]}
ASHA = {"type": "asha", "min_iter": 2, "eta": 2, "max_iter": 9}


def endings(trials):
    return [trial["step"] if trial["state"] == "pruned" else trial["state"] for trial in trials]


@pytest.mark.parametrize("way", [BY_API, PRINTED], ids=["api", "printed"])
@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (ASHA, ["completed", 2, "completed", 2, 4, "completed"]),
        ({"type": "hyperband", "min_iter": 3}, ["completed", 3] * 2 + ["completed"] * 2),
        ({"type": "median", "min_iter": 4}, ["completed"] * 3 + [4, "completed", "completed"]),
    ],
    ids=["asha", "hyperband", "median"],
)
def test_each_rule_stops_those_that_trail(hpd, way, rule, expected):
    trials = hpd.study(way, **LEVELS, early_terminate=rule)
    assert endings(trials) == expected
    assert f"stopped by {rule['type']} at report" in trials[3]["reason"]
    if way == BY_API:  # it ends at that very report, through its own clean-up
        assert hpd.read("steps").count("3") == expected[3] - 1
        assert hpd.read("cleaned") == "x" * 6


def test_the_decisions_are_the_same_when_the_daemon_is_away_for_each_trial(hpd):
    gate = "import os\nopen(f\"began{os.environ['HPD_TRIAL']}\", 'w').write('1')\n"
    gate += "wait_for(f\"go{os.environ['HPD_TRIAL']}\")"
    study = hpd.submit(gate + BY_API, **LEVELS, early_terminate=ASHA)
    for number in range(6):
        hpd.read(f"began{number}")
        hpd.kill_daemon()
        hpd.touch(f"go{number}")
        until(lambda: not hpd.titled("hpd shim"))
        hpd.start()
    hpd.ctl("wait", study["id"])
    assert endings(hpd.trials(study)) == ["completed", 2, "completed", 2, 4, "completed"]


def test_a_pruned_program_is_ended_at_once_and_the_sampler_goes_on(hpd):
    command = ["sh", "-c", 'echo $$ >> pids; echo loss=$HPD_TRIAL; sleep "$((HPD_TRIAL * 600))"']
    space = {"x": {"min": 0.0, "max": 1.0}}
    search = {"metric": "loss", "parameters": space, "run_cap": 13, "max_concurrent": 1}
    trials = hpd.study(command=command, **search, early_terminate="asha")
    assert [trial["state"] for trial in trials] == ["completed"] + ["pruned"] * 12
    assert not any(map(is_alive, hpd.read("pids").split()))


@pytest.mark.long
def test_a_trainer_on_two_ranks_is_stopped_at_an_evaluation(bench):
    bench.start("--simulate-gpus=2x8GiB")
    text = "import hpd\nmake(learning_rate=hpd.params()['rate']).train()\n"
    text += "open('after', 'a').write('x')"
    trials = bench.study(
        script(text),
        method="grid",
        metric="eval_loss",
        parameters={"rate": [0.3, 1e-6]},
        early_terminate={"type": "asha", "min_iter": 2},
        resources={"gpus": 2},
        max_concurrent=1,
    )
    assert endings(trials) == ["completed", 4]
    assert bench.read("after") == "xx"
    assert [trial["checkpoint"] is None for trial in trials] == [False, True]


def test_a_baseline_before_resuming_is_not_judged_again(hpd):
    text = """
    import hpd, os
    hpd.report(loss=9 + (os.environ["HPD_ATTEMPT"] == "1"))
    if not hpd.last_checkpoint() and os.environ["HPD_TRIAL"] == "1":
        with hpd.checkpoint(1): pass
        exit("MemoryError")
    """
    trials = hpd.study(text, metric="loss", run_cap=2, max_concurrent=1, early_terminate="asha")
    assert [trial["state"] for trial in trials] == ["completed"] * 2
