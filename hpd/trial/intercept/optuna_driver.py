"""The script's own Optuna study, sampler, pruner and callbacks, in charge of trials elsewhere."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from hpd.trial.intercept import optuna_studies as studies
from hpd.trial.intercept import search_calls

_last_study: Any = None


def objective_names(study: Any) -> list[str]:
    names = getattr(study, "metric_names", None)
    return list(names) if names else numbered("value", len(study.directions))


def numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{at}" for at in range(count)]


class OptunaConductor:
    def __init__(
        self,
        study: Any,
        objective: object,
        n_trials: int | None,
        optimize: Callable[..., None],
        names: list[str],
        callbacks: list[Any],
    ) -> None:
        """`optimize` is Optuna's own."""
        self._callbacks = callbacks
        self._study, self.objective, self._optimize, self._names = study, objective, optimize, names
        self._n_trials = n_trials
        self._trials: dict[int, Any] = {}
        self._is_stopped = False
        self._version = 0
        self.on_folder: Callable[[Any], None] = lambda _: None
        self._grid_left = self._count_grid()
        self._most = self._count_allowed()

    def describe(self) -> dict[str, Any]:
        global _last_study
        study, continues, _last_study = self._study, _last_study is self._study, self._study
        goals = [direction.name.lower() for direction in study.directions]
        return {
            "objectives": [{"name": x, "goal": goal} for x, goal in zip(self._names, goals)],
            "method": type(study.sampler).__name__,
            "continues": continues,
            # It knows which points there are only from the trials that have drawn them.
            "at_once": 1 if type(study.sampler).__name__ == "BruteForceSampler" else None,
        }

    def limit(self, begun: int) -> int | None:
        limits = [x for x in (self._n_trials, self._grid_left, self._most) if x is not None]
        return 0 if self._is_stopped else max(int(min(limits)), 0) if limits else None

    def save(self, index: int | None) -> Any:
        if index is None:
            return studies.snapshot(self._study)()
        frozen = self._study._storage.get_trial(self._trials[index]._trial_id)
        return {"trial": studies.save_trial(frozen), "stopped": self._is_stopped}

    def resume(self, start: Any, saved: dict[int, Any]) -> None:
        study, optuna = self._study, sys.modules["optuna"]
        trials = {x["number"]: x for x in [*start["trials"], *(x["trial"] for x in saved.values())]}
        # Only a storage that others share leaves gaps, and that one is about to take over.
        studies.move(study, studies.in_memory({**start, "trials": [*trials.values()]}))
        search_calls.catch_up()
        ids = {frozen.number: frozen._trial_id for frozen in study.get_trials(deepcopy=False)}
        for index, entry in saved.items():
            self._is_stopped |= entry["stopped"]
            trial = self._trials[index] = object.__new__(optuna.Trial)
            trial._trial_id = ids[entry["trial"]["number"]]
            if not study._storage.get_trial(trial._trial_id).state.is_finished():
                trial.__init__(study, trial._trial_id)
        self._most = self._count_allowed()
        if saved:
            study.sampler.reseed_rng()  # or a seeded one would draw its first points again

    def begin(self, index: int) -> None:
        self._trials[index] = self._study.ask()
        self._version += 1

    def answer(self, index: int, method: str, arguments: Any) -> Any:
        study, trial = self._study, self._trials[index]
        if method == "mirror":
            is_new = arguments[0] != self._version
            return self._version, studies.snapshot(study)() if is_new else None
        if method == "get":
            return getattr(trial, arguments[0])
        self._version += 1
        if method == "folder":
            return self.on_folder(arguments)
        if method == "abandon":
            return study.tell(trial, state=sys.modules["optuna"].trial.TrialState.FAIL)
        if method == "study.stop":
            self._is_stopped = True
            return None
        if method == "add":
            return study.add_trial(studies.load_trial(arguments[0][0]))
        if method.startswith("storage."):  # a trial's view goes by numbers, and this by ids
            (place, *rest), id = arguments[0], study._study_id
            if "_trial_" in method:
                id = study._storage.get_trial_id_from_study_id_trial_number(id, place)
            return getattr(study._storage, method.partition(".")[2])(id, *rest, **arguments[1])
        target = study if method.startswith("study.") else trial
        value = getattr(target, method.rpartition(".")[2])(*arguments[0], **arguments[1])
        if method != "suggest_categorical":
            return value
        with contextlib.suppress(ValueError):
            return value, int(trial.distributions[arguments[0][0]].to_internal_repr(value))
        return value, None

    def tell(self, index: int, values: Any, error: Exception | None) -> None:
        """Optuna's own loop runs for one trial, so that it logs, checks and calls back as ever."""
        study, trial = self._study, self._trials[index]
        self._version += 1
        if study._storage.get_trial(trial._trial_id).state.is_finished():
            return  # in an earlier run, which ended just after

        def ask(*_: object) -> Any:
            del study.ask
            return trial

        def result(given: Any) -> Any:
            if given is not trial:
                raise _Unfit
            if error is not None:
                raise error
            return values

        study.ask = ask
        try:
            self._optimize(study, result, n_trials=1, catch=(Exception,), callbacks=self._callbacks)
        except _Unfit:
            raise RuntimeError(
                "hpd does not fit this Optuna. Submit with --no-intercept."
            ) from None
        finally:
            vars(study).pop("ask", None)
        self._is_stopped |= study._stop_flag
        self._most = self._count_allowed()

    def _count_allowed(self) -> int | None:
        """Under a MaxTrialsCallback, which itself would not count the trials that are running."""
        for callback in self._callbacks:
            if type(callback).__name__ == "MaxTrialsCallback":
                counted = self._study.get_trials(deepcopy=False, states=callback._states)
                ours = {trial._trial_id for trial in self._trials.values()}
                done = sum(trial.state.is_finished() for trial in counted)
                trials = self._study.get_trials(deepcopy=False)
                over = sum(x._trial_id in ours and x.state.is_finished() for x in trials)
                return over + max(int(callback._n_trials) - done, 1)
        return None

    def _count_grid(self) -> int | None:
        """Asked for more, a grid would repeat the points that are still running."""
        with contextlib.suppress(AttributeError):
            frozen = self._study.get_trials(deepcopy=False)
            queued = sum(trial.state.name == "WAITING" for trial in frozen)
            return len(self._study.sampler._get_unvisited_grid_ids(self._study)) + queued or 1
        return None


class _Unfit(BaseException):
    pass
