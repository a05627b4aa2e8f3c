"""A value counts once however many routes it takes, and a printed metric keeps its meaning."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpd.protocol.spec import EarlyTerminate, FloatRange, Objective, Parameter, StudySpec
from hpd.trial import wire
from hpd.trial.constants import CLAIMS
from tests.support.reading import entries_of
from tests.support.scheduling import Scheduler, cpu_machine

LOSSES = [0.91234567, 0.52345678, 0.23456789, 0.34567891]


def logged(value, step=None, by="TensorBoard", run="a", split="", name="loss"):
    origin = wire.Origin(CLAIMS[f"logged {split or 'plain'}"], f"logged {split}".strip())
    return wire.TrialReport(step, {name: value}, origin, logger=by, run=run)


ROUTES = {
    "print": lambda x, step: f"epoch {step} loss={x:.3f}",
    "TensorBoard": logged,
    "MLflow": lambda x, step: logged(x, step, "MLflow", "b"),
    "W&B": lambda x, step: wire.TrialReport(step, {"loss": x}, wire.Origin(80, ""), logger="W&B"),
    "hpd.report": lambda x, step: wire.TrialReport(step, {"loss": x}),
}


def spec_for(metric, trials, **keys):
    space, objectives = [Parameter(("x",), FloatRange(0, 1))], [Objective(metric, "minimize")]
    return StudySpec("s", [], objectives=objectives, parameters=space, run_cap=trials, **keys)


def run(*scripts, metric="loss", **keys):
    scheduler, trials = Scheduler(cpu_machine(1)), []
    study = scheduler.submit(spec_for(metric, len(scripts), **keys))
    for launch, events in zip(scheduler.launches, scripts, strict=False):
        trials.append(study.running[launch.attempt.trial])
        scheduler.write(launch.attempt, *entries_of(events, metric))
    return trials


def result(events, **keys):
    """The trial's value, and how many reports each of its series has."""
    (trial,) = run(events, **keys)
    assert trial.state == "completed", trial.phase
    counts = {name: x.count for name, x in trial.metrics.items() if name.startswith("loss")}
    return trial.phase.values[0], counts


def each_epoch(statements, losses=LOSSES):
    return [event for step, x in enumerate(losses) for event in statements(x, step)]


@given(
    st.lists(st.sampled_from(list(ROUTES)), min_size=2, unique=True),
    st.lists(st.sampled_from([*LOSSES, 0.0, 1.0, 0.2341]), min_size=1, max_size=6),
)
def test_any_routes_in_any_order_give_one_exact_series(routes, losses):
    events = each_epoch(lambda x, step: [ROUTES[name](x, step) for name in routes], losses)
    assert result(events) == (losses[-1], {"loss": len(losses)})


@pytest.mark.parametrize("label", ["", "val "])
@pytest.mark.parametrize("is_printed_first", [False, True])
@pytest.mark.parametrize("batches", [[7.0], [7.0, 6.0, 5.0], [LOSSES[0]]])
def test_a_printed_value_outranks_a_logged_training_loss(label, is_printed_first, batches):
    def epoch(x, step):
        logs, line = [logged(y, step) for y in batches], [f"epoch {step} {label}loss={x:.3f}"]
        return line + logs if is_printed_first else logs + line

    assert result(each_epoch(epoch))[0] == round(LOSSES[-1], 3)


@pytest.mark.parametrize("splits", [("train", "val"), ("", ""), ("", "val")])
@pytest.mark.parametrize("is_printed_first", [False, True])
def test_two_writers_with_one_tag_are_told_apart_by_what_is_printed(splits, is_printed_first):
    def epoch(x, step):
        logs = [logged(x / 7, step, split=splits[0]), logged(x, step, run="b", split=splits[1])]
        line = [f"epoch {step} train loss {x / 7:.3f} val loss {x:.3f}"]
        return line + logs if is_printed_first else logs + line

    value, counts = result([*each_epoch(epoch), "test loss: 0.011"])
    assert (value, counts["loss"]) == (LOSSES[-1], 4)


