"""Optuna scripts that have never heard of hpd."""

import json
import textwrap

import pytest

HEAD = """
import os, random, sys
import optuna
optuna.logging.set_verbosity(optuna.logging.ERROR)
"""
EVERYTHING = """
import numpy as np

random.seed(1)
np.random.seed(2)
own = np.random.default_rng(3)
offset = own.normal()

def objective(trial):
    kind = trial.suggest_categorical("kind", ["flat", "deep", None])
    x = trial.suggest_float("x", -3, 3)
    if kind == "deep":
        x += trial.suggest_int("layers", 1, 4) * trial.suggest_float("w", 0.01, 1, log=True)
    noise = (random.random() + np.random.rand() + own.random()) / 10
    trial.set_user_attr("seen", {"shape": (1, 2), "noise": np.float32(noise), "a": np.arange(3)})
    print("trial", trial.number, trial.params, len(trial.study.trials), trial.user_attrs)
    if trial.number == 3:
        raise KeyError("three")
    for step in range(3):
        trial.report(x * x + noise / (step + 1), step)
        if trial.should_prune():
            raise optuna.TrialPruned()
    return x * x + offset + noise

def watch(study, trial):
    print("callback", trial.number, trial.state.name, trial.value, random.random())
    if trial.number == 11:
        study.stop()

study = optuna.create_study(
    sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=4),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
)
study.enqueue_trial({"kind": "flat", "x": 0.5})
study.optimize(objective, n_trials=40, catch=(KeyError,), callbacks=[watch])
print(study.best_params, study.best_value, study.best_trial.user_attrs, np.random.rand())

center = study.best_params["x"] + own.random()
def second(trial):
    y = trial.suggest_float("y", center - 1, center + 1)
    return y, (y - center) ** 2 + random.random()

front = optuna.create_study(
    directions=["maximize", "minimize"], sampler=optuna.samplers.RandomSampler(4)
)
for _ in range(2):
    front.optimize(second, n_trials=2)
print([(t.number, t.values) for t in front.best_trials], [t.state.name for t in study.trials])
"""
SIMPLE = """
def objective(trial):
    return trial.suggest_float("x", 0, 1)
"""


def script(*parts):
    return HEAD + "".join(map(textwrap.dedent, parts))


def test_a_seeded_script_prints_what_it_prints_under_plain_python(hpd, job):
    printed = job.run(script(EVERYTHING), "--max-concurrent=1")
    assert printed == hpd.run("python", "search.py").stdout
    trials = job.trials()
    assert [t["number"] for t in trials] == list(range(16))
    assert {t["state"] for t in trials} == {"completed", "pruned", "failed"}
    assert {t["attempts"][0]["start"] for t in trials} == {"warm"}
    assert trials[0]["params"] == {"kind": "flat", "x": 0.5}
    assert "KeyError: 'three'" in trials[3]["reason"]
    assert hpd.json("best", "search")["number"] >= 12


def test_trials_run_side_by_side_on_one_split_and_then_draw_their_own(hpd, job):
    printed = job.run(
        script("""
        import json, numpy as np, time
        split = [random.random(), np.random.rand(), np.random.default_rng().random()]
        split += [random.Random().random(), list({"a", "b", "c", "d", "e"})]
        kept = np.random.default_rng(0)

        def objective(trial):
            open(f"here-{trial.number}", "w")
            while not os.path.exists("here-3"):
                time.sleep(0.01)
            own = [random.random(), np.random.rand(), np.random.default_rng().random()]
            trial.set_user_attr("all", [split, own + [kept.random(), os.getpid()]])
            return 1

        study = optuna.create_study()
        study.optimize(objective, n_trials=4)
        print(json.dumps([split, [t.user_attrs["all"] for t in study.trials]]))
        """)
    )
    split, trials = json.loads(printed)
    assert [theirs for theirs, _ in trials] == [split] * 4
    assert len({x for _, own in trials for x in own}) == 4 * 5
    assert json.loads(job.run((hpd.work / "search.py").read_text()))[0][:4] != split[:4]


