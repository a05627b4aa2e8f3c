"""A script that runs its own search, among other work and through crashes."""

import json

import pytest

from tests.script_searches.test_optuna import SIMPLE, script
from tests.support.bench import GATE, until

HELD = (
    GATE
    + """
def objective(trial):
    x = trial.suggest_float("x", 0, 1)
    print(trial.number, x, file=open("runs", "a"), flush=True)
    if trial.number >= 2:
        wait_for("go")
    return x

first = optuna.create_study(sampler=optuna.samplers.RandomSampler(7))
first.optimize(lambda trial: random.random(), n_trials=1)
sampler = optuna.samplers.RandomSampler(0)
study = optuna.create_study(study_name="s", storage=STORAGE, sampler=sampler)
study.enqueue_trial({"x": 0.5})
study.optimize(objective, n_trials=6, callbacks=[lambda _, t: print("told", t.number)])
assert [t.value for t in study.trials] == [t.params["x"] for t in study.trials]
print("values", len({t.value for t in study.trials}), first.best_value)
"""
)


def hold_two(job, storage=None):
    """Trials 0 and 1 of its second search are done, and 2 and 3 are running."""
    study = job.submit(script(HELD.replace("STORAGE", repr(storage))), "--max-concurrent=2")
    until(lambda: len(job.bench.read("runs").splitlines()) == 4)
    return study


def runs(bench):
    return sorted(line.split() for line in bench.read("runs").splitlines())


def test_the_driver_and_its_trials_go_on_through_a_restart(hpd, job):
    study = hold_two(job)
    hpd.kill_daemon()
    hpd.touch("go")
    until(lambda: len(hpd.titled("hpd shim")) == 1)
    hpd.start()
    hpd.ctl("wait", study["id"])
    assert [number for number, _ in runs(hpd)] == list("012345")
    assert "values 6" in hpd.log(study)
    assert hpd.log(study).count("told") == 6


@pytest.mark.parametrize("storage", [None, "sqlite:///own.db"])
@pytest.mark.parametrize("blow", ["power cut", "driver's shim", "cancel and retry"])
def test_a_driver_that_runs_again_repeats_no_finished_trial(hpd, job, storage, blow):
    study = hold_two(job, storage)
    if blow == "power cut":
        hpd.daemon().suspend()
        hpd.close()
        hpd.start()
    elif blow == "driver's shim":
        hpd.titled("hpd shim 1.job")[0].kill()
    else:
        assert hpd.json("cancel", study["id"])["counts"] == {"completed": 3, "cancelled": 2}
        hpd.ctl("retry", study["id"])
    until(lambda: len(runs(hpd)) == 6)
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert [number for number, _ in runs(hpd)] == list("01223345")
    assert len({tuple(run) for run in runs(hpd)}) == 6
    assert hpd.log(study).endswith(f"values 6 {job.trials()[0]['value']}\n")
    assert job.states() == ["completed"] * 7


HEARD = "heard.append((done.number, study.best_trial.number, len(study.trials)))"
ROW = "print(done.number, file=open('out/rows', 'a'))"
BEST = "study.best_trial.number == done.number and shutil.copy('out/model', 'out/best')"


