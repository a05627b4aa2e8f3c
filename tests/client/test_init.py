"""`hpctl init` drafts study files that load, suit the schema, and run."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from hpctl.init.study_yaml import draft
from hpctl.studyfile import load
from hpctl.studyfile.schema import study_schema
from hpctl.submission import submit_request
from hpd.protocol.errors import Refusal
from tests.support.bench import ROOT

ARGPARSE = """
import argparse
open("ran", "a").close()
RATE = 0.01
parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("-b", "--batch-size", type=int, default=64)
parser.add_argument("--test-batch-size", type=int, default=1000)
parser.add_argument("--lr", type=float, default=RATE)
parser.add_argument("--momentum", default=0.9)
parser.add_argument("--optimizer", choices=["sgd", "no", "False", "1e-3"], default="sgd")
parser.add_argument("--gamma", type=float, default=0.9)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--amp", action="store_true")
parser.add_argument("--save-dir", default="out")
args = parser.parse_args()
assert args.data == "a b ${c}" and "trials" in args.save_dir and args.momentum < 1
print("epoch: %d train loss: %.3f" % (1, args.lr))
print(f"Val acc: {args.lr:.4f}")
"""
CLICK = """
import click, json
@click.group()
def cli(): pass
@cli.command()
@click.option("--checkpoint", required=True)
def predict(checkpoint): pass
@cli.command("fit")
@click.option("--learning-rate", "-l", default=1e-3)
@click.option("-dropout", type=float, default=0.7)
@click.option("--layers", type=click.IntRange(2, 2), default=2)
@click.option("--activation", type=click.Choice(["relu", "gelu"]))
@click.option("--fast/--slow", default=True)
def train(learning_rate, dropout, layers, activation, fast):
    print(json.dumps({"step": 1, "dev": {"rmse": dropout}}))
cli()
"""
WANDB = """
import wandb
defaults = dict(lr=3e-4, hidden_size=64, epochs=2, note="x")
with wandb.init(config=defaults) as run:
    cfg = run.config
    run.log({"train/loss": cfg.lr * cfg.epochs, "val/loss": cfg["hidden_size"] + cfg.dropout})
"""
MIXED = """
import hpd
from options import parse
params = {"weight_decay": 1e-4} | hpd.params()
hpd.report(step=1, reward=parse().lr + params["weight_decay"] + params["n_steps"])
"""
OPTIONS = """
import argparse
def parse():
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers()
    parser.add_argument("--lr", type=float, required=True)
    train = commands.add_parser("train")
    train.add_argument("--batch_size", type=int, default=1)
    return parser.parse_args()
def main():
    argparse.ArgumentParser().add_argument("--other", required=True)
"""
TYPER = """
import typer
from typing import Annotated
def main(data: str, batch_size: int = 8, rate: float = typer.Option(0.1, "--lr", "-l"),
         weight_decay: Annotated[float, typer.Option(help="L2")] = 0.0, amp: bool = False):
    print("loss:", rate)
typer.run(main)
"""
HF = """
from dataclasses import dataclass, field
from typing import Optional
import torch
from transformers import HfArgumentParser, Trainer, TrainingArguments
@dataclass
class ModelArguments:
    size: int = field(metadata={"help": "inputs"})
    dropout: Optional[float] = field(default=0.1)
class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": super().forward(x).square().mean(), "logits": x}
def scores(result):
    return {"f1": 0.5}
own, args = HfArgumentParser((ModelArguments, TrainingArguments)).parse_args_into_dataclasses()
rows = [{"x": torch.ones(own.size), "labels": 0}] * 4
trainer = Trainer(Model(2, 1), args, train_dataset=rows, eval_dataset=rows, compute_metrics=scores)
if args.do_train:
    trainer.train()
