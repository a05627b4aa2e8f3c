"""Tells the shim that ranks have formed a process group, and lets them exit cleanly."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import time
from types import ModuleType
from typing import Any

from hpd.trial import channel, wire


def watch(module: ModuleType) -> None:
    form = module.init_process_group

    @functools.wraps(form)
    def init_process_group(*arguments: Any, **keywords: Any) -> Any:
        channel.tell(wire.Grouped())
        if "HPD_CHANNEL" in os.environ:
            atexit.register(_let_threads_settle)
        return form(*arguments, **keywords)

    module.init_process_group = init_process_group  # type: ignore[attr-defined]


def _let_threads_settle() -> None:
    """A backend's thread may still be letting go of the last collective's tensors. If it asks for
    the interpreter once that is shutting down, the process aborts, and a finished trial fails."""
    from hpd.trial.prctl import stat_fields

    quiet = 0
    for _ in range(100):
        time.sleep(0.005)
        with contextlib.suppress(OSError):
            others = {int(name) for name in os.listdir("/proc/self/task")} - {os.getpid()}
            quiet = 0 if any(stat_fields(thread)[3] == b"R" for thread in others) else quiet + 1
        if quiet == 3:
            return