@pytest.mark.parametrize(
    ("callback", "runs_again"),
    [
        (f"{HEARD}; heard.append(open('out/model').read())", ""),
        (f"{ROW}; {BEST}; study.set_user_attr(str(done.number), 1)", ""),
        (f"{HEARD}; {ROW}", "01"),
    ],
    ids=["memory", "files", "both"],
)
@pytest.mark.parametrize("place", ["in the search", "after it"])
def test_a_script_that_runs_again_has_what_its_callbacks_kept(
    hpd, job, callback, runs_again, place
):
    text = f"""
    import shutil
    shutil.rmtree("out", ignore_errors=True)
    os.makedirs("out")
    heard = []

    def crash_once():
        if not os.path.exists("crashed"):
            open("crashed", "w").write("x")
            wait_for("never")

    def objective(trial):
        if trial.number == 2:
            crash_once()
        print(trial.number, end="", file=open("runs", "a"))
        open("out/model", "w").write(str(trial.number))
        return abs(trial.number - 0.9)

    def callback(study, done):
        {callback}

    study = optuna.create_study()
    study.optimize(objective, n_trials={2 + (place == "in the search")}, callbacks=[callback])
    crash_once()
    print(heard, study.user_attrs)
    """
    text = script(GATE, text)
    study = job.submit(text, "--max-concurrent=1")
    hpd.read("crashed")
    hpd.titled("hpd shim 1.job")[0].kill()
    hpd.ctl("wait", study["id"])
    hpd.write("../plain/crashed", "x")
    assert hpd.log(study).endswith(job.plain(text))
    assert job.files("out") == job.files("../plain/out")
    assert hpd.read("runs") == runs_again + hpd.read("../plain/runs")


def test_a_drain_lets_the_search_end(hpd, job):
    study = hold_two(job)
    stopping = hpd.spawn("hpd", "stop", "--drain")
    assert "Waiting" in stopping.stderr.readline()
    hpd.touch("go")
    assert stopping.wait() == 0
    hpd.start()
    assert hpd.status(study)["state"] == "completed"


def test_a_drain_does_not_wait_for_the_driver_of_a_paused_search(hpd, job):
    study = hold_two(job)
    hpd.ctl("pause", study["id"])
    hpd.touch("go")
    until(lambda: job.states().count("completed") == 5)
    hpd.run("hpd", "stop", "--drain")
    hpd.start()
    hpd.ctl("resume", study["id"])
    assert hpd.json("wait", study["id"])["counts"] == {"completed": 7}
    assert [number for number, _ in runs(hpd)] == list("012345")


def test_one_trial_can_be_cancelled_but_not_retried_and_the_script_sets_the_count(hpd, job):
    study = job.submit(
        script(GATE, "optuna.create_study().optimize(lambda t: t.number or wait_for('never'), 2)")
    )
    until(lambda: job.states() == ["running", "completed"])
    hpd.ctl("cancel", study["id"], 0)
    assert hpd.json("wait", study["id"])["counts"] == {"completed": 1, "cancelled": 1}
    assert "final" in hpd.refusal("retry", study["id"], 0)
    assert "n_trials" in hpd.refusal("extend", study["id"], "--trials=1")


def test_timeouts_and_stalls_are_the_trials_and_not_the_waiting_drivers(hpd, job):
    text = """
    import time
    def objective(trial):
        while trial.number == 0:
            pass
        return 1
    optuna.create_study().optimize(objective, n_trials=2)
    """
    job.run(script(text), "--timeout=3", "--stall-timeout=2", "--max-concurrent=1")
    assert [trial["reason"] for trial in job.trials()] == ["timed out after 3s", None]


ON_A_CARD = """
import card, time
card.hold(int(sys.argv[1]))

def objective(trial):
    card.hold(int(sys.argv[1]) + 2000)
    time.sleep(0.3)
    return trial.suggest_float("x", 0, 1)

wait_for("go")
study = optuna.create_study()
study.optimize(objective, n_trials=3)
card.hold(int(sys.argv[1]) + 2000)
print(*(t.state.name for t in study.trials))
"""


@pytest.mark.parametrize("mib", [400, 2000])
def test_several_drivers_on_one_card_and_two_cores_all_finish(bench, job, install_gpus, mib):
    """At 2,000 MiB each, three of them leave no room for any trial."""
    install_gpus(8)
    bench.start("--cpus=2")
    bench.write("search.py", script(GATE, ON_A_CARD))
    studies = [bench.json("submit", "--", "python", "search.py", mib) for _ in range(3)]
    bench.touch("go")
    for study in studies:
        bench.ctl("wait", study["id"])
        assert bench.log(study).endswith("COMPLETE COMPLETE COMPLETE\n")
    assert bench.json("gpus")[0]["trials"] in ([], ["search's script (just ended)"])


