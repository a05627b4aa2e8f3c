"""Hydra scripts, unchanged: in a study file, and as a multirun with a trial for each job."""

import json
import textwrap
import time
from pathlib import Path

import pytest
import yaml

from tests.support.bench import until

CONFIG = """
    defaults: [_self_, {model: small}]
    lr: 0.5
    tag: x
    schedule: null
    optim: {decay: 0.0, betas: [0.9, 0.99]}
"""
#: It bisects towards the higher result, two jobs at a time. With `drift`, each run asks for others.
SWEEPER = """
    import dataclasses, os
    from hydra.core.config_store import ConfigStore
    from hydra.core.plugins import Plugins
    from hydra.plugins.sweeper import Sweeper

    @dataclasses.dataclass
    class Conf:
        _target_: str = "hydra_plugins.halving.Halving"
        direction: str = "maximize"
        drift: float = 0

    ConfigStore.instance().store(group="hydra/sweeper", name="halving", node=Conf)

    class Halving(Sweeper):
        def __init__(self, direction, drift):
            self.drift = drift

        def setup(self, **given):
            self.launcher = Plugins.instance().instantiate_launcher(**given)

        def sweep(self, arguments):
            centre = 8
            for batch, reach in enumerate([4, 2, 1]):
                centre += self.drift * (batch == 1) * os.path.exists("again")
                points, scores = [centre - reach, centre + reach], {}
                jobs = self.launcher.launch([[f"lr={x}"] for x in points], 2 * batch)
                for point, job in zip(points, jobs):
                    if job.status.name == "COMPLETED":
                        assert job.return_value == -abs(point - 11)
                        scores[point] = job.return_value
                centre = max(scores, key=scores.get, default=centre)
            print("found", centre)
"""


def write_app(bench, body, before="", after=""):
    bench.write("conf/config.yaml", CONFIG)
    for name, width in ("small", 1), ("big", 2):
        bench.write(f"conf/model/{name}.yaml", f"width: {width}")
    script = [
        "import json, os, pathlib, hydra, omegaconf",
        textwrap.dedent(before),
        "@hydra.main(config_path='conf', config_name='config', version_base=None)",
        "def main(cfg):",
        textwrap.indent(textwrap.dedent(body), "    "),
        "if __name__ == '__main__':\n    main()",
        textwrap.indent(after, "    "),
    ]
    bench.write("train.py", "\n".join(script))


def multirun(bench, *overrides, options=("--wait",), status=0):
    command = ["--", "python", "train.py", "-m", *overrides]
    return bench.json("submit", *options, *command, status=status)


def test_parameters_arrive_as_overrides_with_no_macro(offline):
    write_app(offline, "print(json.dumps(omegaconf.OmegaConf.to_container(cfg)))\nreturn cfg.lr")
    tags = ["a b, it's [c]=é\\", "1e-3", "true", "", None]
    study = offline.submit(
        command="python train.py --config-name config tag=earlier --config-path conf",
        metric={"name": "result", "goal": "maximize"},
        method="grid",
        parameters={
            "tag": tags,
            "lr": 1e-05,
            "model": "big",
            "+extra": True,
            "schedule": {"value": {"name": "cos", "floor": 1e-05}},
            "optim": {"parameters": {"betas": {"value": [0.5, "x y", None]}}},
        },
        wait=True,
    )
    rest = {"lr": 1e-05, "model": {"width": 2}, "extra": True}
    rest["schedule"] = {"name": "cos", "floor": 1e-05}
    rest["optim"] = {"decay": 0.0, "betas": [0.5, "x y", None]}
    for trial in offline.trials(study):
        assert (trial["value"], trial["attempts"][0]["start"]) == (1e-05, "warm")
        shown = offline.log(study, trial["number"]).splitlines()[-1]
        assert json.loads(shown) == rest | {"tag": trial["params"]["tag"]}
    again = offline.run("sh", "-c", offline.json("best", study["id"])["rerun"]).stdout
    assert json.loads(again) == rest | {"tag": tags[0]}


def test_a_key_that_the_config_lacks_stops_the_study(offline):
    write_app(offline, "print('loss=1')")
    search = {"metric": "loss", "parameters": {"optim.decai": [1, 2, 3]}, "method": "grid"}
    study = offline.submit(**search, max_concurrent=1, wait=True, status=1)
    assert "the nearest to decai is decay" in study["reason"]
    assert "+optim.decai" in study["reason"]
    assert len(offline.trials(study)) == 1


def test_a_multirun_inside_a_trial_is_not_ranked_by_its_last_job(offline):
    write_app(offline, "print(f'loss={cfg.lr * cfg.model.width}')\nreturn cfg.lr")
    search = {"method": "grid", "parameters": {"lr": [1, 2]}, "wait": True}
    study = offline.submit(
        command="python train.py -m model=small,big", metric="loss", status=1, **search
    )
    assert "loss came from 2 series" in study["reason"]
    assert any("drop -m" in note for note in study["notes"])
    metric = {"name": "result", "goal": "minimize"}
    assert (
        offline.submit(command="python train.py -m", metric=metric, **search)["best"]["value"] == 1
    )


