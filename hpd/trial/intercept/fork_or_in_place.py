"""Chooses whether a search's trials fork or run in place, and takes it from one to the other."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import Any

from hpd.trial import channel, intercept, wire
from hpd.trial.intercept import fork_point, script_state, search_calls, trial_run
from hpd.trial.intercept.driver import Conductor, Loop


def drive(conductor: Conductor, timeout: float | None, why_in_place: str | None = None) -> None:
    """Returns, or raises, once the search is over and the script has a lease again."""
    opening, unfinished, begun = _opening(conductor), [], 0
    point = why_in_place or _fork(conductor, has_other_ranks=(opening.get("gpus") or 0) > 1)
    with _failing_trials_if_ended(conductor):
        if isinstance(point, str):
            search_calls.catch_up()
            limit, why = conductor.limit(0), point
            channel.ask(wire.Searching(**opening, limit=limit, runs="in place", is_fresh=True))
        else:
            loop = Loop(conductor, timeout, point)
            loop.run(opening)
            if loop.why_in_place is None:
                return
            why, unfinished, begun, timeout = loop.why_in_place, *loop.what_is_left()
        _explain(why, unfinished)
        limit = conductor.limit(begun)
        search_calls.note_in_place(limit and limit - begun + len(unfinished))
        try:
            conductor.finish_in_place(unfinished, timeout)
        finally:
            channel.ask(wire.Returning())


def _fork(conductor: Conductor, has_other_ranks: bool) -> fork_point.ForkPoint | str:
    """Or says why trials can't."""
    is_isolated = conductor.is_isolated or trial_run.may_lose_state()
    reached = script_state.Watch(conductor.objective)
    if not is_isolated and (name := script_state.foresee(conductor.objective) or reached.writer):
        fork_point.give_up()
        return trial_run.for_changing(name)
    point = fork_point.choose(reached.libraries, has_other_ranks)
    return point or conductor.run_trial()


def _explain(why: str, begun: list[int]) -> None:
    text = f"The script's search runs in place, one trial after another, because {why}."
    if why.startswith("its objective"):
        text += " For trials side by side, hand results back in a file for each trial or, with "
        text += "Optuna, as plain data in trial.set_user_attr. Or submit with --isolate, and lose "
        text += "the change."
    if begun:
        text += " The trials that had begun start again. Their files are undone, but anything else "
        text += "that they did happens twice."
    channel.note("in place", text)


@contextlib.contextmanager
def _failing_trials_if_ended(conductor: Conductor) -> Iterator[None]:
    """Else they would stay running in the script's storage."""

    def on_signal(number: int, _: object) -> None:
        if os.getpid() == intercept.pid:
            conductor.fail_unfinished()
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_signal)
    try:
        yield
    except (SystemExit, KeyboardInterrupt):
        conductor.fail_unfinished()
        raise
    finally:
        if signal.getsignal(signal.SIGTERM) is on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _opening(conductor: Conductor) -> dict[str, Any]:
    ranks = os.environ.get("WORLD_SIZE", "") if os.environ.get("HPD_GROUP") else ""
    return {
        "search": search_calls.count,
        "ranks": None if intercept.is_the_command() else int(ranks) if ranks.isdigit() else 1,
        **conductor.describe(),
    }
