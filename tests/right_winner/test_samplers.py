"""Samplers learn what a trial says of its parameters, and nothing else."""

import json
import statistics

import pytest

from hpd.model.phase import Cancelled, Completed, Failed, Waiting
from hpd.model.trial import Trial
from hpd.protocol.spec import Beta, Choice, FloatRange, Normal, Objective, Parameter, StudySpec
from hpd.samplers.messages import Past
from hpd.samplers.optuna_sampler import Search
from hpd.samplers.service import past_of

pytestmark = pytest.mark.filterwarnings("ignore")
UNIT = FloatRange(0.0, 1.0)


def spec_of(method, seed=0, metrics=("loss",), run_cap=None, **domains):
    space = [Parameter((name,), domain) for name, domain in domains.items()]
    return StudySpec("s", [], method, [*map(Objective, metrics)], space, run_cap, seed)


def search_with(spec, trials, outcome):
    """`outcome` gives the fields of `Past` that say how a trial ended."""
    search, drawn = Search(spec, b""), []
    for number in range(trials):
        drawn.append(search.suggest().params)
        search.learn(Past(number, b"", True, **{"values": None, **outcome(**drawn[-1])}))
    return drawn


@pytest.mark.parametrize("seed", range(3))
def test_bayes_avoids_crashes_though_nearly_every_other_trial_is_pruned(seed):
    losses = []

    def outcome(x, y):
        if x > 0.7:
            return {"failed": True}
        losses.append((x - 0.3) ** 2 + (y - 0.5) ** 2)
        return {"reached": (1, losses[-1])} if losses[1:] else {"values": losses[:]}

    drawn = search_with(spec_of("bayes", seed, x=UNIT, y=UNIT), 80, outcome)
    assert sum(params["x"] > 0.7 for params in drawn[20:]) <= 6  # by chance, 18 would


def test_a_failure_that_is_not_the_trials_own_teaches_no_more_than_a_cancellation():
    spec = spec_of("bayes", x=UNIT)

    def next_after(ending):
        search = Search(spec, b"")
        for number in range(30):
            x = search.suggest().params["x"]
            phase = ending if number % 2 else Completed([x])
            search.learn(past_of(spec, Trial(0, number, {}, phase=phase)))
        return search.suggest().params

    assert next_after(Failed("lost", own_fault=False)) == next_after(Cancelled())
    assert next_after(Failed("crashed")) != next_after(Cancelled())


@pytest.mark.parametrize("method", ["nsga2", "bayes", "cmaes"])
@pytest.mark.parametrize("survivors", [1, 2])
@pytest.mark.parametrize("retry", [Waiting(), Cancelled()], ids=["waits", "is cancelled"])
def test_a_search_goes_on_after_its_failures_are_retried(method, survivors, retry):
    metrics = ["a"] if method == "cmaes" else ["a", "b"]
    spec = spec_of(method, metrics=metrics, run_cap=8, x=UNIT, y=UNIT)
    search, trials = Search(spec, b""), []
    for number in range(24):
        drawn = search.suggest()
        is_sound = number < survivors or number >= 6
        phase = Completed([drawn.params["x"]] * len(metrics)) if is_sound else Failed("crashed")
        trials.append(Trial(0, number, drawn.params, drawn.trial_memo, phase))
        search.learn(past_of(spec, trials[-1]))
        if number == 5:  # a retry has the search built again
            search = Search(spec, drawn.study_memo)
            for trial in trials:
                trial.phase = retry if trial.state == "failed" else trial.phase
                search.learn(past_of(spec, trial))
    assert len({trial.params["x"] for trial in trials[6:]}) > 1


def test_gp_keeps_out_of_the_far_tails_where_an_older_version_went():
    spec = spec_of("gp", shift=Normal(), scale=Normal(log=True), share=Beta(20, 20))
    search = Search(spec, b"")
    for number in range(11):
        positions = dict.fromkeys("012", number / 10)
        memo = json.dumps({"params": positions, "attrs": {}}).encode()
        search.learn(Past(number, memo, True, [-number]))
    params = search.suggest().params
    assert abs(params["shift"]) < 2.6
    assert 1 / 13.5 < params["scale"] < 13.5
    assert 0.29 < params["share"] < 0.71


def test_cmaes_learns_which_values_of_lists_are_good():
    def outcome(x, optimizer, batch):
        return {"values": [(x - 0.3) ** 2 + (optimizer != "d") + abs(batch - 16) / 50]}

    lists = {"optimizer": Choice(list("abcd")), "batch": Choice([8, 64, 16, 32, 128])}
    late = search_with(spec_of("cmaes", x=UNIT, **lists), 60, outcome)[30:]
    # By chance, one in twenty would be right.
    assert statistics.mean((x["optimizer"], x["batch"]) == ("d", 16) for x in late) > 0.3
