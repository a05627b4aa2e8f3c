"""A trial's line to its shim."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from hpd.trial import codec, sockets
from hpd.trial.constants import CLAIMS, base_name


class Origin:
    """Where a report comes from. It is no named tuple, since making one at exit would have Python
    forget that it is ending for a KeyboardInterrupt."""

    def __init__(self, kind: str = "reported", label: str = "") -> None:
        """`kind` is a key of CLAIMS."""
        self.kind, self.label = kind, label

    def plain(self) -> tuple[int, str]:
        return CLAIMS[self.kind], self.label


_SCRIPT = Origin()
_MOST_ORDERED = 1000
_objective_reports = 0
#: While a Trainer is at work, gives the origin and the progress of all that is reported.
training: Callable[[], tuple[Origin, float | None]] | None = None
_lock = threading.RLock()  # re-entrant, as a signal handler may report
_fd: int | None = None
_warned = False
#: Called before each report and training step, to send what they have to say.
watchers: list[Callable[[], None]] = []


def send(kind: str, **fields: Any) -> bool:
    """Does nothing outside a trial. Never fails the script: its training is worth more.

    With `waits` among the fields, it says whether the trial is to end here.
    """
    global _fd, _warned
    path = os.environ.get("HPD_CHANNEL")
    if not path:
        return False
    data = codec.frame(codec.pack({"type": kind, **fields}))
    with _lock:
        try:
            if _fd is None:
                # Kept as a bare descriptor, which gives no ResourceWarning at exit.
                _fd = sockets.connect(path).detach()
            line = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, _fd)
            try:
                line.settimeout(None)  # whatever the script's socket.setdefaulttimeout says
                line.sendall(data, socket.MSG_NOSIGNAL)
                return bool(fields.get("waits")) and line.recv(1) == b"1"
            finally:
                line.detach()
        except OSError as error:
            _fd = None
            if not _warned:
                _warned = True
                print(f"hpd: a report could not be delivered ({error})", file=sys.stderr)
    return False


def report(
    step: int | None,
    values: Mapping[str, float],
    can_leave: bool = False,
    may_pause: bool = False,
    origin: Origin = _SCRIPT,
    progress: float | None = None,
) -> bool:
    """Says whether the trial is to end at this report. Unless it `can_leave`, it is signalled."""
    global _objective_reports
    look_around()
    metric = os.environ.get("HPD_METRIC", "")
    has_objective = metric in values or base_name(metric) in values
    _objective_reports += has_objective
    if has_objective and _objective_reports == 1 and not is_spokesman():
        send("unheard", name=metric)
    if not values or not is_spokesman():
        return False
    is_judged = can_leave and has_objective and os.environ.get("HPD_JUDGED") == "1"
    may_pause = can_leave and may_pause
    # Waiting keeps it in order with what is printed next, such as the next fold's heading.
    is_ordered = has_objective and _objective_reports <= _MOST_ORDERED
    if training:
        origin, progress = training()
    return send(
        "report",
        step=step,
        values=dict(values),
        origin=origin.plain(),
        progress=progress,
        by_trainer=training is not None,
        waits=is_judged or may_pause or is_ordered,
        is_judged=is_judged,
        may_pause=may_pause,
    )


def summarize(
    picks: Mapping[str, str | float], origin: Origin = _SCRIPT, weights: str = ""
) -> None:
    """Says which value stands for each series: `min`, `max`, `mean`, `last`, or a number."""
    if is_spokesman():
        origin = training()[0] if training else origin
        terms = {"weights": weights, "by_trainer": training is not None}
        send("summary", picks=dict(picks), origin=origin.plain(), waits=True, **terms)


def fail(cause: str, text: str) -> None:
    """Fails the trial. With `setup` or `overruled` it is ended now, and `setup` stops the study."""
    send("fault", cause=cause, text=text, waits=True)


def look_around() -> None:
    for watcher in watchers:
        with contextlib.suppress(Exception):  # a figure is not worth failing the script for
            watcher()


def is_spokesman() -> bool:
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


def _start_afresh() -> None:
    """A forked child gets a line of its own, or its frames would mix with its parent's."""
    global _fd, _lock
    _fd, _lock = None, threading.RLock()


os.register_at_fork(after_in_child=_start_afresh)
