"""The three ways of reporting, and that no report counts twice."""

import json
from pathlib import Path

import pytest

from tests.support.bench import until
from tests.support.reports import stored

TRAINER = """
    import argparse, pathlib
    import torch
    from transformers import Trainer, TrainingArguments

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            guess = super().forward(x)
            return {"loss": ((guess - labels) ** 2).mean(), "logits": guess}

    class Subclass(Trainer):
        pass

    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    torch.manual_seed(0)
    data = [{"x": torch.tensor([x / 8]), "labels": torch.tensor([x / 4])} for x in range(8)]
    arguments = TrainingArguments(
        "out", learning_rate=parser.parse_args().lr, max_steps=6, eval_strategy="steps",
        eval_steps=2, save_steps=3, report_to="none", use_cpu=True,
    )
    trainer = Subclass(Line(1, 1), arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    losses = [[x["step"], x["eval_loss"]] for x in trainer.state.log_history if "eval_loss" in x]
    pathlib.Path(arguments.output_dir, "losses").write_text(str(losses))
    pathlib.Path("out", "by the script itself").touch()
"""


@pytest.mark.parametrize(
    "command",
    [
        "env PYTHONPATH=. python train.py",
        pytest.param("sh -c 'python train.py $0'", marks=pytest.mark.long),
    ],
)
def test_an_unchanged_trainer_reports_exactly_and_saves_in_its_own_folder(hpd, command):
    study = hpd.submit(
        TRAINER,
        wait=True,
        command=command,
        method="grid",
        metric="eval_loss",
        parameters={"lr": [0.01, 0.1]},
    )
    for trial in hpd.trials(study):
        out = Path(trial["dir"], "out")
        losses = json.loads((out / "losses").read_text())
        assert [step for step, _ in losses] == [2, 4, 6]
        assert stored(hpd, "eval_loss", trial["number"]) == losses
        assert (trial["value"], trial["checkpoint"]) == (losses[-1][1], str(out / "checkpoint-6"))
        assert trial["attempts"][0]["start"] == ("warm" if command.startswith("env") else "cold")
    assert study["best"]["params"] == {"lr": 0.1}
    assert [path.name for path in (hpd.work / "out").iterdir()] == ["by the script itself"]
    assert sum("output_dir" in note for note in study["notes"]) == 1


@pytest.mark.long
def test_a_single_job_keeps_its_output_dir(hpd):
    hpd.write("train.py", TRAINER)
    job = hpd.json("submit", "--wait", "--", "python", "train.py", "--lr=0.1")
    assert hpd.trials(job)[0]["checkpoint"] == str(hpd.work / "out/checkpoint-6")


@pytest.mark.long
def test_a_trainer_that_has_lost_the_hook_is_noted(hpd):
    command = ["sh", "-c", "unset PYTHONPATH; python train.py --lr=0.1"]
    study = hpd.submit(TRAINER, wait=True, command=command, metric="eval_loss")
    assert "without hpd's hook" in study["notes"][-1]


def test_printed_lines_count_from_any_language(hpd):
    lines = r"""loss=4\nstep=2 loss=3\nloss: 1e-1\n{"step": 9, "loss": 2}"""
    (trial,) = hpd.study(command=["printf", lines], metric="loss")
    assert stored(hpd, "loss") == [[None, 4], [2, 3], [None, 0.1], [9, 2]]
    assert (trial["value"], trial["step"]) == (2, 9)


@pytest.mark.parametrize(("goal", "value"), [("minimize", 1), ("maximize", 5)])
def test_summary_best_takes_the_best_report(hpd, goal, value):
    (trial,) = hpd.study(
        command=["printf", r"x=nan\nx=3\nx=1\nx=5\nx=nan\n"],
        metric={"name": "x", "goal": goal, "summary": "best"},
    )
    assert trial["value"] == value


def test_a_name_that_is_reported_is_not_also_read_from_the_output(hpd):
    study = hpd.submit(
        """
        import numpy, hpd
        print("loss=0 other=8")
        wait_for("go")
        hpd.report(step=numpy.int64(1), loss=numpy.float32(0.5))
        print("loss=0")
        """,
        metric={"name": "loss", "summary": "best"},
    )
    until(lambda: stored(hpd, "loss"))
    hpd.touch("go")
    assert hpd.json("wait", study["id"])["best"]["metrics"] == {"loss": 0.5, "other": 8}
    assert stored(hpd, "loss") == [[1, 0.5]]


def test_threads_and_forked_children_lose_no_report(hpd):
    hpd.study(
        """
        import multiprocessing, threading, hpd
        def work(first):
            for step in range(first, first + 500):
                hpd.report(step=step, loss=step)
        work(0)
        workers = [multiprocessing.get_context("fork").Process(target=work, args=(500,))]
        workers += [threading.Thread(target=work, args=(first,)) for first in (1000, 1500)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
        """,
        metric="loss",
    )
    assert sorted(stored(hpd, "loss")) == [[step, step] for step in range(2000)]


def test_a_flood_of_reports_is_thinned_but_keeps_the_best_and_the_last(hpd):
    (trial,) = hpd.study(
        "for i in range(200_000): print(f'loss={abs(i - 123_456)}')",
        metric={"name": "loss", "summary": "best"},
    )
    assert (trial["value"], trial["metrics"]) == (0, {"loss": 199_999 - 123_456})
    assert len(stored(hpd, "loss")) < 100_000


CHECKPOINTS = """
    import os, hpd
    start = hpd.last_checkpoint()
    first = int((start / "step").read_text()) + 1 if start else 0
    for step in range(first, 12):
        with hpd.checkpoint(step) as folder:
            (folder / "step").write_text(str(step))
            assert (step, os.environ.get("HPD_ATTEMPT")) != (11, "0")
        hpd.report(step=step, first=first)
    print(hpd.params())
"""


def test_a_retry_finds_the_last_checkpoint_that_was_completed(hpd):
    study = hpd.submit(
        CHECKPOINTS, wait=True, status=1, metric={"name": "first", "goal": "minimize"}
    )
    hpd.ctl("retry", study["id"])
    best = hpd.json("wait", study["id"])["best"]
    assert (best["value"], Path(best["checkpoint"], "step").read_text()) == (11, "11")
    assert "AssertionError" in hpd.log(study, "0", "--attempt=0")


def test_the_api_does_no_harm_outside_hpd(bench):
    bench.write("train.py", CHECKPOINTS)
    assert bench.run("python", "train.py").stdout == "{}\n"
    assert [path.name for path in bench.work.iterdir()] == ["train.py"]
