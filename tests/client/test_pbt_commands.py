"""`pause`, `resume` and `ancestry`, and what the other commands show of PBT and checkpoints."""

import csv
import re
import signal
from itertools import pairwise

from hpctl.export.csv_file import write_schedule
from hpctl.export.output_file import OutputFile
from hpctl.pbt_ancestry import Stage
from tests.support.bench import until

#: Its score is the sum of the rates that it was trained with. Step 2 waits for the file `go`.
CLIMB = """
    import json, pathlib, hpd

    start = hpd.last_checkpoint()
    done, score = json.loads(pathlib.Path(start, "state").read_text()) if start else (0, 0.0)
    for step in range(done + 1, 7):
        if step == 2:
            wait_for("go")
        score += hpd.params()["rate"]
        with hpd.checkpoint(step) as folder:
            pathlib.Path(folder, "state").write_text(json.dumps([step, score]).ljust(50_000))
        hpd.report(step=step, score=score)
"""
SCORE = {"name": "score", "goal": "maximize"}
ALONE = {"metric": SCORE, "parameters": {"rate": 1}}
#: The second member trails, then overtakes the first with its checkpoint and twice its rate.
PAIR = {
    "metric": SCORE,
    "parameters": {"rate": {"min": 0.0, "max": 100.0}, "tag": "=1+1"},
    "pbt": {
        "population": 2,
        "interval": 2,
        "quantile": 0.5,
        "resample": 0,
        "factors": [2],
        "initial": [{"rate": 2}, {"rate": 1}],
    },
}


def at_the_gate(hpd, **keys):
    study = hpd.submit(CLIMB, **keys)
    until(lambda: (found := hpd.trials(study)) and all(trial["step"] == 1 for trial in found))
    return study


def read_until(stream, words):
    """The first line that has them."""
    return next(line for line in iter(stream.readline, "") if words in line)


def test_a_dry_run_shows_the_first_members(hpd):
    hpd.write("train.py", "")
    hpd.write(
        "s.yaml",
        """
        command: python train.py
        metric: loss
        parameters: {lr: {min: 0.0, max: 1.0}, layers: [2, 4]}
        pbt: {population: 2, interval: 5, initial: [{lr: 0.5, layers: 4}]}
        """,
    )
    found = hpd.json("submit", "s.yaml", "--dry-run")
    assert (found["method"], len(found["samples"])) == ("pbt", 2)
    assert found["samples"][0]["command"][2:] == ["--lr=0.5", "--layers=4"]
    assert ["layers is held fixed" in note for note in found["notes"]] == [True]


def test_the_ancestry_of_the_best_trial_accounts_for_its_score(hpd):
    study = at_the_gate(hpd, **PAIR)
    until(lambda: [trial["step"] for trial in hpd.trials(study)] == [1, 1])
    assert "trial 0 of study 1 (study), the leader so far" in hpd.ctl("ancestry", 1).stdout
    waiter = hpd.spawn("hpctl", "wait", 1)
    assert "0 rounds, 0/2 trials" in waiter.stderr.readline()
    hpd.touch("go")
    waiter.communicate()

    best, stages = hpd.json("best", 1), hpd.json("ancestry", 1)
    assert [x["params"]["rate"] for x in stages] == [2, 4, 8]
    assert (stages[0]["from_step"], stages[-1]["trial"]) == (0, best["number"])
    assert all(a["to_step"] == b["from_step"] for a, b in pairwise(stages))
    assert sum(x["params"]["rate"] * (x["to_step"] - x["from_step"]) for x in stages) == 28
    assert best["value"] == 28
    assert [x["trial"] for x in hpd.json("ancestry", 1, 1)] == [1]

    assert re.search(r"\n2 +1 +2 +4 +rate=4 tag==1\+1\n", hpd.ctl("ancestry", 1).stdout)
    assert re.search(r"MEMBER +PARENT.*\n2 +1 +0 at step 2 ", hpd.ctl("trials", 1).stdout, re.S)
    assert re.search(r"\npbt +\d rounds\n", hpd.ctl("status", 1).stdout)
    assert "hpctl ancestry 1" in hpd.ctl("best", 1).stdout
    assert "Wrote 3 rows" in hpd.ctl("ancestry", 1, "-o", "schedule.csv").stdout
    assert list(csv.reader(hpd.read("schedule.csv").splitlines()))[:2] == [
        ["trial", "member", "from_step", "to_step", "rate", "tag"],
        ["0", "0", "0", "2", "2.0", "'=1+1"],
    ]
    assert "no trial 99" in hpd.refusal("ancestry", 1, 99)
    assert "ends in .csv" in hpd.refusal("ancestry", 1, "-o", "train.py")
    assert "No such file or directory" in hpd.refusal("ancestry", 1, "-o", "gone/a.csv")


