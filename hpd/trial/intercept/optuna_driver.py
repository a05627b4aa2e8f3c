"""The script's own Optuna study, sampler, pruner and callbacks, in charge of its trials."""

from __future__ import annotations

import contextlib
import operator
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from hpd.trial.intercept import in_place, search_calls, search_record
from hpd.trial.intercept import optuna_studies as studies
from hpd.trial.intercept.optuna_trial import remote_trial
from hpd.trial.intercept.trial_run import Run, numbered

_last_study: Any = None
_first = operator.itemgetter(0)


def objective_names(study: Any) -> list[str]:
    names = getattr(study, "metric_names", None)
    return list(names) if names else numbered("value", len(study.directions))


def _state(name: str) -> Any:
    return sys.modules["optuna"].trial.TrialState[name]


def classes(catch: Any) -> tuple[Any, ...]:
    return tuple(catch) if isinstance(catch, Iterable) else (catch,)


def run_objective(study: Any, objective: Any, catch: Any) -> NoReturn:
    run = Run(objective, objective_names(study))
    trial, pruned = remote_trial(run, study), sys.modules["optuna"].TrialPruned
    run.complete(lambda: objective(trial), (pruned,), classes(catch))


class OptunaConductor:
    is_isolated = False

    def __init__(
        self, optimize: Callable[..., None], study: Any, objective: Any, options: dict[str, Any]
    ) -> None:
        """`optimize` is Optuna's own, and the rest are its arguments."""
        self._optimize, self._study, self._function = optimize, study, objective
        self._options, self._n_trials = options, options.get("n_trials")
        self.callbacks: Sequence[Any] = list(options.get("callbacks") or ())
        self.objective, self.names = objective, objective_names(study)
        self.run_trial = lambda: run_objective(study, objective, options.get("catch", ()))
        self._trials: dict[int, Any] = {}
        self._is_stopped, self._record = False, f"began-{search_calls.count}"
        self._told: set[int] = set()
        self._stale: set[int] = set()  # trials that have been written to past their caches
        self._grid_left = self._count_grid()
        self._most = self._count_allowed()

    def describe(self) -> dict[str, Any]:
        global _last_study
        study, continues, _last_study = self._study, _last_study is self._study, self._study
        goals = [direction.name.lower() for direction in study.directions]
        return {
            "objectives": [{"name": x, "goal": goal} for x, goal in zip(self.names, goals)],
            "method": type(study.sampler).__name__,
            "continues": continues,
            "has_earlier_trials": self._take_over(),
            # It knows which points there are only from the trials that have drawn them.
            "at_once": 1 if type(study.sampler).__name__ == "BruteForceSampler" else None,
        }

    def _take_over(self) -> bool:
        """Whether a search that starts over still has the trials of the script's earlier run. Those
        that were running have failed."""
        if search_record.has(f"log-{search_calls.count}") or not search_record.has(self._record):
            return False
        numbers, failed = set(search_record.read(self._record)), _state("FAIL")
        ours = [x for x in self._study.get_trials(deepcopy=False) if x.number in numbers]
        for frozen in (x for x in ours if x.state.name == "RUNNING"):
            self._study._storage.set_trial_state_values(frozen._trial_id, failed)
        return any(x.state.is_finished() for x in ours)

    def _note_begun(self, index: int, trial: Any) -> None:
        self._trials[index] = trial
        if type(self._study._storage).__name__ != "InMemoryStorage":
            search_record.append(self._record, trial.number, sync=False)

    def limit(self, begun: int) -> int | None:
        limits = [x for x in (self._n_trials, self._grid_left, self._most) if x is not None]
        return 0 if self._is_stopped else max(int(min(limits)), 0) if limits else None

    def save(self, index: int | None) -> Any:
        if index is None:
            return studies.snapshot(self._study)()
        frozen = self._study._storage.get_trial(self._trials[index]._trial_id)
        saved = {"trial": studies.save_trial(frozen), "stopped": self._is_stopped}
        if index in self._told:
            attributes = studies.save_attributes(self._study._storage, self._study._study_id)
            saved["study"] = [len(self._told), attributes]
        return saved

    def resume(self, start: Any, saved: dict[int, Any], told: set[int]) -> None:
        study, optuna, self._told = self._study, sys.modules["optuna"], set(told)
        trials = {x["number"]: x for x in [*start["trials"], *(x["trial"] for x in saved.values())]}
        studies.call_back_again(study, self.callbacks)
        latest = max((x["study"] for x in saved.values() if "study" in x), key=_first, default=None)
        start = {**start, "attributes": latest[1]} if latest else start
        # Only a storage that others share leaves gaps, and that one is about to take over.
        studies.move(study, studies.in_memory({**start, "trials": [*trials.values()]}))
        search_calls.catch_up()
        ids = {frozen.number: frozen._trial_id for frozen in study.get_trials(deepcopy=False)}
        for index, entry in saved.items():
            self._is_stopped |= entry["stopped"]
            trial = self._trials[index] = object.__new__(optuna.Trial)
            trial._trial_id = ids[entry["trial"]["number"]]
            if index not in told and self._state_of(trial).name == "FAIL":
                self._trials[index] = self._revived(trial._trial_id)
            elif not self._state_of(trial).is_finished():
                trial.__init__(study, trial._trial_id)
        self._most = self._count_allowed()
        if saved:
            study.sampler.reseed_rng()  # or a seeded one would draw its first points again

    def _revived(self, id: int) -> Any:
        """It was failed as the script was ended. Where a storage can't take that back, another
        trial gets its parameters."""
        study, optuna = self._study, sys.modules["optuna"]
        database: Any = getattr(study._storage, "_backend", None)
        if not hasattr(database, "engine"):
            study.enqueue_trial(study._storage.get_trial(id).params)
            return study.ask()
        database.check_trial_is_updatable = lambda *_: None
        try:
            for state in (optuna.trial.TrialState.WAITING, optuna.trial.TrialState.RUNNING):
                database.set_trial_state_values(id, state)
        finally:
            del database.check_trial_is_updatable
        study._storage = type(study._storage)(database)  # it caches finished trials
        return optuna.Trial(study, id)

    def begin(self, index: int) -> None:
        self._note_begun(index, self._study.ask())

    def answer(self, index: int, method: str, arguments: Any) -> Any:
        study, trial = self._study, self._trials[index]
        if method == "trial":
            return study._study_id, trial._trial_id, study._storage.get_trial(trial._trial_id)
        if method == "best value":  # and whether trials before this one have yet to end
            is_early = not self._told.issuperset(range(index))
            with contextlib.suppress(ValueError, RuntimeError):  # there is none, or are several
                return study.best_value, is_early
            return None, is_early
        if method == "identity":
            return study._study_id, study.study_name
        if method == "abandon":
            return study.tell(trial, state=_state("FAIL"))
        if method == "stop":
            self._is_stopped = True
            return None
        if method == "storage":
            name, given, named = arguments
            self._stale.update([index] if name.startswith("set_trial") else [])
            return getattr(study._storage, name)(*given, **named)
        self._refresh(index)
        if method == "get":
            trial.relative_params  # noqa: B018  (which also works out their space)
            return getattr(trial, arguments[0])
        if method == "should_prune":
            return trial.should_prune()
        value = trial._suggest(*arguments)
        return value, arguments[1].to_internal_repr(value)

    def _refresh(self, index: int) -> None:
        if index in self._stale:
            self._stale.remove(index)
            trial = self._trials[index]
            trial._cached_frozen_trial = self._study._storage.get_trial(trial._trial_id)

    def _state_of(self, trial: Any) -> Any:
        return self._study._storage.get_trial(trial._trial_id).state

    def tell(self, index: int, values: Any, error: Exception | None) -> None:
        def result(given: Any) -> Any:
            if given is not self._trials[index]:
                raise _Unfit
            if error is not None:
                raise error
            return values

        self._told.add(index)
        if not self._state_of(self._trials[index]).is_finished():  # as an earlier run ended
            self._run_one(index, result)

    def finish_in_place(self, unfinished: list[int], timeout: float | None) -> None:
        indices = {trial._trial_id: index for index, trial in self._trials.items()}
        began = time.monotonic()

        def index_of(trial: Any) -> int:
            index = indices.setdefault(trial._trial_id, len(indices))
            self._note_begun(index, trial)
            return index

        caught = classes(self._options.get("catch", ()))
        recorder = in_place.Recorder(self._function, self.names, caught, index_of)
        recorder.has_worked = len(unfinished) < len(indices)
        for index in unfinished:
            self._refresh(index)
            if self._is_stopped:
                self.answer(index, "abandon", ())
            else:
                self._run_one(index, recorder)
        if not self._is_stopped:
            rest = {**self._options, "catch": (Exception,), "callbacks": self.callbacks or None}
            rest["n_trials"] = self._n_trials and self._n_trials - len(indices)
            rest["timeout"] = timeout and max(timeout - (time.monotonic() - began), 0)
            self._optimize(self._study, recorder, **rest)
        if recorder.fault:
            raise RuntimeError(f"hpd ended this search: {recorder.fault}")

    def fail_unfinished(self) -> None:
        failed = _state("FAIL")
        for trial in list(self._trials.values()):
            with contextlib.suppress(Exception):
                if not self._state_of(trial).is_finished():
                    self._study._storage.set_trial_state_values(trial._trial_id, failed)

    def _run_one(self, index: int, objective: Any) -> None:
        """Optuna's own loop runs for one trial, so that it logs, checks and calls back as ever."""
        study, callbacks = self._study, self.callbacks or None

        def ask(*_: object) -> Any:
            del study.ask
            return self._trials[index]

        study.ask = ask
        try:
            self._optimize(study, objective, n_trials=1, catch=(Exception,), callbacks=callbacks)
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
        for callback in self.callbacks:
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
