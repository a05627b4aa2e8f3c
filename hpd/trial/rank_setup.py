"""Sets a Python process up as a rank, whether hpd or a launcher started it."""

from __future__ import annotations

import contextlib
import faulthandler
import os

from hpd.trial import channel, wire
from hpd.trial.constants import ALL_STACKS, OWN_STACK
from hpd.trial.intercept import script_start
from hpd.trial.patching import before_reading_variables

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "ROLE_RANK")


def join(group: str, rank: str) -> None:
    os.environ["HPD_RANK_JOINED"] = "1"  # its children inherit RANK, but are not ranks
    with contextlib.suppress(OSError):
        stacks = os.open(f"{group}/{os.getpid()}.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(ALL_STACKS, stacks)
        faulthandler.register(OWN_STACK, stacks, all_threads=False)
        if rank != "0":
            _divert_output(group)
    before_reading_variables(_RANK_VARIABLES, _on_reading_rank)


def _on_reading_rank() -> None:
    """A script that looks up its rank may share out its work without a process group."""
    script_start.mark("read its rank", diverges=True)
    channel.tell(wire.Grouped())


def _divert_output(group: str) -> None:
    """The other pipe is logged but not read for metrics, so that a group reports once."""
    shared = os.stat(f"{group}/output")
    other = os.open(f"{group}/others", os.O_WRONLY | os.O_NONBLOCK)
    os.set_blocking(other, True)
    for fd in (1, 2):
        if os.path.samestat(os.fstat(fd), shared):
            os.dup2(other, fd)
    os.close(other)
