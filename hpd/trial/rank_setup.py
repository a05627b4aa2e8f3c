"""Sets a Python process up as a rank, whether hpd or a launcher started it."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
from types import FrameType
from typing import Any

from hpd.trial import channel, wire
from hpd.trial.constants import ALL_STACKS, OWN_STACK
from hpd.trial.files.path_classification import is_users

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "ROLE_RANK")


def join(group: str, rank: str) -> None:
    os.environ["HPD_RANK_JOINED"] = "1"  # its children inherit RANK, but are not ranks
    with contextlib.suppress(OSError):
        stacks = os.open(f"{group}/{os.getpid()}.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(ALL_STACKS, stacks)
        faulthandler.register(OWN_STACK, stacks, all_threads=False)
        if rank != "0":
            _divert_output(group)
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
                channel.tell(wire.Grouped())
        return get(self, name)

    environ.__getitem__ = get_noting_rank


def _names(constants: Any, name: str) -> bool:
    return any(_names(x, name) if isinstance(x, tuple) else x == name for x in constants)


def _is_the_scripts(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    main = str(getattr(sys.modules["__main__"], "__package__", "")).partition(".")[0]
    return package in ("__main__", main) or is_users(frame.f_code.co_filename)


def _divert_output(group: str) -> None:
    """The other pipe is logged but not read for metrics, so that a group reports once."""
    shared = os.stat(f"{group}/output")
    other = os.open(f"{group}/others", os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(other, True)
    for fd in (1, 2):
        if os.path.samestat(os.fstat(fd), shared):
            os.dup2(other, fd)
    os.close(other)
