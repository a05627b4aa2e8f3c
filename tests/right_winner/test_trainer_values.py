"""A Trainer's values are those of a straight run, and its settings are those that were searched."""

import json

import pytest

from tests.script_searches.test_trainer import script

HABITS = """
import hpd
from transformers import EarlyStoppingCallback, TrainerCallback

p = hpd.params()
habit, rate = p.get("habit"), p.get("learning_rate", 0.1)
quick = {"max_steps": 1, "eval_steps": 1, "save_strategy": "no"}

class Crash(TrainerCallback):
    def __init__(self, step=None):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        self.at(state.global_step)

    def at(self, step):
        if step == self.step and p["crashes"] and os.environ["HPD_ATTEMPT"] == "0":
            raise MemoryError

class ByHand(TrainerCallback):
    def on_step_begin(self, args, state, control, optimizer, **_):
        optimizer.param_groups[0]["lr"] = rate

class Small(Model):
    def forward(self, x, labels):
        room = 16 if os.environ["HPD_ATTEMPT"] != "0" and habit == "packed" else 4
        if len(x) > room and self.training:
            raise RuntimeError("CUDA out of memory.")
        return super().forward(x, labels)

def own(make_optimizer, *callbacks, **settings):
    model, trainer = Model(), make(**quick, **settings)
    data = {"train_dataset": rows, "eval_dataset": rows, "callbacks": list(callbacks)}
    return Trainer(model, trainer.args, optimizers=(make_optimizer(model), None), **data)

def resumed(crash_at, *callbacks, **settings):
    trainer = make(**{"learning_rate": rate, "logging_steps": 3, **settings})
    crash = Crash(crash_at)
    for callback in (crash, *callbacks):
        trainer.add_callback(callback)
    output = trainer.train()
    crash.at("end")
    logs = [{k: x for k, x in log.items() if "loss" in k} for log in trainer.state.log_history]
    ending = [output.global_step, output.training_loss, logs, trainer.model.layer.bias.item()]
    speed = output.metrics["train_steps_per_second"] * output.metrics["train_runtime"]
    json.dump([ending, round(speed)], open(f"ending {os.environ['HPD_TRIAL']}", "w"))

if habit == "within a window":
    resumed(5, eval_on_start=True)
elif habit == "after the last step":
    resumed("end", logging_steps=4, lr_scheduler_type="constant")
elif habit == "after an epoch":
    resumed(4, logging_strategy="epoch", eval_strategy="epoch")
elif habit == "after an early stop":
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    resumed("end", EarlyStoppingCallback(1, 100), **best)
elif habit == "scaled":
    make(**quick, learning_rate=rate / 10).train()
elif habit == "capped":
    make(**quick, learning_rate=min(rate, 1e-4)).train()
elif habit == "second stage":
    first = make(**quick, learning_rate=0.01)
    first.train()
    make(Trainer, lambda: first.model, **quick, learning_rate=rate).train()
elif habit == "groups":
    groups = lambda layer: [{"params": layer.bias, "lr": rate * 2}, {"params": layer.weight}]
    own(lambda m: torch.optim.SGD(groups(m.layer), 0.1)).train()
elif habit == "callback":
    own(lambda m: torch.optim.SGD(m.parameters(), 0.1), ByHand()).train()
elif habit == "later loop":
    make(**quick).train()
    torch.optim.SGD(Model().parameters(), rate)
elif habit == "forgotten":
    make(**quick).train()
elif habit == "own optimizer":
    own(lambda m: torch.optim.SGD(m.parameters(), lr=0.1), learning_rate=rate).train()
elif habit == "no warm-up":
    make(**quick, warmup_steps=p["warmup_steps"], lr_scheduler_type="constant").train()
elif habit == "steps from epochs":
    make(num_train_epochs=p["num_train_epochs"], max_steps=p["num_train_epochs"] * 4).train()
else:
    given = {name: x for name, x in p.items() if name.endswith(("_size", "_epochs"))}
    make(Trainer, lambda: Small(), max_steps=10, auto_find_batch_size=True, **given).train()
"""
RESUMES = ["within a window", "after the last step", "after an epoch", "after an early stop"]
RATES = {"learning_rate": [5e-4, 0.2]}


