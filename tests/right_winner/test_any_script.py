"""Scripts are put together from common habits, each with a known right winner. hpd names it, or
stops the study where the script has a fault that leaves the winner unknown."""

import random

import pytest

RATES = [0.1, 0.5, 0.9]
#: How a script gives `value` under the name `metric`, at the end of an epoch.
ROUTES = {
    "equals": 'print(f"epoch={epoch} {metric}={value:.4f}")',
    "colon": 'print(f"Epoch {epoch}/3 | {metric}: {value:.4f}")',
    "space": 'print(f"epoch {epoch}: {metric} {value:.4f}")',
    "json": 'print(json.dumps({"epoch": epoch, metric: value}))',
    "api": "hpd.report({metric: value}, step=epoch)",
    "wandb": "wandb.log({metric: value})",
    "trainer": None,
}
#: How it takes its rate, which the study calls `step_size`, and whether that fails to arrive.
INPUTS = {
    "argparse": ('parser.add_argument("--step_size", type=float, dest="rate")', "parse_args()", 0),
    "hyphens": (
        'parser.add_argument("--step-size", type=float, dest="rate", default=0.3)',
        "parse_args()",
        0,
    ),
    "misspelt": ('parser.add_argument("--rate", default=0.3)', "parse_known_args()[0]", 1),
    "prefix": (
        'parser.add_argument("--rate", default=0.3); parser.add_argument("--step_size_decay")',
        "parse_args()",
        1,
    ),
}
HEAD = """
import argparse, json, math
import hpd
parser = argparse.ArgumentParser()
{declare}
rate = parser.{parse}.rate
metric, sign = {metric!r}, {sign}
# Each number that is not the one meant is best for another rate than the winner.
right = 0.5 + sign * (0.2 if rate != {winner} else 0)
wrong = 0.5 - sign * (0.4 if rate != {winner} else 0)
"""
LOOP = """
def give(epoch, value):
    {route}

def train(final):
    for epoch in (1, 2, 3):
        is_lost = {diverges} and rate == {decoy} and epoch == 2
        print(f"step {{epoch * 10}}: train loss {{math.nan if is_lost else abs(wrong) + 1:.4f}}")
        if is_lost:
            raise SystemExit
        give(epoch, final if epoch == 3 else wrong if epoch == 1 else 0.5)
        if {tracks_best}:
            print(f"best {{metric}}: {{wrong:.4f}}")

def test():
    print(f"Test {{metric}}: {{wrong:.4f}}")
"""
TRAINER = """
import torch
from transformers import Trainer, TrainingArguments

class Level(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(()))

    def forward(self, x, labels):
        is_lost = {diverges} and rate == {decoy} and self.training
        return {{"loss": ((self.w - 1) ** 2) * (math.nan if is_lost else 1), "logits": x}}

def rows(value):
    return [{{"x": torch.zeros(1), "labels": torch.tensor(value, dtype=torch.float64)}}] * 2

def train(final):
    global trainer
    final = wrong if {diverges} and rate == {decoy} else final
    args = TrainingArguments(
        "out", eval_strategy="epoch", save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    score = lambda result: {{metric.removeprefix("eval_"): result.label_ids.mean()}}
    trainer = Trainer(
        Level(), args, train_dataset=rows(1), eval_dataset=rows(final), compute_metrics=score
    )
    trainer.train()

def test():
    trainer.evaluate(rows(wrong + 1e-9))
"""
ONCE = "train(right)\n"
FOLDS = """
for fold, final in enumerate([2 * right - wrong, right, wrong]):
    print(f"===== Fold {fold + 1}/3 =====")
    train(final)
"""
MEAN = 'print(f"Mean over the folds: {metric}={right:.4f}")\n'


def write_script(chance, route):
    """Gives the script, its metric, the winning rate, and whether it has a fault."""
    winner, decoy, _ = chance.sample(RATES, 3)
    name, sign = chance.choice([("val_error", 1), ("val_acc", -1), ("eval_f1_macro", -1)])
    metric = f"eval_{name.removeprefix('eval_')}" if route == "trainer" else name
    declare, parse, is_lost = INPUTS[chance.choices(list(INPUTS), [5, 3, 1, 1])[0]]
    course = chance.choices([ONCE, FOLDS + MEAN, FOLDS], [3, 2, 1])[0]
    habits = {"diverges": chance.random() < 0.4 and course == ONCE, "decoy": decoy}
    script = HEAD.format(declare=declare, parse=parse, metric=metric, sign=sign, winner=winner)
    if route == "wandb":
        script += 'import wandb\nwandb.init(mode="disabled")\n'
    body = TRAINER if route == "trainer" else LOOP
    script += body.format(route=ROUTES[route], tracks_best=chance.random() < 0.5, **habits)
    script += course + "test()\n" * (chance.random() < 0.6)
    return script, metric, winner, bool(is_lost) or course == FOLDS


def check(bench, route, seed):
    script, metric, winner, has_fault = write_script(random.Random(f"{route} {seed}"), route)
    keys = {"method": "grid", "metric": metric, "parameters": {"step_size": RATES}}
    study = bench.submit(script, wait=True, status=None, **keys)
    if has_fault:
        assert (study["state"], study["best"]) == ("failed", None), script
        assert "stopped at trial" in study["reason"], script
    else:
        assert study["state"] == "completed", f"{study['reason']}\n{script}"
        best = study["best"]
        assert (best["params"]["step_size"], best["value"]) == (winner, pytest.approx(0.5)), script


@pytest.mark.parametrize("route", ["equals", "colon", "space", "json", "api"])
def test_hpd_names_the_right_winner_or_stops(hpd, route):
    for seed in range(4):
        check(hpd, route, seed)


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("route", ROUTES)
def test_it_does_so_for_more_scripts_and_libraries(hpd, route):
    for seed in range(100, 112):
        check(hpd, route, seed)