def test_a_crash_or_an_exception_costs_one_trial(hpd, job):
    printed = job.run(
        script("""
        def objective(trial):
            if trial.number == 1:
                os.kill(os.getpid(), 11)
            return [1, 0, float("nan"), None, (1, 2), 2][trial.number]

        study = optuna.create_study(direction="maximize")
        try:
            study.optimize(objective, n_trials=7)
        finally:
            open("finally", "a").write("x")
        print(study.best_value, *(t.state.name for t in study.trials))
        """)
    )
    assert printed == "2.0 COMPLETE FAIL FAIL FAIL FAIL COMPLETE FAIL\n"
    reasons = " | ".join(str(trial["reason"]) for trial in job.trials())
    for cause in ("SIGSEGV", "NaN", "returned None", "2 values for 1", "IndexError"):
        assert cause in reasons
    assert hpd.read("finally") == "x"


def test_a_search_in_which_all_fails_ends_early_unless_the_script_expects_that(hpd, job):
    failing = "optuna.create_study().optimize(lambda trial: {}['typo'], n_trials=9, catch=CATCH)"
    printed = job.run(script(failing.replace("CATCH", "()")), "--max-concurrent=1", status=1)
    assert "5 trials failed alike" in printed
    assert "KeyError: 'typo'" in printed
    job.run(script(failing.replace("CATCH", "KeyError")))
    assert job.states() == ["failed"] * 9


def test_only_the_driver_writes_to_the_scripts_storage(hpd, job):
    text = script(
        SIMPLE,
        """
        import sqlalchemy

        @sqlalchemy.event.listens_for(sqlalchemy.engine.Engine, "before_cursor_execute")
        def spy(connection, cursor, statement, *_):
            if statement.startswith(("INSERT", "UPDATE", "DELETE")):
                print(os.getpid(), file=open("writers", "a"))

        url = "sqlite:///own.db"
        try:
            study = optuna.create_study(study_name="kept", storage=url)
        except optuna.exceptions.DuplicatedStudyError:
            study = optuna.load_study(study_name="kept", storage=url)
        before = len(study.trials)
        study.enqueue_trial({"x": 0.25})
        study.optimize(lambda trial: objective(trial) + before, n_trials=3)
        print(os.getpid(), [int(t.value) for t in study.trials], study.trials[before].params)
        """,
    )
    first, second = (job.run(text).split(" ", 1) for _ in range(2))
    assert second[1] == "[0, 0, 0, 3, 3, 3] {'x': 0.25}\n"
    assert set(hpd.read("writers").split()) == {first[0], second[0]}


@pytest.mark.parametrize(
    ("call", "count"),
    [
        ("study.optimize(objective, timeout=0.001)", range(1, 9)),
        ("study.optimize(lambda t: (t.number > 1 and study.stop()) or 1)", range(3, 99)),
        ("study.optimize(objective, n_trials=0)", [0]),
        ("study.optimize(objective, callbacks=[optuna.study.MaxTrialsCallback(3)])", [3]),
        (
            "study.sampler = optuna.samplers.GridSampler({'x': [0, 0.5, 1]})\n"
            "study.optimize(objective)",
            [3],
        ),
    ],
)
def test_the_search_ends_when_the_script_says(hpd, job, call, count):
    printed = job.run(
        script(SIMPLE, f"study = optuna.create_study()\n{call}\nprint(len(study.trials))")
    )
    assert int(printed) in count
    assert job.states() == ["completed"] * int(printed)


def test_a_callback_that_raises_ends_the_running_trials_and_reaches_the_script(hpd, job):
    printed = job.run(
        script("""
        import time
        def halt(study, trial):
            raise LookupError
        study = optuna.create_study()
        try:
            study.optimize(lambda t: time.sleep(600 * t.number) or 1, n_trials=3, callbacks=[halt])
        except LookupError:
            print(*(t.state.name for t in study.trials))
        study.optimize(lambda trial: len(study.trials), n_trials=1)
        print(study.trials[-1].value)
        """)
    )
    assert printed == "COMPLETE FAIL FAIL\n4.0\n"
    assert job.states() == ["completed", "cancelled", "cancelled", "completed"]


def test_isolated_objects_reach_the_objective_as_themselves_and_none_is_pickled(hpd, job):
    printed = job.run(
        script("""
        import threading, warnings
        warnings.simplefilter("ignore")
        lock, acts = threading.Lock(), [lambda x: x, lambda x: -x]

        def objective(trial):
            trial.set_user_attr("lock", lock)
            kind = trial.suggest_categorical("kind", [float, complex])
            shape = trial.suggest_categorical("shape", [(1,), (1, 2)])
            return trial.suggest_categorical("act", acts)(len(shape)) * (kind is float)

        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
        study.optimize(objective, n_trials=24)
        print(study.best_value, study.best_params["kind"] is float, study.best_params["shape"])
        """),
        "--max-concurrent=1",
        "--isolate",
    )
    assert printed == "-2.0 True (1, 2)\n"
    assert "holds only text" in job.notes


