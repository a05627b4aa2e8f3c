"""A Trainer's test set, folds, baselines and hidden NaNs never decide the winner."""

import math
from pathlib import Path

import pytest

# With a rate of 0.25, each step halves the distance from the weight to the training level, 1.
TINY = """
    import argparse, torch
    from transformers import Trainer, TrainingArguments

    class Level(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def forward(self, x, labels):
            return {"loss": ((self.w - labels) ** 2).mean(), "logits": x}

    def rows(level):
        return [{"x": torch.zeros(1), "labels": torch.tensor(float(level))} for _ in range(2)]

    def make(validation=1, model=None, steps=2, rate=0.25, kind=Trainer, **options):
        options = {"eval_strategy": "no" if validation is None else "epoch", **options}
        options = {"save_strategy": "no", "output_dir": "out", **options}
        args = TrainingArguments(
            learning_rate=rate, num_train_epochs=steps, optim="sgd", lr_scheduler_type="constant",
            max_grad_norm=0, use_cpu=True, disable_tqdm=True, report_to=[], **options,
        )
        held_out = None if validation is None else rows(validation)
        return kind(model or Level(), args, train_dataset=rows(1), eval_dataset=held_out)

    parser = argparse.ArgumentParser()
    parser.add_argument("--habit")
    habit = parser.parse_args().habit
"""
HABITS = """
    from tiny import *

    def test_set_last():
        trainer = make()
        trainer.evaluate()
        trainer.train()
        trainer.evaluate(rows(0))
        trainer.eval_dataset = rows(-1)
        trainer.log_metrics("eval", trainer.evaluate())
        make(-2, trainer.model).evaluate()

    def own_evaluate():
        class Twice(Trainer):
            def evaluate(self, eval_dataset=None, **options):
                return super().evaluate(list(eval_dataset or self.eval_dataset)[:1], **options)

        trainer = make(kind=Twice)
        trainer.train()
        trainer.evaluate(rows(0))

    def two_stages():
        first = make()
        first.train()
        reloaded = Level()
        reloaded.load_state_dict(first.model.state_dict())
        make(model=reloaded, steps=1).train()

    def best_at_end():
        trainer = make(0.5, steps=3, save_strategy="epoch", load_best_model_at_end=True)
        trainer.train()

    def saved_midway():
        trainer = make(steps=3, save_strategy="steps", save_steps=2)
        trainer.add_callback(NoLastSave)
        trainer.train()

    def changed_afterwards():
        trainer = make(save_strategy="epoch")
        trainer.train()
        trainer.model.w.data.fill_(0.25)
        trainer.evaluate()

    def diverges():
        make(steps=30, rate=1000, logging_steps=5).train()

    def diverges_after_its_best():
        make(steps=20, rate=1000, save_strategy="epoch", load_best_model_at_end=True).train()

    def folds():
        scores = []
        for level in (1, 1, 0.5):
            trainer = make(level, steps=1)
            trainer.train()
            scores.append(trainer.evaluate()["eval_loss"])
            print("eval_loss", scores[-1])
        return sum(scores) / 3

    def folds_and_their_mean():
        print(f"eval_loss={folds():.6f}")

    from transformers import TrainerCallback

    class NoLastSave(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 2

    globals()[habit]()
"""


def search(bench, script, habits, metric="eval_loss", status=0):
    bench.write("tiny.py", TINY)
    study = bench.submit(
        script,
        wait=True,
        status=status,
        method="grid",
        metric={"name": metric, "goal": "minimize"},
        parameters={"habit": habits},
        max_concurrent=1,
        checkpoints={"keep_best": "all"},
    )
    return study, {trial["params"]["habit"]: trial for trial in bench.trials(study)}


def test_each_trial_has_the_value_of_its_validation_set_and_of_the_model_that_it_keeps(hpd):
    right = {
        "test_set_last": 0.0625,
        "own_evaluate": 0.0625,
        "two_stages": 0.015625,
        "best_at_end": 0,
        "saved_midway": 0.015625,
        "changed_afterwards": 0.5625,
        "diverges": None,
        "diverges_after_its_best": 1999**2,
        "folds_and_their_mean": 0.166667,
        "folds": None,
    }
    study, trials = search(hpd, HABITS, list(right), status=1)
    assert {habit: x["value"] for habit, x in trials.items()} == pytest.approx(right)

    others = {k: x for k, x in trials["test_set_last"]["metrics"].items() if "eval_loss [" in k}
    assert others == {
        "eval_loss [before training]": 1,
        "eval_loss [data set 1]": 0.75**2,
        "eval_loss [data set 2]": 1.75**2,
        "eval_loss [data set 3]": 2.75**2,
    }
    assert Path(trials["best_at_end"]["checkpoint"]).name == "checkpoint-1"
    assert Path(trials["diverges_after_its_best"]["checkpoint"]).name == "checkpoint-1"
    assert trials["saved_midway"]["checkpoint"] is None
    assert trials["changed_afterwards"]["checkpoint"] is None
    assert "`eval_loss [training 1]`, `eval_loss [training 2]`" in study["reason"]


def test_a_nan_that_the_trainer_logs_as_zero_does_not_win(hpd):
    script = """
        from tiny import *
        trainer = make(None, steps=30, rate=float(habit), logging_steps=5)
        trainer.train()
        print("it logged", trainer.state.log_history[-2]["loss"])
    """
    study, trials = search(hpd, script, [0.01, 1000], metric="loss")
    assert "it logged 0.0" in hpd.log(study, trials[1000]["number"])
    assert trials[1000]["reason"] == "reported NaN for loss"
    assert study["best"]["params"] == {"habit": 0.01}


@pytest.mark.long
def test_a_trainer_without_a_validation_set_is_ranked_by_the_one_set_that_it_is_given(hpd):
    script = """
        from tiny import *
        trainer = make(None)
        trainer.evaluate(rows(1))
        trainer.train()
        trainer.evaluate(rows(1))
        trainer.evaluate(trainer.train_dataset[:1] if habit == "two" else trainer.train_dataset)
    """
    study, trials = search(hpd, script, ["one", "two"], status=1)
    assert math.isclose(trials["one"]["value"], 0.0625)
    assert "came from 2 series" in study["reason"]
