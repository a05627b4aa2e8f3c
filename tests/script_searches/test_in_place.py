"""Searches whose objectives change the script's state, and those that only seem to."""

import pytest

from tests.script_searches.test_optuna import script
from tests.support.bench import GATE, until

KEEPING = """
rows = {}
def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    rows[trial.number] = x
    trial.report(x + 1, 1)
    if trial.number == 1:
        raise optuna.TrialPruned()
    if trial.number == 3:
        wait_for("go")
    return 1 / (trial.number != 2) - x

study = optuna.create_study()
study.optimize(objective, n_trials=5)
print(len(rows), study.best_trial.number)
"""


def test_each_trial_is_on_record_while_it_runs_and_afterwards(hpd, job):
    study = job.submit(script(GATE, KEEPING))
    until(lambda: job.states()[:4] == ["completed", "pruned", "failed", "running"])
    until(lambda: job.trials()[3]["metrics"] and job.trials()[3]["attempts"][-1]["cpus"] == 0)
    assert "runs in its script" in hpd.refusal("cancel", study["id"], 3)
    hpd.kill_daemon()
    hpd.touch("go")
    hpd.start()
    ending = hpd.ctl("wait", study["id"]).stderr
    assert "1 of 5 trials failed; the last was trial 2: ZeroDivisionError" in ending
    (note,) = hpd.status(study)["notes"]
    assert "changes `rows`" in note
    assert "--isolate" in note
    best = hpd.json("best", "search")
    assert hpd.log(study, 0).endswith(f"5 {best['number']}\n")
    assert best["value"] == 1 - best["params"]["x"]
    hpd.ctl("report", "search", "-o", "report.html")
    assert "<html" in hpd.read("report.html")


def test_after_a_power_cut_it_starts_over(hpd, job):
    study = job.submit(script(GATE, KEEPING))
    until(lambda: job.states()[:4] == ["completed", "pruned", "failed", "running"])
    hpd.daemon().suspend()
    hpd.close()
    hpd.touch("go")
    hpd.start()
    hpd.ctl("wait", study["id"])
    first = len(job.trials()) - 5
    assert hpd.log(study).endswith(f"5 {hpd.json('best', 'search')['number'] - first}\n")


@pytest.mark.parametrize(
    ("goes_on", "printed", "best"),
    [
        (False, "['COMPLETE', 'COMPLETE'] 5.0 ['s', 's.before-attempt-1']", 5),
        (True, "['COMPLETE', 'FAIL', 'COMPLETE', 'COMPLETE'] 1.0 ['s']", 1),
    ],
)
def test_starting_over_loses_no_stored_trial_and_hpd_has_the_scripts_best(
    hpd, job, goes_on, printed, best
):
    text = f"""
    rows, storage = [], "sqlite:///s.db"
    def objective(trial):
        rows.append(trial.number == 1 and wait_for("go"))
        return 5 if os.path.exists("go") else 1

    study = optuna.create_study(study_name="s", storage=storage, load_if_exists={goes_on})
    study.optimize(objective, n_trials=2)
    names = sorted(x.study_name for x in optuna.get_all_study_summaries(storage))
    print([trial.state.name for trial in study.trials], study.best_value, names)
    """
    study = job.submit(script(GATE, text))
    until(lambda: job.states() == ["completed", "running"])
    hpd.daemon().suspend()
    hpd.close()
    hpd.touch("go")
    hpd.start()
    hpd.ctl("wait", study["id"])
    assert hpd.log(study).endswith(f"{printed}\n")
    assert hpd.json("best", "search")["value"] == best


def test_isolate_keeps_trials_apart_and_loses_the_change(hpd, job):
    hpd.touch("go")
    assert job.run(script(GATE, KEEPING), "--isolate").startswith("0 ")
    assert "in place" not in job.notes


def test_a_search_that_fails_alike_in_place_ends_early(hpd, job):
    text = "rows = []\noptuna.create_study().optimize(lambda t: rows.append(1) or {}['typo'], 9)"
    assert "5 trials failed alike" in job.run(script(text), status=1)
    assert job.states() == ["failed"] * 5