def test_a_waiting_driver_holds_only_its_memory_and_takes_a_lease_before_it_goes_on(
    bench, job, install_gpus
):
    install_gpus(8)
    bench.start("--cpus=2")
    text = """
    import card
    card.hold(1000)
    def pause(study, trial):
        open("told", "w").write("1")
        wait_for("go")
    optuna.create_study().optimize(objective, n_trials=1, callbacks=[pause])
    open("after", "w").write("1")
    """
    study = job.submit(script(GATE, SIMPLE, text), "--gpu-memory=exclusive", "--cpus=2")
    bench.read("told")
    until(lambda: bench.json("gpus")[0]["leased"] == 1000 * 2**20)
    other = bench.submit(
        "open('began', 'w').write('1'); wait_for('end')",
        name="other",
        resources={"gpu_memory": "exclusive", "cpus": 2},
    )
    bench.read("began")
    bench.touch("go")
    until(lambda: "held by other #0" in (bench.status(study)["reason"] or ""))
    assert not (bench.work / "after").exists()
    bench.touch("end")
    assert [bench.json("wait", x["id"])["state"] for x in (other, study)] == ["completed"] * 2


def test_a_lone_driver_that_leaves_no_room_fails_with_both_figures(bench, job, install_gpus):
    install_gpus(8)
    bench.start()
    text = "import card; card.hold(5120)\noptuna.create_study().optimize(objective, n_trials=2)"
    printed = job.run(script(SIMPLE, text), "--gpu-memory=6GiB", status=1)
    assert "holds 5 GiB of the 7.8 GiB on GPU 0 while it waits, and a trial needs 6 GiB" in printed


def test_a_trial_that_catches_running_out_of_a_share_never_reaches_the_study(
    bench, job, install_gpus
):
    install_gpus(8)
    bench.start()
    printed = job.run(
        script("""
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            print(x, file=open("runs", "a"), flush=True)
            if os.environ["HPD_ATTEMPT"] == "0":
                raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
            return x

        study = optuna.create_study()
        study.optimize(objective, n_trials=1, catch=(RuntimeError,))
        print(*(t.value for t in study.trials))
        """),
        "--gpu-memory=1GiB",
    )
    assert bench.read("runs") == printed * 2


def test_a_script_behind_a_wrapper_keeps_its_split_when_it_runs_again(hpd, job):
    text = """
    split = random.random()
    open("began", "w").write("1")
    study = optuna.create_study()
    study.optimize(lambda trial: (trial.number and wait_for("go")) or split, n_trials=2)
    assert [trial.value for trial in study.trials] == [split] * 2
    """
    hpd.write("s.py", script(GATE, text))
    study = hpd.json("submit", "--", "sh", "-c", "python s.py && true")
    until(lambda: hpd.status(study)["counts"] == {"completed": 1, "running": 1})
    hpd.ctl("cancel", study["id"])
    hpd.touch("go")
    hpd.ctl("retry", study["id"])
    assert hpd.json("wait", study["id"])["counts"] == {"completed": 2}


def test_a_notebooks_search_runs_as_trials_of_the_cells_as_they_were_submitted(hpd, job):
    def save(value):
        sources = [
            f"import optuna, threading\n%matplotlib inline\nlock = threading.Lock(){GATE}",
            f"def objective(trial):\n    with lock:\n        return {value}",
            "wait_for('go')\nstudy = optuna.create_study()\nstudy.optimize(objective, n_trials=2)",
        ]
        cells = [{"cell_type": "code", "source": source} for source in sources]
        (hpd.work / "search.ipynb").write_text(json.dumps({"nbformat": 4, "cells": cells}))

    save(1)
    study = hpd.json("submit", "search.ipynb")
    save(2)
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    assert [trial["value"] for trial in job.trials()] == [1, 1]
