"""Fits a small model in one of many ways, and appends all that happens to a file in `events`.

With `--halt wait` it waits at some batches for a file, and with `--halt crash` it fails once.
"""

import argparse
import hashlib
import json
import os
import random
import time

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning import callbacks
from torch.optim import lr_scheduler
from torch.utils import data

parser = argparse.ArgumentParser()
parser.add_argument("--way")
parser.add_argument("--halt")
args = parser.parse_args()
way, halts = args.way, json.loads(os.environ["HALTS"])


def tell(**event):
    with open(f"events/{way} {args.halt} {os.environ.get('LOCAL_RANK', 0)}", "a") as file:
        print(json.dumps(event), file=file)


def halt(batch):
    if args.halt == "wait" and batch in halts:
        tell(waits=batch)
        while not os.path.exists(f"go {batch}"):
            time.sleep(0.01)
    if args.halt == "crash" and batch == halts[0] and not os.path.exists("mended"):
        raise RuntimeError("the cable has come loose")


class Noisy(data.Dataset):
    def __init__(self, size, noise):
        self.rows, self.noise = torch.randn(size, 4), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, at):
        row = self.rows[at]
        noise = torch.randn(4) + random.random() + np.random.rand()
        return row + self.noise * noise, row.sum()


class Stream(data.IterableDataset):
    def __iter__(self):
        while True:
            row = torch.tensor([random.random() for _ in range(4)])
            yield row, row.sum()


class Stateful:
    def __init__(self, rows):
        self.rows, self.at = rows, 0

    def __len__(self):
        return 6

    def __iter__(self):
        while True:
            self.at += 1
            yield data.default_collate([self.rows[(self.at + x) % 23] for x in range(4)])

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Data(pl.LightningDataModule):
    def setup(self, stage):
        if stage == "fit":
            rows = Noisy(64 if way.startswith("ddp") else 40, 0.1 * (way != "persistent"))
            self.train, self.val = data.random_split(rows, [len(rows) - 16, 16])

    def train_dataloader(self):
        if way == "stream":
            return data.DataLoader(Stream(), 4)
        if way == "stateful":
            return Stateful(self.train)
        if way == "reloading":
            rows = data.Subset(self.train, random.sample(range(24), 24))
            return data.DataLoader(
                rows, 4, shuffle=True, generator=torch.Generator().manual_seed(1)
            )
        workers = way in ("workers", "persistent")
        persists = way == "persistent"
        return data.DataLoader(
            self.train, 4, shuffle=True, num_workers=workers, persistent_workers=persists
        )

    def val_dataloader(self):
        return data.DataLoader(self.val, 8)

    test_dataloader = val_dataloader


class Average(pl.Callback):
    """It has no state_dict."""

    def on_train_start(self, trainer, model):
        self.bias = model.net[-1].bias.detach().clone()

    def on_train_batch_end(self, trainer, model, *_):
        self.bias.lerp_(model.net[-1].bias.detach(), 0.1)

    def on_train_end(self, trainer, model):
        tell(average=self.bias.item())


class Model(pl.LightningModule):
    def __init__(self, lr=0.02):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        self.net = torch.nn.Sequential(*layers)
        self.error, self.least = torchmetrics.MeanAbsoluteError(), torchmetrics.MinMetric()
        self.backbone = self.net[0]
        self.losses, self.automatic_optimization = [], way != "manual"
        self.net[0].requires_grad_(way != "unfreezing")

    def on_train_start(self):
        self.least.reset()

    def on_train_epoch_start(self):
        tell(epoch=self.current_epoch)
        if way == "unfreezing" and self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})

    def training_step(self, batch, at):
        halt(self.trainer.fit_loop.total_batch_idx + 1)
        guess = self.net(batch[0]).flatten()
        loss = (guess - batch[1]).square().mean()
        tell(batch=self.trainer.fit_loop.total_batch_idx + 1, loss=loss.item())
        self.losses.append(loss.detach())
        self.error(guess, batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("train_error", self.error, on_step=False, on_epoch=True)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if at % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def on_train_epoch_end(self):
        self.log("train_worst", torch.stack(self.losses).max())
        self.losses.clear()

    def validation_step(self, batch, _):
        loss = (self.net(batch[0]).flatten() - batch[1]).square().mean()
        # It gets worse again, so that the best model is not the last.
        self.log("val_loss", loss + 5 * (self.current_epoch >= 2), sync_dist=True)
        self.least(loss)
        self.log("val_least", self.least.compute())

    def test_step(self, batch, at):
        self.log("test_bias", self.net[-1].bias.sum())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([x for x in self.parameters() if x.requires_grad], 0.02)
        if way == "one_cycle":
            steps = self.trainer.estimated_stepping_batches
            scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
        if way in ("plateau", "ddp"):
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
            return [optimizer], [{"scheduler": scheduler, "monitor": "val_loss"}]
        return (
            ([optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]) if way == "plain" else optimizer
        )


def options():
    best = {"monitor": "val_loss", "dirpath": "saved"}
    savers = {
        "plateau": callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True),
        "one_cycle": callbacks.ModelCheckpoint(**best, filename="best", save_weights_only=True),
        "stream": callbacks.ModelCheckpoint("saved", every_n_train_steps=4),
        "ddp": callbacks.ModelCheckpoint(**best, save_on_train_epoch_end=False),
    }
    stopper = [callbacks.EarlyStopping("val_loss", patience=2)] * (way == "plateau")
    tuner = [callbacks.BackboneFinetuning(1)] * (way == "backbone")
    return {
        "callbacks": [Average(), *stopper, *tuner, *filter(None, [savers.get(way)])],
        **{
            "plateau": {"max_epochs": 9, "logger": pl.loggers.CSVLogger("logs")},
            "one_cycle": {"accumulate_grad_batches": 2, "val_check_interval": 2},
            "stream": {"max_steps": 24, "val_check_interval": 4},
            "reloading": {"reload_dataloaders_every_n_epochs": 1, "enable_checkpointing": False},
            "workers": {"num_sanity_val_steps": 0, "check_val_every_n_epoch": 2},
            "backbone": {"plugins": [pl.plugins.AsyncCheckpointIO()]},
            "ddp": {"devices": 2},
            "ddp_auto": {"accumulate_grad_batches": 2},
            "ddp_fork": {"devices": 2, "strategy": "ddp_fork"},
        }.get(way, {}),
    }


if __name__ == "__main__":
    pl.seed_everything(0)
    model, rows = Model(), Data()
    trainer = pl.Trainer(**{"max_epochs": 4, "log_every_n_steps": 4, **options()})
    trainer.fit(model, rows)
    weights = b"".join(x.numpy().tobytes() for x in model.state_dict().values())
    tell(weights=hashlib.sha256(weights).hexdigest())
    if way in ("plain", "plateau"):
        tell(files=sorted(os.listdir(f"{trainer.logger.log_dir}/checkpoints")))
    if trainer.checkpoint_callback and way != "ddp_fork":
        trainer.test(model, rows, ckpt_path="best")
