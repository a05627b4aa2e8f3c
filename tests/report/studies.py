"""A small study of each kind that reports and exports must cope with."""

MARKUP = "<b>x</b>%{y}$a$&lt;"
NAME = "</script><img src=gone.png>"

SCRIPTS = {
    "train.py": """
        import math, hpd

        params = hpd.params()
        if params["layers"] == 4:
            raise ValueError("<i>too deep</i>")
        floor = (math.log10(params["optimizer"]["lr"]) + 3) ** 2
        for step in range(1, 7):  # when it is pruned varies, so that hardly changes its loss
            hpd.report(step=10 * step, loss=floor + 0.001 / step, size=params["layers"])
    """,
    "odd.py": f"""
        import math, hpd

        for value in (9, math.nan, float(hpd.params()["end"])):
            hpd.report(**{{{MARKUP!r}: value}})
    """,
    "climb.py": """
        import json, pathlib, hpd

        start = hpd.last_checkpoint()
        done, score = json.loads(pathlib.Path(start, "state").read_text()) if start else (0, 0)
        for step in range(done + 1, 6):
            score += hpd.params()["rate"]
            with hpd.checkpoint(step) as folder:
                pathlib.Path(folder, "state").write_text(json.dumps([step, score]))
            hpd.report(step=step, score=score)
    """,
    "own.py": """
        import optuna

        def objective(trial):
            trial.report(7, 0)
            trial.report(6, 1)
            if trial.suggest_categorical("kind", ["svm", "tree"]) == "svm":
                return trial.suggest_float("C", 1e-3, 1e3, log=True)
            return trial.suggest_int("depth", 1, 9)

        study = optuna.create_study(direction="maximize")
        for fixed in [{"kind": "svm", "C": x} for x in (0.01, 0.1, 100)] + [
            {"kind": "tree", "depth": x} for x in (2, 5, 8)
        ]:
            study.enqueue_trial(fixed)
        study.optimize(objective, n_trials=6)
    """,
}

_SEARCH = {
    "command": "python train.py",
    "method": "random",
    "seed": 0,
    "parameters": {
        "optimizer": {"parameters": {"lr": {"min": 1e-5, "max": 1e-1, "log": True}}},
        "layers": {"min": 1, "max": 4},
        "dropout": {"distribution": "q_uniform", "min": 0.0, "max": 0.5, "q": 0.1},
        "shape": [[64, 64], None, {"wide": True}],
    },
}
KINDS = {
    "pruned": _SEARCH
    | {
        "name": "spam",
        "metric": "loss",
        "run_cap": 24,
        "early_terminate": {"type": "asha", "min_iter": 2, "eta": 2},
        "resources": {"gpu_memory": "10GiB"},
    },
    "objectives": _SEARCH
    | {
        "metric": [{"name": "loss"}, {"name": "size", "goal": "maximize"}],
        "run_cap": 10,
        "resources": {"gpus": 2, "ranks": 1, "gpu_memory": "10GiB"},
    },
    "odd": {
        "name": NAME,
        "command": ["python", "odd.py"],
        "method": "grid",
        "metric": {"name": MARKUP, "goal": "minimize"},
        "parameters": {
            "end": ["1", "inf", "-inf", "nan"],
            "=<a href='gone'>k</a>": ["=1+1", "<br>\x1b[31m"],
            "same": [1, True],
        },
        "resources": {"gpus": 0},
    },
    "pbt": {
        "command": "python climb.py",
        "metric": {"name": "score", "goal": "maximize"},
        "parameters": {"rate": {"min": 0.0, "max": 100.0}},
        "pbt": {
            "population": 2,
            "interval": 2,
            "quantile": 0.5,
            "resample": 0,
            "factors": [2],
            "initial": [{"rate": 2}, {"rate": 1}],
        },
    },
    "own": ["python", "own.py"],
    "job": ["true"],
    "failed": _SEARCH | {"command": ["false"], "metric": "loss", "run_cap": 3},
}
