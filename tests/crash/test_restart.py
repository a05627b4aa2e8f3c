"""What trials and clients go through when the daemon, or the whole machine, goes down."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from hpd.protocol import framing
from hpd.protocol.wire_structs import Start
from tests.support.bench import ROOT, is_alive, until

HOLD = """
import os
open("pid", "w").write(str(os.getpid()))
wait_for("go")
print("loss=3")
"""


def outcomes(bench, study, trial=0):
    return [attempt["outcome"] for attempt in bench.trials(study)[trial]["attempts"]]


def test_wait_and_logs_ride_through_and_every_report_arrives_once(hpd):
    study = hpd.submit(
        """
        import hpd
        for step in range(3):
            print("line", step)
            hpd.report(step=step, loss=step)
            open(f"done{step}", "w").write("1")
            wait_for(f"go{step}")
        """,
        metric="loss",
    )
    waiter, follower = hpd.spawn("hpctl", "wait", "1"), hpd.spawn("hpctl", "logs", "1", "-f")
    assert follower.stdout.readline() == "line 0\n"
    assert "0/1 trials" in waiter.stderr.readline()
    hpd.kill_daemon()
    hpd.touch("go0")
    assert "hpd start" in waiter.stderr.readline()
    hpd.start()
    assert follower.stdout.readline() == "line 1\n"
    hpd.run("hpd", "stop")
    hpd.touch("go1")
    hpd.touch("go2")
    until(lambda: not hpd.titled("hpd shim"))
    hpd.start()
    assert "best: loss=2" in waiter.communicate()[0]
    assert follower.stdout.read() == "line 2\n"
    assert (waiter.returncode, follower.wait()) == (0, 0)
    assert hpd.query("SELECT step, value FROM reports ORDER BY 1") == [(0, 0), (1, 1), (2, 2)]
    assert outcomes(hpd, study) == ["completed"]


def test_an_adopted_trial_keeps_its_card(bench, install_gpus):
    install_gpus(8)
    bench.start()
    first = bench.submit(HOLD, resources={"gpu_memory": "exclusive"})
    bench.read("pid")
    bench.kill_daemon()
    bench.start()
    second = bench.json("submit", "--name=second", "--", "true")
    assert "held by study #0" in second["reason"]
    bench.touch("go")
    bench.ctl("wait", second["id"])
    assert outcomes(bench, first) == ["completed"]


def test_an_upgrade_leaves_a_running_attempt_its_own_trial_code(hpd, tmp_path):
    study = hpd.submit(
        "import hpd; print(hpd.__version__); open('began', 'w').write('1'); wait_for('go')",
        run_cap=2,
        max_concurrent=1,
    )
    hpd.read("began")
    shutil.copytree(ROOT / "hpd", tmp_path / "new/hpd", ignore=shutil.ignore_patterns("*.pyc"))
    with open(tmp_path / "new/hpd/__init__.py", "a") as file:
        file.write("__version__ = '99.0'\n")
    new = {"PYTHONPATH": str(tmp_path / "new")}
    assert "hpd stop && hpd start" in hpd.run("hpd", "doctor", env=new).stdout
    hpd.run("hpd", "stop", env=new)
    assert "hpd 99.0 started" in hpd.start(env=new)
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert hpd.log(study, 0) != hpd.log(study, 1) == "99.0\n"
    assert hpd.log(hpd.submit(wait=True)) == "99.0\n"


def test_a_reused_pid_is_not_taken_for_a_trial(hpd):
    study = hpd.submit(HOLD)
    hpd.read("pid")
    hpd.close()
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as stranger:
        try:
            (hpd.home / "running/1.0.0.journal").write_bytes(
                framing.encode(Start(0, stranger.pid, None))
            )
            hpd.touch("go")
            hpd.start()
            hpd.ctl("wait", study["id"])
            assert stranger.poll() is None
        finally:
            stranger.kill()
    assert outcomes(hpd, study) == ["interrupted", "completed"]


@pytest.mark.parametrize("damage", [b"", b"\0" * 4096, b"\0\0\1\0half an entry"])
def test_after_a_power_cut_the_search_goes_on_without_repeating_itself(hpd, damage):
    study = hpd.submit(
        """
        import hpd, os
        if os.environ["HPD_TRIAL"] in "34":
            open(os.environ["HPD_TRIAL"], "w").write("1")
            wait_for("go")
        hpd.report(loss=hpd.params()["x"])
        """,
        metric="loss",
        parameters={"x": {"min": 0.0, "max": 1.0}},
        run_cap=8,
        max_concurrent=2,
    )
    hpd.read("3"), hpd.read("4")
    before = hpd.trials(study)
    hpd.daemon().suspend()
    hpd.close()
    for journal in (hpd.home / "running").glob("*.journal"):
        journal.write_bytes(damage)
    hpd.touch("go")
    hpd.start()
    hpd.ctl("wait", study["id"])
    after = hpd.trials(study)
    assert after[:3] == before[:3]
    assert [x["params"] for x in after[3:5]] == [x["params"] for x in before[3:5]]
    assert [len(x["attempts"]) for x in after] == [1, 1, 1, 2, 2, 1, 1, 1]
    assert len({x["value"] for x in after}) == 8


def test_shutdowns_never_add_up_to_a_failure(hpd):
    """Each process gets SIGTERM, the trial's before its shim. It leaves as if it were done."""
    study = hpd.submit("import signal; signal.signal(15, lambda *_: exit())" + HOLD)
    for _ in range(3):
        trial = psutil.Process(int(hpd.read("pid")))
        (hpd.work / "pid").unlink()
        shim = trial.parent()
        hpd.run("hpd", "stop")
        trial.terminate()
        until(lambda trial=trial: not psutil.pid_exists(trial.pid))
        with contextlib.suppress(psutil.NoSuchProcess):
            shim.terminate()
        until(lambda: not hpd.processes())
        hpd.start()
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert outcomes(hpd, study) == ["interrupted"] * 3 + ["completed"]


