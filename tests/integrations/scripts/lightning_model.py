"""A model with one weight, whose validation loss at each epoch is known beforehand."""

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

LOSSES = [5, 3, 1, 2, 4, 6, 7]
ONES, NINES = torch.ones(2, 1), torch.full((2, 1), 9.0)


class Model(pl.LightningModule):
    """The weight counts the steps, of which an epoch has two."""

    def __init__(self, scale: float = 1.0, rate: float = 1.0):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, _):
        self.log("train_loss", 100 + self.weight)
        return -self.weight

    def loss(self):
        return self.hparams.scale * LOSSES[int(self.weight) // 2]

    def validation_step(self, batch, _):
        self.log("val_loss", self.loss() * batch.mean(), prog_bar=True, logger=False)

    def test_step(self, batch, at):
        self.log("test_loss", self.loss() * batch.mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)

    def train_dataloader(self):
        return DataLoader(ONES)

    def val_dataloader(self):
        return DataLoader(ONES)

    def test_dataloader(self):
        return DataLoader(NINES)
