"""How a trial learns that it is to end early, and says that it does."""

from __future__ import annotations

import os
from typing import Any, NoReturn

from hpd.trial import channel

_has_offered = False


class Leaving(SystemExit):
    """The trial has been pruned, or has paused at a checkpoint."""


def is_asked_to_pause() -> bool:
    path = os.environ.get("HPD_CHANNEL")
    return bool(path) and os.path.exists(str(path).removesuffix(".sock") + ".pause")


def interval() -> int:
    """Steps from one round of population-based training to the next, or 0."""
    return int(os.environ.get("HPD_INTERVAL") or 0)


def is_at_a_round(step: int, began_at: int) -> bool:
    every = interval()
    return every > 0 and step // every > began_at // every


def pause(step: int, is_round: bool) -> NoReturn:
    """Right after a checkpoint. The shim then ends any other ranks."""
    channel.look_around()
    if channel.is_spokesman():
        channel.send("pausing", step=step, is_round=is_round)
    raise Leaving(0)


def report(step: int | None, values: dict[str, float], **source: Any) -> None:
    """`source` may hold the `origin` and `progress` of `channel.report`."""
    if channel.report(step, values, can_leave=True, may_pause=_has_offered, **source):
        raise Leaving(0)


def offer(step: int, is_round: bool) -> None:
    """After a checkpoint. The shim, which also sees what is printed, knows whether the step has
    been reported. If it hasn't, the pause comes with that report."""
    global _has_offered
    _has_offered = True
    channel.look_around()
    if channel.send("may pause", step=step, is_round=is_round, waits=True):
        raise Leaving(0)


def before_saving() -> None:
    if _has_offered and channel.send("saving", waits=True):
        raise Leaving(0)


def lost(path: str) -> None:
    """The checkpoint that this attempt was offered is not there."""
    if interval():
        raise FileNotFoundError(f"{path}, from which this member goes on, has been deleted")
    text = f"A trial started afresh, as {path} has been deleted, or is on another node."
    channel.send("note", topic="lost", text=text)
