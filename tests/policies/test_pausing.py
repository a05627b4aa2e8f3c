"""Pausing, resuming and making room, each from a checkpoint."""

import json

import pytest

from tests.script_searches.test_trainer import script
from tests.support.bench import GATE, until

LOOP = """
import hpd, os
start = hpd.last_checkpoint()
first = int((start / "step").read_text()) + 1 if start else 0
for step in range(first, 6):
    print(step, file=open("steps", "a"), flush=True)
    if step == 3:
        TROUBLE
    with hpd.checkpoint(step) as folder:
        (folder / "step").write_text(str(step))
    hpd.report(step=step, loss=10 - step)
"""
HELD = LOOP.replace("TROUBLE", "wait_for('go')")


def outcomes(bench, study):
    return [attempt["outcome"] for attempt in bench.trials(study)[0]["attempts"]]


def hold_at_3(bench, **study):
    study = bench.submit(HELD, metric="loss", **study)
    until(lambda: "3" in bench.read("steps") and bench.trials(study)[0]["step"] == 2)
    return study


def test_pause_ends_a_trial_at_its_next_checkpoint_and_frees_its_card(bench):
    bench.start("--simulate-gpus=1x8GiB")
    study = hold_at_3(bench, run_cap=2, max_concurrent=1)
    assert "pausing" in bench.json("pause", study["id"])["reason"]
    bench.kill_daemon()
    bench.touch("go")
    until(lambda: not bench.titled("hpd shim"))
    bench.start("--simulate-gpus=1x8GiB")
    until(lambda: bench.status(study)["state"] == "paused" and not bench.json("gpus")[0]["leased"])
    assert [(t["state"], t["step"]) for t in bench.trials(study)] == [("paused", 3)]
    bench.ctl("resume", study["id"])
    assert bench.json("wait", study["id"])["counts"] == {"completed": 2}
    assert bench.read("steps").split() == list("012345" * 2)
    assert outcomes(bench, study) == ["paused", "completed"]


def test_a_trial_that_cannot_resume_is_left_to_finish(hpd):
    text = "import hpd\nwait_for('go')\nwith hpd.checkpoint(1): pass\nhpd.report(step=1, loss=1)"
    study = hpd.submit(text, metric="loss", run_cap=2, max_concurrent=1)
    hpd.ctl("pause", study["id"])
    hpd.touch("go")
    until(lambda: hpd.status(study)["state"] == "paused")
    assert outcomes(hpd, study) == ["completed"]
    assert hpd.json("cancel", study["id"])["state"] == "cancelled"


def test_a_higher_priority_takes_the_card_of_as_few_as_will_do(bench):
    bench.start("--simulate-gpus=2x8GiB")
    low = hold_at_3(bench, run_cap=2, resources={"gpu_memory": "exclusive"})
    until(lambda: [trial["step"] for trial in bench.trials(low)] == [2, 2])
    options = ["--gpu-memory=exclusive", "--", "true"]
    bench.ctl("submit", *options)
    assert [trial["reason"] for trial in bench.trials(low)] == [None, None]
    high = bench.json("submit", "--priority=1", "--name=urgent", *options)
    reasons = [trial["reason"] or "" for trial in bench.trials(low)]
    assert ["making room for urgent" in reason for reason in reasons] == [False, True]
    bench.touch("go")
    for study in (high, low):
        bench.ctl("wait", study["id"])
    assert [len(trial["attempts"]) for trial in bench.trials(low)] == [1, 2]
    assert sorted(bench.read("steps").split()) == sorted("012345" * 2)


@pytest.mark.parametrize(
    ("trouble", "outcome"),
    [
        ("exit('CUDA out of memory.')", "oom"),
        ("__import__('time').sleep(600)", "stalled"),
        ("__import__('time').sleep(0.5) or os.kill(os.getppid(), 9)", "interrupted"),
    ],
)
def test_a_retry_resumes_and_replaces_the_reports_after_its_checkpoint(bench, trouble, outcome):
    bench.start("--simulate-gpus=1x8GiB")
    first_time = f"hpd.report(step=3, loss=-1); os.environ['HPD_ATTEMPT'] == '0' and ({trouble})"
    first_time = first_time.replace("loss=-1", "loss=-1 if start is None else 7")
    study = bench.submit(
        LOOP.replace("TROUBLE", first_time),
        wait=True,
        metric={"name": "loss", "summary": "best"},
        stall_timeout=1 if outcome == "stalled" else 60,
        resources={"gpu_memory": "1GiB"},
    )
    assert (outcomes(bench, study), study["best"]["value"]) == ([outcome, "completed"], 5)
    assert bench.read("steps").split() == list("0123345")
    assert bench.query("SELECT DISTINCT step, value FROM reports ORDER BY 1") == [
        (step, 10 - step) for step in range(6)
    ]


