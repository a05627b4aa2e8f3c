"""What every logger's integration must do, with the real library and a script without hpd."""

import contextlib
import sqlite3
import textwrap
from typing import NamedTuple

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.reports import stored

VAL_LOSS = {"name": "val_loss", "goal": "minimize"}


def events_in(bench, tag="val_loss"):
    """The values in each folder that TensorBoard would show as a run."""
    folders = {x.parent for x in bench.work.rglob("*tfevents*")}
    runs = {x: EventAccumulator(str(x)).Reload() for x in folders}
    return {
        str(folder.relative_to(bench.work)): [x.value for x in run.Scalars(tag)]
        for folder, run in runs.items()
        if tag in run.Tags()["scalars"]
    }


def from_mlflow(bench, query):
    with contextlib.closing(sqlite3.connect(bench.work / "mlflow.db")) as db:
        return db.execute(query).fetchall()


def mlflow_runs(bench):
    runs = {}
    query = "SELECT name, value FROM metrics JOIN runs USING (run_uuid) ORDER BY step"
    for name, value in from_mlflow(bench, query):
        runs.setdefault(name, []).append(value)
    return runs


class Logger(NamedTuple):
    """`code` defines `train(values, after)`, which logs each value and then calls `after`."""

    code: str
    read: object  # its own logs, by the name of each run
    module: str  # one that hpd attaches to


LOOP = """
def train(values, after):
    for step, value in enumerate(values):
        %s
        after(value)
"""
WRITER = "writer = SummaryWriter('logs')\n" + LOOP % "writer.add_scalar('val_loss', value, step)"
KERAS = """
import keras, numpy
def train(values, after):
    class Score(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            epoch and after(values[epoch - 1])
        def on_epoch_end(self, epoch, logs):
            logs["val_loss"] = values[epoch]
    model, x = keras.Sequential([keras.layers.Dense(1)]), numpy.ones((4, 1))
    model.compile("sgd", "mse")
    model.fit(x, x, 1, len(values), validation_data=(x, x), callbacks=[Score()])
    after(values[-1])
"""
LOGGERS = {
    "torch": Logger(
        "from torch.utils.tensorboard import SummaryWriter\n" + WRITER,
        events_in,
        "torch.utils.tensorboard.writer",
    ),
    "tensorboardX": Logger(
        "from tensorboardX import SummaryWriter\n" + WRITER, events_in, "tensorboardX.writer"
    ),
    "mlflow": Logger(
        "import mlflow\nmlflow.set_experiment('new')\n"
        + LOOP % "mlflow.log_metric('val_loss', value, step=step)",
        mlflow_runs,
        "mlflow.tracking._tracking_service.client",
    ),
    "wandb": Logger(
        "import wandb\nwandb.init()\n" + LOOP % "wandb.log({'val_loss': value}, step=step)",
        None,
        "wandb.sdk",
    ),
    "keras": Logger(KERAS, None, "keras.src.callbacks.callback_list"),
}
every_logger = pytest.mark.parametrize(
    "logger",
    [
        pytest.param(x, id=id, marks=[pytest.mark.long] * (id == "keras"))
        for id, x in LOGGERS.items()
    ],
)


@pytest.fixture
def hpd(offline):
    offline.env |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"}
    offline.env |= {"KERAS_BACKEND": "torch", "KERAS_HOME": str(offline.config)}
    offline.env.pop("MLFLOW_TRACKING_URI", None)
    return offline


def search(hpd, script, xs, status=0, metric=VAL_LOSS, **keys):
    """A grid over `x`, which the script finds in `sys.argv[1]`."""
    keys = {"command": "python train.py ${x}", "method": "grid", "metric": metric, **keys}
    study = hpd.submit(script, wait=True, status=status, parameters={"x": xs}, **keys)
    return study, hpd.trials(study)


