"""A W&B script's runs, steps and summaries mean what they mean to W&B."""

import pytest

from tests.integrations.test_wandb_sweeps import bench  # noqa: F401
from tests.support.reports import stored

HABITS = """
    import os, wandb
    run = wandb.init(config={"optim": {"lr": 9, "name": "sgd"}}, resume="auto")
    habit = run.config.habit
    if habit == "stale":
        run.log({"acc": 0.1}, step=2)
        run.log({"acc": 0.2}, step=2, commit=True)
        run.log({"acc": 0.8}, step=2)
        run.log({"acc": 0.9}, step=0)
    elif habit == "nested":
        run.config.update({"optim": {"lr": 9, "name": "sgd"}})
        assert run.config["optim.lr"] == 0.25 and run.config.optim["name"] == "sgd"
        run.log({"acc": run.config.optim["lr"]})
    elif habit == "crash":
        run.log({"acc": 0.99})
        wandb.finish(exit_code=1)
    elif habit == "caught":
        try:
            with run:
                run.log({"acc": 0.99})
                raise ValueError
        except ValueError:
            pass
    elif habit == "splits":
        for split, value in [("val", 0.6), ("train", 0.9), ("test", 0.8)]:
            run.log({"split": split, "acc": value})
    elif habit == "second run":
        run.log({"other": 1})
        run.finish()
        second = wandb.init()
        second.log({"acc": 0.4, "other": 2})
        print(second.id, second.name, file=open("runs", "a"))
    else:
        wandb.define_metric("a*", summary="max")
        for value in (0.5, 0.7, 0.6):
            wandb.log({"acc": value})
        if habit == "overruled":
            run.summary["acc"] = 0.3
    print(run.id, run.name, file=open("runs", "a"))
"""
VALUES = {
    "stale": 0.2,
    "nested": 0.25,
    "crash": None,
    "caught": None,
    "second run": 0.4,
    "max": 0.7,
    "overruled": 0.3,
    "splits": 0.6,
}


@pytest.mark.parametrize("mode", ["disabled", pytest.param("offline", marks=pytest.mark.long)])
def test_each_trial_is_a_run_of_its_own_and_has_the_value_that_wandb_gives_it(hpd, mode):
    trials = hpd.study(
        HABITS,
        method="grid",
        metric={"name": "acc", "goal": "maximize"},
        parameters={"habit": list(VALUES), "optim.lr": 0.25},
        env={"WANDB_MODE": mode, "WANDB_RUN_ID": "debug", "WANDB_NAME": "mine"},
    )
    assert {x["params"]["habit"]: x["value"] for x in trials} == VALUES
    assert "exit_code=1" in trials[2]["reason"]
    assert (trials[4]["metrics"]["other"], trials[4]["metrics"]["other [run 2]"]) == (1, 2)
    assert stored(hpd, "acc.max", 5)[-1] == [None, 0.7]
    ids, names = zip(*map(str.split, hpd.read("runs").splitlines()), strict=True)
    assert len(set(ids)) == len(set(names)) == len(VALUES) + 1
    assert {"mine-1-0", "mine-1-4-run2"} <= set(names)


def test_a_single_job_keeps_the_users_run(hpd):
    script = "import os; print(os.environ['WANDB_RUN_ID'])"
    study = hpd.submit(script, wait=True, env={"WANDB_RUN_ID": "debug"})
    assert hpd.log(study).split() == ["debug"]


@pytest.mark.parametrize(
    ("use", "status"),
    [
        pytest.param("print('loss=%s' % (lambda lr, **_: lr)(**r.config))", 0, id="all at once"),
        pytest.param("print('loss=1')", 1, id="never", marks=pytest.mark.long),
    ],
)
def test_what_a_parser_drops_may_come_from_the_config(hpd, use, status):
    script = "import argparse, wandb\nargs, _ = argparse.ArgumentParser().parse_known_args()\n"
    script += f"r = wandb.init(config=args)\n{use}"
    keys = {"method": "grid", "metric": "loss", "parameters": {"lr": [1, 2]}}
    study = hpd.submit(script, wait=True, status=status, **keys)
    assert "parameter lr" in study["reason"] if status else study["best"]["value"] == 1


def test_a_parameter_that_no_configuration_reads_stops_the_study(hpd):
    script = """
        import wandb
        config = wandb.init(config={"learning_rate": 0.5}).config
        lr = config.learning_rate
        wandb.log({"loss": config.momentum if config.optimizer == "sgd" else lr})
    """
    keys = {"method": "grid", "metric": "loss", "wait": True}
    parameters = {"optimizer": ["adam", "sgd"], "momentum": [0.1, 0.2]}
    assert hpd.submit(script, parameters=parameters, **keys)["best"]["value"] == 0.1
    study = hpd.submit(script, parameters={**parameters, "lr": [1, 2]}, status=1, **keys)
    assert "parameter lr" in study["reason"]
    assert "learning_rate" in study["reason"]
