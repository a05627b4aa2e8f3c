"""A trial's connection to its shim. Outside a trial, nothing is sent."""

from __future__ import annotations

import _thread
import contextlib
import os
import socket
import sys
from collections.abc import Callable, Mapping

from hpd.trial import codec, sockets, wire
from hpd.trial.constants import base_name
from hpd.trial.structs import Message
from hpd.trial.wire import Origin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

#: The origin of what the script reports itself.
SCRIPT = Origin()
#: So many of the objective's reports wait for the shim, which keeps each in order with what is
#: printed next, such as the next fold's heading.
_MOST_ORDERED = 1000
_MOST_UNHEARD = 100

#: While a Trainer is at work, this gives the origin and the progress of all that is reported.
trainer_origin: Callable[[], tuple[Origin, float | None]] | None = None
#: These are called before each report and training step, to send what they have seen.
watchers: list[Callable[[], None]] = []
#: The trial has been told to leave, as it is pruned or paused.
is_leaving = False
#: Told what the script's function has returned, by the trainer that may have saved its model.
before_result: Callable[[dict[str, float]], None] | None = None
_objective_reports = 0
_unheard: set[str] = set()  # the names that this rank has reported, if it is not the first
_lock = _thread.RLock()  # re-entrant, as a signal handler may report
_fd: int | None = None
_warned = False


def tell(message: Message) -> bool:
    """Never fails the script, whose training is worth more. Gives the answer to a `Question`."""
    global _fd, _warned
    path = os.environ.get("HPD_CHANNEL")
    if not path:
        return False
    data = codec.encode(message)
    with _lock:
        try:
            if _fd is None:
                # It is kept as a bare descriptor, which gives no ResourceWarning at exit.
                _fd = sockets.connect(path).detach()
            line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, _fd)
            try:
                line.settimeout(None)  # whatever the script's socket.setdefaulttimeout says
                line.sendall(data, socket.MSG_NOSIGNAL)
                return isinstance(message, wire.Question) and line.recv(1) == b"1"
            finally:
                line.detach()
        except OSError as error:
            _fd = None
            if not _warned:
                _warned = True
                print(f"hpd: a report could not be delivered ({error})", file=sys.stderr)
    return False


def ask(message: Message) -> bool:
    """Waits until the shim has taken in the message, and all that was printed before it."""
    global is_leaving
    answer = tell(wire.Question(message))
    is_leaving |= answer and isinstance(message, (wire.TrialReport, wire.MayPause, wire.Saving))
    return answer


def note(topic: str, text: str) -> None:
    tell(wire.Note(topic, text))


def report(
    step: int | None,
    values: Mapping[str, float],
    origin: Origin = SCRIPT,
    progress: float | None = None,
    *,
    is_judged: bool = False,
    may_pause: bool = False,
    logger: str = "",
    run: str | None = None,
) -> bool:
    """Says whether the trial is to leave here, which only `is_judged` and `may_pause` allow.

    The keywords are those of `wire.TrialReport`.
    """
    global _objective_reports
    run_watchers()
    metric = os.environ.get("HPD_METRIC", "")
    has_objective = metric in values or base_name(metric) in values
    _objective_reports += has_objective
    if not is_first_rank():
        new = values.keys() - _unheard
        if new and (has_objective or len(_unheard) < _MOST_UNHEARD):
            _unheard.update(new)
            tell(wire.OtherRankReport(sorted(new)))
        return False
    if not values:
        return False
    by_trainer = trainer_origin is not None and run is None
    if trainer_origin and by_trainer:
        origin, progress = trainer_origin()
    message = wire.TrialReport(
        step,
        dict(values),
        origin,
        progress,
        by_trainer=by_trainer,
        is_judged=is_judged and has_objective,
        may_pause=may_pause,
        logger=logger,
        run=run,
    )
    is_ordered = has_objective and _objective_reports <= _MOST_ORDERED
    return ask(message) if message.is_judged or may_pause or is_ordered else tell(message)


def report_result(values: dict[str, float]) -> None:
    """Reports what an objective or a task function has returned."""
    if values and before_result:
        before_result(values)
    report(None, values)


def summarize(
    picks: Mapping[str, Any],
    origin: Origin = SCRIPT,
    weights: Literal["", "restored", "changed"] = "",
) -> None:
    """Says which value stands for each series. The picks are those of `wire.Summary`."""
    if is_first_rank():
        origin = trainer_origin()[0] if trainer_origin else origin
        ask(wire.TrialSummary(dict(picks), origin, weights, by_trainer=trainer_origin is not None))


def run_watchers() -> None:
    for watcher in watchers:
        with contextlib.suppress(Exception):  # a figure is not worth failing the script for
            watcher()


def is_first_rank() -> bool:
    """Of a group of ranks, only the first reports."""
    return not os.environ.get("HPD_GROUP") or os.environ.get("RANK", "0") == "0"


def as_number(value: object) -> float | None:
    """Also takes NumPy scalars and one-element tensors, but not text."""
    if isinstance(value, (str, bytes)):
        return None
    try:
        return float(value.item() if hasattr(value, "item") else value)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def numbers_in(values: Mapping[Any, object]) -> dict[str, float]:
    """Leaves out the values that are not numbers."""
    return {str(name): x for name, value in values.items() if (x := as_number(value)) is not None}


def numbers_by_name(name: str, value: object) -> dict[str, float]:
    """A number goes by `name`, and those in a mapping or a sequence by `name.KEY`."""
    if isinstance(value, (list, tuple)):
        value = dict(enumerate(value[:100]))
    if not isinstance(value, Mapping):
        return numbers_in({name: value})
    return numbers_in({f"{name}.{key}": x for key, x in value.items()})


def _forget_connection() -> None:
    """A forked child connects for itself, or its frames would mix with its parent's."""
    global _fd, _lock
    _fd, _lock = None, _thread.RLock()


os.register_at_fork(after_in_child=_forget_connection)
