"""Small projects that import their libraries as real ones do, and train for a step or two."""

import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

LOOP = """
import torch
def main():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    loss = model(torch.rand(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    print("loss:", loss.item())
"""
RUN = 'if __name__ == "__main__":\n    main()\n'
MODULE = """
import torch
import lightning as L
class Model(L.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.layer, self.lr = torch.nn.Linear(4, 1), lr
    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss
    def validation_step(self, batch):
        self.log("val_loss", self.layer(batch).square().mean())
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.rand(16, 4), 8)
    val_dataloader = train_dataloader
"""
FIT = MODULE + "trainer = L.Trainer(max_epochs=1)\ntrainer.fit(Model())\n"
HYDRA = """
import os, sys
def setup_root(file):  # as rootutils does it
    sys.path.insert(0, os.environ.setdefault("PROJECT_ROOT", os.path.dirname(file)))
setup_root(__file__)
import hydra
@hydra.main(".", "config", version_base="1.3")
def main(config):
    hydra.utils.instantiate(config.trainer).fit(hydra.utils.instantiate(config.model))
"""
TARGETS = "trainer: {_target_: lightning.Trainer, max_epochs: 1}\nmodel: {_target_: model.Model}\n"
CLI = "from lightning.pytorch.cli import LightningCLI\nLightningCLI()\n"
CLASS_PATH = "trainer: {max_epochs: 1}\nmodel: {class_path: model.Model}\n"
BOARD = """
writer = SummaryWriter()
writer.add_scalar("loss", 0.5, 1)
writer.close()
"""
MLFLOW = """
import mlflow
with mlflow.start_run():
    mlflow.log_metric("loss", 0.5)
"""
KERAS = """
import os
os.environ["KERAS_BACKEND"] = "torch"
import keras, numpy
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(numpy.ones((8, 4)), numpy.ones(8))
"""
SFT = """
def main():
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer
    print(LoraConfig(r=4).r, SFTConfig("out", use_cpu=True).learning_rate, SFTTrainer)
"""
CONSOLE_SCRIPT = f"#!{sys.executable}\nimport sys\nfrom tool import main\nsys.exit(main())\n"
PYPROJECT = '[project]\nname = "tool"\nversion = "0"\nrequires-python = ">=3.9"\n'


class Project(NamedTuple):
    work: str
    command: str
    files: dict[str, str]


def script(work: str, text: str, command: str = "python train.py") -> Project:
    return Project(work, command, {"train.py": text})


PROJECTS = {
    "loop": script("a torch loop with an optimizer", LOOP + RUN),
    "lightning": script("`lightning`", FIT),
    "pl": script(
        "`pytorch_lightning`", FIT.replace("import lightning", "import pytorch_lightning")
    ),
    "cli": Project(
        "`LightningCLI` with a `class_path`",
        "python train.py fit --config fit.yaml",
        {"train.py": CLI, "model.py": MODULE, "fit.yaml": CLASS_PATH},
    ),
    "hydra": Project(
        "Hydra, with Lightning behind `_target_`",
        "python train.py",
        {"train.py": HYDRA + RUN, "model.py": MODULE, "config.yaml": TARGETS},
    ),
    "tensorboard": script(
        "`torch.utils.tensorboard`", "from torch.utils.tensorboard import SummaryWriter" + BOARD
    ),
    "tensorboardx": script("`tensorboardX`", "from tensorboardX import SummaryWriter" + BOARD),
    "mlflow": script("`mlflow`", MLFLOW),
    "keras": script("`keras` on torch", KERAS),
    "trl": script("`peft` and `trl`, imported inside `main`", SFT + RUN),
    "uv": Project(
        "the loop under `uv run`",
        "uv run train.py",
        {"train.py": LOOP + RUN, "pyproject.toml": PYPROJECT},
    ),
    "console": Project(
        "the loop as a console script",
        "bin/tool train",
        {"bin/tool": CONSOLE_SCRIPT, "bin/tool.py": LOOP},
    ),
}


def lend_libraries(environment: Path) -> None:
    """Lets a virtual environment import all that this one does, with no download."""
    (site_packages,) = environment.glob("lib/*/site-packages")
    own = sysconfig.get_path("purelib")
    (site_packages / "lent.pth").write_text(f"import site; site.addsitedir({own!r})")
