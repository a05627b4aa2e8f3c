"""Hand-written loops: their folds, baselines, checkpoints, ranks and causes of failure."""

from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec import msgpack

from hpd.model.trial import Trial
from hpd.trial.shim.best_weights import KeptModel
from hpd.trial.wire import Origin

LOSS = {"name": "loss", "goal": "minimize"}


def by_habit(bench, script, habits, status=0, **keys):
    keys = {"method": "grid", "metric": LOSS, "max_concurrent": 1, **keys}
    study = bench.submit(script, wait=True, status=status, parameters={"habit": habits}, **keys)
    return study, {trial["params"]["habit"]: trial for trial in bench.trials(study)}


def test_a_checkpoint_is_named_only_beside_the_value_that_its_model_scored(hpd):
    script = """
        import hpd
        order, by, saved = hpd.params()["habit"].split()

        def report(step):
            loss = [0.5, 0.2, 0.4][step - 1]
            print(f"loss={loss}") if by == "print" else hpd.report(step=step, loss=loss)

        def save(step):
            if str(step) in saved:
                with hpd.checkpoint(step) as folder:
                    (folder / "weights").touch()

        for step in (1, 2, 3):
            for action in (report, save) if order == "report" else (save, report):
                action(step)
    """
    ways = [f"{order} {by}" for order in ("report", "save") for by in ("print", "call")]
    habits = [f"{way} {saved}" for way in ways for saved in ("123", "12")]

    def named(summary):
        keys = {"metric": {**LOSS, "summary": summary}, "checkpoints": {"keep_best": "all"}}
        _, trials = by_habit(hpd, script, habits, **keys)
        return [x["checkpoint"] and Path(x["checkpoint"]).name for x in map(trials.get, habits)]

    assert named("last") == ["step-3", None] * 4
    assert named("best") == ["step-2"] * 8


def test_folds_are_told_apart_by_their_splitter_their_heading_or_their_key(hpd):
    script = """
        import hpd
        from sklearn.model_selection import KFold, train_test_split
        habit, scores = hpd.params()["habit"], [0.9, 0.8, 0.4]
        folds = KFold(3).split(range(9)) if habit.startswith("splitter") else range(3)
        for at, _ in enumerate(folds):
            train_test_split(range(9))
            if habit == "heading":
                print(f"Fold {at + 1} of 3")
            for step, gap in enumerate([0.2, 0]):
                key = {"fold": at} if habit == "key" else {}
                hpd.report(step=step, loss=scores[at] + gap, **key)
        if habit != "splitter alone":
            hpd.report(loss=sum(scores) / 3)
    """
    study, trials = by_habit(hpd, script, ["splitter", "heading", "key", "splitter alone"], 1)
    assert "loss came from 3 series" in study["reason"]
    assert trials.pop("splitter alone")["state"] == "failed"
    for trial in trials.values():
        folds = [x for name, x in trial["metrics"].items() if name.startswith("loss [fold")]
        assert (trial["value"], sorted(folds)) == (pytest.approx(0.7), [0.4, 0.8, 0.9])


def test_no_trial_is_pruned_for_an_evaluation_before_its_first_step(hpd):
    script = """
        import hpd, torch
        start, rate = hpd.params()["habit"]
        w = torch.nn.Parameter(torch.tensor(float(start)))
        optimizer = torch.optim.SGD([w], rate)
        for _ in range(3):
            hpd.report(loss=w.item() ** 2)
            optimizer.zero_grad()
            (w**2).backward()
            optimizer.step()
    """
    rule = {"type": "asha", "min_iter": 1, "eta": 2}
    keys = {"method": "grid", "metric": LOSS, "max_concurrent": 1, "early_terminate": rule}
    trials = hpd.study(script, parameters={"habit": [[1, 0.1], [2, 0.5], [3, 0.1]]}, **keys)
    assert [x["state"] for x in trials] == ["completed", "completed", "pruned"]
    assert trials[1]["metrics"] == {"loss": 0, "loss [before training]": 4}


KEEPING = """
    import copy, hpd, io, os, shutil, torch._dynamo  # once, or each trial's optimizer would
    os.chdir(os.environ["HPD_TRIAL_DIR"])
    habit = hpd.params()["habit"]
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    optimizer, best, other = torch.optim.SGD(model.parameters(), 0.01), 9, copy.deepcopy(model)

    def save(name):
        torch.save(model.state_dict(), name)

    for epoch, loss in enumerate([0.5, 0.3, 0.2, 0.25, 0.4]):
        model(torch.ones(1)).backward()
        optimizer.step()
        is_best, best = loss < best, min(best, loss)
        if habit.startswith("swaps"):
            state = copy.deepcopy(model.state_dict())
            model.load_state_dict(other.state_dict())
        if habit == "swaps first":
            model.load_state_dict(state)
            print(f"epoch {epoch} loss={[0.5, 0.4, 0.3, 0.2, 0.4][epoch]}")
            continue
        if habit != "copies first" and not (habit == "prints seldom" and epoch % 3):
            print(f"epoch {epoch} loss={loss} val_acc={[1, 2, 1, 3, 2][epoch]}")
        if habit == "swaps":
            model.load_state_dict(state)
        elif habit == "copies the file":
            save("last.pt")
            if is_best:
                shutil.copy("last.pt", "best.pt")
        elif {"periodic": epoch % 2 == 0, "by val_acc": epoch in (0, 1, 3)}.get(habit, is_best):
            if habit == "pickles":
                state = copy.deepcopy(model)
            elif habit == "scripts":
                torch.jit.script(model).save("model.pt")
            elif habit in ("saves", "saves the last too", "periodic", "by val_acc"):
                save("best.pt")
            else:
                state = model.state_dict()
                state = state if habit == "forgets to copy" else copy.deepcopy(state)
        if habit == "saves the last too":
            save("last.pt")
        if habit == "copies first":
            hpd.report(loss=loss)
    if habit in ("restores", "copies first", "forgets to copy", "prints seldom"):
        model.load_state_dict(state)
    print("Best loss:", best)
"""


