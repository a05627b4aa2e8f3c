"""Where trials fork from, and what a fork must not share with its script."""

import os
import sqlite3

import pytest

from tests.script_searches import test_trainer
from tests.script_searches.test_optuna import SIMPLE, script
from tests.support.bench import GATE, until

#: It initialises the stand-in driver, and a process that was forked after that fails as on a card.
CUDA = """
import ctypes
began_in = []
def use_cuda():
    began_in[:] = began_in or [os.getpid()]
    assert began_in[0] == os.getpid(), "Cannot re-initialize CUDA in forked subprocess"
    ctypes.CDLL("libcuda.so.1").cuInit(0)
"""
LOAD = "open('loads', 'a').write('x')\n"


@pytest.fixture
def cards(bench, install_gpus):
    install_gpus(8, 8)
    bench.start()
    return bench


def on_cuda(between, after=""):
    text = f"""
    import ctypes, logging, time
    logging.basicConfig(filename="log", level="INFO")
    {LOAD}
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    holder, split = os.getpid(), random.random()
    logging.info("on the card")
    print("on the card")
    {between}
    study = optuna.create_study(storage="sqlite:///own.db", study_name="s")
    study.optimize(lambda trial: split + (holder != os.getpid()), n_trials=3)
    assert [trial.value for trial in study.trials] == [split] * 3
    {after}
    """
    return script(text)


def in_place(job):
    return [trial["attempts"][-1]["cpus"] == 0 for trial in job.trials()]


def test_trials_fork_from_just_before_cuda_and_a_later_search_runs_in_place(cards, job):
    caching = "os.makedirs('out', exist_ok=True); os.path.exists('c') or open('c', 'w').write('x')"
    printed = job.run(on_cuda(caching, "study.optimize(lambda trial: 1, n_trials=1)"))
    assert in_place(job) == [False, False, False, True]
    assert (cards.read("loads"), printed) == ("x", "on the card\n")
    assert cards.read("log").count("on the card") == 1
    assert "has initialised CUDA before the call" in job.notes


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        ("open('rows', 'a').write('x')", "there it writes rows"),
        ("os.makedirs(f'run-{time.time_ns()}')", "there it makes run-"),
        ("os.system('echo x >> rows')", "there it runs echo"),
        ("os.mkdir('kept')", "ends with FileExistsError"),
        ("os.path.isdir('kept') and os.rmdir('kept'); os.mkdir('kept')", "removes kept"),
    ],
)
def test_what_must_not_be_repeated_after_cuda_happens_once(cards, job, between, cause):
    job.run(on_cuda(between))
    assert in_place(job) == [True] * 3
    assert cause in job.notes
    assert [len(x.read_text().strip()) for x in cards.work.glob("rows")] in ([], [1])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_trainer_that_has_initialised_cuda_keeps_its_trials_apart(cards, job, ranks):
    text = """
    def on_the_card():
        use_cuda()
        return Model()

    trainer = make(model_init=on_the_card)
    tell(best=trainer.hyperparameter_search(space, n_trials=2).objective)
    """
    job.run(
        test_trainer.script(CUDA, LOAD, text), f"--gpus={ranks}", env={"ACCELERATE_USE_CPU": "1"}
    )
    assert in_place(job) == [False] * 2
    assert cards.read("loads") == "x" * ranks
    assert test_trainer.told(cards)["best"] == cards.json("best", "search")["value"]


def test_a_script_that_asks_for_its_folder_above_the_call_gives_each_trial_its_own(hpd, job):
    text = """
    folder = os.environ["HPD_TRIAL_DIR"]
    study = optuna.create_study()
    study.optimize(lambda trial: trial.set_user_attr("at", folder) or 1, n_trials=2)
    print(*(trial.user_attrs["at"] for trial in study.trials))
    """
    assert job.run(script(LOAD, text)).split() == [trial["dir"] for trial in job.trials()]
    assert hpd.read("loads") == "x"


