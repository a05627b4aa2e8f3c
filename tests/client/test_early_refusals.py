"""Slips that would waste a night are refused at submit, or stop the study in its first trials."""

import json

import pytest

TRAINER = """
    import torch
    from transformers import Trainer, TrainingArguments

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            guess = super().forward(x)
            return {"loss": ((guess - labels) ** 2).mean(), "logits": guess}

    data = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 8
    arguments = TrainingArguments("out", report_to="none", use_cpu=True)
    Trainer(Line(1, 1), arguments, eval_dataset=data, compute_metrics=METRICS).evaluate()
"""
PARSER = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--fp16", type=bool)
    parser.add_argument("--augment", action="store_true")
    print("augment=%d" % parser.parse_args().augment)
"""


@pytest.mark.parametrize(
    ("parameter", "cause", "fix"),
    [
        ("lr: {min: 1, max: 0.0001}", "min (1) is above max (0.0001)", "Swap them"),
        ("lr: tune.loguniform(1e-5, 1e-3)", "no code in a study file is run", "{min: 1e-5"),
        ("bias: ['True', 'False']", "which Python takes for true", "Write false, with no quotes"),
        ("fp16: [true, false]", "`type=bool` in train.py:3", "store_true"),
        ("augment: [true, false]", "takes no value in train.py:4", "${args_no_boolean_flags}"),
        ("seed: {distribution: uniform, min: 1, max: 40}", "this gives floats", "int_uniform"),
        ("lr: {distribution: log_uniform, min: 1, max: 1000}", "exponents", "log_uniform_values"),
    ],
)
def test_a_slip_in_a_parameter_is_refused_with_its_line_cause_and_fix(bench, parameter, cause, fix):
    bench.write("train.py", PARSER)
    bench.write("s.yaml", f"program: train.py\nparameters:\n  {parameter}")
    refusal = bench.refusal("submit", "s.yaml")
    assert "s.yaml:3: parameters." in refusal
    assert cause in refusal
    assert fix in refusal


def test_the_fix_for_a_switch_works(hpd):
    trials = hpd.study(
        PARSER,
        command="python train.py ${args_no_boolean_flags}",
        method="grid",
        metric={"name": "augment", "goal": "minimize"},
        parameters={"augment": [True, False]},
    )
    assert [trial["value"] for trial in trials] == [1, 0]


def test_a_script_that_may_take_its_switch_from_wandb_gets_only_a_note(bench):
    bench.write("train.py", PARSER + "    import wandb; print(wandb.config.fp16)")
    bench.write("s.yaml", "program: train.py\nparameters: {fp16: false}")
    assert "`type=bool`" in bench.json("submit", "s.yaml", "--dry-run")["notes"][0]


def test_a_number_with_an_exponent_and_no_point_reaches_the_script_as_a_float(hpd):
    hpd.write("train.py", "import hpd; hpd.report(double=hpd.params()['lr'] * 2)")
    text = "program: train.py\nmetric: {name: double, goal: minimize}\nrun_cap: 3\n"
    text += "parameters: {lr: {min: 1e-5, max: 2e-5}}"
    hpd.write("s.yaml", text)
    values = [trial["value"] for trial in hpd.trials(hpd.json("submit", "s.yaml", "--wait"))]
    assert len(set(values)) == 3
    assert all(2e-5 <= value <= 4e-5 for value in values)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ({"program": "trian.py"}, "Did you mean train.py?"),
        ({"command": "env A=1 python -u src/train.py"}, "There is no src/train.py"),
        ({"command": "torchrun --nproc_per_node 2 trian.py"}, "There is no trian.py"),
        ({"command": "bash run.sh"}, "There is no run.sh"),
        ({"command": "env A=1 pyhton train.py"}, "There is no command 'pyhton'"),
    ],
)
def test_a_missing_script_is_refused(bench, key, message):
    bench.write("train.py", "")
    bench.write("s.json", json.dumps(key))
    assert message in bench.refusal("submit", "s.json")


@pytest.mark.parametrize(
    ("metrics", "reason"),
    [
        (
            "lambda _: {'accuracy': 1}",
            ["never reported accuracy", "eval_loss", "mean eval_accuracy?"],
        ),
        pytest.param(
            "'accuracy'",
            ["'str' object is not callable", "compute_metrics"],
            marks=pytest.mark.long,
        ),
    ],
    ids=["the metric lacks its prefix", "a string stands for a function"],
)
def test_a_slip_that_only_a_trial_can_show_stops_the_study_early(hpd, metrics, reason):
    study = hpd.submit(
        TRAINER.replace("METRICS", metrics),
        wait=True,
        status=1,
        metric={"name": "accuracy", "goal": "maximize"},
        parameters={"lr": {"min": 0.1, "max": 0.2}},
        run_cap=100,
        max_concurrent=1,
    )
    assert len(hpd.trials(study)) <= 5
    assert [part for part in reason if part not in study["reason"]] == []


def test_a_missing_module_stops_the_study_early(hpd):
    study = hpd.submit(
        wait=True,
        status=1,
        command="python -m trian",
        parameters={"lr": {"min": 0.1, "max": 0.2}},
        max_concurrent=1,
    )
    assert len(hpd.trials(study)) <= 5
    assert "No module named trian" in study["reason"]