def test_a_failure_is_known_by_its_exception(offline):
    write_app(offline, "raise KeyError(cfg.lr)")
    (trial,) = offline.trials(offline.submit(wait=True, status=1))
    assert trial["reason"] == "exit status 1: KeyError: 0.5"


@pytest.mark.parametrize("enters", [False, True])
def test_jobs_run_side_by_side_and_leave_hydras_files(offline, enters):
    body = """
        job = hydra.core.hydra_config.HydraConfig.get()
        pathlib.Path(here, f"met-{job.job.num}").open("a").close()
        wait_for(f"{here}/go")
        pathlib.Path(job.runtime.output_dir, "model.pt").write_text(f"{cfg.lr} {cfg.model.width}")
        loss = cfg.lr / cfg.model.width
        return loss
    """
    write_app(offline, body, before="here = os.getcwd()")
    overrides = ["lr=0.1,0.01", "model=small,big", "+note='a, b'", f"hydra.job.chdir={enters}"]
    study = multirun(offline, *overrides, options=())
    until(lambda: len(list(offline.work.glob("met-*"))) == 4)
    offline.touch("go")
    offline.ctl("wait", study["id"])
    trials = offline.trials(study)
    assert [x["value"] for x in trials] == [0.1, 0.05, 0.01, 0.005]
    assert {x["attempts"][0]["start"] for x in trials} == {"warm"}
    best = offline.json("best", study["id"])
    assert best["params"] == {"lr": 0.01, "model": "big", "note": "a, b"}
    assert Path(best["model"]).read_text() == "0.01 2"
    assert not best["goal_is_assumed"]
    (folder,) = offline.work.glob("multirun/*/*")
    assert sorted(x.name for x in folder.iterdir()) == ["0", "1", "2", "3", "multirun.yaml"]
    assert (folder / "1/model.pt").read_text() == "0.1 2"
    assert yaml.safe_load((folder / "2/.hydra/config.yaml").read_text())["lr"] == 0.01


def test_the_goal_follows_from_what_the_result_is(offline):
    bodies = {
        "acc = cfg.lr\nreturn float(acc)": 0.8,
        "x = {'val_f1': cfg.lr}\nreturn x['val_f1']": 0.8,
        "x = cfg.lr\nprint(f'loss: 3, Accuracy: {x:.2%}')\nreturn x": 0.8,
        "acc = cfg.lr\nprint(f'acc={acc}')\nreturn 1 - acc": 0.8,
        "acc = cfg.lr\nif acc > 1: return acc\nreturn 1 - acc": 0.8,
        "acc = cfg.lr\nif acc > 1: return -float('inf')\nreturn acc": 0.8,
        "x = cfg.lr\nprint(f'rmse={x:.4f}')\nreturn x": 0.123456,
    }
    for body, winner in bodies.items():
        write_app(offline, body)
        study = multirun(offline, "lr=0.123456,0.8")
        best = offline.json("best", study["id"])
        assert (best["params"]["lr"], best["goal_is_assumed"]) == (winner, "1 - acc" in body), body

    write_app(offline, "x = cfg.lr\nprint(f'acc={x}')\nreturn x")
    study = multirun(offline, "lr=0,0.5,0.25", options=["--wait", "--max-concurrent=1"])
    assert study["best"]["value"] == 0.5

    write_app(offline, "return cfg.lr")
    study = multirun(offline, "lr=1,2")
    assert study["best"]["value"] == 1
    assert "--goal maximize" in study["notes"][0]
    assert "assumed to be the lowest" in offline.ctl("best", study["id"]).stdout
    study = multirun(offline, "lr=1,2", options=["--wait", "--goal", "maximize"])
    assert (study["best"]["value"], study["notes"]) == (2, [])


def test_a_job_that_fails_or_returns_no_number_is_not_ranked(offline):
    body = """
        print("f1=0.5")
        return [None, 3, float("nan"), {"f1": 1}, 2][cfg.lr] if cfg.lr >= 0 else exit(0)
    """
    write_app(offline, body)
    study = multirun(offline, "lr=range(6)")
    trials = offline.trials(study)
    assert [x["value"] for x in trials] == [None, 3, None, None, 2, None]
    assert [x["number"] for x in trials if x["state"] == "failed"] == [2, 5]
    assert "IndexError" in trials[5]["reason"]
    assert trials[3]["metrics"] == {"f1": 0.5, "result.f1": 1}
    assert study["best"]["number"] == 4
    for command in (["trials"], ["report", "-o", "r.html"], ["export", "-o", "x.db"]):
        offline.ctl(*command, study["id"])
    unranked = multirun(offline, "lr=-1,3")["id"]
    assert "has returned a number" in offline.refusal("best", unranked)
    assert {"f1", "result.f1"} <= set(offline.ctl("trials", unranked).stdout.split())
    assert "no trial completed" in multirun(offline, "lr=5,6", status=1)["reason"]