@pytest.mark.parametrize("daemon", ["running", "stopped"])
def test_a_trial_that_is_killed_does_not_stay_running(hpd, daemon):
    study = hpd.submit(HOLD)
    pid = int(hpd.read("pid"))
    if daemon == "stopped":
        hpd.kill_daemon()
    os.kill(pid, signal.SIGKILL)
    hpd.start()
    assert "killed by SIGKILL" in hpd.json("wait", study["id"], status=1)["reason"]


def test_drain_lets_running_trials_end_and_starts_no_more(hpd):
    study = hpd.submit(HOLD, run_cap=3, max_concurrent=1)
    hpd.read("pid")
    stopping = hpd.spawn("hpd", "stop", "--drain")
    assert "Waiting for 1 trial" in stopping.stderr.readline()
    assert "--drain" in hpd.json("submit", "--", "true")["reason"]
    hpd.touch("go")
    assert stopping.wait() == 0
    until(lambda: not hpd.processes())
    assert hpd.query("SELECT study, state FROM trials") == [(1, "completed")]
    hpd.start()
    assert hpd.json("wait", study["id"])["counts"] == {"completed": 3}


def test_a_drain_that_is_called_off_lets_work_go_on(hpd):
    hpd.submit(HOLD)
    stopping = hpd.spawn("hpd", "stop", "--drain")
    assert "Waiting" in stopping.stderr.readline()
    job = hpd.json("submit", "--", "true")
    stopping.send_signal(signal.SIGINT)
    assert "Called off" in stopping.communicate()[1]
    assert hpd.json("wait", job["id"])["state"] == "completed"


def test_drain_also_waits_for_trials_that_outlived_their_daemon(hpd):
    hpd.submit(HOLD)
    pid = hpd.read("pid")
    assert "Still running: 1 trial" in hpd.run("hpd", "stop").stdout
    stopping = hpd.spawn("hpd", "stop", "--drain")
    assert "Waiting for 1 trial" in stopping.stderr.readline()
    hpd.touch("go")
    assert stopping.wait() == 0
    assert not is_alive(pid)


@pytest.mark.parametrize("daemon", ["running", "stopped"])
def test_kill_ends_trials_which_run_again_at_the_next_start(hpd, daemon):
    study = hpd.submit(HOLD)
    pid = hpd.read("pid")
    if daemon == "stopped":
        hpd.run("hpd", "stop")
    assert "Ended 1 trial" in hpd.run("hpd", "stop", "--kill").stdout
    assert not is_alive(pid)
    hpd.touch("go")
    hpd.start()
    hpd.ctl("wait", study["id"])
    assert outcomes(hpd, study) == ["interrupted", "completed"]


def test_a_client_gives_up_on_a_daemon_that_is_stuck_and_says_what_to_do(hpd):
    hpd.daemon().suspend()
    impatient = "import hpd.protocol.connection as c, hpctl.cli; c.PATIENCE = 0.2; hpctl.cli.main()"
    complaint = hpd.run(sys.executable, "-c", impatient, "submit", "--", "true", status=3).stderr
    assert "hpd stop && hpd start" in complaint
    assert "may have taken effect" in complaint


def test_after_a_restore_a_new_trial_gets_none_of_a_forgotten_ones_files(hpd):
    script = "import hpd\nassert not hpd.last_checkpoint()\nwith hpd.checkpoint(1): pass"
    hpd.study(script, run_cap=2)
    hpd.run("hpd", "stop")
    backup = (hpd.home / "hpd.db").read_bytes()
    for _ in range(2):
        (hpd.home / "hpd.db").write_bytes(backup)
        hpd.start()
        hpd.ctl("extend", "1", "--trials=1")
        assert hpd.json("wait", "1")["counts"] == {"completed": 3}
        hpd.run("hpd", "stop")
    assert len(list(hpd.home.glob("studies/1/trials/2*/checkpoints/step-1"))) == 2


def test_a_fresh_database_ends_the_old_ones_trials_and_spares_other_files(hpd):
    hpd.submit(HOLD)
    pid = hpd.read("pid")
    hpd.run("hpd", "stop")
    (hpd.home / "hpd.db").unlink()
    (hpd.home / "running/mine.txt").touch()
    assert "it is missing" in hpd.run("hpd", "doctor", status=1).stdout
    hpd.start()
    until(lambda: not is_alive(pid))
    assert [path.name for path in (hpd.home / "running").iterdir()] == ["mine.txt"]
