"""What holds for every search method."""

import statistics

import anyio
import psutil
import pytest

from hpd.model.actions import Suggest
from hpd.model.phase import Completed
from hpd.model.trial import Trial
from hpd.protocol.spec import (
    Choice,
    Constant,
    FloatRange,
    IntRange,
    Normal,
    Objective,
    Parameter,
    StudySpec,
)
from hpd.samplers import draws, service, tpe_window
from hpd.samplers.messages import Past
from hpd.samplers.optuna_sampler import Search

pytestmark = pytest.mark.filterwarnings("ignore")
METHODS = ["bayes", "gp", "cmaes", "qmc", "nsga2"]
SPACE = [
    Parameter(("x",), FloatRange(-1, 1)),
    Parameter(("group", "lr"), FloatRange(1e-5, 1e-1, log=True)),
    Parameter(("group", "fixed"), Constant("as is")),
    Parameter(("size",), FloatRange(20, 100, q=16)),
    Parameter(("layers",), IntRange(1, 3)),
    Parameter(("shape",), Choice([[1, 2], None, True])),
    Parameter(("weighted",), Choice(["a", "b"], [0.9, 0.1])),
    Parameter(("noise",), Normal(log=True)),
]


def run(method, trials, space=SPACE, goal="minimize", seed=0, rebuild=False):
    """Keeps two trials in flight, and fails every fifth."""
    spec = StudySpec("s", [], method, [Objective("y", goal)], space, run_cap=trials, seed=seed)
    search, history, drawn, memo = Search(spec, b""), [], [], b""
    for number in range(trials):
        if rebuild:
            search = Search(spec, memo)
            for past in history:
                search.learn(past)
        suggestion = search.suggest()
        memo = suggestion.study_memo
        drawn.append(suggestion.params)
        history.append(Past(number, suggestion.trial_memo, False, None))
        if number:
            past, y = history[-2], abs(drawn[-2]["x"] - 0.5)
            past.over, past.values = True, None if number % 5 == 0 else [y]
            search.learn(past)
    return drawn


@pytest.mark.parametrize("method", METHODS)
def test_values_keep_to_their_domains_and_a_rebuilt_search_goes_on_alike(method):
    trials = 16 if method == "gp" else 40
    drawn = run(method, trials)
    assert run(method, trials, rebuild=True) == drawn
    check_domains(drawn)


def check_domains(drawn):
    assert len({params["x"] for params in drawn[:4]}) == 4
    for params in drawn:
        assert -1 <= params["x"] <= 1
        assert 1e-5 <= params["group"]["lr"] <= 1e-1
        assert params["group"]["fixed"] == "as is"
        assert repr(params["size"]) in {"32", "48", "64", "80", "96"}
        assert repr(params["layers"]) in {"1", "2", "3"}
        assert repr(params["shape"]) in {"[1, 2]", "None", "True"}
        assert params["noise"] > 0


@pytest.mark.parametrize("method", ["bayes", "gp", "cmaes", "nsga2"])
def test_methods_that_learn_move_towards_the_goal(method):
    def late_distance(goal):
        drawn = run(method, 20 if method == "gp" else 60, SPACE[:2], goal)
        return statistics.median(abs(params["x"] - 0.5) for params in drawn[-7:])

    assert late_distance("minimize") < 0.25
    assert late_distance("maximize") > 0.45


def test_qmc_covers_the_range_evenly():
    xs = [params["x"] for params in run("qmc", 34, SPACE[:1])]
    assert {int((x + 1) * 8) for x in xs} == set(range(16))


@pytest.mark.parametrize("method", ["bayes", "gp", "cmaes", "nsga2"])
def test_methods_that_learn_come_to_avoid_what_fails(method):
    """Values improve towards the failures, which draws in a sampler that ignores them."""
    trials = 30 if method == "gp" else 80
    spec = StudySpec("s", [], method, [Objective("y")], SPACE[:2], run_cap=trials, seed=0)
    search, failed = Search(spec, b""), []
    for number in range(trials):
        suggestion = search.suggest()
        x = suggestion.params["x"]
        failed.append(x > -0.4)
        search.learn(Past(number, b"", True, None if failed[-1] else [-x], failed[-1]))
    assert statistics.mean(failed[trials // 2 :]) < 0.5  # at random, 0.7 would


def test_draws_without_optuna_keep_to_their_distributions_and_tpe_can_learn_of_them():
    spec = StudySpec("s", [], "bayes", [Objective("y")], SPACE, seed=0)
    first = [draws.for_startup(spec, number) for number in range(2000)]
    for drawn in [x.params for x in first], [draws.at_random(spec, x) for x in range(2000)]:
        check_domains(drawn)
        shares = [
            (lambda p: p["x"] < -0.5, 1 / 4),
            (lambda p: p["group"]["lr"] < 1e-4, 1 / 4),
            (lambda p: p["layers"] == 3, 1 / 3),
            (lambda p: p["shape"] is True, 1 / 3),
            (lambda p: p["weighted"] == "b", 0.1),
        ]
        for holds, share in shares:
            assert statistics.mean(map(holds, drawn)) == pytest.approx(share, abs=0.035)
    search = Search(spec, b"")
    for number, suggestion in enumerate(first[:100]):
        search.learn(Past(number, suggestion.trial_memo, True, [suggestion.params["x"]]))
    assert statistics.median(search.suggest().params["x"] for _ in range(5)) < -0.4


def test_tpe_forgets_all_but_the_latest_and_the_best_and_is_still_rebuilt_alike(monkeypatch):
    for name, value in {"LATEST": 15, "BEST": 4, "STRIDE": 5}.items():
        monkeypatch.setattr(tpe_window, name, value)
    assert run("bayes", 50, SPACE[:2], rebuild=True) == run("bayes", 50, SPACE[:2])
    spec = StudySpec("s", [], "bayes", [Objective("y", "maximize")], SPACE[:2], seed=0)
    search = Search(spec, b"")
    for number in range(100):
        search.suggest()
        if number != 50:
            search.learn(Past(number, b"", True, [-number]))
    assert [x.value for x in search.prepare().trials] == [
        0,
        -1,
        -2,
        -3,
        None,
        *range(-85, -100, -1),
    ]
    search.learn(Past(50, b"", True, [1]))
    assert [x.value for x in search.prepare().trials][:5] == [0, -1, -2, 1, -85]


def test_a_long_study_leaves_the_shared_process_to_others_and_goes_on_alike(monkeypatch):
    spec = StudySpec("s", [], "bayes", [Objective("y")], SPACE[:2], seed=0)
    history = [[], []]

    def workers():
        return sum("hpd.samplers.worker" in x.cmdline() for x in psutil.Process().children())

    async def search():
        samplers = service.Samplers(lambda study, first: history[study][first : first + 4])
        try:
            for id, longest in (0, 100), (1, 12):
                monkeypatch.setattr(service, "_LONG", longest)
                for number in range(15):
                    drawn = await samplers.suggest(Suggest(id, spec, number, b""))
                    done = Completed([drawn.params["x"]])
                    history[id].append(Trial(id, number, drawn.params, drawn.trial_memo, done))
                    samplers.tell(history[id][-1])
                assert workers() == id + 1
            for id in (0, 1):
                await samplers.retire(id)
            assert workers() == 0
        finally:
            await samplers.aclose()

    anyio.run(search)
    assert [x.params for x in history[0]] == [x.params for x in history[1]]