"""
CASES = {
    "argparse": (ARGPARSE, ["a b ${c}"], "Val acc maximize", "batch-size lr optimizer"),
    "click": (CLICK, [], "dev.rmse minimize", "learning-rate dropout activation"),
    "wandb": (WANDB, [], "val/loss minimize", "lr hidden_size dropout"),
    "mixed": (MIXED, [], "reward maximize", "lr batch_size weight_decay n_steps"),
    "typer": (TYPER, ["d"], "loss minimize", "batch-size lr weight-decay"),
    "hf": (
        HF,
        ["--size", "2"],
        "eval_f1 maximize",
        "dropout learning_rate weight_decay per_device_train_batch_size",
    ),
}


@pytest.fixture
def drafted(bench, monkeypatch):
    """Gives the draft of a script and what the loader makes of it."""
    monkeypatch.chdir(bench.work)
    monkeypatch.setenv("PATH", bench.env["PATH"])

    def drafted(source, *given):
        bench.write("train.py", source)
        made = draft(["train.py", *given])
        jsonschema.validate(yaml.safe_load(made.text), study_schema())
        bench.write("study.yaml", made.text)
        return made, submit_request.of_file("study.yaml", {}).spec

    return drafted


@pytest.mark.long
def test_drafts_search_the_usual_options_and_run(hpd, drafted):
    hpd.write("options.py", OPTIONS)
    hpd.env["WANDB_MODE"] = "disabled"
    for name, (source, given, metric, searched) in CASES.items():
        made, spec = drafted(source, *given)
        assert [f"{x.name} {x.goal}" for x in spec.objectives] == [metric], made.text
        assert [x.name for x in spec.parameters] == searched.split(), made.text
        assert "The metric is a guess" in made.text
        assert name != "argparse" or not Path("ran").exists()
        # One trial, with all that the draft offers. The code is frozen as it is submitted.
        text = re.sub(r"(?m)^( *)# (?=[\w-]+: )", r"\1", made.text)
        hpd.write("study.yaml", text.replace("run_cap: 20", "run_cap: 1"))
        hpd.ctl("submit", "study.yaml", f"--name={name}")
    for name in CASES:
        assert hpd.json("wait", name)["best"]["value"] is not None


def test_ranges_hold_the_defaults(drafted):
    made, _ = drafted(ARGPARSE, "data", "-b", "8")
    assert yaml.safe_load(made.text)["parameters"] == {
        "lr": {"min": "1e-3", "max": 0.1, "log": True},
        "optimizer": ["sgd", "no", "False", "1e-3"],
    }
    assert "# gamma: {min: 0.8, max: 0.95}" in made.text
    assert "  # seed: 1\n" in made.text
    assert made.notes == [
        "--momentum is left out, as the script would get its value as text. Give it `type=float`."
    ]
    assert load(Path("study.yaml")).notes == []


def test_the_examples_get_their_own_metric_and_parameters(drafted):
    own = load(ROOT / "examples/digits/study.yaml").spec
    _, spec = drafted((ROOT / "examples/digits/train.py").read_text())
    assert (spec.command, spec.objectives) == (own.command, own.objectives)
    assert [x.name for x in spec.parameters] == [x.name for x in own.parameters]


@pytest.mark.parametrize(
    "source",
    [
        "import fire\ndef main(lr=0.1, name='a'): pass\nfire.Fire(main)",
        "from absl import flags\nflags.DEFINE_float('lr', 0.1, 'The rate')",
    ],
)
def test_fire_and_absl_and_a_metric_whose_line_names_its_data(drafted, source):
    printing = "print('Train epoch: {} Loss: {:.6f}'.format(1, 2))\nprint('Test: mean loss:', 3)"
    _, spec = drafted(f"{source}\n{printing}")
    assert spec.command[1:] == ["train.py", "${args}"]
    assert [x.name for x in [*spec.parameters, *spec.objectives]] == ["lr", "loss"]


@pytest.mark.parametrize(
    ("option", "use", "given"),
    [
        ("model-path", "json.dump({}, open(a.model_path, 'w'))", "${trial_dir}/m.pt"),
        ("save", "torch.save(m, a.save); torch.load(a.save)", "${trial_dir}/m.pt"),
        ("out", "torch.save(m, os.path.join(a.out, 'last.pt'))", "${trial_dir}"),
        ("out", "m.save(f'{a.out}_last.pt')", None),
        ("data", "open(os.path.join(a.data, 'vocab'), 'w'); open(a.data)", None),
        ("model", "M.from_pretrained(a.model).save_pretrained(a.model)", None),
    ],
)
def test_only_an_option_for_output_gets_the_trials_folder(drafted, option, use, given):
    options = f"p.add_argument('--lr', type=float)\np.add_argument('--{option}', default='a/m.pt')"
    _, spec = drafted(f"import argparse\n{options}\nprint('loss:', 1)\n{use}")
    assert spec.command[2:-1] == ([f"--{option}", given] if given else [])


def test_a_script_with_nothing_to_search_runs_once_and_is_told_what_to_change(drafted):
    made, spec = drafted("import transformers\ntransformers.TrainingArguments(learning_rate=2e-5)")
    assert (spec.parameters, spec.objectives, spec.run_cap) == ([], [], None)
    assert 'line 2, write `learning_rate=hpd.params().get("learning_rate", 2e-5)`' in made.notes[0]
    assert "No metric" in made.notes[1]


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        (ARGPARSE, "hpctl init train.py -- DATA"),
        (HF, "hpctl init train.py -- --size SIZE"),
        ("import optuna\noptuna.create_study().optimize(f)", "submit --wait -- python train.py"),
        ("def (", "line 1"),
    ],
    ids=["positional", "required", "search", "syntax"],
)
def test_what_could_not_run_is_refused(drafted, source, remedy):
    with pytest.raises(Refusal, match=re.escape(remedy)):
        drafted(source)


def test_the_command_writes_a_draft_and_its_schema_and_overwrites_nothing(bench):
    bench.write("train.py", CLICK)
    assert "hpctl submit study.yaml --wait" in bench.ctl("init", "train.py").stdout
    assert bench.json("submit", "study.yaml", "--dry-run")["samples"]
    text = bench.read("study.yaml")
    schema = re.match(r"# yaml-language-server: \$schema=(.*)", text)[1]
    assert json.loads(bench.read(schema)) == bench.json("schema")

    bench.write(schema, "mine")
    bench.write("train.py", WANDB)
    assert "exists" in bench.refusal("init", "train.py")
    assert bench.json("init", "train.py", "-o", "other.yaml")["text"] in bench.read("other.yaml")
    assert (bench.read("study.yaml"), bench.read(schema)) == (text, "mine")
    assert "no file trian.py" in bench.refusal("init", "trian.py")
