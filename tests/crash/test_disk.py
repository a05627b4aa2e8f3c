"""A disk that fills up, and writes that fail."""

import contextlib
import resource
import shutil
import sqlite3
import subprocess

import psutil
import pytest

from tests.support.bench import until

FILL = """
with open({path!r}, "wb", buffering=0) as file:
    while True:
        file.write(bytes(4096))
"""


@pytest.fixture
def small_disk(bench, tmp_path):
    """Puts the home on a 96 MiB file system, which only the bench's commands see."""
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=96m small "$0" && echo mounted && read -r _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    if not shutil.which("unshare") or not shutil.which("nsenter"):
        pytest.skip("needs unshare and nsenter")
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, disk], **pipes) as keeper:
        if not keeper.stdout.readline():
            pytest.skip("needs user namespaces")
        bench.home = disk / "home"
        bench.prefix = ["nsenter", "-t", keeper.pid, "-U", "-m", "--preserve-credentials"]
        bench.prefix += ["env", "-C", bench.work]
        yield disk
        log = bench.run("cat", bench.home / "hpd.log").stdout
        assert "Traceback" not in log, log


def fill(bench, path):
    assert "No space" in bench.run("python", "-c", FILL.format(path=str(path)), status=1).stderr


def test_a_nearly_full_disk_holds_trials_back_until_there_is_room(bench, small_disk):
    bench.start("--min-free-disk=30MiB")
    bench.run("fallocate", "-l", "60M", small_disk / "big")
    until(lambda: bench.run("hpd", "doctor", status=None).returncode == 1)
    study = bench.submit("print('loss=1')", metric="loss")
    assert (study["state"], study["counts"]) == ("waiting", {})
    assert "nearly full (under 30 MiB free)" in bench.ctl("why", study["id"]).stdout
    assert "nearly full" in bench.start()
    bench.run("rm", small_disk / "big")
    assert bench.json("wait", study["id"])["best"]["value"] == 1


def test_on_a_full_disk_nothing_is_lost_and_rm_makes_room(bench, small_disk):
    bench.start()
    hog = bench.submit(
        "import os; open(os.environ['HPD_TRIAL_DIR'] + '/x', 'wb').write(bytes(2**24))", wait=True
    )
    study = bench.submit(
        """
        import hpd, os
        open("began", "w").write("1")
        wait_for("go")
        for step in range(2000):
            hpd.report(step=step, loss=step)
        if os.environ["HPD_TRIAL"] == "1":
            open(os.environ["HPD_TRIAL_DIR"] + "/model", "wb", buffering=0).write(bytes(2**20))
        """,
        metric="loss",
        run_cap=3,
        max_concurrent=1,
    )
    bench.read("began")
    bench.run("hpd", "stop")
    fill(bench, small_disk / "big")
    bench.touch("go")
    until(lambda: not bench.titled("train.py"))
    assert "nearly full" in bench.start()
    until(lambda: bench.status(study)["counts"] == {"completed": 1})
    bench.ctl("rm", hog["id"])
    bench.ctl("wait", study["id"])
    assert [(t["value"], len(t["attempts"])) for t in bench.trials(study)] == [(1999, 1)] * 3


def test_a_trial_that_meets_a_full_disk_runs_again_once_there_is_room(bench, small_disk):
    bench.start()
    study = bench.submit(
        """
        import os, pathlib
        open("began", "w").write("1")
        wait_for("go")
        pathlib.Path(os.environ["HPD_TRIAL_DIR"], "model").write_bytes(bytes(2**24))
        """
    )
    bench.read("began")
    fill(bench, small_disk / "big")
    bench.touch("go")
    until(lambda: bench.status(study)["counts"] == {"waiting": 1})
    bench.run("rm", small_disk / "big")
    bench.ctl("wait", study["id"])
    assert [x["outcome"] for x in bench.trials(study)[0]["attempts"]] == [
        "interrupted",
        "completed",
    ]


def test_the_study_that_fills_the_disk_can_be_cancelled_and_removed(bench, small_disk):
    bench.start()
    study = bench.submit(
        """
        import contextlib, hpd, os, time
        file = open(os.environ["HPD_TRIAL_DIR"] + "/model", "wb", buffering=0)
        while True:
            try:
                file.write(bytes(65536))
            except OSError:
                open("full", "w").write("1")
                hpd.report({f"m{x}": time.time() for x in range(900)})
                hpd.report(loss=1)
                time.sleep(0.01)
        """,
        run_cap=2,
    )
    bench.read("full")
    until(lambda: "nearly full" in bench.start())
    assert bench.json("cancel", study["id"])["counts"] == {"cancelled": 2}
    bench.ctl("rm", study["id"])
    bench.ctl("submit", "--wait", "--", "true")


