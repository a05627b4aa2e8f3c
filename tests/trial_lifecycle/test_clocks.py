"""Time spent stopped counts against no limit, and setting the clock changes no duration."""

import time

import anyio
import psutil
import pytest

from hpd.agent.clock_jumps import LOOP_OPTIONS
from tests.support.bench import until
from tests.support.reports import outcomes

SCRIPT = """
    import os
    open("pid", "w").write(str(os.getpid()))
    wait_for("go")
"""


@pytest.mark.parametrize(
    ("command", "with_shim"),
    [("python train.py", False), ("python train.py", True), ("sh run.sh", False)],
    ids=["its process", "with its shim", "under a shell"],
)
def test_a_stopped_trial_neither_stalls_nor_times_out(hpd, command, with_shim):
    hpd.write("run.sh", "python train.py; echo done")
    study = hpd.submit(SCRIPT, command=command, timeout=3, stall_timeout=2.5)
    trial = psutil.Process(int(hpd.read("pid")))
    stopped = [trial.parent()] * with_shim + [trial]
    for process in stopped:
        process.suspend()
    time.sleep(3.5)
    hpd.touch("go")
    for process in stopped:
        process.resume()
    hpd.ctl("wait", study["id"])
    assert outcomes(hpd.trials(study)[0]) == ["completed"]


def test_a_trial_still_times_out_after_it_was_stopped(hpd):
    study = hpd.submit(SCRIPT, timeout=1.5)
    trial = psutil.Process(int(hpd.read("pid")))
    trial.suspend()
    time.sleep(0.6)
    trial.resume()
    until(lambda: outcomes(hpd.trials(study)[0]) == ["timeout"])


def test_no_deadline_of_the_daemons_passes_while_it_cannot_run():
    async def wait():
        with anyio.move_on_after(1.3) as scope:
            time.sleep(1.5)
            await anyio.sleep(0.01)
        return scope.cancel_called

    assert not anyio.run(wait, backend_options=LOOP_OPTIONS)


@pytest.mark.parametrize("step", [-3600, 3600])
def test_setting_the_clock_changes_no_duration(bench, step):
    """Every process of hpd's has its `time.time` moved once the file `set` is there."""
    bench.write(
        "site/sitecustomize.py",
        f"""
        import os, time
        real = time.time
        time.time = lambda: real() + {step} * os.path.exists("{bench.work}/set")
        """,
    )
    bench.env["PYTHONPATH"] = str(bench.work / "site")
    bench.start()
    study = bench.submit(SCRIPT)
    until(lambda: bench.trials(study)[0]["attempts"][0]["started"])
    bench.touch("set")
    until(lambda: abs(bench.trials(study)[0]["attempts"][0]["started"] - time.time() - step) < 60)
    bench.touch("go")
    ended, (attempt,) = bench.json("wait", study["id"]), bench.trials(study)[0]["attempts"]
    assert 0 < attempt["ended"] - attempt["started"] < ended["ended"] - ended["submitted"] < 60
