"""Runs studies on stand-in cards while the daemon is killed again and again, then checks them."""

import json
import random
import time
from collections import Counter
from itertools import pairwise

from tests.support.bench import until

#: A card's lock is free only if no other trial is on it.
SCRIPT = """
import fcntl, os, time
import card, hpd

x = hpd.params()["x"]
with open("runs", "a") as runs:
    runs.write(f"{os.environ['HPD_STUDY']}.{os.environ['HPD_TRIAL']}\\n")
lock = open(f"card-{card.hold(1000)}", "w")
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
for step in range(3):
    time.sleep(x % 0.3)
    hpd.report(step=step, loss=x * (3 - step))
"""
CARDS = 4
START = ("hpd", "start", "--foreground", "--cpus=8")
HOME_FILES = {
    "hpd.db",
    "hpd.lock",
    "hpd.log",
    "last-path",
    "ballast",
    "studies",
    "runtimes",
    "running",
}


def soak(bench, trials, kills, seed):
    """Half of the trials are a grid, and half a TPE search. Requests come in among the kills."""
    rng, half = random.Random(seed), trials // 2
    bench.write("train.py", SCRIPT)
    common = {"command": "python train.py", "metric": "loss", "run_cap": 1}
    common |= {"resources": {"gpu_memory": "exclusive"}, "seed": seed}
    grid = {"method": "grid", "parameters": {"x": [x / 97 for x in range(half)]}}
    search = {"method": "bayes", "parameters": {"x": {"min": 0.1, "max": 9.0}}}
    daemon = start(bench)
    for name, study in (("grid", grid), ("search", search)):
        bench.write(f"{name}.json", json.dumps(common | study))
        bench.ctl("submit", f"{name}.json")
    fds_before = settled_descriptors(bench)

    clients, planned, busy = [], {"grid": 1, "search": 1}, 0
    for kill in range(kills):
        for name in planned:
            if more := half * (kill + 1) // kills - planned[name]:
                clients.append(
                    (name, more, bench.spawn("hpctl", "extend", name, f"--trials={more}"))
                )
                planned[name] += more
        time.sleep(rng.uniform(0, rng.choice([0.6, 3])))
        busy += bool(bench.titled("hpd shim"))
        daemon.kill()
        assert daemon.wait() == -9
        if rng.random() < 0.1:  # once more, while it is starting
            with bench.spawn(*START) as unlucky:
                time.sleep(rng.uniform(0, 0.5))
                unlucky.kill()
        daemon = start(bench)
    for name, more, client in clients:
        stderr = client.communicate()[1]
        if client.returncode:  # it came while no daemon was there
            assert "No daemon is running" in stderr, stderr
            bench.ctl("extend", name, f"--trials={more}")
    fds_after = settled_descriptors(bench)

    outcomes = check_trials(bench, half)
    assert fds_after == fds_before, "the daemon has leaked descriptors"
    bench.run("hpd", "stop")
    assert daemon.wait() == 0
    until(lambda: not bench.processes(), 10)
    assert {path.name for path in bench.home.iterdir()} - {"hpd.db-wal", "hpd.db-shm"} == HOME_FILES
    assert list((bench.home / "running").iterdir()) == []
    assert len(list((bench.home / "runtimes").iterdir())) == 1
    assert {path.name for path in (bench.home / "studies").iterdir()} == {"1", "2"}
    assert bench.query("PRAGMA integrity_check") == [("ok",)]
    return outcomes, busy


def start(bench):
    with open(bench.work / "daemon.out", "a") as out:
        daemon = bench.spawn(*START, stdout=out, stderr=out)
    until(lambda: daemon.poll() is not None or bench.ctl("gpus", status=None).returncode == 0)
    assert daemon.poll() is None, bench.read("daemon.out")[-2000:]
    return daemon


def settled_descriptors(bench):
    """Counts the daemon's open files once it is idle. Templates are ended first, as they vary."""
    for name in ("grid", "search"):
        bench.ctl("wait", name)
    for template in bench.titled("hpd template"):
        template.kill()
    daemon = bench.daemon()
    until(lambda: len(daemon.children()) == 1)  # the NVML reader
    counts = []
    until(lambda: counts.append(daemon.num_fds()) or len(counts) > 10)
    return min(counts)


def check_trials(bench, half):
    runs = Counter(bench.read("runs").split())
    assert runs == Counter(f"{study}.{x}" for study in (1, 2) for x in range(half)), runs
    outcomes, spans = Counter(), {card: [] for card in range(CARDS)}
    for study in (1, 2):
        trials = bench.json("trials", study)
        assert [x["value"] for x in trials] == [x["params"]["x"] for x in trials], "a wrong value"
        assert len({x["value"] for x in trials}) == half, "a suggestion was repeated"
        query = f"SELECT trial, step, value FROM reports WHERE study = {study} ORDER BY 1, 2"
        assert bench.query(query) == [
            (x["number"], step, x["value"] * (3 - step)) for x in trials for step in range(3)
        ]
        for attempt in (attempt for trial in trials for attempt in trial["attempts"]):
            outcomes[attempt["outcome"] if attempt["started"] else "never started"] += 1
            if attempt["started"]:
                spans[attempt["gpus"][0]].append((attempt["started"], attempt["ended"]))
    for held in map(sorted, spans.values()):
        assert all(a[1] <= b[0] for a, b in pairwise(held)), "a card was leased twice"
    assert outcomes.keys() <= {"completed", "never started"}, outcomes
    return outcomes
