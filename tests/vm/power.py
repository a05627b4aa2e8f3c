"""Scenarios in which the power is cut, so that whatever was not synced is lost."""

import json
import random
import time

from tests.vm import data_loss
from tests.vm.user import HeldTrial, outcomes, same, until

_TRIALS_PER_CUT = 10
#: Makes `fsync` and its kin do nothing.
_NO_SYNCING = "LD_PRELOAD=libeatmydata.so"


def cuts(user, seed, count):
    """Cuts at seeded moments of a search lose nothing that was shown, and the search ends."""
    chance, planned = random.Random(seed), _TRIALS_PER_CUT * count
    _submit(user, "search", planned, seed)
    for _ in range(count):
        finished = _completed(user.hpctl("trials search")) + chance.randint(1, 3)
        trials = _await_progress(user, "search", finished)
        assert _completed(trials) < planned, "the search ended before the cut"
        _cut(user, after=chance.choice([0, chance.uniform(0, 2)]))
        same(data_loss.find(user, {"search": trials}), [])

    until("the search ends", lambda: user.hpctl("status search")["ended"])
    trials = _has_ended_well(user, "search", planned)
    same(len({json.dumps(trial["params"]) for trial in trials}), planned)
    interrupted = sum(outcomes(trial).count("interrupted") for trial in trials)
    assert interrupted, "no cut hit a running trial"
    print(f"  {count} cuts interrupted {interrupted} attempts of {planned} trials")


def cut_after_submit(user):
    """A study is there, and runs, after a cut that follows the answer to `hpctl submit`."""
    _submit(user, "acknowledged", 2)
    _cut(user)
    same(data_loss.find(user, {"acknowledged": []}), [])
    _has_ended_well(user, "acknowledged", 2)


def cut_while_stopped(user):
    """A trial that finished while no daemon ran is still finished after a cut."""
    trial = HeldTrial(user, "unseen")
    shim = int(user.run(f"ps -o ppid= -p {trial.pid}").stdout)
    user.run("hpd stop")
    trial.let_go()
    until("the trial's shim has ended", lambda: not user.is_alive(shim))
    _cut(user)
    trial.completes()
    same(user.read(f"{trial.view()['dir']}/result"), str(trial.answer))


def control(user):
    """With syncing disabled, the same comparison finds each kind of loss."""
    _submit(user, "careless-trials", 100, prefix=_NO_SYNCING)
    trials = _await_progress(user, "careless-trials", 1)
    _cut(user)
    _must_find(data_loss.find(user, {"careless-trials": trials}), "result file", "checkpoint")
    user.run("hpctl cancel careless-trials")

    user.drop_in(f"Environment={_NO_SYNCING}")
    _submit(user, "careless-daemon", 100, prefix=_NO_SYNCING)
    trials = _await_progress(user, "careless-daemon", 1)
    _cut(user)
    _must_find(data_loss.find(user, {"careless-daemon": trials}), "study")
    user.drop_in(None)


def _must_find(losses, *kinds):
    found = {loss.kind for loss in losses}
    assert found >= set(kinds), f"expected losses of {kinds}, found {losses}"
    print(f"  lost, as it should be: {', '.join(sorted(found))}")


def _submit(user, name, planned, seed=0, prefix=""):
    spec = {
        "command": ["python", "search.py"],
        "method": "random",
        "seed": seed,
        "metric": {"name": "score", "goal": "minimize"},
        "parameters": {"x": {"min": 0.0, "max": 1.0}, "pause": {"min": 0.2, "max": 1.5}},
        "run_cap": planned,
        "checkpoints": {"keep_best": "all"},
        "resources": {"memory": "64MiB"},  # or the small guest would run one at a time
    }
    user.write(f"{name}.json", json.dumps(spec).encode())
    user.run(f"{prefix} hpctl submit {name}.json")


def _completed(trials):
    return sum(trial["state"] == "completed" for trial in trials)


def _await_progress(user, name, finished):
    def look():
        trials = user.hpctl(f"trials {name}")
        same([trial["reason"] for trial in trials if trial["state"] == "failed"], [])
        return _completed(trials) >= finished and trials

    return until(f"{finished} trials of {name} have completed", look)


def _cut(user, after=0):
    """And boots again. A file that nobody synced shows that the cut was a real one."""
    time.sleep(after)
    user.run("rm -f canary && echo unsynced > canary")
    user.machine.cut_power()
    user.machine.boot()
    assert not user.read("canary"), "a file that was never synced survived the cut"
    user.await_service()


def _has_ended_well(user, name, planned):
    user.run(f"hpctl wait {name}")
    trials = user.hpctl(f"trials {name}")
    same([trial["number"] for trial in trials], list(range(planned)))
    for trial in trials:
        same(outcomes(trial), ["interrupted"] * (len(trial["attempts"]) - 1) + ["completed"])
        assert trial["checkpoint"], f"no checkpoint is shown for {trial}"
    same(data_loss.find(user, {name: trials}), [])
    return trials
