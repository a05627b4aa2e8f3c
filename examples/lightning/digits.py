"""The data, the networks and the LightningModule for scikit-learn's 8x8 digits."""

from typing import Any

import lightning as L
import torch
from hydra.utils import instantiate
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def loaders(batch_size: int) -> tuple[DataLoader, DataLoader]:
    """The split is fixed, so that every run is scored on the same images."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 8 - 1
    labels = torch.tensor(digits.target)
    rows = train_test_split(range(len(labels)), test_size=0.2, stratify=labels, random_state=0)
    train, held_out = (TensorDataset(images[some], labels[some]) for some in rows)
    return DataLoader(train, batch_size, shuffle=True), DataLoader(held_out, 512)


def mlp(width: int, dropout: float) -> nn.Module:
    hidden = [nn.Flatten(), nn.Linear(64, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Dropout(dropout), nn.Linear(width, 10))


def cnn(width: int, dropout: float) -> nn.Module:
    hidden = [nn.Conv2d(1, width, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*hidden, nn.Dropout(dropout), nn.Linear(9 * width, 10))


class Classifier(L.LightningModule):
    def __init__(self, model: dict[str, Any], optimizer: dict[str, Any]) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = instantiate(model)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        logits = self.net(images)
        self.log("val/loss", nn.functional.cross_entropy(logits, labels), sync_dist=True)
        self.log("val/acc", (logits.argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return instantiate(self.hparams.optimizer, self.parameters())
