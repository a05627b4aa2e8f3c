"""Ends a trial that is pruned, is asked to pause, or has reached a round of PBT.

All three take one route. Wherever the script can stop, the trial asks its shim, and leaves if the
answer is yes. A trial that cannot ask is signalled instead.

A question waits for the shim, which may be busy, so it is too dear for every training step. The
marker file and the variables that are read here tell a trial cheaply when one is worth asking.
"""

from __future__ import annotations

import os
from typing import Any, NoReturn

from hpd.trial import channel, wire
from hpd.trial.structs import Message

_may_pause = False


class Leaving(SystemExit):
    """The trial has been pruned, or has paused at a checkpoint."""


def interval() -> int:
    """The number of steps from one round of population-based training to the next, or 0."""
    return int(os.environ.get("HPD_INTERVAL") or 0)


def is_at_a_round(step: int, began_at: int) -> bool:
    every = interval()
    return every > 0 and step // every > began_at // every


def is_asked_to_pause() -> bool:
    path = os.environ.get("HPD_CHANNEL")
    return bool(path) and os.path.exists(str(path).removesuffix(".sock") + ".pause")


def report(
    step: int | None,
    values: dict[str, float],
    origin: wire.Origin = channel.SCRIPT,
    progress: float | None = None,
    **route: Any,
) -> None:
    """Reports from a place where the script can stop."""
    is_judged = os.environ.get("HPD_JUDGED") == "1"
    if channel.report(
        step, values, origin, progress, is_judged=is_judged, may_pause=_may_pause, **route
    ):
        raise Leaving(0)


def before_saving() -> None:
    if _may_pause:
        _leave_if_told(wire.Saving())


def after_saving(step: int, began_at: int) -> None:
    """If the step has yet to be reported, the pause comes with that report. Only the shim knows,
    as it also sees what is printed."""
    global _may_pause
    is_round = is_at_a_round(step, began_at)
    if is_round or is_asked_to_pause():
        _may_pause = True
        channel.run_watchers()
        _leave_if_told(wire.MayPause(step, is_round))


def pause(step: int, is_round: bool) -> NoReturn:
    """Called in each of a trainer's ranks, once they have evaluated and saved in order to pause."""
    channel.run_watchers()
    if channel.is_first_rank():
        _leave_if_told(wire.MayPause(step, is_round, is_reported=True))
    raise Leaving(0)


def _leave_if_told(message: Message) -> None:
    if channel.ask(message):
        raise Leaving(0)
