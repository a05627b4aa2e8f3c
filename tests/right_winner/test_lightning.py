"""What a LightningModule logs is reported in series, and the model that is named has scored it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.bench import ROOT, until

HEAD = """
import argparse, glob, json, os, torch
import pytorch_lightning as pl
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader
from lightning_model import NINES, ONES, Model

parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float, default=1)
parser.add_argument("--way")
args = parser.parse_args()
x, way = args.x, args.way

def make(*callbacks, **options):
    quiet = {"logger": False, "enable_model_summary": False, "callbacks": list(callbacks)}
    return pl.Trainer(**{"max_epochs": 4, **quiet, **options})

def fit(model, *callbacks, ckpt_path=None, **options):
    trainer = make(*callbacks, **options)
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer
"""
LOSSES = [5, 3, 1, 2, 4, 6, 7]  # as in lightning_model.py
LONG = pytest.mark.long
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def hpd(offline):
    shutil.copy(ROOT / "tests/integrations/scripts/lightning_model.py", offline.work)
    return offline


def grid(metric="val_loss", **parameters):
    return {"method": "grid", "metric": metric, "parameters": parameters}


def score(path):
    saved = torch.load(path)
    return saved["hyper_parameters"]["scale"] * LOSSES[int(saved["state_dict"]["weight"]) // 2]


def reports(hpd, name, trial):
    where = f"name = '{name}' AND trial = {trial}"
    return sorted(hpd.query(f"SELECT step, value FROM reports WHERE {where}"))


@pytest.mark.parametrize(
    "library", ["lightning.pytorch", pytest.param("pytorch_lightning", marks=LONG)]
)
def test_trials_are_ranked_by_their_own_validation(hpd, library):
    model = hpd.work / "lightning_model.py"
    model.write_text(model.read_text().replace("pytorch_lightning", library))
    body = """
model = Model(x)
make().validate(model)
trainer = fit(model, max_epochs=2, log_every_n_steps=3)
trainer.validate(model, DataLoader(NINES))
trainer.test(model)
"""
    script = HEAD.replace("pytorch_lightning", library) + body
    best = hpd.submit(script, wait=True, **grid(x=[4e-4, 1e-4]))["best"]
    assert (best["number"], best["value"]) == (1, pytest.approx(1e-4))
    assert {name: x for name, x in best["metrics"].items() if "_loss" in name} == pytest.approx(
        {
            "train_loss": 103,
            "val_loss": 1e-4,
            "val_loss [data set 1, before training]": 5e-4,
            "val_loss [data set 2]": 9e-4,
            "test_loss": 9e-4,
        }
    )
    assert [step for step, _ in reports(hpd, "val_loss", 1)] == [2, 4]
    assert reports(hpd, "train_loss", 1) == [(2, 101), (3, 102), (4, 103)]
    assert score(best["checkpoint"]) == 1e-4


#: What a script does, and the validation loss of the model that it is left with.
WAYS = {
    "default": ("fit(model)", 4),
    "top_k": ("fit(model, best(save_top_k=2, save_last=True)).test(ckpt_path='best')", 1),
    "fixed": ("fit(model, best(dirpath='saved', filename='best', save_weights_only=True))", 1),
    "logger": ("fit(model, best(save_last='link'), logger=CSVLogger('logs'))", 1),
    "steps": ("fit(model, ModelCheckpoint(every_n_train_steps=2))", 4),
    "two": ("fit(model, ModelCheckpoint(monitor='train_loss'), best())", 1),
    "last_again": ("fit(model, best()).validate(model)", 1),
    "best_again": ("fit(model, best()).validate(ckpt_path='best')", 1),
    "restored": ("fit(model, ModelCheckpoint('all', '{step}', save_top_k=-1)); load('all', 6)", 2),
    "tuned": ("Tuner(make()).lr_find(model, num_training=4, update_attr=False); fit(model)", 4),
    "longer": ("t = fit(model, best()); t.fit_loop.max_epochs = 5; t.fit(model)", 1),
    "stages": (
        "fit(model, max_epochs=1).save_checkpoint('one.ckpt'); fit(load('.'), max_epochs=2)",
        2,
    ),
    "continued": (
        "fit(model, ModelCheckpoint('a'), max_epochs=1); fit(Model(), ckpt_path=one('a'))",
        4,
    ),
}
KEEPING = f"""
def best(**options):
    return ModelCheckpoint(monitor="val_loss", **options)

