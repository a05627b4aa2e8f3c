"""Every method keeps to `when` and `formula`, and learns only from the values that it chose."""

import json
import random
import statistics

import pytest

from hpd.samplers import draws
from hpd.samplers.messages import Past
from hpd.samplers.optuna_sampler import Search
from hpd.samplers.perturbation import explore
from tests.spaces.studies import spec_of

pytestmark = pytest.mark.filterwarnings("ignore")
SPACE = """
    twice: {formula: 2 * x}
    momentum: {min: 0.0, max: 1.0, when: {opt: sgd}}
    nesterov: {values: [true, false], when: {opt: sgd}}
    damping: {min: 1, max: 9, when: {nesterov: false}}
    rest: {formula: 1 - momentum, when: {opt: sgd}}
    opt: [adam, sgd]
    x: {min: -1.0, max: 1.0}
    y: {min: -1.0, max: 1.0}
"""
NAMES = [line.split(":")[0].strip() for line in SPACE.strip().splitlines()]


def check(params):
    is_sgd = params["opt"] == "sgd"
    names = {"twice", "opt", "x", "y", *["momentum", "nesterov", "rest"] * is_sgd}
    assert params.keys() == names | ({"damping"} if params.get("nesterov") is False else set())
    assert params["twice"] == 2 * params["x"]
    assert not is_sgd or params["rest"] == 1 - params["momentum"]


def run(method, trials, rebuild=False):
    """Keeps two trials in flight. The best have sgd, with a momentum of 0.8."""
    spec = spec_of(SPACE, method=method, run_cap=trials)
    search, history, found, memo = Search(spec, b""), [], [], b""
    for number in range(trials):
        if rebuild:
            search = Search(spec, memo)
            for past in history:
                search.learn(past)
        drawn = draws.draw(spec, number, 0)
        found.append(drawn or search.suggest())
        memo = found[-1].study_memo
        history.append(Past(number, found[-1].trial_memo, False, None))
        if drawn:
            search.learn(history[-1])
        if number:
            params, past = found[-2].params, history[-2]
            loss = abs(params.get("momentum", 2) - 0.8) + abs(params["x"]) / 10
            past.over, past.values = True, [loss]
            search.learn(past)
    return found


@pytest.mark.parametrize("method", ["bayes", "gp", "cmaes", "qmc", "nsga2"])
def test_a_sampler_knows_only_what_a_trial_had_and_is_rebuilt_alike(method):
    trials = 13 if method == "gp" else 30
    found = run(method, trials)
    assert [x.params for x in run(method, trials, rebuild=True)] == [x.params for x in found]
    assert {x.params["opt"] for x in found} == {"adam", "sgd"}
    for each in found:
        check(each.params)
        known = {NAMES[int(at)] for at in json.loads(each.trial_memo)["params"]}
        assert method == "qmc" or known == each.params.keys() - {"twice", "rest"}


@pytest.mark.parametrize(
    "method", ["bayes", "cmaes", "nsga2", pytest.param("gp", marks=pytest.mark.long)]
)
def test_a_conditional_parameter_is_learnt(method):
    late = [x.params for x in run(method, 70)[-25:]]
    misses = [abs(x["momentum"] - 0.8) for x in late if "momentum" in x]
    assert len(misses) > (10 if method == "gp" else 15)  # it goes on exploring the other choices
    assert statistics.median(misses) < 0.12  # at random, it is 0.3


def test_cmaes_keeps_its_space_when_the_first_trials_all_have_a_parameter():
    spec = spec_of(SPACE, method="cmaes")
    search = Search(spec, b"")
    first = {"1": 0.5, "2": 0, "5": 1, "6": 0.0, "7": 0.0}
    search.learn(Past(0, draws.memo_of(first, {}), True, [0.0]))
    for number in range(1, 40):
        drawn = search.suggest()
        search.learn(Past(number, b"", True, [abs(drawn.params["x"])]))
    assert json.loads(drawn.trial_memo)["attrs"].get("cma:generation", 0) > 2


@pytest.mark.parametrize("mutate", [["opt", "x"], ["opt", "x", "momentum", "nesterov", "damping"]])
def test_a_clone_gains_and_loses_parameters_and_its_formulas_follow(mutate):
    initial = [{"opt": "sgd", "momentum": 0.5, "x": 0.25}]
    spec = spec_of(SPACE, pbt={"interval": 1, "mutate": mutate, "initial": initial})
    donor, generator, changes = draws.at_random(spec, 0), random.Random(0), set()
    assert (donor["rest"], donor["twice"]) == (0.5, 0.5)
    for _ in range(100):
        clone = explore(spec, donor, generator)
        check(clone)
        assert clone["y"] == donor["y"]
        if donor["opt"] == clone["opt"] == "sgd" and "momentum" not in mutate:
            assert clone["momentum"] == donor["momentum"]
        changes.add((donor["opt"], clone["opt"], clone["x"] != donor["x"]))
        donor = clone
    assert changes >= {("sgd", "adam", True), ("adam", "sgd", True), ("sgd", "sgd", True)}