IN_ONE_PROCESS = """
pids = set()
optuna.create_study().optimize(lambda trial: pids.add(os.getpid()) or 1, n_trials=2)
assert pids == {os.getpid()}
"""


def test_interception_can_be_switched_off_and_never_reaches_inside_a_trial(hpd, job):
    job.run(script(IN_ONE_PROCESS), "--no-intercept")
    job.run(script(IN_ONE_PROCESS), env={"HPD_INTERCEPT": "0"})
    assert job.states() == ["completed"]
    hpd.study(script(IN_ONE_PROCESS), run_cap=1)
    nested = (
        f"optuna.create_study().optimize(lambda _: exec({IN_ONE_PROCESS!r}, globals()) or 1, 2)"
    )
    job.run(script(nested))
    assert job.states() == ["completed"] * 2


def test_an_optuna_that_does_not_fit_is_named_and_left_alone(hpd, job):
    job.run(script("optuna.__version__ = '2.10.1'", IN_ONE_PROCESS))
    assert "does not fit Optuna 2.10.1" in job.notes


def test_trials_fork_from_a_script_that_a_wrapper_has_started(hpd, job):
    hpd.write(
        "sub/s.py",
        script(
            SIMPLE,
            "assert os.environ['A'] == sys.argv[1] == '${b}'\n",
            "optuna.create_study().optimize(objective, 3)",
        ),
    )
    wrapper = "echo x >> wraps; cd sub; A='${b}' python s.py '${b}'; echo done"
    assert (
        hpd.ctl("submit", "--wait", "--name=search", "--", "bash", "-c", wrapper).stdout == "done\n"
    )
    assert [(t["state"], t["attempts"][0]["start"]) for t in job.trials()] == [
        ("completed", "warm")
    ] * 3
    assert hpd.read("wraps") == "x\n"


def test_of_several_ranks_one_drives_and_all_hear_the_same_in_each_trial(hpd, job):
    printed = job.run(
        script("""
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            trial.report(x, 0)
            print(trial.number, x, trial.should_prune(), file=open("heard", "a"))
            return x

        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.5))
        study.optimize(objective, n_trials=6)
        print("after")
        """),
        "--ranks=2",
    )
    assert printed == "after\n"
    heard = hpd.read("heard").splitlines()
    assert (len(heard), len(set(heard))) == (12, 6)


def test_a_second_process_of_a_job_has_its_own_search_and_sees_the_real_storage(hpd, job):
    text = """
    url = "sqlite:///d.db"
    study = optuna.create_study(storage=url, study_name=sys.argv[1], load_if_exists=True)
    study.optimize(lambda trial: int(sys.argv[1]), n_trials=2)
    print([trial.value for trial in study.trials])
    """
    hpd.write("s.py", script(text))
    done = hpd.ctl("submit", "--wait", "--", "sh", "-c", "for x in 1 2 1; do python s.py $x; done")
    assert done.stdout == "[1.0, 1.0]\n[2.0, 2.0]\n[1.0, 1.0, 1.0, 1.0]\n"
    assert "another process of the job" in done.stderr


def test_an_ordinary_jobs_generators_are_as_unrelated_as_ever(hpd, job):
    hpd.write("s.py", "import random, numpy\nprint(random.random(), numpy.random.rand())")
    printed = hpd.ctl("submit", "--wait", "--", "sh", "-c", "python s.py; python s.py").stdout
    assert len(set(printed.split())) == 4


def test_an_objective_may_be_an_object_that_writes_through_its_trial(hpd, job):
    printed = job.run(
        script("""
        import functools, numpy as np

        class Task:
            def __init__(self):
                self.chance = random.Random(1)

            def objective(self, trial, other):
                write = trial.storage.set_trial_user_attr
                write(trial._trial_id, "drawn", self.chance.random() + other.random())
                if trial.number == 0:
                    trial.study.add_trial(optuna.trial.create_trial(value=7))
                return 1

        def main():
            study, task = optuna.create_study(), Task()
            objective = functools.partial(task.objective, other=np.random.default_rng(0))
            study.optimize(objective, n_trials=3)
            print([(trial.value, trial.user_attrs) for trial in study.trials])

        main()
        """),
        "--max-concurrent=1",
    )
    assert printed == hpd.run("python", "search.py").stdout
