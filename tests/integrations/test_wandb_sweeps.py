"""Sweep files and scripts written for Weights & Biases, with the real package."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.bench import Bench, until
from tests.support.reports import stored

both_modes = pytest.mark.parametrize("mode", ["offline", "disabled"])
NO_NETWORK = ["unshare", "--map-root-user", "--net"]

SWEEP = """
    program: train.py
    project: elsewhere
    method: grid
    metric: {name: val.loss, goal: minimize}
    parameters:
      lr: {values: [1e-5, 2e-5]}
      strategy: {value: "no"}
      optimizer:
        parameters:
          name: {value: ädam}
    command:
      - ${env}
      - ${interpreter}
      - ${program}
"""
TRAIN = """
    import argparse, importlib.util, json, os
    import wandb

    assert importlib.util.find_spec("hpctl") is None
    defaults = argparse.Namespace(lr=0.5, epochs=2, optimizer={"name": "sgd", "decay": 0.1})
    run = wandb.init(config=defaults)
    wandb.config.lr = 0.7
    wandb.config.update({"lr": 0.9, "extra": 1}, allow_val_change=True)
    json.dump(dict(run.config), open(os.environ["HPD_TRIAL"], "w"))
    wandb.define_metric("acc*", summary="max")
    for epoch in range(wandb.config.epochs):
        wandb.log({"held": -1, "text": "3", "table": wandb.Table(["a"], [[1]])}, commit=False)
        wandb.log({"held": epoch, "accuracy": 0.5 - epoch}, commit=False)
        run.log({"val": {"loss": wandb.config["lr"] * (2 - epoch)}}, step=10 * epoch + 10)
        print("val.loss=7")
    run.summary["best"] = 1
    wandb.summary.best = 2
    run.summary.update({"group": {"a": 3}})
    run.summary["group"]["b"] = 4
    wandb.log({"late": 5}, commit=False)