@every_logger
def test_values_are_exact_and_count_once_and_a_pruned_trial_leaves_whole_logs(hpd, logger):
    """Trials 0 and 1 start together. Trial 2 trails, and so does 3, which also prints."""
    script = """
        import os, sys
        x = int(sys.argv[1])
        def after(value):
            if x % 2:
                print(f"val_loss={value:.2f}")
            with open(f"steps{x}", "a") as file:
                file.write(".")
        for earlier in range(2 * (x > 1)):
            wait_for(f"done{earlier}")
        train([(1 + 9 * (x > 1)) / (3 + step) for step in range(4)], after)
        open(f"done{x}", "a").close()
    """
    pruner = {"type": "asha", "min_iter": 2, "eta": 2}
    script = logger.code + textwrap.dedent(script)
    study, trials = search(hpd, script, [0, 1, 2, 3], early_terminate=pruner, max_concurrent=2)
    good, bad = [1 / 3, 1 / 4, 1 / 5, 1 / 6], [10 / 3, 10 / 4]
    assert [x["state"] for x in trials] == ["completed", "completed", "pruned", "pruned"]
    for number, values in enumerate([good, good, bad, bad]):
        assert stored(hpd, "val_loss", number) == [list(x) for x in enumerate(values)]
        assert [x for x in trials[number]["metrics"] if "val_loss" in x] == ["val_loss"]
    assert hpd.read("steps2") == hpd.read("steps3") == "."
    assert not [x for x in study["notes"] if "cannot attach" in x or "ranked by" in x]
    if logger.read:
        logs = {name.rpartition("/")[2]: x for name, x in logger.read(hpd).items()}
        for number, values in enumerate([good, good, bad, bad]):
            assert logs[f"study1-trial{number}"] == pytest.approx(values)
    if logger is LOGGERS["mlflow"]:
        query = "SELECT status FROM runs JOIN experiments e USING (experiment_id)"
        statuses = from_mlflow(hpd, f"{query} WHERE e.name = 'new' ORDER BY runs.name")
        assert statuses == [("FINISHED",)] * 2 + [("KILLED",)] * 2


@pytest.mark.parametrize("logger", LOGGERS.values(), ids=LOGGERS)
def test_a_version_that_does_not_fit_is_noted_and_no_other_integration_is_loaded(hpd, logger):
    """An empty module stands for one that has been rewritten."""
    package, _, name = logger.module.rpartition(".")
    hpd.write(f"other_version/{name}.py", "")
    script = f"""
        import importlib, sys, types
        sys.modules["{package}"] = types.ModuleType("{package}")
        sys.modules["{package}"].__path__ = ["other_version"]
        importlib.import_module("{logger.module}")
        print(*sys.modules)
    """
    study = hpd.submit(script, wait=True)
    assert [x for x in study["notes"] if f"cannot attach to this version of {logger.module}" in x]
    loaded = {x.split(".")[3] for x in hpd.log(study).split() if ".integrations." in x}
    others = {"mlflow", "wandb", "keras"} - {package.partition(".")[0]}
    assert loaded.isdisjoint(others)


def test_tensorboard_splits_and_folders_and_a_trial_that_is_signalled(hpd):
    script = """
        import os, signal, sys, time
        from tensorboardX import SummaryWriter
        habit = sys.argv[1]
        if habit == "writers":
            train, val = SummaryWriter("runs/fixed/train"), SummaryWriter(logdir="runs/fixed/val")
        else:
            writer = SummaryWriter("runs/20300101-120000")
        for step, loss in enumerate([0.3, 0.1, 0.2]):
            if habit == "writers":
                val.add_scalar("loss", loss, step)
                train.add_scalar(tag="loss", scalar_value=0.01, global_step=step)
            else:
                writer.add_scalars("loss", {"train": 0.01, "valid": loss}, step)
                writer.add_scalar("rate", 0.5, step)
        if habit == "hparams":
            writer.add_hparams({"x": 1}, {"hparam/best": 0.1})
        if habit == "signalled":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
    """
    _, trials = search(hpd, script, ["writers", "scalars", "hparams", "signalled"], metric="loss")
    assert [x["value"] for x in trials] == [0.2, 0.2, 0.2, None]
    assert trials[0]["metrics"] == {"loss": 0.2, "loss [logged train]": 0.01}
    assert (trials[1]["metrics"]["loss/valid"], trials[2]["metrics"]["hparam/best"]) == (0.2, 0.1)
    assert "SIGTERM" in trials[3]["reason"]
    folders = [f"runs/20300101-120000-study1-trial{number}" for number in (1, 2, 3)]
    assert events_in(hpd, "rate") == dict.fromkeys(folders, [0.5] * 3)
    assert "runs/fixed/val/study1-trial0" in events_in(hpd, "loss")


SEARCHES = {
    "hydra": """
        import hydra
        hydra.main(None, version_base=None)(lambda cfg: train(cfg.x))()
    """,
    "optuna": """
        import optuna
        optuna.create_study().optimize(lambda trial: train(trial.number), n_trials=3)
    """,
}


@pytest.mark.parametrize("library", SEARCHES)
def test_trials_of_a_scripts_own_search_share_no_folder_and_keep_those_of_their_own(hpd, library):
    script = """
        from tensorboardX import SummaryWriter
        def train(x):
            for folder in ("tb", "runs/Jan04_14-15-45_vm", f"own/run_{x}"):
                with SummaryWriter(folder) as writer:
                    writer.add_scalar(folder.partition("/")[0], x, 0)
            return x
    """
    hpd.write("train.py", textwrap.dedent(script) + textwrap.dedent(SEARCHES[library]))
    hpd.json("submit", "--wait", "--", "python", "train.py", "-m", "+x=0,1,2")
    assert events_in(hpd, "own") == {f"own/run_{x}": [x] for x in range(3)}
    for tag in ("tb", "runs"):
        assert sorted(events_in(hpd, tag).values()) == [[0], [1], [2]]


