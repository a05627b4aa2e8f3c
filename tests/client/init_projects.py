"""Small projects in the shapes that people use, for `hpctl init`. Each is a dict of files."""

LIGHTNING_MODULES = {
    "src/__init__.py": "",
    "src/data.py": """
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset
class Points(LightningDataModule):
    def __init__(self, batch_size: int = 16, num_workers: int = 0, width: int = 4):
        super().__init__()
        x = torch.randn(32, width, generator=torch.Generator().manual_seed(0))
        self.rows, self.batch_size = TensorDataset(x, (x.sum(1) > 0).long()), batch_size
    def train_dataloader(self):
        return DataLoader(self.rows, self.batch_size)
    val_dataloader = test_dataloader = train_dataloader
""",
    "src/models/__init__.py": "from .classifier import Classifier",
    "src/models/classifier.py": """
import torch
from lightning import LightningModule
class Classifier(LightningModule):
    def __init__(self, input_size: int = 4, hidden_size: int = 8, dropout: float = 0.1,
                 lr: float = 0.01, optimizer=None):
        super().__init__()
        layers = [torch.nn.Linear(input_size, hidden_size), torch.nn.Dropout(dropout)]
        self.net = torch.nn.Sequential(*layers, torch.nn.Linear(hidden_size, 2))
        self.optimizer = optimizer or (lambda weights: torch.optim.Adam(weights, lr))
    def _step(self, batch, stage):
        logits = self.net(batch[0])
        loss = torch.nn.functional.cross_entropy(logits, batch[1])
        self.log(f"{stage}/loss", loss)
        self.log(f"{stage}/acc", (logits.argmax(1) == batch[1]).float().mean())
        return loss
    def training_step(self, batch, _):
        return self._step(batch, "train")
    def validation_step(self, batch, _):
        self._step(batch, stage="val")
    def test_step(self, batch, _):
        self._step(batch, "test")
    def configure_optimizers(self):
        return self.optimizer(self.parameters())
""",
}
LIGHTNING_HYDRA = LIGHTNING_MODULES | {
    "src/train.py": """
import sys
from pathlib import Path
import hydra
from hydra.utils import instantiate
sys.path.insert(0, str(Path(__file__).parents[1]))
@hydra.main(version_base="1.3", config_path="../configs", config_name="train.yaml")
def main(cfg):
    callbacks = [instantiate(each) for each in cfg.callbacks.values()]
    trainer = instantiate(cfg.trainer, callbacks=callbacks)
    trainer.fit(instantiate(cfg.model), instantiate(cfg.data))
    metric_value = trainer.callback_metrics.get(cfg.get("optimized_metric"))
    return metric_value
if __name__ == "__main__":
    main()
""",
    "configs/train.yaml": """
defaults:
  - _self_
  - data: points
  - model: classifier
  - callbacks: default
  - trainer: cpu
  - experiment: null
  - optional local: default
task_name: train
seed: null
ckpt_path: null
""",
    "configs/data/points.yaml": "{_target_: src.data.Points, batch_size: 16, num_workers: 0}",
    "configs/model/classifier.yaml": """
_target_: src.models.Classifier
optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 1e-3, weight_decay: 0}
input_size: 4
hidden_size: 8
""",
    "configs/callbacks/none.yaml": "",
    "configs/callbacks/default.yaml": """
early_stopping:
  {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/acc, mode: max, patience: 9}
model_checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${hydra:runtime.output_dir}/checkpoints
  monitor: val/loss
  mode: min
model_summary: {_target_: lightning.pytorch.callbacks.ModelSummary, max_depth: -1}
""",
    "configs/trainer/cpu.yaml": """
{_target_: lightning.Trainer, max_epochs: 2, accelerator: cpu, devices: 1, logger: false}
""",
    "configs/trainer/gpu.yaml": "{defaults: [cpu], accelerator: gpu}",
    "configs/experiment/wide.yaml": "# @package _global_\nmodel: {hidden_size: 32}",
}
LIGHTNING_CLI = LIGHTNING_MODULES | {
    "main.py": """
from lightning.pytorch.cli import LightningCLI
from src.data import Points
from src.models import Classifier
class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.width", "model.input_size")
if __name__ == "__main__":
    CLI(Classifier, Points)
""",
    "fit.yaml": """
seed_everything: 7
trainer:
  max_epochs: 2
  logger: false
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/loss, save_top_k: 1}
model: {lr: 0.003, hidden_size: 16}
data: {batch_size: 8}
""",
}
STRUCTURED_HYDRA = {
    "lab/__init__.py": "",
    "lab/schema.py": """
import enum
from dataclasses import dataclass, field
from typing import Any, Optional
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING
class Activation(enum.Enum):
    relu = 1
    gelu = 2
@dataclass
class Optimizer:
    lr: float = MISSING
@dataclass
class Adam(Optimizer):
    lr: float = 1e-3
    eps: float = 1e-8
@dataclass
class SGD(Optimizer):
    lr: float = 0.05
    momentum: float = 0.9
@dataclass
class Config:
    optimizer: Any = MISSING
    dataset: Any = MISSING
    activation: Activation = Activation.relu
    epochs: int = 3
    head_lr: float = "${optimizer.lr}"
    classes: int = MISSING
    dropout: Optional[float] = None
store = ConfigStore.instance()
store.store("schema", Config)
for name, node in {"abstract": Optimizer, "adam": Adam, "sgd": SGD}.items():
    store.store(name, node, group="optimizer")
""",
    "lab/run.py": """
from hydra import main as with_config
from . import schema
@with_config(version_base=None, config_path="conf", config_name="small")
def run(cfg):
    open("trained", "a").close()
    cfg.classes = 2
    val_accuracy = 1 - cfg.head_lr * cfg.optimizer.get("momentum", 1) / cfg.epochs
    return float(val_accuracy)
if __name__ == "__main__":
    run()
""",
    "lab/conf/__init__.py": "",
    "lab/conf/small.yaml": "defaults: [schema, optimizer: adam, dataset: moons, _self_]",
    "lab/conf/large.yaml": "{defaults: [small, _self_], epochs: 40}",
    "lab/conf/dataset/moons.yaml": "{batch_size: 32, noise: 0.2}",
    "lab/conf/dataset/rings.yaml": "{batch_size: 32}",
}
TRL = {
    "sft.py": """
from datasets import Dataset
from transformers import AutoTokenizer
from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser, get_peft_config
parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig))
own, training, model = parser.parse_args_and_config()
rows = Dataset.from_json(f"{own.dataset_name}/train.jsonl")
SFTTrainer(model.model_name_or_path, training, train_dataset=rows, eval_dataset=rows,
           peft_config=get_peft_config(model)).train()
""",
    "sft.yaml": """
model_name_or_path: tiny
dataset_name: data
use_peft: true
lora_r: 8
lora_alpha: 32
learning_rate: 2.0e-4
per_device_train_batch_size: 2
num_train_epochs: 1
max_length: 16
logging_steps: 1
bf16: false
output_dir: out
report_to: none
""",
    "data/train.jsonl": '{"text": "a b a b"}\n' * 4,
    "make_model.py": """
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "</s>": 3}, unk_token="?"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained("tiny")
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
LlamaForCausalLM(LlamaConfig(vocab_size=4, **sizes)).save_pretrained("tiny")
""",
}
AXOLOTL = """
base_model: some/model-1b
load_in_4bit: true
datasets:
  - {path: data/chats.jsonl, type: chat_template}
dataset_prepared_path:
val_set_size: 0.05
output_dir: ./outputs/qlora
adapter: qlora
lora_r: 32
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true
sequence_len: 2048
gradient_accumulation_steps: 4
micro_batch_size: 2
num_epochs: 1
optimizer: paged_adamw_32bit
lr_scheduler: cosine
learning_rate: 0.0002
warmup_ratio: 0.1
evals_per_epoch: 4
logging_steps: 1
weight_decay: 0.0
loss_watchdog_threshold: 5.0
early_stopping_patience:
special_tokens: {pad_token: "<pad>"}
"""
LLAMA_FACTORY = """
### model
model_name_or_path: some/model-1b
### method
stage: sft
do_train: true
finetuning_type: lora
lora_target: all
### dataset
dataset: identity
cutoff_len: 2048
max_samples: 1000
preprocessing_num_workers: 16
### train
output_dir: saves/lora
save_steps: 500
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 1.0e-4
num_train_epochs: 3.0
warmup_ratio: 0.1
ddp_timeout: 180000000
### eval
# val_size: 0.1
# eval_strategy: steps
"""
FOREST = {
    "forest.py": """
import argparse
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score
parser = argparse.ArgumentParser()
parser.add_argument("--max_depth", type=int, default=None)
parser.add_argument("--min_samples_leaf", type=int, default=1)
parser.add_argument("--min_samples_split", type=int, default=2)
parser.add_argument("--max_samples", type=float, default=1.0)
parser.add_argument("--ccp_alpha", type=float, default=0.0)
parser.add_argument("--max_leaf_nodes", type=int)
parser.add_argument("--n_estimators", type=int, default=10)
parser.add_argument("--n_jobs", type=int, default=1)
parser.add_argument("--random_state", type=int, default=0)
forest = RandomForestClassifier(**vars(parser.parse_args()))
print(f"cv accuracy: {cross_val_score(forest, *load_iris(return_X_y=True), cv=2).mean():.4f}")
""",
}
BOOSTING = {
    "boost/__init__.py": "",
    "boost/__main__.py": "from .cli import main as go\ngo()",
    "boost/cli.py": """
import argparse, tomllib
from . import fitting
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-c", "--config", default="params.toml")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with open(args.config, "rb") as file:
        fitting.fit(tomllib.load(file), args.rounds)
""",
    "boost/fitting.py": """
import xgboost
from sklearn.datasets import load_diabetes
from tensorboardX import SummaryWriter
def fit(config, rounds):
    x, y = load_diabetes(return_X_y=True)
    cut = int(len(y) * config["data"]["test_size"])
    model = xgboost.train(config["xgboost"], xgboost.DMatrix(x[cut:], y[cut:]), rounds)
    errors = model.predict(xgboost.DMatrix(x[:cut])) - y[:cut]
    with SummaryWriter() as writer:
        writer.add_scalar("valid/rmse", (errors**2).mean() ** 0.5, rounds)
""",
    "params.toml": """
[data]
test_size = 0.2
[xgboost]
eta = 0.3
max_depth = 6
min_child_weight = 1
subsample = 1.0
colsample_bytree = 0.8
reg_lambda = 1
gamma = 0
nthread = 1
""",
}
