"""Tells the shim that ranks have formed a process group, and lets them agree and exit cleanly."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from types import ModuleType
from typing import Any

from hpd.trial import channel, wire
from hpd.trial.intercept import script_start
from hpd.trial.patching import around
from hpd.trial.prctl import stat_fields


def watch(module: ModuleType) -> None:
    @around(module, "init_process_group")
    def init_process_group(original: Any, *arguments: Any, **keywords: Any) -> Any:
        script_start.mark("form a process group")
        channel.tell(wire.Grouped())
        if "HPD_CHANNEL" in os.environ:
            atexit.register(_let_threads_settle)
        return original(*arguments, **keywords)


def agreed(wish: bool, ranks: int, device: Any) -> bool:
    """Ranks must save or leave at the same step, so all go by what the first has seen."""
    torch = sys.modules["torch"]
    if ranks < 2 or not torch.distributed.is_initialized():
        return wish
    shared = torch.tensor([int(wish)], device=device)
    torch.distributed.broadcast(shared, 0)
    return bool(shared.item())


def _let_threads_settle() -> None:
    """A backend's thread may still be letting go of the last collective's tensors. If it asks for
    the interpreter once that is shutting down, the process aborts, and a finished trial fails."""
    quiet = 0
    for _ in range(100):
        time.sleep(0.005)
        with contextlib.suppress(OSError):
            others = {int(name) for name in os.listdir("/proc/self/task")} - {os.getpid()}
            quiet = 0 if any(stat_fields(thread)[3] == b"R" for thread in others) else quiet + 1
        if quiet == 3:
            return
