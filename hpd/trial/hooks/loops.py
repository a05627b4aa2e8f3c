"""To be written."""

from __future__ import annotations

from types import ModuleType


def watch_folds(module: ModuleType) -> None:
    pass


def watch_first_step(module: ModuleType) -> None:
    pass
