"""Shows hpd each command that the script starts through `subprocess`."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from hpd.trial.files import wrappers


def watch_subprocess(module: ModuleType) -> None:
    start = module.Popen.__init__

    @functools.wraps(start)
    def init(self: Any, args: Any, *rest: Any, **named: Any) -> None:
        args = wrappers.for_running(args, bool(named.get("shell")), named.get("cwd"))
        start(self, args, *rest, **named)

    module.Popen.__init__ = init