def test_jobs_run_in_place_only_if_the_script_would_miss_what_they_change(offline):
    body, before = "seen.append(cfg.lr)\nreturn cfg.lr", "seen = []"
    write_app(offline, body, before, after="print('seen', seen)")
    study = multirun(offline, "lr=2,1")
    assert "seen [2, 1]" in offline.log(study)
    assert [(x["params"], x["value"]) for x in offline.trials(study)] == [
        ({"lr": x}, x) for x in (2, 1)
    ]
    assert "changes `seen`" in study["notes"][0]

    write_app(offline, body, before)
    assert not any("in place" in x for x in multirun(offline, "lr=2,1")["notes"])


def test_a_callback_that_collects_results_gets_them_all(offline):
    callback = """
        from hydra.experimental.callback import Callback

        class Collect(Callback):
            def __init__(self):
                self.seen = []

            def on_job_end(self, config, job_return, **_):
                self.seen.append(job_return.return_value)

            def on_multirun_end(self, config, **_):
                print("collected", sorted(self.seen))
    """
    offline.write("collect.py", callback)
    write_app(offline, "return cfg.lr")
    study = multirun(offline, "lr=1,2,3", "+hydra.callbacks.c._target_=collect.Collect")
    assert "collected [1, 2, 3]" in offline.log(study)
    assert [x["value"] for x in offline.trials(study)] == [1, 2, 3]


def test_a_sweeper_hears_every_result_and_gives_the_goal(offline):
    offline.write("hydra_plugins/halving.py", SWEEPER)
    write_app(offline, "assert cfg.lr not in (4, 12)\nreturn -abs(cfg.lr - 11)")
    study = multirun(offline, "hydra/sweeper=halving")
    assert [x["params"]["lr"] for x in offline.trials(study)] == [4, 12, 6, 10, 9, 11]
    assert "found 11" in offline.log(study)
    assert (study["state"], study["best"]["params"]) == ("completed", {"lr": 11})


@pytest.mark.parametrize("drift", [0, 16])
def test_a_restarted_sweeper_gets_only_the_results_of_the_jobs_that_it_asks_for(offline, drift):
    offline.write("hydra_plugins/halving.py", SWEEPER)
    body = """
        with open("runs.log", "a") as log:
            print(cfg.lr, file=log)
        if cfg.lr == 9:
            wait_for("again")
        return -abs(cfg.lr - 11)
    """
    write_app(offline, body)
    study = multirun(offline, "hydra/sweeper=halving", f"hydra.sweeper.drift={drift}", options=())
    until(lambda: offline.status(study)["counts"].get("completed") == 5)
    offline.ctl("cancel", study["id"])
    offline.ctl("wait", study["id"], status=1)
    offline.touch("again")
    began = int(time.time())
    until(lambda: time.time() >= began + 1)  # the clock names the sweep's folder
    offline.ctl("retry", study["id"])
    offline.ctl("wait", study["id"])
    runs = sorted(map(float, offline.read("runs.log").split()))
    assert runs == sorted([4, 12, 10, 14, 9, 11, *([26, 30, 25, 27] if drift else [9])])
    assert f"found {25 if drift else 11}" in offline.log(study)
    assert offline.json("best", study["id"])["params"] == {"lr": 11}
    assert len(list(offline.work.glob("multirun/*/*"))) == 1


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_optunas_sweeper_and_joblibs_launcher(offline, launcher):
    """`scripts/old-versions` has them, as they need other releases than the rest of the tests."""
    if offline.run("python", "-c", "import hydra_plugins", status=None).returncode:
        pytest.skip("needs hydra-optuna-sweeper")
    write_app(offline, "return cfg.lr")
    settings = ["direction=maximize", "n_trials=5", "n_jobs=2", "storage=sqlite:///sweep.db"]
    plugins = ["hydra/sweeper=optuna", f"hydra/launcher={launcher}"]
    plugins += [f"hydra.sweeper.{x}" for x in settings]
    study = multirun(offline, *plugins, "lr=interval(0,1)")
    trials = offline.trials(study)
    assert [x["value"] for x in trials] == [x["params"]["lr"] for x in trials]
    assert [x["attempts"][0]["start"] for x in trials] == ["warm"] * 5
    (results,) = offline.work.glob("multirun/*/*/optimization_results.yaml")
    best = max(x["value"] for x in trials)
    assert yaml.safe_load(results.read_text())["best_value"] == study["best"]["value"] == best
