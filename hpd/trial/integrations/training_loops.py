"""Tells the shim where a hand-written loop is: in which fold, and whether it has begun to train."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from hpd.trial import channel, checkpoints
from hpd.trial.files import wrappers

has_stepped = False
#: The places that have copied or saved since the last step, each with its model's fingerprint.
copied: dict[int, int | None] = {}
#: The file that each of them wrote, if any.
written: dict[int, str] = {}
_is_in_a_fold = False


def watch_folds(module: ModuleType) -> None:
    """For scikit-learn's splitters."""
    for kind in list(vars(module).values()):
        if isinstance(kind, type) and "split" in vars(kind):
            kind.split = _telling_folds(vars(kind)["split"])  # type: ignore[attr-defined]


def watch_first_step(module: ModuleType) -> None:
    """What is reported between the making of an optimizer and its first step is a baseline."""
    make = module.Optimizer.__init__

    @functools.wraps(make)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        make(self, *arguments, **options)
        if not has_stepped and not os.environ.get("HPD_RESUME"):
            tell("untrained", holds=True)

    def on_step(*_: object) -> None:
        global has_stepped
        _tell_copies()
        if not has_stepped:
            has_stepped = True
            wrappers.begin_training()
            atexit.register(_tell_copies)
            tell("untrained", holds=False)

    module.register_optimizer_step_pre_hook(on_step)
    module.Optimizer.__init__ = init


def _telling_folds(split: Any) -> Any:
    @functools.wraps(split)
    def told_split(*arguments: Any, **options: Any) -> Any:
        folds = split(*arguments, **options)
        is_the_scripts = not sys._getframe(1).f_globals.get("__name__", "").startswith("sklearn")
        return _counted(folds) if is_the_scripts and os.environ.get("HPD_METRIC") else folds

    return told_split


def _counted(folds: Any) -> Iterator[Any]:
    global _is_in_a_fold
    if _is_in_a_fold:  # an inner loop belongs to the outer one's fold
        yield from folds
        return
    _is_in_a_fold = True
    try:
        for number, fold in enumerate(folds, 1):
            checkpoints.folds_begun += 1
            tell("fold", number=number)
            yield fold
    finally:
        _is_in_a_fold = False
        tell("fold", number=None)


def _tell_copies() -> None:
    if copied:
        sites = [(site, written.get(site)) for site in copied]
        tell("copied", sites=sites, copies=[x for x in copied.values() if x])
        copied.clear()
        written.clear()


def is_heard() -> bool:
    return bool(os.environ.get("HPD_METRIC")) and channel.is_spokesman()


def tell(kind: str, **fields: Any) -> None:
    """It waits, so that what the script prints next comes after it."""
    if is_heard() and not sys.is_finalizing():
        channel.send(kind, waits=True, **fields)