def test_pools_that_the_script_has_used_work_in_its_trials_and_after_them(hpd, job):
    text = """
    import torch
    from joblib import Parallel, delayed

    def work(trial=None):
        total = torch.ones(600, 600).exp().log().sum().item()
        return total + sum(Parallel(2)(delayed(abs)(x) for x in (-1, -2)))

    before, study = work(), optuna.create_study()
    study.optimize(work, n_trials=2)
    print({before, work(), *(trial.value for trial in study.trials)})
    """
    assert job.run(script(text), "--cpus=2", "--stall-timeout=20") == "{360003.0}\n"
    assert in_place(job) == [False] * 2


@pytest.mark.parametrize("given", [None, "1"])
def test_the_set_up_tokenizes_on_all_cores_unless_told_otherwise(hpd, job, given):
    text = script("import tokenizers; print(os.environ['RAYON_NUM_THREADS'])")
    printed = job.run(text, env=given and {"RAYON_NUM_THREADS": given})
    assert printed.strip() == (given or str(len(os.sched_getaffinity(0))))


def test_trials_are_not_charged_for_the_data_that_they_share(hpd, job):
    text = """
    import numpy, time
    data = numpy.ones(2**26)
    optuna.create_study().optimize(lambda trial: time.sleep(0.4) or data.sum(), n_trials=3)
    """
    job.run(script(text), "--max-concurrent=1")
    assert max(x["attempts"][0]["memory_peak"] for x in job.trials()) < 2**26  # an eighth of it


def test_a_template_that_is_killed_is_made_again(hpd, job):
    text = "optuna.create_study().optimize(lambda t: wait_for('go') or 1, n_trials=3)"
    study = job.submit(script(GATE, text), "--max-concurrent=1", "--no-warm-start")
    until(lambda: hpd.titled("hpd shim 1.0"))
    (template,) = hpd.titled("hpd template")
    template.kill()
    hpd.touch("go")
    assert hpd.json("wait", study["id"])["counts"] == {"completed": 3}
    until(lambda: not hpd.titled("hpd template"))


@pytest.mark.parametrize("folder", ["'out'", "f'out/{time.time_ns()}'"])
def test_a_script_that_starts_again_keeps_its_finished_trials_files(hpd, job, folder):
    text = """
    import shutil, time
    shutil.rmtree("out", ignore_errors=True)
    os.makedirs(out := FOLDER)
    open(f"{out}/rows", "w").write("n\\n")

    def objective(trial):
        if trial.number == 2:
            wait_for("go")
        open(f"{out}/{trial.number}.pt", "w").write("x")
        return open(f"{out}/rows", "a").write(f"{trial.number}\\n")

    optuna.create_study().optimize(objective, n_trials=3)
    """
    study = job.submit(script(GATE, text.replace("FOLDER", folder)), "--max-concurrent=1")
    until(lambda: job.states() == ["completed", "completed", "running"])
    hpd.daemon().suspend()
    hpd.close()
    hpd.touch("go")
    hpd.start()
    hpd.ctl("wait", study["id"])
    (rows,) = hpd.work.glob("out/**/rows")
    assert sorted(x.name for x in rows.parent.glob("*.pt")) == ["0.pt", "1.pt", "2.pt"]
    assert rows.read_text() == "n\n0\n1\n2\n"


@pytest.mark.parametrize("deed", ["wait_for('never')", "rows.append(wait_for('never'))"])
def test_a_cancelled_study_leaves_no_trial_running_in_its_storage(hpd, job, deed):
    text = f"rows = []\noptuna.create_study(storage='sqlite:///s.db').optimize(lambda t: {deed}, 1)"
    study = job.submit(script(GATE, text))
    until(lambda: job.states() == ["running"] and hpd.status(study)["method"] == "TPESampler")
    until(lambda: stored_states(hpd) == [("RUNNING",)])
    assert hpd.json("cancel", study["id"])["counts"] == {"cancelled": 1}
    assert stored_states(hpd) == [("FAIL",)]


def stored_states(bench):
    return sqlite3.connect(bench.work / "s.db").execute("SELECT state FROM trials").fetchall()


def test_a_search_whose_trials_all_fail_fails_its_study(hpd, job):
    job.run(script(SIMPLE, "optuna.create_study().optimize(lambda t: 1 / 0, 2)"), status=1)
    assert "no trial completed" in job.notes
    assert "ZeroDivisionError" in job.notes
