"""Runs the trials of `Trainer.hyperparameter_search` as hpd's. Outside a job it passes through."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from hpd.trial import intercept


def watch(module: ModuleType) -> None:
    def wrap(backend: Any) -> None:
        original = backend.run

        @functools.wraps(original)
        def run(self: Any, trainer: Any, n_trials: int, direction: Any, **options: Any) -> Any:
            if not intercept.current_role():
                return original(self, trainer, n_trials, direction, **options)
            from hpd.trial.intercept.trainer_search import search_with

            own = functools.partial(original, self)
            return search_with(backend.name, own, trainer, n_trials, direction, options)

        backend.run = run

    for backend in module.ALL_HYPERPARAMETER_SEARCH_BACKENDS.values():
        wrap(backend)