def search(bench, habits, status=0, **parameters):
    grid = {"method": "grid", "metric": "eval_loss", "max_concurrent": 1}
    parameters = {"habit": habits, **parameters}
    return bench.submit(script(HABITS), wait=True, status=status, parameters=parameters, **grid)


def assert_resumes_change_nothing(bench, study):
    trials = [trial for trial in bench.trials(study) if trial["params"]["habit"] in RESUMES]
    for resumed in (trial for trial in trials if trial["params"]["crashes"]):
        (straight,) = [t for t in trials if t["params"] == resumed["params"] | {"crashes": False}]
        assert len(resumed["attempts"]) == 2
        assert resumed["metrics"]["train_loss"] == straight["metrics"]["train_loss"]
        ending, steps = json.loads(bench.read(f"ending {resumed['number']}"))
        assert [ending, steps] == json.loads(bench.read(f"ending {straight['number']}"))
        assert steps == ending[0]


def assert_stops(bench, habit, fix, **parameters):
    study = search(bench, [habit], status=1, **parameters)
    assert (study["state"], study["best"]) == ("failed", None)
    assert fix in study["reason"]
    return study


def test_a_resume_changes_no_value_and_a_derived_rate_is_no_fault(hpd):
    study = search(hpd, [*RESUMES[:2], "scaled"], crashes=[False, True], **RATES)
    assert study["counts"] == {"completed": 12}
    assert_resumes_change_nothing(hpd, study)


def test_a_shrunk_batch_fails_its_trial_and_an_unused_parameter_stops_the_study(hpd):
    unused = {**RATES, "num_train_epochs": [1, 2]}
    fix = "Pass the parameter to TrainingArguments"
    study = assert_stops(hpd, "small", fix, **unused, per_device_train_batch_size=[16, 4])
    assert "max_steps=10 overrules it" in study["reason"]
    shrunk, _ = hpd.trials(study)
    assert "per_device_train_batch_size=16 does not fit" in shrunk["reason"]


@pytest.mark.long
def test_rarer_habits_are_told_apart_too(hpd):
    assert_resumes_change_nothing(hpd, search(hpd, RESUMES[2:], crashes=[False, True]))
    on_purpose = ["second stage", "capped", "groups", "callback", "later loop"]
    assert search(hpd, on_purpose, **RATES)["counts"] == {"completed": 10}
    assert search(hpd, ["steps from epochs"], num_train_epochs=[1, 2])["counts"] == {"completed": 2}
    assert search(hpd, ["forgotten"], learning_rate=[0.1])["counts"] == {"completed": 1}
    assert_stops(hpd, "own optimizer", "give that lr=args.learning_rate", **RATES)
    assert_stops(hpd, "no warm-up", "has no warm-up", warmup_steps=[1, 2])


@pytest.mark.long
def test_each_ranks_share_of_the_loss_outlasts_a_resume(bench):
    bench.start("--simulate-gpus=2x8GiB")
    parameters = {"habit": RESUMES[:2], "crashes": [False, True]}
    text = script(HABITS).replace("json.dump([", "trainer.is_world_process_zero() and json.dump([")
    grid = {"method": "grid", "metric": "eval_loss", "resources": {"gpus": 2}}
    assert_resumes_change_nothing(bench, bench.submit(text, True, parameters=parameters, **grid))


@pytest.mark.long
def test_a_batch_that_packing_left_no_room_for_runs_again(bench):
    bench.start("--simulate-gpus=1x8GiB")
    parameters = {"habit": ["packed"], "per_device_train_batch_size": [16, 8]}
    packed = {"method": "grid", "metric": "eval_loss", "resources": {"gpu_memory": "1GiB"}}
    for trial in bench.study(script(HABITS), parameters=parameters, **packed):
        assert [attempt["outcome"] for attempt in trial["attempts"]] == ["oom", "completed"]


@pytest.mark.long
def test_a_scripts_own_search_of_epochs_under_max_steps_is_stopped(hpd):
    search = """
    def epochs(trial):
        return {"num_train_epochs": trial.suggest_int("epochs", 3, 9)}

    make().hyperparameter_search(epochs, n_trials=20, backend="optuna")
    """
    hpd.write("search.py", script(search))
    command = ["--wait", "--max-concurrent=1", "--", "python", "search.py"]
    study = hpd.json("submit", *command, status=1)
    assert "max_steps=6 overrules it" in study["reason"]
    assert len(hpd.trials(study)) == 1
