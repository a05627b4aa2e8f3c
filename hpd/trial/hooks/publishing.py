"""To be written."""

from __future__ import annotations

from types import ModuleType


def watch_trainer(module: ModuleType) -> None:
    pass


def watch_hub(module: ModuleType) -> None:
    pass
