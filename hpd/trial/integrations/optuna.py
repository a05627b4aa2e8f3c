"""Runs the trials of `Study.optimize` as hpd's. Outside a job and its trials it passes through."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from hpd.trial import intercept
from hpd.trial.randomness import seeding


def watch(module: ModuleType) -> None:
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
