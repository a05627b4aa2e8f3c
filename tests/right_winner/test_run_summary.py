"""What a script that was written for Ray gets back from its search."""

import pytest

from tests.script_searches.test_ray_style import NEVER_STARTS
from tests.script_searches.test_trainer import script, told

#: The first rate has the best value at one time, the second on average, and the third at the end.
SEARCH = """
import glob, pickle
from transformers import TrainerCallback

CURVES = {0.1: [9, 1, 8], 0.2: [3, 3, 3], 0.3: [9, 9, 2]}

class Crash(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 5 and os.environ["HPD_ATTEMPT"] == "0":
            raise MemoryError

def search():
    trainer = make(save_steps=SAVE_STEPS)
    trainer.add_callback(Crash())
    return trainer.hyperparameter_search(
        lambda _: {"learning_rate": tune.grid_search(list(CURVES))},
        lambda _: CURVES[trainer.args.learning_rate][trainer.state.global_step // 2 - 1],
        n_trials=1,
        backend="ray",
    )

def facts(best):
    summary = pickle.loads(pickle.dumps(best)).run_summary
    with summary.get_last_checkpoint(summary.trials[int(best.run_id)]).as_directory() as folder:
        saved = [os.path.relpath(x, folder) for x in glob.glob(f"{folder}/*/trainer_state.json")]
    try:
        summary.stats
    except AttributeError as error:
        lacking = str(error)
    return {
        "best": list(best[:3]),
        "last": [summary.best_config, summary.best_result["objective"]],
        "mean": summary.get_best_config("objective", "min", "avg"),
        "rates": summary.results_df["config/learning_rate"].tolist(),
        "lowest": summary.dataframe("objective", "min")["objective"].tolist(),
        "curves": [x["objective"].tolist() for x in summary.trial_dataframes.values()],
        "saved": saved,
        "lacking": lacking,
    }

first = facts(search())
"""
#: Its trial is given the first search's result from the record.
AGAIN = """
def objective(trial):
    tell(**first)
    return trial.suggest_int("x", 0, 1)

optuna.create_study().optimize(objective, n_trials=1)
"""


def run(bench, scope, ending, save_steps=2):
    bench.env |= {"HOME": str(bench.work), "RAY_USAGE_STATS_ENABLED": "0", "RAY_SCOPE": scope}
    search = SEARCH.replace("SAVE_STEPS", str(save_steps))
    bench.write("search.py", script(NEVER_STARTS, search, ending))
    return bench.json("submit", "--wait", "--", "python", "search.py")


def assert_is_the_analysis(facts):
    assert facts["last"] == [{"learning_rate": 0.3}, 2]
    assert facts["mean"] == {"learning_rate": 0.2}
    assert (facts["rates"], facts["lowest"]) == ([0.1, 0.2, 0.3], [1, 3, 2])
    assert facts["curves"] == [[9, 1, 8], [3, 3, 3], [9, 9, 2]]
    assert facts["saved"] == ["checkpoint-6/trainer_state.json"]
    assert "has no `stats`" in facts["lacking"]


def test_the_scope_picks_the_winner_from_all_of_its_attempts(hpd):
    best = run(hpd, "all", "tell(**first)")["best"]
    assert (best["number"], best["value"], len(best["attempts"])) == (0, 1, 2)
    assert best["checkpoint"].endswith("checkpoint-4")
    assert told(hpd)["best"] == ["0", 8, {"learning_rate": 0.1}]
    assert_is_the_analysis(told(hpd))


@pytest.mark.long
def test_a_repeated_evaluation_counts_once_and_a_replay_has_the_same_summary(hpd):
    study = run(hpd, "avg", AGAIN, save_steps=3)
    assert [trial["value"] for trial in hpd.trials(study)[:2]] == [6, 3]
    assert told(hpd)["best"] == ["1", 3, {"learning_rate": 0.2}]
    assert_is_the_analysis(told(hpd))
