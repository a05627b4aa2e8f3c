"""`BestRun.run_summary` on the Ray backend: Ray's own analysis, over the trials that hpd ran."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
from typing import Any

from hpd.trial.intercept.ray_scopes import SCOPES, summary

_tune: Any = importlib.import_module("ray.tune")


def _lacking(name: str, of: str, instead: str) -> AttributeError:
    return AttributeError(
        f"hpd ran this search without Ray, so {of} has no `{name}`. Use {instead}, or submit with "
        "--no-intercept to run it on Ray."
    )


class Trial:
    def __init__(self, trial_id: str, config: Any, is_complete: bool, run: dict[str, Any]) -> None:
        results, has_failed = run["results"], run["has_failed"]
        self.trial_id, self.config, self.is_complete = trial_id, config, is_complete
        self.evaluated_params = config
        self.path = self.local_path = self.logdir = run["path"]
        self.status = "ERROR" if has_failed else "TERMINATED"
        own = {"trial_id": trial_id, "config": config}
        self.results = [{**x, "done": x is results[-1] and not has_failed, **own} for x in results]
        self.last_result = self.results[-1] if results else own
        self.metric_analysis = {}
        for name in {name for result in results for name in result}:
            values = [result[name] for result in results if name in result]
            self.metric_analysis[name] = {
                **{scope: summary(values, scope, "") for scope in SCOPES},
                **{mode: summary(values, "all", mode) for mode in ("min", "max")},
            }

    @property
    def checkpoint(self) -> Any:
        return self.best_checkpoint("training_iteration", "max")

    def best_checkpoint(self, metric: str, mode: str) -> Any:
        """Of those that are still on disk. As on Ray, it is a folder that holds the Trainer's."""
        saved = [
            result
            for result in self.results
            if os.path.isdir(f"{self.path}/checkpoint-{result['step']}")
            and not math.isnan(result[metric])
        ]
        if not saved:
            return None
        best = (min if mode == "min" else max)(saved, key=lambda result: result[metric])
        name = f"checkpoint-{best['step']}"
        folder = f"{self.path}/checkpoint_{best['training_iteration'] - 1:06}"
        os.makedirs(folder, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            os.symlink(f"../{name}", f"{folder}/{name}")
        kind = getattr(_tune, "Checkpoint", None) or importlib.import_module("ray.train").Checkpoint
        return kind.from_directory(folder)

    def __getattr__(self, name: str) -> Any:
        raise _lacking(name, "a trial", "its config, last_result, metric_analysis or checkpoint")

    def __repr__(self) -> str:
        return f"run-{self.trial_id}"


class Analysis(_tune.ExperimentAnalysis):  # type: ignore[misc]
    """All that Ray works out from the trials' results is inherited."""

    def __init__(self, trials: list[Trial], metric: str, mode: str) -> None:
        self.trials, self.default_metric, self.default_mode = trials, metric, mode

    @property
    def trial_dataframes(self) -> dict[str, Any]:
        pandas = importlib.import_module("pandas")
        return {x.trial_id: pandas.json_normalize(x.results, sep="/") for x in self.trials}

    def get_best_trial(self, *arguments: Any, **options: Any) -> Any:
        """Only a completed trial can win, as in `hpctl best`."""
        complete = [trial for trial in self.trials if trial.is_complete]
        among = Analysis(complete, self.default_metric, self.default_mode)
        return super(Analysis, among).get_best_trial(*arguments, **options)

    def get_best_checkpoint(
        self, trial: Trial, metric: str | None = None, mode: str | None = None
    ) -> Any:
        return trial.best_checkpoint(metric or self.default_metric, self._validate_mode(mode))

    def __getattr__(self, name: str) -> Any:
        raise _lacking(name, "its run_summary", "trials, results_df or the best_* properties")

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))
