"""How a trial learns that it is to end early, and says that it does."""

from __future__ import annotations

import os
from typing import NoReturn

from hpd.trial import channel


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


def report(step: int | None, values: dict[str, float]) -> None:
    if channel.report(step, values, can_leave=True):
        raise Leaving(0)