def test_ancestry_asks_for_a_trial_where_none_leads(hpd):
    hpd.submit(command=["false"], metric="loss", wait=True, status=1)
    assert "name a trial" in hpd.refusal("ancestry", 1)
    assert hpd.json("ancestry", 1, 0)[0]["to_step"] is None


def test_no_cell_of_a_schedule_is_a_formula(tmp_path):
    params = {"=a": "+b", "trial": -1.5, "g": {"x": " @c", "y": "\tq", "z": ["-d"]}, "e": "a;=b"}
    path = tmp_path / "schedule.csv"
    write_schedule([Stage(0, 0, 0, None, params)], OutputFile(path, [".csv"], "", force=False))
    header, row = csv.reader(path.read_text().splitlines())
    assert header[4:] == ["'=a", "params.trial", "g.x", "g.y", "g.z", "e"]
    assert row[3:] == ["", "'+b", "-1.5", "' @c", "'\tq", '["-d"]', "a;=b"]
    assert '"a;=b"' in path.read_text()


def test_a_study_pauses_at_its_next_checkpoint_while_wait_goes_on(hpd):
    study = at_the_gate(hpd, **ALONE, checkpoints={"max_size": "10MiB"})
    assert hpd.ctl("pause", 1).stdout.startswith("Pausing study 1")
    pausing = hpd.status(study)
    assert (pausing["state"], bool(pausing["reason"])) == ("running", True)
    waiter, pauser = hpd.spawn("hpctl", "wait", 1), hpd.spawn("hpctl", "pause", 1, "--wait")
    assert "next checkpoint" in pauser.stderr.readline()
    hpd.touch("go")
    assert pauser.communicate()[0].startswith("Paused study 1")
    assert read_until(waiter.stderr, "study 1 (study) is paused")
    assert [(x["state"], x["step"]) for x in hpd.trials(study)] == [("paused", 2)]
    shown = hpd.ctl("status", 1).stdout
    assert re.search(r"disk +[\d.]+ KiB in checkpoints and files, of a budget of 10 MiB", shown)

    assert "such as 6GiB" in hpd.refusal("resume", 1, "--max-size", "20")
    assert hpd.json("resume", 1, "--max-size", "20MiB")["checkpoints_budget"] == 20 * 2**20
    assert "best: score=6" in waiter.communicate()[0]
    assert waiter.returncode == 0
    assert "RETRIED" not in hpd.ctl("trials", 1).stdout


def test_waiting_for_a_pause_ends_with_ctrl_c_a_resume_or_the_study(hpd):
    study = hpd.submit("wait_for('go')")
    until(lambda: hpd.status(study)["state"] == "running")

    def pause():
        pauser = hpd.spawn("hpctl", "pause", 1, "--wait")
        assert "Pausing" in pauser.stderr.readline()
        return pauser

    pauser = pause()
    pauser.send_signal(signal.SIGINT)
    assert ("Detached" in pauser.communicate()[1], pauser.returncode) == (True, 130)
    pauser = pause()
    assert hpd.ctl("resume", 1).stdout.startswith("Resumed study 1")
    assert "was resumed" in pauser.communicate()[0]
    pauser = pause()
    hpd.touch("go")
    assert ("1 completed" in pauser.communicate()[0], pauser.returncode) == (True, 0)


def test_following_a_jobs_output_tells_of_a_pause(hpd):
    hpd.write("train.py", CLIMB.replace('hpd.params()["rate"]', "1"))
    follower = hpd.spawn("hpctl", "submit", "--wait", "--", "python", "train.py")
    until(lambda: hpd.json("ls") and [x["step"] for x in hpd.json("trials", 1)] == [1])
    hpd.ctl("pause", 1)
    hpd.touch("go")
    assert read_until(follower.stderr, "study 1 (train) is paused")
    hpd.ctl("resume", 1)
    follower.communicate()
    assert follower.returncode == 0