def test_a_running_trial_and_a_drain_outlast_a_locked_database(hpd):
    script = "import hpd; wait_for('report'); hpd.report(loss=1); wait_for('go')"
    study = hpd.submit(script, metric="loss", run_cap=3, max_concurrent=2)
    until(lambda: hpd.status(study)["counts"] == {"running": 2})
    stopping = hpd.spawn("hpd", "stop", "--drain")
    assert "Waiting for 2" in stopping.stderr.readline()
    with contextlib.closing(sqlite3.connect(hpd.home / "hpd.db")) as intruder:
        intruder.execute("BEGIN IMMEDIATE")
        hpd.touch("report")
        until(lambda: "Close whatever else" in (hpd.status(study)["reason"] or ""))
        hpd.touch("go")
    assert stopping.wait() == 0
    assert hpd.query("SELECT state FROM trials") == [("completed",)] * 2
    assert hpd.query("SELECT value FROM reports") == [(1,)] * 2


def test_while_writes_fail_requests_are_refused_and_results_wait(hpd):
    study = hpd.submit(
        "import hpd; open('began', 'w').write('1'); wait_for('go'); hpd.report(loss=4)",
        metric="loss",
        run_cap=2,
        max_concurrent=1,
    )
    hpd.read("began")
    waiter, daemon = hpd.spawn("hpctl", "wait", "1"), hpd.daemon()
    daemon.rlimit(psutil.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    assert "Nothing was done" in hpd.refusal("submit", "--", "true")
    assert "Nothing was done" in hpd.refusal("cancel", "1")
    hpd.touch("go")
    until(lambda: not hpd.titled("hpd shim"))
    (shown,) = hpd.json("ls")
    assert shown["counts"] == {"running": 1}
    assert "cannot be written" in shown["reason"]
    daemon.rlimit(psutil.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert waiter.wait() == 0
    assert [(t["value"], len(t["attempts"])) for t in hpd.trials(study)] == [(4, 1)] * 2
    assert hpd.daemon() == daemon
    assert hpd.json("submit", "--", "true")["id"] == 2


@pytest.mark.long
def test_a_study_of_many_reports_can_be_removed_from_a_full_disk(bench, small_disk):
    bench.start()
    script = """
    import hpd
    for step in range(60):
        hpd.report({f"{'m' * 150}{x}": step for x in range(900)}, step=step)
    """
    bench.submit(script, wait=True, run_cap=2)
    bench.run("hpd", "stop")
    bench.start()
    assert int(bench.run("stat", "-c%s", bench.home / "hpd.db").stdout) > 2**24
    fill(bench, small_disk / "big")
    bench.ctl("rm", 1)
    count = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute(sys.argv[2]))"
    left = "python", "-c", count, bench.home / "hpd.db", "SELECT count(*) FROM reports"
    until(lambda: bench.run(*left).stdout == "(0,)\n")


def test_studies_that_save_keep_to_half_of_the_disk_between_them(bench, small_disk):
    bench.start()
    script = """
    import hpd
    wait_for(f"go-{hpd.params()['x']}")
    with hpd.checkpoint(0) as folder:
        (folder / "weights").write_bytes(bytes(5 * 2**20))
    hpd.report(step=0, loss=hpd.params()["x"])
    """
    study = {"method": "grid", "metric": "loss", "max_concurrent": 1}
    for _ in range(3):
        bench.submit(script, **study, parameters={"x": [0, 1, 2, 3]})
    half = sum(x["checkpoints_budget"] for x in bench.json("ls"))
    assert 30 * 2**20 < half < 45 * 2**20
    for x in range(3):
        bench.touch(f"go-{x}")
    until(lambda: all(x["counts"].get("completed") == 3 for x in bench.json("ls")))
    until(lambda: sum(x["checkpoints_size"] for x in bench.json("ls")) <= half)
    assert all(x["best"]["checkpoint"] and x["state"] == "running" for x in bench.json("ls"))
