"""Pruners decide as the libraries that they stand in for, and compare equal progress."""

import contextlib
import json
import math
import random
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import pytest

from hpctl.studyfile import load
from hpd.policies import pruning
from hpd.protocol.spec import EarlyTerminate, FloatRange, Objective, Parameter, Resources, StudySpec
from hpd.protocol.wire_structs import Exit, Policy, Report
from hpd.samplers import service
from hpd.trial.intercept.ray_schedulers import Schedule
from tests.support.scheduling import Scheduler, cpu_machine

pytestmark = pytest.mark.filterwarnings("ignore")
ASHA = EarlyTerminate("asha", 1, (1, 2, 4, 8, 16, 32), 2.0)
RULES = [
    ASHA,
    msgspec.structs.replace(ASHA, by_percentile=True),
    EarlyTerminate("hyperband", 1, (1, 3, 9, 27), strict=True),
    EarlyTerminate("hyperband", 1, (1, 3, 9, 27)),
    EarlyTerminate("median", 2, least_others=1),
]
each_rule = pytest.mark.parametrize("rule", RULES, ids=["asha", "ray", "strict", "lax", "median"])


class Race(Scheduler):
    """The real scheduler, with all trials running. After each report it has only the rungs that
    it has saved, as after a restart."""

    is_checked = False

    def __init__(self, rule, size, goal="minimize"):
        super().__init__(cpu_machine(size))
        space, metric = [Parameter(("x",), FloatRange(0, 1))], [Objective("y", goal)]
        spec = StudySpec("s", [], "random", metric, space, size, early_terminate=rule)
        self.study = self.submit(msgspec.structs.replace(spec, resources=Resources(memory=1)))
        self.trials, self.disk = dict(self.study.running), self.store.tables[self.study.id]
        assert len(self.trials) == size

    def write(self, trial, entry):
        super().write(self.trials[trial].attempt_id, entry)

    def reload_rungs(self):
        self.study.policy.tables.clear()
        self.study.policy.tables.update({name: dict(x) for name, x in self.disk.items() if x})

    def report(self, trial, value, progress=None):
        """Why the trial is stopped there, if it is."""
        self.write(trial, Report(None, {"y": value}, progress=progress))
        self.reload_rungs()
        pruned = self.trials[trial].attempt.pruned
        return pruned and pruned.reason

    def run(self, trial, curve, progresses):
        """The progress at which the trial is stopped, if it is."""
        return next((at for at in progresses if self.report(trial, curve(at), at)), None)


def reports(seed, size, length, at_once):
    """Yields the trial, count and value of each report, and is sent whether that stopped it.
    Values are eighths, so that many tie and all sums are exact."""
    chance, counts, waiting = random.Random(seed), Counter(), list(range(size))
    levels = [chance.uniform(0, 2) for _ in waiting]
    while waiting:
        trial = chance.choice(waiting[:at_once])
        counts[trial] += 1
        value = levels[trial] + 2 / counts[trial] + chance.gauss(0, 0.4)
        is_stopped = yield trial, counts[trial], round(value * 8) / 8
        if is_stopped or counts[trial] == length:
            waiting.remove(trial)


def compare(rule, goal, reference, length=20):
    """`reference()` gives a function that takes a report and says whether it stops the trial."""
    decisions = Counter()
    for seed, at_once in enumerate([1, 4, 16]):
        race, theirs = Race(rule, 16, goal), reference()
        stream, is_stopped = reports(f"{rule} {seed}", 16, length, at_once), None
        with contextlib.suppress(StopIteration):
            while True:
                trial, count, value = stream.send(is_stopped)
                value *= 1 if goal == "minimize" else -1
                is_stopped = bool(race.report(trial, value))
                assert is_stopped == theirs(trial, count, value), (seed, trial, count)
                decisions[is_stopped] += 1
    assert min(decisions[True], decisions[False]) >= 3