def test_a_loop_has_the_value_of_the_weights_that_it_keeps(hpd):
    at_best = ["saves the last too", "restores", "copies first", "saves", "pickles", "scripts"]
    values = {
        **dict.fromkeys([*at_best, "copies the file", "prints seldom"], 0.2),
        "by val_acc": 0.25,
        **dict.fromkeys(["forgets to copy", "periodic", "swaps", "swaps first"], 0.4),
    }
    _, trials = by_habit(hpd, KEEPING, list(values))
    assert {habit: trial["value"] for habit, trial in trials.items()} == values
    assert hpd.json("best", "1")["model"].endswith("/0/best.pt")


def test_a_later_stage_that_saves_its_own_best_gives_the_value(hpd):
    script = """
        import hpd, os, torch._dynamo  # once, or each trial's optimizer would
        os.chdir(os.environ["HPD_TRIAL_DIR"])
        model = torch.nn.Linear(1, 1)
        optimizer, habit = torch.optim.SGD(model.parameters(), 0.01), hpd.params()["habit"]
        first = [5, 2, 3]
        second = {"overfits": [6, 7, 8], "one best for both": [6, 5, 4]}.get(habit, [6, 4, 7])

        def train(losses, best=9):
            for loss in losses:
                model(torch.ones(1)).backward()
                optimizer.step()
                print(f"loss={loss}")
                if loss < best:
                    best = loss
                    state = {"weights": model.state_dict(), "loss": loss}
                    torch.save(state, "best.pt")
                torch.save(model.state_dict(), "last.pt")

        if habit == "in a loop":
            for losses in (first, second):
                train(losses)
        else:
            train(first)
            train(second, 2 if habit == "one best for both" else 9)
        torch.save({**torch.load("best.pt"), "is_done": True}, "best.pt")
        print("saved =", torch.load("best.pt")["loss"])
    """
    values = {"in a loop": 4, "in turn": 4, "overfits": 6, "one best for both": 2}
    _, trials = by_habit(hpd, script, list(values))
    assert {habit: trial["metrics"]["saved"] for habit, trial in trials.items()} == values
    assert {habit: trial["value"] for habit, trial in trials.items()} == values


@pytest.mark.parametrize("file", ["best_acc.pt", "best.pt"])
def test_of_two_best_models_the_objectives_is_named(hpd, file):
    script = """
        import hpd, os, time, torch
        os.chdir(os.environ["HPD_TRIAL_DIR"])
        model = torch.nn.Linear(1, 1)
        optimizer, highest, lowest = torch.optim.SGD(model.parameters(), 0.01), 0, 9
        for accuracy, loss in [(0.5, 4), (0.9, 3), (0.7, 2), (0.6, 5)]:
            model(torch.ones(1)).backward()
            optimizer.step()
            print(f"val_accuracy={accuracy} val_loss={loss}")
            if accuracy > highest:
                torch.save(model.state_dict(), hpd.params()["habit"])
            if loss < lowest:
                torch.save(model.state_dict(), "best_val_loss.pt")
            highest, lowest = max(highest, accuracy), min(lowest, loss)
            time.sleep(0.02)
    """
    study, trials = by_habit(hpd, script, [file], metric="val_accuracy")
    assert trials[file]["value"] == 0.9
    assert Path(hpd.json("best", str(study["id"]))["model"]).name == file


@pytest.mark.parametrize(
    ("losses", "copied", "kept"),
    [
        ([5, 3, 4, 2, 6], [0, 1, 3], 2),
        ([3, 4, 5], [0], 3),
        ([1, 5, 4, 6], [1, 2], 4),  # after a warm-up
        ([5, 3, 2.9, 4], [0, 1], 3),  # with a margin
        ([5, 4, 3, 2, 6], [0, 3], None),  # every third epoch
        ([5, 2, 3, 6, 7], [0, 1, 3], 6),  # in two stages
        ([5, 6, 7, 8], [0, 2], None),  # every other epoch, while it gets worse
        ([5, 2, 3, 6], [0, 1, 2, 3], None),  # every epoch
        ([5, 4, 6], [1], None),  # once, as for a teacher
        ([5, 4, 6], [0, 0, 1, 1], None),  # within epochs
    ],
)
def test_only_copies_made_on_merit_decide_the_value(losses, copied, kept):
    model, series = KeptModel(), ("loss", Origin(40, ""))
    for at, loss in enumerate(losses):
        model.on_value(*series, loss, is_objective=True)
        for _ in range(copied.count(at)):
            model.on_step({1: "best.pt"})
    assert {x[series] for x, _ in model.at_the_end()} == {kept} - {None}


