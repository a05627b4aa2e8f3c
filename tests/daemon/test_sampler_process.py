"""Searches through the daemon and its sampler process."""

import pytest

from tests.support.bench import until

BOWL = "import hpd; p = hpd.params(); hpd.report(loss=(p['x'] - 0.3) ** 2, size=p['x'])"
SPACE = {"x": {"min": 0.0, "max": 1.0}, "n": {"min": 1, "max": 4}, "kind": ["a", "b"]}


def test_every_method_runs_and_several_studies_run_at_once(hpd):
    hpd.write("train.py", f"wait_for('go'); {BOWL}")
    studies = [
        hpd.submit(method=method, metric="loss", parameters=SPACE, run_cap=12, max_concurrent=1)
        for method in ("bayes", "random", "gp", "cmaes", "qmc", "nsga2")
    ]
    until(lambda: len(hpd.titled("train.py")) == len(studies))
    hpd.touch("go")
    for study in studies:
        best = hpd.json("wait", study["id"])["best"]
        trials = hpd.trials(study)
        assert [t["value"] for t in trials] == [(t["params"]["x"] - 0.3) ** 2 for t in trials]
        assert (len(trials), best["value"]) == (12, min(t["value"] for t in trials))
    until(lambda: not hpd.titled("hpd.samplers.worker"))


def test_a_seeded_search_is_the_same_through_a_restart_and_a_killed_sampler(hpd):
    common = {"metric": "loss", "parameters": SPACE, "seed": 7, "max_concurrent": 1}
    hpd.write("train.py", f"import os\nos.environ['HPD_TRIAL'] == '14' and wait_for('go')\n{BOWL}")
    study = hpd.submit(run_cap=12, wait=True, **common)
    hpd.run("hpd", "stop")
    hpd.start()
    hpd.ctl("extend", study["id"], "--trials=6")
    until(lambda: len(hpd.trials(study)) == 15)
    hpd.titled("hpd.samplers.worker")[0].kill()
    hpd.touch("go")
    hpd.ctl("wait", study["id"])
    unbroken = [trial["params"] for trial in hpd.study(run_cap=18, **common)]
    assert [trial["params"] for trial in hpd.trials(study)] == unbroken
    assert hpd.study(run_cap=1, **common | {"seed": 8})[0]["params"] != unbroken[0]


def test_several_objectives_give_the_pareto_front(hpd):
    metrics = [{"name": "loss"}, {"name": "size", "goal": "maximize"}]
    trials = hpd.study(BOWL, method="nsga2", metric=metrics, parameters=SPACE, run_cap=20)
    best = hpd.json("best", "1")
    assert best["values"] == min(trial["values"] for trial in trials)
    # Above the best x, each step up gains size and loses on loss. Below it, both get worse.
    front = {t["params"]["x"] for t in trials if t["params"]["x"] >= best["params"]["x"]}
    assert sorted(t["params"]["x"] for t in best["pareto_front"]) == sorted(front)
    assert "Pareto front" in hpd.ctl("best", "1").stdout


def test_an_endless_search_stops_at_its_target(hpd):
    metric = {"name": "loss", "target": 0.001}
    study = hpd.submit(BOWL, wait=True, metric=metric, parameters=SPACE, seed=0, max_concurrent=1)
    assert "reached the target" in study["reason"]
    assert [t["value"] <= 0.001 for t in hpd.trials(study)].index(True) == study["counts"][
        "completed"
    ] - 1


@pytest.mark.parametrize(
    ("method", "package"), [("cmaes", "cmaes"), ("qmc", "scipy"), ("gp", "torch")]
)
def test_a_method_whose_package_is_missing_says_how_to_install_it(bench, method, package):
    bench.write("hide/sitecustomize.py", f"import sys; sys.modules[{package!r}] = None")
    bench.start(env={"PYTHONPATH": str(bench.work / "hide")})
    bench.write(
        "s.yaml", f"{{command: 'true', method: {method}, metric: loss, parameters: {{x: [1, 2]}}}}"
    )
    assert f"-m pip install {package}\n" in bench.refusal("submit", "s.yaml")
