"""The trial that an objective is handed: Optuna's own, on a storage that leads to the script's."""

from __future__ import annotations

import copy
import copyreg
import sys
from typing import Any

from hpd.trial.integrations.transformers import arguments as trainer_arguments
from hpd.trial.intercept import optuna_studies, serialization
from hpd.trial.intercept.trial_run import Run

#: With these an objective learns how other trials have done.
_OF_OTHER_TRIALS = ("get_all_trials", "get_best_trial", "get_study_user_attrs")


class ForwardingStorage:
    def __init__(self, run: Run, replaced: object) -> None:
        self._run, self._replaced = run, replaced  # freeing that might close the script's

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        run = self._run

        def forward(*given: Any, **named: Any) -> Any:
            if method in _OF_OTHER_TRIALS:
                run.on_looking(wants_best=method == "get_best_trial")
            if method.startswith("get_"):
                return run.call("storage", method, given, named)
            key = next((x for x in given if isinstance(x, str)), method)
            run.require_plain((given, named), f"keeps an object in the attribute `{key}`")
            return run.call("storage", method, given, named) if run.is_spokesman else None

        return forward

    def __reduce__(self) -> tuple[Any, ...]:
        """For an objective that pickles or copies its study."""
        return copy.copy, (optuna_studies.copy_of(self, *self._run.call("identity")),)


def remote_trial(run: Run, study: Any) -> Any:
    """`study` becomes a view of the driver's. Only what asks its sampler or pruner is replaced."""
    base: Any = sys.modules["optuna"].Trial
    chosen = trainer_arguments.drawn = {}

    class Trial(base):  # type: ignore[misc]
        relative_params = property(lambda self: run.call("get", "relative_params"))
        relative_search_space = property(lambda self: run.call("get", "relative_search_space"))

        def _suggest(self, name: str, distribution: Any) -> Any:
            run.require_plain(distribution, f"chooses `{name}` among objects")
            value, place = run.call("suggest", name, distribution)
            if not (value is None or isinstance(value, (int, float, str))):
                value = distribution.to_external_repr(place)
            self._cached_frozen_trial.distributions.setdefault(name, distribution)
            chosen[name] = self._cached_frozen_trial.params[name] = value
            run.show(chosen)
            return value

        def report(self, value: Any, step: int) -> None:
            super().report(value, step)
            run.report(step, value)

        def should_prune(self) -> bool:
            return bool(run.call("should_prune"))

        def __reduce__(self) -> tuple[Any, ...]:
            return copyreg._reconstructor, (base, object, None), vars(self)  # type: ignore[attr-defined]

    study._storage = ForwardingStorage(run, study._storage)
    study._study_id, id, frozen = serialization.decode(run.welcome["trial"])
    study._stop_flag, run.is_stopping = False, lambda: study._stop_flag
    if hasattr(study, "_optimize_lock"):  # either lets the objective call `stop`
        study._optimize_lock.acquire(False)
    else:
        study._thread_local.in_optimize_loop = True
    trial: Any = object.__new__(Trial)
    vars(trial).update(study=study, storage=study._storage, _study_id=study._study_id)
    vars(trial).update(_trial_id=id, _cached_frozen_trial=frozen)
    return trial