def one(folder):
    return glob.glob(f"{{folder}}/*.ckpt")[0]

def load(folder, step=None):
    return Model.load_from_checkpoint(f"{{folder}}/step={{step}}.ckpt" if step else "one.ckpt")

model = Model(x)
model.lr = 1
exec({ ({way: code for way, (code, _) in WAYS.items()}) }[way])
"""


def test_the_checkpoint_that_is_named_has_scored_the_value(hpd):
    trials = hpd.study(HEAD + KEEPING, **grid(way=list(WAYS)), checkpoints={"keep_best": 99})
    expected = {way: value for way, (_, value) in WAYS.items()}
    assert {x["params"]["way"]: x["value"] for x in trials} == expected
    assert {x["params"]["way"]: score(x["checkpoint"]) for x in trials} == expected
    assert all(x["checkpoint"].startswith(x["dir"]) for x in trials)
    assert not [x for x in trials if "lightning-resume" in x["checkpoint"]]


def test_a_job_of_a_multirun_names_the_checkpoint_that_scored_its_result(hpd):
    body = """
import hydra

@hydra.main(version_base=None)
def main(cfg):
    saver = ModelCheckpoint(monitor="val_loss", save_last=cfg.result != "tested")
    trainer = fit(Model(), saver, max_epochs=5)
    last = trainer.callback_metrics["val_loss"]
    if cfg.result == "tested":
        trainer.test(ckpt_path="best")
    return {"best": saver.best_model_score, "other": 100 * last}.get(cfg.result, last)

main()
"""
    hpd.write("train.py", HEAD.replace("parser.parse_args()", "parser.parse_args([])") + body)
    command = ["python", "train.py", "-m", "+result=best,last,other,tested"]
    best, last, other, tested = hpd.trials(hpd.json("submit", "--wait", "--", *command))
    assert (best["value"], score(best["checkpoint"])) == (1, 1)
    assert last["value"] == 6
    assert last["checkpoint"] is None or score(last["checkpoint"]) == 6
    assert (other["value"], other["checkpoint"]) == (600, None)
    assert (tested["value"], tested["checkpoint"]) == (6, None)


def test_weights_that_are_not_known_to_have_scored_the_value_are_named_with_a_warning(hpd):
    study = hpd.submit(HEAD + "fit(Model(x), max_steps=3)", wait=True, **grid(x=[1]))
    best = hpd.json("best", study["id"])
    assert (best["checkpoint"], best["model_may_differ"]) == (None, True)
    assert best["model"].endswith(".ckpt")


def test_only_the_best_trials_keep_files_and_a_test_score_names_the_tested_one(hpd):
    body = """
saver = ModelCheckpoint("saved", "best", monitor="val_loss", save_last=True)
trainer = fit(Model(x), saver)
trainer.test(Model.load_from_checkpoint("saved/best.ckpt"))
"""
    settings = {"checkpoints": {"keep_best": 1}, **grid("test_loss", x=[2, 1, 3])}
    study = hpd.submit(HEAD + body, wait=True, **settings)
    best = hpd.json("best", study["id"])
    assert (best["value"], score(best["checkpoint"]), best["model"]) == (9, 1, best["checkpoint"])
    until(lambda: list(hpd.home.rglob("*.ckpt")) == [Path(best["checkpoint"])])
    assert hpd.status(study)["checkpoints_size"] == Path(best["checkpoint"]).stat().st_size
    assert score(hpd.work / "saved/best.ckpt") == 1


def test_over_budget_files_go_but_not_the_one_that_the_script_will_load(hpd):
    body = """
class Hold(pl.Callback):
    def on_train_end(self, *_):
        wait_for("go")

