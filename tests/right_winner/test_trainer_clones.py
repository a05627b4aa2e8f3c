"""In PBT, a Trainer's clone trains with its own learning rate, from its donor's weights."""

import json

import pytest

#: The gradient is always 1, so under SGD each step lowers the weight by exactly the rate in force.
SCRIPT = """
import json, os, torch
from transformers import HfArgumentParser, Trainer, TrainerCallback, TrainingArguments

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, labels):
        return {"loss": self.weight.sum()}

class RecordSteps(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        self.step, self.before = state.global_step, model.weight.item()

    def on_step_end(self, args, state, control, model, **_):
        row = [int(os.environ["HPD_TRIAL"]), self.step, self.before, model.weight.item()]
        print(json.dumps(row), file=open("steps", "a"), flush=True)

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
rows = [{"labels": 0.0}] * 8
trainer = Trainer(Model(), args, train_dataset=rows, eval_dataset=rows, callbacks=[RecordSteps()])
trainer.train()
trainer.evaluate()
"""
STEPS = 9


def test_a_clones_new_rate_moves_the_weights_on_the_same_schedule(hpd):
    options = f"--max_steps {STEPS} --optim sgd --max_grad_norm 0 --report_to none"
    trials = hpd.study(
        SCRIPT,
        command=f"python train.py --output_dir out {options}",
        metric="eval_loss",
        parameters={"learning_rate": {"min": 1e-3, "max": 1.0, "log": True}},
        pbt={"population": 2, "interval": 3},
        seed=0,
    )
    rows = map(json.loads, hpd.read("steps").splitlines())
    weights = {(number, step): (before, after) for number, step, before, after in rows}
    assert len(weights) == 2 * STEPS
    for (number, step), (before, after) in weights.items():
        rate = trials[number]["params"]["learning_rate"]
        assert before - after == pytest.approx(rate * (STEPS - step) / STEPS)
    clones = trials[2:]
    assert len(clones) == 2
    for clone in clones:
        donor, step = clone["parent"]["trial"], clone["parent"]["step"]
        assert clone["params"] != trials[donor]["params"]
        assert weights[clone["number"], step][0] == weights[donor, step - 1][1]
