"""Sets a Python process up as a rank, whether hpd or a launcher started it."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import os
import time
from types import ModuleType
from typing import Any

from hpd.trial import channel
from hpd.trial.hooks import ALL_STACKS, OWN_STACK


def join(group: str, rank: str) -> None:
    os.environ["HPD_RANK_JOINED"] = "1"  # its children inherit RANK, but are not ranks
    with contextlib.suppress(OSError):
        stacks = os.open(f"{group}/{os.getpid()}.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(ALL_STACKS, stacks)
        faulthandler.register(OWN_STACK, stacks, all_threads=False)
        if rank != "0":
            divert_output(group)


def divert_output(group: str) -> None:
    """To the pipe that is logged but not read for metrics, so that a group reports once."""
    shared = os.stat(f"{group}/output")
    other = os.open(f"{group}/others", os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(other, True)
    for fd in (1, 2):
        if os.path.samestat(os.fstat(fd), shared):
            os.dup2(other, fd)
    os.close(other)


def watch_grouping(module: ModuleType) -> None:
    form = module.init_process_group

    @functools.wraps(form)
    def init_process_group(*arguments: Any, **keywords: Any) -> Any:
        channel.send("grouped")
        if "HPD_CHANNEL" in os.environ:
            atexit.register(_let_threads_settle)
        return form(*arguments, **keywords)

    module.init_process_group = init_process_group  # type: ignore[attr-defined]


def _let_threads_settle() -> None:
    """A backend's thread may still be letting go of the last collective's tensors. If it asks for
    the interpreter once that is shutting down, the process aborts, and a finished trial fails."""
    from hpd.trial.process import stat_fields

    quiet = 0
    for _ in range(100):
        time.sleep(0.005)
        with contextlib.suppress(OSError):
            others = {int(name) for name in os.listdir("/proc/self/task")} - {os.getpid()}
            quiet = 0 if any(stat_fields(thread)[3] == b"R" for thread in others) else quiet + 1
        if quiet == 3:
            return
