"""Studies with `when` and `formula`, from the file to the reports, through a real daemon."""

import csv
import json

import msgspec
import optuna

import hpctl
from hpctl.charts import importance
from hpctl.charts.ranking import Ranking
from hpctl.export import study_data
from hpctl.top.trial_list import TrialList
from hpd.model.footprint import Observation
from hpd.profiling.memory_model import MemoryModel
from hpd.protocol.views import TrialRow, TrialView

SCRIPT = """
    import argparse, os, sys

    parser = argparse.ArgumentParser()
    parser.add_argument("--optimizer", required=True)
    parser.add_argument("--momentum", type=float)
    parser.add_argument("--alpha", type=int, required=True)
    args = parser.parse_args()
    assert (args.momentum is None) == (args.optimizer == "adam")
    assert not os.path.exists("broken") or args.alpha == 16
    print(f"loss: {abs(args.alpha - 32) + (args.momentum or 0.7)}")
"""
COMMAND = "python train.py --optimizer ${optimizer} --momentum ${momentum} --alpha=${alpha}"
#: The script is never given `r`, which has its effect through `alpha`.
SPACE = {
    "optimizer": ["adam", "sgd"],
    "momentum": {"values": [0.8, 0.9], "when": {"optimizer": "sgd"}},
    "r": [8, 16],
    "alpha": {"formula": "2 * r"},
}
POINTS = [
    {"optimizer": optimizer, **momentum, "r": r, "alpha": 2 * r}
    for optimizer, momentum in [
        ("adam", {}),
        ("sgd", {"momentum": 0.8}),
        ("sgd", {"momentum": 0.9}),
    ]
    for r in (8, 16)
]


def test_a_grid_runs_each_point_once_across_a_restart_and_is_reported(hpd, monkeypatch):
    hpd.touch("broken")
    keys = {"command": COMMAND, "metric": "loss", "method": "grid", "parameters": SPACE}
    study = hpd.submit(SCRIPT, wait=True, run_cap=4, **keys)
    assert {x["state"] for x in hpd.trials(study)} == {"completed", "failed"}
    hpd.kill_daemon()
    (hpd.work / "broken").unlink()
    hpd.start()
    assert "The grid has 6 points" in hpd.refusal("extend", study["id"], "--trials", 3)
    hpd.ctl("extend", study["id"], "--trials", 2)
    hpd.ctl("retry", study["id"])
    hpd.ctl("wait", study["id"])
    trials = hpd.trials(study)
    assert sorted(json.dumps(x["params"]) for x in trials) == sorted(map(json.dumps, POINTS))
    assert {x["state"] for x in trials} == {"completed"}
    best = hpd.json("best", study["id"])
    assert best["command"][2:] == ["--optimizer", "adam", "--alpha=32"]

    for name in ("out.csv", "out.db"):
        hpd.ctl("export", study["id"], "-o", name)
    with open(hpd.work / "out.csv") as file:
        cells = [row["momentum"] for row in csv.DictReader(file)]
    assert cells == [str(x["params"].get("momentum", "")) for x in trials]
    exported = optuna.load_study(study_name="study", storage=f"sqlite:///{hpd.work}/out.db")
    assert [x.params for x in exported.trials] == [x["params"] for x in trials]

    views = [x for x in msgspec.convert(trials, list[TrialView]) if x.params.get("momentum") != 0.9]
    shown = TrialList()
    shown.apply([TrialRow(x.number, x, False, None, [], None) for x in views])
    assert "momentum" in shown.varying  # it has one value here, where it has any

    monkeypatch.setenv("HPD_HOME", str(hpd.home))
    monkeypatch.chdir(hpd.work)
    hpctl.study(study["id"]).report("out.html")
    assert "not set" in (hpd.work / "out.html").read_text()
    shares = importance.importances(Ranking(study_data.read(study["id"])), list(range(6)), 0)
    assert next(iter(shares)) == "r"
    assert shares.keys() == {"r", "optimizer", "momentum"}

    samples = hpctl.dry_run({**keys, "method": "random", "seed": 0}).samples
    assert {("--momentum" in x.command, x.params["optimizer"]) for x in samples} == {
        (False, "adam"),
        (True, "sgd"),
    }


def test_a_formula_without_a_value_fails_its_trial_alone(hpd):
    """The range is too long for each of its values to be tried at submit."""
    parameters = {"n": {"min": 1, "max": 5000}, "x": {"formula": "6 / (n - 2)"}}
    study = hpd.submit(command="echo", parameters=parameters, method="grid", run_cap=3, wait=True)
    trials = hpd.trials(study)
    assert [x["state"] for x in trials] == ["completed", "failed", "completed"]
    assert trials[1]["reason"] == "the formula of x, `6 / (n - 2)` divides by zero where n is 2"
    assert hpd.log(study, 2).strip() == "--n=3 --x=6"


def test_clones_run_with_formulas_that_follow_their_new_values(hpd):
    script = """
        import hpd

        params, start = hpd.params(), hpd.last_checkpoint()
        assert params["head"] == 10 * params["lr"] and ("rate" in params) == params["decay"]
        for step in range(int((start / "step").read_text()) + 1 if start else 1, 4):
            with hpd.checkpoint(step) as folder:
                (folder / "step").write_text(str(step))
            hpd.report(step=step, loss=params["lr"])
    """
    parameters = {
        "lr": {"min": 0.1, "max": 1.0},
        "head": {"formula": "10 * lr"},
        "decay": [True, False],
        "rate": {"min": 0.1, "max": 0.9, "when": {"decay": True}},
    }
    pbt = {"population": 2, "interval": 1}
    trials = hpd.study(script, metric="loss", parameters=parameters, pbt=pbt, seed=0)
    assert {x["state"] for x in trials} == {"completed", "pruned"}
    assert len({x["params"]["head"] for x in trials}) > 2


def test_memory_is_not_predicted_across_a_switch_but_follows_a_conditional_size():
    full = Observation({"peft": False}, 8 * 2**30)
    small = Observation({"peft": True, "rank": 8}, 2**30)
    assert MemoryModel([small], {"peft"}).predict(full.params) is None
    assert MemoryModel([full, small], {"peft"}).predict({"peft": True, "rank": 512}) > 2 * 2**30
