"""Attaches to the calls that start a search. Outside a job and its trials they pass through."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from types import ModuleType
from typing import Any

from hpd.trial import intercept
from hpd.trial.files import wrappers
from hpd.trial.integrations import seeding


def watch_optuna(module: ModuleType) -> None:
    optimize, delete = module.Study.optimize, module.delete_study

    @functools.wraps(optimize)
    def in_place(study: Any, *arguments: Any, **options: Any) -> Any:
        attempt = os.environ.get("HPD_ATTEMPT", "0")
        if attempt != "0" and study.get_trials(deepcopy=False):
            seeding.advance(attempt)
            study.sampler.reseed_rng()  # or it would draw its first points again
        return optimize(study, *arguments, **options)

    @functools.wraps(optimize)
    def optimize_as_trials(*arguments: Any, **options: Any) -> Any:
        if not intercept.folder:
            return in_place(*arguments, **options)
        from hpd.trial.intercept import optuna_search

        return optuna_search.optimize(in_place, *arguments, **options)

    @functools.wraps(delete)
    def delete_study(*arguments: Any, **options: Any) -> None:
        if intercept.current_role():
            from hpd.trial.intercept import calls

            if calls.is_replaying() or intercept.rank():
                return
        delete(*arguments, **options)

    def opening(original: Any) -> Any:
        @functools.wraps(original)
        def open_study(*arguments: Any, **options: Any) -> Any:
            if not intercept.folder:
                return original(*arguments, **options)
            from hpd.trial.intercept import optuna_studies

            return optuna_studies.open_study(original, *arguments, **options)

        return open_study

    module.Study.optimize = optimize_as_trials
    vars(module).update(
        create_study=opening(module.create_study),
        load_study=opening(module.load_study),
        delete_study=delete_study,
    )


def watch_backends(module: ModuleType) -> None:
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


def watch_ray(module: ModuleType) -> None:
    """A script that starts Ray just for its Trainer's search does not need it. Should it use Ray
    after all, Ray starts itself, and then with the script's own arguments."""
    init = module.init
    put_off: list[Any] = []

    @functools.wraps(init)
    def init_if_needed(*arguments: Any, **options: Any) -> Any:
        caller = sys._getframe(1)
        if put_off and caller.f_globals.get("__name__", "").startswith("ray."):
            arguments, options = put_off.pop()
        elif intercept.current_role():
            source = "".join(linecache.getlines(caller.f_code.co_filename))
            if "hyperparameter_search(" in source and "ray.remote" not in source:
                put_off[:] = [(arguments, options)]
                return None
        return init(*arguments, **options)

    vars(module)["init"] = init_if_needed


def watch_torch_steps(module: ModuleType) -> None:
    """The wrapper that every optimizer's `step` gets as it is first made."""
    wrap = module.Optimizer.profile_hook_step

    def profile_hook_step(step: Any) -> Any:
        return wrap(_noting_training(step) if intercept.role == "job" else step)

    module.Optimizer.profile_hook_step = staticmethod(profile_hook_step)


def watch_keras_steps(module: ModuleType) -> None:
    module.BaseOptimizer.apply = _noting_training(module.BaseOptimizer.apply)


def _noting_training(step: Any) -> Any:
    @functools.wraps(step)
    def noted(*arguments: Any, **options: Any) -> Any:
        intercept.has_trained = True
        wrappers.begin_training()
        return step(*arguments, **options)

    return noted
