"""Forks of torch's CUDA build, over a stand-in driver. Run with scripts/cuda-build-check."""

import json
import os
import textwrap

import pytest

from tests.script_searches import test_trainer
from tests.script_searches.conftest import Job
from tests.script_searches.test_fork_points import LOAD, in_place

IMPORTS = """\
import torch
import accelerate
from transformers import AutoTokenizer, BertModel, LlamaForCausalLM, Trainer, TrainingArguments
"""
#: The stand-in refuses calls until cuInit, so this tells whether the trial inherited that state.
ENDING = """
import ctypes, json, os
driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
initialised = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
with open("seen", "a") as file:
    facts = {"pid": os.getpid(), "cuda": torch.version.cuda, "initialised": initialised}
    file.write(json.dumps(facts | {"bad_fork": torch.cuda._is_in_bad_fork()}) + "\\n")
"""
DRIVER_STATE = """
import ctypes, os
def driver_state():
    driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
"""
TRIALS = 2


class Study:
    def __init__(self, bench):
        self.bench = bench

    def run(self, script):
        """Returns each trial's first attempt."""
        trials = self.bench.study(script + ENDING, run_cap=TRIALS)
        assert [trial["state"] for trial in trials] == ["completed"] * TRIALS
        self.seen = list(map(json.loads, self.bench.read("seen").splitlines()))
        self.pids = {facts["pid"] for facts in self.seen}
        assert len(self.pids) == TRIALS
        assert all(facts["cuda"] for facts in self.seen), "this is not a CUDA build"
        assert not any(facts["bad_fork"] for facts in self.seen)
        return [trial["attempts"][0] for trial in trials]

    def pids_with(self, event):
        """The processes for which the stand-in driver has logged this event."""
        lines = map(str.split, self.bench.read("driver.log").splitlines())
        return {int(pid) for name, pid in lines if name == event}


@pytest.fixture
def study(bench, install_gpus):
    bench.env["STAND_IN_CUDA_LOG"] = str(bench.work / "driver.log")
    gpus = install_gpus(24, 24)
    (gpus.folder / "site-packages/eager.py").write_text("import torch\ntorch.cuda.is_available()")
    bench.start()
    bench.env["PATH"] = f"{os.environ['CUDA_ENVIRONMENT']}/bin:{bench.env['PATH']}"
    return Study(bench)


def test_the_template_loads_the_driver_and_never_initialises_it(study):
    assert {attempt["start"] for attempt in study.run(IMPORTS)} == {"warm"}
    (template,) = study.pids_with("load")
    assert template not in study.pids
    assert study.pids_with("cuInit") == set()
    assert not any(facts["initialised"] for facts in study.seen)


def test_each_warm_trial_initialises_the_driver_for_itself(study):
    attempts = study.run(IMPORTS + "torch.cuda.is_available()")
    assert {attempt["start"] for attempt in attempts} == {"warm"}
    assert study.pids_with("cuInit") == study.pids
    assert all(facts["initialised"] for facts in study.seen)


def test_an_import_that_initialises_the_driver_makes_trials_cold(study):
    for attempt in study.run("import eager\nimport torch"):
        assert attempt["start"] == "cold"
        assert "initialises CUDA" in attempt["cold_reason"]
    assert (
        study.pids_with("load") & study.pids_with("cuInit") > study.pids
    )  # and the template that was given up


def test_the_imports_before_such_an_import_stay_warm(study):
    assert {attempt["start"] for attempt in study.run("import torch\nimport eager")} == {"warm"}
    assert len(study.pids_with("cuInit") - study.pids) == 1  # the template that was given up
    assert study.pids_with("cuInit") > study.pids
    assert (
        len(study.pids_with("load") - study.pids_with("cuInit")) == 1
    )  # the one that they were forked from


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_trainers_search_runs_its_set_up_once_and_initialises_the_driver_in_each_trial(
    study, ranks
):
    text = """
    def model_init(trial):
        if trial:
            with open("pids", "a") as file:
                print(os.getpid(), torch.cuda._is_in_bad_fork(), file=file)
        return Model()

    make(model_init=model_init).hyperparameter_search(space, n_trials=2, backend="optuna")
    tell(pid=os.getpid())
    """
    job, asking = Job(study.bench), "torch.cuda.is_available()\n"
    cpus = {"ACCELERATE_USE_CPU": "1"} if ranks > 1 else {}  # the stand-in has no NCCL
    job.run(test_trainer.script(asking, LOAD, text), f"--gpus={ranks}", env=cpus)
    assert (study.bench.read("loads"), in_place(job)) == ("x" * ranks, [False] * 2)
    forks = dict(map(str.split, study.bench.read("pids").splitlines()))
    assert list(forks.values()) == ["False"] * 2 * ranks
    assert set(map(int, forks)).isdisjoint([test_trainer.told(study.bench)["pid"]])


def test_a_script_that_asks_for_cuda_at_its_top_forks_at_its_call(study):
    text = """
    import optuna, torch
    torch.cuda.is_available()
    open("loads", "a").write("x")
    search = optuna.create_study()
    search.optimize(lambda trial: driver_state(), n_trials=2)
    print([trial.value for trial in search.trials])
    """
    job = Job(study.bench)
    assert "[3.0, 3.0]" in job.run(DRIVER_STATE + textwrap.dedent(text))  # not initialised
    assert (study.bench.read("loads"), in_place(job)) == ("x", [False] * 2)
    assert len(study.pids_with("cuInit")) == 1  # the fork that asked