def test_two_lines_may_save_through_one_temporary_file():
    model, series = KeptModel(), ("loss", Origin(40, ""))
    for loss, sites in [(5, [1, 2]), (3, [1, 2]), (4, [1])]:
        model.on_value(*series, loss, is_objective=True)
        model.on_step(dict.fromkeys(sites, "tmp.pt"))
    assert {x[series] for x, _ in model.at_the_end()} == {3}


@given(st.lists(st.floats(0, 1), min_size=2, max_size=20, unique=True), st.integers(0, 20))
@example([0.0, 0.5, 1.0], 2)
def test_one_best_file_has_the_best_value_however_many_lines_write_it(scores, second_stage):
    model, series = KeptModel(), ("accuracy", Origin(40, ""))
    for at, score in enumerate(scores):
        model.on_value(*series, score, is_objective=True)
        files = ["last.pt", "best.pt"][: 1 + (score == max(scores[: at + 1]))]
        model.on_step({hash((file, at < second_stage)): file for file in files})
    value = scores[-1]
    for kept, if_better in model.at_the_end():
        value = max(value, kept[series]) if if_better else kept[series]
    assert value == max(scores)


@pytest.mark.long
def test_keras_has_the_value_of_the_weights_that_early_stopping_restores(hpd):
    script = """
        import os
        os.environ["KERAS_BACKEND"] = "torch"
        import hpd, keras, numpy
        model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(0.05), "mse")
        x = numpy.ones((4, 1))
        stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=hpd.params()["habit"])
        model.fit(x, x, epochs=20, validation_data=(x, x / 2), callbacks=[stop], verbose=2)
        hpd.report(kept=model.evaluate(x, x / 2, verbose=0))
    """
    _, trials = by_habit(hpd, script, [True, False], metric="val_loss")
    for trial in trials.values():
        assert trial["value"] == pytest.approx(trial["metrics"]["kept"], abs=1e-4)
    assert trials[True]["value"] < trials[False]["value"]


def test_a_metric_that_only_another_rank_gives_stops_the_study_and_says_so(hpd):
    script = """
        import os
        if os.environ["RANK"] == "1":
            print("loss=0.5")
    """
    study, trials = by_habit(hpd, script, [1, 2, 3], 1, resources={"gpus": 0, "ranks": 2})
    assert "rank 1 or a later one gave it, and only rank 0 is heard" in study["reason"]
    assert len(trials) == 1


def test_a_script_that_knows_nothing_of_ranks_does_its_job_once(bench):
    bench.start("--simulate-gpus=2x24GiB")
    script = """
        import hpd, logging, os, subprocess
        subprocess.run(["true"], env=os.environ.copy())
        if hpd.params().get("habit") == "shares its work":
            print("I am", os.getenv("LOCAL_RANK"))
        print("loss", os.environ.get("WORLD_SIZE", 1))
    """
    study, trials = by_habit(bench, script, ["a", "b"], resources={"gpus": 2})
    assert [(x["value"], len(x["attempts"])) for x in trials.values()] == [(1, 2), (1, 1)]
    assert any("now run as one process" in note for note in study["notes"])

    _, trials = by_habit(bench, script, ["shares its work"], resources={"gpus": 2})
    assert trials["shares its work"]["value"] == 2

    job = bench.json("submit", "--wait", "--gpus=2", "--", "python", "train.py", status=1)
    assert "--ranks 1" in job["reason"]
    assert len(bench.trials(job)[0]["attempts"]) == 1


def test_only_a_failure_that_the_parameters_may_have_caused_counts_against_them(hpd):
    script = """
        import hpd, os, signal, socket
        habit = hpd.params()["habit"]
        if habit == "lost connection":
            try:
                with socket.socket() as unheard:
                    unheard.bind(("127.0.0.1", 0))
                    socket.create_connection(unheard.getsockname())
            except OSError as error:
                raise RuntimeError("could not fetch the data") from error
        if habit == "killed":
            os.kill(os.getpid(), signal.SIGTERM)
        if habit == "bug":
            raise ValueError("NaN is no size")
        print("loss=nan" if habit == "nan" else "loss=1")
    """
    by_habit(hpd, script, ["fine", "lost connection", "killed", "bug", "nan"])
    rows = hpd.query("SELECT record FROM trials WHERE state = 'failed' ORDER BY number")
    phases = [msgpack.decode(record, type=Trial).phase for (record,) in rows]
    assert [(x.cause, x.own_fault) for x in phases] == [
        ("external", False),
        ("external", False),
        ("error", True),
        ("diverged", True),
    ]
