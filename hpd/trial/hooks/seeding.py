"""Seeds a library's generator as it loads, in a script that may be run again for each trial.

It imports nothing of its own, as the library may be one that others are half way through loading.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def seed(module: ModuleType) -> None:
    if chance := sys.modules.get("hpd.trial.search.chance"):
        chance.on_loaded(module)
