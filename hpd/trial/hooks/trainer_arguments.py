"""To be written."""

from __future__ import annotations

from types import ModuleType


def watch(module: ModuleType) -> None:
    pass
