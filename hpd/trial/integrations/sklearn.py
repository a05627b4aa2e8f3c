"""Tells the shim which fold a script is in, as it loops over one of scikit-learn's splitters."""

from __future__ import annotations

import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from hpd.trial import training_progress, wire
from hpd.trial.patching import caller, wrap


def watch(module: ModuleType) -> None:
    for kind in list(vars(module).values()):
        if isinstance(kind, type) and "split" in vars(kind):
            wrap(kind, "split", _split)


def _split(original: Any, *arguments: Any, **options: Any) -> Any:
    folds = original(*arguments, **options)
    is_the_scripts = not caller().f_globals.get("__name__", "").startswith("sklearn")
    return _counted(folds) if is_the_scripts and os.environ.get("HPD_METRIC") else folds


def _counted(folds: Any) -> Iterator[Any]:
    if training_progress.is_in_a_fold:  # an inner loop belongs to the outer one's fold
        yield from folds
        return
    training_progress.is_in_a_fold = True
    try:
        for number, fold in enumerate(folds, 1):
            training_progress.folds_begun += 1
            training_progress.tell(wire.Fold(number))
            yield fold
    finally:
        training_progress.is_in_a_fold = False
        training_progress.tell(wire.Fold(None))
