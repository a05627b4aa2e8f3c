"""`hpctl report`, as a real browser shows it."""

import math
import re
import sys
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from optuna.distributions import FloatDistribution

import hpctl
from hpctl.charts import curves, parallel_coordinates, report
from hpctl.export import study_data
from hpctl.export.distributions import Dimension, looks_logarithmic
from tests.report.studies import MARKUP, NAME
from tests.support.bench import until


def traces(page, section):
    """What plotly was given and has drawn, by name."""
    assert page.locator(f"#{section} .main-svg .trace path").count()
    found = page.eval_on_selector(f"#{section} .plot", "plot => plot.data")
    return {x.get("name"): x for x in found if x.get("showlegend", True)}


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def numbers(trace):
    return set(trace["customdata"]) - {None}


def in_state(trials, state):
    return {trial.number for trial in trials if trial.state == state}


def middle(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_search_is_drawn_on_a_base_install(lab, finished, visit):
    study = finished("pruned")
    trials, best = study.trials(), study.best()
    without = "import sys; sys.modules.update(dict.fromkeys(['sklearn', 'pandas', 'scipy']))"
    command = f"{without}; import hpctl.cli; hpctl.cli.main()"
    result = lab.run(sys.executable, "-c", command, "report", study.id, "-o", "a b.html")
    assert (result.stdout.split()[-1], result.stderr) == ((lab.work / "a b.html").as_uri(), "")
    page = visit(lab.work / "a b.html")

    history = traces(page, "best")
    assert numbers(history["completed"]) == in_state(trials, "completed")
    assert numbers(history["pruned, at its last report"]) == in_state(trials, "pruned")
    line = history["best so far"]["y"]
    assert (line, line[-1]) == (sorted(line, reverse=True), best.value)
    assert traces(page, "curves")[f"best: trial {best.number}"]["x"][:6] == [10, 20, 30, 40, 50, 60]
    page.select_option("#curves select", "size")
    assert texts(page, "#curves .ytitle") == ["size"]
    page.check("#curves input")
    assert page.eval_on_selector("#curves .plot", "plot => plot.layout.yaxis.type") == "log"
    assert texts(page, "#importance .ytick")[0] == "optimizer.lr"
    # Which trials were pruned varies, and with it the spread of the rest.
    is_log = looks_logarithmic([x.value for x in trials if x.state == "completed"])
    axes = ["optimizer.lr (log)", "layers", "dropout", "shape", "loss (log)" if is_log else "loss"]
    assert texts(page, "#parallel .xtick") == axes
    assert {"[64, 64]", "None", "0.001"} <= set(texts(page, "#parallel .annotation-text"))
    assert texts(page, "#timeline .ytick") == ["GPU 0simulated", "GPU 1simulated"]
    assert "simulated cards" in page.inner_text("body")
    assert "ValueError: <i>too deep</i>" in page.inner_text("body")

    # Trials that shared a card lie above each other, never on each other.
    bars = [
        (row, start, start + length)
        for x in traces(page, "timeline").values()
        for row, start, length in zip(x["y"], x["base"], x["x"], strict=True)
    ]
    assert (len(bars), len({row for row, _, _ in bars})) == (len(trials), 4)
    bars.sort()
    assert all(a[0] != b[0] or a[2] <= b[1] + 1e-5 for a, b in pairwise(bars))

    # A box around the best trial's first point picks it out.
    x, y = middle(page.locator("#parallel .scatterlayer .trace").last.locator(".point").first)
    page.mouse.move(x - 15, y - 15)
    page.mouse.down()
    page.mouse.move(x + 15, y + 15, steps=3)
    page.mouse.up()
    page.wait_for_selector("#trials p:has-text('picked')")
    picked = set(map(int, texts(page, "#trials td:first-child")))
    assert best.number in picked
    assert set().union(*map(visible, traces(page, "parallel").values())) == picked
    assert len(picked) < 20
    # Plotly times the clicks as it gets to them, so a starved browser may see two single ones.
    until(lambda: page.mouse.dblclick(x + 60, y) or "20 of 24." in page.inner_text("#trials p"))
    page.fill("#trials input", "too deep")
    page.click("#trials th >> nth=0")
    page.click("#trials th >> nth=0")
    failed = sorted(in_state(trials, "failed"), reverse=True)
    assert list(map(int, texts(page, "#trials td:first-child"))) == failed


def visible(trace):
    return {n for n, y in zip(trace["customdata"], trace["y"], strict=True) if y is not None}


def test_text_stays_text_and_infinities_are_counted(finished, visit):
    page = visit(finished("odd").report("odd.html"))
    assert texts(page, "h1") == [NAME]
    assert page.title().startswith(NAME)
    assert texts(page, "#best .ytitle") == texts(page, "#curves .ytitle") == [MARKUP]
    key = "=<a href='gone'>k</a>"
    assert texts(page, "#parallel .xtick") == ["end", key, "same", MARKUP]
    assert key in texts(page, "#importance .ytick")
    shown = set(texts(page, "#parallel .annotation-text"))
    assert {"<br>\\x1b[31m", "1", "true", "infinite"} <= shown
    assert "4 trials with an infinite value" in page.inner_text("#best")
    assert texts(page, "#timeline .ytick") == ["CPU"]
    assert "simulated" not in page.inner_text("body")
    page.mouse.move(*middle(page.locator("#best .scatterlayer .point").first))
    assert {MARKUP, key} <= set(page.inner_text("#tip:visible").splitlines())
    assert page.locator("img, i, br, .main-svg a, a[href]:not(nav a)").count() == 0
    assert page.locator(".modebar-btn[data-title*=loud i]").count() == 0


def test_the_front_is_the_daemons_and_a_trial_sits_on_each_of_its_cards(finished, visit):
    study = finished("objectives")
    page = visit(study.report("objectives.html"))
    front = {trial.number for trial in study.best().pareto_front}
    drawn = traces(page, "pareto")
    assert numbers(drawn["on the front"]) == front
    assert numbers(drawn["beaten"]) == in_state(study.trials(), "completed") - front
    seated = [n for x in traces(page, "timeline").values() for n in x["customdata"]]
    assert sorted(seated) == sorted(2 * list(range(10)))


def test_a_population_shows_the_line_of_its_best(finished, visit):
    study = finished("pbt")
    page, stages = visit(study.report("pbt.html")), study.ancestry()
    name = f"best: trial {stages[-1].trial} and its ancestors"
    family = traces(page, "ancestry")
    assert family[name]["y"][:-1:2] == [stage.member for stage in stages]
    assert numbers(family["takes a checkpoint"]) == {x.number for x in study.trials() if x.parent}
    assert traces(page, "schedule")[name]["y"] == [2, 2, 4, 4, 8, 8]
    curve = traces(page, "curves")[name]
    points = {x: y for x, y in zip(curve["x"], curve["y"], strict=True) if x}
    assert points == {1: 2, 2: 4, 3: 8, 4: 12, 5: 20}


def test_a_scripts_own_search_shows_its_conditional_parameters(finished, visit):
    page = visit(finished("own").report("own.html"))
    assert set(texts(page, "#parallel .xtick")) >= {"kind", "C (log)", "depth"}
    assert texts(page, "#parallel .annotation-text").count("not set") == 2
    assert set(texts(page, "#importance .ytick")) == {"kind", "C", "depth"}
    assert traces(page, "best")["best so far"]["y"][-1] == 100


@pytest.mark.long
def test_studies_with_little_to_show_say_so(lab, finished, visit):
    page = visit(finished("job").report("job.html"))
    assert texts(page, "nav a") == ["Learning curves", "Timeline", "Trials"]
    page = visit(finished("failed").report("failed.html"))
    assert "No trial has completed" in page.inner_text("#best")
    assert re.search(r"trial 0 and 2 more\s+exit status 1", page.inner_text("body"))

    lab.write("gated.py", "print('loss=2\\nloss=1', flush=True)\nwait_for('go')")
    running = hpctl.submit({"command": "python gated.py", "metric": "loss"})
    until(lambda: any(trial.metrics == {"loss": 1} for trial in running.trials()))
    page = visit(running.report("running.html"))
    assert "not over" in page.inner_text("body")
    assert traces(page, "curves")["running"]["y"][:2] == [2, 1]
    assert list(traces(page, "timeline")) == ["running"]
    running.cancel()

    empty = replace(study_data.read(str(running.id)), trials=[])
    report.draw(empty, lab.work / "empty.html")
    assert "no trials" in visit(lab.work / "empty.html").inner_text("body")


@pytest.mark.long
def test_ten_thousand_trials_on_two_nodes_are_thinned_and_it_says_so(lab, finished, visit):
    """A real study's trials, repeated."""
    data = study_data.read(str(finished("pruned").id))
    real = data.trials
    data.trials = []
    for number in range(10_000):
        lap, at = divmod(number, len(real))
        (x,) = real[at].attempts
        times = {"started": x.started + 60 * lap, "ended": x.ended + 60 * lap}
        attempt = replace(x, node=["one", "<b>two"][lap % 2], **times)
        data.trials.append(replace(real[at], number=number, attempts=[attempt]))
    notes = report.draw(data, lab.work / "large.html")
    page = visit(lab.work / "large.html")
    assert len(notes) == page.locator(".thinned").count() == 4
    assert traces(page, "best")["best so far"]["y"][-1] == data.study.best.value
    assert page.locator(".point").count() < 10_000
    assert texts(page, "#timeline .ytick")[::2] == [
        "<b>two · GPU 0simulated",
        "one · GPU 0simulated",
    ]
    assert texts(page, "#timeline option")[-1] == "attempts 9,001 to 10,000 of 10,000"
    assert "20 of 10,000" in page.inner_text("#trials p")


def test_only_the_curves_that_are_asked_for_are_sent(lab, finished):
    study = finished("own").id
    (name,) = (x.name for x in study_data.read(str(study)).study.metrics)

    def fetch(trials=None):
        return {number: list(points) for number, points in study_data.curves(study, name, trials)}

    every = fetch()
    assert list(every) == list(range(6))
    assert fetch([4, 0, 4, -1, 2**63]) == {0: every[0], 4: every[4]}


def test_a_curve_of_several_pages_is_numbered_across_them_and_thinned(lab, visit):
    script = "import hpd\nfor n in range(1, 12_001): hpd.report(loss=99 if n == 10_003 else 1 / n)"
    lab.write("many.py", script)
    study = hpctl.submit({"command": "python many.py", "metric": "loss"})
    study.wait(progress=False)
    page = visit(study.report("many.html"))
    curve = traces(page, "curves")["completed"]
    points = {x: y for x, y in zip(curve["x"], curve["y"], strict=True) if x}
    assert (points[1], points[10_003], points[12_000]) == (1, 99, 1 / 12_000)
    assert 1900 < len(points) <= 2000
    assert "cut to 2,000 points" in page.inner_text("#curves")


def test_a_long_curve_keeps_its_ends_and_its_spikes_and_is_never_held_whole():
    odd = {4321: 50, 77_777: -3, 5: math.nan}
    tracemalloc.start()
    kept = curves.thin(((step, odd.get(step, 1 / (1 + step))) for step in range(100_000)), 200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    steps = [step for step, _ in kept]
    assert len(kept) <= 200
    assert {0, 4321, 77_777, 99_999} <= set(steps)
    assert all(0 < b - a < 2500 for a, b in pairwise(steps))
    assert peak < 1e6  # The whole curve would take 11 MB.


@given(st.lists(st.floats(-1e299, 1e299) | st.integers(-(2**53), 2**53), min_size=1), st.booleans())
def test_any_numbers_and_their_ticks_lie_on_their_axis(values, is_log):
    is_log = is_log and min(values) > 0
    distribution = FloatDistribution(min(values), max(values), log=is_log)
    scale = parallel_coordinates.scale_of(Dimension("x", distribution, dict(enumerate(values))))
    assert 1 <= len(scale.ticks) <= 16
    assert all(0 <= x <= 1 for x in [*scale.positions.values(), *dict(scale.ticks)])
