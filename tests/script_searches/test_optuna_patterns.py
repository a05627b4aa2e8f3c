"""Scripts in the manner of Optuna's own examples print under hpd what they print without it."""

import pytest

from tests.script_searches.test_optuna import script

HEAD = """
import warnings
warnings.simplefilter("ignore")
from sklearn.datasets import make_classification
from sklearn.linear_model import RidgeClassifier, SGDClassifier
from sklearn.model_selection import cross_val_score

X, y = make_classification(120, 6, random_state=0)
sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=3)
study = optuna.create_study(sampler=sampler, pruner=optuna.pruners.MedianPruner(2))
"""
TAIL = """
print([(t.state.name, t.value, t.params, t.intermediate_values) for t in study.trials])
"""
PATTERNS = {
    "pruner": """
        def objective(trial):
            model = SGDClassifier(alpha=trial.suggest_float("a", 1e-5, 9, log=True), random_state=0)
            for step in range(4):
                model.partial_fit(X, y, classes=[0, 1])
                trial.report(1 - model.score(X, y), step)
                if trial.should_prune():
                    raise optuna.TrialPruned()
            return 1 - model.score(X, y)
        study.optimize(objective, n_trials=8)
    """,
    "search cv": """
        from optuna_integration import OptunaSearchCV
        space = {"alpha": optuna.distributions.FloatDistribution(0.1, 900, log=True)}
        study = optuna.create_study(direction="maximize", sampler=sampler)
        search = OptunaSearchCV(RidgeClassifier(), space, n_trials=5, study=study)
        print(search.fit(X, y).best_params_)
    """,
    "artifacts and pickles": """
        import pickle
        os.makedirs("store")
        store = optuna.artifacts.FileSystemArtifactStore("store")
        def objective(trial):
            x = trial.suggest_float("x", 0, 1)
            open("model.txt", "w").write(str(x))
            id = optuna.artifacts.upload_artifact(
                artifact_store=store, file_path="model.txt", study_or_trial=trial
            )
            trial.set_user_attr("id", id)
            copy = pickle.loads(pickle.dumps(trial))
            print(copy.params, len(copy.study.trials), sorted(trial.relative_params))
            return x
        study.optimize(objective, n_trials=5)
        print(store.open_reader(study.best_trial.user_attrs["id"]).read())
    """,
    "terminator": """
        from optuna import terminator
        def objective(trial):
            scores = cross_val_score(RidgeClassifier(trial.suggest_float("a", 1, 900)), X, y, cv=3)
            terminator.report_cross_validation_scores(trial, list(scores))
            return scores.mean()
        stagnation = terminator.BestValueStagnationEvaluator(2)
        rule = terminator.Terminator(stagnation, terminator.CrossValidationErrorEvaluator(), 3)
        study.optimize(objective, n_trials=30, callbacks=[terminator.TerminatorCallback(rule)])
    """,
    "xgboost": """
        import xgboost
        from optuna_integration import XGBoostPruningCallback
        data = xgboost.DMatrix(X, y)
        def objective(trial):
            pruning = XGBoostPruningCallback(trial, "val-rmse")
            params = {"eta": trial.suggest_float("eta", 0.01, 1)}
            model = xgboost.train(params, data, 4, evals=[(data, "val")], callbacks=[pruning])
            return float(abs(model.predict(data) - y).mean())
        study.optimize(objective, n_trials=6)
    """,
    "lightgbm": """
        import lightgbm
        from optuna_integration import LightGBMPruningCallback
        data = lightgbm.Dataset(X, y)
        def objective(trial):
            params = {"learning_rate": trial.suggest_float("eta", 0.01, 1), "verbosity": -1}
            params["num_threads"] = 1
            callbacks = [LightGBMPruningCallback(trial, "l2", "val")]
            model = lightgbm.train(params, data, 4, [data], ["val"], callbacks=callbacks)
            return model.best_score["val"]["l2"]
        study.optimize(objective, n_trials=6)
    """,
    "mlflow": """
        os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
        import logging, mlflow
        mlflow.set_tracking_uri("file:" + os.path.abspath("mlruns"))
        def objective(trial):
            with mlflow.start_run(nested=True):
                return trial.suggest_float("x", 0, 1)
        with mlflow.start_run() as parent:
            study.optimize(objective, n_trials=3)
        runs = mlflow.search_runs(output_format="list")
        print(sorted(x.data.tags.get("mlflow.parentRunId") == parent.info.run_id for x in runs))
    """,
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_one_trial_at_a_time_gives_what_plain_python_gives(hpd, job, pattern):
    text = script(HEAD, PATTERNS[pattern], TAIL)
    assert job.run(text, "--max-concurrent=1") == job.plain(text)
    assert "in place" not in job.notes


def test_lightgbms_tuner_has_its_best_booster(hpd, job):
    text = """
    import lightgbm
    from optuna_integration.lightgbm import LightGBMTuner
    data = lightgbm.Dataset(X, y)
    params = {"metric": "l2", "verbosity": -1, "num_threads": 1}
    tuner = LightGBMTuner(params, data, 3, [lightgbm.Dataset(X, y)], show_progress_bar=False)
    tuner.tune_feature_fraction()
    tuner.tune_num_leaves(2)
    print(tuner.get_best_booster().best_score["valid_0"]["l2"])
    """
    assert float(job.run(script(HEAD, text))) == hpd.json("best", "search")["value"]
    assert job.states() == ["completed"] * 9