model = Model()
model.register_buffer("ballast", torch.zeros(2**18))
saver = ModelCheckpoint("saved", monitor="val_loss", save_top_k=-1)
fit(model, saver, Hold(), max_epochs=6).test(ckpt_path="best")
"""
    budget = {"checkpoints": {"max_size": "4.5MiB"}, "max_concurrent": 1}
    study = hpd.submit(HEAD + body, **grid(x=[1, 2]), **budget)
    until(lambda: len(reports(hpd, "val_loss", 0)) == 6, 200)
    until(lambda: len(list(hpd.home.rglob("*.ckpt"))) <= 3)
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert [x["metrics"]["test_loss"] for x in hpd.trials(study)] == [9, 9]


def test_a_job_is_measured_after_a_real_validation_and_its_files_stay_in_place(hpd):
    body = """
class Hold(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        wait_for(f"go {min(trainer.global_step, 2)}")

saver = ModelCheckpoint("saved", monitor="val_loss", save_last=True)
fit(Model(), Hold(), saver, log_every_n_steps=1)
"""
    hpd.touch("go 0")
    study = hpd.submit(HEAD + body, metric="val_loss")
    until(lambda: reports(hpd, "train_loss", 0), 200)
    (journal,) = hpd.home.glob("running/*.journal")
    assert b"exercised" not in journal.read_bytes()  # though its sanity has been checked
    hpd.touch("go 1")
    until(lambda: b"exercised" in journal.read_bytes())
    hpd.touch("go 2")
    hpd.ctl("wait", study["id"])
    best = hpd.json("best", study["id"])
    assert (best["value"], best["checkpoint"]) == (1, str(hpd.work / "saved/epoch=1-step=4.ckpt"))
    until(lambda: not list(hpd.home.rglob("*.ckpt")))


@LONG
def test_a_crash_in_a_later_fit_starts_over_and_loads_no_stale_file(hpd):
    body = """
is_mended = os.path.exists("mended")
fit(Model(x if is_mended else 9), ModelCheckpoint("saved", "best", monitor="val_loss"))
trainer = fit(Model.load_from_checkpoint("saved/best.ckpt"), max_epochs=1)
assert is_mended
"""
    study = hpd.submit(HEAD + body, wait=True, status=1, **grid(x=[1, 2]))
    hpd.touch("mended")
    hpd.ctl("retry", study["id"])
    hpd.ctl("wait", study["id"])
    assert [(x["value"], score(x["checkpoint"])) for x in hpd.trials(study)] == [(2, 2), (4, 4)]


def test_a_name_that_training_logs_too_ranks_by_validation_and_fresh_models_do_not_mix(hpd):
    body = """
class Both(Model):
    def training_step(self, batch, _):
        self.log("val_loss", 0.5)
        return -self.weight

fit(Both(), num_sanity_val_steps=0, log_every_n_steps=1, max_epochs=2)
if way == "twice":
    fit(Both(), max_epochs=1)
"""
    settings = {"max_concurrent": 1, **grid(way=["once", "twice"])}
    study = hpd.submit(HEAD + body, wait=True, status=1, **settings)
    assert reports(hpd, "val_loss", 0) == [(2, 3), (4, 1)]
    assert len(reports(hpd, "val_loss [training set]", 0)) == 4
    assert "val_loss [training 2]" in study["reason"]


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ("devices=2, strategy='ddp_fork'", 1),
        pytest.param("devices=2", 2, marks=LONG),
        pytest.param("devices=1", 1, marks=LONG),
        pytest.param("devices=2", 1, marks=LONG),
    ],
)
def test_a_trial_is_pruned_at_its_report_in_every_rank(hpd, options, ranks):
    body = f"""
class Log(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        print("stepped", file=open(f"steps {{x}}", "a"))

    def on_exception(self, trainer, *_):
        trainer.strategy.barrier()
        print("left", file=open(f"steps {{x}}", "a"))

fit(Model(x), Log(), {options})
print("ended", file=open(f"steps {{x}}", "a"))
"""
    pruning = {"early_terminate": {"type": "asha", "min_iter": 1, "eta": 2}, "max_concurrent": 1}
    trials = hpd.study(
        HEAD + body, **grid(x=[1, 2]), **pruning, resources={"ranks": ranks}, env=LOOPBACK
    )
    assert [x["state"] for x in trials] == ["completed", "pruned"]
    assert (len(reports(hpd, "val_loss", 0)), len(reports(hpd, "val_loss", 1))) == (4, 1)
    seen = hpd.read("steps 2.0").split()
    assert seen.count("stepped") == 2
    assert "ended" not in seen
    assert "left" in seen or "fork" in options


def test_devices_are_those_of_the_lease(bench):
    shutil.copy(ROOT / "tests/integrations/scripts/lightning_model.py", bench.work)
    bench.start("--simulate-gpus=4x24GiB")
    settings = {"max_concurrent": 1, "resources": {"gpus": 1}, **grid(way=["3,", "2"])}
    study = bench.submit(HEAD + "fit(Model(), devices=way)", wait=True, status=1, **settings)
    assert bench.trials(study)[0]["value"] == 4
    assert "devices='2', but the trial has 1 GPU. Submit it with --gpus 2" in study["reason"]


@LONG
def test_the_ranks_that_lightning_starts_on_two_cards_report_once(bench):
    shutil.copy(ROOT / "tests/integrations/scripts/lightning_model.py", bench.work)
    bench.start("--simulate-gpus=2x24GiB")
    script = HEAD + "print(f'rank={fit(Model(), devices=[2, 3]).global_rank}')"
    settings = {"metric": "val_loss", "resources": {"gpus": 2, "ranks": 1}, "env": LOOPBACK}
    assert bench.submit(script, wait=True, **settings)["best"]["value"] == 1
    assert (len(reports(bench, "val_loss", 0)), reports(bench, "rank", 0)) == (4, [(None, 0)])


def test_a_checkpoint_that_overrules_the_searched_rate_stops_the_study(hpd):
    hpd.write("first.py", HEAD + "fit(Model(), max_epochs=1).save_checkpoint('start.ckpt')")
    hpd.run("python", "first.py")
    body = "fit(Model(rate=args.lr), ckpt_path='start.ckpt')"
    script = HEAD.replace('"--way"', '"--way"); parser.add_argument("--lr", type=float') + body
    study = hpd.submit(script, wait=True, status=1, **grid(lr=[0.1, 0.2]))
    assert "lr is searched, but takes no effect: ckpt_path=start.ckpt" in study["reason"]


CLI = """
import json, os, sys, torch
import pytorch_lightning as pl
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader

class Model(pl.LightningModule):
    def __init__(self, lr: float = 0.5):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, _):
        rates = self.hparams.lr, self.optimizers().param_groups[0]["lr"] * 2**self.current_epoch
        row = [int(os.environ["HPD_TRIAL"]), self.global_step, *rates]
        print(json.dumps(row), file=open("rates", "a"))
        return self.weight

    def on_train_batch_end(self, *_):
        self.trainer.save_checkpoint("latest.ckpt")

    def validation_step(self, batch, _):
        self.log("val_loss", self.weight + 0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def train_dataloader(self):
        return DataLoader(range(4))

    val_dataloader = train_dataloader

has_saved = os.path.exists("latest.ckpt")
"""
ENDINGS = {
    "cli": """
sys.argv += ["--ckpt_path=latest.ckpt"] * has_saved
LightningCLI(Model, trainer_defaults={"max_epochs": 2, "logger": False})
""",
    "load_from_checkpoint": """
given = float(sys.argv[-1].rpartition("=")[2])
model = Model.load_from_checkpoint("latest.ckpt") if has_saved else Model(given)
pl.Trainer(max_epochs=2).fit(model)
""",
}


@pytest.mark.parametrize("ending", ["cli", pytest.param("load_from_checkpoint", marks=LONG)])
def test_a_clone_trains_at_its_own_rate(hpd, ending):
    study = hpd.submit(
        CLI + ENDINGS[ending],
        wait=True,
        command="python train.py fit --model.lr=${lr}",
        metric="val_loss",
        parameters={"lr": {"min": 0.01, "max": 1, "log": True}},
        pbt={"population": 2, "interval": 3},
    )
    trials = hpd.trials(study)
    rows = [json.loads(line) for line in hpd.read("rates").splitlines()]
    assert len(trials) == 4
    assert sorted(step for _, step, *_ in rows) == sorted([*range(8)] * 2)
    for trial, _, *rates in rows:
        assert rates == pytest.approx([trials[trial]["params"]["lr"]] * 2)
    best = hpd.json("best", study["id"])
    assert torch.load(best["checkpoint"])["state_dict"]["weight"].item() == best["value"]
