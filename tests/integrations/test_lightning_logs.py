"""Every row that a trial's loggers write is kept, in a folder of that trial's alone."""

import csv
import shutil
from pathlib import Path

import pytest

from tests.support.bench import ROOT, until

HEAD = """
import argparse, csv, glob, os
import pytorch_lightning as pl
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from lightning_model import Model

class Mark(pl.Callback):
    def on_train_batch_start(self, trainer, model, *_):
        model.log("scale", model.hparams.scale)
        if trainer.global_step == 3 and os.path.exists("hold"):
            open(f"holds {model.hparams.scale:g}", "w").close()
            wait_for("go")

def fit(scale, logger):
    trainer = pl.Trainer(max_epochs=3, logger=logger, log_every_n_steps=1, callbacks=[Mark()])
    trainer.fit(Model(scale))
    return trainer.callback_metrics["val_loss"].item()
"""


@pytest.fixture
def hpd(offline):
    shutil.copy(ROOT / "tests/integrations/scripts/lightning_model.py", offline.work)
    return offline


def rows(path):
    found = csv.DictReader(Path(path).read_text().splitlines())
    return [(int(x["step"]), float(x["scale"])) for x in found if x["scale"]]


def whole(scale):
    return [(step, scale) for step in range(6)]


def test_paused_trials_go_on_in_their_own_logs(hpd):
    body = """
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
x = parser.parse_args().x
loggers = [CSVLogger("logs"), CSVLogger(".", "fixed", "v1"), CSVLogger(".", ""), CSVLogger("logs")]
fit(x, [*loggers, TensorBoardLogger("board")])
latest = max(glob.glob("logs/lightning_logs/version_*"))
for folder in [loggers[0].log_dir, latest, "fixed/v1", "version_0"]:
    with open(f"{folder}/metrics.csv") as file:
        assert [float(row["scale"]) for row in csv.DictReader(file) if row["scale"]] == [x] * 6
    with open(f"{folder}/plot.svg", "w") as file:
        file.write(str(x))
"""
    (mine := hpd.work / "logs/lightning_logs/version_4").mkdir(parents=True)
    (mine / "metrics.csv").write_text("step,scale\n0,9\n")
    hpd.touch("hold")
    grid = {"method": "grid", "parameters": {"x": [1, 2]}, "resources": {"cpus": 0.25}}
    study = hpd.submit(HEAD + body, metric="val_loss", **grid)
    until(lambda: len(list(hpd.work.glob("holds *"))) == 2, 200)
    hpd.ctl("pause", study["id"])
    until(lambda: len(list(hpd.home.glob("running/*.pause"))) == 2)
    hpd.touch("go")
    until(lambda: hpd.status(study)["state"] == "paused", 200)
    hpd.ctl("resume", study["id"])
    hpd.ctl("wait", study["id"])
    folders = ["fixed/v1", "version_0", *(f"logs/lightning_logs/version_{x}" for x in (5, 6))]
    for trial in hpd.trials(study):
        own, x = Path(trial["dir"]), trial["params"]["x"]
        assert (trial["state"], len(trial["attempts"])) == ("completed", 2)
        found = {str(path.parent.relative_to(own)): rows(path) for path in own.rglob("*.csv")}
        assert found == dict.fromkeys(folders, whole(x))
        assert [float((own / name / "plot.svg").read_text()) for name in folders] == [x] * 4
        assert len(list(own.glob("board/lightning_logs/version_0/events.*"))) == 2
    assert {x: rows(x) for x in hpd.work.rglob("*.csv")} == {mine / "metrics.csv": [(0, 9)]}


def test_a_scripts_own_search_leaves_a_version_for_each_trial(hpd):
    body = """
import optuna

def objective(trial):
    trial.suggest_float("x", 0, 1)
    return fit(trial.number + 1.0, CSVLogger("logs"))

optuna.create_study().optimize(objective, n_trials=2)
"""
    hpd.write("train.py", HEAD + body)
    assert len(hpd.trials(hpd.json("submit", "--wait", "--", "python", "train.py"))) == 2
    found = {x.name: rows(x / "metrics.csv") for x in hpd.work.glob("logs/lightning_logs/*")}
    assert found == {"version_0": whole(1), "version_1": whole(2)}


@pytest.mark.long
def test_fabrics_logger_keeps_the_rows_of_a_lone_trials_failed_attempt(hpd):
    script = """
        import os
        from lightning.fabric.loggers import CSVLogger
        logger, attempt = CSVLogger("logs", version="v1"), int(os.environ["HPD_ATTEMPT"])
        logger.log_metrics({"scale": attempt}, 0)
        logger.save()
        assert attempt
    """
    study = hpd.submit(script, method="grid", parameters={"x": [1]})
    hpd.ctl("wait", study["id"], status=None)
    hpd.ctl("retry", study["id"])
    hpd.ctl("wait", study["id"])
    found = hpd.work.glob("logs/lightning_logs/v1/*")
    expected = {"before-attempt-1.csv": [(0, 0)], "metrics.csv": [(0, 1)]}
    assert {x.name: rows(x) for x in found} == expected
