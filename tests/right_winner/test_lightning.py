"""What a LightningModule logs is reported at full precision, in series."""

import pytest

pytestmark = pytest.mark.long

HEAD = """
import hpd, torch
import LIBRARY as L
from torch.utils.data import DataLoader

x = hpd.params()["x"]

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.w, self.lr = torch.nn.Parameter(torch.zeros(())), 0.1
        self.register_buffer("steps", torch.zeros(()))

    def training_step(self, batch, _):
        self.steps += 1
        self.log("train_loss", 7.0)
        return self.w * batch.sum()

    def validation_step(self, batch, _):
        self.log("val_loss", x * (7 - self.steps) * batch.mean(), prog_bar=True, logger=False)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

ones, nines = torch.ones(2, 1), torch.full((2, 1), 9.0)

def make(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    return L.Trainer(**{"max_epochs": 3, "accelerator": "cpu", **quiet, **options})

def fit(model, **options):
    trainer = make(**options)
    trainer.fit(model, DataLoader(ones), DataLoader(ones))
    return trainer
"""
GRID = {"method": "grid", "metric": "val_loss", "parameters": {"x": [0.0004, 0.0001]}}


def script(body, library="lightning"):
    return HEAD.replace("LIBRARY", library) + body


@pytest.mark.parametrize("library", ["lightning", "pytorch_lightning"])
def test_trials_are_ranked_by_their_own_validation(hpd, library):
    body = """
model = Model()
make().validate(model, DataLoader(ones))
trainer = fit(model)
trainer.validate(model, DataLoader(nines))
trainer.test(model, DataLoader(nines * 2))
"""
    study = hpd.submit(script(body, library), wait=True, **GRID)
    best = study["best"]
    assert (best["number"], best["value"]) == (1, pytest.approx(0.0001))
    shown = {name: x for name, x in best["metrics"].items() if "_loss" in name}
    assert shown == pytest.approx(
        {
            "train_loss": 7,
            "val_loss": 0.0001,
            "val_loss [data set 1, before training]": 0.0007,
            "val_loss [data set 2]": 0.0009,
            "val_loss [test set 3]": 0.0018,
        }
    )
    reports = hpd.query("SELECT step FROM reports WHERE name = 'val_loss' AND trial = 1")
    assert sorted(reports) == [(2,), (4,), (6,)]


def test_stages_are_one_series_but_fresh_models_are_not(hpd):
    stages = """
first = Model()
L.pytorch.tuner.Tuner(make()).lr_find(first, DataLoader(ones), DataLoader(ones), num_training=4)
fit(first, max_epochs=1).save_checkpoint(f"{x}.ckpt")
fit(Model.load_from_checkpoint(f"{x}.ckpt"), max_epochs=2)
"""
    assert hpd.submit(script(stages), wait=True, **GRID)["best"]["value"] == pytest.approx(0.0001)
    study = hpd.submit(script("fit(Model()); fit(Model())"), wait=True, status=1, **GRID)
    assert "val_loss [training 2]" in study["reason"]


def test_a_pruned_trial_ends_and_only_the_first_rank_reports(hpd):
    body = "fit(Model(), devices=2, strategy='ddp', max_epochs=4); open(f'end {x}', 'w')"
    pruning = {"early_terminate": {"type": "asha", "min_iter": 1, "eta": 2}, "max_concurrent": 1}
    grid = GRID | {"parameters": {"x": [0.1, 0.9]}}
    trials = hpd.study(script(body), **grid, **pruning, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert [(t["state"], t["step"]) for t in trials] == [("completed", 4), ("pruned", 1)]
    assert [path.name for path in hpd.work.glob("end *")] == ["end 0.1"]
    assert hpd.query("SELECT count(*) FROM reports WHERE name = 'val_loss'") == [(5,)]
