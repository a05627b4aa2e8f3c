"""Starting and stopping the daemon, and what it keeps across that."""

import fcntl
import os
import signal
import sqlite3
import stat
import time

import msgspec
import pytest

from hpd.protocol import framing
from hpd.protocol.home import is_locked, take_lock
from hpd.protocol.messages import VERSION, Answer, Envelope
from hpd.trial import sockets
from tests.support.bench import is_alive, until


def test_without_a_daemon_the_client_exits_3_and_says_how_to_start_one(bench):
    result = bench.ctl("ls", "--json", status=3)
    assert "hpd start" in result.stderr
    assert result.stdout == ""


def test_racing_starts_give_one_daemon(bench):
    starts = [bench.spawn("hpd", "start", "--gpus=none") for _ in range(4)]
    outputs = [start.communicate()[0] for start in starts]
    assert [start.returncode for start in starts] == [0] * 4
    assert sum("already running" in output for output in outputs) == 3
    assert len(bench.processes()) == 1


def test_a_process_that_only_looks_at_the_lock_does_not_pass_for_a_daemon(tmp_path, monkeypatch):
    path = str(tmp_path / "hpd.lock")
    with open(path, "w") as look:
        fcntl.flock(look, fcntl.LOCK_SH)  # as `is_locked` does, for a moment
        monkeypatch.setattr(time, "sleep", lambda seconds: look.close())
        lock = take_lock(path)
    assert is_locked(path)
    assert take_lock(path) is None
    os.close(lock)
    assert not is_locked(path)


def test_a_second_start_does_not_pretend_to_apply_its_options(hpd):
    assert "hpd stop" in hpd.run("hpd", "start", "--cpus=3", status=2).stderr
    assert "already running" in hpd.run("hpd", "start", "--foreground", status=2).stderr
    assert hpd.json("ls") == []


def test_a_database_that_cannot_be_opened_ends_with_a_status_that_systemd_retries(bench):
    (bench.home / "hpd.db").mkdir(parents=True)
    result = bench.run("hpd", "start", "--foreground", "--gpus=none", status=1)
    assert "hpd: Cannot open" in result.stderr


def test_stop_leaves_no_process(hpd):
    hpd.study("print('loss=1')", metric="loss", parameters={"x": [1, 2]}, run_cap=2)
    hpd.ctl("submit", "--wait", "--", "true")
    hpd.run("hpd", "stop")
    until(lambda: not hpd.processes(), 5)
    assert list((hpd.home / "running").iterdir()) == []
    assert "No daemon" in hpd.run("hpd", "stop").stdout


def test_the_default_home_follows_xdg(bench):
    env = {"HPD_HOME": "", "XDG_STATE_HOME": str(bench.work)}
    try:
        assert f"home {bench.work}/hpd)" in bench.start(env=env)
        assert bench.json("ls", env=env) == []
        bench.ctl("ls", status=3)
    finally:
        bench.run("hpd", "stop", env=env)


def test_a_long_home_with_spaces_works_and_is_private(bench):
    bench.home = bench.home / ("a long name " * 12).strip()
    bench.start()
    (trial,) = bench.study("import hpd; hpd.report(loss=2)", metric="loss")
    assert trial["value"] == 2
    for path in (bench.home, bench.home / "hpd.sock", bench.home / "hpd.db"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_each_grid_point_runs_once_across_a_restart(hpd, how):
    """Eight run at once. Half of them end while no daemon is there, and the rest are adopted."""
    study = hpd.submit(
        """
        import hpd
        x = hpd.params()["x"]
        with open("runs", "a") as runs:
            runs.write(f"{x}\\n")
        wait_for("first" if x < 4 else "second")
        hpd.report(loss=x * x)
        """,
        method="grid",
        metric="loss",
        parameters={"x": list(range(12))},
    )
    until(lambda: len(hpd.read("runs").split()) == 8)
    if how == "stop":
        hpd.run("hpd", "stop")
    else:
        hpd.daemon().kill()
    hpd.touch("first")
    until(lambda: len(hpd.titled("train.py")) == 4)
    hpd.start()
    until(lambda: hpd.status(study)["counts"] == {"completed": 4, "running": 8})
    hpd.touch("second")
    hpd.ctl("wait", study["id"])
    assert sorted(map(int, hpd.read("runs").split())) == list(range(12))
    assert [(t["value"], len(t["attempts"])) for t in hpd.trials(study)] == [
        (x * x, 1) for x in range(12)
    ]


def test_a_trial_that_died_with_the_machine_runs_again(hpd):
    study = hpd.submit(
        "open('began', 'w').write('1'); wait_for('go'); print('loss=3')", metric="loss"
    )
    hpd.read("began")
    hpd.close()
    hpd.touch("go")
    hpd.start()
    assert hpd.json("wait", study["id"])["best"]["value"] == 3
    assert [x["outcome"] for x in hpd.trials(study)[0]["attempts"]] == ["interrupted", "completed"]


def test_when_a_shim_is_killed_its_processes_go_and_the_trial_runs_again(hpd):
    study = hpd.submit(
        """
        import os, subprocess
        if os.environ["HPD_ATTEMPT"] == "0":
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            with open("pids", "w") as file:
                file.write(f"{os.getppid()} {os.getpid()} {child.pid}")
            child.wait()
        """
    )
    shim, *others = hpd.read("pids").split()
    os.kill(int(shim), signal.SIGKILL)
    hpd.ctl("wait", study["id"])
    assert not any(map(is_alive, others))
    assert [x["outcome"] for x in hpd.trials(study)[0]["attempts"]] == ["interrupted", "completed"]


def test_a_trial_that_always_kills_its_shim_fails_in_the_end(hpd):
    (trial,) = hpd.study("import os, time; os.kill(os.getppid(), 9); time.sleep(600)", status=1)
    assert trial["reason"] == "interrupted 3 times: its shim was killed"


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"\xff" * 8, "over the limit"),
        (b"\0\0\0\1\xc1", "cannot read"),
        (framing.encode(Envelope(VERSION + 1, msgspec.Raw(b"\xc0"))), f"protocol {VERSION}"),
    ],
)
def test_a_garbled_or_newer_client_is_refused_and_delays_nobody(hpd, data, complaint):
    path = str(hpd.home / "hpd.sock")
    with sockets.connect(path), sockets.connect(path) as line:
        line.sendall(data)
        assert complaint in framing.read(line.makefile("rb"), Answer).text
        assert hpd.json("ls") == []


def test_a_study_is_on_disk_before_it_is_acknowledged(hpd):
    study = hpd.submit("wait_for('go')", name="kept")
    hpd.close()
    db = sqlite3.connect(hpd.home / "hpd.db")
    assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
    assert db.execute("SELECT id, name FROM studies").fetchall() == [(study["id"], "kept")]
    db.close()


def test_more_clients_than_descriptors_harm_neither_the_daemon_nor_its_trials(bench):
    bench.run("sh", "-c", "ulimit -n 64; hpd start --gpus=none")
    study = bench.submit("open('began', 'w').write('1'); wait_for('go')", run_cap=4)
    bench.read("began")
    crowd = [sockets.connect(str(bench.home / "hpd.sock")) for _ in range(100)]
    bench.touch("go")
    until(lambda: "study 1 is over" in (bench.home / "hpd.log").read_text())
    for line in crowd:
        line.close()
    assert bench.status(study)["counts"] == {"completed": 4}