def test_a_timeout_applies_to_each_trial_in_place(hpd, job):
    text = "optuna.create_study().optimize(lambda t: rows.append(time.sleep(0.7)) or 1, 5)"
    job.run(script("import time\nrows = []\n", text), "--timeout=3")
    assert job.states() == ["completed"] * 5


def test_later_trials_see_what_a_callback_has_changed(hpd, job):
    text = """
    bar = 0
    def raise_bar(study, trial):
        global bar
        bar += 1
    study = optuna.create_study()
    study.optimize(lambda trial: bar, n_trials=4, callbacks=[raise_bar])
    print([trial.value for trial in study.trials])
    """
    assert job.run(script(text), "--max-concurrent=1") == "[0.0, 1.0, 2.0, 3.0]\n"
    assert "in place" not in job.notes


LIBRARIES = """
import functools, io, logging, queue, re
import datasets, numpy as np, pandas as pd, torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, cross_val_score
from hpd.trial.intercept.script_state import Watch

X = np.random.rand(20_000, 4)
frame, table = pd.DataFrame(X, columns=list("abcd")), pd.DataFrame(columns=["x"])
net = torch.nn.Sequential(torch.nn.Linear(4, 300), torch.nn.Linear(300, 300))
loader = torch.utils.data.DataLoader(torch.ones(8, 4), 4, shuffle=True)
ridge, folds, jobs, text = Ridge(), KFold(2, shuffle=True), queue.Queue(), io.StringIO()
rows, words = datasets.Dataset.from_dict({"i": [1, 2]}), (x for x in "abc")

class Data:
    @functools.cached_property
    def mean(self):
        return X.mean()
data = Data()

def train():
    net(torch.ones(4)).sum().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()

for code in sys.argv[1:]:
    if not os.fork():
        watch = Watch(objective := eval(f"lambda: ({code})"))
        objective()
        print(watch.changed(), flush=True)
        os._exit(0)
    os.wait()
"""
CHANGES = {
    "cross_val_score(ridge, X, X[:, 0], cv=folds)": None,
    "frame.groupby('a').b.mean(), frame.values, frame[frame.a > 0.5].copy()": None,
    "[net.eval().to('cpu')(x) for x in loader]": None,
    "rows.shuffle()[0], data.mean, re.compile('a'), logging.getLogger('a').debug('b')": None,
    "ridge.fit(X, X[:, 0])": "ridge.n_features_in_",
    "table.loc.__setitem__(len(table), [1])": "table",
    "frame.iat.__setitem__((7777, 1), 5.0)": "frame",
    "X.__setitem__((9999, 2), 5)": "X",
    "train()": "net",
    "jobs.put(1)": "jobs.unfinished_tasks",
    "text.write('a')": "text",
    "next(words)": "words",
}


def test_libraries_objects_count_as_changed_only_if_they_hold_a_result(bench):
    path = bench.write("look.py", script(LIBRARIES))
    found = bench.run("python", path, *CHANGES, env={"OMP_NUM_THREADS": "1"})
    assert found.stderr == ""
    found = found.stdout.split()
    assert dict(zip(CHANGES, found, strict=True)) == {x: str(y) for x, y in CHANGES.items()}


@pytest.mark.parametrize(
    ("above", "use"),
    [
        ("from concurrent.futures import ThreadPoolExecutor as Pool", "pool.map(abs, [-1])"),
        ("from multiprocessing import Pool", "pool.map(abs, [-1])"),
    ],
)
def test_an_objective_that_needs_the_scripts_threads_runs_where_they_are(hpd, job, above, use):
    text = f"""
    {above}
    pool = Pool(1)
    list({use})
    optuna.create_study().optimize(lambda trial: 2, n_trials=1)
    optuna.create_study().optimize(lambda trial: sum({use}), n_trials=2)
    """
    job.run(script(text))
    assert [(x["value"], x["attempts"][0]["cpus"]) for x in job.trials()] == [
        (2, 1),
        (1, 0),
        (1, 0),
    ]
    assert "which `pool` relies on" in job.notes