"""


@pytest.fixture
def bench(tmp_path):
    """Whoever runs the tests may be logged in, and nothing may reach their account."""
    bench = Bench(tmp_path)
    bench.env = {k: v for k, v in bench.env.items() if not k.startswith(("WANDB", "NETRC", "XDG"))}
    (tmp_path / "user").mkdir()
    bench.env |= {"HOME": str(tmp_path / "user"), "WANDB_ERROR_REPORTING": "false"}
    bench.env["WANDB_MODE"] = "disabled"
    yield bench
    bench.close()


@pytest.fixture
def without_hpd(tmp_path):
    """The variables of an environment that has the libraries, but not hpd."""
    import wandb

    venv.create(tmp_path / "env", symlinks=True)
    packages = sysconfig.get_path("purelib", vars={"base": tmp_path / "env"})
    Path(packages, "libraries.pth").write_text(str(Path(wandb.__file__).parents[1]))
    return {"PATH": f"{tmp_path}/env/bin:{Path(sys.executable).parent}:/usr/bin:/bin"}


@pytest.fixture
def no_network():
    """What goes before a command to run it with no route out."""
    if subprocess.run(["env", *NO_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no network namespace")
    return " ".join(NO_NETWORK)


@both_modes
def test_a_sweep_file_and_its_script_run_unchanged(hpd, without_hpd, mode):
    hpd.write("sweep.yaml", SWEEP)
    hpd.write("train.py", TRAIN)
    study = hpd.json("submit", "sweep.yaml", "--wait", env=without_hpd | {"WANDB_MODE": mode})
    assert [note for note in study["notes"] if "wandb.config" not in note] == []
    trials = hpd.trials(study)
    for number, lr in enumerate([1e-5, 2e-5]):
        assert json.loads(hpd.read(str(number))) == {
            "lr": lr,
            "epochs": 2,
            "strategy": "no",
            "optimizer": {"name": "ädam", "decay": 0.1},
            "extra": 1,
        }
        assert stored(hpd, "val.loss", number) == [[10, 2 * lr], [20, lr]]
        assert trials[number]["attempts"][0]["start"] == "warm"
    assert stored(hpd, "held") == [[10, 0], [20, 1]]
    assert stored(hpd, "best") == [[None, 1], [None, 2]]
    assert trials[0]["metrics"] == {
        "val.loss": 1e-5,
        "held": 1,
        "accuracy": -0.5,
        "accuracy.max": 0.5,
        "best": 2,
        "group.a": 3,
        "group.b": 4,
        "late": 5,
    }


def test_with_no_account_and_no_network_a_script_with_its_own_agent_runs_offline(hpd, no_network):
    del hpd.env["WANDB_MODE"]
    study = hpd.submit(
        """
        import wandb
        def train():
            with wandb.init(project="p", mode="online") as run:
                open(run.dir + "/model", "w").close()
                run.log({"loss": run.config.x})
        wandb.login()
        wandb.agent(wandb.sweep({"method": "random"}), function=train, count=5)
        """,
        wait=True,
        command=f"{no_network} python train.py",
        metric="loss",
        parameters={"x": 0.25},
    )
    assert stored(hpd, "loss") == [[None, 0.25]]
    assert len(list(hpd.work.glob("wandb/offline-run-*/files/model"))) == 1
    assert sum("runs offline" in note or "once in each" in note for note in study["notes"]) == 2


#: Stands in for a version of the package. It shows which mode it is asked for, and sends nothing.
STAND_IN = {
    "wandb/__init__.py": "from wandb.sdk import *\n__version__ = '99'",
    "wandb/sdk.py": """
        import os
        def init(**given):
            open("mode", "w").write(str(given.get("mode")))
        def login(key=None): pass
        setup = sweep = login
    """,
}


@pytest.mark.parametrize(
    ("env", "files", "call", "mode"),
    [
        ({}, {".netrc": "machine elsewhere login user password x"}, "login()", "offline"),
        ({}, {".netrc": "machine api.wandb.ai login user password x"}, "login()", "None"),
        ({}, {".config/wandb/settings": "[default]\nmode = disabled"}, "login()", "None"),
        ({"WANDB_API_KEY": "x"}, {}, "login()", "None"),
        ({"WANDB_MODE": "online"}, {}, "login()", "None"),
        ({}, {}, "login(key='x')", "None"),
    ],
    ids=["no account", "netrc", "settings file", "key", "mode", "key in the script"],
)
def test_only_a_user_who_has_chosen_nothing_is_taken_offline(hpd, env, files, call, mode):
    del hpd.env["WANDB_MODE"]
    for name, text in (STAND_IN | {f"../user/{name}": x for name, x in files.items()}).items():
        hpd.write(name, text)
    hpd.study(f"import wandb; wandb.{call}; wandb.init()", env=env)
    assert hpd.read("mode") == mode


def test_a_version_that_the_hook_does_not_fit_is_noted(hpd):
    for name, text in STAND_IN.items():
        hpd.write(name, text)
    study = hpd.submit("import wandb; wandb.init()", wait=True)
    assert "does not fit wandb 99" in study["notes"][0]


def test_a_warm_trial_keeps_its_media_when_another_ends(hpd):
    study = hpd.submit(
        """
        import os, wandb
        run = wandb.init()
        page = wandb.Html("<p>")
        open("made" + os.environ["HPD_TRIAL"], "w").write(page._path)
        wait_for("go" if run.config.x else "made1")
        run.log({"loss": os.path.exists(page._path), "page": page})
        """,
        method="grid",
        metric="loss",
        parameters={"x": [0, 1]},
    )
    until(lambda: hpd.status(study)["best"])
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert [(x["value"], x["attempts"][0]["start"]) for x in hpd.trials(study)] == [(1, "warm")] * 2
    assert not Path(hpd.read("made1")).parent.exists()


def test_ranks_all_get_the_parameters_and_report_once(hpd):
    hpd.study(
        """
        import os, wandb
        run = wandb.init()
        run.log({"loss": run.config.x + int(os.environ["RANK"])})
        """,
        metric="loss",
        parameters={"x": 3},
        resources={"ranks": 2},
    )
    assert stored(hpd, "loss") == [[None, 3]]


def test_a_trainer_reports_once_under_its_own_names_and_once_under_wandbs(hpd):
    study = hpd.submit(
        """
        import torch, wandb
        from transformers import Trainer, TrainerCallback, TrainingArguments

        class Line(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": ((super().forward(x) - labels) ** 2).mean()}

        class Again(TrainerCallback):
            def on_evaluate(self, args, state, control, metrics, **_):
                wandb.log({**metrics, "own": 1})

        data = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 8
        arguments = TrainingArguments(
            "out", max_steps=4, eval_strategy="steps", eval_steps=2, save_strategy="no",
            report_to="wandb", use_cpu=True,
        )
        Trainer(
            Line(1, 1), arguments, train_dataset=data, eval_dataset=data, callbacks=[Again]
        ).train()
        assert wandb.config.seed == 7
        """,
        wait=True,
        metric="eval/loss",
        parameters={"seed": 7},
        env={"WANDB_MODE": "offline"},
    )
    assert [step for step, _ in stored(hpd, "eval/loss")] == [2, 4]
    assert stored(hpd, "eval_loss") == stored(hpd, "eval/loss")
    assert [len(stored(hpd, name)) for name in ("train_loss", "own")] == [1, 2]
    assert (study["notes"], study["best"]["step"]) == ([], 4)
    assert study["best"]["attempts"][0]["start"] == "warm"


def test_a_job_has_no_parameter_file_and_a_folder_of_runs_is_not_taken_for_wandb(hpd, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (hpd.work / "wandb").mkdir()
    (trial,) = hpd.study(
        "import os, wandb; print('found=%d' % ('WANDB_SWEEP_PARAM_PATH' in os.environ))",
        command=f"{tmp_path}/bare/bin/python train.py",
        metric={"name": "found", "goal": "minimize"},
    )
    assert trial["value"] == 0