@pytest.mark.parametrize(
    ("goal", "keys"),
    [
        ("minimize", {"min_iter": 3}),
        ("maximize", {"min_iter": 1, "eta": 2}),
        ("minimize", {"min_iter": 2, "eta": 1.5, "strict": True}),
        ("maximize", {"min_iter": 2, "strict": False}),
        ("minimize", {"max_iter": 20, "s": 3, "eta": 2.5}),
        ("minimize", {"min_iter": 5, "max_iter": 27, "s": 2}),
    ],
)
def test_hyperband_decides_as_wandb_does(tmp_path, goal, keys):
    from sweeps import RunState, SweepRun
    from sweeps.hyperband_stopping import hyperband_stop_runs

    config = {"metric": {"name": "y", "goal": goal}}
    config["early_terminate"] = {"type": "hyperband", **keys}

    def reference():
        runs = {}

        def stops(trial, _, value):
            run = runs.setdefault(trial, SweepRun(name=str(trial)))
            run.history.append({"y": value})
            run.state = RunState.running
            stopped = hyperband_stop_runs(list(runs.values()), config)
            run.state = RunState.finished  # so that only the run that has reported is judged
            return bool(stopped)

        return stops

    (tmp_path / "study.json").write_text(json.dumps({"command": "train", **config}))
    compare(load(tmp_path / "study.json").spec.early_terminate, goal, reference)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("ASHAScheduler", "min", {}),
        ("ASHAScheduler", "max", {"grace_period": 2, "reduction_factor": 2}),
        ("ASHAScheduler", "min", {"reduction_factor": 2.5}),
        ("ASHAScheduler", "min", {"reduction_factor": 1.3}),
        ("ASHAScheduler", "min", {"reduction_factor": 1.3, "stop_last_trials": False}),
        ("ASHAScheduler", "min", {"reduction_factor": 2, "max_t": 4, "stop_last_trials": False}),
        ("ASHAScheduler", "max", {"reduction_factor": 2, "brackets": 3}),
        ("MedianStoppingRule", "min", {"grace_period": 0}),
        ("MedianStoppingRule", "max", {"grace_period": 4}),
        ("MedianStoppingRule", "min", {"grace_period": 2.5, "min_samples_required": 1}),
    ],
)
def test_a_ray_schedulers_rule_decides_as_ray_does(kind, mode, options):
    from ray.tune import schedulers  # which does not start Ray

    def make():
        return getattr(schedulers, kind)("training_iteration", "y", mode, **options)

    schedule = Schedule(make(), {}, "minimize", None)
    policy = msgspec.convert(schedule.policy, Policy)
    assert schedule.most_evaluations == (
        100 if kind == "ASHAScheduler" and "stop_last_trials" not in options else math.inf
    )

    def reference():
        scheduler, controller = make(), SimpleNamespace(get_live_trials=list)

        def stops(number, count, value):
            if kind == "ASHAScheduler":  # Ray would draw the bracket
                bracket = pruning.bracket_of(policy.early_terminate.brackets, number)
                scheduler._trial_info[number] = scheduler._brackets[bracket]
            result = {"training_iteration": count, "y": value}
            return scheduler.on_trial_result(controller, RayTrial(number), result) == "STOP"

        return stops

    compare(policy.early_terminate, policy.judged_by.goal, reference)


class RayTrial(NamedTuple):
    trial_id: int


def test_brackets_are_dealt_in_the_shares_in_which_ray_draws_them():
    from ray.tune.schedulers import ASHAScheduler

    scheduler = ASHAScheduler(metric="y", mode="min", brackets=3)
    for number in range(4000):
        scheduler.on_trial_add(None, RayTrial(number))
    rule = msgspec.structs.replace(ASHA, brackets=3)
    ours = Counter(pruning.bracket_of(rule.brackets, number) for number in range(100))
    theirs = Counter(map(scheduler._brackets.index, scheduler._trial_info.values()))
    assert all(abs(ours[x] / 100 - theirs[x] / 4000) < 0.06 for x in range(3))


def test_a_median_rule_that_only_puts_trials_off_stops_none():
    from ray.tune.schedulers import MedianStoppingRule

    scheduler = MedianStoppingRule("training_iteration", "y", "min", hard_stop=False)
    assert "early_terminate" not in Schedule(scheduler, {}, "minimize", None).policy


def every(gap, until=4):
    return [gap * count for count in range(1, int(until / gap + 1e-9) + 1)]


@each_rule
def test_trials_on_one_curve_all_go_on_however_they_evaluate_and_whichever_comes_first(rule):
    for seed in range(10):
        chance, race = random.Random(seed), Race(rule, 10)
        gaps = [chance.choice([1 / 24, 1 / 8, 0.1, 0.3, 1 / 3, 0.7, 1, 2]) for _ in range(10)]
        left = {trial: every(gap) for trial, gap in enumerate(gaps)}
        while left:
            trial = chance.choice(list(left)[: 1 + seed % 3 * 4])
            at = left[trial].pop(0)
            assert race.report(trial, round(1 / (1 + at), 7), at) is None
            left = {trial: rest for trial, rest in left.items() if rest}