@pytest.mark.long
def test_mlflows_ways_of_logging_under_an_exported_run_in_a_file_store(hpd):
    hpd.env |= {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_TRACKING_URI": f"{hpd.work}/store"}
    script = """
        import os, signal, sys, time, mlflow
        from mlflow.entities import Metric
        habit, client = sys.argv[1], mlflow.MlflowClient()
        with mlflow.start_run() as run:
            mlflow.log_param("habit", habit)
            if habit == "folds":
                for loss in (0.1, 0.4):
                    with mlflow.start_run(nested=True):
                        mlflow.log_metric("val_loss", loss)
                mlflow.log_metric("val_loss", 0.25)
            elif habit == "signalled":
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(60)
            elif habit == "batch":
                batch = [Metric("val_loss", x, 1, step) for step, x in enumerate([0.5, 0.25])]
                client.log_batch(run.info.run_id, batch)
                client.log_batch(run.info.run_id, batch[:1])  # as logging a model does
            else:
                if not client.get_experiment_by_name("own"):
                    open(f".cache/{habit}", "a").close()
                    wait_for(".cache/client1"), wait_for(".cache/client2")
                    client.create_experiment("own")
                own = client.create_run(client.get_experiment_by_name("own").experiment_id)
                client.log_metric(own.info.run_id, "val_loss", 0.25, synchronous=False)
    """
    make = "import mlflow; open('.parent', 'w').write(mlflow.start_run().info.run_id)"
    hpd.submit(make, wait=True)
    parent, habits = hpd.read(".parent"), ["folds", "batch", "client1", "client2", "signalled"]
    (hpd.work / ".cache").mkdir()
    _, trials = search(hpd, script, habits, env={"MLFLOW_RUN_ID": parent})
    assert [x["value"] for x in trials] == [0.25] * 4 + [None]
    assert stored(hpd, "val_loss", 1) == [[0, 0.5], [1, 0.25]]
    runs = {x.read_text(): x.parents[1] / "tags" for x in hpd.work.glob("store/0/*/params/habit")}
    for number, habit in enumerate(habits):
        assert (runs[habit] / "mlflow.parentRunId").read_text() == parent
        assert (runs[habit] / "hpd.trial").read_text() == str(number)
    assert "status: 5" in (runs["signalled"].parent / "meta.yaml").read_text()  # KILLED
    assert len(list(hpd.work.glob("store/[0-9]*/meta.yaml"))) == 2


def test_a_missing_metric_is_told_with_the_names_from_every_route_and_rank(hpd):
    script = """
        import os
        from tensorboardX import SummaryWriter
        rank = os.environ["RANK"]
        SummaryWriter().add_scalar(f"logged{rank}/val_loss", 0.5)
        print(f"printed{rank}=0.5")
    """
    keys = {"max_concurrent": 1, "resources": {"gpus": 0, "ranks": 2}}
    study, trials = search(hpd, script, [1, 2, 3], status=1, **keys)
    assert len(trials) == 1, [x["reason"] for x in trials]
    assert "only logged0/val_loss, logged1/val_loss, printed0, printed1." in study["reason"]


TRAINERS = {
    "eval_loss": """
        import torch
        from transformers import Trainer, TrainingArguments
        class Line(torch.nn.Linear):
            def forward(self, x, labels):
                return {"loss": ((super().forward(x) - labels) ** 2).mean()}
        data = [{"x": torch.ones(1), "labels": torch.ones(1)}] * 8
        arguments = TrainingArguments(
            "out", num_train_epochs=3, eval_strategy="epoch", save_strategy="no", use_cpu=True,
            report_to=["tensorboard", "mlflow"],
        )
        Trainer(Line(1, 1), arguments, train_dataset=data, eval_dataset=data).train()
    """,
    "val_loss": """
        import lightning, torch
        from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
        class Line(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.line = torch.nn.Linear(1, 1)
            def training_step(self, x):
                self.logger.experiment.add_scalar("own", 1, self.global_step)
                return self.line(x).square().mean()
            def validation_step(self, x):
                self.log("val_loss", self.line(x).square().mean())
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
        data = torch.utils.data.DataLoader(torch.ones(1, 1))
        loggers = [TensorBoardLogger("logs"), MLFlowLogger(tracking_uri="sqlite:///mlflow.db")]
        lightning.Trainer(max_epochs=3, logger=loggers).fit(Line(), data, data)
    """,
    "val_mae": """
        import keras, mlflow, numpy
        mlflow.keras.autolog(log_models=False)
        model, x = keras.Sequential([keras.layers.Dense(1)]), numpy.ones((4, 1))
        model.compile("sgd", "mse", metrics=["mae"])
        board = keras.callbacks.TensorBoard("logs")
        model.fit(x, x, epochs=3, validation_data=(x, x), callbacks=[board])
    """,
}


@pytest.mark.long
@pytest.mark.parametrize("metric", TRAINERS, ids=["transformers", "lightning", "keras"])
def test_what_a_trainer_passes_on_to_its_loggers_counts_once(hpd, metric):
    _, trials = search(hpd, TRAINERS[metric], [1, 2], metric={"name": metric, "goal": "minimize"})
    for number, trial in enumerate(trials):
        assert len(stored(hpd, metric, number)) == 3
        assert [x for x in trial["metrics"] if x.startswith(metric)] == [metric]
        assert len(stored(hpd, "own", number)) == 3 * (metric == "val_loss")
    assert len(from_mlflow(hpd, f"SELECT * FROM metrics WHERE key = '{metric}'")) == 6


@pytest.mark.long
def test_keras_evaluations_stages_and_the_model_that_it_saves(hpd):
    script = """
        import sys, keras, numpy
        x, habit = numpy.ones((4, 1)), sys.argv[1]
        def fit(model, **options):
            return model.fit(x, x, epochs=6, validation_data=(x + 0, x / 4), **options)
        def build():
            model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
            model.compile(keras.optimizers.SGD(0.05), "mse")
            return model
        model = build()
        model.evaluate(x, x * 9)
        if habit == "two models":
            fit(build())
        elif habit == "stages":
            fit(model, verbose=0)
        saver = keras.callbacks.ModelCheckpoint("best.keras", save_best_only=habit == "best")
        losses = fit(model, callbacks=[saver], verbose=int(habit != "stages")).history["val_loss"]
        print(f"kept={(min(losses) if habit == 'best' else losses[-1])!r}")
        print(f"tested={model.evaluate(x * 2, x)!r}")
    """
    _, trials = search(hpd, script, ["last", "best", "stages", "two models"])
    for trial in trials:
        assert trial["value"] == trial["metrics"]["kept"]
        assert trial["metrics"]["loss"] == trial["metrics"]["tested"]
    assert trials[1]["value"] < trials[0]["value"]
    assert [step for step, _ in stored(hpd, "val_loss", 2)] == list(range(12))


@pytest.mark.long
def test_keras_knows_data_by_content_and_a_model_that_is_saved_once_restored(hpd):
    script = """
        import sys, keras, numpy
        x, habit = numpy.arange(8.0).reshape(8, 1) / 8, sys.argv[1]
        model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile("sgd", "mse")
        callbacks = [
            keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
            keras.callbacks.ModelCheckpoint("last.keras"),
        ]
        model.fit(x[:4], x[:4], epochs=3, validation_data=(x, -x), callbacks=callbacks)
        if habit.startswith("saved"):
            model.save("final.keras")
        for _ in range(2):
            print(f"held={model.evaluate(x[4:], x[4:])!r}")
        print(f"fitted={model.evaluate(x[:4], y=x[:4])!r}")
        print(f"other={model.evaluate(x[4:], x[:4])!r}")
    """
    for habit, name in ("saved", "final.keras"), ("unsaved", "last.keras"):
        study, (trial, _) = search(hpd, script, [habit, f"{habit} too"])
        scores, best = trial["metrics"], hpd.json("best", study["id"])
        names = ["loss", "loss [logged train]", "loss [logged test set 2]"]
        assert [scores[x] for x in names] == [scores[x] for x in ("held", "fitted", "other")]
        assert best["model"].endswith(name)
        assert best["model_may_differ"] == (habit == "unsaved")


def test_a_logged_metric_drives_pbt_and_scores_checkpoints_whatever_its_steps_count(hpd):
    script = """
        import hpd
        from tensorboardX import SummaryWriter
        writer, start = SummaryWriter("logs"), hpd.last_checkpoint()
        for epoch in range(int(start.name[5:]) + 1 if start else 1, 5):
            with hpd.checkpoint(epoch) as folder:
                (folder / "weights").touch()
            writer.add_scalar("rate", 0.1, 100 * epoch)
            writer.add_scalar("val_loss", hpd.params()["x"] / epoch, 100 * epoch)
    """
    keys = {"parameters": {"x": {"min": 1.0, "max": 2.0}}, "pbt": {"population": 2, "interval": 2}}
    best = hpd.submit(script, wait=True, method="pbt", metric=VAL_LOSS, **keys)["best"]
    assert best["value"] == best["params"]["x"] / 4
    assert best["checkpoint"].endswith("step-4")
    assert len(stored(hpd, "val_loss", best["number"])) in (2, 4)
