"""Runs the trials of a script's own search as hpd's. Outside a job, each call passes through."""

from __future__ import annotations

import functools
import linecache
import os
from types import ModuleType
from typing import Any

from hpd.trial import intercept
from hpd.trial.patching import around, caller, wrap
from hpd.trial.randomness import seeding


def watch_optuna(module: ModuleType) -> None:
    @around(module.Study, "optimize")
    def optimize_in_place(original: Any, study: Any, *arguments: Any, **options: Any) -> Any:
        attempt = os.environ.get("HPD_ATTEMPT", "0")
        if attempt != "0" and study.get_trials(deepcopy=False):
            seeding.advance(attempt)
            study.sampler.reseed_rng()  # or it would draw its first points again
        return original(study, *arguments, **options)

    @around(module.Study, "optimize")
    def optimize_as_trials(in_place: Any, *arguments: Any, **options: Any) -> Any:
        if not intercept.folder:
            return in_place(*arguments, **options)
        from hpd.trial.intercept import optuna_search

        return optuna_search.optimize(in_place, *arguments, **options)

    @around(module, "delete_study")
    def delete_study(original: Any, *arguments: Any, **options: Any) -> None:
        if intercept.current_role():
            from hpd.trial.intercept import search_calls

            if search_calls.is_replaying() or intercept.rank():
                return
        original(*arguments, **options)

    wrap(module, "create_study", _open_study)
    wrap(module, "load_study", _open_study)


def _open_study(original: Any, *arguments: Any, **options: Any) -> Any:
    if not intercept.folder:
        return original(*arguments, **options)
    from hpd.trial.intercept import optuna_studies

    return optuna_studies.open_study(original, *arguments, **options)


def widen_tokenizers_pool(_: ModuleType) -> None:
    """All of a search's trials wait for its set-up, and none of them uses this pool."""
    from hpd.trial.intercept import script_start

    if os.environ.get("HPD_OWN_POOL") == "0" and script_start.may_search():
        os.environ["RAYON_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))


def watch_trainer(module: ModuleType) -> None:
    for backend in module.ALL_HYPERPARAMETER_SEARCH_BACKENDS.values():
        wrap(backend, "run", _search)


def _search(run: Any, self: Any, trainer: Any, n_trials: int, direction: Any, **rest: Any) -> Any:
    own = functools.partial(run, self)
    if not intercept.current_role():
        return own(trainer, n_trials, direction, **rest)
    from hpd.trial.intercept.trainer_search import search_with

    return search_with(self.name, own, trainer, n_trials, direction, rest)


def watch_ray(module: ModuleType) -> None:
    """Puts off `ray.init` in a script that starts Ray only for its Trainer's search. Should the
    script use Ray after all, Ray starts itself, with the script's own arguments."""
    put_off: list[Any] = []

    @around(module, "init")
    def init_if_needed(original: Any, *arguments: Any, **options: Any) -> Any:
        if put_off and caller().f_globals.get("__name__", "").startswith("ray."):
            arguments, options = put_off.pop()
        elif intercept.current_role():
            source = "".join(linecache.getlines(caller().f_code.co_filename))
            if "hyperparameter_search(" in source and "ray.remote" not in source:
                put_off[:] = [(arguments, options)]
                return None
        return original(*arguments, **options)