TRAINER = """
import hashlib, hpd
from transformers import TrainerCallback

class Noisy(Model):
    def forward(self, x, labels):
        return super().forward(torch.nn.functional.dropout(x, 0.3, self.training), labels)

class Gate(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        step = state.global_step + 1
        if hpd.params()["is_paused"] and step in hpd.params()["stops"]:
            open(f"at{step}", "w").write("1")
            wait_for(f"go{step}")

settings = {"max_steps": -1, "num_train_epochs": 3, "per_device_train_batch_size": BATCH}
trainer = make(model_init=lambda: Noisy(), **settings, eval_strategy="epoch", **SAVING)
trainer.add_callback(Gate())
trainer.train()
weights = [x.tolist() for x in trainer.model.parameters()]
evaluated = [x["step"] for x in trainer.state.log_history if "eval_loss" in x]
json.dump([weights, evaluated], open(f"end-{hpd.params()['is_paused']}", "w"))
"""


@pytest.mark.parametrize(
    ("ranks", "saving"),
    [
        (1, {"save_strategy": "no"}),
        pytest.param(2, {"save_total_limit": 1, "save_only_model": True}, marks=pytest.mark.long),
    ],
)
def test_a_trainer_that_is_paused_within_and_between_epochs_ends_bit_identical(
    bench, ranks, saving
):
    bench.start("--simulate-gpus=4x8GiB")
    text = TRAINER.replace("BATCH", str(4 // ranks)).replace("SAVING", repr(saving))
    study = bench.submit(
        script(GATE, text),
        method="grid",
        metric="eval_loss",
        parameters={"is_paused": [False, True], "stops": {"value": [3, 8]}},
        resources={"gpus": ranks},
    )
    bench.read("end-False")
    for step in (3, 8):
        bench.read(f"at{step}")
        bench.ctl("pause", study["id"])
        bench.touch(f"go{step}")
        until(lambda: bench.status(study)["state"] == "paused")
        assert bench.trials(study)[1]["checkpoint"].endswith(f"checkpoint-{step}")
        bench.ctl("resume", study["id"])
    bench.ctl("wait", study["id"])
    assert json.loads(bench.read("end-True")) == json.loads(bench.read("end-False"))
    assert json.loads(bench.read("end-True"))[1] == [4, 8, 12]
    straight, paused = bench.trials(study)
    assert [x["outcome"] for x in paused["attempts"]] == ["paused", "paused", "completed"]
    assert paused["value"] == straight["value"]


@pytest.mark.long
def test_a_trainer_resumes_from_its_last_whole_checkpoint_and_says_what_is_not_exact(hpd):
    text = """
    from transformers import TrainerCallback

    class Trouble(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            print(state.global_step, file=open("steps", "a"), flush=True)
            if state.global_step == 3 and os.environ["HPD_ATTEMPT"] == "0":
                os.makedirs("out/checkpoint-4")
                raise MemoryError
            if state.global_step == 4:
                wait_for("go")

    trainer = make(ignore_data_skip=True)
    trainer.add_callback(Trouble())
    trainer.train(resume_from_checkpoint=os.path.isdir("out/checkpoint-2"))
    """
    study = hpd.submit(script(GATE, text), metric="eval_loss")
    until(lambda: "4" in hpd.read("steps"))
    hpd.ctl("pause", study["id"])
    hpd.touch("go")
    until(lambda: hpd.status(study)["state"] == "paused")
    assert hpd.read("steps").split() == list("0123234")
    assert "ignore_data_skip" in hpd.status(study)["notes"][-1]


@pytest.mark.long
def test_a_later_folds_checkpoint_is_never_taken_for_the_firsts(hpd):
    text = """
    for fold in range(2):
        trainer = make(learning_rate=0.1 * (fold + 1), max_steps=2)
        trainer.train()
        print(fold, trainer.model.layer.weight.tolist(), file=open("folds", "a"), flush=True)
    assert os.environ["HPD_ATTEMPT"] == "1"
    """
    hpd.study(script(text), status=1)
    hpd.ctl("retry", "1")
    hpd.ctl("wait", "1")
    folds = hpd.read("folds").splitlines()
    assert folds[:2] == folds[2:]
