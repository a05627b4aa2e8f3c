"""The daemon is killed at each step between deciding, recording, acting and acknowledging."""

import json

import pytest

from tests.support.bench import is_alive, until

SCRIPT = """
import hpd
x = hpd.params()["x"]
with open("runs", "a") as runs:
    runs.write(f"{x}\\n")
hpd.report(step=0, loss=x + 1)
hpd.report(step=1, loss=x)
"""
STUDY = {"command": "python train.py", "method": "grid", "metric": "loss"}
STEPS = ("decided", "recorded", "performed")


def through_a_death(bench, point, *command):
    """Gives the command's JSON, which only the second daemon can have answered with."""
    bench.start(env={"HPD_FAIL_AT": point})
    doomed = bench.daemon()
    client = bench.spawn("hpctl", *command[:1], "--json", *command[1:])
    until(lambda: not is_alive(doomed.pid))
    bench.start()
    out, err = client.communicate()
    assert client.returncode == 0, err
    return json.loads(out)


@pytest.mark.parametrize(
    "point",
    [
        *(f"{step} {what}" for what in ("NewStudy", "SaveReport", "Retire") for step in STEPS),
        *(f"{step} Release" for step in STEPS),
        *(f"{step} Order" for step in ("sending", "half sent", "sent")),
        "acknowledging Submit",
    ],
)
def test_a_study_runs_each_trial_once(bench, point):
    bench.write("train.py", SCRIPT)
    bench.write("s.json", json.dumps(STUDY | {"parameters": {"x": [0, 1, 2]}, "max_concurrent": 2}))
    study = through_a_death(bench, point, "submit", "s.json", "--wait")
    assert [(x["id"], x["state"]) for x in bench.json("ls")] == [(1, "completed")]
    assert sorted(bench.read("runs").split()) == ["0", "1", "2"]
    assert [trial["value"] for trial in bench.trials(study)] == [0, 1, 2]
    assert bench.query("SELECT trial, step, value FROM reports ORDER BY 1, 2") == [
        (x, step, x + 1 - step) for x in range(3) for step in (0, 1)
    ]
    assert list((bench.home / "running").iterdir()) == []
    assert [path.name for path in (bench.home / "studies").iterdir()] == ["1"]


@pytest.mark.parametrize("step", STEPS)
def test_a_search_draws_what_it_would_have_drawn(bench, step):
    search = STUDY | {"method": "bayes", "parameters": {"x": {"min": 0.0, "max": 1.0}}}
    bench.write("train.py", SCRIPT)
    bench.write("s.json", json.dumps(search | {"run_cap": 3, "seed": 5, "max_concurrent": 1}))
    disturbed = through_a_death(bench, f"{step} Launch", "submit", "s.json", "--wait")
    calm = bench.json("submit", "s.json", "--wait")
    runs = bench.read("runs").split()
    assert runs[:3] == runs[3:] == [str(trial["value"]) for trial in bench.trials(disturbed)]
    assert calm["best"]["params"] == disturbed["best"]["params"]


@pytest.mark.parametrize("point", ["decided Receipt", "recorded Receipt", "acknowledging Extend"])
def test_an_extension_counts_once(hpd, point):
    hpd.study(SCRIPT, **STUDY, parameters={"x": list(range(9))}, run_cap=1)
    hpd.run("hpd", "stop")
    assert through_a_death(hpd, point, "extend", "1", "--trials=2")["planned"] == 3
    assert hpd.json("wait", "1")["counts"] == {"completed": 3}


@pytest.mark.parametrize("point", ["decided Receipt", "recorded Receipt", "acknowledging Retry"])
def test_a_retry_counts_once(hpd, point):
    hpd.study("open('runs', 'a').write('x'); exit(1)", status=1)
    hpd.run("hpd", "stop")
    through_a_death(hpd, point, "retry", "1")
    hpd.ctl("wait", "1", status=1)
    assert hpd.read("runs") == "xx"


@pytest.mark.parametrize("point", [*(f"{step} Stop" for step in STEPS), "acknowledging Cancel"])
def test_a_cancelled_trial_is_ended(hpd, point):
    hpd.submit("import os; open('pid', 'w').write(str(os.getpid())); wait_for('never')")
    pid = hpd.read("pid")
    hpd.run("hpd", "stop")
    assert through_a_death(hpd, point, "cancel", "1")["counts"] == {"cancelled": 1}
    assert not is_alive(pid)


@pytest.mark.parametrize("point", ["hidden Receipt", "acknowledging Remove"])
def test_removing_by_name_removes_one_study(hpd, point):
    (hpd.work / "inner").mkdir()
    for folder in (hpd.work / "inner", hpd.work):  # once the second is gone, it means the first
        hpd.ctl("submit", "--wait", "--name=twin", "--", "true", cwd=folder)
    hpd.run("hpd", "stop")
    assert through_a_death(hpd, point, "rm", "twin")["id"] == 2
    assert [study["id"] for study in hpd.json("ls")] == [1]
    until(lambda: [path.name for path in (hpd.home / "studies").iterdir()] == ["1"])


def test_a_removal_that_is_cut_off_is_finished_by_the_next_daemon(hpd):
    script = """
    import hpd
    for step in range(20):
        hpd.report({f"m{x}": x for x in range(600)}, step=step)
    """
    hpd.study(script)
    kept = hpd.study("print('loss=1')", metric="loss")
    hpd.run("hpd", "stop")
    hpd.start(env={"HPD_FAIL_AT": "deleted a batch Removals"})
    doomed, client = hpd.daemon(), hpd.spawn("hpctl", "rm", 1)
    until(lambda: not is_alive(doomed.pid))
    ((left,),) = hpd.query("SELECT count(*) FROM reports WHERE study = 1")
    assert 0 < left < 12_000
    hpd.start()
    client.communicate()
    assert client.returncode == 0
    assert [study["id"] for study in hpd.json("ls")] == [2]
    for table in ("reports", "trials", "code", "progress"):
        until(lambda table=table: hpd.query(f"SELECT DISTINCT study FROM {table}") == [(2,)])
    assert not (hpd.home / "studies/1").exists()
    assert hpd.json("trials", 2) == kept