@each_rule
@pytest.mark.parametrize(("theirs", "ours"), [(1, 1 / 8), (1 / 8, 1), (0.3, 0.7), (0.7, 0.3)])
def test_a_trial_that_trails_at_equal_progress_is_still_stopped(rule, theirs, ours):
    race = Race(rule, 4)
    for trial in range(3):
        assert race.run(trial, lambda at: 1 / (1 + at), every(theirs)) is None
    assert theirs <= race.run(3, lambda at: 1 + 1 / (1 + at), every(ours)) <= 2.2


@each_rule
@pytest.mark.parametrize("stages", [1, 2])
def test_where_trials_evaluate_alike_their_progress_changes_nothing(rule, stages):
    plain, known = Race(rule, 16), Race(rule, 16)
    stream, why = reports(0, 16, 12, 4), None
    with contextlib.suppress(StopIteration):
        while True:
            trial, count, value = stream.send(why)
            why = plain.report(trial, value)
            assert known.report(trial, value, ((count - 1) % (12 // stages) + 1) / 3) == why
    assert sum(bool(x.attempt.pruned) for x in known.trials.values()) >= 3


def test_another_trials_second_stage_is_not_taken_for_its_first():
    race = Race(ASHA, 2)
    for value, progress in (5, 0.5), (4, 1), (2, 0.5), (1, 1), (0.5, 1.5), (0.1, 2):
        race.report(0, value, progress)
    assert race.report(1, 3, 2) is None


def test_the_reason_gives_the_value_and_its_rank():
    race = Race(ASHA, 3, "maximize")
    whys = [race.report(trial, value) for trial, value in enumerate([0.8, 0.9, 0.75])]
    assert whys == [None, None, "stopped by asha at report 1: y 0.75 ranks 3rd of 3"]


def test_the_median_rule_lets_ties_go_on_whatever_their_sums_round_to():
    race = Race(EarlyTerminate("median", 3), 6)
    assert not any(race.report(trial, 0.7) for trial in range(6) for _ in range(40))


def test_the_sampler_is_told_how_far_a_pruned_trial_had_trained():
    race = Race(ASHA, 3)
    race.run(0, lambda _: 1, every(0.5))
    for trial, gap in (1, 1 / 8), (2, 2):
        race.run(trial, lambda _: 3, every(gap))
        race.write(trial, Exit(0, 0, None, b""))
    told = [service.past_of(race.study.spec, race.trials[trial]).reached for trial in (1, 2)]
    assert told == [(0.5, 3), (2, 3)]


@pytest.mark.parametrize(
    "stored",
    [{"type": "hyperband", "rungs": [2]}, {"type": "asha", "rungs": [2]}, {"type": "median"}],
)
def test_a_rule_and_rungs_stored_by_an_older_version_go_on(stored):
    race = Race(msgspec.convert({**stored, "min_iter": 2}, EarlyTerminate), 2)
    race.disk["0 2"] = {7: 1.0, 8: 2.0, 9: 3.0}
    assert [bool(race.report(0, 9)), bool(race.report(0, 9))] == [False, True]
    assert [race.report(1, 1), race.report(1, 1)] == [None, None]


@pytest.mark.long
def test_a_trainer_with_small_batches_is_compared_at_equal_epochs(hpd):
    text = """
    import hpd, torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def forward(self, labels):
            return {"loss": ((self.weight - labels) ** 2).mean()}

    size, rate = hpd.params()["setting"]
    args = TrainingArguments(
        "out", per_device_train_batch_size=size, learning_rate=rate, num_train_epochs=2,
        eval_strategy="steps", eval_steps=2, save_strategy="no", optim="sgd", use_cpu=True,
    )
    rows = [{"labels": torch.tensor(1.0)}] * 32
    Trainer(Model(), args, train_dataset=rows, eval_dataset=rows[:2]).train()
    """
    trials = hpd.study(
        text,
        method="grid",
        metric={"name": "eval_loss", "goal": "minimize"},
        parameters={"setting": {"values": [[16, 0.08], [2, 0.03], [4, 0.001]]}},
        early_terminate={"type": "asha", "eta": 2},
        max_concurrent=1,
    )
    assert [trial["state"] for trial in trials] == ["completed", "completed", "pruned"]


@each_rule
def test_the_reports_of_a_void_attempt_stop_no_other_trial(rule):
    race = Race(rule, 4)
    for trial in range(3):
        for _ in range(4):
            race.report(trial, 0)
        race.write(trial, Exit(0, 0, None, b"", void="it read last.pt"))
    race.reload_rungs()
    assert not any(race.report(3, 1) for _ in range(4))
