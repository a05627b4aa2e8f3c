"""What a shell script starts with `&` is waited for while it works. Other leftovers are ended."""

import pytest

from tests.support.bench import is_alive
from tests.support.reports import outcomes

TRAIN = """
    import sys, time
    for loss in (3, 2, 1):
        time.sleep(0.5)
        print(f"loss: {loss}")
    open("done", "w").close()
    assert "crash" not in sys.argv, "the last epoch went wrong"
"""


def run(hpd, script, command="bash run.sh", **study):
    hpd.write("run.sh", f"#!/bin/sh\n{script}\n").chmod(0o755)
    (trial,) = hpd.study(TRAIN, command=command, **study)
    return trial


@pytest.mark.parametrize("command", ["bash run.sh", "env A=1 ./run.sh"])
def test_training_in_the_background_gives_its_last_value(hpd, command):
    trial = run(hpd, "sleep 600 &\npython train.py &", command, metric="loss")
    assert (trial["state"], trial["values"]) == ("completed", [1])


@pytest.mark.parametrize("report", ["print(f'loss: {x}')", "__import__('hpd').report(loss=x)"])
def test_training_that_has_reported_by_the_scripts_end_is_waited_for(hpd, report):
    lines = "import time", "for x in (3, 2, 1):", " time.sleep(0.5)", f" {report}"
    hpd.write("slow.py", "\n".join([*lines, " time.sleep(0.5)", " open('begun', 'w')"]))
    script = "echo starting\npython slow.py &\nuntil [ -e begun ]; do sleep 0.1; done; echo ok"
    assert run(hpd, script, metric="loss")["values"] == [1]


def test_a_monitor_is_not_taken_for_the_training(hpd):
    monitor = "python -c 'import time\nwhile 1: print(50); time.sleep(0.02)' &"
    assert run(hpd, f"{monitor}\npython train.py; sleep 0.2", metric="loss")["values"] == [1]


def test_a_job_without_a_metric_waits_for_it_too(hpd):
    trial = run(hpd, "(sleep 0.7; nohup python train.py > train.log 2>&1) &")
    assert trial["state"] == "completed"
    assert (hpd.work / "done").exists()


def test_its_crash_fails_the_trial(hpd):
    trial = run(hpd, "python train.py crash &", metric="loss", status=1)
    assert trial["reason"] == "exit status 1: AssertionError: the last epoch went wrong"


def test_the_timeout_still_holds(hpd):
    trial = run(hpd, "while :; do :; done &", timeout=1, status=1)
    assert outcomes(trial) == ["timeout"]


def test_a_busy_leftover_is_ended_once_the_objective_is_in(hpd):
    trial = run(hpd, "while :; do :; done &\necho $! > pid\necho loss: 5", metric="loss")
    assert trial["values"] == [5]
    assert not is_alive(hpd.read("pid"))


def test_a_monitor_that_only_prints_holds_no_job(hpd):
    monitor = "while :; do echo 50%; sleep 0.5; done &"
    trial = run(hpd, f"{monitor}\npython train.py", stall_timeout=1)
    assert outcomes(trial) == ["completed"]
    assert "ending what the script left in the background" in hpd.ctl("logs", 1).stdout


def test_a_python_scripts_busy_leftover_is_ended(hpd):
    (trial,) = hpd.study(
        "import os; os.system('while :; do :; done & echo $! > pid')", warm_start=False
    )
    assert trial["state"] == "completed"
    assert not is_alive(hpd.read("pid"))