LOGS = each_epoch(lambda x, step: [logged(x, step)])
PRINTS = each_epoch(lambda x, step: [ROUTES["print"](x, step)])
STAGES = [
    event
    for step, x in enumerate(LOSSES)
    for event in (logged(x, step, run="ab"[step // 2]), ROUTES["print"](x, step))
]
FOLDS = [logged(x, 0, run=str(x)) for x in LOSSES]
MEAN = sum(LOSSES) / 4
AGAIN = [logged(x / 2, step) for step, x in enumerate(LOSSES)]
OF_BOTH = (LOSSES[3] + LOSSES[3] / 2) / 2
PERCENT = each_epoch(lambda x, step: [f"epoch {step} loss: {x:.1%}"])


@pytest.mark.parametrize(
    ("events", "value", "count"),
    [
        pytest.param([*LOGS, "loss=0.346"], LOSSES[3], 4, id="the last is printed"),
        pytest.param([*LOGS, "loss=0.235"], LOSSES[2], 4, id="the best is printed"),
        pytest.param([*LOGS, "loss=0.111"], 0.111, 1, id="another result is printed"),
        pytest.param([*LOGS, "best loss=0.235"], LOSSES[3], 4, id="the best is called that"),
        pytest.param([*LOGS[:2], PRINTS[2], *LOGS[2:]], LOSSES[3], 4, id="some are printed"),
        pytest.param([*PRINTS, LOGS[3]], LOSSES[3], 4, id="the last is logged"),
        pytest.param([*PRINTS, *LOGS], LOSSES[3], 4, id="all are logged afterwards"),
        pytest.param([*LOGS, logged(LOSSES[3], run="")], LOSSES[3], 4, id="restated"),
        pytest.param(
            [*LOGS, *(logged(x, by="MLflow") for x in LOSSES)], LOSSES[3], 4, id="copied later"
        ),
        pytest.param(STAGES, LOSSES[3], 4, id="a writer for each stage"),
        pytest.param([*FOLDS, logged(MEAN, 0, run="parent")], MEAN, 1, id="folds and their mean"),
        pytest.param([*FOLDS, "mean loss: 0.504"], 0.504, 1, id="folds and a printed mean"),
        pytest.param([*FOLDS, "loss=0.346"], LOSSES[3], 1, id="runs and a printed result"),
        pytest.param(["Baseline loss: 0.693", *LOGS], LOSSES[3], 4, id="a baseline"),
        pytest.param([*LOGS, "Baseline loss: 0.912"], LOSSES[3], 4, id="a baseline at the end"),
        pytest.param(["Baseline val loss: 0.693", LOGS[3]], LOSSES[3], 1, id="and one value"),
        pytest.param(["epoch 0 loss: 0.693", *LOGS[1:]], LOSSES[3], 3, id="epoch 0 is printed"),
        pytest.param([*LOGS[:2], "loss: 0.693", *LOGS[2:]], LOSSES[3], 4, id="another on the way"),
        pytest.param(["loss: 0.693", *LOGS, "loss: 0.346"], LOSSES[3], 4, id="both ends"),
        pytest.param(["val loss: 0.693", *LOGS], 0.693, 1, id="a refit after validation"),
        pytest.param([*PRINTS, logged(0.1)], 0.346, 4, id="one other is logged"),
        pytest.param([*LOGS, PERCENT[3]], LOSSES[3], 4, id="the last as a percentage"),
        pytest.param([PERCENT[0], *LOGS], LOSSES[3], 4, id="the first as a percentage"),
        pytest.param([*PERCENT, LOGS[3]], 100 * LOSSES[3], 4, id="the last as a fraction"),
        pytest.param([PERCENT[3], logged(LOSSES[3])], 100 * LOSSES[3], 1, id="the only one"),
        pytest.param([LOGS[0], *PERCENT], 34.6, 2, id="a fraction by chance"),
        pytest.param([*LOGS, logged(0.1, 0)], 0.1, 5, id="a result at step 0"),
        pytest.param([*LOGS, logged(0.2), logged(0.1)], 0.1, 6, id="results with no step"),
        pytest.param([*LOGS, *AGAIN[2:]], LOSSES[3] / 2, 6, id="back to a checkpoint"),
        pytest.param([*LOGS, *AGAIN, logged(OF_BOTH, 0)], OF_BOTH, 1, id="a writer's folds' mean"),
        pytest.param([*LOGS, *AGAIN, "mean loss: 0.259"], 0.259, 1, id="and that printed"),
    ],
)
def test_habits(events, value, count):
    found, counts = result(events)
    assert (found, counts["loss"]) == (value, count)


def test_runs_or_loggers_that_disagree_and_have_no_summary_stop_the_study():
    for events in (FOLDS, [logged(0.5), logged(0.25, by="MLflow")]):
        assert "hpd cannot tell which is meant" in run(events)[0].phase.reason


@pytest.mark.parametrize("opening", [[], ["Baseline loss: 0.693"], ["epoch 0 loss: 0.693"]])
@pytest.mark.parametrize("first_step", [0, None], ids=["TensorBoard", "MLflow"])
def test_folds_in_one_writer_are_series_of_their_own(opening, first_step):
    events = [*opening, *LOGS, *opening, logged(LOSSES[0] / 2, first_step), *AGAIN[1:]]
    (trial,) = run(events)
    assert "To rank by their mean" in trial.phase.reason
    series = [(x.count, x.last) for x in trial.metrics.values()]
    assert series == [(4, LOSSES[3]), (4, LOSSES[3] / 2)]


@pytest.mark.parametrize("order", [1, -1])
def test_a_printed_percentage_is_the_logged_fraction(order):
    events = each_epoch(lambda x, step: [PERCENT[step], logged(x, step)][::order])
    assert result(events) == (LOSSES[3], {"loss": 4})
    assert result([*events, "epoch 4 loss: 25.0%"]) == (0.25, {"loss": 5})


@pytest.mark.parametrize("line", ["Baseline loss: 0.693", "epoch 0 loss: {:.1%}"])
def test_pruning_goes_by_the_curve_that_replaces_a_printed_value(line):
    def script(scale):
        curve = each_epoch(lambda x, step: [logged(scale * x, step)])
        return [line.format(scale * LOSSES[0]), *curve]

    rule = EarlyTerminate("asha", min_iter=1, rungs=(1, 3))
    trials = run(*map(script, [0.9, 0.5, 0.4, 1]), early_terminate=rule)
    assert [x.state for x in trials] == ["completed"] * 3 + ["pruned"]


@pytest.mark.parametrize(
    ("names", "hint"),
    [
        (["train_loss"], ""),
        (["Training Loss", "Validation Loss"], "Validation Loss?"),
        (["Loss/test", "Loss/train", "Loss/val"], "Loss/val?"),
    ],
)
def test_the_name_that_is_suggested_is_of_the_same_split(names, hint):
    (trial,) = run([logged(0.5, name=x) for x in names], metric="val_loss")
    assert trial.phase.reason.partition("Did you mean ")[2] == hint


def test_a_series_that_is_named_in_full_has_only_its_own_route():
    def epoch(x, step):
        return [logged(x, step, split="train"), f"epoch {step} train loss {x:.3f}"]

    for label, value in [("train", 0.346), ("logged train", LOSSES[3])]:
        found, counts = result(each_epoch(epoch), metric=f"loss [{label}]")
        assert (found, counts[f"loss [{label}]"]) == (value, 4)


def test_pruning_goes_by_the_printed_loss_and_not_by_the_logged_batches():
    def script(batch, val):
        return each_epoch(lambda x, _: [logged(batch), logged(batch), f"val loss {val * x:.3f}"])

    trials = run(
        script(2, val=1),
        script(9, val=0.5),
        script(1.5, val=3),
        early_terminate=EarlyTerminate("asha", min_iter=1, rungs=(1, 3)),
    )
    assert [x.state for x in trials] == ["completed", "completed", "pruned"]


@pytest.mark.parametrize(("name", "state"), [("loss", "running"), ("val_loss", "pruned")])
def test_a_bare_name_prunes_nothing_while_another_series_may_yet_come(name, state):
    scheduler = Scheduler(cpu_machine(2))
    rule = EarlyTerminate("asha", min_iter=1, rungs=(1,))
    study = scheduler.submit(spec_for(name, 2, early_terminate=rule))
    for launch, value in zip(scheduler.launches, [1, 2], strict=True):
        scheduler.write(launch.attempt, *entries_of([logged(value, name=name)], name)[:-1])
    assert study.running[1].runs_on == (state == "running")


def test_a_model_saved_on_merit_has_its_value_though_that_is_printed_and_then_logged():
    def epoch(x, step):
        saved = [wire.Copied([step], {1: "best.pt"})] * (step in (0, 2))
        return [ROUTES["print"](x, step), logged(x, step), *saved]

    assert result(each_epoch(epoch, [0.51234, 0.6, 0.21234, 0.3]))[0] == 0.21234
