"""Sets a Python process up as a rank, whether hpd or a launcher started it."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import os
import sys
import time
from types import FrameType, ModuleType
from typing import Any

from hpd.trial import channel
from hpd.trial.integrations import ALL_STACKS, OWN_STACK

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "ROLE_RANK")


def join(group: str, rank: str) -> None:
    os.environ["HPD_RANK_JOINED"] = "1"  # its children inherit RANK, but are not ranks
    with contextlib.suppress(OSError):
        stacks = os.open(f"{group}/{os.getpid()}.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(ALL_STACKS, stacks)
        faulthandler.register(OWN_STACK, stacks, all_threads=False)
        if rank != "0":
            divert_output(group)
    _watch_rank_variables()


def _watch_rank_variables() -> None:
    """A script that looks up its rank may share out its work without a process group."""
    environ: Any = type(os.environ)
    get = environ.__getitem__

    def get_noting_rank(self: Any, name: Any) -> Any:
        if name in _RANK_VARIABLES:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_code.co_name in ("get", "getenv"):
                frame = frame.f_back
            # A copy of all the variables names none. Libraries ask just to keep their logs quiet.
            if _names(frame.f_code.co_consts, name) and _is_the_scripts(frame):
                environ.__getitem__ = get
                channel.send("grouped")
        return get(self, name)

    environ.__getitem__ = get_noting_rank


def _names(constants: Any, name: str) -> bool:
    return any(_names(x, name) if isinstance(x, tuple) else x == name for x in constants)


def _is_the_scripts(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    main = str(getattr(sys.modules["__main__"], "__package__", "")).partition(".")[0]
    is_library = package == "hpd" or "-packages/" in frame.f_code.co_filename
    return package in ("__main__", main) or not is_library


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
    from hpd.trial.prctl import stat_fields

    quiet = 0
    for _ in range(100):
        time.sleep(0.005)
        with contextlib.suppress(OSError):
            others = {int(name) for name in os.listdir("/proc/self/task")} - {os.getpid()}
            quiet = 0 if any(stat_fields(thread)[3] == b"R" for thread in others) else quiet + 1
        if quiet == 3:
            return
